"""Channels-last convolution by native kernels, for outputs in multiples of 64 channels.

Each call shares its work among up to `threads` threads of its own.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pullback.models.kernels import patches, tiles
from pullback.models.kernels.panels import PANEL
from pullback.native import ffi

_THREAD_WORK = 1 << 24  # multiply-adds that repay the start of a thread
_BLOCK_TILES = 72
_BLOCK_PIXELS = 144


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def by_tiles(x_BHWC: Array, w_KKCO: Array, padding: int, threads: int) -> Array:
    """Winograd's method, for 3 x 3 at stride 1 and inputs in multiples of 64 channels too."""
    batch, height, width, _ = x_BHWC.shape
    shape = batch, height + 2 * padding - 2, width + 2 * padding - 2, w_KKCO.shape[3]
    plan = _tile_plan(x_BHWC, shape, padding, threads)
    return _call(tiles.convolve, x_BHWC, w_KKCO, plan, plan[3], shape)


def _tiles_backward(
    padding: int, threads: int, saved: tuple[Array, Array], g: Array
) -> tuple[Array, Array]:
    x, w = saved
    plan = _tile_plan(x, g.shape, padding, threads)
    dw = _call(tiles.filter_gradient, x, g, plan, plan[3], (plan[1], *w.shape))
    return by_tiles(g, w[::-1, ::-1].swapaxes(2, 3), 2 - padding, threads), _total(dw)


by_tiles.defvjp(lambda x, w, *static: (by_tiles(x, w, *static), (x, w)), _tiles_backward)


def _tile_plan(x: Array, output: tuple[int, ...], padding: int, threads: int) -> list[int]:
    """Threads share out the tiles while each gets a block of them, and then the panels."""
    batch, height, width, outputs = output
    count, channels = batch * -(-height // 4) * -(-width // 4), x.shape[3]
    threads = _useful(threads, 36 * count * channels * outputs)
    sharing = [n for n in range(1, threads + 1) if threads % n == outputs // PANEL % n == 0]
    groups = next((n for n in sharing if count * n >= threads * _BLOCK_TILES), sharing[-1])
    block = min(_BLOCK_TILES, count)
    return [threads, threads // groups, block, tiles.workspace(block, channels), padding]


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def by_patches(x_BHWC: Array, w_KKCO: Array, stride: int, padding: int, threads: int) -> Array:
    """Convolve with a window of any size, as a product with the input's patches."""
    plan = _patch_plan(x_BHWC, w_KKCO, stride, padding, threads)
    shape = len(x_BHWC), *plan[-2:], w_KKCO.shape[3]
    return _call(patches.convolve, x_BHWC, w_KKCO, plan, plan[2], shape)


def _patches_backward(
    stride: int, padding: int, threads: int, saved: tuple[Array, Array], g: Array
) -> tuple[Array, Array]:
    x, w = saved
    plan = _patch_plan(x, w, stride, padding, threads)
    dw = _total(_call(patches.filter_gradient, x, g, plan, plan[2], (plan[0], *w.shape)))
    if x.shape[3] % PANEL == 0:
        return _call(patches.input_gradient, g, jnp.moveaxis(w, 3, 0), plan, plan[2], x.shape), dw

    def plain(x: Array) -> Array:
        window, layout = ((stride, stride), [(padding, padding)] * 2), ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, *window, dimension_numbers=layout)

    return jax.linear_transpose(plain, x)(g)[0], dw  # which a first layer never needs


by_patches.defvjp(lambda x, w, *static: (by_patches(x, w, *static), (x, w)), _patches_backward)


def _patch_plan(x: Array, w: Array, stride: int, padding: int, threads: int) -> list[int]:
    sides = [(side + 2 * padding - len(w)) // stride + 1 for side in x.shape[1:3]]
    threads = _useful(threads, len(x) * math.prod(sides) * w.size)
    scratch = patches.workspace(_BLOCK_PIXELS, w.size // w.shape[3])
    return [threads, _BLOCK_PIXELS, scratch, len(w), stride, padding, *x.shape[1:], *sides]


def _useful(threads: int, multiply_adds: int) -> int:
    return max(1, min(threads, multiply_adds // _THREAD_WORK))


def _total(parts: Array) -> Array:
    """The sum over the first axis, as slices that XLA fuses into the optimiser's update."""
    return sum(parts[1:], parts[0])


def _call(
    handler: ffi.Handler, a: Array, b: Array, plan: list[int], scratch: int, shape: Sequence[int]
) -> Array:
    return call_with_plan(handler, (a, b), plan, (plan[0], scratch), shape)[1]


def call_with_plan(
    handler: ffi.Handler, inputs: Sequence[Array], plan: list[int], *shapes: Sequence[int]
) -> Sequence[Array]:
    """The handler's results, which have these shapes."""
    dtype = inputs[0].dtype
    if dtype not in (np.float32, np.float64) or any(x.dtype != dtype for x in inputs):
        raise TypeError("the kernels need arrays that are all float32 or all float64")
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    call = jax.ffi.ffi_call(ffi.target(handler, dtype), results, vmap_method="sequential")
    return call(*inputs, np.array(plan, np.int32))
