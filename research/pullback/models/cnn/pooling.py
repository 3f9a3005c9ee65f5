"""Pooling over axes 1 and 2 as slices, whichever of the outer axes is the batch.

XLA's own gradient of a window reduction is a scalar scatter on the CPU. These gradients are
elementwise instead: each input pixel reads the few windows that cover it.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_UNROLLED = 4  # a larger window would unroll into too many slices


def pool(x: Array, kind: str, size: int, stride: int, padding: int = 0) -> Array:
    """The mean or maximum of each window. Of equal maxima, the first gets the gradient."""
    if size > _MOST_UNROLLED:
        return plain_pool(x, kind, size, stride, padding)
    if padding:
        x = jnp.pad(x, _margins(padding), constant_values=-np.inf if kind == "max_pool" else 0)
    return (_max_pool if kind == "max_pool" else _average_pool)(x, x.shape, size, stride)


def plain_pool(x: Array, kind: str, size: int, stride: int, padding: int = 0) -> Array:
    """`pool` by XLA's window reduction."""
    window = (1, size, size, 1), (1, stride, stride, 1), _margins(padding)
    if kind == "max_pool":
        return lax.reduce_window(x, -np.inf, lax.max, *window)
    return lax.reduce_window(x, 0.0, lax.add, *window) / size**2


def _margins(padding: int) -> tuple[tuple[int, int], ...]:
    return (0, 0), (padding, padding), (padding, padding), (0, 0)


def _taps(x: Array, size: int, stride: int) -> list[Array]:
    """For each place in a window, in row order, that pixel of every window."""
    rows, columns = ((n - size) // stride * stride + 1 for n in x.shape[1:3])
    return [
        lax.slice(
            x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[3]), (1, stride, stride, 1)
        )
        for i, j in itertools.product(range(size), repeat=2)
    ]


def _spread(
    share: Callable[..., Array],
    per_window: tuple[Array, ...],
    shape: tuple[int, ...],
    size: int,
    stride: int,
) -> Array:
    """Sum for each input pixel `share(place, *values)` of the windows that cover it.

    Pixel (stride m + r, stride n + s) lies in window (m - p, n - q) at row stride p + r and column
    stride q + s. `place` numbers these as `_taps` does. `share` must give zero for zero values.
    """
    first, height, width, last = shape
    rows, columns = -(-height // stride), -(-width // stride)
    blocks = (first, rows, stride, columns, stride, last)
    terms = []
    for p, q in itertools.product(range(-(-size // stride)), repeat=2):
        row = stride * p + lax.broadcasted_iota(np.int32, blocks, 2)
        column = stride * q + lax.broadcasted_iota(np.int32, blocks, 4)
        m, n = per_window[0].shape[1:3]
        margins = ((0, 0), (p, rows - m - p), (q, columns - n - q), (0, 0))
        values = [jnp.pad(v, margins)[:, :, None, :, None] for v in per_window]
        term = jnp.broadcast_to(share(row * size + column, *values), blocks)
        terms.append(jnp.where((row < size) & (column < size), term, 0) if size % stride else term)
    total = reduce(jnp.add, terms).reshape(first, rows * stride, columns * stride, last)
    return total[:, :height, :width]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _average_pool(x: Array, shape: tuple[int, ...], size: int, stride: int) -> Array:
    return reduce(jnp.add, _taps(x, size, stride)) * size**-2


def _average_backward(
    shape: tuple[int, ...], size: int, stride: int, _: None, g: Array
) -> tuple[Array]:
    return (_spread(lambda _, g: g, (g * size**-2,), shape, size, stride),)


_average_pool.defvjp(lambda x, *window: (_average_pool(x, *window), None), _average_backward)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _max_pool(x: Array, shape: tuple[int, ...], size: int, stride: int) -> Array:
    return reduce(jnp.maximum, _taps(x, size, stride))


def _max_forward(x: Array, shape: tuple[int, ...], size: int, stride: int) -> tuple[Array, Array]:
    best = _max_pool(x, shape, size, stride)
    # Taps are compared with each other, not with `best`: XLA may compute `x` twice, differently
    # fused, and the two need not be equal to the last bit.
    highest, *taps = _taps(x, size, stride)
    winner = jnp.zeros_like(best, np.int32)
    for place, tap in enumerate(taps, 1):
        winner, highest = jnp.where(tap > highest, place, winner), jnp.maximum(highest, tap)
    return best, winner


def _max_backward(
    shape: tuple[int, ...], size: int, stride: int, winner: Array, g: Array
) -> tuple[Array]:
    def share(place: Array, g: Array, winner: Array) -> Array:
        return jnp.where(winner == place, g, 0)

    return (_spread(share, (g, winner), shape, size, stride),)


_max_pool.defvjp(_max_forward, _max_backward)
