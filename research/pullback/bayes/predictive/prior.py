"""`sample_prior`: parameters and data that a model expects before it has seen any."""

import warnings

import numpy as np

from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.predictive.simulate import Simulator, warn_of_nan
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.streams import stream


def prior_simulator(model: TracedModel, deterministic: bool = False) -> Simulator:
    """It draws every sample site, and if asked computes the deterministic ones."""
    computed = model.names("deterministic") if deterministic else []
    return Simulator(model.joint, model.names("latent", "observed"), computed)


def sample_prior(
    density: Density | BoundModel, draws: int = 1000, seed: int = 0
) -> dict[str, np.ndarray]:
    """Draw from the prior, and from the prior predictive distribution of the observed sites.

    Each site is drawn from its own distribution, given the sites before it.

    Args:
        density: A lowered model. For a formula's fit, pass `fit.density`.
        draws: How many independent draws to make.
        seed: The random seed.

    Returns:
        An array of shape (draws, ...) for each site.

    Examples:
        >>> simulated = pb.sample_prior(density, draws=100)["y"]
    """
    check_count("draws", draws)
    check_seed(seed)
    model = as_density(density, "sample_prior").source
    if factors := model.names("factor"):
        listed = ", ".join(map(repr, factors))
        warnings.warn(f"Prior draws ignore the model's factors: {listed}.", stacklevel=2)
    drawn = prior_simulator(model, deterministic=True)({}, int(draws), stream("prior", seed))
    warn_of_nan(drawn)
    return drawn
