"""Items per second of a model's workloads, with compilation timed apart."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pullback.display.blocks import Block, Fields, Heading, Note, Table
from pullback.display.result import Result
from pullback.measure.timer import Contender, Timing, time_contenders, timed


@dataclass(frozen=True)
class Workload:
    """A contender for the timer, and the tokens or images in one repeat of it."""

    run: Contender
    items: int

    def __call__(self, repeats: int) -> None:
        self.run(repeats)


@dataclass(frozen=True)
class Workloads:
    """What `pullback bench` times for one model, and what it says about the model.

    Attributes:
        work: Gives the FLOPs of "step", and measures the devices' peak FLOP/s.
    """

    title: str
    unit: str
    facts: Mapping[str, Any]
    by_name: Mapping[str, Workload]
    notes: tuple[str, ...] = ()
    work: Callable[[], tuple[float, float]] | None = None

    def __getitem__(self, name: str) -> Workload:
        return self.by_name[name]


@dataclass(repr=False)
class Throughput(Result):
    """For each workload: items per second, milliseconds, their spread, and compilation seconds."""

    workloads: Workloads
    rows: dict[str, dict[str, float]]
    rates: dict[str, float] = field(default_factory=dict)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame.from_dict(self.rows, orient="index").rename_axis("workload")

    def to_dict(self) -> dict[str, Any]:
        about = self.workloads
        return {**about.facts, **self.rows, **self.rates, "notes": list(about.notes)}

    def blocks(self) -> list[Block]:
        about, rate = self.workloads, f"{self.workloads.unit}/s"
        formats = {
            rate: ",.0f",
            "ms": ",.2f",
            "spread": ".0%",
            "iterations": ",d",
            "compile s": ".2f",
        }
        frame = self.to_frame().set_axis(list(formats), axis="columns")
        if frame[rate].min() < 100:
            formats[rate] = ",.1f"
        notes = list(about.notes)
        if self.rates:
            own, peak, share = self.rates.values()
            notes.append(
                f"The step does {own / 1e9:,.1f} GFLOP/s: {share:.0%} of the measured peak, "
                f"{peak / 1e9:,.0f} GFLOP/s."
            )
        return [
            Heading(about.title),
            Fields(about.facts),
            Table(frame, formats=formats, index=True),
            *map(Note, notes),
        ]


def measure(
    workloads: Workloads, seconds: float = 1.0, *, iterations: int | None = None
) -> Throughput:
    """Time each workload for about `seconds`, or `iterations` times, in turns, and report medians.

    Compilation is what the first call takes beyond a later one. With XLA's disk cache warm, that
    is only tracing and loading.
    """
    work = workloads.by_name
    first = {name: timed(functools.partial(load, 1))[1] for name, load in work.items()}
    rounds = 3 if min(first.values()) > 5 else 7
    if iterations:
        turns = [
            [timed(functools.partial(w, 1))[1] for w in work.values()] for _ in range(iterations)
        ]
        timings = {
            name: Timing(own, 1, None)
            for name, own in zip(work, zip(*turns, strict=True), strict=True)
        }
    else:
        timings = time_contenders(work, seconds=seconds, rounds=rounds, pin=False)
    rows = {
        name: {
            f"{workloads.unit}_per_second": work[name].items / timing.median,
            "ms": 1e3 * timing.median,
            "spread": timing.spread,
            "iterations": len(timing.samples) * timing.repeats,
            "compile_seconds": max(first[name] - timing.median, 0.0),
        }
        for name, timing in timings.items()
    }
    if workloads.work is None:
        return Throughput(workloads, rows)
    flops, peak = workloads.work()
    rate = flops / timings["step"].median
    rates = {"flops_per_second": rate, "peak_flops_per_second": peak, "share_of_peak": rate / peak}
    return Throughput(workloads, rows, rates)
