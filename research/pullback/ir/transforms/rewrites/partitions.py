"""Which elements of a node are equal for every input, as the data and the index maps show."""

from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Node, order
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.views import Gather

MIN_ROWS = 16  # a shorter vector is two machine instructions however many of its rows differ


@dataclass(frozen=True, eq=False)
class Partition:
    """Rows with one label are equal. Labels count up by first appearance, at the rows `first`."""

    labels: np.ndarray
    first: np.ndarray

    def __len__(self) -> int:
        return len(self.first)


class Partitions:
    """Equal partitions are one object. None stands for rows that all differ."""

    def __init__(self) -> None:
        self._of: dict[Node, Partition | None] = {}
        self._known: dict[tuple[int, int], list[Partition]] = {}

    def of(self, node: Node) -> Partition | None:
        if node not in self._of:
            # A constant is looked at only when its user's other operands have equal rows.
            todo = [node] if node.value is not None else order([node], skip=self._of)
            for each in todo:
                if each.value is None or each is node:
                    self._of[each] = self._find(each) if each.size >= MIN_ROWS else None
        return self._of[node]

    def join(self, nodes: list[Node], size: int) -> Partition | None:
        """Rows that are equal in each of `nodes`. Scalars are the same in all rows."""
        vectors = sorted((n for n in nodes if n.size > 1), key=lambda n: n.value is not None)
        joined = None if vectors else self._number(np.zeros(size, np.int64))
        for node in vectors:
            if (other := self.of(node)) is None:
                return None
            if joined is None or joined is other:
                joined = other
            elif (
                joined := self._number(joined.labels * np.int64(len(other)) + other.labels)
            ) is None:
                return None
        return joined

    def _find(self, node: Node) -> Partition | None:
        if node.op == "broadcast":
            return self.join([], node.size)
        if node.value is not None:
            return self._number(node.value.view(np.int64))
        if node.op in OPERATIONS:
            return self.join(list(node.args), node.size)
        match node.operation:
            case Gather(index):
                source = self.of(node.args[0])
                return self._number(index if source is None else source.labels[index])
            case Matvec(matrix):
                return self._matrix_rows(matrix)
        return None

    def _matrix_rows(self, matrix: np.ndarray) -> Partition | None:
        bits, keys = matrix.view(np.uint64), np.zeros(len(matrix), np.uint64)
        multipliers = np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)
        for start in range(0, len(bits), 4096):
            rows = bits[start : start + 4096]
            keys[start : start + 4096] = (rows ^ (rows >> np.uint64(32))) @ (2 * multipliers + 1)
        found = self._number(keys.view(np.int64))
        twins = None if found is None else found.first[found.labels]
        exact = twins is not None and all((column[twins] == column).all() for column in bits.T)
        return found if exact else None

    def _number(self, keys: np.ndarray) -> Partition | None:
        rows = len(keys)
        if keys.min() < 0 or keys.max() > 4 * rows:
            ranked = np.sort(keys)
            distinct = ranked[np.append(True, ranked[1:] != ranked[:-1])]
            if len(distinct) == rows:
                return None
            few = len(distinct) < 4096
            keys = np.searchsorted(distinct, keys) if few else np.unique_inverse(keys)[1]
        table = np.full(keys.max() + 1, rows)
        np.minimum.at(table, keys, np.arange(rows))
        first = np.sort(table[table < rows])
        if len(first) == rows:
            return None
        table[keys[first]] = np.arange(len(first))
        labels = table.astype(np.int32)[keys]
        peers = self._known.setdefault((rows, len(first)), [])
        if (same := next((p for p in peers if np.array_equal(p.labels, labels)), None)) is None:
            peers.append(same := Partition(labels, first))
        return same
