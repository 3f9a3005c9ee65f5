"""A corpus as a memory-mapped file of token ids, and its windows as a data set."""

import hashlib
import itertools
import mmap
import os
from pathlib import Path

import numpy as np

from pullback.cache import cache_dir
from pullback.data.text.corpus import Corpus
from pullback.data.text.tokenizer import Tokenizer
from pullback.errors import InputError
from pullback.progress import progress

_PIECES_AT_ONCE = 16
_RESIDENT_BYTES = 64 << 20  # a larger file's pages are handed back after each batch


class TokenFile:
    """The ids of a corpus, kept in the cache under a hash of its text and tokenizer."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer) -> None:
        dtype = np.min_scalar_type(tokenizer.size - 1)
        key = hashlib.sha256((corpus.digest + tokenizer.definition).encode()).hexdigest()[:32]
        path = cache_dir("tokens") / f"{key}.{dtype.name}"
        if not path.exists():
            _write(path, corpus, tokenizer, dtype)
        if not path.stat().st_size:
            raise InputError(f"{corpus.name} is empty")
        with open(path, "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._ids = np.frombuffer(self._map, dtype)

    def __len__(self) -> int:
        return len(self._ids)

    def read(self, positions: np.ndarray) -> np.ndarray:
        ids = self._ids[positions].astype(np.int32)
        if len(self._map) > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        return ids


class Windows:
    """Runs of `length` + 1 tokens that tile `start` to `end`: inputs, and targets one further on.

    In training, each epoch moves the tiling by its own offset, so that a token is seen with other
    contexts. With `most`, that many windows are taken, evenly spaced.
    """

    def __init__(
        self, tokens: TokenFile, start: int, end: int, length: int, most: int | None = None
    ) -> None:
        self._tokens, self._start, self._length = tokens, start, length
        self._last_start = end - length - 1
        self._tiles = (end - start - 1) // length
        self._size = min(self._tiles, most or self._tiles)

    def __len__(self) -> int:
        return self._size

    def load(self, indices: np.ndarray, seed: int | None) -> dict[str, np.ndarray]:
        tiles = (indices * (self._tiles / self._size)).astype(np.int64)
        offset = 0 if seed is None else seed % self._length
        starts = np.minimum(self._start + tiles * self._length + offset, self._last_start)
        return {"tokens": self._tokens.read(starts[:, None] + np.arange(self._length + 1))}


def validation_start(total: int, validation: float) -> int:
    return int(total * (1 - validation))


def split_windows(
    tokens: TokenFile, name: str, length: int, validation: float, most_validation_tokens: int
) -> tuple[Windows, Windows | None]:
    """Training windows, and validation windows from the last `validation` of the tokens.

    A last part too short for a whole window is scored as one shorter window.
    """
    total = len(tokens)
    cut = validation_start(total, validation)
    if cut <= length:
        raise InputError(
            f"{name} is shorter than one window: it has {total:,} tokens, {cut:,} of them for "
            f"training, and model.block_size = {length} needs {length + 1:,}. "
            "Give more text or lower model.block_size"
        )
    training = Windows(tokens, 0, cut, length)
    if total - cut < 2:
        return training, None
    length = min(length, total - cut - 1)
    return training, Windows(tokens, cut, total, length, -(-most_validation_tokens // length))


def _write(path: Path, corpus: Corpus, tokenizer: Tokenizer, dtype: np.dtype) -> None:
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    pieces, before, done = tokenizer.recut(corpus.pieces()), "", 0
    try:
        with open(partial, "wb") as file, progress("tokenizing, MB", corpus.size // 10**6) as bar:
            while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
                file.write(tokenizer.encode_pieces(batch, before).astype(dtype).tobytes())
                before = batch[-1]
                done += sum(len(piece.encode()) for piece in batch)
                bar.update(done // 10**6)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"cannot write the token file {path}: {error.strerror}. PULLBACK_CACHE moves the cache"
        ) from None
    finally:
        partial.unlink(missing_ok=True)
