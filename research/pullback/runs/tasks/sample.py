"""The `sample` task: NUTS on radon, or on a user's FILE.py:FUNCTION and a table."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import Field

from pullback.atomic import replacing
from pullback.bayes.mcmc.record import Nuts
from pullback.bayes.posterior import store
from pullback.bayes.sampler_settings import MAY_GROW, SamplerSettings
from pullback.errors import InputError
from pullback.runs.config import load_config
from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.model_source import DataConfig, ModelConfig, bind_model
from pullback.runs.task import RunConfig, Task

if TYPE_CHECKING:
    from pullback.bayes.model.bound import BoundModel
    from pullback.bayes.posterior.result import Posterior
    from pullback.regression.result import Fit


RESUMABLE = tuple(f"sampler.{key}" for key in MAY_GROW)


class SamplerConfig(SamplerSettings):
    """Beside the settings, the sites to keep and constrained starts by site."""

    sites: tuple[str, ...] | None = Field(None, min_length=1)
    init: dict[str, Any] = {}


class Config(RunConfig):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    sampler: SamplerConfig = SamplerConfig()


def run(config: Config, folder: RunFolder, resume: bool) -> Posterior:
    """Sample, or go on from the run's checkpoint."""
    from pullback.bayes.mcmc.sample import run_sampler
    from pullback.bayes.model.density import lower

    bound = bind_model(config.model, config.data, config.seed)
    folder.record_data(*bound.files)
    chosen = config.sampler
    settings = SamplerSettings(**chosen.model_dump(exclude={"sites", "init"}))
    density = lower(bound.function, **bound.kwargs)
    kept = checkpoint_in(folder, settings)
    posterior = run_sampler(density, settings, config.seed, chosen.sites, chosen.init, True, kept)
    posterior.describe_table(bound)
    write_outputs(posterior, posterior, folder)
    return posterior


def checkpoint_in(folder: RunFolder, settings: SamplerSettings) -> Path | None:
    return folder / "checkpoint" if settings.engine == "native" else None


def load(folder: RunFolder) -> Posterior:
    from pullback.bayes.posterior.result import Posterior

    def model() -> BoundModel:
        config: Any = load_config(folder.path)
        return bind_model(config.model, config.data, config.seed)

    posterior = Posterior.load(folder.path)
    if (folder / MANIFEST).exists():
        posterior.attach(model)
    return posterior


def gradcheck_targets(config: Config) -> dict[str, tuple[Any, None]]:
    from pullback.bayes.model.density import lower

    bound = bind_model(config.model, config.data, config.seed)
    return {"density": (lower(bound.function, **bound.kwargs), None)}


def write_outputs(result: Posterior | Fit, posterior: Posterior, folder: RunFolder) -> None:
    """The draws, a row of metrics for each chain, the summary and, given time, the plots."""
    if posterior.interrupted and store.holds_all_draws(folder.path):
        raise KeyboardInterrupt  # part of the draws never replaces all of them
    result.save(folder.path, overwrite=True)
    folder.rewind("chain", -1)
    nuts = cast(Nuts, posterior.method)
    for chain, e_bfmi in enumerate(nuts.e_bfmi):
        means = {name: nuts.stats[name][chain].mean() for name in ("step_size", "accept", "steps")}
        divergences = nuts.stats["diverging"][chain].sum()
        folder.log({"chain": chain, **means, "divergences": divergences, "e_bfmi": e_bfmi})
    if not posterior.interrupted:
        with replacing(folder / "summary.csv") as partial:
            result.to_csv(partial)
        result.plot_trace().write(folder / "trace.png")
        result.plot_forest().write(folder / "forest.png")
        if nuts.divergences:
            with suppress(InputError):  # there may be only one scalar
                result.plot_pairs().write(folder / "pairs.png")


def profile_config(source: object, config: Config) -> dict[str, Any]:
    tables = config.model_dump(mode="json", include={"seed", "model", "data"}, exclude_none=True)
    return {"task": "profile", **tables}


TASK = Task(
    Config,
    run,
    load,
    gradcheck_targets,
    saved_as="posterior.json",
    profile_config=profile_config,
    resumable=RESUMABLE,
)
