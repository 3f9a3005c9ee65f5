"""Work that releases Python's lock, on every core and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pullback.native.resources import usable_cores

T = TypeVar("T")

MOST_THREADS = 16  # each holds a job's memory, and more would wait for the lock


def in_threads(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The result of each job, in order. The calling thread makes them, only just ahead of need."""
    threads, pending = min(usable_cores(), MOST_THREADS), deque[Future[T]]()
    pool = ThreadPoolExecutor(threads, "pullback-job")
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
