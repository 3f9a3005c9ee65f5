"""Three ways to compute one convolution, and the choice between them by shape."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from pullback.models.cnn import winograd

Method = Literal["plain", "batch_last", "winograd"]

_LANES = 4  # the fewest images that are worth laying side by side in a vector
_WIDE = 32  # with fewer channels XLA's kernel idles, and Winograd's transforms outweigh its saving
_MOST_PATCH_NUMBERS = 1 << 24
_FEWEST_TILES = 32  # with fewer, transforming the filters costs more than it saves


def choose(
    input_BHWC: tuple[int, ...], kernel_KKCO: tuple[int, ...], stride: int, padding: int
) -> Method:
    """The fastest method for these shapes on a CPU."""
    batch, side, _, channels = input_BHWC
    size, _, _, outputs = kernel_KKCO
    pixels = batch * ((side + 2 * padding - size) // stride + 1) ** 2
    if min(channels, outputs) >= _WIDE:
        tiled = size in winograd.SIZES and stride == 1 and padding < size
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


METHODS: dict[Method, Callable[[Array, Array, int, int], Array]] = {
    "plain": plain,
    "batch_last": batch_last,
    "winograd": lambda x, w, stride, padding: winograd.convolve(x, w, padding),
}


def _windows(x: Array, size: int, stride: int) -> Array:
    """Shifts of axis 2 on a new first axis, which makes the next spatial axis the new axis 2."""
    span = x.shape[2] - size + 1
    return jnp.stack([lax.slice_in_dim(x, i, i + span, stride, axis=2) for i in range(size)])
