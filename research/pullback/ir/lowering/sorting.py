"""Sorting and `top_k`. Each finds positions, and a gather then carries values and gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.rules import any_value, result_shape, rule
from pullback.ir.lowering.tensors import from_last, to_last
from pullback.ir.lowering.values import Tensor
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
