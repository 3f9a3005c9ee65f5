"""Prior and posterior predictive checks, and the rows that stand out."""

import functools

import numpy as np
import pandas as pd
from scipy.special import kolmogi

from pullback.bayes.posterior.checks import plots, statistics
from pullback.bayes.posterior.checks.report import Finding, Section
from pullback.bayes.posterior.checks.responses import Response, responses
from pullback.bayes.posterior.checks.statistics import MAX_P, Statistic
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.bayes.posterior.loo.observations import Observations
from pullback.display.blocks import Table
from pullback.errors import InputError

SHOWN_SITES, SHOWN_ROWS = 4, 4
VAGUE = 1000  # times the data's spread
MIN_PIT_GAP = 0.05  # a smaller one is seen on long data, and matters little
MOST_HIGH_K = 0.05  # the share of rows beyond which LOO-PIT is not to be trusted


def prior_predictive(observations: Observations, prior: Draws) -> Section:
    if observations.fitted.model.names("factor"):
        raise InputError("Draws from the prior would ignore the model's factors.")
    found, findings, shown = responses(observations, prior, {}), [], {}
    for response in found:
        own = shown[response.name] = statistics.of_prior(response)
        findings += [
            Finding(
                f"The priors all but rule out the data. {_described(response, each)} {each.advice}"
            )
            for each in own
            if each.advice
        ][:1]
        reach = np.median(np.abs(np.nan_to_num(response.drawn[:, :100]) - response.data.mean()))
        if response.kind != "binary" and reach > VAGUE * response.data.std() > 0:
            text = (
                f"The priors expect {response.name} to be {reach / response.data.std():.0e} times "
                "as spread out as it is. Tighter ones would be more plausible."
            )
            findings.append(Finding(text, problem=False))
    summary = f"The data beside {len(found[0].drawn):,} data sets drawn from the priors."
    return Section(summary, findings, _table(shown), functools.partial(plots.prior, found))


def posterior_predictive(found: list[Response], pits: dict[str, np.ndarray]) -> Section:
    findings, shown = [], {}
    for response in found:
        own = shown[response.name] = statistics.of_residuals(response)
        own += statistics.of_values(response)
        first: dict[str, Statistic] = {}  # one finding for each remedy
        for each in own:
            if advice := each.advice:
                first.setdefault(advice, each)
        findings += [Finding(f"{_described(response, s)} {advice}") for advice, s in first.items()]
        if not first and response.name in pits:
            findings += _on_pit(response.name, pits[response.name])
    summary = (
        f"The data beside {len(found[0].drawn):,} replicates. p is the share of replicates with a "
        "higher value."
    )
    return Section(summary, findings, _table(shown), functools.partial(plots.fit, found, pits))


def loo_pit(
    observations: Observations,
    found: list[Response],
    given: Draws,
    elpd: Elpd,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Each value's place in its leave-one-out prediction, which is uniform under the right model.

    The weights are truncated (Ionides 2008), and ties are broken at random.
    """
    fitted, pits = observations.fitted, {}
    for response in found:
        rough = np.mean(elpd.pareto_k[response.rows] > elpd.k_limit) > MOST_HIGH_K
        if rough or response.is_multivariate or fitted.density.source.summed:
            continue
        terms = np.vstack(list(observations.pieces(response.rows, given))).T
        weights = np.exp(terms.min(axis=0) - terms)
        np.minimum(weights, weights.mean(axis=0) * np.sqrt(len(weights)), out=weights)
        below, level = (
            np.einsum("ij,ij->j", weights, side(response.drawn, response.data))
            for side in (np.less, np.equal)
        )
        pits[response.name] = (below + rng.random(len(level)) * level) / weights.sum(axis=0)
    return pits


def _on_pit(name: str, pit: np.ndarray) -> list[Finding]:
    gap = np.abs(np.sort(pit) - (np.arange(len(pit)) + 0.5) / len(pit)).max()
    if gap <= max(MIN_PIT_GAP, kolmogi(MAX_P) / np.sqrt(len(pit))):
        return []
    text = (
        f"Leave-one-out predictions of {name} have the wrong shape: their 50% intervals hold "
        f"{np.mean(np.abs(pit - 0.5) < 0.25):.0%} of the data, and {np.mean(pit < 0.5):.0%} lie "
        "below their medians. Try a family with other tails or skew, or model the scale."
    )
    return [Finding(text)]


def rows(elpd: Elpd, found: list[Response]) -> Section:
    """An outlier has a residual that the largest of a whole replicate hardly ever reaches."""
    count, findings = len(elpd.names), []
    table = elpd.to_frame()[["elpd", "pareto_k"]]
    data, predicted, excess = np.full((3, count), np.nan)
    for response in found:
        if response.is_multivariate:
            continue
        data[response.rows] = response.data
        if response.kind != "categorical":
            predicted[response.rows] = response.centres.mean(axis=0)
        if response.kind in ("count", "continuous"):
            limit = np.quantile(np.abs(response.residuals(response.drawn)).max(axis=1), 1 - MAX_P)
            sizes = np.abs(response.residuals(response.data[None]).mean(axis=0))
            excess[response.rows] = sizes / max(limit, 1.0)
    outliers = np.argsort(-excess)[: np.sum(excess > 1)]
    if len(outliers):
        text = (
            f"Far outside what the model predicts: {_listed(elpd, outliers)}. Look for errors in "
            "the data. If there are none, use a family with heavier tails."
        )
        findings.append(Finding(text))
    by_k = np.argsort(-elpd.pareto_k, kind="stable")
    if len(elpd.unreliable):
        text = (
            f"The fit leans heavily on {_listed(elpd, by_k[: len(elpd.unreliable)])} (Pareto k "
            f"over {elpd.k_limit:.2f}). Make sure of these values. loo() refits without them."
        )
        findings.append(Finding(text, problem=False))
    chosen = [*outliers[:SHOWN_ROWS], *np.argsort(elpd.pointwise)[:SHOWN_ROWS], *by_k[:SHOWN_ROWS]]
    table = table.assign(observed=data, predicted=predicted).iloc[list(dict.fromkeys(chosen))]
    summary = (
        f"Of {count:,} observations, those predicted worst when left out (lowest elpd) and those "
        "that move the fit most (highest Pareto k)."
    )
    shown = Table(table.dropna(axis=1, how="all"), "", {"elpd": ".1f", "pareto_k": ".2f"}, True)
    return Section(summary, findings, shown, functools.partial(plots.rows, elpd))


def _listed(elpd: Elpd, numbers: np.ndarray) -> str:
    names = "; ".join(elpd.names[row] for row in numbers[:SHOWN_ROWS])
    return names + (
        f"; and {len(numbers) - SHOWN_ROWS:,} more" if len(numbers) > SHOWN_ROWS else ""
    )


def _figures(each: Statistic) -> tuple[float, float, float]:
    low, high = np.quantile(np.nan_to_num(each.drawn), [0.05, 0.95], method="nearest")
    return float(np.median(each.observed)), low, high


def _described(response: Response, each: Statistic) -> str:
    text = "The {} of {} is {:.3g}, where the model expects {:.3g} to {:.3g}."
    return text.format(each.name, response.name, *_figures(each))


def _table(shown: dict[str, list[Statistic]]) -> Table:
    """Of many sites, those with findings come first."""
    names = sorted(shown, key=lambda name: not any(each.advice for each in shown[name]))
    rows = [(n, s.name, *_figures(s), s.p) for n in names[:SHOWN_SITES] for s in shown[n]]
    frame = pd.DataFrame(rows, columns=["site", "statistic", "observed", "q5", "q95", "p"])
    return Table(frame if len(shown) > 1 else frame.drop(columns="site"), formats={"p": ".3f"})
