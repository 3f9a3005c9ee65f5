"""The table of tasks."""

import importlib
from collections.abc import Callable
from typing import TypeVar

from pullback.errors import InputError, nearest
from pullback.runs.task import Task

TASKS = {
    name: f"pullback.runs.tasks.{name}"
    for name in ("profile", "fit", "sample", "transformer", "cnn", "train")
}

Entry = TypeVar("Entry")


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
