"""Training any network into a run folder, with the callbacks that its config asks for."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from pullback.display.progress import notify
from pullback.display.result import Result, Summary
from pullback.errors import InputError
from pullback.measure.network.flops import flops_by_scope
from pullback.runs.folder import Callback, RunFolder
from pullback.runs.python_source import load_function
from pullback.train import checkpoint, loop
from pullback.train.model import Model
from pullback.train.optimizer import trained_names
from pullback.train.problem import Loss
from pullback.train.settings import TrainSettings


@dataclass(frozen=True)
class Training:
    """A network that is ready to train.

    Attributes:
        model: Its `Problem` and first weights. On a resume the trainer loads the checkpoint's.
        mesh: The devices that train it.
        data: What was read, such as "50,000 train, 10,000 test images", to tell the user.
        notes: Guesses and keys without effect, likewise.
        result: Makes the run's result once the last checkpoint is written.
        plain_loss: The loss without kernels that hide their arithmetic, if the problem's has any.
    """

    model: Model
    mesh: Mesh
    settings: TrainSettings
    data: str
    notes: Sequence[str]
    result: Callable[[], Result]
    plain_loss: Loss | None = None


def train(training: Training, folder: RunFolder, seed: int, resume: bool) -> Result:
    model, settings, mesh = training.model, training.settings, training.mesh
    # A resume that is stopped must not leave the figures of the earlier weights.
    model.problem = replace(model.problem, derived=(*model.problem.derived, "results.json"))
    callbacks = list(folder.callbacks)
    with ExitStack() as stack:
        if folder.writable:
            devices = f"{mesh.size} devices" if mesh.size > 1 else "one device"
            size = f"{model.parameter_count:,} parameters on {devices}"
            for line in (*training.notes, *settings.idle_keys(), f"{training.data}. {size}."):
                notify(line)
            if "step" not in folder.manifest() and settings.total_steps(1):
                folder.update(step=_mean_step(training))
            if settings.callback:
                callbacks.append(load_function(settings.callback, "callback")[1])
            if settings.tensorboard:
                callbacks.append(stack.enter_context(_tensorboard(folder)))
        log = replace(folder, callbacks=tuple(callbacks))
        end = loop.train(model, settings, mesh, log, seed=seed, resume=resume, opened=folder.opened)
    if folder.writable:
        return training.result()
    return Summary("Finished; process 0 wrote the run", {"steps": end.step, **end.metrics})


def _mean_step(training: Training) -> dict[str, float]:
    """The parameters, examples and FLOPs of an epoch's average step, for reports."""
    model, settings = training.model, training.settings
    size, trained = len(model.problem.splits["train"]), trained_names(model, settings.freeze)
    rows = np.arange(min(settings.batch_size, size))
    gradient = model.traced_gradient(model.tensors, trained, rows, training.plain_loss)
    examples = size / -(-size // settings.examples_per_step)
    flops = sum(flops_by_scope(gradient).values()) * examples / len(rows)
    return {"parameters": model.parameter_count, "examples": examples, "flops": flops}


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
