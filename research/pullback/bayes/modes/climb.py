"""Climbing from one start to a density's peak, and its curvature there.

L-BFGS runs in rounds. Each after the first works in coordinates that the Hessian has whitened, so
that neither the parameters' units nor their correlations decide how close it gets. In a large model
only the units are taken out.

Next to a bound of its support, a parameter's transform is so flat that any point passes for a peak.
So a peak counts only once no step back from the bounds leads higher.

A lasso's density has a kink wherever a coefficient is zero. It is smooth while each keeps its sign,
so it is climbed with zero as a bound, and a coefficient crosses only if the far side leads higher.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize
from threadpoolctl import threadpool_limits

from pullback.ir.backends.executable import Executable

MAX_HESSIAN_SIZE = 2000
ROUNDS, ITERATIONS = 8, 1000
TOLERANCE = 1e-8  # what may be left to gain, in log density: a 7,000th of a standard deviation
FLAT = 1e-8  # the least eigenvalue, with a unit diagonal, that differences of gradients resolve
MOST_PROBED, PROBED_CELLS = 200, 1 << 20  # coordinates that are tried one by one, and their memory
# Unconstrained distances to which the farthest coordinates are drawn back. A sigmoid is 1 from 37.
RETREATS = np.arange(0.0, 40, 2)
NEAR_BOUND = (15.0, 20.0, 25.0)  # unconstrained, where a sigmoid still has digits
# A plateau falls by under LEVEL on one side and over WALL on the other, at one of these numbers of
# standard deviations. The short step sees one that a principal direction mixes with a true peak.
LEVEL, WALL, STEPS = 1e-3, 2.0, (1.0, 0.01)
BESIDE_ZERO = 1e-100  # where a coordinate rests on its kink, and still has a sign
CROSSINGS = 30  # times in a round that coordinates may change their sides of zero
SWEEPS, PROBES = 6, 6  # of the estimate of a large model's units, and random directions in each


@dataclass(frozen=True)
class Curvature:
    """Minus the Hessian is `vectors @ diag(values) @ vectors.T` in units of `scale`.

    A coordinate that rests on a kink has a `scale` of zero.
    """

    scale: np.ndarray
    values: np.ndarray
    vectors: np.ndarray

    @property
    def root(self) -> np.ndarray:
        """`root @ root.T` is the covariance, where the density is concave."""
        return self.scale[:, None] * self.vectors / np.sqrt(np.maximum(abs(self.values), FLAT))


class End(NamedTuple):
    """Where a climb ended. It is `settled` if nothing near it is higher.

    The rows of `level_steps` lead from there out on a plateau. A large model has no `curvature`.
    """

    x: np.ndarray
    settled: bool
    curvature: Curvature | None
    level_steps: np.ndarray


def climb(native: Executable, x: np.ndarray) -> End:
    """From `x`, on the density that `native` computes."""
    kinks, is_small = _kinks(native, len(x)), len(x) <= MAX_HESSIAN_SIZE
    curvature, scale = None, np.ones(len(x))
    for _ in range(ROUNDS):
        before = native.run(x)[0]
        if curvature or not kinks.any():
            x = _lbfgs(native, x, curvature.root if curvature else scale)
        if kinks.any():
            scale = _units(native, x, scale, kinks)
            x = _by_orthants(native, x, scale, kinks)
        value, gradient = native.run(x)
        tolerance, resting = TOLERANCE + 1e-14 * abs(value), kinks & (abs(x) <= BESIDE_ZERO)
        if (higher := _retreat(native, x, value + tolerance)) is not None:
            x, curvature, scale = higher, None, np.ones(len(x))
            continue
        if is_small:
            rough = _curvature(native, x, scale, resting).scale
            curvature = _curvature(native, x, np.where(resting, scale, rough), resting)
            scale = np.where(resting, scale, curvature.scale)
            if curvature.values[0] < -1e3 * FLAT:
                continue
            left, directions = np.sum((gradient @ curvature.root) ** 2) / 2, curvature.root.T
        else:
            scale = _units(native, x, scale, kinks)
            left = max(value - before, np.sum((gradient * scale)[~resting] ** 2) / 2)
            directions = _most_level(native, x, scale * ~resting)
        if left + np.sum((scale * _pull(native, x, resting)) ** 2) / 2 < tolerance:
            steps = np.vstack([sign * size * directions for sign in (1, -1) for size in STEPS])
            falls = value - np.array([native.run(x + step)[0] for step in steps])
            level = (falls < LEVEL) & ~(np.roll(falls, len(steps) // 2) < WALL)
            # Differences across a kink show a sharp peak, even where the density goes on rising.
            if falls.min() < -LEVEL * STEPS[-1]:
                x = x + steps[falls.argmin()]
                continue
            settled = not _rises_until_rounding(native, x)
            return End(np.where(resting, 0.0, x), settled, curvature, steps[level])
    return End(x, False, curvature, np.empty((0, len(x))))


def _kinks(native: Executable, size: int) -> np.ndarray:
    """For each coordinate, whether the density's slope drops at once as it passes zero."""
    below, above = (native.run(np.full(size, side))[1] for side in (-BESIDE_ZERO, BESIDE_ZERO))
    with np.errstate(all="ignore"):
        return below - above > BESIDE_ZERO**0.5 + 1e-14 * abs(above)


def _pull(native: Executable, x: np.ndarray, resting: np.ndarray) -> np.ndarray:
    """The slope with which the density rises on either side of each resting coordinate, or 0."""
    if not resting.any():
        return np.zeros(len(x))
    below, above = (native.run(np.where(resting, s, x))[1] for s in (-BESIDE_ZERO, BESIDE_ZERO))
    return resting * np.where(above > 0, above, np.minimum(below, 0))


def _by_orthants(
    native: Executable, x: np.ndarray, scale: np.ndarray, kinks: np.ndarray
) -> np.ndarray:
    """L-BFGS in which a coordinate with a kink changes sign only after it has come to rest."""
    for _ in range(CROSSINGS):
        signs, zero = np.where(x < 0, -1.0, 1.0), -x / scale
        low = np.where(kinks & (signs > 0), zero, -np.inf)
        high = np.where(kinks & (signs < 0), zero, np.inf)
        x = _lbfgs(native, x, scale, Bounds(low, high))
        pull = _pull(native, x, kinks & (abs(x) <= BESIDE_ZERO))
        if not (crossing := pull * signs < 0).any():
            break
        x = np.where(crossing, -x, x)
    return x


def _lbfgs(
    native: Executable, x: np.ndarray, root: np.ndarray, bounds: Bounds | None = None
) -> np.ndarray:
    """On `x + root @ z`, where a vector stands for a diagonal. `bounds` on z lie at kinks."""
    start = native.run(x)[0]

    def moved(z: np.ndarray) -> Any:
        point = x + (root * z if root.ndim == 1 else root @ z)
        if bounds is not None:
            point[z <= bounds.lb], point[z >= bounds.ub] = BESIDE_ZERO, -BESIDE_ZERO
        return point

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = native.run(moved(z))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1.0, np.zeros(len(z))  # worse than the start; infinity would end the search
        return start - value, -(gradient * root if root.ndim == 1 else gradient @ root)

    options = {"maxiter": ITERATIONS, "ftol": 1e-15, "gtol": 1e-9, "maxls": 50}
    # Its products are so small that BLAS's threads would only wait for each other.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        found = minimize(
            loss, np.zeros(len(x)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return moved(found.x) if loss(found.x)[0] <= 0 else x  # type: ignore[no-any-return]


def _small_steps(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For differences of the gradient: a small share of each `scale` that `x` can resolve."""
    return (x + np.clip(1e-4 * scale, 1e-14 * abs(x), 1e-3 * (1 + abs(x)))) - x


def _as_scale(curvatures: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The standard deviation that each gives, or else the size of its coordinate."""
    with np.errstate(all="ignore"):
        scale = abs(curvatures) ** -0.5
    return np.where(np.isfinite(scale) & (scale > 0), scale, 1 + abs(x))


def _curvature(
    native: Executable, x: np.ndarray, scale: np.ndarray, resting: np.ndarray
) -> Curvature:
    """By central differences of the gradient, with the `resting` coordinates held."""
    steps = _small_steps(x, scale)
    below, above = (native.run_rows(x + np.diag(step))[1] for step in (-steps, steps))
    with np.errstate(all="ignore"):
        hessian = (below - above) / (2 * steps[:, None])
        scale = _as_scale(np.diag(hessian), x) * ~resting
        scaled = scale[:, None] * (hessian + hessian.T) / 2 * scale + np.diag(resting)
    return Curvature(scale, *np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0)))


def _units(native: Executable, x: np.ndarray, scale: np.ndarray, kinks: np.ndarray) -> np.ndarray:
    """Scales in which the Hessian's rows are equally long, from its products with random signs.

    This is Ruiz's equilibration without the matrix (Bradley and Murray, arXiv 1110.2805).
    """
    rng = np.random.default_rng(0)
    for _ in range(SWEEPS):
        steps = _small_steps(x, scale)
        centre = x + 2 * np.copysign(steps, x) * kinks  # so that no step crosses one
        moves = steps * rng.choice([-1.0, 1.0], (PROBES, len(x)))
        below, above = (native.run_rows(centre + move)[1] for move in (-moves, moves))
        with np.errstate(all="ignore"):
            scale = _as_scale(np.mean((below - above) ** 2, axis=0) ** 0.5 / (2 * steps), x)
    return scale


def _most_level(native: Executable, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A step of one `scale` along each of the coordinates that are least steep further out."""
    slopes = abs(native.run(x + np.copysign(0.1 * scale, x))[1] * scale)
    ranked = np.argsort(np.where(scale > 0, slopes, np.inf))
    chosen = ranked[: min(MOST_PROBED, 1 + PROBED_CELLS // len(x))]
    return scale * (chosen[:, None] == np.arange(len(scale)))


def _rises_until_rounding(native: Executable, x: np.ndarray) -> bool:
    """Whether the climb ended only because some parameter can come no nearer to its bound.

    Towards a mode on a bound the gains shrink. Towards a pole each step gains as much as the last.
    """

    def height(position: int, distance: float) -> float:
        trial = x.copy()
        trial[position] = np.copysign(distance, x[position])
        return native.run(trial)[0]

    top = native.run(x)[0]
    for position in np.argsort(-abs(x))[: min(np.sum(abs(x) > NEAR_BOUND[-1]), MOST_PROBED)]:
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
    for moved in [far, *far[:MOST_PROBED, None]] if len(far) else ():
        start = best
        for distance in RETREATS[abs(start[moved]).max() > RETREATS]:
            trial = start.copy()
            trial[moved] = np.clip(start[moved], -distance, distance)
            if (value := native.run(trial)[0]) > height:
                best, height = trial, value
    return None if best is x else best
