"""`fit`: a mixed model from a formula and a table."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import FitSettings, check_seed
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.regression.build import Specification
from pullback.regression.prior_draws import PriorDraws, from_prior
from pullback.regression.prior_widening import with_defaults_tested
from pullback.regression.resolution import coarse_smooths
from pullback.regression.result import Fit, own_table
from pullback.settings import validated


def fit(
    formula: str,
    table: pd.DataFrame | str | os.PathLike[str],
    family: str = "gaussian",
    seed: int = 0,
    *,
    link: str | None = None,
    priors: Mapping[str, str] | None = None,
    data2: Mapping[str, Any] | None = None,
    sample_prior: Literal["no", "only"] = "no",
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    **sampler: Any,
) -> Fit:
    """Sample the model of a formula such as `y | weights(w) ~ s(x) + (1 | g); sigma ~ x`.

    Formulas, families and links have the names and meanings of lme4 and brms. A default prior that
    overrules the data is widened, and a note says so.

    Args:
        formula: The response and its terms. Other parameters' formulas follow a semicolon.
        table: A DataFrame, or the path of a table. Rows that lack a used value are dropped.
        family: The response's distribution, such as `"student"`, `"bernoulli"`, `"binomial"`,
            `"poisson"`, `"negative_binomial"`, `"gamma"`, `"beta"` or `"cumulative"`.
        seed: The random seed.
        link: The link function, if not the family's default.
        priors: Replacements for the defaults, by name and in the data's units:
            `{"x": "normal(0, 1)", "sd": "half_normal(2)"}`.
        data2: The matrix of each `gr(g, cov=A)`, as a DataFrame or a file with a column for each
            level.
        sample_prior: With `"only"` the draws come from the priors alone, so that the summary,
            predictions and plots show what those imply.
        progress: Show a bar, if the run lasts long enough.
        checkpoint: A folder that keeps the run as it goes, as for `sample`.
        **sampler: The options of `sample`: chains, warmup, draws, thin, target_accept, max_depth,
            metric, reparameterize, engine, threads, ess and max_draws.

    Returns:
        The fit, with its `summary`, predictions and checks.

    Examples:
        >>> pb.fit("log_radon ~ floor + (1 | county)", homes, "student").summary()
    """
    settings = validated(FitSettings, sampler, "fit")
    check_seed(seed)
    if sample_prior not in ("no", "only"):
        raise InputError(
            f'sample_prior is "no" or "only", not {sample_prior!r}. `hypothesis` draws from the '
            "priors by itself when it needs them."
        )
    spec = Specification(formula, own_table(table), family, priors, link, data2=data2)
    for note in spec.notes if progress else ():
        notify(note)
    if sample_prior == "only":
        result = _as_fit(spec, from_prior(spec, (settings.chains, settings.draws), seed))
    else:
        result = solve(spec, settings, seed, progress, checkpoint)
    result.posterior.announce()
    return result


def solve(
    spec: Specification,
    settings: FitSettings,
    seed: int,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    """Sample a formula's model. It leaves reporting the warnings to the caller."""
    levels = [len(group.levels) for group in spec.layout.groups]
    settings = settings.for_groups(min(levels, default=0))
    posterior = run_sampler(spec.density, settings, seed, None, spec.start, progress, checkpoint)
    return _as_fit(*with_defaults_tested(spec, posterior, settings, seed, progress, checkpoint))


def _as_fit(spec: Specification, posterior: Posterior) -> Fit:
    """From the draws of the model's own sites."""
    latent = spec.without_effects(posterior.draws)
    posterior.draws = spec.in_user_units(posterior.draws)
    posterior.method.notes = [*spec.notes, *map(spec.in_user_terms, posterior.notes)]
    posterior.method.derived += [name for effect in spec.effects for name in effect.derived()]
    posterior.method.warnings += spec.doubts(posterior.draws)
    if not isinstance(posterior.method, PriorDraws):
        posterior.method.warnings += coarse_smooths(spec, posterior.draws)
    return Fit(posterior, spec.layout, latent).with_model(lambda: (spec, latent))
