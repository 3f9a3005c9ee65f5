"""Batch norm and max pooling by native kernels, for channels in multiples of 64.

XLA writes the terms of a sum to memory before it adds them up. These read each number once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pullback.models.cnn import batch_norm
from pullback.models.cnn.wide import call_with_plan
from pullback.models.kernels import channels
from pullback.native import ffi

_THREAD_NUMBERS = 1 << 17  # that repay the start of a thread
_BLOCK_NUMBERS = 1 << 15


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def moments(x: Array, threads: int) -> tuple[Array, Array]:
    """Each channel's mean and biased variance, from those of blocks of rows."""
    rows, (means, squares) = x.size // x.shape[-1], _by_block(channels.moments, threads, x)
    counts = np.diff(rows * np.arange(len(means) + 1) // len(means)).astype(x.dtype)[:, None]
    mean = (counts * means).sum(0) / rows
    return mean, (squares + counts * jnp.square(means - mean)).sum(0) / rows


def _moments_forward(x: Array, threads: int) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    mean, variance = moments(x, threads)
    return (mean, variance), (x, mean)


def _moments_backward(_: int, saved: tuple[Array, Array], g: tuple[Array, Array]) -> tuple[Array]:
    x, mean = saved
    share = x.shape[-1] / x.size
    return (share * g[0] + (x - mean) * (2 * share * g[1]),)


moments.defvjp(_moments_forward, _moments_backward)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def normalise(x: Array, mean: Array, factor: Array, bias: Array, relu: bool, threads: int) -> Array:
    """(x - mean) factor + bias, and with `relu` its positive part."""
    if not relu:  # XLA fuses this with what follows, such as a shortcut
        return batch_norm.normalise(x, x.ndim - 1, mean, factor, bias)
    inputs = x.reshape(-1, x.shape[-1]), mean, factor, bias
    return _call(channels.rectify, inputs, threads, [], x.shape)


def _normalise_forward(*given: Any) -> tuple[Array, tuple[Any, ...]]:
    y = normalise(*given)
    return y, (*given[:3], y if given[4] else None)


def _normalise_backward(
    relu: bool, threads: int, saved: tuple[Array, ...], g: Array
) -> tuple[Array, ...]:
    x, mean, factor, y = saved
    g = jnp.where(y > 0, g, 0) if relu else g
    plain, weighted = _by_block(channels.adjoint_sums, threads, x, g, mean).sum(1)
    return g * factor, -plain * factor, weighted, plain


normalise.defvjp(_normalise_forward, _normalise_backward)


def _by_block(handler: ffi.Handler, threads: int, x: Array, *more: Array) -> Array:
    """The handler's two results for each block, (2, blocks, channels)."""
    width = x.shape[-1]
    blocks = min(x.size // width, -(-x.size // _BLOCK_NUMBERS))
    sums = _call(handler, (x.reshape(-1, width), *more), threads, [blocks], (blocks, 2, width))
    return sums.swapaxes(0, 1)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def max_pool(x_BHWC: Array, window: tuple[int, int, int], threads: int) -> Array:
    """Max pooling, where `window` is the size, the stride and the padding."""
    size, stride, padding = window
    sides = [(side + 2 * padding - size) // stride + 1 for side in x_BHWC.shape[1:3]]
    shape = len(x_BHWC), *sides, x_BHWC.shape[3]
    return _call(channels.pool, (x_BHWC,), threads, [*window, *sides], shape)


def _pool_forward(
    x: Array, window: tuple[int, int, int], threads: int
) -> tuple[Array, tuple[Array, Array]]:
    y = max_pool(x, window, threads)
    return y, (x, y)


def _pool_backward(
    window: tuple[int, int, int], threads: int, saved: tuple[Array, Array], g: Array
) -> tuple[Array]:
    return (_call(channels.unpool, (*saved, g), threads, [*window, *g.shape[1:3]], saved[0].shape),)


max_pool.defvjp(_pool_forward, _pool_backward)


def _call(
    handler: ffi.Handler,
    inputs: tuple[Array, ...],
    threads: int,
    plan: list[int],
    shape: tuple[int, ...],
) -> Array:
    threads = max(1, min(threads, inputs[0].size // _THREAD_NUMBERS))
    return call_with_plan(handler, inputs, [threads, *plan], shape)[0]
