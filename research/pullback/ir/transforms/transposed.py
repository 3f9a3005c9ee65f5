"""A linear map that is known by its transpose alone, as a `custom_vjp` gives it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows
from pullback.ir.graph import Batch, Build, Node, Operation, batch
from pullback.ir.traits import Trait
from pullback.ir.transforms.loops import close


@dataclass(frozen=True, eq=False)
class Transposed(Operation):
    """A surrogate for `WithGradient`. Its value is of no use, so it repeats operand 0, a zero.

    The next operands get the `adjoints`, a closed body over the placeholders `seed` and `saved`.
    The last ones are the values of `saved`.
    """

    name = "transposed"
    traits = Trait.NONE
    seed: Node
    saved: tuple[Node, ...]
    adjoints: tuple[Node, ...]

    def result_size(self, *args: Node) -> int:
        return self.seed.size

    def accepts(self, *args: Node) -> bool:
        return [a.size for a in args] == [1, *(each.size for each in self.adjoints + self.saved)]

    def compute(self, *values: np.ndarray) -> Any:
        return np.full(self.seed.size, values[0][0])

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        saved = dict(zip(self.saved, node.args[1 + len(self.adjoints) :], strict=True))
        return enumerate(f.substitute(self.adjoints, saved | {self.seed: g}), 1)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _for_all(f, self, node, batch)

    def instruction(self, node: Node) -> Call[Node]:
        return Call("fill" if node.size > 1 else "fill.scalar", node.size, [Rows(node.args[0])])

    def key(self) -> Hashable:
        return self


def transposed(f: Build, inputs: Sequence[Node], seed: Node, adjoints: Sequence[Node]) -> Node:
    """The surrogate whose adjoint, put for the placeholder `seed`, gives `inputs` `adjoints`."""
    body, _, saved = close(f, [seed], adjoints)
    return f.node(Transposed(seed, tuple(saved.values()), body), f.const(0.0), *inputs, *saved)


def _for_all(f: Build, linear: Transposed, node: Node, members: Batch) -> Node:
    end = 1 + len(linear.adjoints)
    inputs, saved = node.args[1:end], node.args[end:]
    outer, seed = dict(zip(linear.saved, saved, strict=True)), members.count * node.size
    rows = {each: members.stacked[arg] for each, arg in outer.items() if arg in members.stacked}
    rows[linear.seed] = f.placeholder(seed)
    adjoints = f.substitute(batch(f, linear.adjoints, rows, members.count), outer)
    return transposed(f, [*map(members.stack, inputs)], rows[linear.seed], adjoints)
