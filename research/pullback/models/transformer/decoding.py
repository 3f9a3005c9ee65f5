"""A batch of sequences some tokens at a time, over a cache of the keys and values before them.

Weights may be bfloat16. So then are the cache and the factors of the products.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pullback.models.transformer import model
from pullback.models.transformer.model import Params
from pullback.models.transformer.operations import rotary_tables
from pullback.models.transformer.reference import Reference, rotate
from pullback.models.transformer.shape import Shape

TILE = 256
"""A cache of several such tiles is read only as far as it is filled."""

_STEPS = 4

Cache = list[tuple[jax.Array, jax.Array]]
"""Each attention's keys and values, (B, K, capacity, H). Those past a position are never read."""


def prefill(
    params: Params,
    tokens_BT: jax.Array,
    lengths_B: jax.Array,
    shape: Shape,
    capacity: int,
    chunk: int | None = None,
) -> tuple[jax.Array, Cache]:
    """The logits (B, V) after each row's first tokens, whose rest is padding, and a cache.

    With `chunk`, which divides T, that many tokens are taken at a time until the longest row ends.
    """
    batch, size = len(tokens_BT), chunk or tokens_BT.shape[1]

    def read(start: Any, cache: Cache) -> tuple[jax.Array, Cache]:
        own_BT = jax.lax.dynamic_slice_in_dim(tokens_BT, start, size, axis=1)
        ops = _Cached(params, shape, own_BT, jnp.full(batch, start), cache, capacity)
        ops.last_B = jnp.clip(lengths_B - 1 - start, 0, size - 1)
        return (shape.variant or model).logits(ops, params, own_BT, shape)[:, 0], ops.cache

    def advance(index: jax.Array, carry: Any) -> Any:
        logits_BV, cache = read(index * size, carry[1])
        return jnp.where((lengths_B > index * size)[:, None], logits_BV, carry[0]), cache

    if size == tokens_BT.shape[1]:
        return read(0, [])
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: read(0, [])))
    return jax.lax.fori_loop(0, -(-lengths_B.max() // size), advance, empty)


def step(
    params: Params, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array, shape: Shape
) -> tuple[jax.Array, Cache]:
    """The logits (B, V) after each row's token at its position, and the cache with them added."""
    ops = _Cached(params, shape, tokens_B[:, None], positions_B, cache, cache[0][0].shape[2])
    return (shape.variant or model).logits(ops, params, tokens_B[:, None], shape)[:, 0], ops.cache


class _Cached(Reference):
    """The plain operations on tokens from `starts_B` on, which attend to the `earlier` ones too.

    Rows of several tokens all start at one position.

    Attributes:
        last_B: Which token of each row needs logits, if there are several.
    """

    def __init__(
        self,
        params: Params,
        shape: Shape,
        tokens: jax.Array,
        starts_B: jax.Array,
        earlier: Cache,
        capacity: int,
    ) -> None:
        super().__init__(shape, tokens)
        self.positions = starts_B[:, None] + jnp.arange(tokens.shape[1], dtype=starts_B.dtype)
        self._earlier, self._capacity, self._dtype = earlier, capacity, params["embedding"].dtype
        tables = rotary_tables(capacity, shape, jnp.promote_types(self._dtype, jnp.float32))
        self._turns = [jnp.asarray(table)[self.positions, None] for table in tables]
        self.cache: Cache = []
        self.last_B: jax.Array | None = None
        self._traced_once = jax.jit(self._layer, static_argnums=0)

    def layer(self, block: Callable[..., jax.Array], params: Any, x: jax.Array) -> jax.Array:
        """The built-in layers are alike, and share one trace. A variant's need not be."""
        if self.shape.variant:
            return super().layer(block, params, x)
        own = self._earlier[len(self.cache) :][: len(self._earlier) // self.shape.n_layer]
        x, added = self._traced_once(block, params, x, own)
        self.cache += added
        return x

    def _layer(
        self, block: Callable[..., jax.Array], params: Any, x: jax.Array, earlier: Cache
    ) -> tuple[jax.Array, Cache]:
        ops = copy.copy(self)
        ops._earlier, ops.cache, ops.recorded = earlier, [], {}
        return block(ops, params, x, self.shape), ops.cache

    def wanted(self, x: jax.Array) -> jax.Array:
        return x if self.last_B is None else x[jnp.arange(len(x)), self.last_B][:, None]

    def project(self, x: jax.Array, *matrices: jax.Array) -> tuple[jax.Array, ...]:
        rows = x.reshape(-1, x.shape[-1])
        return tuple(_product(rows, matrix).reshape(*x.shape[:-1], -1) for matrix in matrices)

    def unembed(self, x: jax.Array, table: jax.Array) -> jax.Array:
        return _product(x[:, 0], table, transposed=True)[:, None]

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        batch, length, heads, size = key.shape
        new = [x.swapaxes(1, 2) for x in (rotate(key, *self._turns), value)]
        if self._earlier:
            old = self._earlier[len(self.cache)]
        else:
            old = (jnp.zeros((batch, heads, self._capacity, size), self._dtype),) * 2
        keys, values = (_store(*pair, self.positions[:, 0]) for pair in zip(old, new, strict=True))
        self.cache.append((keys, values))
        query_BKTGH = (
            rotate(query, *self._turns).reshape(batch, length, heads, -1, size).swapaxes(1, 2)
        )
        places_BQ = self.positions.repeat(query_BKTGH.shape[3], axis=1)
        query_BKQH = query_BKTGH.reshape(batch, heads, -1, size) / size**0.5
        mixed = _attention(query_BKQH, places_BQ, keys, values).reshape(query_BKTGH.shape)
        return mixed.swapaxes(1, 2).reshape(batch, length, -1)


def _attention(
    query_BKQH: jax.Array, places_BQ: jax.Array, keys_BKSH: jax.Array, values_BKSH: jax.Array
) -> jax.Array:
    """Each query over the keys up to its place, with a running softmax over the filled tiles."""

    def scores(keys: jax.Array, start: Any) -> jax.Array:
        seen = start + jnp.arange(keys.shape[2]) <= places_BQ[:, None, :, None]
        return jnp.where(seen, jnp.einsum("bkqh,bksh->bkqs", query_BKQH, keys), -jnp.inf)

    def add_tile(index: jax.Array, carry: Any) -> Any:
        keys, values = (
            jax.lax.dynamic_slice_in_dim(x, index * TILE, TILE, 2) for x in (keys_BKSH, values_BKSH)
        )
        own, (before, total, mixed) = scores(keys, index * TILE), carry
        peak = jnp.maximum(before, own.max(-1, keepdims=True))
        weights, kept = jnp.exp(own - peak), jnp.exp(before - peak)
        return peak, kept * total + weights.sum(-1, keepdims=True), kept * mixed + weights @ values

    if keys_BKSH.shape[2] == TILE or keys_BKSH.shape[2] % TILE:
        return jax.nn.softmax(scores(keys_BKSH, 0)) @ values_BKSH
    zeros = jnp.zeros_like(query_BKQH)
    first = (zeros[..., :1] - jnp.inf, zeros[..., :1], zeros)
    _, total, mixed = jax.lax.fori_loop(0, places_BQ.max() // TILE + 1, add_tile, first)
    return mixed / total


def token_losses(
    params: Params, tokens_BT: jax.Array, targets_BT: jax.Array, shape: Shape
) -> jax.Array:
    """The other paths' cross-entropy (B, T), to compare with them, by `prefill` and then `step`."""
    batch, length = tokens_BT.shape
    prompt, tokens_BT = max(1, length - _STEPS), jnp.asarray(tokens_BT)

    def advance(cache: Cache, position: jax.Array) -> tuple[Cache, jax.Array]:
        at_B = jnp.full(batch, position)
        logits_BV, cache = step(params, cache, tokens_BT[:, position], at_B, shape)
        return cache, logits_BV

    # What follows the prompt stands for padding, which the steps must not see in the cache.
    padded_BT = tokens_BT.at[:, prompt:].set(0)
    capacity = length | 1  # never whole tiles, whose loop has no gradient
    first_TBV, cache = jax.vmap(
        lambda seen: prefill(params, padded_BT, jnp.full(batch, seen), shape, capacity),
        out_axes=(0, None),
    )(jnp.arange(prompt) + 1)
    _, rest_TBV = jax.lax.scan(advance, cache, jnp.arange(prompt, length))
    logits_BTV = jnp.concatenate([first_TBV, rest_TBV]).swapaxes(0, 1)
    return Reference(shape, tokens_BT).cross_entropy(logits_BTV, targets_BT)


def _product(x_NI: jax.Array, matrix: jax.Array, transposed: bool = False) -> jax.Array:
    """`x @ matrix`, for a matrix stored as (inputs, outputs) or else `transposed`."""
    narrow = matrix.dtype != x_NI.dtype
    dot = functools.partial(
        jnp.dot, precision="default" if narrow else None, preferred_element_type=x_NI.dtype
    )
    if len(x_NI) == 1 and not narrow:  # XLA has a faster product for a vector
        return (dot(matrix, x_NI[0]) if transposed else dot(x_NI[0], matrix))[None]

    def plain(x: jax.Array) -> jax.Array:
        return dot(x, matrix.T if transposed else matrix)

    def on_cpu(x: jax.Array) -> jax.Array:
        """XLA would copy the whole matrix: to widen it for a single row, or to transpose it."""
        rows = jnp.concatenate([x, x]) if len(x) == 1 else x
        keep = jax.lax.optimization_barrier
        return (keep(dot(matrix, keep(rows.T))).T if transposed else dot(rows, matrix))[: len(x)]

    return jax.lax.platform_dependent(x_NI.astype(matrix.dtype), cpu=on_cpu, default=plain)


def _store(cache_BKSH: jax.Array, new_BKTH: jax.Array, positions_B: jax.Array) -> jax.Array:
    new_BKTH = new_BKTH.astype(cache_BKSH.dtype)
    # Unlike a scatter, this fuses with what makes the entries.
    if len(positions_B) == 1 or new_BKTH.shape[2] > 1:
        return jax.lax.dynamic_update_slice_in_dim(cache_BKSH, new_BKTH, positions_B[0], axis=2)
    rows = jnp.arange(len(positions_B))
    return cache_BKSH.at[rows, :, positions_B].set(new_BKTH[:, :, 0], unique_indices=True)
