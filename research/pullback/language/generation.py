"""Generating token ids with a key-value cache, and past the context by a sliding window."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pullback.errors import InputError
from pullback.language.sampling import Sampling, choose
from pullback.models.transformer import decoding, reference
from pullback.models.transformer.shape import Shape
from pullback.train.devices import default_backend
from pullback.train.problem import Params

_SMALLEST_PROMPT, _SMALLEST_CACHE = 16, 64
_LONGEST_EXACT_WINDOW = 256


class Decoder:
    """One sequence in progress. `logits` score the token that follows `tokens`.

    Once the tokens outgrow `block_size`, the model sees only the latest. Every cached key then
    depends on a token that has left, so the window is computed afresh: for each token up to a
    `block_size` of 256, and beyond that in hops, which drop an eighth of the window at a time.
    """

    def __init__(self, params: Params, shape: Shape, prompt: Sequence[int], longest: int) -> None:
        """`longest` is the most tokens that the sequence will hold; it sizes the cache."""
        self._params, self._shape, self.tokens = params, shape, list(prompt)
        self._prefill, self._step = _compiled()
        self._capacity = _bucket(longest, _SMALLEST_CACHE, shape.block_size)
        self._cache: decoding.Cache = []
        self._fill(shape.block_size)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self._position == self._capacity:
            block = self._shape.block_size
            self._fill(block if block <= _LONGEST_EXACT_WINDOW else block - block // 8)
            return
        inputs = np.array([token, self._position], np.int32)
        logits, self._cache = self._step(self._params, self._cache, inputs, self._shape)
        self.logits = np.asarray(logits)
        self._position += 1

    def _fill(self, most: int) -> None:
        window = self.tokens[-most:]
        self._position = len(window)
        padded = _padded(window, self._capacity)
        logits, self._cache = self._prefill(
            self._params, padded, np.int32(len(window)), self._shape, self._capacity
        )
        self.logits = np.asarray(logits)


class ReferenceDecoder:
    """A `Decoder` on the reference path, which has no cache: each token recomputes the window."""

    def __init__(self, params: Params, shape: Shape, prompt: Sequence[int], longest: int) -> None:
        self._params, self._shape, self.tokens = params, shape, list(prompt[:-1])
        self.append(prompt[-1])

    def append(self, token: int) -> None:
        self.tokens.append(token)
        window = self.tokens[-self._shape.block_size :]
        padded = _padded(window, self._shape.block_size)
        last = np.int32(len(window) - 1)
        self.logits = np.asarray(_compiled_reference()(self._params, padded, last, self._shape))


def generate(
    params: Params,
    shape: Shape,
    prompt: Sequence[int],
    sampling: Sampling,
    vocabulary: int | None = None,
    fast: bool = True,
) -> Iterator[int]:
    """The ids that follow `prompt`, all below `vocabulary`. `params` should be on the device."""
    if not sampling.tokens:
        return
    rng = np.random.default_rng(sampling.seed)
    longest = len(prompt) + sampling.tokens - 1
    decoder = (Decoder if fast else ReferenceDecoder)(params, shape, prompt, longest)
    for remaining in reversed(range(sampling.tokens)):
        logits = decoder.logits[:vocabulary]
        if not np.isfinite(logits.max()):
            raise InputError("the model's logits are not finite: its weights are unusable")
        yield (token := choose(logits, sampling, rng))
        if remaining:
            decoder.append(token)


def _padded(window: Sequence[int], most: int) -> np.ndarray:
    padded = np.zeros(_bucket(len(window), _SMALLEST_PROMPT, most), np.int32)
    padded[: len(window)] = window
    return padded


def _bucket(length: int, least: int, most: int) -> int:
    """A power of two that holds `length`, so that few shapes are ever compiled."""
    return min(max(1 << (length - 1).bit_length(), least), most)


@functools.cache
def _compiled() -> tuple[Callable[..., Any], Callable[..., Any]]:
    def step(params: Params, cache: decoding.Cache, inputs: jax.Array, shape: Shape) -> Any:
        return decoding.step(params, cache, inputs[0], inputs[1], shape)

    jit = default_backend().jit_inference
    return (
        jit(decoding.prefill, static_argnums=(3, 4)),
        jit(step, static_argnums=3, donate_argnums=1),
    )


@functools.cache
def _compiled_reference() -> Callable[..., Any]:
    def logits(params: Params, tokens: jax.Array, position: jax.Array, shape: Shape) -> jax.Array:
        return reference.logits(params, tokens[None], shape)[0, position]

    return default_backend().jit_inference(logits, static_argnums=3)
