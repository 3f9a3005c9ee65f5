"""The `profile` task: the gradient breakdown of radon, or of a user's FILE.py:FUNCTION."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model

from pullback.bayes.model.bound import BoundModel
from pullback.data.files import write_text
from pullback.ir.passes import Passes
from pullback.migrations.runs import density_profile
from pullback.runs.folder import RunFolder
from pullback.runs.model_source import DataConfig, ModelConfig, bind_model
from pullback.runs.task import RunConfig, Task
from pullback.settings import Section

if TYPE_CHECKING:
    from pullback.bayes.model.density import Density
    from pullback.measure.breakdown.result import Profile

_SWITCHES: dict[str, Any] = {field.name: (bool, True) for field in dataclasses.fields(Passes)}
PassesConfig = create_model("PassesConfig", __base__=Section, **_SWITCHES)


class ProfileConfig(Section):
    """`seconds` is spent timing each whole gradient."""

    seconds: float = Field(0.5, gt=0, le=3600)
    listing: bool = False


class Config(RunConfig):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    passes: PassesConfig = PassesConfig()  # type: ignore[valid-type]
    profile: ProfileConfig = ProfileConfig()


def run(config: Config, folder: RunFolder, resume: bool) -> Profile:
    from pullback.measure.breakdown.profile import profile
    from pullback.measure.breakdown.result import Profile

    bound = bind_model(config.model, config.data, config.seed)
    folder.record_data(*bound.files)
    density = _lower(config, bound)
    measured = profile(density, seed=config.seed, **config.profile.model_dump())
    figures = measured.to_dict() | {"model": bound.name}
    figures["notes"] = [*bound.notes, *figures["notes"]]
    result = Profile(figures)
    folder.rewind("profile", -1)
    folder.log({"profile": 0} | {k: v for k, v in figures.items() if isinstance(v, float)})
    write_text(folder / "listing.txt", f"{density.program}\n")
    result.plot().write(folder / "breakdown.png")
    return result


def load(folder: RunFolder) -> Profile:
    from pullback.measure.breakdown.result import Profile

    return Profile(density_profile(folder.results()))


def gradcheck_targets(config: Config) -> dict[str, tuple[Any, None]]:
    return {"density": (_lower(config, bind_model(config.model, config.data, config.seed)), None)}


def _lower(config: Config, bound: BoundModel) -> Density:
    from pullback.bayes.model.density import lower

    return lower(bound.function, **bound.kwargs).with_passes(**dict(config.passes))


TASK = Task(Config, run, load, gradcheck_targets, profile_config=lambda source, config: source)
