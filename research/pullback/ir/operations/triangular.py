"""Cholesky factors and triangular solves, each for any number of n x n matrices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Whole
from pullback.ir.graph import Batch, Build, Node, Operation
from pullback.ir.operations.products import Matmul, transposed
from pullback.ir.operations.sums import RowWise


@dataclass(frozen=True, eq=False)
class Cholesky(Operation):
    """The lower factor, from the lower triangle. All NaN unless that is positive definite."""

    name = "cholesky"
    n: int

    def result_size(self, *args: Node) -> int:
        return args[0].size

    def accepts(self, *args: Node) -> bool:
        return [arg.size % self.n**2 for arg in args] == [0]

    def compute(self, *values: np.ndarray) -> Any:
        return [_factor(matrix) for matrix in values[0].reshape(-1, self.n, self.n)]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        """L^-T Phi(L^T G) L^-1, folded onto the lower triangle (Murray 2016, arXiv 1602.07527)."""
        n, solve = self.n, Solve(self.n, self.n, transpose=True)
        half_lower = _lower(node.size, n, 0.5)
        inner = f("mul", f.apply(Matmul(n, n, n), transposed(f, node, n, n), g), half_lower)
        twice = f.apply(solve, node, transposed(f, f.apply(solve, node, inner), n, n))
        yield 0, f("mul", f("add", twice, transposed(f, twice, n, n)), half_lower)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.apply(self, batch.stack(node.args[0]))

    def instruction(self, node: Node) -> Call[Node]:
        return Call("cholesky", node.size // self.n**2, [Whole(node.args[0]), self.n])


@dataclass(frozen=True, eq=False)
class Solve(RowWise):
    """Of a lower triangle L and m rows b: the rows x with L x = b, or with L^T x = b."""

    name = "solve"
    n: int
    m: int
    transpose: bool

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
            dtrsm(1.0, lower, rows.T, lower=1, trans_a=int(self.transpose)).T
            for lower, rows in zip(lowers, rights, strict=True)
        ]

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        lower, n, m = node.args[0], self.n, self.m
        right = f.apply(replace(self, transpose=not self.transpose), lower, g)
        if wanted[0]:
            a, b = (node, right) if self.transpose else (right, node)
            outer = f.apply(Matmul(n, m, n), transposed(f, a, m, n), b)
            yield 0, f("mul", outer, -_lower(lower.size, n))
        if wanted[1]:
            yield 1, right

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        lower, rows = node.args
        if lower not in batch.stacked and self.row_widths(node):
            return f.apply(replace(self, m=batch.count * self.m), lower, batch.stack(rows))
        return super().batch(f, node, batch)

    def instruction(self, node: Node) -> Call[Node]:
        sizes = self.n, self.m, int(self.transpose)
        return Call("solve", node.args[0].size // self.n**2, [*map(Whole, node.args), *sizes])

    def row_widths(self, node: Node) -> tuple[int, int, int] | None:
        return (1, self.n, self.n) if node.args[0].size == self.n**2 else None

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        return f.apply(replace(self, m=len(positions) // self.n), *args)


def _factor(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _lower(size: int, n: int, diagonal: float = 1.0) -> np.ndarray:
    return np.resize(np.tri(n, k=-1) + diagonal * np.eye(n), size)
