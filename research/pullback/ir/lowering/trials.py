"""Questions about a lowered graph that are answered by running it at a few random points."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.graph import Node
from pullback.ir.lowering.values import Deferred, Opaque, Tensor, Value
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


def _made_of(value: Value) -> list[Node]:
    """Its own node, or those from which JAX computes it."""
    nodes, waiting, seen = [], [value], set()
    for each in waiting:
        if isinstance(each, Tensor) and each.node.size:
            nodes.append(each.node)
        elif isinstance(each, Deferred) and each.step not in seen:
            seen.add(each.step)
            waiting += each.step.args
    return nodes


def differing(
    these: Mapping[Name, Value],
    those: Mapping[Name, Value],
    input_size: int,
    tolerance: float,
    strict: bool = False,
) -> list[Name]:
    """The outputs in which two lowerings of one function differ.

    Unless it is `strict`, only tensors are compared, and only where both are finite.
    """
    pairs, unlike = [], set()
    for name, this in these.items():
        if isinstance(this, Opaque) or not (strict or isinstance(this, Tensor)):
            continue
        own, other = _made_of(this), _made_of(those[name])
        if [node.size for node in own] == [node.size for node in other]:
            pairs += [(name, *pair) for pair in zip(own, other, strict=True)]
        elif strict:
            unlike.add(name)
    nodes = [node for _, *pair in pairs for node in pair]
    found = _at_random_points(nodes, input_size) if nodes else []
    for (name, *_), a, b in zip(pairs, found[::2], found[1::2], strict=True):
        counted = strict | (np.isfinite(a) & np.isfinite(b))
        if (counted & ~np.isclose(a, b, tolerance, tolerance, equal_nan=True)).any():
            unlike.add(name)
    return [name for name in these if name in unlike]
