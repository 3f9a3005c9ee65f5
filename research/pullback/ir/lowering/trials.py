"""Questions about a lowered graph that are answered by running it at a few random points."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.graph import Node
from pullback.ir.lowering.values import Tensor, Value
from pullback.ir.passes import Passes
from pullback.ir.transforms.rewrites.prune import prune

Name = TypeVar("Name")
_POINTS = 8


def _at_random_points(nodes: Sequence[Node], input_size: int) -> list[np.ndarray]:
    """For each node, (points, elements). Half of the points suit inputs that must be positive."""
    points = np.random.default_rng(0).uniform(-2, 2, (_POINTS, input_size))
    points[::2] = np.abs(points[::2]) / 2
    f = Builder(Passes())
    program = build_program(f.const(0.0), f.concat(prune(f, nodes)), input_size, f.passes)
    ends = np.cumsum([node.size for node in nodes])
    return np.hsplit(Interpreter(program).run_rows(points)[1], ends[:-1])


def always_nan(value: Value, input_size: int) -> bool:
    """Whether it depends on the inputs, and some element of it is NaN at every point."""
    if not isinstance(value, Tensor) or value.data is not None:
        return False
    return bool(np.isnan(_at_random_points([value.node], input_size)[0]).any(axis=1).all())


def differing(
    these: Mapping[Name, Value], those: Mapping[Name, Value], input_size: int, tolerance: float
) -> list[Name]:
    """The outputs in which two lowerings of one function differ, where both are finite."""
    pairs = {
        name: (this.node, that.node)
        for name, this in these.items()
        if isinstance(this, Tensor) and isinstance(that := those[name], Tensor) and this.node.size
    }
    if not pairs:
        return []
    found = _at_random_points([node for pair in pairs.values() for node in pair], input_size)
    return [
        name
        for name, a, b in zip(pairs, found[::2], found[1::2], strict=True)
        if (np.isfinite(a) & np.isfinite(b) & ~np.isclose(a, b, tolerance, tolerance)).any()
    ]
