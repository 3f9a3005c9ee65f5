"""A batch of sequences a token at a time, over a cache of the keys and values before it.

Weights may be bfloat16. So then are the cache and the factors of a step's products.
"""

import functools

import jax
import jax.numpy as jnp

from pullback.models.transformer import model
from pullback.models.transformer.fast import Fast
from pullback.models.transformer.model import Params
from pullback.models.transformer.operations import rotary_tables
from pullback.models.transformer.reference import Reference, rotate
from pullback.models.transformer.shape import Shape

_STEPS = 4

Cache = list[tuple[jax.Array, jax.Array]]
"""Each attention's keys and values, (B, K, capacity, H). Those past a position are never read."""


def prefill(
    params: Params, tokens_BT: jax.Array, lengths_B: jax.Array, shape: Shape, capacity: int
) -> tuple[jax.Array, Cache]:
    """The logits (B, V) after each row's first tokens, whose rest is padding, and a cache."""
    ops = _Prefill(shape, tokens_BT, lengths_B, capacity)
    logits_VB = model.logits(ops, params, tokens_BT, shape)
    return logits_VB.T, jax.tree.map(lambda x: x.astype(params["embedding"].dtype), ops.cache)


def step(
    params: Params, cache: Cache, tokens_B: jax.Array, positions_B: jax.Array, shape: Shape
) -> tuple[jax.Array, Cache]:
    """The logits (B, V) after each row's token at its position, and the cache with them added."""
    ops = _Step(shape, tokens_B[:, None], positions_B, cache)
    return model.logits(ops, params, tokens_B[:, None], shape)[:, 0], ops.cache


class _Prefill(Fast):
    """The fast operations, keeping what each attention saw."""

    def __init__(self, shape: Shape, tokens: jax.Array, lengths: jax.Array, capacity: int) -> None:
        super().__init__(shape, tokens)
        self._lengths, self._capacity = lengths, capacity
        self.cache: Cache = []

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        keys_BKSH, values_BKSH = (self._by_sequence(x).transpose(2, 0, 3, 1) for x in (key, value))
        size = keys_BKSH.shape[2]
        keys_BKSH = rotate(keys_BKSH, *rotary_tables(size, self.shape, key.dtype))
        room = ((0, 0), (0, 0), (0, self._capacity - size), (0, 0))
        self.cache.append((jnp.pad(keys_BKSH, room), jnp.pad(values_BKSH, room)))
        return super().attend(query, key, value)

    def wanted(self, x: jax.Array) -> jax.Array:
        return self._by_sequence(x)[:, jnp.arange(len(self._lengths)), self._lengths - 1]


class _Step(Reference):
    """The plain operations on one token of each sequence, which attends to the `earlier` ones."""

    def __init__(
        self, shape: Shape, tokens: jax.Array, positions: jax.Array, earlier: Cache
    ) -> None:
        super().__init__(shape, tokens)
        self.positions, self._earlier = positions[:, None], earlier
        self.cache: Cache = []

    def project(self, x: jax.Array, *matrices: jax.Array) -> tuple[jax.Array, ...]:
        rows = x.reshape(-1, x.shape[-1])
        return tuple(_product(rows, matrix).reshape(*x.shape[:-1], -1) for matrix in matrices)

    def unembed(self, x: jax.Array, table: jax.Array) -> jax.Array:
        return _product(x[:, 0], table, transposed=True)[:, None]

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        (keys_BKSH, values_BKSH), at_B = self._earlier[len(self.cache)], self.positions[:, 0]
        batch, heads, capacity, size = keys_BKSH.shape
        tables = rotary_tables(capacity, self.shape, key.dtype)
        cos, sin = (jnp.asarray(table)[at_B, None, None] for table in tables)
        query, key, value = (x.reshape(batch, heads, -1, size) for x in (query, key, value))
        keys_BKSH = _store(keys_BKSH, rotate(key, cos, sin), at_B)
        values_BKSH = _store(values_BKSH, value, at_B)
        self.cache.append((keys_BKSH, values_BKSH))
        scores = jnp.einsum("bkgh,bksh->bkgs", rotate(query, cos, sin), keys_BKSH) / size**0.5
        scores = jnp.where(jnp.arange(capacity) <= at_B[:, None, None, None], scores, -jnp.inf)
        return (jax.nn.softmax(scores) @ values_BKSH).reshape(batch, 1, -1)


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
    first_TBV, cache = jax.vmap(
        lambda seen: prefill(params, padded_BT, jnp.full(batch, seen), shape, length + 1),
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


def _store(cache_BKSH: jax.Array, new_BK1H: jax.Array, positions_B: jax.Array) -> jax.Array:
    new_BK1H = new_BK1H.astype(cache_BKSH.dtype)
    if len(positions_B) == 1:  # unlike a scatter, this fuses with what makes the entry
        return jax.lax.dynamic_update_slice_in_dim(cache_BKSH, new_BK1H, positions_B[0], axis=2)
    rows = jnp.arange(len(positions_B))
    return cache_BKSH.at[rows, :, positions_B].set(new_BK1H[:, :, 0], unique_indices=True)
