"""Causal attention in tiles, with its own backward pass, in memory linear in the length.

The method is FlashAttention's (Dao et al. 2022): keep a running maximum and sum for each query,
store only their logarithm, and recompute a tile's probabilities on the way back. Tiles above the
diagonal are skipped. A context of one tile keeps its probabilities instead.

Positions lie last, so the softmax reduces across rows and vectorises along them. Queries are
(..., H, G, T) and keys and values (..., H, S): the G heads that share keys share one product.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

TILE = 256


def causal_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, tile: int = TILE
) -> jax.Array:
    """softmax(keyᵀ query) applied to `value`, shaped as `query`, which must already be scaled."""
    length = key.shape[-1]
    if length <= tile:
        return _one_tile(query, key, value)
    tiles = -(-length // tile)
    tile = -(-length // tiles)

    def split(x: jax.Array) -> jax.Array:
        # Padding lies after every real position, so causality hides it.
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, tiles * tile - length)])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], tiles, tile), -2, 0)

    mixed = jnp.moveaxis(_many_tiles(split(query), split(key), split(value)), 0, -2)
    return mixed.reshape(*query.shape[:-1], -1)[..., :length]


def _scores(query: jax.Array, key: jax.Array, ahead: jax.Array | int) -> jax.Array:
    """(..., S, G, T), minus infinity for later keys. The queries start `ahead` of the keys."""
    positions = jnp.arange(key.shape[-1])
    visible = positions[:, None, None] <= positions + ahead
    return jnp.where(visible, _against(key, query), -jnp.inf)


def _against(x_HS: jax.Array, y_HGT: jax.Array) -> jax.Array:
    return jnp.einsum("...hs,...hgt->...sgt", x_HS, y_HGT)


def _mix(x_HS: jax.Array, weights_SGT: jax.Array) -> jax.Array:
    return jnp.einsum("...hs,...sgt->...hgt", x_HS, weights_SGT)


def _collect(x_HGT: jax.Array, weights_SGT: jax.Array) -> jax.Array:
    return jnp.einsum("...hgt,...sgt->...hs", x_HGT, weights_SGT)


def _total(x: jax.Array) -> jax.Array:
    return x.sum(-3, keepdims=True)


def _tile_gradients(
    inputs: tuple[jax.Array, ...], p: jax.Array, d_mixed: jax.Array, delta: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`delta` is the sum over keys of p times its adjoint, which equals that of mixed * d_mixed."""
    query, key, value = inputs
    d_scores = p * (_against(value, d_mixed) - delta)
    return _mix(key, d_scores), _collect(query, d_scores), _collect(d_mixed, p)


@jax.custom_vjp
def _one_tile(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return _one_tile_forward(query, key, value)[0]


def _one_tile_forward(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
    scores = _scores(query, key, 0)
    weights = jnp.exp(scores - scores.max(-3, keepdims=True))
    inverse = 1 / _total(weights)
    mixed = _mix(value, weights) * inverse
    return mixed, ((query, key, value), weights, inverse, mixed)


def _one_tile_backward(saved: Any, d_mixed: jax.Array) -> tuple[jax.Array, ...]:
    inputs, weights, inverse, mixed = saved
    d_mixed *= inverse  # normalises the weights, on a smaller array
    return _tile_gradients(inputs, weights, d_mixed, _total(mixed * d_mixed))


_one_tile.defvjp(_one_tile_forward, _one_tile_backward)


@jax.custom_vjp
def _many_tiles(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Causal attention of arguments that each have a leading axis of tiles."""
    return _many_tiles_forward(queries, keys, values)[0]


def _many_tiles_forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array
) -> tuple[jax.Array, Any]:
    tile = keys.shape[-1]

    def row(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        query = queries[i]

        def absorb(j: jax.Array, carry: Any) -> Any:
            mixed, peak, total = carry
            scores = _scores(query, keys[j], (i - j) * tile)
            new_peak = jnp.maximum(peak, scores.max(-3, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            return mixed * fade + _mix(values[j], weights), new_peak, total * fade + _total(weights)

        zero = jnp.zeros_like(query[..., :1, :, :])
        start = (jnp.zeros_like(query), zero - jnp.inf, zero)
        mixed, peak, total = lax.fori_loop(0, i + 1, absorb, start)
        return mixed / total, peak + jnp.log(total)

    mixed, log_total = lax.map(row, jnp.arange(len(queries)))
    return mixed, (queries, keys, values, mixed, log_total)


def _many_tiles_backward(saved: Any, d_mixed: jax.Array) -> tuple[jax.Array, ...]:
    queries, keys, values, mixed, log_total = saved
    tile, delta = keys.shape[-1], _total(mixed * d_mixed)

    def column(d_queries: jax.Array, j: jax.Array) -> tuple[jax.Array, Any]:
        key, value = keys[j], values[j]

        def absorb(i: jax.Array, carry: Any) -> Any:
            p = jnp.exp(_scores(queries[i], key, (i - j) * tile) - log_total[i])
            dq, dk, dv = _tile_gradients((queries[i], key, value), p, d_mixed[i], delta[i])
            return carry[0].at[i].add(dq), carry[1] + dk, carry[2] + dv

        start = (d_queries, jnp.zeros_like(key), jnp.zeros_like(value))
        d_queries, d_key, d_value = lax.fori_loop(j, len(queries), absorb, start)
        return d_queries, (d_key, d_value)

    d_queries, (d_keys, d_values) = lax.scan(column, jnp.zeros_like(queries), jnp.arange(len(keys)))
    return d_queries, d_keys, d_values


_many_tiles.defvjp(_many_tiles_forward, _many_tiles_backward)
