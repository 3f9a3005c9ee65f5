"""`fit`: a mixed model from a formula and a table."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.model.density import lower
from pullback.bayes.posterior.advice import announce
from pullback.bayes.posterior.fitted import fingerprint
from pullback.bayes.sampler_settings import FitSettings, check_seed
from pullback.data.tables.table import read_table
from pullback.display.progress import notify
from pullback.regression.build import Problem
from pullback.regression.result import Fit
from pullback.settings import validated

MOST_LATENT_CELLS = 1 << 23  # a larger fit keeps its effects only once; see `attach.fitted`


def fit(
    formula: str,
    table: pd.DataFrame | str | os.PathLike[str],
    family: str = "gaussian",
    seed: int = 0,
    *,
    link: str | None = None,
    priors: Mapping[str, str] | None = None,
    progress: bool = True,
    **sampler: Any,
) -> Fit:
    """Sample the model of a formula such as `y | weights(w) ~ s(x) + (1 | g); sigma ~ x`.

    Formulas, families and links have the names and meanings of lme4 and brms. `priors` replaces
    defaults by name, in the data's units: `{"x": "normal(0, 1)", "sd": "half_normal(2)"}`. The
    other keywords are those of `sample`: chains, warmup, draws, thin, target_accept, max_depth,
    metric, reparameterize, engine and threads.
    """
    settings = validated(FitSettings, sampler, "fit")
    check_seed(seed)
    problem = Problem(formula, read_table(table), family, priors, link)
    for note in problem.notes if progress else ():
        notify(note)
    result = solve(problem, settings, seed, progress)
    announce(result.posterior)
    return result


def solve(problem: Problem, settings: FitSettings, seed: int, progress: bool = True) -> Fit:
    """Lower and sample a problem. It leaves reporting the warnings to the caller."""
    density = lower(problem.model)
    levels = [g.levels for own in problem.model.predictors.values() for g in own.groupings]
    settings = settings.for_groups(min(levels, default=0))
    small = density.size * settings.chains * settings.draws <= MOST_LATENT_CELLS
    kept = list(density.sites) if small else []
    sites = list(dict.fromkeys(problem.sites + kept))
    posterior = run_sampler(density, settings, seed, sites, progress=progress)
    latent = {name: posterior.draws[name].copy() for name in kept}
    posterior.draws = problem.in_user_units(posterior.draws)
    posterior.notes = [*problem.notes, *map(problem.in_user_terms, posterior.notes)]
    posterior.fingerprint = fingerprint(density)
    return Fit(posterior, problem.layout, latent).linked(lambda: (problem, density))
