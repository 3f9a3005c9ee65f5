"""Value numbering by element: entries of a table that are the same expression are computed once.

That also tells a chain's transitions to be the same at each step, whatever code computed them.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pullback.ir.graph import Node, order
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.indexed import Take
from pullback.ir.operations.sums import RowMax, Scatter
from pullback.ir.operations.views import Broadcast, Concat, Gather, Slice


def originals(roots: Sequence[Node]) -> Iterator[np.ndarray]:
    """For each element of each root, the first whose expression has the same 64-bit hash."""
    found: dict[Node, np.ndarray] = {}
    for node in order(roots):
        found[node] = np.broadcast_to(_of(node, [found[arg] for arg in node.args]), node.size)
    for root in roots:
        _, first, inverse = np.unique(found[root], return_index=True, return_inverse=True)
        yield first[inverse]


def distinct(keys: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Of items with a whole number in each key: the first of each kind, and each item's kind."""
    first, labels = np.zeros((2, 1), int)
    for key in keys:
        joined = key * len(first) + labels
        _, first, labels = np.unique(joined, return_index=True, return_inverse=True)
    ranked = np.argsort(first)
    return first[ranked], np.argsort(ranked)[labels]


def _of(node: Node, args: list[np.ndarray]) -> np.ndarray:
    if node.value is not None:
        return _mixed(node.value.view(np.uint64))
    name = np.array([zlib.crc32(node.op.encode())], np.uint64)
    match operation := node.operation:
        case Broadcast() | Gather() | Slice() | Concat():
            return np.asarray(operation.compute(*args))
        case Elementwise() if node.op == "select" and node.args[0].value is not None:
            return np.where(node.args[0].value, args[1], args[2])
        case Elementwise():
            for arg in args:
                name = _mixed(_mixed(name) + arg)
            return name
        case Scatter():
            sums = np.zeros(node.size, np.uint64)
            np.add.at(sums, operation.index, args[0])
            return _mixed(name + sums)
        case Take():
            return _mixed(_mixed(name << 32 | np.uint64(node.args[0].id)) + args[1])
        case RowMax():
            return _mixed(name + args[0].reshape(node.size, -1).sum(axis=1))
    return _mixed(_mixed(name << 32 | np.uint64(node.id)) + np.arange(node.size, dtype=np.uint64))


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood 2014)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
