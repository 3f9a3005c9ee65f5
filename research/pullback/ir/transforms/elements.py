"""Single elements of nodes, followed through views to where they are computed."""

from collections.abc import Iterator

import numpy as np

from pullback.ir.graph import Build, Node
from pullback.ir.operations.views import VIEWS, Concat, as_gather


def sources(node: Node, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Node, np.ndarray]]:
    """For each node that holds some of `node[positions]`: which of them, the node, and where."""
    if node.op in VIEWS:
        source, index = as_gather(node)
        yield from sources(source, index[positions])
    elif isinstance(node.operation, Concat):
        bounds = node.operation.bounds
        for part, own in grouped(np.searchsorted(bounds, positions, side="right") - 1):
            for which, source, at in sources(node.args[part], positions[own] - bounds[part]):
                yield own[which], source, at
    else:
        yield np.arange(len(positions)), node, positions


def grouped(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each label with its positions."""
    ranks = np.argsort(labels, kind="stable")
    found, starts = np.unique(labels[ranks], return_index=True)
    return zip(found.tolist(), np.split(ranks, starts[1:]), strict=False)


class Elements:
    """Gives each element of each node an integer, so that NumPy can compare and arrange them.

    The number 0 stands for the constant zero.
    """

    def __init__(self, f: Build) -> None:
        self._f, self._nodes, self._starts = f, [f.const(0.0)], [0, 1]
        self._first = {self._nodes[0]: 0}

    def numbers(self, node: Node, positions: np.ndarray) -> np.ndarray:
        """The numbers of `node[positions]`. Positions in a scalar all mean its one element."""
        numbers = np.empty(len(positions), np.int64)
        for which, source, at in sources(node, positions % node.size):
            if source not in self._first:
                self._first[source] = self._starts[-1]
                self._nodes.append(source)
                self._starts.append(self._starts[-1] + source.size)
            numbers[which] = self._first[source] + at
        return numbers

    def node(self, numbers: np.ndarray) -> Node:
        """The elements with these numbers, as a vector."""
        starts, numbers = np.array(self._starts), numbers.reshape(-1)
        used, owner = np.unique(np.searchsorted(starts, numbers, "right") - 1, return_inverse=True)
        parts = [self._nodes[i] for i in used]
        moves = np.cumsum([0, *(part.size for part in parts[:-1])]) - starts[used]
        return self._f.gather(self._f.concat(parts), numbers + moves[owner])
