"""`sample_prior`: parameters and data that a model expects before it has seen any."""

import warnings

import numpy as np

from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.predictive.conditioned import Conditioned
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.sampler_settings import check_count, check_seed


def conditioned(density: Density) -> Conditioned:
    return Conditioned(density.source.bound, density.source.precision)


def sample_prior(
    density: Density | BoundModel, draws: int = 1000, seed: int = 0
) -> dict[str, np.ndarray]:
    """Independent draws of every site, observed ones too, as {site: (draws, ...)}.

    Each site is drawn from its own distribution, given those before it.
    """
    check_count("draws", draws)
    check_seed(seed)
    lowered = as_density(density, "sample_prior")
    model = conditioned(lowered)
    if factors := model.names("factor"):
        listed = ", ".join(map(repr, factors))
        warnings.warn(f"Prior draws ignore the model's factors: {listed}.", stacklevel=2)
    simulate = Simulator(model, model.names("latent", "observed"), model.names("deterministic"))
    return simulate({}, int(draws), np.random.default_rng(seed))
