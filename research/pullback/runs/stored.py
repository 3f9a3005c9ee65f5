"""A run folder opened again: the `Run` that `pb.run` and `pb.load` give."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.display.blocks import Block, Fields
from pullback.display.result import Result
from pullback.runs.config import load_config
from pullback.runs.folder import RunFolder
from pullback.runs.task import Entry, Task, required, task_named

if TYPE_CHECKING:
    import pandas as pd


class Run(Result):
    """A run's folder and its result. The result's attributes are the run's too.

    Attributes:
        path: The folder.
        result: What the task made, such as a `Posterior`, a `Fit` or a trained network.
        config: Every key with the value that was used, as in `run.config.train.lr`.
        results: The final figures, as a dict. A network's `epochs` counts whole ones, and its
            `best_` figures all belong to the checkpoint `run.best`.
        metrics: A DataFrame with a row for each logged step.
    """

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
