"""The `transformer` task: train a language model on text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pullback.runs.task import Task
from pullback.runs.tasks.transformer.config import Config
from pullback.train import processes
from pullback.train.settings import LENGTH_KEYS, RESUMABLE_KEYS

if TYPE_CHECKING:
    from pullback.display.result import Result
    from pullback.measure.network.trial import Trial
    from pullback.runs.folder import RunFolder
    from pullback.runs.tasks.transformer.trained import TrainedTransformer


def run(config: Config, folder: RunFolder, resume: bool) -> Result:
    from pullback.runs.tasks.transformer.training import train_transformer

    return train_transformer(config, folder, resume)


def load(folder: RunFolder) -> TrainedTransformer:
    from pullback.runs.tasks.transformer.trained import TrainedTransformer

    return TrainedTransformer(folder)


def trial(config: Config, folder: RunFolder | None) -> Trial:
    from pullback.runs.tasks.transformer.instruments import transformer_trial

    return transformer_trial(config, folder)


def gradcheck_targets(config: Config | None) -> dict[str, tuple[Any, Any]]:
    from pullback.runs.tasks.transformer.gradcheck import targets

    return targets(config)


TASK = Task(
    Config,
    run,
    load,
    gradcheck_targets,
    small_model=True,
    resumable=(*RESUMABLE_KEYS, "model.fast", "train.remat", "sample", "bench"),
    alternatives=(LENGTH_KEYS,),
    cache_xla=True,
    writes=lambda: processes.rank() == 0,
    trial=trial,
    evaluate=lambda folder, data, split, out: load(folder).evaluate(data, split),
)
