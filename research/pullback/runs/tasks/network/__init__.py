"""The task that trains a network. `transformer`, `cnn` and `train` each give it a `Network`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pullback.runs.task import RunConfig, Task
from pullback.train import processes
from pullback.train.settings import LENGTH_KEYS, RESUMABLE_KEYS

if TYPE_CHECKING:
    from pullback.display.result import Result
    from pullback.measure.network.trial import Trial
    from pullback.runs.folder import RunFolder
    from pullback.runs.tasks.network.trained import TrainedNetwork
    from pullback.runs.tasks.network.training import Training
    from pullback.train.checkpoint import Checkpoint


@dataclass(frozen=True)
class Network:
    """What differs between kinds of network.

    A checkpoint, where one is given, defines the model in place of the config's `model` table.

    Attributes:
        prepare: Chooses the devices, reads the data, records its hash in the folder and builds the
            model, given the config, the run's folder and the checkpoint to resume from.
        trial: The training step that `pullback bench` and `pullback profile` measure, given the
            config and a run's checkpoint.
        trained: Opens a run's folder as its result.
        gradcheck_targets: As for a `Task`.
    """

    prepare: Callable[[Any, RunFolder, Checkpoint | None], Training]
    trial: Callable[[Any, Checkpoint | None], Trial]
    trained: Callable[[RunFolder], TrainedNetwork]
    gradcheck_targets: Callable[[Any], dict[str, Any]]


def network_task(
    config: type[RunConfig],
    network: Callable[[], Network],
    resumable: tuple[str, ...] = (),
    **entries: Any,
) -> Task:
    """The task of a kind of network.

    `network` is called only when there is work to do, so that reading a config does not import
    JAX. `resumable` adds to the trainer's own keys, and `entries` are further fields of the `Task`.
    """

    def run(config: RunConfig, folder: RunFolder, resume: bool) -> Result:
        from pullback.runs.tasks.network.training import train
        from pullback.train import checkpoint

        begun = resume and checkpoint.saved_steps(folder.path)
        saved = checkpoint.latest(folder.path) if begun else None
        return train(network().prepare(config, folder, saved), folder, config.seed, resume)

    def trial(config: RunConfig, folder: RunFolder | None) -> Trial:
        from pullback.train import checkpoint

        return network().trial(config, checkpoint.latest(folder.path) if folder else None)

    def evaluate(folder: RunFolder, data: str | None, split: str | None, out: str | None) -> Result:
        return network().trained(folder).evaluate(data, split)

    return Task(
        config,
        run,
        load=lambda folder: network().trained(folder),
        gradcheck_targets=lambda config: network().gradcheck_targets(config),
        resumable=(*RESUMABLE_KEYS, *resumable),
        alternatives=(LENGTH_KEYS,),
        cache_xla=True,
        writes=lambda: processes.rank() == 0,
        trial=trial,
        evaluate=entries.pop("evaluate", evaluate),
        **entries,
    )
