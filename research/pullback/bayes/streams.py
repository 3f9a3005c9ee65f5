"""Random numbers for a seed, apart from those that the user's own script gets for it."""

import zlib
from typing import Any

import numpy as np


def stream(purpose: str, seed: Any) -> np.random.Generator:
    """Independent of `default_rng(seed)`, and of the stream for any other purpose.

    Data are often simulated with the very seed that is then given to a prediction, whose noise
    would repeat theirs. `seed` is a whole number or an array of them, such as a key's bits.
    """
    key = zlib.crc32(purpose.encode())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(key,)))
