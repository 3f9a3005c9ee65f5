"""The `train` task: a user's `Problem`, given from Python or made by `model.source`."""

from pullback.runs.tasks.network import Network, network_task
from pullback.runs.tasks.train.config import Config


def _network() -> Network:
    from pullback.runs.tasks.train import problem

    return Network(problem.prepare, problem.trial, problem.TrainedProblem, problem.targets)


def _fingerprint(config: Config) -> dict[str, str]:
    from pullback.runs.tasks.train.problem import fingerprint

    return fingerprint(config)


TASK = network_task(Config, _network, resumable=("model.source",), fingerprint=_fingerprint)
