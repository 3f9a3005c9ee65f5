"""The `fit` task: a mixed model from a formula and a table."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.atomic import replacing
from pullback.bayes.sampler_settings import FitSettings
from pullback.data.tables.table import read_table
from pullback.display.records import write_csv
from pullback.runs.config import load_config
from pullback.runs.effects import EffectConfig
from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.model_source import RADON_CSV
from pullback.runs.prediction import predict
from pullback.runs.task import RunConfig, Task
from pullback.runs.tasks.sample import RESUMABLE, checkpoint_in, write_outputs
from pullback.settings import Section

if TYPE_CHECKING:
    from pullback.regression.build import Specification
    from pullback.regression.result import Fit


class ModelConfig(Section):
    formula: str
    family: str = "gaussian"
    link: str | None = None
    priors: dict[str, str] = {}


class DataConfig(Section):
    """The table; the bundled radon data if unset. `data2` has the matrices of `gr(g, cov=A)`."""

    path: Path | None = None
    data2: dict[str, Path] = {}


class Config(RunConfig):
    model: ModelConfig
    data: DataConfig = DataConfig()
    sampler: FitSettings = FitSettings()
    effects: tuple[EffectConfig, ...] = ()


def run(config: Config, folder: RunFolder, resume: bool) -> Fit:
    """Fit, or go on from the run's checkpoint."""
    from pullback.regression.fit import solve

    spec = _specification(config)
    folder.record_data(config.data.path or RADON_CSV)
    result = solve(spec, config.sampler, config.seed, True, checkpoint_in(folder, config.sampler))
    write_outputs(result, result.posterior, folder)
    if not result.interrupted:
        _write_effects(result, config.effects, folder)
    return result


def _write_effects(fit: Fit, questions: Sequence[EffectConfig], folder: RunFolder) -> None:
    if fit.layout.groups:
        fit.plot_groups().write(folder / "groups.png")
    for number, question in enumerate(questions, 1):
        with replacing(folder / f"effects-{number}.csv") as partial:
            write_csv(question.answer(fit), partial)
        if question.of:
            question.plot(fit).write(folder / f"effects-{number}.png")


def load(folder: RunFolder) -> Fit:
    from pullback.regression.result import load_fit

    fit = load_fit(folder.path)

    def table() -> Path:
        config: Any = load_config(folder.path)
        return config.data.path or RADON_CSV

    return fit.on_table(table) if (folder / MANIFEST).exists() else fit


def gradcheck_targets(config: Config) -> dict[str, tuple[Any, None]]:
    return {"density": (_specification(config).density, None)}


def _specification(config: Config) -> Specification:
    from pullback.regression.build import Specification

    table = read_table(config.data.path or RADON_CSV)
    model = config.model
    return Specification(
        model.formula, table, model.family, model.priors, model.link, data2=config.data.data2
    )


TASK = Task(
    Config, run, load, gradcheck_targets, saved_as="fit.json", predict=predict, resumable=RESUMABLE
)
