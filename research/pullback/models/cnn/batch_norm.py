"""Batch normalisation (Ioffe and Szegedy 2015), with its statistics in float32 at least."""

import jax.numpy as jnp
from jax import Array, lax


def moments(x: Array, channel: int) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    others = tuple(i for i in range(x.ndim) if i != channel)
    mean = x.mean(others, keepdims=True)
    # The deviations sum to zero, so nothing flows back through the mean that they are taken from.
    return mean.reshape(-1), jnp.square(x - lax.stop_gradient(mean)).mean(others)


def pooled(mean: Array, variance: Array, axis: str) -> tuple[Array, Array]:
    """The moments of the whole batch, from those of each device's equal share."""
    means, variances = jnp.moveaxis(lax.all_gather(jnp.stack([mean, variance]), axis), 1, 0)
    return means.mean(0), variances.mean(0) + means.var(0)


def normalise(x: Array, channel: int, mean: Array, factor: Array, bias: Array) -> Array:
    """(x - mean) factor + bias, in the dtype of `x`."""
    shape = [-1 if i == channel else 1 for i in range(x.ndim)]
    mean, factor, bias = (each.reshape(shape) for each in (mean, factor, bias))
    return ((x - mean) * factor + bias).astype(x.dtype)
