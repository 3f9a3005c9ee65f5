"""The operations written as plainly as possible. Every other path is tested against them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pullback.models.transformer import model
from pullback.models.transformer.model import Params
from pullback.models.transformer.operations import Operations, rotary_tables, widened
from pullback.models.transformer.shape import Shape


def logits(params: Params, tokens_BT: Array, shape: Shape) -> Array:
    """Scores (B, T, V) for the token after each position, in the precision of `params`."""
    return (shape.variant or model).logits(Reference(shape, tokens_BT), params, tokens_BT, shape)


def token_losses(params: Params, tokens_BT: Array, targets_BT: Array, shape: Shape) -> Array:
    """The cross-entropy (B, T) of each target, in nats."""
    ops = Reference(shape, tokens_BT)
    return (shape.variant or model).token_losses(ops, params, tokens_BT, targets_BT, shape)


class Reference(Operations):
    """Activations are (B, T, features), and heads (B, T, heads, H)."""

    def embed(self, table: Array, ids: Array) -> Array:
        return widened(jnp.asarray(table)[ids])

    def norm(self, x: Array, gain: Array) -> Array:
        return rms_norm(x, gain, self.shape)

    def project(self, x: Array, *matrices: Array) -> tuple[Array, ...]:
        return tuple(x @ matrix for matrix in matrices)

    def split_heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], -1, self.shape.head_size)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        batch, length, heads, size = query.shape
        cos, sin = rotary_tables(length, self.shape, query.dtype)
        q, k, v = (x.swapaxes(1, 2).repeat(heads // x.shape[2], 1) for x in (query, key, value))
        scores = rotate(q, cos, sin) @ rotate(k, cos, sin).swapaxes(2, 3) / size**0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)
        return (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(batch, length, -1)

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]

    def apply(self, function: Callable[..., Array], *xs: Array) -> Array:
        return function(*xs)


def rms_norm(x: Array, gain: Array, shape: Shape) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + shape.norm_eps) * gain


def rotate(x: Array, cos: Any, sin: Any) -> Array:
    """Rotary positions, pairing entry i of the last axis with entry i + H / 2 as Llama does."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
