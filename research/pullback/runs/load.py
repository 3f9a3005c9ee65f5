"""`pb.load`: open whatever Pullback stored in a folder. A run's folder opens as a `Run`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.display.blocks import Block, Fields
from pullback.display.result import Result
from pullback.errors import InputError
from pullback.runs.config import load_config
from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.task import TASKS, Entry, Task, required, task_named

if TYPE_CHECKING:
    import pandas as pd


def load(path: str | os.PathLike[str], *, model: Any = None, table: Any = None) -> Any:
    """Open a run folder as a `Run`; also a sweep, or a saved posterior, fit or profile.

    Draws are saved without their data. For predictive draws, LOO and checks, give a posterior its
    lowered `model` and a fit its `table`. A run finds them from its config.
    """
    opened = _open(path)
    if model is not None or table is not None:
        _attach(opened.result if isinstance(opened, Run) else opened, model, table)
    return opened


def _attach(result: Any, model: Any, table: Any) -> None:
    from pullback.bayes.mcmc import attach
    from pullback.bayes.posterior.fitted import ModelLink
    from pullback.bayes.posterior.result import Posterior
    from pullback.regression.result import Fit

    if isinstance(result, Posterior) and table is None:
        result.link = ModelLink(attach.fitted(result, model))
    elif isinstance(result, Fit) and model is None:
        result.on_table(lambda: table).posterior.link.parts()
    else:
        raise InputError("load takes model= only for a posterior, and table= only for a fit.")


def _open(path: str | os.PathLike[str]) -> Any:
    folder = RunFolder(Path(path).expanduser())
    if os.path.exists(folder / "sweep.json"):
        from pullback.runs.sweep.result import Sweep

        return Sweep(folder.path)
    if not os.path.exists(folder / MANIFEST):
        if os.path.exists(folder / "profile.json"):
            from pullback.measure.network.result import NetworkProfile

            return NetworkProfile.stored_in(folder)
        for task in map(task_named, TASKS):
            if task.saved_as and os.path.exists(folder / task.saved_as):
                return task.load(folder)
    return Run(RunFolder.open(path))


class Run(Result):
    """A run folder and its result, to which other attributes (`summary`, `generate`) lead."""

    def __init__(self, folder: RunFolder, result: Result | None = None) -> None:
        self.folder = folder
        self._result = result

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def result(self) -> Any:
        if self._result is None:
            self._result = task_named(self.folder.manifest()["task"], str(self.path)).load(
                self.folder
            )
        return self._result

    @cached_property
    def config(self) -> Any:
        return load_config(self.path)

    @property
    def results(self) -> dict[str, Any]:
        return self.folder.results()

    @property
    def metrics(self) -> pd.DataFrame:
        return self.folder.metrics()

    @property
    def passed(self) -> bool:  # type: ignore[override]
        return self.result.passed

    @property
    def interrupted(self) -> bool:  # type: ignore[override]
        return self.result.interrupted

    def blocks(self) -> list[Block]:
        return [*self.result.blocks(), Fields({"Run folder": self.path})]

    def illustrated(self) -> list[Block]:
        return [*self.result.illustrated(), Fields({"Run folder": self.path})]

    def to_frame(self) -> pd.DataFrame:
        return self.result.to_frame()

    def to_dict(self) -> dict[str, Any]:
        return {"run": self.path, **self.result.to_dict()}

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in dir(self.result) if name[0] != "_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "result":
            raise AttributeError(name)
        return getattr(self.result, name)


def opened_for(
    path: str, entry: Callable[[Task], Entry | None], best: bool = False
) -> tuple[RunFolder, Entry]:
    """A run's folder, and the entry of its task that a command needs."""
    folder = replace(RunFolder.open(path), best=best)
    name = folder.manifest()["task"]
    return folder, required(name, entry, path, "run")
