"""Sorting and `top_k`. Each finds positions, and a gather then carries values and gradients."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.rules import counts, flags, result_shape, rule
from pullback.ir.lowering.tensors import from_last, to_last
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


@rule("sort", **counts("dimension num_keys"), **flags("is_stable"))
def _sort(f: Builder, eqn: Any, *args: Tensor) -> list[Tensor]:
    axis, shape = eqn.params["dimension"], args[0].shape
    if not eqn.params["is_stable"] and len(args) > eqn.params["num_keys"]:
        raise Unsupported  # the order of ties shows, and it is XLA's to choose
    rows = [to_last(f, x, [axis])[0] for x in args]
    positions = _sorting(f, rows[: eqn.params["num_keys"]], shape[axis])
    return [from_last(f, f.take(x, positions), shape, axis) for x in rows]


@rule("top_k", is_stable=bool, **counts("k"), **counts("axis", -1))
def _top_k(f: Builder, eqn: Any, x: Tensor) -> list[Tensor]:
    """As in XLA: NaN is the largest, -0 is less than 0, and of equals the first comes first."""
    axis, shape = eqn.params.get("axis", -1) % len(x.shape), result_shape(eqn)
    rows, width = to_last(f, x, [axis])
    minus_zero = f("and", f("eq", rows, 0.0), f("lt", f("div", 1.0, rows), 0.0))
    keys = f("select", minus_zero, sys.float_info.min, f("neg", rows))
    order = f.apply(Argsort(width), f("select", f("eq", rows, rows), keys, -math.inf))
    kept = np.flatnonzero(np.arange(rows.size) % width < shape[axis])
    top = f.gather(order, kept)
    values = f.take(rows, f("add", top, _row_starts(rows.size, width)[kept]))
    places = from_last(f, top, shape, axis).node
    return [
        Tensor(from_last(f, values, shape, axis).node, shape, x.bounds),
        Tensor(places, shape, (0, width - 1)),
    ]
