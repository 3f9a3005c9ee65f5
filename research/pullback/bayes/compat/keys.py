"""The bits of JAX's keys, which seed NumPy's generators here."""

from typing import Any

import jax
import numpy as np

from pullback.errors import InputError, Unsupported

_WORD = 2**32
_PARITY, _ROTATIONS = 0x1BD11BDA, ((17, 29, 16, 24), (13, 15, 26, 6))


def words_of(rng_key: Any) -> np.ndarray:
    """The bits of a key, or of each of several."""
    try:
        return np.asarray(jax.random.key_data(rng_key))
    except TypeError:
        raise InputError(
            f"This takes a key such as jax.random.key(0) first, not {rng_key!r:.60}."
        ) from None


def first_chains_words(rng_key: Any, chains: int) -> np.ndarray:
    """The bits of the key that NumPyro gives its first chain, which then draws as it does alone."""
    words = words_of(rng_key)
    if words.ndim > 1:
        if words.shape[:-1] != (chains,) or chains == 1:
            raise Unsupported(f"its keys have shape {words.shape[:-1]}, and num_chains is {chains}")
        return words[0]  # type: ignore[no-any-return]
    if chains == 1:
        return words
    if str(jax.random.key_impl(rng_key)) == "threefry2x32" and jax.threefry_partitionable.value:
        return _threefry_of_zero(*words.tolist())
    return words_of(jax.random.split(rng_key, chains))[0]  # type: ignore[no-any-return]


def _threefry_of_zero(first: int, second: int) -> np.ndarray:
    """`jax.random.split(key)[0]`, which XLA takes as long to compile as a small model to sample."""
    keys = first, second, first ^ second ^ _PARITY
    x, y = first, second
    for block in range(1, 6):
        for bits in _ROTATIONS[block % 2]:
            x = (x + y) % _WORD
            y = ((y << bits | y >> (32 - bits)) % _WORD) ^ x
        x, y = (x + keys[block % 3]) % _WORD, (y + keys[(block + 1) % 3] + block) % _WORD
    return np.array([x, y], np.uint32)
