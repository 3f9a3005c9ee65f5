"""Operations that only move elements to places known in advance.

They always compose, whatever the passes: a gather of a gather, a slice or a concatenation is one
index map, so reshaping and transposing cost nothing until a value is used.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows, Whole
from pullback.ir.graph import Batch, Build, Node, Operation, Read
from pullback.ir.operations.index_plans import plan_gather
from pullback.ir.traits import MOVES, Trait

VIEWS = frozenset({"gather", "slice", "broadcast"})


@dataclass(frozen=True, eq=False)
class Broadcast(Operation):
    """A scalar, `size` times."""

    name = "broadcast"
    traits = MOVES | Trait.LINEAR
    size: int

    def result_size(self, *args: Node) -> int:
        return self.size

    def accepts(self, *args: Node) -> bool:
        return [arg.size for arg in args] == [1]

    def compute(self, *values: np.ndarray) -> Any:
        return np.broadcast_to(values[0], self.size)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.sum(g)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return batch.spread(node.args[0], self.size)

    def instruction(self, node: Node) -> Call[Node]:
        return Call("fill", self.size, [Rows(node.args[0])])

    def build(self, f: Build, *args: Node) -> Node:
        return args[0] if args[0].size == self.size else f.node(self, *args)


class _IndexMap(Operation):
    """`x[index]`"""

    traits = MOVES | Trait.LINEAR
    index: np.ndarray

    def accepts(self, *args: Node) -> bool:
        return len(args) == 1 and 0 <= self.index.min() <= self.index.max() < args[0].size

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        x = node.args[0]
        return f.gather(batch.stack(x), batch.positions(self.index, x.size))

    def granule(self, node: Node) -> int:
        return 1

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        return [(node.args[0], self.index if positions is None else self.index[positions])]

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        return args[0]


@dataclass(frozen=True, eq=False)
class Slice(_IndexMap):
    """`x[start : start + size]`. It is read in place."""

    name = "slice"
    start: int
    size: int

    @property
    def index(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(self.start, self.start + self.size)

    def result_size(self, *args: Node) -> int:
        return self.size

    def compute(self, *values: np.ndarray) -> Any:
        return values[0][self.start : self.start + self.size]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.scatter(g, self.index, node.args[0].size)

    def instruction(self, node: Node) -> Call[Node]:
        return Call("copy", self.size, [Whole(node.args[0], self.start)])

    def build(self, f: Build, *args: Node) -> Node:
        (x,) = args
        if self.size == x.size:
            return x
        if isinstance(x.operation, Slice):
            return f.slice(x.args[0], x.operation.start + self.start, self.size)
        return f.gather(x, self.index) if x.op in VIEWS or x.op == "concat" else f.node(self, x)


@dataclass(frozen=True, eq=False)
class Gather(_IndexMap):
    name = "gather"
    index: np.ndarray

    def result_size(self, *args: Node) -> int:
        return len(self.index)

    def compute(self, *values: np.ndarray) -> Any:
        return values[0][self.index]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.scatter(g, self.index, node.args[0].size)

    def instruction(self, node: Node) -> Call[Node]:
        return plan_gather(node.args[0], self.index)

    def build(self, f: Build, *args: Node) -> Node:
        (x,), index = args, self.index
        if len(index) == 0:
            return f.const([])
        if x.size == 1 or x.op == "broadcast":
            return f.broadcast(x if x.size == 1 else x.args[0], len(index))
        if isinstance(inner := x.operation, Slice | Gather):
            index = index + inner.start if isinstance(inner, Slice) else inner.index[index]
            x = x.args[0]
        if isinstance(x.operation, Concat):
            if (simpler := _gather_parts(f, x.args, x.operation.bounds, index)) is not None:
                return simpler
        elif is_uniform(index):
            return f.broadcast(f.slice(x, int(index[0]), 1), len(index))
        elif is_range(index):
            return f.slice(x, int(index[0]), len(index))
        return f.node(Gather(np.ascontiguousarray(index, dtype=np.int64)), x)


def _gather_parts(
    f: Build, parts: Sequence[Node], bounds: np.ndarray, index: np.ndarray
) -> Node | None:
    owner = np.searchsorted(bounds, index, side="right") - 1
    if is_uniform(owner):
        return f.gather(parts[owner[0]], index - bounds[owner[0]])
    if is_range(index):
        cuts = np.clip(bounds, index[0], index[-1] + 1)
        return f.concat(
            [
                f.slice(parts[i], int(cuts[i] - bounds[i]), int(cuts[i + 1] - cuts[i]))
                for i in range(owner[0], owner[-1] + 1)
            ]
        )
    used = np.bincount(owner, minlength=len(parts)) > 0
    if used.all():
        return _less_nested(f, parts, bounds, index)
    dropped = np.cumsum(np.diff(bounds) * ~used)
    fewer = f.concat([part for part, keep in zip(parts, used, strict=True) if keep])
    return f.gather(fewer, index - dropped[owner])


def _less_nested(
    f: Build, parts: Sequence[Node], bounds: np.ndarray, index: np.ndarray
) -> Node | None:
    """Each `x.at[i].set(...)` gathers from x joined to more. A run of them must not pile up."""

    def is_shuffle(node: Node) -> bool:
        return node.op == "gather" and node.args[0].op == "concat"

    for i, part in enumerate(parts):
        if is_shuffle(part) and any(map(is_shuffle, part.args[0].args)):
            (whole, inner), start, end = as_gather(part), bounds[i], bounds[i + 1]
            if whole.size <= 2 * part.size:
                after = np.arange(end, bounds[-1]) + (whole.size - part.size)
                places = np.concatenate([np.arange(start), start + inner, after])
                return f.gather(f.concat([*parts[:i], whole, *parts[i + 1 :]]), places[index])
    return None


@dataclass(frozen=True, eq=False)
class Concat(Operation):
    """The operands, end to end. Operand i lies between `bounds[i]` and `bounds[i + 1]`."""

    name = "concat"
    traits = MOVES | Trait.LINEAR | Trait.CHOICE
    bounds: np.ndarray

    def result_size(self, *args: Node) -> int:
        return int(self.bounds[-1])

    def accepts(self, *args: Node) -> bool:
        return bool(np.diff(self.bounds).tolist() == [arg.size for arg in args])

    def compute(self, *values: np.ndarray) -> Any:
        return np.concatenate(values)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        for i in np.flatnonzero(wanted).tolist():
            yield i, f.slice(g, int(self.bounds[i]), node.args[i].size)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        places = [
            batch.count * start + np.arange(batch.count * part.size).reshape(batch.count, -1)
            for part, start in parts_of(node)
        ]
        return f.gather(f.concat([*map(batch.stack, node.args)]), np.hstack(places).reshape(-1))

    def instruction(self, node: Node) -> Call[Node]:
        return Call("concat", node.size, [Rows(part) for part in node.args])

    def build(self, f: Build, *args: Node) -> Node:
        return concatenate(f, args)

    def granule(self, node: Node) -> int:
        return 1

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        if positions is None:
            return super().reads(node, None)
        pieces = np.split(positions, np.searchsorted(positions, self.bounds[1:-1]))
        owned = zip(parts_of(node), pieces, strict=True)
        return [(part, own - start) for (part, start), own in owned if len(own)]

    def key(self) -> Hashable:
        return Concat  # the operands give the bounds


def concatenate(f: Build, pieces: Sequence[Node]) -> Node:
    parts = [p for x in pieces for p in (x.args if x.op == "concat" else [x]) if p.size]
    if len(parts) <= 1:
        return parts[0] if parts else f.const([])
    shared = source(parts[0])
    if shared.op != "concat" and all(source(part) is shared for part in parts):
        return f.gather(shared, np.concatenate([as_gather(part)[1] for part in parts]))
    return f.node(Concat(np.cumsum([0, *(part.size for part in parts)])), *parts)


def parts_of(node: Node) -> list[tuple[Node, int]]:
    """The operands of a concatenation, each with the position of its first element."""
    assert isinstance(node.operation, Concat)
    return list(zip(node.args, node.operation.bounds.tolist(), strict=False))


def as_gather(node: Node) -> tuple[Node, np.ndarray]:
    """Any node as `source[index]`, where the source is no view."""
    if isinstance(node.operation, _IndexMap):
        return node.args[0], node.operation.index
    if node.op == "broadcast":
        inner, index = as_gather(node.args[0])
        return inner, np.broadcast_to(index, node.size)
    return node, np.arange(node.size)


def source(node: Node) -> Node:
    """The node that computes the elements which `node` only rearranges."""
    while node.op in VIEWS:
        node = node.args[0]
    return node


def is_uniform(array: np.ndarray) -> bool:
    return bool(array[0] == array[-1] and (len(array) <= 2 or (array == array[0]).all()))


def is_range(index: np.ndarray) -> bool:
    """Whether `index` counts up in steps of one."""
    if index[-1] - index[0] != len(index) - 1:
        return False
    return len(index) <= 2 or bool((np.diff(index) == 1).all())
