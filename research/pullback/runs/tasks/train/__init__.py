"""The `train` task: a user's `Problem`, given from Python or made by `model.source`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pullback.runs.task import Task
from pullback.runs.tasks.train.config import Config
from pullback.train import processes
from pullback.train.settings import LENGTH_KEYS, RESUMABLE_KEYS

if TYPE_CHECKING:
    from pullback.display.result import Result
    from pullback.measure.network.trial import Trial
    from pullback.runs.folder import RunFolder
    from pullback.runs.tasks.train.trained import TrainedProblem


def run(config: Config, folder: RunFolder, resume: bool) -> Result:
    from pullback.runs.tasks.train.training import train_problem

    return train_problem(config, folder, resume)


def load(folder: RunFolder) -> TrainedProblem:
    from pullback.runs.tasks.train.trained import TrainedProblem

    return TrainedProblem(folder)


def trial(config: Config, folder: RunFolder | None) -> Trial:
    from pullback.measure.network.trial import Trial
    from pullback.runs.tasks.train.setup import make_stepper

    return Trial("Training", make_stepper(config, folder))


def gradcheck_targets(config: Config) -> dict[str, tuple[Any, Any]]:
    from pullback.measure.gradcheck.problem import scalar_loss
    from pullback.runs.tasks.train.setup import make_problem
    from pullback.train.model import Model

    return {"loss": scalar_loss(Model(make_problem(config), config.seed))}


def fingerprint(config: Config) -> dict[str, str]:
    from pullback.runs.tasks.train.setup import make_problem, program_hash, with_digest

    problem = with_digest(make_problem(config))
    model = {} if config._problem is None else {"model": program_hash(problem, config)}
    return {"data": problem.digest, **model}


TASK = Task(
    Config,
    run,
    load,
    gradcheck_targets,
    resumable=(*RESUMABLE_KEYS, "model.source"),
    alternatives=(LENGTH_KEYS,),
    cache_xla=True,
    writes=lambda: processes.rank() == 0,
    trial=trial,
    fingerprint=fingerprint,
    evaluate=lambda folder, data, split, out: load(folder).evaluate(data, split),
)
