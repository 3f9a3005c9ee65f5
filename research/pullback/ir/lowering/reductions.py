"""Reductions and running reductions along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.arithmetic import logaddexp
from pullback.ir.lowering.rules import any_value, counts, flags, operand_kind, result_shape, rule
from pullback.ir.lowering.tensors import (
    SHORT,
    columns,
    elementwise,
    from_columns,
    from_last,
    to_last,
)
from pullback.ir.lowering.values import Tensor, Unsupported
from pullback.ir.operations.sums import Cumsum, RowMax

_OPERATION = {"sum": "add", "prod": "mul"}
_NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "and": 1, "or": 0}


def _combiner(f: Builder, kind: str) -> Callable[[Node, Node], Node]:
    if kind == "logsumexp":
        return functools.partial(logaddexp, f)
    return functools.partial(f, _OPERATION.get(kind, kind))


def _written_out(f: Builder, kind: str, rows: Node, width: int) -> Node:
    parts = [Tensor(column, (column.size,)) for column in columns(f, rows, width)]
    if kind in ("max", "min") and width > 2:  # in pairs, a tie of three would be shared unequally
        return elementwise(f, functools.partial(f, f"{kind}{width}"), *parts).node
    return functools.reduce(functools.partial(elementwise, f, _combiner(f, kind)), parts).node


def row_sums(f: Builder, rows: Node, width: int) -> Node:
    if width <= SHORT:
        return _written_out(f, "sum", rows, width)
    if width == rows.size:
        return f.sum(rows)
    return f.scatter(rows, np.arange(rows.size) // width, rows.size // width)


def _row_products(f: Builder, rows: Node, width: int) -> Node:
    while width > 1:
        places, half = np.arange(rows.size).reshape(-1, width), width // 2
        left, right, odd = (
            f.gather(rows, p.T.ravel()) for p in np.hsplit(places, [half, 2 * half])
        )
        width -= half
        rows = f.concat([f("mul", left, right), odd])
        rows = f.gather(rows, np.arange(rows.size).reshape(width, -1).T.ravel())
    return rows


@rule(*(f"reduce_{kind}" for kind in _NEUTRAL), **counts("axes"))
def _reduce(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    kind, shape = eqn.primitive.name.removeprefix("reduce_"), result_shape(eqn)
    if kind in ("and", "or") and operand_kind(eqn) != "b":
        raise Unsupported
    if not x.node.size:
        if kind in ("max", "min") and operand_kind(eqn) != "f":
            raise Unsupported  # it has no infinity
        return Tensor(f.const(np.full(shape, _NEUTRAL[kind])), shape)
    return Tensor(_reduced(f, kind, *to_last(f, x, eqn.params["axes"])), shape)


def _reduced(f: Builder, kind: str, rows: Node, width: int) -> Node:
    if kind == "sum":
        return row_sums(f, rows, width)
    if width <= SHORT:
        return _written_out(f, kind, rows, width)
    if kind == "prod":
        return _row_products(f, rows, width)
    if kind == "or":
        return f("lt", 0.0, row_sums(f, rows, width))
    if kind == "and":
        return f("eq", row_sums(f, f("not", rows), width), 0.0)
    if kind == "max":
        return f.apply(RowMax(width), rows)
    return f("neg", _reduced(f, "max", f("neg", rows), width))


@rule("argmax", "argmin", **counts("axes"), **any_value("index_dtype"))
def _position_of_extreme(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    """The first position that holds the extreme or a NaN."""
    rows, width = to_last(f, x, eqn.params["axes"])
    row, position = np.divmod(np.arange(rows.size), width)
    extreme = f.gather(_reduced(f, eqn.primitive.name[3:], rows, width), row)
    found = f("or", f("eq", rows, extreme), f("not", f("eq", rows, rows)))
    first = _reduced(f, "min", f("select", found, position.astype(float), width), width)
    return Tensor(first, result_shape(eqn))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", **counts("axis"), **flags("reverse"))
def _running(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    kind, axis, reverse = eqn.primitive.name[3:], eqn.params["axis"], eqn.params["reverse"]
    rows, width = to_last(f, x, [axis])
    combine, step = _combiner(f, kind), -1 if reverse else 1
    if width <= SHORT:
        parts = columns(f, rows, width)[::step]
        for i in range(1, width):
            parts[i] = combine(parts[i - 1], parts[i])
        rows = from_columns(f, parts[::step])
    elif kind == "sum":
        rows = f.apply(Cumsum(width, bool(reverse)), rows)
    else:
        rows = _by_doubling(f, combine, rows, np.arange(rows.size).reshape(-1, width)[:, ::step])
    return from_last(f, rows, x.shape, axis)


def _by_doubling(
    f: Builder, combine: Callable[[Node, Node], Node], rows: Node, places: np.ndarray
) -> Node:
    """Hillis and Steele's scan: each round, an element takes in one twice as far back."""
    gap = 1
    while gap < places.shape[1]:
        early, late = places[:, :-gap].ravel(), places[:, gap:].ravel()
        index = np.arange(rows.size)
        index[late] = rows.size + np.arange(len(late))
        combined = combine(f.gather(rows, early), f.gather(rows, late))
        rows, gap = f.gather(f.concat([rows, combined]), index), 2 * gap
    return rows
