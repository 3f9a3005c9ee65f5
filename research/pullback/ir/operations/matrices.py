"""A node as a stack of matrices: where they lie in memory, and what their operations share."""

import abc
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback.ir.graph import Batch, Build, Node, Operation
from pullback.ir.operations.views import as_gather
from pullback.ir.traits import Trait


@dataclass(frozen=True)
class Strided:
    """Element (i, j) of matrix p is `source[start + p * member + i * row + j * column]`."""

    source: Node
    start: int
    member: int
    row: int
    column: int

    @property
    def transposed(self) -> "Strided":
        return replace(self, row=self.column, column=self.row)

    @property
    def leading(self) -> int:
        """BLAS's leading dimension."""
        return max(self.row, self.column)

    @property
    def flag(self) -> str:
        """What BLAS must do to the memory to get this matrix's transpose."""
        return "N" if self.column == 1 else "T"


def packed(x: Node, rows: int, columns: int) -> Strided:
    return Strided(x, 0, rows * columns, columns, 1)


def in_place(x: Node, rows: int, columns: int) -> Strided:
    """Looks through a transpose, a block or a repetition, which then need never be copied."""
    if x.op != "gather":
        return packed(x, rows, columns)
    source, flat = as_gather(x)
    index, start = flat.reshape(-1, rows, columns), int(flat[0])
    member = int(index[1, 0, 0]) - start if len(index) > 1 else 0
    column = int(index[0, 0, 1]) - start if columns > 1 else 1
    row = int(index[0, 1, 0]) - start if rows > 1 else columns if column == 1 else 1
    p, i, j = np.indices(index.shape, sparse=True)
    suits_blas = (column == 1 and row >= columns) or (row == 1 and column >= rows)
    if suits_blas and (index == start + p * member + i * row + j * column).all():
        return Strided(source, start, member, row, column)
    return packed(x, rows, columns)


def repeated(f: Build, x: Node, size: int) -> Node | None:
    """The one member of `size` elements that `x` repeats, if it does."""
    if x.op != "gather" or x.size == size:
        return None
    index = as_gather(x)[1].reshape(-1, size)
    return f.slice(x, 0, size) if (index == index[0]).all() else None


def transposed(f: Build, x: Node, rows: int, columns: int) -> Node:
    """The transpose of each of the matrices in `x`."""
    return f.gather(x, np.arange(x.size).reshape(-1, rows, columns).swapaxes(1, 2).reshape(-1))


def lower_ones(size: int, n: int, diagonal: float = 1.0) -> np.ndarray:
    return np.resize(np.tri(n, k=-1) + diagonal * np.eye(n), size)


def folded(f: Build, adjoint: Node, n: int) -> Node:
    """The adjoint of a symmetric matrix, as that of the lower triangle which stands for it."""
    both = f("add", adjoint, transposed(f, adjoint, n, n))
    return f("mul", both, lower_ones(adjoint.size, n, 0.5))


def parts(f: Build, x: Node, *sizes: int) -> list[Node]:
    """Where each member of `x` is parts of these sizes end to end: each part, of all members."""
    places = np.arange(x.size).reshape(-1, sum(sizes))
    return [f.gather(x, part.reshape(-1)) for part in np.hsplit(places, np.cumsum(sizes)[:-1])]


class EachMatrix(Operation):
    """A function of one matrix, for any number of them. Where it fails, the result is all NaN."""

    traits = Trait.NONE

    @property
    @abc.abstractmethod
    def sizes(self) -> tuple[int, int]:
        """The number of elements in one matrix, and in its result."""

    @abc.abstractmethod
    def of_one(self, matrix: np.ndarray) -> Any: ...

    def result_size(self, *args: Node) -> int:
        return args[0].size // self.sizes[0] * self.sizes[1]

    def accepts(self, *args: Node) -> bool:
        return [arg.size % self.sizes[0] for arg in args] == [0]

    def compute(self, *values: np.ndarray) -> Any:
        matrices = values[0].reshape(-1, self.sizes[0])
        results = np.full((len(matrices), self.sizes[1]), np.nan)
        for result, matrix in zip(results, matrices, strict=True):
            with suppress(np.linalg.LinAlgError):
                result[:] = np.ravel(self.of_one(matrix))
        return results

    def build(self, f: Build, *args: Node) -> Node:
        if one := repeated(f, args[0], self.sizes[0]):
            return f.gather(f.node(self, one), np.arange(self.result_size(*args)) % self.sizes[1])
        return f.node(self, *args)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.apply(self, batch.stack(node.args[0]))
