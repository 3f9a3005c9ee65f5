"""One sequence a token at a time, over a cache of the keys and values before it."""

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
"""Each attention's keys and values, (K, capacity, H). Entries past the position are never read."""


def prefill(
    params: Params, tokens_T: jax.Array, length: jax.Array, shape: Shape, capacity: int
) -> tuple[jax.Array, Cache]:
    """The logits (V) after the first `length` of `tokens_T`, whose rest is padding, and a cache."""
    ops = _Prefill(shape, tokens_T[None], length, capacity)
    return model.logits(ops, params, tokens_T[None], shape)[:, 0], ops.cache


def step(
    params: Params, cache: Cache, token: jax.Array, position: jax.Array, shape: Shape
) -> tuple[jax.Array, Cache]:
    """The logits (V) after `token` at `position`, and the cache with it added."""
    token_BT = jnp.reshape(token, (1, 1))
    ops = _Step(shape, token_BT, position, cache)
    return model.logits(ops, params, token_BT, shape)[0, 0], ops.cache


class _Prefill(Fast):
    """The fast operations on one sequence, keeping what each attention saw."""

    def __init__(self, shape: Shape, tokens: jax.Array, length: jax.Array, capacity: int) -> None:
        super().__init__(shape, tokens)
        self._length, self._capacity = length, capacity
        self.cache: Cache = []

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        size = key.shape[-1]
        keys_KSH = rotate(key.swapaxes(1, 2), *rotary_tables(size, self.shape, key.dtype))
        room = ((0, 0), (0, self._capacity - size), (0, 0))
        self.cache.append((jnp.pad(keys_KSH, room), jnp.pad(value.swapaxes(1, 2), room)))
        return super().attend(query, key, value)

    def wanted(self, x: jax.Array) -> jax.Array:
        return x[:, self._length - 1, None]


class _Step(Reference):
    """The plain operations on one token, which attends to the `earlier` ones."""

    def __init__(self, shape: Shape, token: jax.Array, position: jax.Array, earlier: Cache) -> None:
        super().__init__(shape, token)
        self.positions, self._earlier = jnp.reshape(position, (1, 1)), earlier
        self.cache: Cache = []

    def project(self, x: jax.Array, *matrices: jax.Array) -> tuple[jax.Array, ...]:
        # XLA has a faster product for a vector.
        return tuple((x[0, 0] @ matrix)[None, None] for matrix in matrices)

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        (keys_KSH, values_KSH), position = self._earlier[len(self.cache)], self.positions[0, 0]
        heads, capacity, size = keys_KSH.shape
        cos, sin = (
            jnp.asarray(t)[position] for t in rotary_tables(capacity, self.shape, key.dtype)
        )
        query_KGH, key_K1H, value_K1H = (x.reshape(heads, -1, size) for x in (query, key, value))
        keys_KSH = _store(keys_KSH, rotate(key_K1H, cos, sin), position)
        values_KSH = _store(values_KSH, value_K1H, position)
        self.cache.append((keys_KSH, values_KSH))
        scores_KGS = jnp.einsum("kgh,ksh->kgs", rotate(query_KGH, cos, sin), keys_KSH) / size**0.5
        scores_KGS = jnp.where(jnp.arange(capacity) <= position, scores_KGS, -jnp.inf)
        return (jax.nn.softmax(scores_KGS) @ values_KSH).reshape(1, 1, -1)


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

    logits_BTV = jax.vmap(logits)(jnp.asarray(tokens_BT))
    return Reference(shape, tokens_BT).cross_entropy(logits_BTV, targets_BT)


def _store(cache_KSH: jax.Array, new_K1H: jax.Array, position: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(cache_KSH, new_K1H, position, axis=1)
