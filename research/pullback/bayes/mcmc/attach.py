"""Stored draws joined to their model again."""

import math

import numpy as np

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.posterior.fitted import Fitted, fingerprint, same_fingerprint
from pullback.bayes.posterior.result import Posterior
from pullback.errors import InputError


def fitted(posterior: Posterior, model: Density | BoundModel) -> Fitted:
    """Refuses a model or data other than those that were sampled."""
    density = as_density(model, "load")
    if not _was_sampled(posterior, density):
        raise InputError("The draws were made with another model than this, or with other data.")
    return Fitted(density, dict(posterior.draws), posterior.settings, run_sampler)


def _was_sampled(posterior: Posterior, density: Density) -> bool:
    if posterior.fingerprint:
        return same_fingerprint(posterior.fingerprint, fingerprint(density))
    # Format 1 has no fingerprint, but it has the log density at each draw.
    if not density.sites.keys() <= posterior.draws.keys():
        return False
    first = {name: posterior.draws[name][0, 0] for name in density.sites}
    value = density.value_and_grad(density.unconstrain(first, np.zeros(density.size)))[0]
    stored = posterior.stats["log_density"][0, posterior.settings.thin - 1]
    return math.isclose(value, stored, rel_tol=1e-6, abs_tol=1e-6)
