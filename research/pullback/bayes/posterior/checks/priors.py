"""What the posterior owes to its priors, by power-scaling (Kallioinen et al., arXiv 2107.14054).

Raising the top-level priors to a power a moves a mean at the rate cov(parameter, log prior) at
a = 1. In posterior standard deviations this is the `pull`. For normal distributions it is how far
the prior has moved the estimate, times the share of the precision that the data supply.
"""

import math

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtri

from pullback.bayes.posterior.checks.report import Finding, Section
from pullback.bayes.posterior.checks.statistics import MAX_P
from pullback.bayes.posterior.draws import Draws, Labels, Scalars, evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.refit import affordable, refit, with_power
from pullback.display.blocks import Table, format_value
from pullback.errors import InputError

DRAWS, MOST_SCALARS, SHOWN = 4000, 500, 8
MAX_PULL, MAX_SHARE = 0.75, 0.8
WEAK = 1e-5  # the power at which a prior lets the data speak
MANY, FEW_ROWS = 20, 0.1  # a latent variable has many elements, each of which bears on few rows


def top_level(fitted: Fitted) -> list[str]:
    """The continuous sites with a prior of their own, and not latent variables or groups' effects.

    A non-centred effect has a fixed distribution too. It is told by another site that switches it
    off: when that scale goes to zero, the likelihood stops depending on the effect.
    """
    model, pair = fitted.model, evenly(fitted.latent, 2)
    roots = [name for name in model.roots if not model.sites[name].discrete]
    data, first = model.names("observed", "factor"), {n: v[0] for n, v in pair.items()}
    roots = [name for name in roots if not (data and _is_local(fitted, name, data))]
    vectors = [name for name in roots if math.prod(model.sites[name].shape) > 1]
    offs: list[Draws] = [{}]
    for name in fitted.density.sites:
        positive = np.all(fitted.latent[name][:100] > 0)
        offs += [{name: first[name] * 1e-14}] if positive else []
        offs += [{name: first[name] - 30}] if first[name].size == 1 else []  # a log scale
    if not vectors or not data:
        return roots
    changes = [{}, *({name: pair[name][-1]} for name in vectors)]
    points = [first | change | off for off in offs for change in changes]
    stacked = {name: np.stack([point[name] for point in points]) for name in first}
    with np.errstate(invalid="ignore"):
        totals = sum(model.totals(data, stacked).values(), np.zeros(1)).reshape(len(offs), -1)
        moved = np.abs(totals[:, 1:] - totals[:, :1])
    # Not where the likelihood is so low that rounding hides the change, nor by the site itself.
    still = (moved < 1e-7 * moved[0]) & (1e-9 * np.abs(totals[:, :1]) < moved[0])
    still &= np.array([[name not in off for name in vectors] for off in offs])
    return [
        name for name in roots if name not in vectors or not still[:, vectors.index(name)].any()
    ]


def _is_local(fitted: Fitted, name: str, data: list[str]) -> bool:
    """As people's abilities are. Their distribution sets the model's scale, and is no belief."""
    if (size := fitted.latent[name][0].size) < MANY:
        return False
    draws = {site: values[[0, 0]] for site, values in fitted.latent.items()}
    draws[name][1].flat[size - 1] = fitted.latent[name][-1].flat[size - 1]
    terms = fitted.model.at("term", data, draws).values()
    return bool(np.concatenate([np.ravel(own[0] != own[1]) for own in terms]).mean() <= FEW_ROWS)


def scalars_of(fitted: Fitted, latent: Draws, names: list[str], labels: Labels) -> pd.DataFrame:
    """A column for each of the first scalars of these parameters, and a row for each draw."""
    reported = fitted.parameters(latent)
    scalars = Scalars({name: reported[name] for name in names}, labels)
    numbers = range(min(len(scalars), MOST_SCALARS))
    if not numbers:
        raise InputError("The model has no top-level parameter. Name some as `parameters`.")
    return pd.DataFrame(scalars.take(numbers)[:, 0].T, columns=scalars.labels(numbers))


def sensitivity(
    fitted: Fitted,
    top: list[str],
    names: list[str],
    labels: Labels,
    prior: Draws | None,
    seed: int,
) -> Section:
    """`prior` is None if it cannot be drawn from. A suspect prior costs one short refit."""
    latent = evenly(fitted.latent, DRAWS)
    terms = fitted.model.totals(top, latent)
    log_prior = sum(terms.values(), np.zeros(1))
    draws = scalars_of(fitted, latent, names, labels)
    draws = draws.loc[:, draws.std() > 0]
    table = pd.DataFrame({"mean": draws.mean(), "sd": draws.std()}).rename_axis("parameter")
    table["pull"], table["prior_share"] = _pull(draws.to_numpy(), log_prior), np.nan
    conflicts = pd.Series(dtype=float)
    if prior is not None:
        own = {name: prior[name] for name in latent}
        with np.errstate(all="ignore"):
            before = scalars_of(fitted, own, names, labels)[draws.columns]
        table["prior_share"] = _share(draws.to_numpy(), before.to_numpy())
        alone = draws
        suspects = [n for n in top if _is_suspect(latent[n], prior[n], terms[n])]
        if suspects and affordable(fitted.method):
            weak = refit(fitted, with_power(fitted.model, suspects, WEAK), seed, "prior").latent
            if _fits_better(fitted, suspects, weak):
                with np.errstate(all="ignore"):
                    alone = scalars_of(fitted, weak, names, labels)[draws.columns]
        conflicts = alone.median()[_apart(alone.to_numpy(), before.to_numpy())]
    findings = []
    for name, value in conflicts.head(SHOWN).items():
        ends = before[name].quantile([0.05, 0.95]).to_numpy()
        low, high, point = (format_value(v, ".3g", ends[1] - ends[0]) for v in (*ends, value))
        text = (
            f"The prior of {name} is at odds with the data. It expects {low} to {high}, and the "
            f"data point to about {point}. Check its units, then widen it or give it heavier tails."
        )
        findings.append(Finding(text))
    weight = np.fmax(table["pull"].abs() / MAX_PULL, table["prior_share"] / MAX_SHARE)
    table = table.iloc[np.argsort(-np.asarray(weight), kind="stable")]
    if sensitive := [n for n in table.index[: (weight > 1).sum()] if n not in conflicts.index]:
        text = (
            f"Sensitive to the priors: {', '.join(sensitive[:SHOWN])}"
            f"{', ...' if len(sensitive) > SHOWN else ''}. Make sure that the priors say what you "
            "believe, and see whether your conclusions hold under others."
        )
        findings.append(Finding(text, problem=False))
    summary = (
        "The parameters that owe most to the priors. pull is about how far doubling the priors' "
        "weight would move the mean, in sd. prior_share is posterior over prior variance."
    )
    formats = {"sd": ".3g", "pull": ".2f", "prior_share": ".0%"}
    shown = Table(table.head(SHOWN), "", formats, index=True, spreads={"mean": table["sd"]})
    return Section(summary, findings, shown)


def _pull(draws: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    centred = draws - draws.mean(axis=0)
    with np.errstate(all="ignore"):
        return np.mean(centred.T * (log_prior - log_prior.mean()), axis=1) / draws.std(axis=0)


def _share(draws: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """By quartiles, since a prior may have no variance."""
    with np.errstate(all="ignore"):
        after, before = (
            np.ptp(np.quantile(v, [0.25, 0.75], axis=0), axis=0) for v in (draws, prior)
        )
        return np.minimum(1, (after / before) ** 2)


def _is_suspect(draws: np.ndarray, prior: np.ndarray, log_prior: np.ndarray) -> bool:
    """Whether the prior holds some element, so that the posterior hides what the data say."""
    draws, prior = (v.reshape(len(v), -1)[:, :MOST_SCALARS] for v in (draws, prior))
    held = (np.abs(_pull(draws, log_prior)) > MAX_PULL) | (_share(draws, prior) > MAX_SHARE)
    return bool(np.ptp(log_prior) > 0 and held.any())


def _fits_better(fitted: Fitted, freed: list[str], weak: Draws) -> bool:
    """Whether the rest of the model gains more without these priors than chance would give it.

    If not, the draws have only drifted where the data say nothing, as along a scale that the priors
    alone fixed. Under right priors, twice the gain is about a chi-squared variable less its mean.
    """
    model = fitted.model
    rest = [name for name in model.names("latent", "observed", "factor") if name not in freed]
    after, before = (
        np.median(sum(model.totals(rest, evenly(draws, 100)).values(), np.zeros(1)))
        for draws in (weak, fitted.latent)
    )
    count = sum(math.prod(model.sites[name].shape) for name in freed)
    return bool(2 * (after - before) + count > chdtri(count, 0.01))


def _apart(draws: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """For each column, whether the two hardly overlap, by their moments and by their ranks."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.median(draws, axis=0) - np.median(prior, axis=0))
        far = gap > -ndtri(MAX_P / 2 / len(gap)) * np.hypot(draws.std(axis=0), prior.std(axis=0))
    for column in np.flatnonzero(far):
        share = np.sort(prior[:, column]).searchsorted(draws[:, column]).mean() / len(prior)
        far[column] = min(share, 1 - share) < MAX_P / 2
    return far
