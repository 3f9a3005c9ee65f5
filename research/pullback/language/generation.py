"""Generating token ids in a loop on the device, and past the context by a sliding window."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.errors import InputError
from pullback.language.choice import NOT_FINITE, Rule, choose, rule_of
from pullback.language.sampling import Sampling
from pullback.models.transformer import decoding, reference
from pullback.models.transformer.shape import Shape
from pullback.train.devices import default_backend, out_of_memory
from pullback.train.problem import Params

MEMORY_ADVICE = 'Give fewer prompts or tokens, or open the model with precision "bfloat16"'

_SMALLEST_PROMPT, _CHUNK = 16, 64
# A cache that nothing asks for may still take these bytes, or this part of the weights'.
_SPARE_BYTES, _SPARE_SHARE = 2**26, 0.25
_LONGEST_EXACT_WINDOW = 256
# The host hears from the device about this often, to stream the text and look for its end.
_STRETCH_SECONDS, _FIRST_STRETCH, _LONGEST_STRETCH = 0.05, 4, 128


def generate(
    params: Params,
    shape: Shape,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    vocabulary: int | None = None,
    fast: bool = True,
) -> Iterator[list[int]]:
    """The next id of every prompt, again and again. `params` should be on the device.

    Once a row outgrows `block_size`, the model sees only its latest tokens. Every cached key then
    depends on a token that has left, so the window is computed afresh: for each token up to a
    `block_size` of 256, and beyond that in hops, which drop an eighth of the window at a time.
    Without `fast` there is no cache, and each token recomputes the window.
    """
    rows, block, left = [list(prompt) for prompt in prompts], shape.block_size, sampling.tokens
    capacity = _bucket(max(map(len, rows)) + left - 1, _usual_capacity(params, shape, rows), block)
    room = capacity if capacity <= decoding.TILE else -(-capacity // decoding.TILE) * decoding.TILE
    rule, numbers = rule_of(sampling, vocabulary or shape.vocab_size)
    rngs = [np.random.default_rng([sampling.seed, row]) for row in range(len(rows))]
    hop = block if block <= _LONGEST_EXACT_WINDOW or not fast else block - block // 8
    seen = np.array([min(len(row), block) for row in rows], np.int32)  # with each row's last token
    cache: decoding.Cache = []
    stretch, (start, resume) = _FIRST_STRETCH, _compiled()
    while left:
        count = min(left, stretch, capacity + 1 - int(seen.max())) if cache else 0
        uniform = np.zeros((_LONGEST_STRETCH, len(rows)), np.float32)
        uniform[: count or 1] = np.transpose([rng.random(count or 1) for rng in rngs])
        began = time.perf_counter()
        with out_of_memory(MEMORY_ADVICE):
            if count:
                last = np.array([row[-1] for row in rows], np.int32)
                inputs = (last, seen - 1, uniform, numbers, np.int32(count))
                made, cache = resume(params, cache, *inputs, shape=shape, rule=rule)
            else:
                seen, cache = np.where(seen > block, hop, seen).astype(np.int32), []
                width = room if fast else _bucket(int(seen.max()), _SMALLEST_PROMPT, block)
                inputs = (_windows(rows, seen, width), seen, uniform[0], numbers)  # type: ignore[assignment]
                size = room if fast else None
                made, cache = start(params, *inputs, shape=shape, rule=rule, capacity=size)
            new = np.asarray(made)[: count or 1]
        if count:
            fitting = count * _STRETCH_SECONDS / (time.perf_counter() - began)
            stretch = int(np.clip(fitting, _FIRST_STRETCH, _LONGEST_STRETCH))
        seen, left = seen + np.int32(len(new)), left - len(new)
        for tokens in new.tolist():
            if NOT_FINITE in tokens:
                raise InputError("the model's logits are not finite: its weights are unusable")
            for row, token in zip(rows, tokens, strict=True):
                row.append(token)
            yield tokens


def _start(
    params: Params,
    tokens_BT: jax.Array,
    lengths_B: jax.Array,
    uniform_B: jax.Array,
    numbers: jax.Array,
    shape: Shape,
    rule: Rule,
    capacity: int | None,
) -> tuple[jax.Array, decoding.Cache]:
    """The token after each window, as (1, B), and a cache unless `capacity` is None."""
    if capacity is None:
        every_BTV, cache = reference.logits(params, tokens_BT, shape), []  # type: ignore[var-annotated]
        logits_BV = every_BTV[jnp.arange(len(lengths_B)), lengths_B - 1]
    else:
        chunk = None if capacity % _CHUNK else _CHUNK
        logits_BV, cache = decoding.prefill(params, tokens_BT, lengths_B, shape, capacity, chunk)
    return choose(logits_BV, uniform_B, rule, numbers)[None], cache


def _resume(
    params: Params,
    cache: decoding.Cache,
    last_B: jax.Array,
    positions_B: jax.Array,
    uniform_TB: jax.Array,
    numbers: jax.Array,
    count: jax.Array,
    shape: Shape,
    rule: Rule,
) -> tuple[jax.Array, decoding.Cache]:
    """`count` more tokens, in the first rows of a (T, B), after those not yet in the cache."""

    def advance(index: jax.Array, carry: Any) -> Any:
        tokens_B, made_TB, cache = carry
        logits_BV, cache = decoding.step(params, cache, tokens_B, positions_B + index, shape)
        tokens_B = choose(logits_BV, uniform_TB[index], rule, numbers)
        return tokens_B, made_TB.at[index].set(tokens_B), cache

    first = (last_B, jnp.zeros(uniform_TB.shape, jnp.int32), cache)
    return jax.lax.fori_loop(np.int32(0), count, advance, first)[1:]


@functools.cache
def _compiled() -> tuple[Callable[..., Any], Callable[..., Any]]:
    jit = default_backend().jit_inference
    return (
        jit(_start, static_argnames=("shape", "rule", "capacity")),
        jit(_resume, static_argnames=("shape", "rule"), donate_argnums=1),
    )


def _usual_capacity(params: Params, shape: Shape, rows: list[list[int]]) -> int:
    """The longest cache that costs little memory. All texts that fit it share one compilation."""
    token = 2 * shape.n_layer * shape.kv_heads * shape.head_size * params["embedding"].itemsize
    spare = max(_SPARE_BYTES, _SPARE_SHARE * sum(tensor.nbytes for tensor in params.values()))
    return 1 << max(int(spare / token / len(rows)), _CHUNK).bit_length() - 1


def _windows(rows: list[list[int]], lengths: np.ndarray, width: int) -> np.ndarray:
    """Each row's last tokens, with padding after them."""
    padded = np.zeros((len(rows), width), np.int32)
    for own, row, length in zip(padded, rows, lengths, strict=True):
        own[:length] = row[-length:]
    return padded


def _bucket(length: int, least: int, most: int) -> int:
    """A power of two that holds `length`, so that few shapes are ever compiled."""
    return min(max(1 << (length - 1).bit_length(), least), most)
