"""Primitives that only move elements. Each becomes an index map, and index maps compose."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.lowering.rules import any_value, counts, or_unset, result_shape, rule
from pullback.ir.lowering.tensors import broadcast_to, move, transpose
from pullback.ir.lowering.values import Tensor


@rule("copy", "stage", "optimization_barrier")
@rule("name", **any_value("name"))
@rule("device_put", **any_value("devices srcs copy_semantics"))
@rule("sharding_constraint", **any_value("layout context_mesh unconstrained_dims"))
def _unchanged(f: Builder, eqn: Any, *args: Tensor) -> list[Tensor]:
    return list(args)


@rule("reshape", "squeeze", **any_value("new_sizes"), **or_unset(counts("dimensions")))
def _reshape(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = transpose(f, x, eqn.params["dimensions"])
    return Tensor(x.node, result_shape(eqn))


@rule("transpose", **counts("permutation"))
def _transpose(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    return transpose(f, x, eqn.params["permutation"])


@rule("broadcast_in_dim", **any_value("shape"), **counts("broadcast_dimensions"))
def _broadcast(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    shape, places = result_shape(eqn), eqn.params["broadcast_dimensions"]
    lengths = dict(zip(places, x.shape, strict=True))
    x = transpose(f, x, np.argsort(places).tolist())
    aligned = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    return broadcast_to(f, Tensor(x.node, aligned), shape)


def _box(f: Builder, x: Tensor, ranges: list[range]) -> Tensor:
    """A strided box of `x`, in time that does not depend on how much is left out."""
    positions = np.zeros((), np.int64)
    for length, wanted in zip(x.shape, ranges, strict=True):
        positions = positions[..., None] * length + np.arange(
            wanted.start, wanted.stop, wanted.step
        )
    return Tensor(f.gather(x.node, positions.reshape(-1)), positions.shape)


def _along(f: Builder, x: Tensor, axis: int, wanted: range) -> Tensor:
    return _box(f, x, [wanted if i == axis else range(n) for i, n in enumerate(x.shape)])


@rule("slice", **counts("start_indices limit_indices"), **or_unset(counts("strides", 1)))
def _slice(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    steps = eqn.params["strides"] or [1] * len(x.shape)
    return _box(
        f, x, [*map(range, eqn.params["start_indices"], eqn.params["limit_indices"], steps)]
    )


@rule("split", **counts("sizes axis"))
def _split(f: Builder, eqn: Any, x: Tensor) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(eqn.params["sizes"], initial=0))
    return [_along(f, x, eqn.params["axis"], range(*pair)) for pair in bounds]


@rule("unstack", **counts("axis"))
def _unstack(f: Builder, eqn: Any, x: Tensor) -> list[Tensor]:
    axis = eqn.params["axis"]
    parts = (_along(f, x, axis, range(i, i + 1)) for i in range(x.shape[axis]))
    return [Tensor(part.node, result_shape(eqn)) for part in parts]


@rule("concatenate", **counts("dimension"))
def _concatenate(f: Builder, eqn: Any, *args: Tensor) -> Tensor:
    return move(f, lambda *parts: np.concatenate(parts, eqn.params["dimension"]), *args)


@rule("stack", **counts("axis"))
def _stack(f: Builder, eqn: Any, *args: Tensor) -> Tensor:
    return move(f, lambda *parts: np.stack(parts, eqn.params["axis"]), *args)


@rule("tile", **counts("reps"))
def _tile(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    return move(f, lambda positions: np.tile(positions, eqn.params["reps"]), x)


@rule("rev", **counts("dimensions"))
def _reverse(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    return move(f, lambda positions: np.flip(positions, eqn.params["dimensions"]), x)


def padded(x: np.ndarray, fill: np.ndarray, config: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """`lax.pad` in NumPy: for each axis, how many to add before, after and between."""
    shape, sources, targets = [], [], []
    for length, (low, high, between) in zip(x.shape, config, strict=True):
        shape.append(low + length + max(length - 1, 0) * between + high)
        target = low + np.arange(length) * (between + 1)
        sources.append(np.flatnonzero((target >= 0) & (target < shape[-1])))
        targets.append(target[sources[-1]])
    result = np.full(shape, fill)
    result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


@rule("pad", **counts("padding_config", -math.inf))
def _pad(f: Builder, eqn: Any, x: Tensor, filler: Tensor) -> Tensor:
    return move(f, lambda p, fill: padded(p, fill, eqn.params["padding_config"]), x, filler)


@rule("iota", **any_value("dtype shape"), **counts("dimension"))
def _iota(f: Builder, eqn: Any) -> Tensor:
    shape = result_shape(eqn)
    counts = np.indices(shape, sparse=True)[eqn.params["dimension"]]
    return Tensor(f.const(np.broadcast_to(counts, shape)), shape)


@rule("empty", "empty2", **any_value("shape dtype memory_space"))
def _empty(f: Builder, eqn: Any) -> Tensor:
    shape = result_shape(eqn)
    return Tensor(f.const(np.zeros(math.prod(shape))), shape)
