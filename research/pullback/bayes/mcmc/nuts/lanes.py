"""Eight doubles as one Numba value, and the call through a C function pointer.

The sampler's loops are short (a few hundred numbers) and touch many rows of one array, so the
alias checks and remainder loops of automatic vectorisation would cost as much as the arithmetic.
With rows padded to whole `LANES` they need neither. LLVM splits the type on narrower hardware.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDEX = ir.IntType(32)
_FUSED = ("contract",)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="pullback.nuts.Lanes")


_lanes = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _define(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def typer(context: Any) -> Any:
        return lambda a, b: _lanes if a == b == _lanes else None

    @lower_builtin(symbol, _Lanes, _Lanes)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=_FUSED)


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def _element(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    """The address of `array[row, column]` in a C-ordered matrix."""
    fields = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(fields.shape, 1)
    return builder.gep(fields.data, [builder.add(builder.mul(row, width), column)])


@intrinsic
def _load(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column : column + LANES]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _element(context, builder, array, *args)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=8)

    return _lanes(array, types.intp, types.intp), generate


@intrinsic
def _store(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """`array[row, column : column + LANES] = value`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _element(context, builder, array, *args[:3])
        builder.store(args[3], builder.bitcast(address, _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, _lanes), generate


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, LANES), order))


@intrinsic
def _splat(typing: Any, value: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(_VECTOR, None), args[0], _INDEX(0))
        return _shuffle(builder, first, [0] * LANES)

    return _lanes(types.float64), generate


@intrinsic
def _total(typing: Any, value: Any) -> Any:
    """The sum of the lanes, in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, half = args[0], LANES // 2
        while half:
            partner = _shuffle(builder, vector, [lane ^ half for lane in range(LANES)])
            vector, half = builder.fadd(vector, partner), half // 2
        return builder.extract_element(vector, _INDEX(0))

    return types.float64(_lanes), generate


@intrinsic
def _call_density(typing: Any, address: Any, data: Any, array: Any, x: Any, gradient: Any) -> Any:
    """Call `double f(void *data, double *x, double *gradient)` on two rows of `array`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = context.get_constant(types.intp, 0)
        rows = [_element(context, builder, array, args[2], row, zero) for row in args[3:]]
        values = [builder.inttoptr(args[1], ir.IntType(8).as_pointer()), *rows]
        function = ir.FunctionType(ir.DoubleType(), [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.float64(types.intp, types.intp, array, types.intp, types.intp), generate


# Callers leave out the typing context, which a type checker cannot see.
load: Any = _load
store: Any = _store
splat: Any = _splat
total: Any = _total
call_density: Any = _call_density
