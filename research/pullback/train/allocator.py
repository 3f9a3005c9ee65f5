"""Keeps a step's scratch memory mapped from one step to the next.

XLA frees it after every step on a CPU. glibc would often give it back to the system, and the next
step would then spend up to a third of its time in page faults.
"""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # of malloc.h
_THREAD_HEAP = 64 << 20  # with this much padding, an empty heap of a thread is kept too
_DEFAULT_PAD = 128 << 10

_depth = 0


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Stop glibc returning freed memory during the block, unless the user has tuned it.

    glibc raises its own thresholds as a program frees large blocks, and cannot be told to go on
    doing so. It is left with those at which that rise ends.
    """
    global _depth
    _depth += 1
    _tune(trim=4 * _THREAD_HEAP, pad=_THREAD_HEAP)
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            _tune(trim=_THREAD_HEAP, pad=_DEFAULT_PAD)


def _tune(trim: int, pad: int) -> None:
    if libc := _untuned_glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP // 2)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, trim)
        libc.mallopt(_M_TOP_PAD, pad)


@functools.cache
def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
