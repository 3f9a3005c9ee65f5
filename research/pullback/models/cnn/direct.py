"""Batch-last convolution by native kernels that read each patch where it lies.

With the patches P as a matrix that has a column per output pixel, y = wᵀ P, dP = w g and dw = P gᵀ.
P is never built: two tables of offsets into the input stand for it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pullback.models.kernels import scattered
from pullback.native import ffi
from pullback.native.vector import LANES


class _Tables(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray

    def padded(self, multiple: int) -> "_Tables":
        return _Tables(np.pad(self.rows, (0, -len(self.rows) % multiple), "edge"), self.columns)


def fits(x_CHWB: Array, w_KKCO: Array, stride: int) -> bool:
    """Whether the kernels have this precision, and each row of outputs is whole vectors."""
    *_, width, batch = x_CHWB.shape
    adjacent = batch * (width - len(w_KKCO) + 1) if stride == 1 else batch
    precise = x_CHWB.dtype == w_KKCO.dtype and x_CHWB.dtype in (np.float32, np.float64)
    return precise and adjacent % LANES == 0 and x_CHWB.size < 2**31


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x_CHWB: Array, w_KKCO: Array, stride: int) -> Array:
    """Cross-correlation without padding, on one CPU thread, of arguments that `fits` accepts."""
    shape, patches, outputs = _layout(x_CHWB, w_KKCO, stride)
    return _mix(shape, outputs, x_CHWB, patches, w_KKCO.reshape(-1, shape[0]))


def _backward(stride: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = saved
    _, patches, outputs = _layout(x, w, stride)
    dx = _mix(x.shape, patches, g, outputs, w.reshape(-1, len(g)).T)
    left, right = patches.padded(scattered.LEFT_ROWS), outputs.padded(scattered.RIGHT_ROWS)
    sums = jax.ShapeDtypeStruct((len(left.rows), len(right.rows), LANES), x.dtype)
    dw = _kernel(scattered.pair, sums)(*_operand(x, left), *_operand(g, right)).sum(axis=-1)
    return dx, dw[: len(patches.rows), : len(g)].reshape(w.shape)


convolve.defvjp(lambda x, w, stride: (convolve(x, w, stride), (x, w)), _backward)


def _layout(x_CHWB: Array, w_KKCO: Array, stride: int) -> tuple[tuple[int, ...], _Tables, _Tables]:
    """The output's shape, the patches' tables, and the output's."""
    (channels, height, width, batch), (size, _, _, outputs) = x_CHWB.shape, w_KKCO.shape
    rows, columns = ((n - size) // stride + 1 for n in (height, width))
    line, plane = width * batch, rows * columns * batch
    along = [(columns, stride * batch), (batch // LANES, LANES)]
    if stride == 1:  # a vector may then span several pixels
        along = [(columns * batch // LANES, LANES)]
    patches = _Tables(
        _offsets((size, line), (size, batch), (channels, height * line)),
        _offsets((rows, stride * line), *along),
    )
    dense = _Tables(_offsets((outputs, plane)), _offsets((plane // LANES, LANES)))
    return (outputs, rows, columns, batch), patches, dense


def _offsets(*axes: tuple[int, int]) -> np.ndarray:
    """The offset of each point of a grid, in C order, from a count and a step for each axis."""
    return np.ravel(sum(np.ix_(*(step * np.arange(count) for count, step in axes))))


def _mix(shape: tuple[int, ...], target: _Tables, x: Array, source: _Tables, w: Array) -> Array:
    # The rows that fill the last six repeat a real one, and add zero to it.
    target = target.padded(scattered.MIXED_ROWS)
    w = jnp.pad(w, ((0, 0), (0, len(target.rows) - w.shape[1])))
    y = jnp.zeros(shape, x.dtype)
    mix = _kernel(scattered.mix, jax.ShapeDtypeStruct(shape, x.dtype), input_output_aliases={0: 0})
    return mix(*_operand(y, target), *_operand(x, source), w)


def _operand(x: Array, tables: _Tables) -> tuple[Any, ...]:
    if tables.rows.max() + tables.columns.max() + LANES > x.size:
        raise IndexError(f"a kernel would reach outside its operand of shape {x.shape}")
    return x, *(table.astype(np.int32) for table in tables)


def _kernel(handler: ffi.Handler, result: jax.ShapeDtypeStruct, **options: Any) -> Any:
    target = ffi.target(handler, result.dtype)
    return jax.ffi.ffi_call(target, result, vmap_method="sequential", **options)
