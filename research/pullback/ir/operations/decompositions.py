"""LU, QR and symmetric eigendecompositions, each for any number of matrices.

Operands and results are column-major, as LAPACK has them. The routines are those that JAX calls, so
pivots and signs are the same as there. In the reverse rules, a node is named for the matrix that it
holds by columns, and `x_t` holds it by rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Whole
from pullback.ir.graph import Build, Node
from pullback.ir.operations.lapack import (
    FIRST,
    IGNORED,
    RESULT,
    STATUS,
    WORK,
    Routine,
    call_routines,
)
from pullback.ir.operations.matrices import (
    EachMatrix,
    folded,
    lower_ones,
    packed,
    parts,
    transposed,
)
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.triangular import Solve

_SMALL_LU = 16  # the largest order at which the kernel here beats LAPACK's
_PANEL = 64  # columns of work space, which let LAPACK work in blocks


@dataclass(frozen=True, eq=False)
class Lu(EachMatrix):
    """A[order] = L U, as L and U in one matrix, then the pivots, then the order."""

    name = "lu"
    n: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n**2, self.n * (self.n + 2)

    def of_one(self, matrix: np.ndarray) -> Any:
        from scipy.linalg.lapack import dgetrf

        both, pivots, _ = dgetrf(matrix.reshape(self.n, self.n).T)
        order = np.arange(self.n)
        for row, pivot in enumerate(pivots):
            order[[row, pivot]] = order[[pivot, row]]
        return np.vstack([both.T, pivots, order])

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """L^-T (the lower part of L^T G, the upper of G U^T) U^-T (De Hoog and others 2011)."""
        n, size, times = self.n, node.args[0].size, Matmul(self.n, self.n, self.n)
        (both, _, order), (g, _, _) = parts(f, node, n * n, n, n), parts(f, g, n * n, n, n)
        both_t, in_u = transposed(f, both, n, n), lower_ones(size, n)
        in_u_t = np.resize(np.tri(n).T, size)
        lower_t = f("select", in_u_t, np.resize(np.eye(n), size), both_t)
        of_l = f.apply(times, f("select", in_u, 0.0, g), lower_t)
        of_u = f.apply(times, f("select", in_u_t, both_t, 0.0), f("select", in_u, g, 0.0))
        left = f.apply(Solve(n, n, True, unit=True), both_t, f("select", in_u, of_u, of_l))
        ordered_t = f.apply(Solve(n, n, True), both, transposed(f, left, n, n))
        member, row, column = np.indices((size // n**2, n, n)).reshape(3, -1)
        places = f("add", f.gather(order, member * n + row), (member * n + column) * float(n))
        yield 0, f.put(ordered_t, places, size)

    def instruction(self, node: Node) -> Call[Node]:
        (a,), n = node.args, self.n
        count = a.size // n**2
        if n <= _SMALL_LU:
            return Call("lu", count, [Whole(a), n])
        routines: list[Routine] = [
            ("dlacpy", "A", n, n, FIRST, n, RESULT, n),
            ("dgetrf", n, n, RESULT, n, WORK, IGNORED),
            ("from_pivots", n, WORK, RESULT + n * n),
        ]
        return call_routines(node, count, routines, [packed(a, n, n)], n)


@dataclass(frozen=True, eq=False)
class Eigh(EachMatrix):
    """The eigenvectors and then the rising eigenvalues, from the lower triangle or the upper."""

    name = "eigh"
    n: int
    lower: bool

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n**2, self.n * (self.n + 1)

    def of_one(self, matrix: np.ndarray) -> Any:
        from scipy.linalg.lapack import dsyevd

        values, vectors, failed = dsyevd(matrix.reshape(self.n, self.n).T, lower=self.lower)
        return np.nan if failed else np.vstack([vectors.T, values])

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """V (diag(g) + V^T G / gaps) V^T (Giles 2008). Equal eigenvalues matter only through G."""
        n, times = self.n, Matmul(self.n, self.n, self.n)
        (vectors, values), (g, of_values) = parts(f, node, n * n, n), parts(f, g, n * n, n)
        vectors_t = transposed(f, vectors, n, n)
        member, i, j = np.indices((values.size // n, n, n)).reshape(3, -1)
        of_values = f.gather(of_values, member * n + i)
        if g.value is not None and not g.value.any():
            inner = f("mul", vectors, of_values)
        else:
            turns = f.apply(times, g, vectors_t)
            gaps = f("sub", f.gather(values, member * n + i), f.gather(values, member * n + j))
            ratios = f("select", f("eq", turns, 0.0), 0.0, f("div", turns, gaps))
            inner = f.apply(times, f("select", 1.0 * (i == j), of_values, ratios), vectors)
        upper = folded(f, f.apply(times, vectors_t, inner), n)
        yield 0, transposed(f, upper, n, n) if self.lower else upper

    def instruction(self, node: Node) -> Call[Node]:
        (a,), n, side = node.args, self.n, "L" if self.lower else "U"
        doubles, integers = 1 + 6 * n + 2 * n * n, 3 + 5 * n
        work = WORK, doubles, WORK + doubles, integers
        routines: list[Routine] = [
            ("dlacpy", "A", n, n, FIRST, n, RESULT, n),
            ("dsyevd", "V", side, n, RESULT, n, RESULT + n * n, *work, STATUS),
        ]
        return call_routines(node, a.size // n**2, routines, [packed(a, n, n)], doubles + integers)


@dataclass(frozen=True, eq=False)
class Qr(EachMatrix):
    """Of an m x n matrix with m >= n: Q of the same shape, and then R."""

    name = "qr"
    m: int
    n: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.m * self.n, (self.m + self.n) * self.n

    def of_one(self, matrix: np.ndarray) -> Any:
        q, r = np.linalg.qr(matrix.reshape(self.n, self.m).T)
        return np.append(q.T, r.T)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """(G + Q M) R^-T, with M the lower triangle of R H^T - G^T Q, mirrored."""
        m, n = self.m, self.n
        (q, r), (g, h) = parts(f, node, m * n, n * n), parts(f, g, m * n, n * n)
        of_r = f.apply(Matmul(n, n, n), transposed(f, r, n, n), h)
        whole_t = f("sub", of_r, f.apply(Matmul(n, m, n), g, transposed(f, q, n, m)))
        member, i, j = np.indices((r.size // n**2, n, n)).reshape(3, -1)
        mirrored = f.gather(whole_t, (member * n + np.maximum(i, j)) * n + np.minimum(i, j))
        total = f("add", g, f.apply(Matmul(n, n, m), mirrored, q))
        yield 0, transposed(f, f.apply(Solve(n, m, True), r, transposed(f, total, n, m)), m, n)

    def instruction(self, node: Node) -> Call[Node]:
        (a,), m, n = node.args, self.m, self.n
        r, work = RESULT + m * n, (WORK, WORK + n, _PANEL * n)
        routines: list[Routine] = [
            ("dlacpy", "A", m, n, FIRST, m, RESULT, m),
            ("dgeqrf", m, n, RESULT, m, *work, STATUS),
            ("dlaset", "L", n, n, 0.0, 0.0, r, n),
            ("dlacpy", "U", n, n, RESULT, m, r, n),
            ("dorgqr", m, n, n, RESULT, m, *work, STATUS),
        ]
        return call_routines(node, a.size // (m * n), routines, [packed(a, n, m)], (1 + _PANEL) * n)
