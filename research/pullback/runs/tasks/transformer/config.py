"""The keys of a `transformer` config. docs/transformer.md explains them."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from pullback.language.sampling import Sampling
from pullback.models.transformer.shape import Shape
from pullback.runs.task import RunConfig
from pullback.settings import PathOrName, Section
from pullback.train.settings import TrainSettings

_FREE_KEYS = ("block_size", "dropout")  # of training, and not of saved weights


class ModelConfig(Shape):
    """The architecture. Saved `weights` bring their own; `block_size` is then only the window."""

    weights: PathOrName = None
    fast: bool = True

    def shape(self) -> Shape:
        return Shape.model_validate({key: getattr(self, key) for key in Shape.model_fields})

    def chosen_keys(self) -> set[str]:
        """The architecture's keys that the user set, and that saved weights must agree with."""
        return self.model_fields_set & Shape.model_fields.keys() - {"init_std", *_FREE_KEYS}

    @model_serializer(mode="wrap")
    def _without_unused_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        used = {"weights", "fast", *_FREE_KEYS, *self.chosen_keys()}
        return {k: v for k, v in dump(self).items() if self.weights is None or k in used}


class DataConfig(Section):
    path: Path | None = None
    tokenizer: Literal["bytes", "bpe"] = "bytes"
    validation: float = Field(0.1, ge=0, lt=1)
    validation_tokens: int = Field(2**17, ge=1)


class TrainConfig(TrainSettings):
    """The trainer's keys. Evaluations go by steps, since a text's epoch can be a step or a week."""

    batch_size: int = Field(12, ge=1, le=2**20)
    eval_every: int | None = Field(250, ge=1)
    remat: bool = False

    @property
    def lean(self) -> bool:
        return self.shard or self.remat


class SampleConfig(Sampling):
    """The text that a finished run shows."""

    prompt: str = ""


class BenchConfig(Section):
    window: int | None = Field(None, ge=1)
    tokens: int = Field(32, ge=1)


class Config(RunConfig):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    sample: SampleConfig = SampleConfig()
    bench: BenchConfig = BenchConfig()
