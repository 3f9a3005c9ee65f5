"""Training over several processes: who this one is, joining the others, and losing them.

Where a process stands is a fact of the launch and not of the experiment, so it comes from the
environment and the config stays the same. Importing this does not import JAX.
"""

import ctypes
import functools
import os
import re
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from pullback.display.progress import notify, stderr
from pullback.errors import InputError

if TYPE_CHECKING:
    from jax.sharding import Mesh

_COLLECTIVE_FAILED = re.compile("gloo|nccl|coordination service", re.IGNORECASE)

_leaving = threading.Lock()
_recorders: list[Callable[[str], None]] = []


class Launch(NamedTuple):
    """One process's place among those that train together."""

    coordinator: str
    processes: int
    rank: int
    timeout: int


def launch() -> Launch | None:
    """What the environment says, or None for a process that trains alone."""
    coordinator = os.environ.get("PULLBACK_COORDINATOR")
    if not coordinator:
        return None
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"PULLBACK_COORDINATOR must be HOST:PORT, not {coordinator!r}")
    processes = _number("PULLBACK_PROCESSES", "SLURM_NTASKS")
    rank = _number("PULLBACK_RANK", "SLURM_PROCID")
    if rank >= processes:
        raise InputError(f"PULLBACK_RANK is {rank}, but {processes} processes count from 0")
    timeout = _number("PULLBACK_TIMEOUT") if "PULLBACK_TIMEOUT" in os.environ else 120
    return Launch(coordinator, processes, rank, max(timeout, 1)) if processes > 1 else None


def rank() -> int:
    """This process's number. Process 0 alone writes the run folder."""
    place = launch()
    return place.rank if place else 0


def join() -> None:
    """Connect to the other processes, if there are any. It must precede any use of JAX."""
    import jax

    place = launch()
    if place is None or jax.distributed.is_initialized():
        return
    _leave_on_abort()
    # JAX's preemption service would take SIGTERM, on which the trainer saves.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        place.coordinator,
        place.processes,
        place.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=place.coordinator,
        initialization_timeout=place.timeout,
        heartbeat_timeout_seconds=place.timeout,
        shutdown_timeout_seconds=place.timeout,
    )


def gather(mesh: "Mesh", numbers: list[int]) -> list[list[int]]:
    """The `numbers` of each device's process. Every process must call this, in the same order."""
    import jax
    import numpy as np
    from jax.sharding import NamedSharding, PartitionSpec

    rows = np.array([numbers] * len(mesh.local_devices), np.uint32)
    if jax.process_count() > 1:
        split, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (mesh.axis_names, ()))
        shared = jax.make_array_from_process_local_data(split, rows)
        rows = np.asarray(jax.jit(lambda x: x, out_shardings=whole)(shared))
    return list(rows.tolist())


def agree(mesh: "Mesh", facts: Mapping[str, object]) -> None:
    """Wait for the other processes, and refuse to go on if one of them has other `facts`."""
    hashes = [zlib.crc32(repr(fact).encode()) for fact in facts.values()]
    first, *others = gather(mesh, [rank(), *hashes])
    for other in others:
        if names := [n for n, a, b in zip(facts, first[1:], other[1:], strict=True) if a != b]:
            raise InputError(
                f"processes 0 and {other[0]} differ in their {' and '.join(names)}. Each needs "
                "the same config and data, and --out must be one folder that all can read"
            )


@contextmanager
def watching(record: Callable[[str], None]) -> Iterator[None]:
    """If another process is lost meanwhile, give `record` the message, print it and exit with 1.

    There is no exception to catch instead: JAX ends the process from a thread of its own.
    """
    _recorders.append(record)
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if launch() and _COLLECTIVE_FAILED.search(str(error)):
            notify(str(error))
            _leave()
        raise
    finally:
        _recorders.remove(record)


def compile_alike() -> None:
    """Make every process compile the same program, or from JAX 0.12 a CPU all-reduce hangs.

    That covers the Python stack recorded in it, which differs between process 0 and the others. A
    program that only one finds in its cache could differ too.
    """
    import jax

    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_enable_compilation_cache", False)


def _leave() -> None:
    _leaving.acquire()  # a second thread that notices the loss waits here for the end
    try:
        place = launch()
        assert place is not None
        message = (
            f"process {place.rank} lost contact with the other processes of the run at "
            f"{place.coordinator}: one has ended, never started, or was silent for "
            f"{place.timeout} s (PULLBACK_TIMEOUT). Checkpoints are kept: start them all again "
            "with --resume"
        )
        stderr.write(f"\nError: {message}\n")
        for record in _recorders:
            record(message)
    finally:
        os._exit(1)


@functools.cache
def _leave_on_abort() -> object:
    """JAX aborts when it loses a process. Python's own signal handlers would run too late."""
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: _leave())
    with suppress(OSError, TypeError):  # without a C library to load, JAX's own message remains
        ctypes.CDLL(None).signal(int(signal.SIGABRT), handler)
    return handler  # kept alive by the cache


def _number(*names: str) -> int:
    for name in names:
        if (text := os.environ.get(name)) is not None:
            if not text.isdecimal():
                raise InputError(f"{name} must be a whole number, not {text!r}")
            return int(text)
    raise InputError(f"PULLBACK_COORDINATOR is set, so {' or '.join(names)} must be set too")
