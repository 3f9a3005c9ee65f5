"""How far a run has come: the part of a checkpoint that is not tensors."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pullback.train.schedule import Plateau


@dataclass
class Tally:
    """Running sums of per-example metrics."""

    count: int = 0
    sums: dict[str, float] = field(default_factory=dict)

    def add(self, sums: Mapping[str, float], count: int) -> None:
        self.count += count
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value

    def means(self, prefix: str = "") -> dict[str, float]:
        """Each metric's mean, with the loss first."""
        names = sorted(self.sums, key=lambda name: name != "loss")
        return {prefix + name: self.sums[name] / self.count for name in names}


@dataclass
class Position:
    """The counters, sums and schedule that an exact resume needs beside the tensors.

    Attributes:
        step: Updates done.
        epoch: Epochs finished.
        offset: Examples used of the current epoch.
        evaluated: The step of the last finished evaluation, whose figures are in `metrics`.
        seconds: Wall time so far, over all resumes and without `compile_seconds`.
            `seconds_evaluated` is that at the last scheduled evaluation, and `phases` the totals
            of `train.time_phases`.
    """

    step: int = 0
    epoch: int = 0
    offset: int = 0
    evaluated: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    seconds_evaluated: float = 0.0
    compile_seconds: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    since_log: Tally = field(default_factory=Tally)
    since_evaluation: Tally = field(default_factory=Tally)
    plateau: Plateau = field(default_factory=Plateau)

    def advance(self, sums: Mapping[str, float], norm: float, count: int, epoch_size: int) -> None:
        """Record one finished step of `count` examples, whose gradient had this `norm`."""
        self.step += 1
        finished, self.offset = divmod(self.offset + count, epoch_size)
        self.epoch += finished
        self.since_log.add({**sums, "grad_norm": norm * count}, count)
        self.since_evaluation.add(sums, count)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Position":
        nested = {"since_log": Tally, "since_evaluation": Tally, "plateau": Plateau}
        return cls(**{k: nested[k](**v) if k in nested else v for k, v in record.items()})


def score(metrics: Mapping[str, float]) -> float:
    """What the plateau schedule and the best checkpoint go by. Higher is better."""
    accuracy = metrics.get("validation_accuracy")
    return -metrics["validation_loss"] if accuracy is None or math.isnan(accuracy) else accuracy
