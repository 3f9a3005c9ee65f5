"""The keys of a `transformer` config. docs/transformer.md explains them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from pullback.errors import InputError
from pullback.language.sampling import Sampling
from pullback.models.transformer.shape import Shape
from pullback.runs.task import RunConfig
from pullback.settings import PathOrName, Section, validated
from pullback.train.settings import TrainSettings

_FREE_KEYS = ("block_size", "dropout")  # of training, and not of saved weights


class ModelConfig(Shape):
    """The architecture. Saved `weights` bring their own; `block_size` is then only the window.

    `source` is a variant's file. Its keys are checked only by `shape`, which executes it.
    """

    model_config = ConfigDict(extra="allow")

    source: Path | None = None
    weights: PathOrName = None
    fast: bool = True

    @model_validator(mode="before")
    @classmethod
    def _other_keys_need_a_source(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and not values.get("source"):
            Section.model_validate({k: v for k, v in values.items() if k not in cls.model_fields})
        return values

    def shape(self, inherited: Mapping[str, Any] | None = None) -> Shape:
        """From the `inherited` keys, then those that are set, then the model's own defaults.

        A variant's own key is inherited only if `source` still has it, and it is not set.
        """
        kind = Shape
        if self.source:
            from pullback.language.variant import read_source, variant_shape

            kind = variant_shape(read_source(self.source), self.source)
        own = self.model_fields_set - {"source", "weights", "fast"}
        values = {key: value for key, value in self if key in own}
        for key, value in (inherited or {}).items():
            if key in Shape.model_fields or (key in kind.model_fields and key not in values):
                values[key] = value
        return validated(kind, values, str(self.source or "model"))

    def window(self, shape: Shape) -> int:
        """The tokens to train on at a time, for the model of this `shape`.

        A stored config cannot tell the default from a choice, so that number is never refused.
        """
        if self.weights is None:
            return shape.block_size
        if shape.block_size < self.block_size != Shape.model_fields["block_size"].default:
            raise InputError(
                f"model.block_size is {self.block_size:,}, but model.weights has a context of "
                f"{shape.block_size:,}"
            )
        return min(self.block_size, shape.block_size)

    def chosen_keys(self) -> set[str]:
        """The architecture's keys that the user set, and that saved weights must agree with."""
        return self.model_fields_set & Shape.model_fields.keys() - {"init_std", *_FREE_KEYS}

    @model_serializer(mode="wrap")
    def _without_unused_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        used = {"weights", "fast"}
        used |= self.model_fields_set if self.source else {*_FREE_KEYS, *self.chosen_keys()}
        plain = self.weights is None and self.source is None
        return {k: v for k, v in dump(self).items() if plain or k in used}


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
