"""Rows of a matrix, eight doubles at a time, and the call through a C function pointer.

The sampler's loops are short (a few hundred numbers) and touch many rows of one array, so the
alias checks and remainder loops of automatic vectorisation would cost as much as the arithmetic.
With rows padded to whole `LANES` they need neither.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types

from pullback.bayes.mcmc.nuts.workspace import LANES
from pullback.native.vector import Vector, broadcast, intrinsic, vector_pointer

_DOUBLES = Vector(types.float64, LANES)


def inner_kernel(function: Any) -> Any:
    """Without Numba's runtime a kernel can neither allocate nor count references."""
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(error_model="numpy", **options)(function)
    # Else Numba compiles it again for each constant row that it is called with.
    typed = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: typed(tuple(map(types.unliteral, args)), kws)
    return dispatcher


def _element(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    """The address of `array[row, column]` in a C-ordered matrix."""
    fields = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(fields.shape, 1)
    return builder.gep(fields.data, [builder.add(builder.mul(row, width), column)])


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column : column + LANES]`."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        first = _element(context, builder, array, *arguments)
        return builder.load(vector_pointer(builder, first, LANES), align=8)

    return _DOUBLES(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """`array[row, column : column + LANES] = value`."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        first = _element(context, builder, array, *arguments[:3])
        builder.store(arguments[3], vector_pointer(builder, first, LANES), align=8)

    return types.void(array, types.intp, types.intp, _DOUBLES), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One number in every lane."""
    return _DOUBLES(types.float64), lambda _, builder, __, a: broadcast(builder, a[0], LANES)


@intrinsic
def call_density(_: Any, address: Any, data: Any, array: Any, x: Any, gradient: Any) -> Any:
    """Call `double f(void *data, double *x, double *gradient)` on two rows of `array`."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        zero = context.get_constant(types.intp, 0)
        rows = [_element(context, builder, array, arguments[2], row, zero) for row in arguments[3:]]
        values = [builder.inttoptr(arguments[1], ir.IntType(8).as_pointer()), *rows]
        function = ir.FunctionType(ir.DoubleType(), [value.type for value in values])
        return builder.call(builder.inttoptr(arguments[0], function.as_pointer()), values)

    return types.float64(types.intp, types.intp, array, types.intp, types.intp), emit
