"""Operations that compare elements: sorting, and scatters that keep an extreme or a product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Whole
from pullback.ir.graph import Batch, Build, Node, Operation
from pullback.ir.operations.sums import RowWise
from pullback.ir.traits import Trait

_REDUCTIONS: dict[str, tuple[Any, float]] = {
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
    "mul": (np.multiply, 1.0),
}


@dataclass(frozen=True, eq=False)
class Argsort(RowWise):
    """The positions within each row of `width` elements that sort it: stably, with NaN last."""

    name = "argsort"
    traits = Trait.KEEPS_FINITE
    width: int

    def result_size(self, *args: Node) -> int:
        return args[0].size

    def accepts(self, *args: Node) -> bool:
        return [arg.size % self.width for arg in args] == [0]

    def compute(self, *values: np.ndarray) -> Any:
        return values[0].reshape(-1, self.width).argsort(axis=1, kind="stable")

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        return iter(())

    def instruction(self, node: Node) -> Call[Node]:
        return Call("argsort", node.size, [Whole(node.args[0]), self.width])

    def row_widths(self, node: Node) -> tuple[int, int, int]:
        return 0, self.width, self.width


@dataclass(frozen=True, eq=False)
class PutReduce(Operation):
    """The max, min or product of the `x[i]` with each `index[i]`, which must be below `size`."""

    name = "put_reduce"
    traits = Trait.NONE
    kind: str
    size: int

    def result_size(self, *args: Node) -> int:
        return self.size

    def accepts(self, *args: Node) -> bool:
        return self.kind in _REDUCTIONS and len(args) == 2 and args[0].size == args[1].size

    def compute(self, *values: np.ndarray) -> Any:
        combine, neutral = _REDUCTIONS[self.kind]
        result = np.full(self.size, neutral)
        combine.at(result, values[1].astype(int), values[0])
        return result

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """As in JAX, tied extremes share the adjoint equally."""
        x, index = node.args
        if wanted[0] and self.kind == "mul":
            yield 0, f("mul", f.take(g, index), self._product_of_others(f, x, index))
        elif wanted[0]:
            chosen = f("eq", x, f.take(node, index))
            share = f("div", g, f.put(chosen, index, self.size))
            yield 0, f("select", chosen, f.take(share, index), 0.0)

    def _product_of_others(self, f: Build, x: Node, index: Node) -> Node:
        """For each element, the product of the rest of its group. Zeros cannot be divided out."""
        is_zero = f("eq", x, 0.0)
        factors = f("add", x, is_zero)
        others = f("div", f.take(f.apply(self, factors, index), index), factors)
        no_other_zero = f("eq", f.take(f.put(is_zero, index, self.size), index), is_zero)
        return f("select", no_other_zero, others, 0.0)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        x, index = node.args
        moved = f("add", batch.stack(index), batch.positions(np.zeros(index.size), self.size))
        return f.apply(replace(self, size=batch.count * self.size), batch.stack(x), moved)

    def instruction(self, node: Node) -> Call[Node]:
        operands: list[Whole[Node] | int] = [*map(Whole, node.args), self.size]
        if self.kind == "mul":
            return Call("put_product", node.args[0].size, operands)
        return Call("put_extreme", node.args[0].size, [*operands, 1 if self.kind == "max" else -1])
