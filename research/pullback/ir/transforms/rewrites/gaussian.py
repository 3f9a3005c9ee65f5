"""Weighted sums of squares of data minus a mean, reduced to sufficient statistics.

Over the rows of a cell, in which mean m and scale are the same,

    sum w (y - m)² = W (ybar - m)² + sum w (y - ybar)².

Both parts are sums of squares of differences that are taken first, so nothing cancels however
far y is from zero. Where m is linear in few unknowns, `quadratic_form` goes further.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.transforms.rewrites.partitions import MIN_ROWS, Partition, Partitions
from pullback.ir.transforms.rewrites.quadratic_form import as_quadratic_form
from pullback.ir.transforms.rewrites.totals import Objective, Summand

_SCALE_VARIES = "the scale is a different parameter from row to row"


def sufficient_statistics(f: Builder, objective: Objective) -> Objective:
    partitions, summands = Partitions(), []
    for summand in objective.summands:
        with f.at(summand.node.origin):
            summands += _reduced(f, summand, partitions) or [summand]
    return Objective(summands, objective.guards)


def _reduced(f: Builder, summand: Summand, partitions: Partitions) -> list[Summand] | None:
    size, factor = summand.node.size, summand.factor
    weights = np.broadcast_to(summand.weights, size)
    if size < MIN_ROWS or summand.node.value is not None or not (found := _square(f, summand.node)):
        return None
    residual, scale, precision = found
    sign = np.sign(weights[0])
    if not (weights * sign > 0).all() or not np.isfinite(weights).all():
        _refuse(f, "its rows have weights of both signs, or of zero")
        return None
    data, mean = _data_and_mean(f, residual)
    if not np.isfinite(data).all():
        _refuse(f, "its data are not all finite")
        return None
    if not all(_can_be_squared(each) for each in (data, weights)):
        _refuse(f, "its data or weights are too large or too small to square")
        return None
    varying = [each for each in (scale, precision) if each.size > 1]
    cells = partitions.join([mean, *varying], size)
    rows, rest, spread = np.arange(size), np.zeros(size), np.zeros(1)
    if cells is not None:
        rows = cells.first
        weights, data, rest, spread = _statistics(cells, weights, data)
        scale, precision = (f.gather(x, rows) if x.size > 1 else x for x in (scale, precision))

    def squares(gaps: Node, weights: np.ndarray) -> Summand:
        return Summand(f("mul", f("square", f("mul", gaps, scale)), precision), weights, factor)

    roots = np.sqrt(np.abs(spread if varying else spread.sum(keepdims=True)))
    reduced = [squares(f.const(roots), np.array([sign]))] if roots.any() else []
    form = (
        _SCALE_VARIES if varying else as_quadratic_form(f, mean, rows, weights * sign, (data, rest))
    )
    if isinstance(form, Node):
        f.note(f"sufficient statistics: {size:,} rows became {form.size:,} squares", f.origin)
        return [*reduced, squares(form, np.array([sign]))]
    if cells is None:
        _refuse(f, f"no two of its {size:,} rows share mean and scale, and {form}")
        return None
    f.note(f"sufficient statistics: {size:,} rows became {len(cells):,} cells", f.origin)
    gap = f("sub", data, f.gather(mean, rows))
    return [*reduced, squares(f("add", gap, rest) if rest.any() else gap, weights)]


def _can_be_squared(values: np.ndarray) -> bool:
    """Whether the product of two and of a weight is a normal number."""
    sizes = np.abs(values[values != 0])
    return bool(((sizes > 1e-80) & (sizes < 1e80)).all())


def _refuse(f: Builder, reason: str) -> None:
    f.note(f"no sufficient statistics: {reason}", f.origin, applied=False)


def _square(f: Builder, node: Node) -> tuple[Node, Node, Node] | None:
    """`node` as (residual * scale)² * precision. Neither factor crosses the square."""
    one = f.const(1.0)
    for side, precision in _factors(f, node):
        if side.op == "square" and (found := _square(f, side)):
            return found[0], found[1], precision()
    if node.op != "square":
        return None
    for side, scale in _factors(f, node.args[0]):
        by_scalar = node.args[0].args[1].size == 1
        if by_scalar or side.op in ("add", "sub"):
            return side, scale(), one
    return node.args[0], one, one


def _factors(f: Builder, node: Node) -> Iterator[tuple[Node, Callable[[], Node]]]:
    """Each way to write `node` as a vector of its own size times what the function makes."""
    if node.op in ("mul", "div"):
        for side, other in (node.args, node.args[::-1])[: 2 if node.op == "mul" else 1]:
            if side.size == node.size:
                yield side, functools.partial(f, node.op, 1.0, other)


def _data_and_mean(f: Builder, residual: Node) -> tuple[np.ndarray, Node]:
    """y and m such that the residual is y - m, or its negative."""
    if residual.op in ("add", "sub"):
        for data, mean in (residual.args, residual.args[::-1]):
            if data.value is not None:
                values = np.broadcast_to(data.value, residual.size)
                return values if residual.op == "sub" else -values, f.broadcast(mean, residual.size)
    return np.zeros(residual.size), residual


def _statistics(cells: Partition, weights: np.ndarray, data: np.ndarray) -> list[np.ndarray]:
    """Each cell's weight, its mean as two floats that add up to it, and its sum of squares."""
    labels = cells.labels
    total = np.bincount(labels, weights)
    rough = np.bincount(labels, weights * data) / total
    gaps = data - rough[labels]
    correction = np.bincount(labels, weights * gaps) / total
    spread = np.bincount(labels, weights * (gaps - correction[labels]) ** 2)
    mean = rough + correction
    rest = correction - (mean - rough)
    # The second float matters only where the data's offset dwarfs their spread.
    matters = np.abs(rest).max() > 1e-14 * np.sqrt(spread.sum() / total.sum())
    matters |= (np.abs(rest) > 1e-11 * np.sqrt(spread / total))[spread != 0].any()
    return [total, mean, rest * matters, spread]
