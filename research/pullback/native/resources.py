"""The cores and the memory that this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pullback.errors import InputError

_SMALL = 2**24  # bytes that are granted without asking the system
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_bytes() -> int:
    """What this process can still take, by the machine's memory, its container's and `ulimit`."""
    import psutil

    process = psutil.Process()
    used, room = process.memory_info(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
        with contextlib.suppress(OSError, ValueError):  # no container, or one with no limit
            room.append(int(_CONTAINER_LIMIT.read_text("ascii")) - used.rss)
    return max(int(min(room)), 0)


def require_memory(needed: float, what: str, advice: str) -> None:
    """Refuse `needed` more bytes that are not there, before the system ends the process for them.

    `what` is the subject of the `InputError`, such as "the draws". `advice` is a whole sentence.
    """
    if needed > _SMALL and needed > (available := available_bytes()):
        raise InputError(
            f"{what} would take {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB "
            f"are available. {advice}"
        )


@contextlib.contextmanager
def within_memory(what: str, advice: str) -> Iterator[None]:
    """For work whose size is not known beforehand: a `MemoryError` becomes an `InputError`."""
    try:
        yield
    except MemoryError as error:
        cause = f" ({error})" if str(error) else ""
        raise InputError(f"{what} ran out of memory{cause}. {advice}") from None
