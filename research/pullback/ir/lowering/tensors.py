"""Shaped arrays on flat nodes: moving elements, and applying an operation to each."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.values import Shape, Tensor

# An axis this short is written out, so that its known zeros and ones fold and no lane is wasted.
SHORT = 4


def move(f: Builder, rearrange: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """Any NumPy function that only moves elements. It is run on their positions."""
    positions, start = [], 0
    for tensor in tensors:
        positions.append(np.arange(start, start + tensor.node.size).reshape(tensor.shape))
        start += tensor.node.size
    moved = np.asarray(rearrange(*positions))
    source = f.concat([tensor.node for tensor in tensors]) if tensors[1:] else tensors[0].node
    return Tensor(f.gather(source, moved.reshape(-1)), moved.shape)


def broadcast_to(f: Builder, x: Tensor, shape: Shape) -> Tensor:
    size = math.prod(shape)
    if size == x.node.size:
        return Tensor(x.node, shape)
    if size and (x.node.size == 1 or x.node.op == "broadcast"):
        return Tensor(f.broadcast(f.slice(x.node, 0, 1), size), shape)
    return move(f, lambda positions: np.broadcast_to(positions, shape), x)


def transpose(f: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    long_axes = [axis for axis in axes if x.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return Tensor(x.node, tuple(x.shape[axis] for axis in axes))
    return move(f, lambda positions: positions.transpose(axes), x)


def to_last(f: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Node, int]:
    """`x` as rows that run along `axes`, and their width."""
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    return transpose(f, x, [*others, *axes]).node, math.prod(x.shape[axis] for axis in axes)


def from_last(f: Builder, rows: Node, shape: Shape, axis: int) -> Tensor:
    """The array of this shape that `rows` are, along `axis`."""
    axes = [*(other for other in range(len(shape)) if other != axis), axis]
    return transpose(f, Tensor(rows, tuple(shape[a] for a in axes)), np.argsort(axes).tolist())


def columns(f: Builder, x: Node, width: int) -> list[Node]:
    return [f.gather(x, np.arange(column, x.size, width)) for column in range(width)]


def from_columns(f: Builder, parts: Sequence[Node]) -> Node:
    joined = f.concat(parts)
    if len(parts) in (1, joined.size):
        return joined
    return f.gather(joined, np.arange(joined.size).reshape(len(parts), -1).T.reshape(-1))


def elementwise(f: Builder, apply: Callable[..., Node], *tensors: Tensor) -> Tensor:
    """`apply` on nodes, broadcast. Tiny arrays go by element and narrow ones by column."""
    shapes = {tensor.shape for tensor in tensors}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    size = math.prod(shape)
    if not size:
        return Tensor(f.const([]), shape)
    nodes = [broadcast_to(f, tensor, shape).node for tensor in tensors]
    width = _pieces(nodes, shape)
    if width == 1:
        return Tensor(f.broadcast(apply(*nodes), size), shape)
    parts = zip(*(columns(f, node, width) for node in nodes), strict=True)
    return Tensor(from_columns(f, [f.broadcast(apply(*p), size // width) for p in parts]), shape)


def _pieces(nodes: Sequence[Node], shape: Shape) -> int:
    computed = [node for node in nodes if node.value is None and node.op != "broadcast"]
    if all(node.value is not None for node in nodes) or all(n.op == "broadcast" for n in nodes):
        return 1
    if nodes[0].size <= SHORT:
        return nodes[0].size
    width = next(length for length in reversed(shape) if length > 1)
    # Only where taking a column costs nothing more than the operands already do.
    free = bool(computed) and all(node.op == "gather" for node in computed)
    return width if width <= SHORT and free else 1
