"""A low-rank or dense metric from a window of warm-up draws and their gradients.

The inverse metric S that minimises the Fisher divergence between the whitened posterior and a
standard normal solves S cov(gradients) S = cov(draws) (Seyboldt et al., arXiv 2603.18845). For a
Gaussian posterior that is its covariance exactly, from any draws that span the space.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pullback.bayes.sampler_settings import MetricKind

RIDGE = 1e-6
MAX_RANK = 64
SMALL = 64  # parameters, up to which an estimate costs next to nothing and is precise
# A low-rank metric ignores variances within this factor of one.
CUTOFF, SMALL_CUTOFF = 2.0, 1.4
MIN_DRAWS, WINDOW = 12, 300
AUTO_CELLS = 1 << 22  # draws × parameters that "auto" may hold for a refit
BLOCK = 4  # neighbouring draws that are held out together
# In a model that is not small, "auto" looks for directions after either sign of correlation, and
# keeps them if their variances span this ratio. Lesser ones seldom repay their cost.
LONG_TRAJECTORY, HIGH_INFLATION, WIDE_RATIO = 30.0, 20.0, 30.0
# Where a refit costs less than its window's gradients did, lesser directions are kept too, until
# they would add a fifth to a gradient. These are nanoseconds for each product, times those factors.
REFIT_COST, DIRECTION_COST = 2.0, 2.0

_blas_lock = threading.Lock()  # the number of BLAS threads belongs to the whole process


class Metric(NamedTuple):
    """diag(scale) (I + basis.T diag(variances - 1) basis) diag(scale), as an inverse metric."""

    scale: np.ndarray
    basis: np.ndarray
    variances: np.ndarray


class Window(NamedTuple):
    """Consecutive warm-up draws."""

    transitions: np.ndarray
    positions: np.ndarray
    gradients: np.ndarray

    def after_arrival(self) -> "Window":
        """Without the first draws, if the chain was still climbing then."""
        heights = self.transitions["log_density"]
        arrival = np.argmax(heights >= heights[len(heights) // 2 :].min())
        return Window(*(part[arrival:] for part in self))


def window_length(kind: MetricKind, size: int) -> int:
    """The most draws that a refit uses."""
    auto, dense = min(WINDOW, AUTO_CELLS // size), max(WINDOW, 4 * size)
    return {"auto": auto, "diagonal": 0, "low_rank": WINDOW, "dense": dense}[kind]


def refit(
    kind: MetricKind, window: Window, has_directions: bool, cost: float = 0.0
) -> Metric | None:
    """The metric to go on with, or None to keep the present one. A gradient takes `cost` ns."""
    draws, size = window.positions.shape
    if kind == "diagonal" or draws < MIN_DRAWS or (kind == "auto" and size == 1):
        return None
    transitions, positions, gradients = window.after_arrival()
    if kind != "auto" or size <= SMALL:
        return estimate(positions, gradients, dense=kind == "dense")

    steps, span = np.median(transitions["steps"]), min(size, 2 * draws)
    is_cheap = REFIT_COST * size * span**2 < steps * cost * draws and draws >= WINDOW / 3
    correlated = steps > LONG_TRAJECTORY or _inflation(positions, gradients) > HIGH_INFLATION
    if not (has_directions or is_cheap or correlated):
        return None
    found = estimate(positions, gradients, dense=False)
    if found and found.variances.max(initial=1) < WIDE_RATIO * found.variances.min(initial=1):
        rank = int(cost / (DIRECTION_COST * size)) if is_cheap else 0
        return Metric(found.scale, found.basis[:rank], found.variances[:rank])
    return found


def estimate(positions: np.ndarray, gradients: np.ndarray, dense: bool) -> Metric | None:
    """The metric for (draws, size) arrays, or None if they cannot support one.

    Directions come from two thirds of the draws and their variances from the rest. A direction
    that only fitted noise then gets a variance near one and does no harm. The two parts are
    interleaved, because a chain that drifts along a funnel changes its scale as it goes.
    """
    if len(positions) < MIN_DRAWS:
        return None
    with one_blas_thread(), np.errstate(all="ignore"):
        scale = np.sqrt(positions.std(axis=0) / gradients.std(axis=0))
        if not np.all((scale > 0) & np.isfinite(scale)):
            return None
        x = (positions - positions.mean(axis=0)) / scale
        g = (gradients - gradients.mean(axis=0)) * scale
        held = np.arange(len(x)) // BLOCK % 3 == 2
        try:
            basis = _directions(x[~held], g[~held])
        except np.linalg.LinAlgError:
            return None
        variances = np.sqrt(_spread(x[held], basis) / _spread(g[held], basis))
    if not np.all(np.isfinite(variances)):
        return None
    if dense:
        return Metric(scale, basis, variances)
    distance = np.abs(np.log(variances))
    cutoff = SMALL_CUTOFF if len(scale) <= SMALL else CUTOFF
    keep = np.argsort(-distance)[: min(MAX_RANK, np.sum(distance > np.log(cutoff)))]
    return Metric(scale, basis[keep], variances[keep])


def _inflation(positions: np.ndarray, gradients: np.ndarray) -> float:
    """The largest var(x) var(gradient), which for a Gaussian is 1 / (1 - R²) of x on the others.

    Mean absolute deviations keep a heavy tail from passing for a correlation.
    """
    x, g = (np.abs(rows - rows.mean(axis=0)).mean(axis=0) for rows in (positions, gradients))
    return float(np.max(x * g) * np.pi / 2) ** 2


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Idle BLAS threads spin on the chains' cores, and their number would change the rounding."""
    with _blas_lock, _thread_pools().limit(limits=1, user_api="blas"):
        yield


@functools.cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _spread(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return np.mean((rows @ basis.T) ** 2, axis=0) + RIDGE


def _directions(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    """The eigenvectors of S, as rows, within the span of the draws and gradients."""
    count, size = x.shape
    if 2 * count < size:
        span = np.linalg.qr(np.concatenate([x, g]).T)[0]
        return _directions(x @ span, g @ span) @ span.T
    ridge = RIDGE * np.eye(size)
    # With cov(g) = L L.T, the solution is S = L^-T (L.T cov(x) L)^(1/2) L^-1.
    lower = np.linalg.cholesky(g.T @ g / count + ridge)
    values, vectors = np.linalg.eigh(lower.T @ (x.T @ x / count + ridge) @ lower)
    root = np.linalg.solve(lower.T, vectors) * np.maximum(values, RIDGE**2) ** 0.25
    return np.linalg.eigh(root @ root.T)[1].T
