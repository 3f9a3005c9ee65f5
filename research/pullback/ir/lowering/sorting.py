"""Sorting and searching. Each finds positions, and a gather then carries values and gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.arithmetic import in_order, strictly_in_order
from pullback.ir.lowering.rules import any_value, result_shape, rule
from pullback.ir.lowering.tensors import broadcast_to, from_last, to_last
from pullback.ir.lowering.values import Tensor, Unsupported
from pullback.ir.operations.ordering import Argsort


def _row_starts(size: int, width: int) -> np.ndarray:
    return np.arange(size) // width * width


def _sorting(f: Builder, keys: Sequence[Node], width: int) -> Node:
    """The flat positions that sort each row by the first key, then by the second, and so on."""
    starts = _row_starts(keys[0].size, width)
    positions = f.const(np.arange(len(starts)))
    for number, key in enumerate(reversed(keys)):
        step = f("add", f.apply(Argsort(width), f.take(key, positions)), starts)
        positions = f.take(positions, step) if number else step
    return positions


@rule("sort", **any_value("dimension is_stable num_keys"))
def _sort(f: Builder, eqn: Any, *args: Tensor) -> list[Tensor]:
    axis, shape = eqn.params["dimension"], args[0].shape
    rows = [to_last(f, x, [axis])[0] for x in args]
    positions = _sorting(f, rows[: eqn.params["num_keys"]], shape[axis])
    return [from_last(f, f.take(x, positions), shape, axis) for x in rows]


@rule("top_k", **any_value("k axis is_stable"))
def _top_k(f: Builder, eqn: Any, x: Tensor) -> list[Tensor]:
    """NaN counts as the largest, and of equals the first comes first."""
    axis, shape = eqn.params.get("axis", -1) % len(x.shape), result_shape(eqn)
    rows, width = to_last(f, x, [axis])
    order = f.apply(Argsort(width), f("select", f("eq", rows, rows), f("neg", rows), -math.inf))
    kept = np.flatnonzero(np.arange(rows.size) % width < shape[axis])
    top = f.gather(order, kept)
    values = f.take(rows, f("add", top, _row_starts(rows.size, width)[kept]))
    places = from_last(f, top, shape, axis).node
    return [
        Tensor(from_last(f, values, shape, axis).node, shape, x.bounds),
        Tensor(places, shape, (0, width - 1)),
    ]


def _nonzero(f: Builder, eqn: Any, x: Tensor | None = None, *_: Tensor) -> list[Tensor]:
    """JAX 0.12 finds the indices of a triangle with this."""
    if x is None or x.data is None:
        raise Unsupported
    found = [Tensor(f.const(index), index.shape) for index in np.nonzero(x.data)]
    if [index.shape for index in found] != [var.aval.shape for var in eqn.outvars]:
        raise Unsupported
    return found


def _search(f: Builder, eqn: Any, table: Tensor, query: Tensor) -> list[Tensor]:
    """By bisection, in the very steps of JAX's, since a table of parameters may not be sorted."""
    search, shape = eqn.params["_prim"], result_shape(eqn)
    if not table.node.size:
        return [Tensor(f.const(np.zeros(shape)), shape)]
    rows, width = to_last(f, table, [search.dimension])
    batch, own = query.shape[: search.batch_dims], query.shape[search.batch_dims :]
    spread = (*batch, *[1] * (len(shape) - len(query.shape)), *own)
    wanted = broadcast_to(f, Tensor(query.node, spread), shape).node
    starts = np.arange(wanted.size) // math.prod(own) * width
    goes_before = in_order if search.side == "left" else strictly_in_order
    low, high = f.zeros(wanted.size), f.broadcast(f.const(width), wanted.size)
    for _ in range(width.bit_length()):
        middle = f("floor", f("mul", f("add", low, high), 0.5))
        left = goes_before(f, wanted, f.take(rows, f("add", middle, starts)))
        low, high = f("select", left, low, middle), f("select", left, middle, high)
    return [Tensor(high, shape, (0, width))]


_HIGH_LEVEL = {"Nonzero": _nonzero, "SearchSorted": _search}


def _is_known(primitive: Any) -> bool:
    kind = type(primitive)
    return kind.__name__ in _HIGH_LEVEL and kind.__module__.startswith("jax.")


@rule("call_hi_primitive", _prim=_is_known)
def _high_level(f: Builder, eqn: Any, *args: Tensor) -> list[Tensor]:
    return _HIGH_LEVEL[type(eqn.params["_prim"]).__name__](f, eqn, *args)  # type: ignore[no-any-return,operator]
