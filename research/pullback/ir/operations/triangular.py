"""Cholesky factors and triangular solves, each for any number of n x n matrices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Encoded, Scratch, Whole
from pullback.ir.graph import Batch, Build, Node
from pullback.ir.kernels.triangular import AT_ONCE
from pullback.ir.operations.lapack import FIRST, RESULT, SECOND, STATUS, Routine, call_routines
from pullback.ir.operations.matrices import (
    EachMatrix,
    Strided,
    folded,
    in_place,
    lower_ones,
    packed,
    repeated,
    transposed,
)
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.sums import RowWise
from pullback.ir.operations.views import as_gather
from pullback.ir.traits import Trait

# The largest orders at which the kernels here beat the library's.
_SMALL_FACTOR, _SMALL_SOLVE, _SMALL_SOLVES, _SMALL_INVERSE = 16, 32, 128, 32
_LEAF = 48  # a larger triangle is halved, since the library's products outrun its substitutions


@dataclass(frozen=True, eq=False)
class Cholesky(EachMatrix):
    """The lower factor, from the lower triangle. All NaN unless that is positive definite."""

    name = "cholesky"
    n: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n**2, self.n**2

    def of_one(self, matrix: np.ndarray) -> Any:
        return np.linalg.cholesky(matrix.reshape(self.n, self.n))

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """L^-T Phi(L^T G) L^-1, folded onto the lower triangle (Murray 2016, arXiv 1602.07527)."""
        n, solve = self.n, Solve(self.n, self.n, transpose=True)
        product = f.apply(Matmul(n, n, n), transposed(f, node, n, n), g)
        inner = f("mul", product, lower_ones(node.size, n, 0.5))
        twice = f.apply(solve, node, transposed(f, f.apply(solve, node, inner), n, n))
        yield 0, folded(f, twice, n)

    def instruction(self, node: Node) -> Call[Node]:
        n, count = self.n, node.size // self.n**2
        if n <= _SMALL_FACTOR:
            return Call("cholesky", count, [Whole(node.args[0]), n])
        routines: list[Routine] = [*_copy_of_triangle(n), ("dpotrf", "U", n, RESULT, n, STATUS)]
        return call_routines(node, count, routines, [packed(node.args[0], n, n)])


def _copy_of_triangle(n: int) -> Iterator[Routine]:
    yield "dlaset", "L", n, n, 0.0, 0.0, RESULT, n
    yield "dlacpy", "U", n, n, FIRST, n, RESULT, n


@dataclass(frozen=True, eq=False)
class Precision(EachMatrix):
    """Of a lower triangle L: the lower triangle of the inverse of L L^T, with zeros above it."""

    name = "precision"
    n: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n**2, self.n**2

    def of_one(self, matrix: np.ndarray) -> Any:
        inverse = np.linalg.inv(np.tril(matrix.reshape(self.n, self.n)))
        return np.tril(inverse.T @ inverse)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """For the result's adjoint G, that of L is -(L L^T)^-1 (G + G^T) L^-T."""
        (lower,), n = node.args, self.n
        g = f("mul", g, lower_ones(g.size, n))
        left = cholesky_solve(f, lower, f("add", g, transposed(f, g, n, n)), n)
        both = f.apply(Solve(n, n, False), lower, transposed(f, left, n, n))
        yield 0, f("mul", both, -lower_ones(g.size, n))

    def instruction(self, node: Node) -> Call[Node]:
        n = self.n

        def inverted(start: int, size: int) -> Iterator[Routine]:
            corner, half = RESULT + start * (n + 1), size // 2
            if size <= _LEAF // 2:
                yield "dtrtri", "U", "N", size, corner, n, STATUS
                return
            yield from (*inverted(start, half), *inverted(start + half, size - half))
            for side, sign, factor in ("L", -1.0, corner), ("R", 1.0, corner + half * (n + 1)):
                shape = half, size - half
                yield "dtrmm", side, "U", "N", "N", *shape, sign, factor, n, corner + half * n, n

        routines: list[Routine] = [
            *_copy_of_triangle(n),
            *inverted(0, n),
            ("dlauum", "U", n, RESULT, n, STATUS),
        ]
        return call_routines(node, node.size // n**2, routines, [packed(node.args[0], n, n)])


def precision(f: Build, lower: Node, n: int) -> Node:
    """(L L^T)^-1 for each factor L. Only the lower triangle of each result is sure to be set."""
    if n > _SMALL_INVERSE:
        return f.apply(Precision(n), lower)
    inverse = f.apply(Solve(n, n, True), lower, f.const(np.resize(np.eye(n), lower.size)))
    return f.apply(Matmul(n, n, n), transposed(f, inverse, n, n), inverse)


def cholesky_solve(f: Build, lower: Node, rows: Node, n: int) -> Node:
    """The rows x with L L^T x = b."""
    m = rows.size * n // lower.size
    return f.apply(Solve(n, m, True), lower, f.apply(Solve(n, m, False), lower, rows))


@dataclass(frozen=True, eq=False)
class Solve(RowWise):
    """Of a lower triangle L and m rows b: the rows x with L x = b, or with L^T x = b.

    With `unit`, the diagonal is taken to be ones.
    """

    name = "solve"
    traits = Trait.SCALES_SECOND
    n: int
    m: int
    transpose: bool
    unit: bool = False

    def result_size(self, *args: Node) -> int:
        return args[1].size

    def accepts(self, *args: Node) -> bool:
        systems = args[0].size // self.n**2
        return [arg.size for arg in args] == [systems * self.n**2, systems * self.m * self.n]

    def compute(self, *values: np.ndarray) -> Any:
        from scipy.linalg.blas import dtrsm

        lowers, rights = (
            values[0].reshape(-1, self.n, self.n),
            values[1].reshape(-1, self.m, self.n),
        )
        return [
            dtrsm(1.0, lower, rows.T, lower=1, trans_a=int(self.transpose), diag=int(self.unit)).T
            for lower, rows in zip(lowers, rights, strict=True)
        ]

    def build(self, f: Build, *args: Node) -> Node:
        lower, rows = args
        if one := repeated(f, lower, self.n**2):
            return f.apply(replace(self, m=rows.size // self.n), one, rows)
        return f.node(self, unmasked(f, lower, self.n), rows)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        lower, n, m = node.args[0], self.n, self.m
        right = f.apply(replace(self, transpose=not self.transpose), lower, g)
        if wanted[0]:
            a, b = (node, right) if self.transpose else (right, node)
            outer = f.apply(Matmul(n, m, n), transposed(f, a, m, n), b)
            yield 0, f("mul", outer, -lower_ones(lower.size, n, not self.unit))
        if wanted[1]:
            yield 1, right

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        lower, rows = node.args
        if lower not in batch.stacked and self.row_widths(node):
            return f.apply(replace(self, m=batch.count * self.m), lower, batch.stack(rows))
        return super().batch(f, node, batch)

    def instruction(self, node: Node) -> Call[Node]:
        n, m, count = self.n, self.m, node.args[0].size // self.n**2
        lower = in_place(node.args[0], n, n)
        matrix = lower.transposed if self.transpose else lower
        if n > (_SMALL_SOLVE if m == 1 else _SMALL_SOLVES):
            routines: list[Routine] = [
                ("dlacpy", "A", n, m, SECOND, n, RESULT, n),
                *self._routines(matrix, 0, n),
            ]
            return call_routines(node, count, routines, [matrix, packed(node.args[1], m, n)])
        # Read from its far corner, an upper triangle is a lower one.
        right, step = in_place(node.args[1], m, n), -1 if self.transpose else 1
        far = (n - 1) * self.transpose
        steps = [matrix.member, step * matrix.row, step * matrix.column, right.member, right.row]
        table = np.array([n, m, self.unit, *steps, step * right.column, step], np.int32)
        reads = [
            Whole(matrix.source, matrix.start + far * (matrix.row + matrix.column)),
            Whole(right.source, right.start + far * right.column),
        ]
        return Call("solve", count, [*reads, Encoded(table, np.asarray), Scratch(n * AT_ONCE)])

    def _routines(self, matrix: Strided, start: int, size: int) -> Iterator[Routine]:
        """Solves for `size` of the unknowns."""
        n, m, lead, flag = self.n, self.m, matrix.leading, matrix.transposed.flag
        form = "U" if self.transpose == (flag == "N") else "L", flag, "U" if self.unit else "N"
        corner = FIRST + start * (matrix.row + matrix.column)
        if m == 1:
            yield "dtrsv", *form, size, corner, lead, RESULT, 1
        elif size <= _LEAF:
            yield "dtrsm", "L", *form, size, m, 1.0, corner, lead, RESULT + start, n
        else:
            half = size // 2 + -(size // 2) % 8
            halves = [(start, half), (start + half, size - half)]
            (j, columns), (i, rows) = halves[::-1] if self.transpose else halves
            between = FIRST + (i * matrix.row + j * matrix.column), lead
            known, rest = (RESULT + j, n), (RESULT + i, n)
            yield from self._routines(matrix, j, columns)
            yield "dgemm", flag, "N", rows, m, columns, -1.0, *between, *known, 1.0, *rest
            yield from self._routines(matrix, i, rows)

    def row_widths(self, node: Node) -> tuple[int, int, int] | None:
        return (1, self.n, self.n) if node.args[0].size == self.n**2 else None

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        return f.apply(replace(self, m=len(positions) // self.n), *args)


def unmasked(f: Build, x: Node, n: int) -> Node:
    """The Cholesky factors that have the same lower triangles as `x`, or else `x`."""
    if x.op != "gather":
        return x
    inside = np.flatnonzero(lower_ones(x.size, n))
    source, index = as_gather(f.gather(x, inside))
    same = isinstance(source.operation, Cholesky) and source.operation.n == n
    return source if same and source.size == x.size and (index == inside).all() else x
