"""A task that takes no time, and fails in whichever way its config asks."""

import errno
import gc
import os
import signal
import time
import warnings
from pathlib import Path

from pydantic import Field

from pullback.display.result import Summary
from pullback.errors import InputError, RunFailed, cannot_write
from pullback.runs.task import RunConfig, Task
from pullback.settings import PathOrName, Section


class Train(Section):
    steps: int | None = Field(None, ge=0)
    epochs: int | None = None
    lr: float = 0.1
    clip: float | None = 1.0
    frozen: tuple[str, ...] = ()


class Data(Section):
    path: Path | None = None
    weights: PathOrName = None


class Config(RunConfig):
    train: Train = Train()
    data: Data = Data()
    label: str = ""
    fault: str = ""
    fault_step: int = 2


def run(config, folder, resume):
    if config.fault == "input":
        raise InputError("the toy's input is bad")
    if config.data.path:
        folder.record_data(config.data.path)
    for step in range(len(folder.metrics()) + 1, (config.train.steps or 3) + 1):
        folder.log({"step": step, "loss": config.train.lr / step})
        if step == config.fault_step and (step > 2 or not resume):
            _fail(config.fault)
    values = {"score": config.train.lr * 10 + config.seed, "resumed": resume, "label": config.label}
    return Summary("Toy", values)


def _fail(fault):
    if fault == "diverge":
        raise RunFailed("the loss is nan at step 2")
    if fault == "interrupt":
        raise KeyboardInterrupt
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "chatter":
        print("a line from the model")
        warnings.warn("the toy is uneasy", stacklevel=1)
    if fault == "late_input":
        raise InputError("an example turns out to be bad")
    if fault == "full_disk":
        raise cannot_write("checkpoint", OSError(errno.ENOSPC, "No space left on device"))
    if fault == "signal_in_collection":
        gc.callbacks.append(_signal_once)
        gc.collect()
        for _ in range(500):
            time.sleep(0.01)
    if fault == "hang":
        time.sleep(60)


def _signal_once(phase, info):
    gc.callbacks.remove(_signal_once)
    signal.raise_signal(signal.SIGINT)


def load(folder):
    return Summary("Toy", folder.results())


TASK = Task(
    Config, run, load, resumable=("train.steps",), alternatives=(("train.steps", "train.epochs"),)
)
