"""The ways to compute one convolution, and the choice between them by shape."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from pullback.models.cnn import winograd
from pullback.models.cnn.layer import NATIVE_CHANNELS

Method = Literal["plain", "batch_last", "winograd", "native_winograd", "native_patches"]

_LANES = 4  # the fewest images that are worth laying side by side in a vector
_WIDE = 32  # with fewer channels XLA's kernel idles, and Winograd's transforms outweigh its saving
_MOST_PATCH_NUMBERS = 1 << 24
_SHORTEST_RUN = 16  # numbers in a row of a window: the native kernel copies fewer one by one
_FEWEST_TILES = 32  # with fewer, transforming the filters costs more than it saves


def choose(
    input_BHWC: tuple[int, ...], kernel_KKCO: tuple[int, ...], stride: int, padding: int
) -> Method:
    """The fastest method for these shapes on a CPU."""
    batch, side, _, channels = input_BHWC
    size, _, _, outputs = kernel_KKCO
    pixels = batch * ((side + 2 * padding - size) // stride + 1) ** 2
    tiled = size in winograd.SIZES and stride == 1 and padding < size
    if outputs % NATIVE_CHANNELS == 0:
        if tiled and size == 3 and channels % NATIVE_CHANNELS == 0:
            return "native_winograd"
        if stride > 1 and size * channels >= _SHORTEST_RUN:
            return "native_patches"
    if min(channels, outputs) >= _WIDE:
        enough = pixels >= _FEWEST_TILES * winograd.step(size) ** 2
        return "winograd" if tiled and enough else "plain"
    # A wide output goes on to a channels-last layer, and turning it round would eat the gain.
    small = outputs <= _WIDE and pixels * size**2 * channels <= _MOST_PATCH_NUMBERS
    return "batch_last" if batch >= _LANES and small else "plain"


def plain(x_BHWC: Array, w_KKCO: Array, stride: int, padding: int) -> Array:
    """XLA's own convolution."""
    return lax.conv_general_dilated(
        x_BHWC,
        w_KKCO,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def batch_last(x_CHWB: Array, w_KKCO: Array, stride: int, padding: int) -> Array:
    """One matrix product with the patches, in a layout that has the batch innermost.

    However few the channels, every copy moves whole rows of images and the product has a long
    side. Where the native kernels cannot read the patches in place, they are cut one axis at a
    time, in 2K slices and not K².
    """
    from pullback.models.cnn import direct  # imports Numba, which only this method needs

    size, _, channels, outputs = w_KKCO.shape
    x = jnp.pad(x_CHWB, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    if size > 1 and direct.fits(x, w_KKCO, stride):
        return direct.convolve(x, w_KKCO, stride)
    patches_KKCHWB = _windows(_windows(x, size, stride), size, stride)
    y = w_KKCO.reshape(-1, outputs).T @ patches_KKCHWB.reshape(size**2 * channels, -1)
    return y.reshape(outputs, *patches_KKCHWB.shape[3:])


def convolve(
    method: Method, x: Array, w_KKCO: Array, stride: int, padding: int, threads: int
) -> Array:
    """`x` and the result have the batch last for that method, and first for the others."""
    if method in ("native_winograd", "native_patches"):
        from pullback.models.cnn import wide  # imports Numba

        if method == "native_winograd":
            return wide.by_tiles(x, w_KKCO, padding, threads)
        return wide.by_patches(x, w_KKCO, stride, padding, threads)
    if method == "winograd":
        return winograd.convolve(x, w_KKCO, padding)
    return (batch_last if method == "batch_last" else plain)(x, w_KKCO, stride, padding)


def _windows(x: Array, size: int, stride: int) -> Array:
    """Shifts of axis 2 on a new first axis, which makes the next spatial axis the new axis 2."""
    span = x.shape[2] - size + 1
    return jnp.stack([lax.slice_in_dim(x, i, i + span, stride, axis=2) for i in range(size)])
