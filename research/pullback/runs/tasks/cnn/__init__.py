"""The `cnn` task: train an image classifier."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pullback.display.blocks import Block
from pullback.display.result import Result
from pullback.errors import InputError
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.cnn.config import Config
from pullback.runs.tasks.network import Network, network_task


def _network() -> Network:
    from pullback.runs.tasks.cnn import gradcheck, trained, training

    return Network(training.prepare, training.trial, trained.TrainedClassifier, gradcheck.targets)


def _load(folder: RunFolder) -> Any:
    return _network().trained(folder)


def report_blocks(folder: RunFolder) -> list[Block]:
    """The confusions and worst mistakes, unless `pullback evaluate` has left their pictures."""
    if any(folder.path.glob("confusion-*.png")):
        return []
    return _load(folder).evaluate().illustrated()


def evaluate(folder: RunFolder, data: str | None, split: str | None, out: str | None) -> Result:
    evaluation = _load(folder).evaluate(data, split)
    evaluation.save_pictures(Path(out or folder).expanduser())
    return evaluation


def predict(folder: RunFolder, inputs: Sequence[str], options: Mapping[str, Any]) -> Result:
    if others := sorted(options.keys() - {"top", "invert"}):
        raise InputError(f"--{others[0]} applies to a fit, and {folder.path} is a classifier.")
    return _load(folder).predict(inputs, **options)


def with_arrays(config: Config, data: Any) -> Config:
    from pullback.data.images.arrays import stored

    return config.model_copy(update={"data": config.data.model_copy(update={"path": stored(data)})})


TASK = network_task(
    Config,
    _network,
    builtin_gradcheck=True,
    report_blocks=report_blocks,
    evaluate=evaluate,
    predict=predict,
    with_arrays=with_arrays,
)
