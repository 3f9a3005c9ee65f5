"""The keys of a `train` config. docs/training.md explains them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, model_validator

from pullback.runs.task import RunConfig
from pullback.settings import Section
from pullback.train.settings import TrainSettings


class ModelConfig(Section):
    """`source` is FILE.py:FUNCTION. Every other key is an argument of that function."""

    model_config = ConfigDict(extra="allow")

    source: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _args_table(cls, values: Any) -> Any:
        """A NumPyro model's arguments are in `model.args`, so that is understood here too."""
        if not isinstance(values, Mapping) or not isinstance(values.get("args"), Mapping):
            return values
        if twice := values.keys() & values["args"].keys():
            raise ValueError(f"{min(twice)} is also in model.args: set it as model.{min(twice)}")
        return {k: v for k, v in values.items() if k != "args"} | dict(values["args"])


class DataConfig(Section):
    """More arguments. `path` is relative to the config, and a sweep notices when it changes."""

    model_config = ConfigDict(extra="allow")

    path: Path | None = None


class Config(RunConfig):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainSettings = TrainSettings()
