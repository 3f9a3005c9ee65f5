"""The one timer: contenders take turns, so that a change in the machine's speed hits them alike."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from pullback.errors import InputError

T = TypeVar("T")

Contender = Callable[[int], object]
"""Does the work a given number of times and returns once it is finished."""

# Reached only by work that costs nothing, such as a loop that a compiler has removed.
_MOST_REPEATS = 1 << 30


@dataclass(frozen=True)
class Timing:
    """Seconds per repeat in each round, and the core that the process was held on, if any."""

    samples: tuple[float, ...]
    repeats: int
    core: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        if len(self.samples) < 2 or not self.median:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def to_dict(self) -> dict[str, Any]:
        return {
            "median": self.median,
            "spread": self.spread,
            "rounds": len(self.samples),
            "repeats": self.repeats,
            "core": self.core,
        }


def time_contenders(
    contenders: Mapping[str, Contender], *, seconds: float = 0.5, rounds: int = 15, pin: bool = True
) -> dict[str, Timing]:
    """Time several pieces of code fairly, by letting them take turns.

    One untimed call comes first, before pinning: it absorbs compilation, and lets libraries size
    their thread pools for the whole machine.

    Args:
        contenders: Functions by name. Each takes a count, does its work so many times, and returns
            when it is done. `repeated` makes one from a plain function.
        seconds: About how long each is timed for in all.
        rounds: The number of turns into which that time is split.
        pin: Hold the process on one core, and BLAS and OpenMP to one thread. Pass False for work
            that uses several cores.

    Returns:
        Each one's timing: the `median` seconds for a repeat, and the `spread` over the rounds.

    Examples:
        >>> timings = pb.time_contenders({"dot": pb.repeated(lambda: x @ x)}, seconds=0.1)
        >>> print(timings["dot"].median)
    """
    if rounds < 1 or not seconds > 0:
        raise InputError(f"timing needs rounds >= 1 and seconds > 0, not {rounds} and {seconds}")
    for contender in contenders.values():
        contender(1)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with pinned() if pin else nullcontext() as core, _collector_paused():
        repeats = {name: _repeats_for(run, seconds / rounds) for name, run in contenders.items()}
        order = list(contenders)
        for _ in range(rounds):
            for name in order:
                samples[name].append(_elapsed(contenders[name], repeats[name]) / repeats[name])
            order.reverse()
    return {name: Timing(tuple(samples[name]), repeats[name], core) for name in contenders}


def repeated(function: Callable[[], object]) -> Contender:
    """Wrap a plain function so that `time_contenders` can time it.

    Args:
        function: It takes no arguments, and must wait for its own result, as by
            `jax.block_until_ready`.

    Returns:
        A function that takes a count, and calls `function` so many times.

    Examples:
        >>> pb.time_contenders({"sort": pb.repeated(lambda: np.sort(x))}, seconds=0.1)
    """

    def contender(repeats: int) -> None:
        for _ in range(repeats):
            function()

    return contender


def timed(function: Callable[[], T]) -> tuple[T, float]:
    """The value of one call and its seconds, for what happens only once, such as compilation."""
    start = time.perf_counter()
    value = function()
    return value, time.perf_counter() - start


@contextmanager
def pinned() -> Iterator[int | None]:
    """Hold every thread of this process on one core; gives None where the system forbids it.

    BLAS and OpenMP get one thread meanwhile: theirs wait for each other by spinning, which on one
    core makes a small Cholesky factorisation a hundred times slower.
    """
    try:
        allowed = os.sched_getaffinity(0)
        before = _affinities()
        core = max(allowed)
        os.sched_setaffinity(0, {core})
    except (AttributeError, OSError):
        yield None
        return
    try:
        for thread in before:
            with suppress(OSError):
                os.sched_setaffinity(thread, {core})
        with threadpool_limits(1):
            yield core
    finally:
        # Threads that were started meanwhile inherited the pin.
        for thread in _affinities():
            with suppress(OSError):
                os.sched_setaffinity(thread, before.get(thread, allowed))


def _affinities() -> dict[int, set[int]]:
    cores = {}
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(ProcessLookupError):
            cores[thread] = os.sched_getaffinity(thread)
    return cores


def _elapsed(contender: Contender, repeats: int) -> float:
    start = time.perf_counter()
    contender(repeats)
    return time.perf_counter() - start


def _repeats_for(contender: Contender, seconds: float) -> int:
    """The repeat count that fills `seconds`, so that a contender's fixed cost fades away."""
    repeats = 1
    while repeats < _MOST_REPEATS:
        elapsed = _elapsed(contender, repeats)
        if elapsed >= 0.7 * seconds and elapsed < 20 * seconds:
            # One stall must not end the search early.
            elapsed = min(elapsed, _elapsed(contender, repeats))
        if elapsed >= 0.7 * seconds:
            break
        repeats = math.ceil(repeats * min(10.0, seconds / max(elapsed, 1e-9)))
    return min(repeats, _MOST_REPEATS)


@contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
