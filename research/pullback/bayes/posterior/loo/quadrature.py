"""Many integrals of a few dimensions at once, by a lattice rule around each one's peaks.

Points have the shape (dimensions, draws, rows), and a log density gives (draws, rows).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Which = np.ndarray | slice
LogDensity = Callable[[Which, np.ndarray], np.ndarray]
"""Of the draws that some points belong to, and those points."""

MOST_DIMENSIONS = 6
_GENERATOR = 17797  # of a Korobov lattice that can be doubled (Hickernell et al., SISC 22, 2000)
_FEWEST_POINTS, _MOST_POINTS, _MOST_SWEEPS = 16, 256, 20
_TOLERANCE, _WORST = 0.05, 0.5  # of the error in a log integral, as root mean square over the draws
_MOST_PEAKS, _SEARCHED_DRAWS = 4, 3
_DISTANCES = 2 * 1.3 ** np.arange(40)  # in standard deviations, at which another peak is sought
_LEAST_MASS, _MOST_WEIGHT = 0.01, 4.0  # of a peak that needs no lattice, relative to the main one


class _Peak(NamedTuple):
    """Nearly a mode, and triangular axes in which the curvature there is nearly the identity."""

    mode: np.ndarray
    axes: np.ndarray
    height: np.ndarray
    settled: np.ndarray

    @property
    def widths(self) -> np.ndarray:
        return np.moveaxis(np.diagonal(self.axes), -1, 0)

    @property
    def log_volume(self) -> np.ndarray:
        return np.asarray(np.log(self.widths).sum(axis=0))

    def at(self, draws: np.ndarray) -> "_Peak":
        return _Peak(*(field[..., draws, :] for field in self))

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        found, offset = np.empty(points.shape), points - self.mode
        for k in reversed(range(len(self.axes))):
            found[k] = offset[k] / self.axes[k, k]
            offset = offset - found[k] * self.axes[k]
        return found

    def log_cauchy(self, points: np.ndarray) -> np.ndarray:
        """The log density of the lattice's points."""
        return np.asarray(_log_cauchy(self.coordinates(points)) - self.log_volume)


def log_integral(
    density: LogDensity, start: np.ndarray, scale: np.ndarray, through: np.ndarray | None = None
) -> np.ndarray:
    """NaN for the rows where the rule does not settle. `start` and `scale` are rough guesses.

    A lattice is mapped through a Cauchy distribution and shifted at random, so the integral is
    unbiased. Given a draw from each integrand, it passes `through` that, and then the integral's
    reciprocal is unbiased, which is what an importance weight needs. Several peaks have a lattice
    each, and their points are weighted as draws from the mixture.
    """
    with np.errstate(all="ignore"):
        peaks, has_more = _peaks(density, start, scale)
        if through is None or len(peaks) > 1:
            shifts = np.random.default_rng(0).random((len(peaks), *start.shape))
        else:
            shifts = np.arctan(peaks[0].coordinates(through))[None] / np.pi
        generator = np.array([_GENERATOR**k % _MOST_POINTS for k in range(len(start))])
        volumes = [peak.log_volume for peak in peaks]

        def log_weight(k: int, fraction: float) -> np.ndarray:
            t = np.tan(np.pi * (shifts[k] + (fraction * generator % 1)[:, None, None]))
            points = peaks[k].mode + np.einsum("jk...,j...->k...", peaks[k].axes, t)
            others = [peak.log_cauchy(points) for peak in peaks if peak is not peaks[k]]
            proposal = functools.reduce(np.logaddexp, others, _log_cauchy(t) - volumes[k])
            return np.asarray(density(slice(None), points) - proposal)

        def log_mean(fractions: np.ndarray) -> np.ndarray:
            values = np.array([log_weight(k, at) for k in range(len(peaks)) for at in fractions])
            top = np.nan_to_num(values.max(axis=0), neginf=0)
            return np.asarray(top + np.log(np.exp(values - top).sum(axis=0) / len(fractions)))

        count = _FEWEST_POINTS // 2
        total = log_mean(np.arange(count) / count)
        while True:
            between = log_mean((np.arange(count) + 0.5) / count)
            error = np.sqrt(np.mean(np.tanh((total - between) / 2) ** 2, axis=0))
            total, count = np.logaddexp(total, between) - np.log(2), 2 * count
            if count == _MOST_POINTS or not (error > _TOLERANCE).any():
                return np.where((error < _WORST) & ~has_more, total, np.nan)


def _log_cauchy(t: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(np.prod(np.pi * (1 + t * t), axis=0)))


def _peaks(
    density: LogDensity, start: np.ndarray, scale: np.ndarray
) -> tuple[list[_Peak], np.ndarray]:
    """As many as the row with the most has, and the rows that have still more.

    At a few draws, it climbs from wherever the density rises again along the first peak's axes.
    """
    whole, rows = functools.partial(density, slice(None)), np.arange(start.shape[2])
    first, eye = _laplace(whole, start, scale), np.eye(len(start))
    steps = np.tile(np.kron(np.r_[eye, -eye], _DISTANCES[:, None]), (_SEARCHED_DRAWS, 1))
    draws = np.linspace(0, start.shape[1] - 1, _SEARCHED_DRAWS, dtype=int)
    draws = draws.repeat(len(steps) // _SEARCHED_DRAWS)
    origin = first.at(draws)
    points = origin.mode + np.einsum("nj,jknr->knr", steps, origin.axes)
    heights = density(draws, points).reshape(-1, len(_DISTANCES), len(rows))
    rises = (np.diff(heights, axis=1, prepend=np.inf) > 0.01).any(axis=2).ravel()
    if not rises.any():
        return [first], np.zeros(len(rows), bool)
    draws, origin = draws[rises], first.at(draws[rises])
    found = _laplace(functools.partial(density, draws), points[:, rises], origin.widths)

    def followed(peak: _Peak, chosen: np.ndarray) -> _Peak:
        """Each row's chosen one, at every draw."""
        begin = np.broadcast_to(peak.mode[:, None, chosen, rows], start.shape)
        return _laplace(whole, begin, peak.widths[:, None, chosen, rows])

    peaks = [first]
    while True:
        missed = _missed_mass(found, [peak.at(draws) for peak in peaks])
        if not (has_more := missed.any(axis=0)).any() or len(peaks) == _MOST_PEAKS:
            return peaks, np.asarray(has_more)
        if len(peaks) == 1:  # From between two peaks, the draws may have gone to either.
            peaks = [followed(origin, missed.argmax(axis=0))]
        either = (np.where(has_more, *pair) for pair in zip(found, origin, strict=True))
        peaks.append(followed(_Peak(*either), missed.argmax(axis=0)))


def _missed_mass(found: _Peak, peaks: list[_Peak]) -> np.ndarray:
    """That of the peaks `found`, over the main one's. 0 if it is slight, or the lattices see it."""

    def log_weight(peak: _Peak) -> np.ndarray:
        proposals = [each.log_cauchy(peak.mode) for each in peaks]
        return np.asarray(peak.height - np.logaddexp.reduce(proposals))

    main = np.max([peak.height + peak.log_volume for peak in peaks], axis=0)
    mass = np.exp(found.height + found.log_volume - main)
    weight = np.exp(log_weight(found) - np.max(list(map(log_weight, peaks)), axis=0))
    return np.where(found.settled & (mass > _LEAST_MASS) & (weight > _MOST_WEIGHT), mass, 0)


def _laplace(
    density: Callable[[np.ndarray], np.ndarray], start: np.ndarray, scale: np.ndarray
) -> _Peak:
    """Newton's method along conjugate directions, with differences over a standard deviation."""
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
    return _Peak(mode, axes, top, settled)
