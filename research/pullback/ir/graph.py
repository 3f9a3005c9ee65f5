"""The graph: immutable nodes that each hold a flat float64 vector. A scalar has size 1.

Besides the elementwise operations of `operations.py`, whose operands are scalars or have the
node's size, there are these, with the `attr` that each carries:

| op | args | attr | value |
|---|---|---|---|
| const | | | `value` |
| param | | offset | a slice of the program's input |
| placeholder | | | a carry, row or shared value of a loop body |
| broadcast | scalar | | the scalar, `size` times |
| slice | x | start | `x[start : start + size]` |
| gather | x | index | `x[index]` |
| scatter | x | index | segment sums: `out[index[i]] += x[i]` |
| take, put | x, index | | gather and scatter with a computed index |
| concat | parts | their bounds | the parts, end to end |
| sum | x | | |
| cumsum | x | width, reverse | running sums along rows |
| row_max | x | width | the largest of each row |
| matvec, vecmat | x | matrix | `matrix @ x`, `x @ matrix` |
| matmul | a, b | m, k, n | row-major products, batched |
| cholesky | a | n | lower factors of lower triangles, batched |
| solve | lower, b | n, m, transpose | triangular solves for the m rows of b, batched |
| scan | starts, rows, shared | Loop | each carry's `length + 1` values in turn |
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Stage(enum.Enum):
    """The part of one evaluation that a node belongs to."""

    CONSTRAIN = "constraining"
    FORWARD = "forward"
    GUARD = "guard check"
    CLEAR = "adjoint clearing"
    BACKWARD = "backward"
    CHAIN = "chain rule"


@dataclass(frozen=True, slots=True)
class Origin:
    """Why a node exists. The two functions read a traceback, and are slow.

    `locate` gives the line of the user's code. `in_log_prob` says that the node comes from the
    log density of one of NumPyro's distributions, and not from code of the user's.
    """

    site: str = ""
    stage: Stage = Stage.FORWARD
    primitive: str = ""
    locate: Callable[[], str] = str
    in_log_prob: Callable[[], bool] = bool


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Node:
    """One operation. Ids grow with time, so sorting by id puts operands first.

    `value` is set when the node depends on no input. `finite` and `positive` say what holds for
    every finite input, barring overflow and underflow; `positive` allows NaN unless `finite`.
    `never_overflows` is `finite` with no exception, so that even a test for overflow is known.
    """

    op: str
    args: tuple[Node, ...]
    size: int
    attr: Any
    origin: Origin
    value: np.ndarray | None = None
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


@dataclass(frozen=True, eq=False)
class Loop:
    """The closed body of a scan. Each of `length` passes maps `carries` to `updates`.

    Forwards, pass t reads row t of each carry's values and writes row t + 1. In reverse, the
    start is the last row, and pass t reads row t + 1 and writes row t.
    """

    length: int
    reverse: bool
    carries: tuple[Node, ...]
    rows: tuple[Node, ...]
    shared: tuple[Node, ...]
    updates: tuple[Node, ...]

    @property
    def placeholders(self) -> tuple[Node, ...]:
        """In the order of the scan's args."""
        return self.carries + self.rows + self.shared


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


def as_gather(node: Node) -> tuple[Node, np.ndarray]:
    """Any node as `source[index]`, where the source is no view."""
    if node.op == "gather":
        return node.args[0], node.attr
    if node.op == "slice":
        return node.args[0], np.arange(node.attr, node.attr + node.size)
    if node.op == "broadcast":
        source, index = as_gather(node.args[0])
        return source, np.broadcast_to(index, node.size)
    return node, np.arange(node.size)


VIEWS = frozenset({"gather", "slice", "broadcast"})
