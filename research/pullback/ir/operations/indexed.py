"""Reading and adding at positions that are computed while the program runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Whole
from pullback.ir.graph import Batch, Build, Node, Operation, Read
from pullback.ir.traits import Trait


@dataclass(frozen=True, eq=False)
class Take(Operation):
    """`x[index]`, and NaN where the index is out of range."""

    name = "take"
    traits = Trait.KEEPS_OFFSET

    def result_size(self, *args: Node) -> int:
        return args[1].size

    def accepts(self, *args: Node) -> bool:
        return len(args) == 2

    def compute(self, *values: np.ndarray) -> Any:
        x, index = values
        inside = _inside(index, len(x))
        return np.where(inside, x[np.where(inside, index, 0).astype(int)], np.nan)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        if wanted[0]:
            yield 0, f.put(g, node.args[1], node.args[0].size)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        x, index = node.args
        if x not in batch.stacked:
            return f.take(x, batch.stack(index))
        return f.take(batch.stack(x), _shifted(f, batch, index, x.size))

    def instruction(self, node: Node) -> Call[Node]:
        x, index = node.args
        return Call("take", node.size, [Whole(x), Whole(index), x.size])

    def build(self, f: Build, *args: Node) -> Node:
        x, index = args
        if index.value is not None and _inside(index.value, x.size).all():
            return f.gather(x, index.value.astype(np.int64))
        return f.node(self, x, index)

    def granule(self, node: Node) -> int:
        return 1

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        return [(node.args[0], None), (node.args[1], positions)]


@dataclass(frozen=True, eq=False)
class Put(Operation):
    """`out[index[i]] += x[i]`, from `size` zeros. An index that is out of range is skipped."""

    name = "put"
    traits = Trait.KEEPS_OFFSET
    size: int

    def result_size(self, *args: Node) -> int:
        return self.size

    def accepts(self, *args: Node) -> bool:
        return len(args) == 2 and args[0].size == args[1].size

    def compute(self, *values: np.ndarray) -> Any:
        x, index = values
        inside = _inside(index, self.size)
        return np.bincount(index[inside].astype(int), x[inside], self.size)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        if wanted[0]:
            yield 0, f.take(g, node.args[1])

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        x, index = node.args
        return f.put(batch.stack(x), _shifted(f, batch, index, self.size), batch.count * self.size)

    def instruction(self, node: Node) -> Call[Node]:
        x, index = node.args
        return Call("put", x.size, [Whole(x), Whole(index), self.size], accumulates=True)

    def build(self, f: Build, *args: Node) -> Node:
        x, index = args
        if index.value is not None and _inside(index.value, self.size).all():
            return f.scatter(x, index.value.astype(np.int64), self.size)
        return f.node(self, x, index)


def _inside(index: np.ndarray, size: int) -> np.ndarray:
    return (index >= 0) & (index < size)


def _shifted(f: Build, batch: Batch, index: Node, stride: int) -> Node:
    return f("add", batch.stack(index), batch.positions(np.zeros(index.size), stride))
