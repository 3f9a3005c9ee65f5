"""Matrix products: with a matrix of data, and of two computed matrices. All are row-major."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Encoded, Whole
from pullback.ir.graph import Batch, Build, Node
from pullback.ir.operations.index_plans import panels, streamed
from pullback.ir.operations.lapack import FIRST, RESULT, SECOND, Cell, Routine, call_routines
from pullback.ir.operations.matrices import Strided, in_place, transposed
from pullback.ir.operations.ranges import is_moderate
from pullback.ir.operations.sums import Linear, RowWise
from pullback.ir.traits import Trait

BLAS_PRODUCTS = 1000  # multiplications in one product, from which it is worth a call of the library
_CACHED_CELLS = 2**15
_REUSES = 32  # of each element, from which a copy of an operand costs little


class _ByMatrix(Linear):
    """A product of a vector with a matrix of data."""

    matrix: np.ndarray

    @property
    def traits(self) -> Trait:
        finite = Trait.KEEPS_FINITE if np.isfinite(self.matrix).all() else Trait.NONE
        return Trait.LINEAR | Trait.KEEPS_OFFSET | finite

    def keeps_magnitudes(self) -> bool:
        return is_moderate(self.matrix)


@dataclass(frozen=True, eq=False)
class Matvec(_ByMatrix):
    """`matrix @ x`"""

    name = "matvec"
    matrix: np.ndarray

    def result_size(self, *args: Node) -> int:
        return len(self.matrix)

    def accepts(self, *args: Node) -> bool:
        return [arg.size for arg in args] == [self.matrix.shape[1]]

    def compute(self, *values: np.ndarray) -> Any:
        return self.matrix @ values[0]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.apply(Vecmat(self.matrix), g)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _rows_times(f, batch, node.args[0], self.matrix.T)

    def instruction(self, node: Node) -> Call[Node]:
        x, table = node.args[0], Encoded(self.matrix, panels)
        return Call("matvec", node.size, [Whole(x), table, x.size], divisible=True)

    def granule(self, node: Node) -> int:
        return 1

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        return f.apply(Matvec(self.matrix[positions]), *args)


@dataclass(frozen=True, eq=False)
class Vecmat(_ByMatrix):
    """`x @ matrix`"""

    name = "vecmat"
    matrix: np.ndarray

    def result_size(self, *args: Node) -> int:
        return int(self.matrix.shape[1])

    def accepts(self, *args: Node) -> bool:
        return [arg.size for arg in args] == [len(self.matrix)]

    def compute(self, *values: np.ndarray) -> Any:
        return values[0] @ self.matrix

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        yield 0, f.apply(Matvec(self.matrix), g)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _rows_times(f, batch, node.args[0], self.matrix)

    def instruction(self, node: Node) -> Call[Node]:
        return streamed("vecmat", node.args[0], Encoded(self.matrix, panels), node.size)


def _rows_times(f: Build, batch: Batch, x: Node, matrix: np.ndarray) -> Node:
    return f.apply(Matmul(batch.count, *matrix.shape), batch.stack(x), f.const(matrix))


@dataclass(frozen=True, eq=False)
class Matmul(RowWise):
    """`a @ b` for any number of pairs of an m x k and a k x n matrix."""

    name = "matmul"
    traits = Trait.SCALES_FIRST | Trait.SCALES_SECOND | Trait.KEEPS_FINITE
    m: int
    k: int
    n: int

    def result_size(self, *args: Node) -> int:
        return args[0].size // self.k * self.n

    def accepts(self, *args: Node) -> bool:
        pairs = args[0].size // (self.m * self.k)
        return [arg.size for arg in args] == [pairs * self.m * self.k, pairs * self.k * self.n]

    def compute(self, *values: np.ndarray) -> Any:
        return values[0].reshape(-1, self.m, self.k) @ values[1].reshape(-1, self.k, self.n)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        (a, b), m, k, n = node.args, self.m, self.k, self.n
        if wanted[0]:
            yield 0, f.apply(Matmul(m, n, k), g, transposed(f, b, k, n))
        if wanted[1]:
            yield 1, f.apply(Matmul(k, m, n), transposed(f, a, m, k), g)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        a, b = node.args
        if b not in batch.stacked and self.row_widths(node):
            return f.apply(replace(self, m=batch.count * self.m), batch.stack(a), b)
        return super().batch(f, node, batch)

    def instruction(self, node: Node) -> Call[Node]:
        m, k, n, pairs = self.m, self.k, self.n, node.size // (self.m * self.n)
        a, b = in_place(node.args[0], m, k), in_place(node.args[1], k, n)
        by_columns = (a.row, a.column) == (1, m) and (pairs == 1 or a.member == m * k)
        # The library repacks its operands, which pays only if they are read again from far away.
        cached = k * (n + m * by_columns) <= _CACHED_CELLS
        copied = a.source is not node.args[0] and not by_columns
        cheap_copies = (n >= _REUSES or not copied) and (m >= _REUSES or b.source is node.args[1])
        if m * k * n < BLAS_PRODUCTS or (min(m, n) > 1 and cached and cheap_copies):
            left = Whole(a.source, a.start) if by_columns else Whole(node.args[0])
            return Call("matmul", pairs, [left, Whole(node.args[1]), m, k, n, int(by_columns)])
        if n == 1:
            routine = _times_vector(FIRST, a, m, k, SECOND, b.row)
        elif m == 1:
            routine = _times_vector(SECOND, b.transposed, n, k, FIRST, a.column)
        else:
            factors = SECOND, b.leading, FIRST, a.leading
            routine = "dgemm", b.flag, a.flag, n, m, k, 1.0, *factors, 0.0, RESULT, n
        return call_routines(node, pairs, [routine], [a, b])

    def row_widths(self, node: Node) -> tuple[int, int, int] | None:
        return (0, self.k, self.n) if node.size == self.m * self.n else None

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        return f.apply(replace(self, m=len(positions) // self.n), *args)


def _times_vector(at: Cell, a: Strided, rows: int, columns: int, x: Cell, step: int) -> Routine:
    form = ("T", columns, rows) if a.flag == "N" else ("N", rows, columns)
    return "dgemv", *form, 1.0, at, a.leading, x, step, 0.0, RESULT, 1
