"""`sample_prior`: parameters and data that a model expects before it has seen any."""

import warnings

import numpy as np

from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density, lower
from pullback.bayes.predictive.conditioned import Conditioned
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.errors import InputError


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
    lowered = lower(density) if isinstance(density, BoundModel) else density
    if not isinstance(lowered, Density):
        raise InputError(
            f"sample_prior takes a lowered model, not a {type(density).__name__}: "
            "write sample_prior(lower(model, *args))."
        )
    model = conditioned(lowered)
    if factors := model.names("factor"):
        listed = ", ".join(map(repr, factors))
        warnings.warn(f"Prior draws ignore the model's factors: {listed}.", stacklevel=2)
    simulate = Simulator(model, model.names("latent", "observed"), model.names("deterministic"))
    return simulate({}, int(draws), np.random.default_rng(seed))
