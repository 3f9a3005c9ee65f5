"""One sequence a token at a time, over a cache of the keys and values before it."""

import jax
import jax.numpy as jnp

from pullback.models.transformer import fast
from pullback.models.transformer.reference import (
    Params,
    feed_forward,
    layer,
    output_matrix,
    rms_norm,
    rotary_tables,
    rotate,
)
from pullback.models.transformer.shape import Shape

_STEPS = 4

Cache = list[tuple[jax.Array, jax.Array]]
"""Each layer's keys and values, (K, capacity, H). Entries past the position are never read."""


def prefill(
    params: Params, tokens_T: jax.Array, length: jax.Array, shape: Shape, capacity: int
) -> tuple[jax.Array, Cache]:
    """The logits (V) after the first `length` of `tokens_T`, whose rest is padding, and a cache."""
    x_DT, seen = fast.hidden(params, tokens_T[None], shape)
    cos, sin = rotary_tables(len(tokens_T), shape, x_DT.dtype)
    room = ((0, 0), (0, capacity - len(tokens_T)), (0, 0))
    cache = []
    for both_KHBS in seen:
        keys_KSH, values_KSH = (x[:, :, 0].swapaxes(1, 2) for x in both_KHBS)
        cache.append((jnp.pad(rotate(keys_KSH, cos, sin), room), jnp.pad(values_KSH, room)))
    return x_DT[:, length - 1] @ output_matrix(params), cache


def step(
    params: Params, cache: Cache, token: jax.Array, position: jax.Array, shape: Shape
) -> tuple[jax.Array, Cache]:
    """The logits (V) after `token` at `position`, and the cache with it added."""
    x_D = jnp.asarray(params["embedding"])[token]
    capacity, size = cache[0][0].shape[1:]
    cos, sin = (jnp.asarray(t)[position] for t in rotary_tables(capacity, shape, x_D.dtype))
    visible_S = jnp.arange(capacity) <= position
    updated = []
    for index, (keys_KSH, values_KSH) in enumerate(cache):
        weights = layer(params, index)
        h_D = rms_norm(x_D, weights["attention.norm"], shape)
        query_KGH, key_K1H, value_K1H = (
            (h_D @ weights[f"attention.{name}"]).reshape(shape.kv_heads, -1, size)
            for name in ("query", "key", "value")
        )
        keys_KSH = _store(keys_KSH, rotate(key_K1H, cos, sin), position)
        values_KSH = _store(values_KSH, value_K1H, position)
        updated.append((keys_KSH, values_KSH))
        scores_KGS = jnp.einsum("kgh,ksh->kgs", rotate(query_KGH, cos, sin), keys_KSH) / size**0.5
        mixed_KGH = jax.nn.softmax(jnp.where(visible_S, scores_KGS, -jnp.inf)) @ values_KSH
        x_D += mixed_KGH.reshape(-1) @ weights["attention.out"]
        x_D += feed_forward(weights, rms_norm(x_D, weights["ffn.norm"], shape))
    return rms_norm(x_D, params["norm"], shape) @ output_matrix(params), updated


def token_losses(
    params: Params, tokens_BT: jax.Array, targets_BT: jax.Array, shape: Shape
) -> jax.Array:
    """The other paths' cross-entropy (B, T), to compare with them, by `prefill` and then `step`."""
    length = tokens_BT.shape[1]
    prompt = max(1, length - _STEPS)

    def advance(cache: Cache, inputs: tuple[jax.Array, jax.Array]) -> tuple[Cache, jax.Array]:
        logits_V, cache = step(params, cache, *inputs, shape)
        return cache, logits_V

    def logits(tokens_T: jax.Array) -> jax.Array:
        # What follows the prompt stands for padding, which the steps must not see in the cache.
        padded_T = tokens_T.at[prompt:].set(0)
        first_TV, cache = jax.vmap(
            lambda seen: prefill(params, padded_T, seen, shape, length + 1), out_axes=(0, None)
        )(jnp.arange(prompt) + 1)
        _, rest_TV = jax.lax.scan(advance, cache, (tokens_T[prompt:], jnp.arange(prompt, length)))
        return jnp.concatenate([first_TV, rest_TV])

    log_p_BTV = jax.nn.log_softmax(jax.vmap(logits)(jnp.asarray(tokens_BT)))
    return -jnp.take_along_axis(log_p_BTV, targets_BT[..., None], axis=-1)[..., 0]


def _store(cache_KSH: jax.Array, new_K1H: jax.Array, position: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(cache_KSH, new_K1H, position, axis=1)
