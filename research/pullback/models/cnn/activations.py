"""The activation functions that a layer may name."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_LEAK = 0.01


def _rectifier(leak: float) -> Callable[[Array], Array]:
    """max(x, leak x). The slope is read off the output, so the input need not be kept."""

    @jax.custom_jvp
    def rectify(x: Array) -> Array:
        return jnp.maximum(x, leak * x if leak else 0)

    @rectify.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        y, (t,) = rectify(*primals), tangents
        return y, jnp.where(y > 0, t, leak * t if leak else 0)

    return rectify


BY_NAME: dict[str | None, Callable[[Array], Array]] = {
    "relu": _rectifier(0.0),
    "leaky_relu": _rectifier(_LEAK),
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "none": lambda x: x,
}
