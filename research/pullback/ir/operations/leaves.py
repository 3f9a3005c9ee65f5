"""The operations without operands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call
from pullback.ir.graph import Batch, Build, Node, Operation
from pullback.ir.traits import Trait


@dataclass(frozen=True, eq=False)
class Leaf(Operation):
    """Its value comes from outside the graph, so no rule is ever asked of it."""

    size: int

    def result_size(self, *args: Node) -> int:
        return self.size

    def accepts(self, *args: Node) -> bool:
        return not args

    def compute(self, *values: np.ndarray) -> Any:
        raise ValueError(f"a {self.name} has no value of its own")

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        return iter(())

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return batch.stack(node)

    def instruction(self, node: Node) -> Call[Node]:
        raise ValueError(f"a {self.name} needs no instruction")


@dataclass(frozen=True, eq=False)
class Const(Leaf):
    name = "const"
    traits = Trait.NONE
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Param(Leaf):
    """A slice of the program's input."""

    name = "param"
    traits = Trait.KEEPS_FINITE | Trait.NO_OVERFLOW | Trait.KEEPS_OFFSET
    offset: int


@dataclass(frozen=True, eq=False)
class Placeholder(Leaf):
    """A carry, row or shared value of a loop's body."""

    name = "placeholder"
    traits = Trait.NONE
