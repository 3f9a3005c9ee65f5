"""Climbing to a density's peak, and its curvature there.

L-BFGS runs in rounds. Each after the first works in coordinates that the Hessian has whitened, so
that neither the parameters' units nor their correlations decide how close it gets.

Next to a bound of its support, a parameter's transform is so flat that any point passes for a peak.
So a peak counts only once no step back from the bounds leads higher. Any point on a plateau
passes too, so the density must also fall on both sides.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.reparam.choice import geometry_of
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.verify.plain import Evaluated, PlainCheck, checked
from pullback.errors import InputError
from pullback.ir.backends.executable import Executable

MAX_HESSIAN_SIZE = 2000
ROUNDS, ITERATIONS = 8, 1000
TOLERANCE = 1e-8  # what may be left to gain, in log density: a 7,000th of a standard deviation
FLAT = 1e-8  # the least eigenvalue, with a unit diagonal, that differences of gradients resolve
SAME_HEIGHT = 1e-3
# Unconstrained distances to which the farthest coordinates are drawn back. A sigmoid is 1 from 37.
RETREATS, MOST_RETREATING = np.arange(0.0, 40, 2), 200
NEAR_BOUND = (15.0, 20.0, 25.0)  # unconstrained, where a sigmoid still has digits
# A plateau falls by under LEVEL on one side and over WALL on the other, at one of these numbers of
# standard deviations. The short step sees one that a principal direction mixes with a true peak.
LEVEL, WALL, STEPS = 1e-3, 2.0, (1.0, 0.01)
_UNBOUNDED = (
    "The density may grow without bound, as that of a centred hierarchical model does when its "
    "scale goes to zero: use pb.sample. Or it may level off as a parameter goes to infinity, as "
    "with separated data under a flat prior: give that parameter a proper prior."
)


@dataclass(frozen=True)
class Curvature:
    """Minus the Hessian is `vectors @ diag(values) @ vectors.T` in units of `scale`."""

    scale: np.ndarray
    values: np.ndarray
    vectors: np.ndarray

    @property
    def root(self) -> np.ndarray:
        """`root @ root.T` is the covariance, where the density is concave."""
        return self.scale[:, None] * self.vectors / np.sqrt(np.maximum(abs(self.values), FLAT))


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
        doubts.append(f"The search did not settle on a peak. {_UNBOUNDED}")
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
    native, starts = (
        coordinates.native(gradients=gradients),
        np.array(points)[:, coordinates.positions],
    )
    if check:
        check.at_start(Evaluated(coordinates, starts[0], *native.run(starts[0])))
    ends = [_climb(native, start) for start in starts]
    found = [Evaluated(coordinates, x, *native.run(x)) for x, _, _ in ends]
    if check:
        check.at_draws([max(found, key=lambda each: each.log_density)], gradients)
    xs = coordinates.restore(np.array([x for x, _, _ in ends]), np.random.default_rng(0))[0]
    peaks = []
    for x, each, (end, settled, curvature) in zip(xs, found, ends, strict=True):
        if settled and curvature:
            level = _level_steps(native, end, curvature)
            steps = np.zeros((len(level), density.size))
            steps[:, coordinates.positions] = level
            settled = _lead_to_bounds(density, x, steps)
        peaks.append(Peak(density, x, each.log_density, settled, curvature))
    return peaks


def _level_steps(native: Executable, x: np.ndarray, curvature: Curvature) -> np.ndarray:
    """The steps along principal directions that lead out on a plateau."""
    steps = np.vstack([size * curvature.root.T for size in STEPS])
    steps = np.vstack([steps, -steps])
    falls = native.run(x)[0] - np.array([native.run(x + step)[0] for step in steps])
    return steps[(falls < LEVEL) & ~(np.roll(falls, len(steps) // 2) < WALL)]


def _lead_to_bounds(density: Density, x: np.ndarray, steps: np.ndarray) -> bool:
    """Whether each only nears a bound, where a mode may lie. The Jacobian vanishes there."""
    model = density.source
    keys = [key for key in model.traced.positions if key[0] == "jacobian"]
    if not len(steps) or not keys or keys[0] in density.keys:
        return not len(steps)
    parts = model.evaluate(keys, np.vstack([x, x + steps])).values()
    here, *there = sum(part.reshape(len(part), -1).sum(axis=1) for part in parts)  # type: ignore[misc]
    return not np.any(np.array(there) > here - 1)


def _climb(native: Executable, x: np.ndarray) -> tuple[np.ndarray, bool, Curvature | None]:
    """Where it ends, whether that is a peak, and the curvature there."""
    curvature = None
    for _ in range(ROUNDS):
        before, x = native.run(x)[0], _lbfgs(native, x, curvature.root if curvature else None)
        value, gradient = native.run(x)
        tolerance, left = TOLERANCE + 1e-14 * abs(value), value - before
        if (higher := _retreat(native, x, value + tolerance)) is not None:
            x, curvature = higher, None
            continue
        if len(x) <= MAX_HESSIAN_SIZE:
            scale = curvature.scale if curvature else np.ones(len(x))
            curvature = _curvature(native, x, _curvature(native, x, scale).scale)
            left = np.sum((gradient @ curvature.root) ** 2) / 2
            if curvature.values[0] < -1e3 * FLAT:
                continue
        if left < tolerance:
            return x, not _rises_until_rounding(native, x), curvature
    return x, False, curvature


def _rises_until_rounding(native: Executable, x: np.ndarray) -> bool:
    """Whether the climb ended only because some parameter can come no nearer to its bound.

    Towards a mode on a bound the gains shrink. Towards a pole each step gains as much as the last.
    """

    def height(position: int, distance: float) -> float:
        trial = x.copy()
        trial[position] = np.copysign(distance, x[position])
        return native.run(trial)[0]

    top = native.run(x)[0]
    for position in np.argsort(-abs(x))[: min(np.sum(abs(x) > NEAR_BOUND[-1]), MOST_RETREATING)]:
        first, second = np.diff([height(position, distance) for distance in NEAR_BOUND])
        beyond = height(position, abs(x[position]) + 5)
        if first > LEVEL and 0.9 < second / first < 1.1 and not -np.inf < beyond < top - TOLERANCE:
            return True
    return False


def _retreat(native: Executable, x: np.ndarray, height: float) -> np.ndarray | None:
    """A point above `height`, if there is one with far coordinates nearer to zero.

    They are drawn back all together, as the shares of a simplex may need, and then one by one.
    """
    far = np.argsort(-abs(x))[: np.sum(abs(x) > 2 * RETREATS[1])]
    best = x
    for moved in [far, *far[:MOST_RETREATING, None]] if len(far) else ():
        start = best
        for distance in RETREATS[abs(start[moved]).max() > RETREATS]:
            trial = start.copy()
            trial[moved] = np.clip(start[moved], -distance, distance)
            if (value := native.run(trial)[0]) > height:
                best, height = trial, value
    return None if best is x else best


def _lbfgs(native: Executable, x: np.ndarray, root: np.ndarray | None) -> np.ndarray:
    start = native.run(x)[0]

    def moved(z: np.ndarray) -> Any:
        return x + (z if root is None else root @ z)

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = native.run(moved(z))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1.0, np.zeros(len(z))  # worse than the start; infinity would end the search
        return start - value, -(gradient if root is None else gradient @ root)

    options = {"maxiter": ITERATIONS, "ftol": 1e-15, "gtol": 1e-9, "maxls": 50}
    # Its products are so small that BLAS's threads would only wait for each other.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        found = minimize(loss, np.zeros(len(x)), jac=True, method="L-BFGS-B", options=options)
    return moved(found.x) if loss(found.x)[0] <= 0 else x  # type: ignore[no-any-return]


def _curvature(native: Executable, x: np.ndarray, scale: np.ndarray) -> Curvature:
    """By central differences of the gradient, over a small share of each coordinate's `scale`."""
    reach = 1 + abs(x)
    steps = (x + np.clip(1e-4 * scale, 1e-14 * abs(x), 1e-3 * reach)) - x
    below, above = (native.run_rows(x + np.diag(step))[1] for step in (-steps, steps))
    with np.errstate(all="ignore"):
        hessian = (below - above) / (2 * steps[:, None])
        scale = abs(np.diag(hessian)) ** -0.5
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, reach)
        scaled = scale[:, None] * (hessian + hessian.T) / 2 * scale
    return Curvature(scale, *np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0)))
