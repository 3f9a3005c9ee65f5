"""Many integrals of a few dimensions at once, by a lattice rule around each one's mode.

Points have the shape (dimensions, draws, rows), and a log density gives (draws, rows).
"""

from collections.abc import Callable

import numpy as np

LogDensity = Callable[[np.ndarray], np.ndarray]

MOST_DIMENSIONS = 6
_GENERATOR = 17797  # of a Korobov lattice that can be doubled (Hickernell et al., SISC 22, 2000)
_FEWEST_POINTS, _MOST_POINTS, _MOST_SWEEPS = 16, 256, 20
_TOLERANCE, _WORST = 0.05, 0.5  # of the error in a log integral, as root mean square over the draws


def log_integral(
    density: LogDensity, start: np.ndarray, scale: np.ndarray, through: np.ndarray | None = None
) -> np.ndarray:
    """NaN for the rows where the rule does not settle. `start` and `scale` are rough guesses.

    The lattice is mapped through a Cauchy distribution and shifted at random, so the integral is
    unbiased. Given a draw from each integrand, it passes `through` that, and then the integral's
    reciprocal is unbiased, which is what an importance weight needs.
    """
    with np.errstate(all="ignore"):
        mode, axes = _laplace(density, start, scale)
        if through is None:
            shift = np.random.default_rng(0).random(mode.shape)
        else:
            shift = np.arctan(_coordinates(axes, through - mode)) / np.pi
        generator = np.array([_GENERATOR**k % _MOST_POINTS for k in range(len(mode))])

        def log_mean(fractions: np.ndarray) -> np.ndarray:
            values = np.empty((len(fractions), *mode.shape[1:]))
            for value, fraction in zip(values, fractions, strict=True):
                t = np.tan(np.pi * (shift + (fraction * generator % 1)[:, None, None]))
                value[...] = density(mode + np.einsum("jk...,j...->k...", axes, t))
                value += np.log(np.prod(np.pi * (1 + t * t), axis=0))
            top = np.nan_to_num(values.max(axis=0), neginf=0)
            return np.asarray(top + np.log(np.exp(values - top).mean(axis=0)))

        count = _FEWEST_POINTS // 2
        total = log_mean(np.arange(count) / count)
        while True:
            between = log_mean((np.arange(count) + 0.5) / count)
            error = np.sqrt(np.mean(np.tanh((total - between) / 2) ** 2, axis=0))
            total, count = np.logaddexp(total, between) - np.log(2), 2 * count
            if count == _MOST_POINTS or not (error > _TOLERANCE).any():
                break
        volume = sum(np.log(axes[k, k]) for k in range(len(axes)))
        return np.where(error < _WORST, total + volume, np.nan)


def _laplace(
    density: LogDensity, start: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Nearly the mode, and triangular axes in which the curvature there is nearly the identity.

    Newton's method along conjugate directions, with differences over about a standard deviation.
    """
    mode, axes = start.copy(), np.zeros((len(start), *start.shape))
    for k, axis in enumerate(axes):
        axis[k] = scale[k]
    top, damping = density(mode), np.ones(start.shape)
    for _ in range(_MOST_SWEEPS):
        settled = np.ones(top.shape, bool)
        for k, axis in enumerate(axes):
            for other in axes[:k]:
                along, across = (axis + other) / 4, (axis - other) / 4
                mixed = density(mode + along) + density(mode - along)
                mixed -= density(mode + across) + density(mode - across)
                axis += np.where(np.isfinite(mixed), 4 * mixed, 0).clip(-30, 30) * other
            up, down = density(mode + axis), density(mode - axis)
            curvature = 2 * top - up - down
            curvature[~np.isfinite(curvature)] = 4
            step = np.nan_to_num((up - down) / 2 / np.maximum(curvature, 0.1), posinf=1, neginf=-1)
            trial = density(mode + (damped := damping[k] * step) * axis)
            damping[k] = np.where(trial >= top, np.minimum(2 * damping[k], 1), damping[k] / 4)
            moved = np.zeros(top.shape)
            for length, value in ((damped, trial), (1.0, up), (-1.0, down)):
                moved, top = np.where(value > top, length, moved), np.maximum(value, top)
            mode += moved * axis
            axis /= np.sqrt(curvature.clip(0.1, 1000))
            settled &= (np.abs(step) < 1) & (curvature > 0.4) & (curvature < 2.5)
        if settled.mean(axis=0).min() > 0.95:
            break
    return mode, axes


def _coordinates(axes: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """How far along each of the triangular `axes` an `offset` lies."""
    found = np.empty(offset.shape)
    for k in reversed(range(len(axes))):
        found[k] = offset[k] / axes[k, k]
        offset = offset - found[k] * axes[k]
    return found
