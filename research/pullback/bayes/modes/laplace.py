"""`laplace`: a normal distribution at the mode."""

import time
from dataclasses import dataclass

import numpy as np

from pullback.bayes.mcmc.starts import Init
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density
from pullback.bayes.modes.approximation import JUDGED_DRAWS, Approximation
from pullback.bayes.modes.climb import MAX_HESSIAN_SIZE
from pullback.bayes.modes.search import continuous_density, search, searched
from pullback.bayes.posterior.method import Refit
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import check_count
from pullback.bayes.streams import stream
from pullback.errors import InputError
from pullback.native.resources import require_memory


@dataclass(kw_only=True, eq=False)
class Laplace(Approximation):
    """The record of `laplace`. Its peak was the highest from so many `starts`."""

    name = "laplace"
    title = "Laplace approximation"

    starts: int

    def refit(self, request: Refit) -> Posterior:
        init = request.init(self.starts)
        return laplace(request.density, self.shape[1], request.seed, starts=self.starts, init=init)


def laplace(
    density: Density | BoundModel,
    draws: int = 1000,
    seed: int = 0,
    *,
    starts: int = 4,
    init: Init = None,
) -> Posterior:
    """Approximate the posterior by a normal distribution at its mode on unconstrained space.

    Args:
        density: A lowered model.
        draws: How many independent draws to make.
        seed: Chooses the starting points and the draws.
        starts: How many starting points to try in the search for the mode.
        init: Initial values for some or all latent sites, as for `sample`.

    Returns:
        A posterior. Its `pareto_k` and `efficiency` say how close the approximation is, and a poor
            one is a `SamplingWarning`.

    Examples:
        >>> pb.laplace(density).summary()
    """
    began = time.perf_counter()
    check_count("draws", draws)
    lowered = continuous_density(density, "laplace")
    positions = searched(lowered).positions
    if len(positions) > MAX_HESSIAN_SIZE:
        raise InputError(
            f"laplace is limited to {MAX_HESSIAN_SIZE:,} parameters and the model has "
            f"{len(positions):,}. Use pb.sample."
        )
    require_memory(32.0 * draws * lowered.size, "The draws", "Ask for fewer.")
    peak, doubts = search(lowered, starts, init, seed)
    if not peak.converged or not peak.curvature or peak.is_flat:
        raise InputError(f"There is no Laplace approximation. {' '.join(doubts)}")
    if not peak.curvature.scale.all():
        raise InputError(
            "There is no Laplace approximation. The peak lies on a kink, as a lasso's does, so it "
            "has no curvature. Use pb.sample."
        )
    normals = stream("laplace", seed).normal(size=(max(draws, JUDGED_DRAWS), len(positions)))
    points, log_q = np.tile(peak.x, (len(normals), 1)), -np.sum(normals**2, axis=1) / 2
    points[:, positions] += normals @ peak.curvature.root.T
    posterior = Laplace.posterior(
        peak.density, points, log_q, draws, seed=int(seed), starts=int(starts), warnings=doubts
    )
    posterior.method.seconds["total"] = time.perf_counter() - began
    if isinstance(density, BoundModel):
        posterior.describe_table(density)
    posterior.announce()
    return posterior
