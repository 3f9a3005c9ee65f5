"""Functions of a covariance A = L L^T, whose derivatives by A need no reverse pass through L.

Each passes on its first operand, which is its value as computed from L. The second is A's lower
triangle and the third is L. Any fourth is m rows b for each A.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows
from pullback.ir.graph import Batch, Build, Node, Operation
from pullback.ir.operations.matrices import folded, lower_ones, transposed
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.triangular import cholesky_solve, precision


class _OfCovariance(Operation):
    n: int

    def result_size(self, *args: Node) -> int:
        return args[0].size

    def accepts(self, *args: Node) -> bool:
        return args[1].size == args[2].size and args[1].size % self.n**2 == 0

    def compute(self, *values: np.ndarray) -> Any:
        return values[0]

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.apply(self, *map(batch.stack, node.args))

    def instruction(self, node: Node) -> Call[Node]:
        return Call("copy", node.size, [Rows(node.args[0])])

    def _outer(self, f: Build, lower: Node, a: Node, b: Node) -> Node:
        """For each matrix, the outer products of the rows of `a` and `b`, added up."""
        n, m = self.n, a.size * self.n // lower.size
        return f.apply(Matmul(n, m, n), transposed(f, a, m, n), b)


@dataclass(frozen=True, eq=False)
class HalfLogDet(_OfCovariance):
    """log(det(A)) / 2, whose derivative is half the inverse."""

    name = "half_log_det"
    n: int

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        lower, n = node.args[2], self.n
        inverse = f("mul", precision(f, lower, n), lower_ones(lower.size, n, 0.5))
        yield 1, f("mul", inverse, f.gather(g, np.arange(lower.size) // n**2))


@dataclass(frozen=True, eq=False)
class Mahalanobis(_OfCovariance):
    """b^T A^-1 b. With x = A^-1 b, its derivatives are -x x^T and 2 x."""

    name = "mahalanobis"
    n: int

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        (_, _, lower, rows), n = node.args, self.n
        solved = cholesky_solve(f, lower, rows, n)
        scaled = f("mul", solved, f.gather(f("mul", g, 2.0), np.arange(rows.size) // n))
        if wanted[1]:
            outer = self._outer(f, lower, f("neg", scaled), solved)
            yield 1, f("mul", outer, lower_ones(lower.size, n, 0.5))
        if wanted[3]:
            yield 3, scaled


@dataclass(frozen=True, eq=False)
class CholeskySolve(_OfCovariance):
    """x = A^-1 b. With y = A^-1 g, the adjoints are -y x^T and y."""

    name = "cholesky_solve"
    n: int

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        solved = cholesky_solve(f, node.args[2], g, self.n)
        if wanted[1]:
            yield 1, folded(f, self._outer(f, node.args[2], f("neg", solved), node), self.n)
        if wanted[3]:
            yield 3, solved
