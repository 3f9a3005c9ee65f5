"""A corpus as a memory-mapped file of token ids, and its windows as a data set."""

import functools
import hashlib
import io
import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pullback.atomic import replacing
from pullback.cache import CHECKSUM_BYTES, cache_dir, checksum, unwritable
from pullback.data.text.corpus import Corpus
from pullback.data.text.tokenizer import Tokenizer
from pullback.display.progress import notify_once, progress
from pullback.errors import InputError

_PIECES_AT_ONCE, _DOCUMENTS_AT_ONCE = 16, 256
_READ_BYTES = 1 << 20
_RESIDENT_BYTES = 64 << 20  # a larger file's pages are handed back after each batch


class CachedIds:
    """What `encode` makes of a corpus, kept in the cache under a hash of its text and `recipe`."""

    def __init__(
        self,
        corpus: Corpus,
        recipe: str,
        dtype: np.dtype,
        encode: Callable[[], Iterable[np.ndarray]],
    ) -> None:
        def pieces() -> Iterator[bytes]:
            return (ids.astype(dtype).tobytes() for ids in encode())

        key = hashlib.sha256((corpus.digest + recipe).encode()).hexdigest()[:32]
        path = cache_dir("tokens") / f"{key}.{dtype.name}.crc32"
        self._map = _mapped(path) or _rebuilt(path, pieces)
        self._ids = np.frombuffer(memoryview(self._map)[:-CHECKSUM_BYTES], dtype)
        if not len(self._ids):
            raise InputError(f"{corpus.name} is empty")

    def __len__(self) -> int:
        return len(self._ids)

    def read(self, positions: np.ndarray) -> np.ndarray:
        ids = self._ids[positions].astype(np.int32)
        mapped = isinstance(self._map, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED")
        if mapped and len(self._map) > _RESIDENT_BYTES:
            self._map.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
        return ids


class TokenFile(CachedIds):
    """A text's ids, or those of documents, each followed by `end` or else by a blank line."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, end: int | None = None) -> None:
        recipe, encode = tokenizer.definition, functools.partial(_text_ids, corpus, tokenizer)
        if corpus.kind == "documents":
            ending = tokenizer.encode("\n\n", special=False) if end is None else [end]
            recipe += str(ending)
            encode = functools.partial(_document_ids, corpus, tokenizer, ending)
        super().__init__(corpus, recipe, np.min_scalar_type(tokenizer.size - 1), encode)

    def validation_start(self, validation: float) -> int:
        return int(len(self) * (1 - validation))


class Windows:
    """Runs of `length` + 1 tokens that tile `start` to `end`: inputs, and targets one further on.

    In training, each epoch moves the tiling by its own offset, so that a token is seen with other
    contexts. With `most`, the windows are for scoring: up to that many are taken, evenly spaced,
    and a short last one is padded. The mean of the losses times "weights" is that over real tokens.
    """

    def __init__(
        self, tokens: TokenFile, start: int, end: int, length: int, most: int | None = None
    ) -> None:
        self._tokens, self._start, self._length = tokens, start, length
        self._end, targets = end, end - start - 1
        self._tiles = -(-targets // length) if most else targets // length
        self._size = min(self._tiles, most or self._tiles)
        self._weight = np.float32(max(1, self._size * length / targets))

    def __len__(self) -> int:
        return self._size

    def load(self, indices: np.ndarray, seed: int | None) -> dict[str, np.ndarray]:
        tiles = (indices * (self._tiles / self._size)).astype(np.int64)
        starts = self._start + tiles * self._length
        if seed is not None:
            starts = np.minimum(starts + seed % self._length, self._end - self._length - 1)
        positions = starts[:, None] + np.arange(self._length + 1)
        tokens = self._tokens.read(np.minimum(positions, self._end - 1))
        return {"tokens": tokens, "weights": (positions[:, 1:] < self._end) * self._weight}


def split_windows(
    tokens: TokenFile, name: str, length: int, validation: float, most_validation_tokens: int
) -> tuple[Windows, Windows | None]:
    """Training windows, and validation windows from the last `validation` of the tokens."""
    total = len(tokens)
    cut = tokens.validation_start(validation)
    if cut <= length:
        raise InputError(
            f"{name} is shorter than one window: it has {total:,} tokens, {cut:,} of them for "
            f"training, and model.block_size = {length} needs {length + 1:,}. "
            "Give more text or lower model.block_size"
        )
    training = Windows(tokens, 0, cut, length)
    if total - cut < 2:
        return training, None
    return training, Windows(tokens, cut, total, length, -(-most_validation_tokens // length))


def _mapped(path: Path) -> mmap.mmap | None:
    """The file, if it is there and whole. It is checked by reading, which keeps no pages."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
            pieces = (file.read(min(_READ_BYTES, size - at)) for at in range(0, size, _READ_BYTES))
            if checksum(pieces) == file.read():
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        pass
    return None


def _rebuilt(path: Path, pieces: Callable[[], Iterable[bytes]]) -> mmap.mmap | memoryview:
    """Tokenize into the cache, or into memory if the cache cannot take the file."""
    try:
        with replacing(path) as partial, open(partial, "wb") as file:
            file.write(checksum(_written(file, pieces())))
    except OSError as error:
        notify_once(unwritable(path.parent, error))
    if mapped := _mapped(path):
        return mapped
    memory = io.BytesIO()
    memory.write(checksum(_written(memory, pieces())))
    return memory.getbuffer()


def _written(file: BinaryIO, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        file.write(piece)
        yield piece


def _text_ids(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    pieces, before, done = tokenizer.recut(corpus.pieces()), "", 0
    with progress("tokenizing, MB", corpus.size // 10**6) as bar:
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            yield tokenizer.encode_pieces(batch, before)
            before = batch[-1]
            done += sum(len(piece.encode()) for piece in batch)
            bar.update(done // 10**6)


def _document_ids(corpus: Corpus, tokenizer: Tokenizer, end: list[int]) -> Iterator[np.ndarray]:
    texts, done = map(str, corpus.records()), 0
    with progress("tokenizing", corpus.count) as bar:
        while batch := list(itertools.islice(texts, _DOCUMENTS_AT_ONCE)):
            for ids in tokenizer.encode_documents(batch):
                yield np.array(ids if ids[-1:] == end else ids + end)
            bar.update(done := done + len(batch))
