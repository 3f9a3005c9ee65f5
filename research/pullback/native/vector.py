"""A SIMD vector for Numba, its arithmetic, and loads of 16 lanes through raw pointers.

Numba vectorises loops, but cannot hold a tile of sums in registers. LLVM splits this type over
whatever registers the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

LANES = 16
TILE = 8
_LEAST_EXPONENT = -87.0  # below this, exp is not a normal float32

intrinsic: Any = extending.intrinsic
# Nothing in the kernel is called from Python, and wrappers would only add to the time to compile.
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
internal: Any = numba.njit(error_model="numpy", **_UNWRAPPED)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""
    return pointer(pointer, types.intp), lambda _, builder, __, a: builder.gep(a[0], [a[1]])


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.load(_address(builder, *arguments), align=1)

    return Vector(pointer.dtype)(pointer, types.intp), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(builder, *arguments[:2]), align=1)

    return types.void(pointer, types.intp, Vector(pointer.dtype)), emit


@intrinsic
def splat(_: Any, pointer: Any, number: Any) -> Any:
    """`number` in every lane, in the precision that `pointer` points to."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return broadcast(builder, arguments[1], LANES)

    return Vector(pointer.dtype)(pointer, pointer.dtype), emit


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes, in a fixed order."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        vector, half = arguments[0], x.lanes // 2
        while half:
            partners = ir.VectorType(cgutils.int32_t, x.lanes)([i ^ half for i in range(x.lanes)])
            vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
            half //= 2
        return builder.extract_element(vector, cgutils.int32_t(0))

    return x.dtype(x), emit


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return x(x, x), emit


@intrinsic
def turn_tile(_: Any, target: Any, pitch: Any, source: Any, source_pitch: Any) -> Any:
    """Transpose `TILE` x `TILE` numbers in registers."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        def row(matrix: Any, pitch: Any, i: int) -> Any:
            return _address(builder, matrix, builder.mul(pitch, pitch.type(i)), TILE)

        rows = [builder.load(row(arguments[2], arguments[3], i), align=1) for i in range(TILE)]
        for size in (1, 2, 4):  # each round swaps the off-diagonal blocks of this size
            upper = [TILE + j - size if j & size else j for j in range(TILE)]
            masks = [
                ir.VectorType(cgutils.int32_t, TILE)([j + s for j in upper]) for s in (0, size)
            ]
            rows = [
                builder.shuffle_vector(rows[i & ~size], rows[i | size], masks[i & size > 0])
                for i in range(TILE)
            ]
        for i, turned in enumerate(rows):
            builder.store(turned, row(arguments[0], arguments[1], i), align=1)

    return types.void(target, types.intp, target, types.intp), emit


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """For arguments up to zero. It is within 2 ulp in float32, and libm's in float64."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        if x.dtype == types.float32:
            return _single_exp(builder, *arguments)
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type])
        libm = cgutils.get_or_insert_function(builder.module, kind, f"llvm.exp.v{x.lanes}f64")
        return builder.call(libm, arguments)

    return x(x), emit


def _single_exp(builder: Any, x: Any) -> Any:
    """2ⁿ exp(r), with n the integer nearest to x / log 2 and a Taylor series in the rest, r."""
    integers = ir.VectorType(cgutils.int32_t, x.type.count)

    def fused(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    # Adding 1.5 * 2²³ rounds to an integer, and leaves it in the low bits with the exponent's bias.
    shift = x.type(1.5 * 2**23 + 127)
    shifted = fused(x, x.type(1 / math.log(2)), shift)
    n = builder.fsub(shifted, shift)
    high = 355 / 512  # the leading bits of log 2, whose product with n is exact
    r = fused(n, x.type(high - math.log(2)), fused(n, x.type(-high), x))
    series = x.type(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = fused(series, r, x.type(1 / math.factorial(order)))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, integers), integers(23)), x.type)
    underflows = builder.fcmp_ordered("<", x, x.type(_LEAST_EXPONENT))
    return builder.select(underflows, x.type(0.0), builder.fmul(series, power))


def broadcast(builder: Any, number: Any, lanes: int) -> Any:
    """Emit a vector with `number` in every lane."""
    empty = ir.VectorType(number.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, lanes)(None))


def vector_pointer(builder: Any, first: Any, lanes: int) -> Any:
    """Emit a pointer to the vector that starts at the element `first`."""
    return builder.bitcast(first, ir.VectorType(first.type.pointee, lanes).as_pointer())


def _address(builder: Any, pointer: Any, offset: Any, lanes: int = LANES) -> Any:
    return vector_pointer(builder, builder.gep(pointer, [offset]), lanes)


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """Only `contract` is allowed, which fuses a product with a sum: NaN must stay NaN."""

    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return x(x, x), lambda _, b, __, both: getattr(b, instruction)(*both, flags=["contract"])

    @overload(operation)
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba wants the signatures to be equal
        if isinstance(x, Vector) and x == y:
            return lambda x, y: apply(x, y)


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
