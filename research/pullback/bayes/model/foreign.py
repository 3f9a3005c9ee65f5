"""A density's machine code as a JAX function, which XLA calls without Python."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir
from numba import types

from pullback.errors import InputError
from pullback.ir.backends.executable import Executable
from pullback.native import call_frame, ffi
from pullback.native.host import require_cpu
from pullback.native.vector import intrinsic

# The table that a call is given: a header, and a row for each executable. A row fills a cache line.
_ROW = 8
_ROWS, _SIZE = range(2)
_BUSY, _ADDRESS, _CONTEXT, _X, _GRADIENT = range(5)

# XLA's compiled code holds bare addresses, and may run after the function is dropped.
_kept: list[Any] = []


def as_jax(executables: Sequence[Executable]) -> Callable[[Any], jax.Array]:
    """The program's value, with its output as the gradient. Each executable serves one thread."""
    require_cpu("as_jax")
    size = executables[0].program.input_size
    buffers = np.zeros((len(executables), 2, size))
    table = np.zeros((1 + len(executables), _ROW), np.int64)
    table[0, [_ROWS, _SIZE]] = len(executables), size
    for row, each, (x, gradient) in zip(table[1:], executables, buffers, strict=True):
        row[[_ADDRESS, _CONTEXT]] = each.address, each.context
        row[[_X, _GRADIENT]] = x.ctypes.data, gradient.ctypes.data
    _kept.append((executables, buffers, table))
    address = np.array([table.ctypes.data], np.int64).view(np.int32)  # JAX may lack 64 bits

    @jax.custom_jvp
    def value_and_gradient(x: jax.Array) -> Any:
        results = jax.ShapeDtypeStruct((), x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
        target = ffi.target(_evaluate, x.dtype)
        return jax.ffi.ffi_call(target, results, vmap_method="expand_dims")(x, address)

    @value_and_gradient.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise InputError(
            "as_jax() has no second derivatives. Take differences of its gradient, or use "
            "pb.laplace for the curvature at the mode."
        )

    @jax.custom_jvp
    def value(x: jax.Array) -> Any:
        return value_and_gradient(x)[0]

    @value.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        found, gradient = value_and_gradient(*primals)
        return found, jnp.sum(gradient * tangents[0])

    def log_density(x: Any) -> jax.Array:
        x = jnp.asarray(x)
        if x.shape != (size,):
            raise InputError(
                f"expected an array of shape ({size},), not {x.shape}; vmap takes many"
            )
        return value(x.astype(jnp.promote_types(jnp.result_type(x, 1.0), np.float32)))

    return log_density


@intrinsic
def _exchange(_: Any, address: Any, new: Any) -> Any:
    """Atomically writes a word, and gives what it held."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.inttoptr(arguments[0], arguments[0].type.as_pointer())
        return builder.atomic_rmw("xchg", word, arguments[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _call(_: Any, address: Any, context: Any, x: Any, out: Any) -> Any:
    """Calls an executable's C function."""

    def emit(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 3)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.float64(*[types.int64] * 4), emit


@intrinsic
def _doubles(_: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float64)
    return pointer(address), lambda c, b, _, a: b.inttoptr(a[0], c.get_value_type(pointer))


def _evaluate(frame: Any) -> int:
    if call_frame.only_asks_version(frame):
        return 0
    table = call_frame.words(call_frame.table(frame, 1))[0]
    rows, size = call_frame.words(table)[_ROWS], call_frame.words(table)[_SIZE]
    number = 1
    while _exchange(table + 8 * (_ROW * number + _BUSY), 1):
        number = number % rows + 1
    row = call_frame.words(table + 8 * _ROW * number)
    x, gradient = _doubles(row[_X]), _doubles(row[_GRADIENT])
    xs, values, gradients = (
        call_frame.argument(frame, 0),
        call_frame.result(frame, 0),
        call_frame.result(frame, 1),
    )
    for point in range(call_frame.element_count(frame, 0) // size):
        for i in range(size):
            x[i] = xs[point * size + i]
        values[point] = _call(row[_ADDRESS], row[_CONTEXT], row[_X], row[_GRADIENT])
        for i in range(size):
            gradients[point * size + i] = gradient[i]
    _exchange(table + 8 * (_ROW * number + _BUSY), 0)
    return 0
