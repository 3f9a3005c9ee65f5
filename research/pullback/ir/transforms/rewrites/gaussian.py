"""Weighted sums of squares of data minus a mean, reduced to sufficient statistics.

Over the rows of a cell, in which mean m and scale are the same,

    sum w (y - m)² = W (ybar - m)² + sum w (y - ybar)².

Both parts are sums of squares of differences that are taken first, so nothing cancels however
far y is from zero. Where m is linear in few unknowns, `quadratic_form` goes further.
"""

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
    residual, scale = found
    sign = np.sign(weights[0])
    if not (weights * sign > 0).all() or not np.isfinite(weights).all():
        _refuse(f, "its rows have weights of both signs, or of zero")
        return None
    data, mean = _data_and_mean(f, residual)
    if not np.isfinite(data).all():
        _refuse(f, "its data are not all finite")
        return None
    cells = partitions.join([mean] if scale is None else [mean, scale], size)
    rows, rest, reduced = np.arange(size), np.zeros(size), []
    if cells is not None:
        rows = cells.first
        weights, data, rest, spread = _statistics(cells, weights, data)
        scale = scale and f.gather(scale, rows)
        reduced = [Summand(scale or f.const(np.ones(len(rows))), spread, factor)]

    form = (
        _SCALE_VARIES if scale else as_quadratic_form(f, mean, rows, weights * sign, (data, rest))
    )
    if isinstance(form, Node):
        f.note(f"sufficient statistics: {size:,} rows became {form.size:,} squares", f.origin)
        return [*reduced, Summand(f("square", form), np.array([sign]), factor)]
    if cells is None:
        _refuse(f, f"no two of its {size:,} rows share mean and scale, and {form}")
        return None
    f.note(f"sufficient statistics: {size:,} rows became {len(cells):,} cells", f.origin)
    gap = f("sub", data, f.gather(mean, rows))
    squares = f("square", f("add", gap, rest) if rest.any() else gap)
    return [*reduced, Summand(f("mul", squares, scale) if scale else squares, weights, factor)]


def _refuse(f: Builder, reason: str) -> None:
    f.note(f"no sufficient statistics: {reason}", f.origin, applied=False)


def _square(f: Builder, node: Node) -> tuple[Node, Node | None] | None:
    """`node` as residual² * scale."""
    if node.op in ("mul", "div"):
        for side, other in (node.args, node.args[::-1])[: 2 if node.op == "mul" else 1]:
            if side.op == "square" and side.size == node.size and (found := _square(f, side)):
                return found[0], f(node.op, found[1] or 1.0, other)
    if node.op != "square":
        return None
    inner = node.args[0]
    if inner.op in ("mul", "div"):
        for side, other in (inner.args, inner.args[::-1])[: 2 if inner.op == "mul" else 1]:
            if side.op in ("add", "sub") and side.size == other.size == node.size:
                return side, f("square", other if inner.op == "mul" else f("div", 1.0, other))
    return inner, None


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
    return [total, mean, rest * matters, spread]
