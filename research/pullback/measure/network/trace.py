"""The seconds of each instruction, from JAX's profiler."""

import math
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import NamedTuple

import jax

from pullback.errors import InputError
from pullback.measure.timer import timed


class Span(NamedTuple):
    """One run of an instruction, in nanoseconds.

    One that hands its work to other threads returns at once, and is known to have ended by `done`.
    """

    name: str
    start: float
    end: float
    done: float


def traced(work: Callable[[], object], names: Container[str]) -> tuple[dict[str, float], float]:
    """The seconds of the instructions in `names`, as a mean over devices, and of all of `work`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise InputError(f"JAX's profiler is not free: {error}") from None
        try:
            seconds = timed(work)[1]
        finally:
            jax.profiler.stop_trace()
        [file] = Path(folder).rglob("*.xplane.pb")
        devices = _spans(jax.profiler.ProfileData.from_file(str(file)), names)
    total: dict[str, float] = defaultdict(float)
    for spans in devices:
        for name, nanoseconds in share_time(spans).items():
            total[name] += nanoseconds / 1e9 / len(devices)
    return total, seconds


def share_time(spans: Iterable[Span]) -> dict[str, float]:
    """Give each instant to the instructions that run in it, in equal parts.

    If none does, it goes to the latest that has handed its work on and is not yet done. The mark of
    that can come late, after instructions that needed the result, so it counts for no more.
    """
    edges = []
    for index, span in enumerate(spans):
        edges += [(span.start, index, 0, span.name), (span.end, index, 1, span.name)]
        edges.append((max(span.end, span.done), index, 2, span.name))
    total: dict[str, float] = defaultdict(float)
    running: dict[int, str] = {}
    pending: dict[int, str] = {}
    last = -math.inf
    for now, index, edge, name in sorted(edges):
        owners = list(running.values()) or ([pending[next(reversed(pending))]] if pending else [])
        for owner in owners:
            total[owner] += (now - last) / len(owners)
        last = now
        if edge == 0:
            running[index] = name
        elif edge == 1:
            pending[index] = running.pop(index)
        else:
            del pending[index]
    return total


def _spans(data: jax.profiler.ProfileData, names: Container[str]) -> list[list[Span]]:
    """Those of each device. A GPU has a plane of its own, and a CPU's are in the host's."""
    starts, ends = [], {}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of `stats`
        for plane in data.planes:
            for event in (event for line in plane.lines for event in line.events):
                stats = dict(event.stats)
                if event.name.startswith("end: "):
                    ends[stats.get("_c")] = event.start_ns
                elif stats.get("hlo_op") in names:
                    starts.append((plane.name, stats, event.start_ns, event.end_ns))
    starts = [each for each in starts if each[0].startswith("/device:")] or starts
    # Small programs, such as one that moves an input, may have instructions of the same names.
    modules = Counter(stats.get("hlo_module") for _, stats, _, _ in starts).most_common(1)
    devices = defaultdict(list)
    for place, stats, start, end in starts:
        if stats.get("hlo_module") == modules[0][0]:
            span = Span(stats["hlo_op"], start, end, ends.get(stats.get("_p", ""), end))
            devices[place, stats.get("device_ordinal")].append(span)
    return list(devices.values())
