"""The trainer's own compiled step, set up to be timed or profiled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.measure.network.flops import flops_by_scope, peak_rate
from pullback.measure.throughput import Workload, Workloads
from pullback.native.resources import usable_cores
from pullback.train.problem import Loss
from pullback.train.step import Stepper


@dataclass(frozen=True)
class Trial:
    """It repeats the first batch of the stepper's problem.

    Attributes:
        plain_loss: The loss in XLA's plain operations, where the problem's own has kernels whose
            arithmetic cannot be counted.
        more: What else `pullback bench` times.
    """

    title: str
    stepper: Stepper
    own_facts: Mapping[str, Any] = field(default_factory=dict)
    plain_loss: Loss | None = None
    more: Mapping[str, Workload] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def facts(self) -> dict[str, Any]:
        return {
            **self.own_facts,
            "parameters": self.stepper.model.parameter_count,
            "batch": self.stepper.settings.examples_per_step,
            "devices": self.stepper.mesh.size,
            "precision": self.stepper.settings.precision,
            "threads": usable_cores(),
        }

    def workloads(self) -> Workloads:
        problem, batch = self.stepper.model.problem, self.stepper.first_batch()
        items = batch.count * (problem.tokens_per_example or 1)
        steps = {name: Workload(run, items) for name, run in self.stepper.contenders(batch).items()}
        unit = "tokens" if problem.tokens_per_example else problem.unit
        title = f"{self.title} throughput"
        return Workloads(title, unit, self.facts, {**steps, **self.more}, self.notes, self._work)

    def plain_gradient(self) -> Any:
        """The jaxpr of a batch's gradient, without kernels that hide their arithmetic."""
        stepper, size = self.stepper, len(self.stepper.model.problem.splits["train"])
        rows = np.arange(stepper.settings.examples_per_step) % size
        return stepper.model.traced_gradient(
            stepper.weights(), stepper.trained, rows, self.plain_loss
        )

    def _work(self) -> tuple[float, float]:
        devices, precision = list(self.stepper.mesh.devices.flat), self.stepper.settings.precision
        return sum(flops_by_scope(self.plain_gradient()).values()), peak_rate(devices, precision)
