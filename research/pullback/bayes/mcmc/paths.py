"""The best normal approximation along a path of L-BFGS: one path of Pathfinder.

Each iterate's estimate of the inverse Hessian defines a normal, and the one with the highest
evidence lower bound (ELBO) is kept (Zhang, Carpenter, Gelman and Vehtari, arXiv 2108.03782). So a
path that ends in the neck of a funnel still gives a normal from the bulk that it passed through.

L-BFGS knows only a few directions, so that ELBO may be far below the log mass of a correlated mode.
Before modes are compared, `refined` fits each one's whole covariance.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.mcmc.nuts.metric import Metric

Run = Callable[[np.ndarray], tuple[float, np.ndarray]]
Pair = tuple[np.ndarray, np.ndarray]  # a step, and the fall in the gradient over it

HISTORY, SPACING = 12, 1.3  # steps that shape a normal; the ratio between the iterates judged
CHOOSING, JUDGING = 4, 16  # pairs of opposite draws for an ELBO
TRIALS, SETTLED = 30, 1e-6  # of a line search; a rise in log density that ends a path
MOST_REFINED, ROUNDS, GAIN = 300, 25, 0.05  # parameters; a rise in ELBO that is worth a round
RATES, GROWTH = (1.0, 0.3, 0.1), 25.0  # of a round; the most that it multiplies a variance by
UNSEEN = 20.0  # log mass that may be missed for each unit of misfit, if the normal is not refined
# The search for other modes: each pair of starts is so many standard deviations out on opposite
# sides, and is followed for at most so many iterations.
DISTANCES, SEARCH_ITERATIONS = np.geomspace(6, 30, 8), 50


class Normal(NamedTuple):
    """Its covariance is that of the `metric`. `height` is the mean log density at its draws.

    The log ratios of the density to the normal have the mean `elbo` and the variance `misfit`.
    """

    mean: np.ndarray
    metric: Metric
    elbo: float = -math.inf
    height: float = -math.inf
    misfit: float = 0.0

    def most_mass(self) -> float:
        """A generous estimate of its mode's log mass, once it has been through `refined`."""
        size = len(self.mean)
        return self.elbo + min(self.misfit, size) * (2 if size <= MOST_REFINED else UNSEEN)

    def draws(self, noise: np.ndarray) -> np.ndarray:
        """Rows of standard normal `noise` as draws."""
        scale, basis, variances = self.metric
        return np.asarray(
            self.mean + scale * (noise + noise @ basis.T * (variances**0.5 - 1) @ basis)
        )

    def squared_distance(self, rows: np.ndarray) -> np.ndarray:
        """From the mean, in standard deviations."""
        scale, basis, variances = self.metric
        z = (rows - self.mean) / scale
        return np.asarray((z * z).sum(axis=-1) + (z @ basis.T) ** 2 @ (1 / variances - 1))

    def log_density(self, rows: np.ndarray) -> np.ndarray:
        return (len(self.mean) - self.squared_distance(rows)) / 2 - entropy(self.metric)


class Iterate(NamedTuple):
    """A point of L-BFGS, its Newton step, and the two parts of its inverse Hessian."""

    x: np.ndarray
    heading: np.ndarray
    diagonal: np.ndarray
    pairs: Sequence[Pair]


def entropy(metric: Metric) -> float:
    """Of a normal with the metric as its covariance."""
    each = np.log(metric.scale) + math.log(2 * math.pi * math.e) / 2
    return float(each.sum() + np.log(metric.variances).sum() / 2)


def best_normal(run: Run, start: np.ndarray, rng: np.random.Generator, iterations: int) -> Normal:
    """`run` gives the log density and its gradient, which must be finite at `start`."""
    with np.errstate(all="ignore"):
        noise = rng.standard_normal((CHOOSING, len(start)))
        normals = (_judged(run, each, noise) for each in _normals(run, start, iterations))
        best = max(normals, key=lambda each: each.elbo)
        return _judged(run, best, rng.standard_normal((JUDGING, len(start))))


def far_starts(known: Sequence[Normal], rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Pairs of points on opposite sides of the `known` modes.

    Starts near zero all lead to the same mode if the data are far from it, as when a wide noise
    explains away a conflict with the prior.
    """
    for normal, distance in zip(itertools.cycle(known), DISTANCES):
        noise = distance * rng.standard_normal(len(normal.mean))
        yield from normal.draws(np.array([noise, -noise]))


def other_modes(
    run: Run, known: Sequence[Normal], starts: Iterable[np.ndarray], rng: np.random.Generator
) -> list[Normal]:
    """Normals at the ends of those paths from the `starts` that lead to no `known` one."""
    known, count, size = list(known), len(known), len(known[0].mean)
    bulk = size + 3 * math.sqrt(2 * size)  # a squared distance, within which nearly all draws lie
    with np.errstate(all="ignore"):
        for start in starts:
            value, gradient = run(start)
            if not (math.isfinite(value) and np.isfinite(gradient).all()):
                continue
            for point in _iterates(run, start, SEARCH_ITERATIONS):
                if any(each.squared_distance(point.x) < bulk for each in known):
                    break
            else:
                end = Normal(point.x, _covariance(point.diagonal, point.pairs))
                known.append(_judged(run, end, rng.standard_normal((JUDGING, size))))
    return [each for each in known[count:] if math.isfinite(each.elbo)]


def refined(run: Run, normal: Normal, rng: np.random.Generator) -> Normal:
    """The normal after as many rounds of natural-gradient ascent as raise its ELBO."""
    size = len(normal.mean)
    with np.errstate(all="ignore"):
        noise = rng.standard_normal((JUDGING, size))
        normal = _judged(run, normal, noise)
        for _ in range(ROUNDS if size <= MOST_REFINED else 0):
            trials = (_judged(run, each, noise) for each in _ascents(run, normal, rng))
            if not (better := next((t for t in trials if t.elbo > normal.elbo + GAIN), None)):
                break
            normal = better
        return _judged(run, normal, rng.standard_normal((JUDGING, size)))


def _ascents(run: Run, normal: Normal, rng: np.random.Generator) -> Iterator[Normal]:
    """Ever shorter steps to the normal whose gradients are the regression of those at the draws."""
    size = len(normal.mean)
    root = normal._replace(mean=np.zeros(size)).draws(np.eye(size))
    noise = rng.standard_normal((2 * size + JUDGING, size))
    noise = np.vstack([noise, -noise])
    values, gradients = map(np.array, zip(*map(run, normal.mean + noise @ root), strict=True))
    kept = np.isfinite(values) & np.isfinite(slopes := gradients @ root.T).all(axis=1)
    fit = np.linalg.lstsq(np.column_stack([np.ones(len(noise)), noise])[kept], slopes[kept])[0]
    if not np.isfinite(np.square(fit).sum()):
        return
    precisions, vectors = np.linalg.eigh(-(fit[1:] + fit[1:].T) / 2)
    for rate in RATES:
        stretch = vectors / np.sqrt(np.maximum(1 - rate + rate * precisions, 1 / GROWTH))
        factor = stretch.T @ root
        scale = np.linalg.norm(factor, axis=0)
        if np.isfinite(factor / scale).all():
            _, widths, basis = np.linalg.svd(factor / scale)
            metric = Metric(scale, basis, np.maximum(widths**2, 1e-12))
            yield Normal(normal.mean + rate * fit[0] @ stretch @ factor, metric)


def _judged(run: Run, normal: Normal, noise: np.ndarray) -> Normal:
    """Draws of zero density are left out, which gives the bound of a truncated normal."""
    rows = normal.draws(np.vstack([noise, -noise]))
    heights = np.array([run(row)[0] for row in rows])
    ratios = heights - normal.log_density(rows)
    if not (kept := np.isfinite(ratios)).any():
        return normal._replace(elbo=-math.inf)
    elbo = ratios[kept].mean() + math.log(kept.mean())
    height, misfit = float(heights[kept].mean()), float(ratios[kept].var())
    return normal._replace(elbo=float(elbo), height=height, misfit=misfit)


def _normals(run: Run, start: np.ndarray, iterations: int) -> Iterator[Normal]:
    """Those of ever rarer iterates, and of the last."""
    due = 3.0
    for number, (x, heading, diagonal, pairs) in enumerate(_iterates(run, start, iterations)):
        if number >= due:
            due = 1 + (due - 1) * SPACING
            yield Normal(x + heading, _covariance(diagonal, pairs))
    yield Normal(x, _covariance(diagonal, pairs))


def _iterates(run: Run, x: np.ndarray, iterations: int) -> Iterator[Iterate]:
    value, gradient = run(x)
    diagonal, pairs = np.ones(len(x)), deque[Pair](maxlen=HISTORY)
    reach, rise = 1.0, math.inf
    for _ in range(iterations):
        heading = _newton(diagonal, pairs, gradient)
        yield Iterate(x, heading, diagonal, pairs)
        if rise < SETTLED or not (found := _line_search(run, x, value, gradient, heading, reach)):
            break
        step, fall, rise = found[0] - x, gradient - found[2], found[1] - value
        (x, value, gradient), reach = found, 1 + 2 * np.abs(step).max()
        if step @ fall > 0 and np.all((updated := _diagonal(diagonal, step, fall)) > 0):
            diagonal = updated
            pairs.append((step, fall))


def _line_search(
    run: Run, x: np.ndarray, value: float, gradient: np.ndarray, heading: np.ndarray, reach: float
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A higher point with a lesser slope, by bisection. No coordinate moves beyond `reach`."""
    slope, longest, found = gradient @ heading, reach / np.abs(heading).max(), None
    low, high, length = 0.0, math.inf, min(1.0, longest)
    for _ in range(TRIALS if slope > 0 else 0):
        height, slopes = run(trial := x + length * heading)
        if height >= value + 1e-4 * length * slope and np.isfinite(slopes).all():
            low, found = length, (trial, height, slopes)
            if slopes @ heading <= 0.9 * slope or length == longest:
                break
        else:
            high = length
        length = min(2 * length, longest) if math.isinf(high) else low + (high - low) / 3
    return found


def _diagonal(old: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The diagonal of a BFGS update, rescaled as by Gilbert and Lemaréchal (1989)."""
    a, b, c = fall.dot(old * fall), fall.dot(step), step.dot(step / old)
    new = b / (a / old * np.maximum(1 - step**2 / (old * c), 0) + fall**2)
    return np.where(np.isfinite(new), new, old)


def _newton(diagonal: np.ndarray, pairs: Sequence[Pair], gradient: np.ndarray) -> np.ndarray:
    """The inverse Hessian times the gradient, by the two-loop recursion."""
    shares = []
    for step, fall in reversed(pairs):  # on short vectors, `dot` takes half the time of `@`
        shares.append(step.dot(gradient) / step.dot(fall))
        gradient = gradient - shares[-1] * fall
    heading = diagonal * gradient
    for (step, fall), share in zip(pairs, reversed(shares), strict=True):
        heading += (share - fall.dot(heading) / step.dot(fall)) * step
    return np.asarray(heading)


def _covariance(diagonal: np.ndarray, pairs: Sequence[Pair]) -> Metric:
    """The same inverse Hessian. It differs from its diagonal start only in the pairs' span."""
    scale = np.sqrt(diagonal)
    scaled = np.array([(step / scale, fall * scale) for step, fall in pairs])
    span = np.linalg.qr(scaled.reshape(-1, len(scale)).T)[0]
    inner = identity = np.eye(span.shape[1])
    for step, fall in scaled.reshape(-1, 2, len(scale)) @ span:
        away = identity - np.outer(step, fall) / (step @ fall)
        inner = away @ inner @ away.T + np.outer(step, step) / (step @ fall)
    variances, vectors = np.linalg.eigh(inner if np.isfinite(inner).all() else identity)
    return Metric(scale, (span @ vectors).T, np.maximum(variances, 1e-12))
