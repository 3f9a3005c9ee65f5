"""The graph: immutable nodes that each hold a flat float64 vector. A scalar has size 1.

What a node computes is its `Operation`. The operations are in `operations/`, and those with a body
in `transforms/`.
"""

from __future__ import annotations

import abc
import enum
import itertools
import os
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from pullback.ir.calls import Call
from pullback.ir.passes import Passes
from pullback.ir.traits import Trait


class Stage(enum.Enum):
    """The part of one evaluation that a node belongs to."""

    CONSTRAIN = "constraining"
    FORWARD = "forward"
    GUARD = "guard check"
    CLEAR = "adjoint clearing"
    BACKWARD = "backward"
    CHAIN = "chain rule"


class Source:
    """The code that a node came from; here, none. Asking reads a traceback, which is slow."""

    def line(self) -> tuple[str, int] | None:
        """The file and line of the user's code."""
        return None

    def in_log_prob(self) -> bool:
        """Whether it is the log density of one of NumPyro's distributions, and not the user's."""
        return False

    def failure(self) -> str:
        """If it is a guard, what has gone wrong at a point that fails it."""
        return ""


@dataclass(frozen=True, slots=True)
class Origin:
    """Why a node exists."""

    site: str = ""
    stage: Stage = Stage.FORWARD
    primitive: str = ""
    source: Source = field(default=Source())

    def locate(self) -> str:
        line = self.source.line()
        return f"{os.path.basename(line[0])}:{line[1]}" if line else ""


class Remark(NamedTuple):
    """What a rewrite did to some site's work, or what kept it from that. The profile shows it."""

    text: str
    origin: Origin
    applied: bool


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Node:
    """One use of an operation. Ids grow with time, so sorting by id puts operands first.

    `op` and `traits` are the operation's name and traits.
    `value` is set when the node depends on no input. `finite` and `positive` say what holds for
    every finite input, barring overflow and underflow; `positive` allows NaN unless `finite`.
    `never_overflows` is `finite` with no exception, so that even a test for overflow is known.
    """

    operation: Operation
    op: str
    args: tuple[Node, ...]
    size: int
    origin: Origin
    value: np.ndarray | None = None
    traits: Trait = Trait.NONE
    finite: bool = False
    positive: bool = False
    never_overflows: bool = False
    id: int = field(default_factory=itertools.count().__next__)

    @property
    def number(self) -> float | None:
        """The value of a constant scalar."""
        return float(self.value[0]) if self.value is not None and self.size == 1 else None

    def __repr__(self) -> str:
        return f"%{self.id} = {self.op}[{self.size}]({', '.join(f'%{a.id}' for a in self.args)})"


# An operand, and the sorted positions that are read of it. None is all of them.
Read = tuple[Node, np.ndarray | None]


class Operation(abc.ABC):
    """All that the IR knows about one kind of node. A subclass is a frozen dataclass.

    Its fields are the operation's attributes. It cannot be made until it has the abstract methods.
    """

    name: str

    @property
    @abc.abstractmethod
    def traits(self) -> Trait: ...

    @abc.abstractmethod
    def result_size(self, *args: Node) -> int: ...

    @abc.abstractmethod
    def accepts(self, *args: Node) -> bool:
        """Whether these operands fit the attributes. Only the tests' verifier asks."""

    @abc.abstractmethod
    def compute(self, *values: np.ndarray) -> Any:
        """The meaning, in NumPy. It folds constants and is the reference for the kernel."""

    @abc.abstractmethod
    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """Given the result's adjoint `g`: the position and adjoint of each wanted operand."""

    @abc.abstractmethod
    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        """The node's values for all members of the batch, end to end."""

    @abc.abstractmethod
    def instruction(self, node: Node) -> Call[Node]: ...

    def build(self, f: Build, *args: Node) -> Node:
        """The node, or a simpler one that equals it."""
        return f.node(self, *args)

    def granule(self, node: Node) -> int:
        """The result can be computed in part, this many elements at a time. 0 if it cannot."""
        return 0

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        """What the elements at `positions` read. None is all of them."""
        return [(arg, None) for arg in node.args]

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        """The elements at `positions` alone, from the operands that `reads` named."""
        return self.build(f, *args)

    def key(self) -> Hashable:
        """Equal for operations that mean the same."""
        return type(self), *map(_hashable, vars(self).values())


class Build(Protocol):
    """What a rule makes nodes with. `build.Builder` has the details."""

    passes: Passes
    origin: Origin

    def __call__(self, op: str, *operands: Node | np.ndarray | float) -> Node: ...
    def apply(self, operation: Operation, *args: Node) -> Node: ...
    def node(self, operation: Operation, *args: Node) -> Node: ...
    def at(self, origin: Origin) -> AbstractContextManager[None]: ...
    def note(self, text: str, origin: Origin, applied: bool = True) -> None: ...
    def const(self, values: Any) -> Node: ...
    def zeros(self, size: int) -> Node: ...
    def placeholder(self, size: int) -> Node: ...
    def broadcast(self, x: Node, size: int) -> Node: ...
    def slice(self, x: Node, start: int, size: int) -> Node: ...
    def gather(self, x: Node, index: np.ndarray) -> Node: ...
    def concat(self, pieces: Sequence[Node]) -> Node: ...
    def scatter(self, x: Node, index: np.ndarray, size: int) -> Node: ...
    def sum(self, x: Node) -> Node: ...
    def take(self, x: Node, index: Node) -> Node: ...
    def put(self, x: Node, index: Node, size: int) -> Node: ...
    def remake(self, node: Node, args: Sequence[Node]) -> Node: ...
    def substitute(self, roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]: ...


@dataclass(frozen=True)
class Batch:
    """`count` evaluations at once. `stacked` has the values of the nodes that vary among them."""

    f: Build
    count: int
    stacked: dict[Node, Node]

    def stack(self, node: Node) -> Node:
        if node in self.stacked:
            return self.stacked[node]
        return self.f.gather(node, np.tile(np.arange(node.size), self.count))

    def spread(self, node: Node, size: int) -> Node:
        """`stack`, with a scalar repeated to `size` elements in each member."""
        if node.size == size:
            return self.stack(node)
        return self.f.gather(self.stack(node), self.positions(np.zeros(size, int), 1))

    def positions(self, index: np.ndarray, stride: int) -> np.ndarray:
        """`index` for each member in turn, where the members lie `stride` elements apart."""
        return (np.arange(self.count)[:, None] * stride + index).reshape(-1)


def _hashable(attribute: Any) -> Hashable:
    if not isinstance(attribute, np.ndarray):
        return attribute  # type: ignore[no-any-return]
    return (attribute.shape, attribute.tobytes()) if attribute.size <= 64 else ArrayKey(attribute)


class ArrayKey:
    """An array as a dictionary key. Only a sample is hashed; equality is exact."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.hash = hash((array.shape, array[:: 1 + len(array) // 64].tobytes()))

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        a, b = self.array, other.array
        return a is b or np.array_equal(a.view(np.int64), b.view(np.int64))


def order(roots: Iterable[Node], since: int = 0, skip: Container[Node] = ()) -> list[Node]:
    """The roots and all they depend on, operands first, stopping at `skip` and below id `since`."""
    seen = {root for root in roots if root.id >= since}
    stack = list(seen)
    while stack:
        for arg in stack.pop().args:
            if arg not in seen and arg.id >= since and arg not in skip:
                seen.add(arg)
                stack.append(arg)
    return sorted(seen, key=lambda node: node.id)


def between(leaves: Iterable[Node], roots: Iterable[Node]) -> list[Node]:
    """The nodes on a path from a leaf to a root, both included, operands first."""
    reached = set(leaves)
    if not reached:
        return []
    found = []
    for node in order(roots, since=min(leaf.id for leaf in reached)):
        if node in reached or not reached.isdisjoint(node.args):
            reached.add(node)
            found.append(node)
    return found


def batch(f: Build, roots: Sequence[Node], rows: Mapping[Node, Node], count: int) -> list[Node]:
    """As `jax.vmap`: each root's `count` values end to end, given those of the nodes `rows`."""
    members = Batch(f, count, dict(rows))
    for node in between(rows, roots):
        if node not in rows:
            with f.at(node.origin):
                members.stacked[node] = node.operation.batch(f, node, members)
    return [members.stack(root) for root in roots]
