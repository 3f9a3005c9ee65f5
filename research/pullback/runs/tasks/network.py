"""What the tasks that train a network share: the call of the trainer, and the result."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jax.sharding import Mesh

from pullback.display.result import Result
from pullback.errors import InputError
from pullback.runs.folder import Callback, RunFolder
from pullback.runs.python_source import load_function
from pullback.train import checkpoint, loop
from pullback.train.model import Model
from pullback.train.position import Position
from pullback.train.settings import TrainSettings


def train_network(
    model: Model, settings: TrainSettings, mesh: Mesh, folder: RunFolder, seed: int, resume: bool
) -> Position:
    """`loop.train`, with the callbacks that the settings ask for."""
    callbacks = list(folder.callbacks)
    with ExitStack() as stack:
        if folder.writable and settings.callback:
            callbacks.append(load_function(settings.callback, "callback")[1])
        if folder.writable and settings.tensorboard:
            callbacks.append(stack.enter_context(_tensorboard(folder)))
        folder = replace(folder, callbacks=tuple(callbacks))
        return loop.train(
            model, settings, mesh, folder, seed=seed, resume=resume, opened=folder.opened
        )


@contextmanager
def _tensorboard(folder: RunFolder) -> Iterator[Callback]:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise InputError("train.tensorboard needs: pip install 'pullback[tensorboard]'") from None

    # TensorBoard hides what an earlier attempt logged after its last checkpoint.
    purge = checkpoint.latest(folder.path).step + 1 if checkpoint.saved_steps(folder.path) else 0
    with ExitStack() as stack:
        # Opened late, so that a run that meets bad input leaves no events behind.
        writers: list[Any] = []

        def write(row: dict[str, Any]) -> None:
            if not writers:
                # Files are named for the second in which they begin, which two attempts may share.
                suffix = f".{time.time_ns()}"
                path = str(folder / "tensorboard")
                writer = SummaryWriter(path, purge_step=purge, flush_secs=5, filename_suffix=suffix)
                writers.append(stack.enter_context(writer))
            step = row.pop("step")
            for name, value in row.items():
                writers[0].add_scalar(name, value, step)

        yield write


class TrainedNetwork(Result):
    """A checkpoint of a run: the last, or the best if the folder was opened for that."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._saved = folder, checkpoint.latest(folder.path, folder.best)

    @property
    def best(self) -> Self:
        """The same result at the checkpoint with the best validation score."""
        return type(self)(replace(self._folder, best=True))

    def weights(self) -> dict[str, np.ndarray]:
        """Tensors by name."""
        return self._saved.weights()

    def to_frame(self) -> pd.DataFrame:
        """A row per evaluation, which is one per epoch unless `train.eval_every` is set."""
        metrics = self._folder.metrics()
        if "seconds" not in metrics:
            return pd.DataFrame()
        rows = metrics["seconds"].notna() & (metrics["step"] <= self._saved.step)
        return metrics[rows].dropna(axis=1, how="all").reset_index(drop=True)

    def _progress(self) -> dict[str, Any]:
        at = self._saved.position
        figures = {"steps": at["step"], **at["metrics"], "seconds": at["seconds"]}
        figures["compile_seconds"] = at["compile_seconds"]
        figures |= {f"{phase}_seconds": seconds for phase, seconds in at["phases"].items()}
        if checkpoint.saved_steps(self._folder.path, best=True):
            best = checkpoint.latest(self._folder.path, best=True)
            scores = best.position["metrics"].items()
            figures |= {f"best_{k}": v for k, v in scores if k.startswith("validation_")}
            figures["best_step"] = best.step
        return figures
