"""The `transformer` task: train a language model on text."""

from pullback.runs.tasks.network import Network, network_task
from pullback.runs.tasks.transformer.config import Config


def _network() -> Network:
    from pullback.runs.tasks.transformer import gradcheck, trained, training

    return Network(training.prepare, training.trial, trained.TrainedTransformer, gradcheck.targets)


TASK = network_task(
    Config,
    _network,
    resumable=("model.fast", "train.remat", "sample", "bench"),
    builtin_gradcheck=True,
)
