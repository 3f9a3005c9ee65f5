"""The order of the examples, and the batches that a process loads."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from pullback.errors import InputError
from pullback.train.datasets import Dataset, check_integers

_SHUFFLED_AT_ONCE = 1 << 14
_FEISTEL_ROUNDS = 8


class Batch(NamedTuple):
    """What this process has loaded for a step of `count` examples.

    Attributes:
        arrays: Its rows of a batch that is cut among the devices. Rows past `count` are padding.
        parts: Or else each micro-batch as it was loaded, with its examples' places in the step.
    """

    arrays: Any
    count: int  # type: ignore[assignment]
    parts: Any = None


class Request(NamedTuple):
    """The examples of one whole batch, and their epoch's seed."""

    indices: np.ndarray
    seed: int | None


@dataclass(frozen=True)
class Share:
    """Every batch is padded to `rows`, so that none recompiles, and cut evenly among processes."""

    rows: int
    rank: int = 0
    processes: int = 1

    def load(self, data: Dataset, request: Request) -> Batch:
        (indices, seed), size = request, self.rows // self.processes
        start = self.rank * size
        own = slice(start, start + size) if start < len(indices) else slice(1)
        if getattr(data, "loads_whole_batches", False):
            arrays = jax.tree.map(lambda array: array[own], data.load(indices, seed))
        else:
            arrays = data.load(indices[own], seed)
        if not has_rows(arrays, count := len(indices[own])):
            raise InputError(
                "a problem that is separable or per_device needs one row for each example in "
                "every array that load returns"
            )
        if count < size:
            # Real examples, since zeros could give a NaN, which masking does not remove.
            arrays = jax.tree.map(lambda array: array[np.arange(size) % count], arrays)
        return Batch(arrays, len(indices))


@dataclass(frozen=True)
class Unpadded:
    """Batches for a loss that may relate their examples. A short one compiles a step of its own.

    Attributes:
        share: Cuts a full step among the `devices`, if the loss is written for that.
    """

    batch_size: int
    devices: int = 1
    share: Share | None = None

    def load(self, data: Dataset, request: Request) -> Batch:
        indices, seed = request
        count, size = len(indices), self.batch_size
        if self.share and count == self.share.rows:
            # A micro-batch has the same examples on any number of devices.
            by_device = indices.reshape(-1, self.devices, size // self.devices).swapaxes(0, 1)
            return self.share.load(data, Request(by_device.ravel(), seed))
        places = np.split(np.arange(count, dtype=np.int32), range(size, count, size))
        return Batch(None, count, [(data.load(indices[own], seed), own) for own in places])


def has_rows(arrays: Any, count: int) -> bool:
    return all(np.shape(array)[:1] == (count,) for array in jax.tree.leaves(arrays))


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The entries at `positions` of a seeded permutation of `range(size)`, which is never stored.

    A Feistel network permutes the numbers below the next power of four, and a result that is too
    large goes through it again ("cycle walking").
    """
    half = np.uint64(max(4, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = np.random.SeedSequence(seed).generate_state(_FEISTEL_ROUNDS, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def training_order(
    size: int, batch_size: int, seed: int, epoch: int = 0, position: int = 0
) -> Iterator[Request]:
    """Batches without end from `position` in `epoch`. An epoch holds each example once."""
    chunk = batch_size * max(1, _SHUFFLED_AT_ONCE // batch_size)
    for current in itertools.count(epoch):
        epoch_seed = int(np.random.SeedSequence([seed, current]).generate_state(1)[0])
        for start in range(position if current == epoch else 0, size, chunk):
            order = shuffled(np.arange(start, min(start + chunk, size)), size, epoch_seed)
            for at in range(0, len(order), batch_size):
                yield Request(order[at : at + batch_size], epoch_seed)


def evaluation_order(size: int, batch_size: int) -> Iterator[Request]:
    """Each example once, in order."""
    for start in range(0, size, batch_size):
        yield Request(np.arange(start, min(start + batch_size, size)), None)


def load_ahead(
    data: Dataset, requests: Iterable[Request], share: Share | Unpadded, prefetch: int
) -> Generator[Batch, None, None]:
    """Load the batches in order, with at most `prefetch` waiting or under way in threads."""

    def checked(batch: Batch) -> Batch:  # in the caller's thread, which has its x64 setting
        for arrays in (batch.arrays, *(part for part, _ in batch.parts or ())):
            check_integers(arrays, "batch")
        return batch

    if not prefetch:
        yield from (checked(share.load(data, request)) for request in requests)
        return
    pool = ThreadPoolExecutor(prefetch, thread_name_prefix="pullback-load")
    queue: deque[Future[Batch]] = deque()
    try:
        for request in requests:
            queue.append(pool.submit(share.load, data, request))
            if len(queue) > prefetch:
                yield checked(queue.popleft().result())
        while queue:
            yield checked(queue.popleft().result())
    finally:
        pool.shutdown(cancel_futures=True)
