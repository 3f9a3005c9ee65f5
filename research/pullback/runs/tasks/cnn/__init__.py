"""The `cnn` task: train an image classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.errors import InputError
from pullback.runs.task import Task
from pullback.runs.tasks.cnn.config import Config
from pullback.train import processes
from pullback.train.settings import LENGTH_KEYS, RESUMABLE_KEYS

if TYPE_CHECKING:
    from pullback.display.blocks import Block
    from pullback.display.result import Result
    from pullback.measure.network.trial import Trial
    from pullback.runs.folder import RunFolder
    from pullback.runs.tasks.cnn.trained import TrainedClassifier


def run(config: Config, folder: RunFolder, resume: bool) -> Result:
    from pullback.runs.tasks.cnn.training import train_classifier

    return train_classifier(config, folder, resume)


def load(folder: RunFolder) -> TrainedClassifier:
    from pullback.runs.tasks.cnn.trained import TrainedClassifier

    return TrainedClassifier(folder)


def report_blocks(folder: RunFolder) -> list[Block]:
    """The confusions and worst mistakes, unless `pullback evaluate` has left their pictures."""
    if any(folder.path.glob("confusion-*.png")):
        return []
    return load(folder).evaluate().illustrated()


def trial(config: Config, folder: RunFolder | None) -> Trial:
    from pullback.runs.tasks.cnn.bench import classifier_trial

    return classifier_trial(config, folder)


def gradcheck_targets(config: Config | None) -> dict[str, tuple[Any, Any]]:
    from pullback.runs.tasks.cnn.gradcheck import targets

    return targets(config)


def evaluate(folder: RunFolder, data: str | None, split: str | None, out: str | None) -> Result:
    evaluation = load(folder).evaluate(data, split)
    evaluation.save_pictures(Path(out or folder).expanduser())
    return evaluation


def predict(folder: RunFolder, inputs: Sequence[str], options: Mapping[str, Any]) -> Result:
    if others := sorted(options.keys() - {"top", "invert"}):
        raise InputError(f"--{others[0]} applies to a fit, and {folder.path} is a classifier.")
    return load(folder).predict(inputs, **options)


def with_arrays(config: Config, data: Any) -> Config:
    from pullback.data.images.arrays import stored

    return config.model_copy(update={"data": config.data.model_copy(update={"path": stored(data)})})


TASK = Task(
    Config,
    run,
    load,
    gradcheck_targets,
    small_model=True,
    resumable=RESUMABLE_KEYS,
    alternatives=(LENGTH_KEYS,),
    cache_xla=True,
    writes=lambda: processes.rank() == 0,
    report_blocks=report_blocks,
    trial=trial,
    evaluate=evaluate,
    predict=predict,
    with_arrays=with_arrays,
)
