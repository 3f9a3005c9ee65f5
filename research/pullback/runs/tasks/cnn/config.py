"""The config of an image classifier. docs/cnn.md explains each key."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pullback.data.images.augmentation import Augmentation
from pullback.data.images.table_keys import TableKeys
from pullback.models.cnn.architecture import Depth
from pullback.models.cnn.settings import CnnSettings
from pullback.runs.task import RunConfig
from pullback.settings import PathOrName
from pullback.train.settings import TrainSettings


class ModelConfig(CnnSettings):
    weights: PathOrName = None
    fast: bool = True


class DataConfig(TableKeys, Augmentation):
    """Keys left out come from `model.weights` if that is set, and otherwise from the data."""

    path: Path | None = None
    validation: float = Field(0.1, ge=0, lt=1)
    classes: tuple[str, ...] = ()
    skip_bad: bool = False
    channels: Literal[1, 3] | None = None
    resize: Literal["crop", "stretch", "pad"] | None = None
    crop: float | None = Field(None, ge=0.1, le=1)
    mean: tuple[float, ...] | None = Field(None, min_length=1)
    std: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(None, min_length=1)

    def augmentation(self) -> Augmentation:
        return Augmentation(**{key: getattr(self, key) for key in Augmentation.model_fields})

    @model_validator(mode="after")
    def _distinct_classes(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes has a name twice")
        return self


class TrainConfig(TrainSettings):
    finetune: Depth = "all"
    label_smoothing: float = Field(0.0, ge=0, lt=1)


class Config(RunConfig):
    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
