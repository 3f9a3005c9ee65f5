"""The kernel for a gather or a scatter, chosen by the shape of its index, and its tables."""

import numpy as np

from pullback.ir.calls import Call, Encoded, Rows, Whole
from pullback.ir.graph import Node
from pullback.ir.kernels.encoding import WIDTH

# Mean rows per run, or per target, from which the special kernel is faster than the general one.
_REPEAT_RUNS, _SUM_RUNS, _SUM_GROUPS, _SHORT_RUNS, _RANGES = 6, 4, 24, 2, 12
_FUSED_ROWS = 256  # up to here, the compiled program turns ranges into shuffles by itself


def plan_gather(source: Node, index: np.ndarray) -> Call[Node]:
    rows = len(index)
    if _run_count(index) * _REPEAT_RUNS <= rows:
        return Call("repeat_runs", rows, [Whole(source), Encoded(index, _runs)], divisible=True)
    if period := _period(index):
        return Call("tile", rows, [Whole(source, int(index[0])), period])
    if _has_long_ranges(index):
        return Call("copy_ranges", rows, [Whole(source), Encoded(index, _ranges)], divisible=True)
    return Call("gather", rows, [Whole(source), Encoded(index, _indices)], divisible=True)


def plan_scatter(source: Node, index: np.ndarray) -> Call[Node]:
    if _has_short_runs(index):
        return streamed("sum_short_runs", source, Encoded(index, _runs))
    if _run_count(index) * _SUM_RUNS <= len(index):
        return streamed("sum_runs", source, Encoded(index, _runs))
    if index[0] == 0 and (period := _period(index)):
        return Call("sum_tiles", source.size, [Whole(source), period], accumulates=True)
    if _has_long_ranges(index):
        return streamed("sum_ranges", source, Encoded(index, _ranges))
    if np.count_nonzero(np.bincount(index)) * _SUM_GROUPS <= min(len(index), 512):
        return streamed(
            "sum_groups", source, Encoded(index, _group_sizes), Encoded(index, _group_rows)
        )
    return streamed("scatter", source, Encoded(index, _indices))


def streamed(kernel: str, source: Node, *others: Encoded | int) -> Call[Node]:
    """A kernel that adds up the rows of `source`, and cannot take one number for all of them."""
    rows = source.op != "broadcast"
    operands = [Rows(source) if rows else Whole(source), *others]
    return Call(kernel, source.size, operands, accumulates=True, divisible=rows)


def panels(matrix: np.ndarray) -> np.ndarray:
    """The layout that `kernels.products` describes."""
    rows, columns = matrix.shape
    if rows % WIDTH:
        matrix = np.vstack([matrix, np.zeros((-rows % WIDTH, columns))])
    return matrix.reshape(-1, WIDTH, columns).swapaxes(1, 2).reshape(-1)


def _run_count(index: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(index[1:] != index[:-1]))


def _has_short_runs(index: np.ndarray) -> bool:
    """Whether it counts up, with some rows for each position and none with over a vector's."""
    runs = int(index[-1] - index[0]) + 1
    if not WIDTH <= runs <= len(index) / _SHORT_RUNS or not np.isin(np.diff(index), (0, 1)).all():
        return False
    return bool((index[WIDTH:] > index[:-WIDTH]).all())


def _has_long_ranges(index: np.ndarray) -> bool:
    count = 1 + np.count_nonzero(np.diff(index) != 1)
    return bool(len(index) > _FUSED_ROWS and count * _RANGES <= len(index))


def _period(index: np.ndarray) -> int:
    """The length of the range that `index` repeats, or 0."""
    period = int(index[-1] - index[0]) + 1
    if not 1 < period < len(index) or len(index) % period:
        return 0
    return period if (index.reshape(-1, period) == index[0] + np.arange(period)).all() else 0


def _indices(index: np.ndarray) -> np.ndarray:
    return index.astype(np.int32)


def _ranges(index: np.ndarray) -> np.ndarray:
    return _runs(index, step=1)


def _runs(index: np.ndarray, step: int = 0) -> np.ndarray:
    starts = np.flatnonzero(np.append(True, np.diff(index) != step))
    pairs = np.column_stack([index[starts], np.diff(starts, append=len(index))])
    return np.append(len(starts), pairs).astype(np.int32)


def _group_sizes(index: np.ndarray) -> np.ndarray:
    return _runs(np.sort(index))


def _group_rows(index: np.ndarray) -> np.ndarray:
    return np.argsort(index, kind="stable").astype(np.int32)
