"""The search, after a run, for a mode that has mass and no draw."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from pullback.bayes.mcmc.job import Job, Tuned
from pullback.bayes.mcmc.nuts.metric import one_blas_thread
from pullback.bayes.mcmc.paths import Normal, best_normal, far_starts, other_modes, refined
from pullback.bayes.model.traced_model import POINTS
from pullback.bayes.posterior.draws import Draws, Scalars
from pullback.bayes.streams import stream

# Random starts are tried among at most so many parameters. A mode is compared with at least so many
# draws, and counts if it should have had this share of them, and so many.
MOST_SEARCHED, LEAST_DRAWS = 100, 400
LEAST_ODDS, LEAST_MISSED = 0.01, 40
COMPARED, ITERATIONS = 32, 200  # a mode's draws; of a path from a chain's end
MOST_REFINED = 4  # normals of other modes, and of chains


def on_missed_modes(job: Job, ends: Sequence[Tuned], draws: Draws, seed: int) -> list[str]:
    """Of a mode with mass where no draw is. `ends` are where the chains stopped."""
    density, coordinates = job.density, job.coordinates
    count = math.prod(next(iter(draws.values())).shape[:2])
    if density.residual or count < LEAST_DRAWS:
        return []
    run, rng = coordinates.native(gradients=1).run, stream("modes", seed)
    known = [Normal(end.position, end.metric) for end in ends]
    is_small = len(coordinates.positions) <= MOST_SEARCHED
    with one_blas_thread():
        starts = far_starts(known, rng) if is_small else iter(())
        rises = job.geometry.rises(density, ends[0].point)
        # A run that goes on from another's tuning has no way into that run's coordinates.
        if len(rises) and job.pilot.coordinates is coordinates:
            starts = itertools.chain(starts, job.pilot.enter(rises))
        if not (others := other_modes(run, known, starts, rng)):
            return []
        if not is_small:  # among so many, a draw is a poor mean and L-BFGS gives a poor covariance
            position, metric = known[0][:2]
            known = [Normal(best_normal(run, position, rng, ITERATIONS).mean, metric)]
            others = [refined(run, Normal(q.mean, metric), rng) for q in others[:MOST_REFINED]]
        least_odds = np.log(max(LEAST_ODDS, LEAST_MISSED / count))
        least = refined(run, known[0], rng).elbo + least_odds
        others = [each for each in others if each.most_mass() > least]
        for other in sorted(others, key=lambda each: -each.elbo)[:MOST_REFINED]:
            other = refined(run, other, rng)
            rows = other.draws(rng.standard_normal((COMPARED, len(other.mean))))
            values = density.constrain(coordinates.restore(rows, rng)[0], list(draws))
            if other.elbo < least or not (place := _beyond(draws, values)):
                continue
            # One chain may have ended in a tail, where its normal has too little mass.
            log_odds = other.elbo - max(refined(run, q, rng).elbo for q in known[:MOST_REFINED])
            if log_odds > least_odds:
                return [
                    f"No chain found the mode where {place}, which may hold "
                    f"{expit(log_odds):.0%} of the posterior. Check whether a prior conflicts with "
                    "the data. Start chains there with init, or weigh the modes with pb.pathfinder."
                ]
    return []


def _beyond(draws: Draws, values: dict[str, np.ndarray]) -> str | None:
    """The first scalar whose `values` lie nearly all outside the range of its draws."""
    for name, seen in draws.items():
        if name == POINTS:
            continue
        low, middle, high = np.quantile(values[name] * 1.0, [0.1, 0.5, 0.9], axis=0)
        outside = (low > seen.max(axis=(0, 1))) | (high < seen.min(axis=(0, 1)))
        if outside.any():
            label = Scalars({name: seen}).labels([int(outside.argmax())])[0]
            return f"{label} is near {middle.flat[outside.argmax()]:.3g}"
    return None
