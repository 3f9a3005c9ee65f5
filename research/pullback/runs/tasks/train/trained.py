"""A user's trained model: what `pb.run` and `pb.load` give for the `train` task."""

import os
import threading
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax

from pullback.display.blocks import Block, Fields, Heading, Picture
from pullback.display.result import Summary
from pullback.errors import InputError
from pullback.runs.config import load_config
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.network import TrainedNetwork
from pullback.runs.tasks.train.config import Config
from pullback.runs.tasks.train.setup import connect, make_model, make_problem
from pullback.train.datasets import as_dataset
from pullback.train.devices import runnable_here
from pullback.train.evaluation import measure
from pullback.train.model import Model
from pullback.train.problem import Problem
from pullback.train.step import Stepper
from pullback.train.tree import from_outline


class TrainedProblem(TrainedNetwork):
    """A run folder holds no code. What needs the problem takes `problem`, or `model.source`."""

    def __init__(self, folder: RunFolder, problem: Problem | None = None) -> None:
        super().__init__(folder)
        self._given, self._about = problem, self._saved.metadata["problem"]

    @property
    def best(self) -> Self:
        return type(self)(replace(self._folder, best=True), self._given)

    def with_problem(self, problem: Problem) -> Self:
        """This result with its problem, for a run that was made from Python and loaded later."""
        return type(self)(self._folder, problem)

    @cached_property
    def params(self) -> Any:
        """The parameters, in the pytree that `init` gives."""
        return self._tree("params")

    @cached_property
    def state(self) -> Any:
        """The state that is not trained, likewise."""
        return self._tree("state")

    def evaluate(self, data: Any = None, split: str | None = None) -> Summary:
        """The mean of each metric over `data`, or else over one of the problem's own splits.

        A path is given to `model.source` as `data.path`.
        """
        if isinstance(data, str | os.PathLike):
            overrides = {"data.path": Path(data)}
            problem = make_problem(self._config(overrides))
            return self.with_problem(problem).evaluate(split=split)
        settings = runnable_here(self._config().train)
        mesh = connect(settings)
        splits = self._problem.splits if data is None else {"given": as_dataset(data, "data")}
        name = split or next(s for s in ("test", "validation", "train", "given") if s in splits)
        if name not in splits or not len(splits[name]):
            raise InputError(f"there are no {name} examples. The splits: {', '.join(splits)}")
        stepper = Stepper(self._model(), settings, mesh)
        tally, _ = measure(stepper, splits[name], len(splits[name]), threading.Event())
        return Summary("Evaluation", {"split": name, "examples": tally.count, **tally.means()})

    def to_dict(self) -> dict[str, Any]:
        epochs = self._saved.position["epoch"]
        return {"parameters": self._about["parameters"], "epochs": epochs, **self._progress()}

    def blocks(self) -> list[Block]:
        figures = {name.replace("_", " "): value for name, value in self.to_dict().items()}
        plot = self._folder / "loss.png"
        return [Heading("Training"), Fields(figures), *([Picture(plot)] if plot.exists() else [])]

    def _config(self, overrides: dict[str, Any] | None = None) -> Config:
        return load_config(self._folder.path, overrides)

    @cached_property
    def _problem(self) -> Problem:
        if self._given is None and self._config().model.source is None:
            raise InputError(
                f"{self._folder.path} was run from Python, and this needs its code: "
                "pb.load(path).with_problem(problem). run.weights() has the tensors by name"
            )
        return self._given or make_problem(self._config())

    def _model(self) -> Model:
        model = make_model(self._problem, self._config())
        model.load(self._saved.weights)
        return model

    def _tree(self, part: str) -> Any:
        if self._about[part] is not None:
            return jax.device_put(from_outline(self._about[part], self.weights()))
        model = self._model()
        return getattr(model, part).tree(jax.device_put(model.tensors))
