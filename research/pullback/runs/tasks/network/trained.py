"""What the result of every network's run has: its weights, figures and metrics."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd

from pullback.display.blocks import Block, Fields, Heading, Picture
from pullback.display.result import Result
from pullback.errors import InputError, nearest
from pullback.runs.config import load_config
from pullback.runs.folder import RunFolder
from pullback.train import checkpoint
from pullback.train.tree import STATE


class TrainedNetwork(Result):
    """A checkpoint of a run: the last, or the best if the folder was opened for that.

    Printing it and reporting on it read stored figures, and never run a user's code.
    """

    _title: ClassVar[str]

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._saved = folder, checkpoint.latest(folder.path, folder.best)

    @property
    def best(self) -> Self:
        """The same result at the checkpoint with the best validation score."""
        return type(self)(replace(self._folder, best=True))

    @cached_property
    def params(self) -> Any:
        """The parameters as JAX arrays: in a problem's own pytree, or else in a dict by name."""
        return self._tree("params")

    @cached_property
    def state(self) -> Any:
        """The state that is not trained, such as batch statistics, in the same form."""
        return self._tree("state")

    def weights(self) -> dict[str, np.ndarray]:
        """Read the checkpoint's tensors, which needs none of the model's code.

        Returns:
            NumPy arrays by name. The names of the state begin with "state:".
        """
        return self._saved.weights()

    @abstractmethod
    def evaluate(self, data: Any = None, split: str | None = None) -> Result:
        """Score the network on `data`, or else on one `split` of the run's own data."""

    def to_dict(self) -> dict[str, Any]:
        return self._figures()

    def blocks(self) -> list[Block]:
        figures = {name.replace("_", " "): value for name, value in self._figures().items()}
        plot = self._folder / "loss.png"
        return [Heading(self._title), Fields(figures), *([Picture(plot)] if plot.exists() else [])]

    def to_frame(self) -> pd.DataFrame:
        """A row per evaluation, which is one per epoch unless `train.eval_every` is set."""
        metrics = self._folder.metrics()
        if "seconds" not in metrics:
            return pd.DataFrame()
        rows = metrics["seconds"].notna() & (metrics["step"] <= self._saved.step)
        return metrics[rows].dropna(axis=1, how="all").reset_index(drop=True)

    @cached_property
    def _config(self) -> Any:
        return load_config(self._folder.path)

    @abstractmethod
    def _facts(self) -> dict[str, Any]:
        """The number of "parameters", and whatever else the results begin with."""

    def _tree(self, part: str) -> Any:
        """The "params" or the "state"."""
        own = (
            (k, v) for k, v in self.weights().items() if k.startswith(STATE) == (part == "state")
        )
        return {name.removeprefix(STATE): jax.device_put(value) for name, value in own}

    def _figures(self) -> dict[str, Any]:
        at = self._saved.position
        figures = {**self._facts(), "steps": at["step"], **at["metrics"]}
        figures |= {name: at[name] for name in ("seconds", "compile_seconds")}
        figures |= {f"{phase}_seconds": seconds for phase, seconds in at["phases"].items()}
        if checkpoint.saved_steps(self._folder.path, best=True):
            best = checkpoint.latest(self._folder.path, best=True)
            scores = best.position["metrics"].items()
            figures |= {f"best_{k}": v for k, v in scores if k.startswith("validation_")}
            figures["best_step"] = best.step
        return figures


def chosen_split(asked: str | None, splits: Collection[str]) -> str:
    """The split that is asked for, or the first there is of test, validation and train."""
    name = asked or next(each for each in ("test", "validation", "train") if each in splits)
    if name not in splits:
        hint = nearest(name, splits)
        raise InputError(f"there is no {name!r} split, only: {', '.join(splits)}.{hint}")
    return name
