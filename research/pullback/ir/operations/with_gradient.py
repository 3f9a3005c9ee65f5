"""A value whose gradient goes another way than the value came."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows
from pullback.ir.graph import Batch, Build, Node, Operation, Read, order
from pullback.ir.operations.sums import Linear
from pullback.ir.traits import Trait


@dataclass(frozen=True, eq=False)
class WithGradient(Operation):
    """The first operand. The adjoint goes to the second, the surrogate, which is never computed."""

    name = "with_gradient"
    traits = Trait.NONE

    def result_size(self, *args: Node) -> int:
        return args[0].size

    def accepts(self, *args: Node) -> bool:
        return len(args) == 2 and args[0].size == args[1].size

    def compute(self, *values: np.ndarray) -> Any:
        return values[0]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 1, g

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.apply(self, *map(batch.stack, node.args))

    def instruction(self, node: Node) -> Call[Node]:
        return Call("copy" if node.size > 1 else "copy.scalar", node.size, [Rows(node.args[0])])

    def build(self, f: Build, *args: Node) -> Node:
        value, surrogate = args
        return f.node(self, *args) if surrogate.value is None else f("detach", value)

    def granule(self, node: Node) -> int:
        return 1

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        return [(arg, positions) for arg in node.args]


def gated(f: Build, on: Node, x: Node) -> Node:
    """`x`, which gets no gradient where `on` is false, not even NaN."""
    return f.apply(WithGradient(), x, f("select", on, x, 0.0))


def without_surrogates(f: Build, roots: Sequence[Node]) -> list[Node]:
    """After the reverse pass, what only steered it is in the way of sharing and fusing."""
    nodes = order(roots)
    if not any(node.op == WithGradient.name for node in nodes):
        return list(roots)
    new: dict[Node, Node] = {}
    for node in nodes:
        args = [new[arg] for arg in node.args]
        if node.op in (WithGradient.name, "detach"):
            new[node] = args[0]
        elif args != [*node.args] and (node.op == "mul" or isinstance(node.operation, Linear)):
            with f.at(node.origin):  # a detached product is one that is meant to stay whole
                new[node] = f.node(node.operation, *args)
        else:
            new[node] = f.remake(node, args)
    return [new[root] for root in roots]
