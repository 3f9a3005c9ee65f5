"""What a task declares, its config and what each command does with it, and the table of tasks."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import Field, PrivateAttr

from pullback.errors import InputError, nearest
from pullback.settings import Section

if TYPE_CHECKING:
    from pullback.display.blocks import Block
    from pullback.display.result import Result
    from pullback.measure.network.trial import Trial
    from pullback.runs.config_sources import Source
    from pullback.runs.folder import RunFolder

TASKS = {
    name: f"pullback.runs.tasks.{name}"
    for name in ("profile", "fit", "sample", "transformer", "cnn", "train")
}

Entry = TypeVar("Entry")


class SweepConfig(Section):
    """Every combination of a case, a value for each key of the grid, and a seed is one run.

    `show` names the results to print and plot; the table holds them all. `baseline` is the case
    that the others are compared with, by default the first.
    """

    grid: dict[str, Any] = {}
    cases: dict[str, dict[str, Any]] = {}
    seeds: tuple[int, ...] = ()
    show: tuple[str, ...] = ()
    baseline: str | None = None


class RunConfig(Section):
    """What every config has. A task's `Config` adds its own tables."""

    task: str
    seed: int = Field(0, ge=0, lt=2**32)
    sweep: SweepConfig | None = None

    _problem: Any = PrivateAttr(None)  # a Problem given from Python, or a function that makes one


@dataclass(frozen=True)
class Task:
    """The `TASK` of a module in `runs.tasks`. A command refuses a task whose entry is None.

    Attributes:
        run: Does the work, given the config, the folder and whether to resume. The result's
            `to_dict()` is stored as results.json.
        load: Opens what `run` left, without repeating the work.
        gradcheck_targets: A config's labelled functions or densities, with their parameters.
        builtin_gradcheck: Whether `gradcheck_targets(None)` is a small built-in model, which
            `pullback gradcheck TASK` checks.
        resumable: The keys or tables that may change on a resume, which continues the work. A task
            with none starts again instead.
        alternatives: Groups of keys of which setting one unsets the inherited others.
        cache_xla: Whether to keep compiled programs on disk for the next run.
        writes: False in the processes of a shared run that must not write.
        saved_as: The file by which `pb.load` knows a result that was saved outside a run.
        report_blocks: What a report shows beyond the run's result.
        trial: The training step that `pullback bench` and `pullback profile` measure, given a
            network's config and perhaps its run. Without it the one gradient target must be a
            Density, which is profiled.
        profile_config: What `pullback profile` runs, given a config's source and the config.
        evaluate: `pullback evaluate`, given the run, the data, the split and `--out`.
        predict: `pullback predict`, given the run, the inputs and the options that were set.
        with_arrays: The config that trains on the arrays given as `pb.run`'s `data`.
        fingerprint: Hashes of what a config's own files do not settle: of the "data" and the
            "examples", as the run records them, and of a "model" that was given from Python.
    """

    config: type[RunConfig]
    run: Callable[[Any, RunFolder, bool], Result]
    load: Callable[[RunFolder], Result]
    gradcheck_targets: Callable[[Any], dict[str, Any]] | None = None
    builtin_gradcheck: bool = False
    resumable: tuple[str, ...] = ()
    alternatives: tuple[tuple[str, ...], ...] = ()
    cache_xla: bool = False
    writes: Callable[[], bool] = lambda: True
    saved_as: str | None = None
    report_blocks: Callable[[RunFolder], list[Block]] = lambda folder: []
    trial: Callable[[Any, RunFolder | None], Trial] | None = None
    profile_config: Callable[[Source, Any], Source] | None = None
    evaluate: Callable[[RunFolder, str | None, str | None, str | None], Result] | None = None
    predict: Callable[[RunFolder, Sequence[str], Mapping[str, Any]], Result] | None = None
    with_arrays: Callable[[Any, Any], RunConfig] | None = None
    fingerprint: Callable[[Any], dict[str, str]] | None = None


def task_named(name: object, source: str = "config") -> Task:
    if not isinstance(name, str) or name not in TASKS:
        problem = "task is required." if name is None else f"unknown task {name!r}."
        hint = nearest(str(name), TASKS) or f" The tasks are {', '.join(TASKS)}."
        raise InputError(f"{source}: {problem}{hint}")
    return importlib.import_module(TASKS[name]).TASK


def required(task: str, entry: Callable[[Task], Entry | None], source: str, kind: str) -> Entry:
    """An optional entry of the task of `source`, which is a "run" or a "config"."""
    found = entry(task_named(task, source))
    if found is None:
        able = " or ".join(name for name in TASKS if entry(task_named(name)))
        raise InputError(f"{source} is a {task} {kind}, and this needs a {able} {kind}")
    return found
