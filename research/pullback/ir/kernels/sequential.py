"""Kernels whose steps depend on one another. Most are ordinary Numba over raw pointers."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from pullback.ir.kernels.operands import Kernel, Operands
from pullback.ir.kernels.values import DOUBLE, Variable, loop

Doubles = Any


def _kernel(function: Callable[..., None]) -> Kernel:
    """Wrap `function(length, *operands)`. An operand is an integer if it is annotated `int`."""
    integers = [kind is int for name, kind in function.__annotations__.items() if name != "return"]
    kinds = [types.int64 if integer else types.CPointer(types.float64) for integer in integers]

    def kernel(operands: Operands) -> None:
        builder = operands.length.builder
        words = [operands.length, *map(operands.integer, range(len(kinds) - 1))]
        args = [
            word.raw if integer else builder.inttoptr(word.raw, DOUBLE.as_pointer())
            for word, integer in zip(words, integers, strict=True)
        ]
        signature = types.none(*kinds)
        options: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}
        compiled: Any = numba.njit(signature, **options)(function).overloads[signature.args]
        operands.context.active_code_library.add_linking_library(compiled.library)
        operands.context.call_internal_no_propagate(builder, compiled.fndesc, signature, args)

    return kernel


def recurrence(operands: Operands) -> None:
    """x = x * a + b for `length` passes, from a start, with x in a register and each one stored.

    The reverse pass of any loop over one number has this form.
    """
    x = Variable(operands.doubles(1)[0])
    with loop(0, operands.length) as t:
        now = operands.in_pass(t)
        x.set(x.get() * now.doubles(2)[0] + now.doubles(3)[0])
        now.doubles(0)[0] = x.get()


@_kernel
def take(length: int, out: Doubles, source: Doubles, index: Doubles, size: int) -> None:
    """out[i] = source[index[i]] for a computed index. One that is out of range gives NaN."""
    for i in range(length):
        out[i] = source[int(index[i])] if 0 <= index[i] < size else np.nan


@_kernel
def put(length: int, out: Doubles, source: Doubles, index: Doubles, size: int) -> None:
    """out[index[i]] += source[i] for a computed index. One that is out of range is skipped."""
    for i in range(length):
        if 0 <= index[i] < size:
            out[int(index[i])] += source[i]


@_kernel
def cumsum(length: int, out: Doubles, source: Doubles, width: int, reverse: int) -> None:
    """Running sums along each row of `width` numbers."""
    for start in range(0, length, width):
        total = 0.0
        for step in range(width):
            i = start + (width - 1 - step if reverse else step)
            total += source[i]
            out[i] = total


@_kernel
def row_max(length: int, out: Doubles, source: Doubles, width: int) -> None:
    """The largest of each of `length` rows, or NaN if the row has one."""
    for row in range(length):
        best = -np.inf
        for i in range(row * width, (row + 1) * width):
            best = source[i] if source[i] > best or source[i] != source[i] else best
        out[row] = best


@_kernel
def cholesky(length: int, out: Doubles, source: Doubles, n: int) -> None:
    """Lower factors of `length` matrices, from their lower triangles. A failure gives NaN."""
    for start in range(0, length * n * n, n * n):
        failed = False
        for j in range(n):
            top = start + j * n
            scale = 0.0
            for i in range(j, n):
                row = start + i * n
                rest = source[row + j]
                for k in range(j):
                    rest -= out[row + k] * out[top + k]
                if i == j:
                    failed |= not rest > 0
                    out[top + j] = np.sqrt(rest)
                    scale = 1 / out[top + j]
                else:
                    out[row + j] = rest * scale
                    out[top + i] = 0.0
        if failed:
            for i in range(start, start + n * n):
                out[i] = np.nan


@_kernel
def lu(length: int, out: Doubles, source: Doubles, n: int) -> None:
    """`length` column-major LU factorisations, each followed by its pivots and order of rows."""
    for member in range(length):
        first = member * n * (n + 2)
        pivots, order = first + n * n, first + n * n + n
        for i in range(n * n):
            out[first + i] = source[member * n * n + i]
        for i in range(n):
            out[order + i] = i
        for k in range(n):
            column, best = first + k * n, k
            for i in range(k + 1, n):
                best = i if abs(out[column + i]) > abs(out[column + best]) else best
            out[pivots + k] = best
            out[order + k], out[order + best] = out[order + best], out[order + k]
            for other in range(first, pivots, n):
                out[other + k], out[other + best] = out[other + best], out[other + k]
            scale = 1 / out[column + k] if out[column + k] != 0 else 1.0
            for i in range(k + 1, n):
                out[column + i] *= scale
                for other in range(column + n, pivots, n):
                    out[other + i] -= out[column + i] * out[other + k]
