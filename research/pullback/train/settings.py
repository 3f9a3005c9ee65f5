"""The `[train]` table of a config. Importing this does not import JAX."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from pullback.settings import Section

_READ_BY = {
    "beta2": ("optimizer", ("adamw", "muon")),
    "schedule_steps": ("schedule", ("cosine", "linear")),
    "decay_fraction": ("schedule", ("cosine", "linear")),
    "final_lr_fraction": ("schedule", ("cosine", "linear", "plateau")),
    "plateau_patience": ("schedule", ("plateau",)),
    "plateau_factor": ("schedule", ("plateau",)),
}


class TrainSettings(Section):
    """How long to train, with which optimiser, and where. docs/training.md explains each key."""

    steps: int | None = Field(None, ge=0, lt=2**31)
    epochs: int | None = Field(None, ge=0)
    batch_size: int = Field(32, ge=1, le=2**20)
    accumulate: int = Field(1, ge=1, le=2**12)

    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: float = Field(1e-3, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    clip: float = Field(0.0, ge=0)
    freeze: tuple[str, ...] = ()

    schedule: Literal["constant", "cosine", "linear", "plateau"] = "constant"
    warmup_steps: int = Field(0, ge=0)
    schedule_steps: int = Field(0, ge=0)
    decay_fraction: float = Field(1.0, gt=0, le=1)
    final_lr_fraction: float = Field(0.0, ge=0, le=1)
    plateau_patience: int = Field(1, ge=1)
    plateau_factor: float = Field(0.5, gt=0, lt=1)

    log_every: int = Field(10, ge=1)
    eval_every: int | None = Field(None, ge=1)
    checkpoint_every: int | None = Field(None, ge=1)
    keep_checkpoints: int = Field(1, ge=1)
    time_phases: bool = False
    tensorboard: bool = False
    callback: Path | None = None

    device: Literal["auto", "cpu", "gpu"] = "auto"
    devices: int | None = Field(None, ge=1, le=4096)
    precision: Literal["float32", "bfloat16"] = "float32"
    shard: bool = False

    @model_validator(mode="after")
    def _fits_float32(self) -> Self:
        if self.examples_per_step >= 2**24:  # counts of examples are summed in float32
            raise ValueError("batch_size times accumulate must be under 16,777,216")
        return self

    @property
    def examples_per_step(self) -> int:
        """Examples behind one update, over all devices and processes."""
        return self.batch_size * self.accumulate

    @property
    def lean(self) -> bool:
        """Whether memory matters more than speed."""
        return self.shard

    def idle_keys(self) -> list[str]:
        """A sentence for each key that is set, and that the optimiser or schedule does not read."""
        return [
            f'train.{key} has no effect: train.{choice} is "{value}".'
            for key, (choice, readers) in _READ_BY.items()
            if (value := getattr(self, choice)) not in readers
            and getattr(self, key) != type(self).model_fields[key].default
        ]

    def total_steps(self, steps_per_epoch: int) -> int:
        """The run's length: the shorter of `steps` and `epochs`, or one epoch without either."""
        limits = [] if self.steps is None else [self.steps]
        if self.epochs is not None:
            limits.append(self.epochs * steps_per_epoch)
        return min(limits, default=steps_per_epoch)


LENGTH_KEYS = ("train.steps", "train.epochs")
"""Alternatives: a config that sets one drops the other that it inherits."""

RESUMABLE_KEYS = (
    *LENGTH_KEYS,
    *(f"train.{key}" for key in ("lr", "clip", "schedule_steps", "device", "devices")),
    *(f"train.{key}" for key in ("precision", "shard")),
    *(f"train.{key}" for key in ("log_every", "eval_every", "checkpoint_every")),
    *(f"train.{key}" for key in ("keep_checkpoints", "time_phases", "tensorboard", "callback")),
)
"""What a resumed run may change."""
