"""The best normal approximation along a path of L-BFGS: one path of Pathfinder.

Each iterate's estimate of the inverse Hessian defines a normal, and the one with the highest
evidence lower bound (ELBO) is kept (Zhang, Carpenter, Gelman and Vehtari, arXiv 2108.03782). So a
path that ends in the neck of a funnel still gives a normal from the bulk that it passed through.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.mcmc.nuts.metric import Metric

Run = Callable[[np.ndarray], tuple[float, np.ndarray]]
Pair = tuple[np.ndarray, np.ndarray]  # a step, and the fall in the gradient over it

HISTORY, SPACING = 12, 1.3  # steps that shape a normal; the ratio between the iterates judged
CHOOSING, JUDGING = 4, 16  # pairs of opposite draws for an ELBO
TRIALS, SETTLED = 30, 1e-6  # of a line search; a rise in log density that ends a path


class Normal(NamedTuple):
    """Its covariance is that of the `metric`. `height` is the mean log density at its draws."""

    mean: np.ndarray
    metric: Metric
    elbo: float = -math.inf
    height: float = -math.inf

    def draws(self, noise: np.ndarray) -> np.ndarray:
        """Rows of standard normal `noise` as draws."""
        scale, basis, variances = self.metric
        return np.asarray(
            self.mean + scale * (noise + noise @ basis.T * (variances**0.5 - 1) @ basis)
        )

    def log_density(self, rows: np.ndarray) -> np.ndarray:
        scale, basis, variances = self.metric
        z = (rows - self.mean) / scale
        squares = np.sum(z**2, axis=1) + (z @ basis.T) ** 2 @ (1 / variances - 1)
        return np.asarray((len(scale) - squares) / 2 - entropy(self.metric))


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


def _judged(run: Run, normal: Normal, noise: np.ndarray) -> Normal:
    """Draws of zero density are left out, which gives the bound of a truncated normal."""
    rows = normal.draws(np.vstack([noise, -noise]))
    heights = np.array([run(row)[0] for row in rows])
    ratios = heights - normal.log_density(rows)
    if not (kept := np.isfinite(ratios)).any():
        return normal._replace(elbo=-math.inf)
    elbo = ratios[kept].mean() + math.log(kept.mean())
    return normal._replace(elbo=float(elbo), height=float(heights[kept].mean()))


def _normals(run: Run, x: np.ndarray, iterations: int) -> Iterator[Normal]:
    """Those of ever rarer iterates, and of the last."""
    value, gradient = run(x)
    diagonal, pairs = np.ones(len(x)), deque[Pair](maxlen=HISTORY)
    reach, due = 1.0, 2.0
    for iteration in range(iterations):
        found = _line_search(run, x, value, gradient, _newton(diagonal, pairs, gradient), reach)
        if found is None:
            break
        step, fall, rise = found[0] - x, gradient - found[2], found[1] - value
        (x, value, gradient), reach = found, 1 + 2 * np.abs(step).max()
        if step @ fall > 0 and np.all((updated := _diagonal(diagonal, step, fall)) > 0):
            diagonal = updated
            pairs.append((step, fall))
        if rise < SETTLED:
            break
        if iteration >= due:
            due *= SPACING
            yield Normal(x + _newton(diagonal, pairs, gradient), _covariance(diagonal, pairs))
    yield Normal(x, _covariance(diagonal, pairs))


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
    a, b, c = fall @ (old * fall), fall @ step, step @ (step / old)
    new = b / (a / old * np.maximum(1 - step**2 / (old * c), 0) + fall**2)
    return np.where(np.isfinite(new), new, old)


def _newton(diagonal: np.ndarray, pairs: Sequence[Pair], gradient: np.ndarray) -> np.ndarray:
    """The inverse Hessian times the gradient, by the two-loop recursion."""
    shares = []
    for step, fall in reversed(pairs):
        shares.append(step @ gradient / (step @ fall))
        gradient = gradient - shares[-1] * fall
    heading = diagonal * gradient
    for (step, fall), share in zip(pairs, reversed(shares), strict=True):
        heading += (share - fall @ heading / (step @ fall)) * step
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
