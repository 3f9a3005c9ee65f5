"""Matrix products, factorisations and triangular solves."""

import functools
import math
import operator
from typing import Any

import numpy as np
from jax.lax import Precision

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.reductions import row_sums
from pullback.ir.lowering.rules import (
    any_value,
    counts,
    flags,
    operand_kind,
    result_shape,
    rule,
    unset,
)
from pullback.ir.lowering.tensors import SHORT, columns, elementwise, from_columns, move, transpose
from pullback.ir.lowering.values import Tensor, Unsupported
from pullback.ir.operations.decompositions import Eigh, Lu, Qr
from pullback.ir.operations.matrices import parts
from pullback.ir.operations.products import BLAS_PRODUCTS, Matmul
from pullback.ir.operations.triangular import Cholesky, Solve
from pullback.ir.operations.views import as_gather, source


def _is_a_hint(precision: Any) -> bool:
    """A CPU ignores `Precision`, but obeys a named algorithm, which may round to fewer bits."""
    return precision is None or (
        isinstance(precision, tuple) and all(isinstance(each, Precision) for each in precision)
    )


_ASSEMBLED = 8  # the most terms of a product with an assembled matrix that are written out

PRODUCT_PARAMETERS = {
    "precision": _is_a_hint,
    **counts("dimension_numbers"),
    **any_value("preferred_element_type"),
}


@rule("dot_general", **PRODUCT_PARAMETERS)
def _dot(f: Builder, eqn: Any, a: Tensor, b: Tensor) -> Tensor:
    if eqn.outvars[0].aval.dtype.kind in "iub" and "f" in (operand_kind(eqn), operand_kind(eqn, 1)):
        raise Unsupported
    (a_inner, b_inner), (a_batch, b_batch) = eqn.params["dimension_numbers"]
    shape = result_shape(eqn)
    if not a.node.size or not b.node.size:
        return Tensor(f.const(np.zeros(shape)), shape)
    a_free = [axis for axis in range(len(a.shape)) if axis not in (*a_inner, *a_batch)]
    b_free = [axis for axis in range(len(b.shape)) if axis not in (*b_inner, *b_batch)]
    m, k = (math.prod(a.shape[axis] for axis in axes) for axes in (a_free, a_inner))
    n, batch = math.prod(b.shape[axis] for axis in b_free), a.node.size // (m * k)
    left = Tensor(transpose(f, a, [*a_batch, *a_free, *a_inner]).node, (batch, m, k))
    right = Tensor(transpose(f, b, [*b_batch, *b_inner, *b_free]).node, (batch, k, n))
    sums = product(f, left, right)
    return Tensor(f("lt", 0.0, sums) if eqn.outvars[0].aval.dtype.kind == "b" else sums, shape)


def product(f: Builder, a: Tensor, b: Tensor) -> Node:
    """Of (batch, m, k) and (batch, k, n)."""
    (batch, m, k), n = a.shape, b.shape[2]
    times = functools.partial(elementwise, f, functools.partial(f, "mul"))
    if a.data is None or b.data is None:
        if k <= SHORT or (k <= _ASSEMBLED and _is_assembled(a, b)):
            lefts = [Tensor(column, (batch, m, 1)) for column in columns(f, a.node, k)]
            rights = [move(f, lambda p, i=i: p[:, i : i + 1], b) for i in range(k)]
            plus = functools.partial(elementwise, f, functools.partial(f, "add"))
            return functools.reduce(plus, map(times, lefts, rights)).node
        if batch == 1 and a.data is not None and n <= SHORT and m > 1:
            return from_columns(f, [f.matvec(a.data[0], x) for x in columns(f, b.node, n)])
        if batch == 1 and b.data is not None and m <= SHORT and n > 1:
            matrix = np.ascontiguousarray(b.data[0].T)
            return f.concat([f.matvec(matrix, f.slice(a.node, i * k, k)) for i in range(m)])
        if n == 1 and (m == 1 or m * k < BLAS_PRODUCTS):  # `matmul` would fill one lane
            return row_sums(f, times(a, Tensor(b.node, (batch, 1, k))).node, k)
    return f.apply(Matmul(m, k, n), a.node, b.node)


def _is_assembled(a: Tensor, b: Tensor) -> bool:
    """Whether a vector of data weights the parts of a matrix, such as a solver's stages.

    Written out, the product reads each part where it lies, and the matrix is never put together.
    """
    weights, matrix = sorted((a, b), key=lambda each: each.node.size)
    is_vector = weights.node.size == a.shape[2] < matrix.node.size
    return is_vector and weights.data is not None and source(matrix.node).op == "concat"


@rule("cholesky")
def _cholesky(f: Builder, eqn: Any, a: Tensor) -> Tensor:
    return Tensor(f.apply(Cholesky(a.shape[-1]), a.node), a.shape)


def _swap(f: Builder, x: Tensor) -> Tensor:
    rank = len(x.shape)
    return transpose(f, x, [*range(rank - 2), rank - 1, rank - 2])


@rule("triangular_solve", **flags("left_side lower transpose_a conjugate_a unit_diagonal"))
def _triangular_solve(f: Builder, eqn: Any, a: Tensor, b: Tensor) -> Tensor:
    left, lower, n = eqn.params["left_side"], eqn.params["lower"], a.shape[-1]
    transposed = bool(eqn.params["transpose_a"]) ^ (not lower) ^ (not left)
    matrix = (a if lower else _swap(f, a)).node
    unit = eqn.params["unit_diagonal"]
    is_vector = len(b.shape) < len(a.shape)
    rows = _swap(f, b) if left and not is_vector else b
    count = 1 if is_vector else rows.shape[-2]
    if n <= SHORT and matrix.size == n * n:
        matrix = f("select", np.eye(n), 1.0, matrix) if unit else matrix
        solved = _substitute(f, matrix, columns(f, rows.node, n), transposed)
    else:
        solved = f.apply(Solve(n, count, transposed, unit), matrix, rows.node)
    result = Tensor(solved, rows.shape)
    return _swap(f, result) if left and not is_vector else result


def _substitute(f: Builder, lower: Node, unknowns: list[Node], transposed: bool) -> Node:
    """A small solve written out, so that it is vectorised over the right-hand sides."""
    n = len(unknowns)
    steps = range(n)[:: -1 if transposed else 1]
    for done, i in enumerate(steps):
        for j in steps[:done]:
            entry = f.slice(lower, max(i, j) * n + min(i, j), 1)
            unknowns[i] = f("sub", unknowns[i], f("mul", unknowns[j], entry))
        unknowns[i] = f("div", unknowns[i], f.slice(lower, i * n + i, 1))
    return from_columns(f, unknowns)


def _from_lapack(f: Builder, node: Node, like: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    """The column-major parts of a decomposition of each matrix in `like`."""
    nodes = parts(f, node, *map(math.prod, shapes))
    found = [Tensor(x, (*like.shape[:-2], *s[::-1])) for x, s in zip(nodes, shapes, strict=True)]
    return [_swap(f, x) if len(s) == 2 else x for x, s in zip(found, shapes, strict=True)]


@rule("lu")
def _lu(f: Builder, eqn: Any, a: Tensor) -> list[Tensor]:
    m, n = a.shape[-2:]
    if m != n:
        raise Unsupported
    return _from_lapack(f, f.apply(Lu(n), _swap(f, a).node), a, (n, n), (n,), (n,))


@rule("lu_pivots_to_permutation", **counts("permutation_size"))
def _order_of_rows(f: Builder, eqn: Any, pivots: Tensor) -> Tensor:
    """`Lu` leaves it just after the pivots."""
    (source, index), n = as_gather(pivots.node), eqn.params["permutation_size"]
    lu = (source.args[0] if source.op == "detach" else source).operation
    if not isinstance(lu, Lu) or not lu.n == n == pivots.shape[-1]:
        raise Unsupported
    rows = index.reshape(-1, n) - np.arange(n)
    if (rows != rows[:, :1]).any() or (rows % lu.sizes[1] != n * n).any():
        raise Unsupported
    return Tensor(f.gather(source, index + n), pivots.shape)


@rule("eigh", algorithm=unset, **flags("lower sort_eigenvalues"), **any_value("subset_by_index"))
def _eigh(f: Builder, eqn: Any, a: Tensor) -> list[Tensor]:
    n = a.shape[-1]
    if eqn.params["subset_by_index"] not in (None, (0, n)):
        raise Unsupported
    node = f.apply(Eigh(n, eqn.params["lower"]), _swap(f, a).node)
    return _from_lapack(f, node, a, (n, n), (n,))


@rule("qr", pivoting=operator.not_, **flags("full_matrices"), **any_value("use_magma"))
def _qr(f: Builder, eqn: Any, a: Tensor) -> list[Tensor]:
    m, n = a.shape[-2:]
    if not a.node.size or (m > n and eqn.params["full_matrices"]):
        raise Unsupported
    k, columns = min(m, n), _swap(f, a)
    node = f.apply(Qr(m, k), move(f, lambda p: p[..., :k, :], columns).node)
    q, r = _from_lapack(f, node, a, (m, k), (k, k))
    if n > m:  # the other columns of R are Q^T times those of A
        rest = move(f, lambda p: p[..., m:].reshape(-1, m, n - m), a)
        more = product(f, Tensor(_swap(f, q).node, (rest.shape[0], m, m)), rest)
        r = move(f, lambda *p: np.concatenate(p, -1), r, Tensor(more, (*a.shape[:-1], n - m)))
    return [q, r]
