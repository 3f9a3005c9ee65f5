"""The highest peak of a density from several starts, and the reasons to doubt it."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.modes.climb import FLAT, ITERATIONS, Curvature, climb
from pullback.bayes.reparam.choice import geometry_of
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.verify.plain import Evaluated, PlainCheck, checked
from pullback.errors import InputError

SAME_HEIGHT = 1e-3
_UNBOUNDED = (
    "The density may grow without bound, as that of a centred hierarchical model does when its "
    "scale goes to zero: use pb.sample. Or it may level off as a parameter goes to infinity, as "
    "with separated data under a flat prior: give that parameter a proper prior."
)
_KINKED = "Or it may have many kinks, as the likelihood of a quantile regression has."


@dataclass(frozen=True)
class Peak:
    """The end of a climb on `density`. `curvature` is of a model that is small enough."""

    density: Density
    x: np.ndarray
    log_density: float
    converged: bool
    curvature: Curvature | None
    is_highest: bool = True  # of all the points at which the search ended

    @property
    def is_flat(self) -> bool:
        return bool(self.curvature and self.curvature.values[0] < FLAT)


def searched(density: Density) -> Coordinates:
    """As when sampling, the entries that `obs_mask` leaves unused stay at zero."""
    return geometry_of(density, False, []).coordinates


def continuous_density(model: object, caller: str) -> Density:
    density = as_density(model, caller)
    if not density.size:
        raise InputError("The model has no continuous latent site, so there is no mode to find.")
    return density


def search(density: Density, starts: int, init: Init, seed: int) -> tuple[Peak, list[str]]:
    """The highest peak from so many starts, and the reasons to doubt that it is the mode."""
    check_count("starts", starts)
    check_seed(seed)
    points = find_starts(density, init, np.random.default_rng(seed).spawn(starts))
    peaks, doubts = checked(density, lambda density, check: _climb_all(density, points, check))
    best = max(peaks, key=lambda peak: (peak.converged, peak.log_density))
    gaps = np.array([peak.log_density - best.log_density for peak in peaks])
    if not best.converged:
        doubts.append(f"The search did not settle on a peak. {_UNBOUNDED} {_KINKED}")
    elif best.curvature and best.is_flat:
        direction = np.zeros(density.size)
        direction[searched(density).positions] = best.curvature.vectors[:, 0]
        shares = density.source.traced.split(direction**2)
        sites = [name for name, share in shares.items() if share.sum() > 0.01]
        doubts.append(
            f"The peak is flat in a direction of {', '.join(map(str, sites))}, so other values fit "
            "as well. Give them priors, or centre their predictors."
        )
    if best.converged and gaps.max() > SAME_HEIGHT:
        doubts.append(
            f"This is a local peak: a start rose {gaps.max():.3g} above it in log density, and did "
            f"not settle. {_UNBOUNDED}"
        )
        return dataclasses.replace(best, is_highest=False), doubts
    if best.converged and len(others := gaps[gaps < -SAME_HEIGHT]):
        doubts.append(
            f"{len(others)} of {starts} starts ended elsewhere, the nearest {-others.max():.3g} "
            "away in log density, so there may be several modes. Try more starts, or pb.sample."
        )
    return best, doubts


def _climb_all(density: Density, points: list[np.ndarray], check: PlainCheck | None) -> list[Peak]:
    coordinates = searched(density)
    gradients = len(points) * (ITERATIONS + 4 * len(coordinates.positions))
    native = coordinates.native(gradients=gradients)
    starts = np.array(points)[:, coordinates.positions]
    if check:
        check.at_start(Evaluated(coordinates, starts[0], *native.run(starts[0])))
    ends = [climb(native, start) for start in starts]
    found = [Evaluated(coordinates, end.x, *native.run(end.x)) for end in ends]
    if check:
        check.at_draws([max(found, key=lambda each: each.log_density)], gradients)
    xs = coordinates.restore(np.array([end.x for end in ends]), np.random.default_rng(0))[0]
    peaks = []
    for x, each, end in zip(xs, found, ends, strict=True):
        steps = np.zeros((len(end.level_steps), density.size))
        steps[:, coordinates.positions] = end.level_steps
        settled = end.settled and _lead_to_bounds(density, x, steps)
        peaks.append(Peak(density, x, each.log_density, settled, end.curvature))
    return peaks


def _lead_to_bounds(density: Density, x: np.ndarray, steps: np.ndarray) -> bool:
    """Whether each only nears a bound, where a mode may lie. The Jacobian vanishes there."""
    model = density.source
    keys = [key for key in model.traced.positions if key[0] == "jacobian"]
    if not len(steps) or not keys or keys[0] in density.keys:
        return not len(steps)
    parts = model.evaluate(keys, np.vstack([x, x + steps])).values()
    here, *there = sum(part.reshape(len(part), -1).sum(axis=1) for part in parts)  # type: ignore[misc]
    return not np.any(np.array(there) > here - 1)
