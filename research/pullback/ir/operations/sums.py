"""Sums of all elements and of segments, and reductions along rows."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows, Whole
from pullback.ir.graph import Batch, Build, Node, Operation, Read
from pullback.ir.operations.index_plans import plan_scatter
from pullback.ir.operations.views import is_range, is_uniform
from pullback.ir.traits import MOVES, Trait


class Linear(Operation):
    """A linear map of one operand. A scalar factor moves outside, where it meets others."""

    def keeps_magnitudes(self) -> bool:
        """Whether its coefficients are moderate, so that the factor may be applied last."""
        return True

    def build(self, f: Build, *args: Node) -> Node:
        (x,) = args
        if f.passes.identities and x.value is None and self.result_size(x) < x.size:
            if x.op == "broadcast":
                return f("mul", f.node(self, f.const(np.ones(x.size))), *x.args)
            if x.op == "mul" and x.args[1].size == 1 and self.keeps_magnitudes():
                return f("mul", Linear.build(self, f, x.args[0]), x.args[1])
        return f.node(self, x)


class RowWise(Operation):
    """Maps each row of one operand to a row of the result, so that unused rows can be left out."""

    @abc.abstractmethod
    def row_widths(self, node: Node) -> tuple[int, int, int] | None:
        """That operand's position, the width of its rows, and that of the result's."""

    def granule(self, node: Node) -> int:
        return widths[2] if (widths := self.row_widths(node)) else 0

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        reads = super().reads(node, None)
        if positions is not None and (widths := self.row_widths(node)):
            which, width_in, width_out = widths
            starts = positions[::width_out] // width_out * width_in
            reads[which] = node.args[which], (starts[:, None] + np.arange(width_in)).reshape(-1)
        return reads

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.apply(self, *map(batch.stack, node.args))


@dataclass(frozen=True, eq=False)
class Sum(Linear):
    name = "sum"
    traits = Trait.LINEAR | Trait.KEEPS_FINITE | Trait.KEEPS_POSITIVE

    def result_size(self, *args: Node) -> int:
        return 1

    def accepts(self, *args: Node) -> bool:
        return len(args) == 1

    def compute(self, *values: np.ndarray) -> Any:
        return values[0].sum()

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.broadcast(g, node.args[0].size)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        x = node.args[0]
        return f.scatter(batch.stack(x), batch.positions(np.zeros(x.size, int), 1), batch.count)

    def instruction(self, node: Node) -> Call[Node]:
        x = node.args[0]
        return Call("sum", x.size, [Rows(x)], accumulates=True, divisible=True)

    def build(self, f: Build, *args: Node) -> Node:
        if args[0].size <= 1:
            return args[0] if args[0].size else f.const(0.0)
        return super().build(f, *args)


@dataclass(frozen=True, eq=False)
class Scatter(Linear):
    """Segment sums: `out[index[i]] += x[i]`, from `size` zeros."""

    name = "scatter"
    traits = Trait.LINEAR | Trait.KEEPS_FINITE | Trait.KEEPS_OFFSET
    index: np.ndarray
    size: int

    def result_size(self, *args: Node) -> int:
        return self.size

    def accepts(self, *args: Node) -> bool:
        fits = [arg.size for arg in args] == [len(self.index)]
        return fits and 0 <= self.index.min() <= self.index.max() < self.size

    def compute(self, *values: np.ndarray) -> Any:
        return np.bincount(self.index, values[0], self.size)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.gather(g, self.index)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        index = batch.positions(self.index, self.size)
        return f.scatter(batch.stack(node.args[0]), index, batch.count * self.size)

    def instruction(self, node: Node) -> Call[Node]:
        return plan_scatter(node.args[0], self.index)

    def build(self, f: Build, *args: Node) -> Node:
        (x,), index, size = args, self.index, self.size
        if len(index) == 0:
            return f.zeros(size)
        if is_uniform(index) or is_range(index):
            inner, start = x if is_range(index) else f.sum(x), int(index[0])
            return f.concat([f.zeros(start), inner, f.zeros(size - start - inner.size)])
        if len(index) == size and np.bincount(index).max() == 1:
            return f.gather(x, np.argsort(index))
        return super().build(f, x)

    def granule(self, node: Node) -> int:
        return 1

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        if positions is None:
            return super().reads(node, None)
        inputs = np.flatnonzero(np.isin(self.index, positions))
        return [(node.args[0], inputs)] if len(inputs) else []

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        targets = np.searchsorted(positions, self.index[np.isin(self.index, positions)])
        return f.scatter(f.concat(args), targets, len(positions))


@dataclass(frozen=True, eq=False)
class Cumsum(RowWise):
    """Running sums along each row of `width` elements."""

    name = "cumsum"
    traits = Trait.LINEAR | Trait.KEEPS_FINITE | Trait.KEEPS_POSITIVE | Trait.KEEPS_OFFSET
    width: int
    reverse: bool

    def result_size(self, *args: Node) -> int:
        return args[0].size

    def accepts(self, *args: Node) -> bool:
        return [arg.size % self.width for arg in args] == [0]

    def compute(self, *values: np.ndarray) -> Any:
        step = -1 if self.reverse else 1
        return values[0].reshape(-1, self.width)[:, ::step].cumsum(axis=1)[:, ::step]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.apply(Cumsum(self.width, not self.reverse), g)

    def instruction(self, node: Node) -> Call[Node]:
        return Call("cumsum", node.size, [Whole(node.args[0]), self.width, int(self.reverse)])

    def row_widths(self, node: Node) -> tuple[int, int, int]:
        return 0, self.width, self.width


@dataclass(frozen=True, eq=False)
class RowMax(RowWise):
    """The largest of each row of `width` elements."""

    name = "row_max"
    traits = MOVES | Trait.MAXIMUM
    width: int

    def result_size(self, *args: Node) -> int:
        return args[0].size // self.width

    def accepts(self, *args: Node) -> bool:
        return [arg.size % self.width for arg in args] == [0]

    def compute(self, *values: np.ndarray) -> Any:
        return values[0].reshape(-1, self.width).max(axis=1)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """As in JAX, tied elements share the adjoint equally."""
        x = node.args[0]
        row = np.arange(x.size) // self.width
        largest = f("eq", x, f.gather(node, row))
        share = f("div", g, f.scatter(largest, row, node.size))
        yield 0, f("mul", largest, f.gather(share, row))

    def instruction(self, node: Node) -> Call[Node]:
        return Call("row_max", node.size, [Whole(node.args[0]), self.width])

    def row_widths(self, node: Node) -> tuple[int, int, int]:
        return 0, self.width, 1
