"""The rows that stand out: those that the model predicts worst, and those that move it most."""

import math

import numpy as np
import pandas as pd

from pullback.bayes.posterior.checks.predictive import Replicated
from pullback.bayes.posterior.checks.report import Drawing, Finding, Section
from pullback.bayes.posterior.draws import evenly
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.loo.blocks import left_out, over_rows
from pullback.bayes.posterior.loo.observations import Observations
from pullback.display.blocks import Table
from pullback.display.progress import progress as progress_bar
from pullback.errors import InputError

SHOWN = 4
MOST_ROWS, SCREENING_DRAWS = 2000, 64
MOST_HIGH_K = 0.05  # the share of rows beyond which LOO-PIT is not to be trusted


class Influence:
    """The `elpd` and Pareto `k` of some `rows`: all, unless there are over `MOST_ROWS`.

    k is high only where a row's log likelihood varies much between draws. So a few draws go through
    all of long data, to find the rows where it varies most, and those where it is lowest.
    """

    def __init__(self, observations: Observations, progress: bool) -> None:
        fitted, self.observations = observations.fitted, observations
        if (draws := math.prod(fitted.shape)) < psis.MIN_DRAWS:
            raise InputError(f"This needs {psis.MIN_DRAWS} draws, and there are {draws}.")
        self.rows, self.k_limit = np.arange(len(observations)), psis.k_limit(draws)
        if len(self.rows) > MOST_ROWS:
            self.rows = self._screened(progress)
        self.elpd, in_sample, self.k = left_out(observations, self.rows)
        self.limits = psis.row_limits(self.k_limit, in_sample - self.elpd)

    @property
    def is_rough(self) -> bool:
        high = int(np.sum(self.k > self.k_limit))
        return high > MOST_HIGH_K * min(len(self.observations), 5 * MOST_ROWS)

    def _screened(self, progress: bool) -> np.ndarray:
        observations, rows = self.observations, self.rows
        draws = evenly(observations.fitted.latent, SCREENING_DRAWS)
        moments = np.empty((2, len(rows)))
        blocks = over_rows(observations, rows, lambda _, t: (-t.var(axis=1), t.mean(axis=1)), draws)
        with progress_bar("rows", len(rows), progress) as bar:
            for span, found in blocks:
                moments[:, span] = found
                bar.update(span.stop)
        order = np.argsort(np.nan_to_num(moments, nan=-np.inf), axis=1)
        return np.union1d(order[0, : MOST_ROWS // 2], order[1, : MOST_ROWS // 20])


def standing_out(influence: Influence, found: list[Replicated]) -> Section:
    observations, findings = influence.observations, []
    data, predicted, excess, elpd, k = np.full((5, len(observations)), np.nan)
    elpd[influence.rows], k[influence.rows] = influence.elpd, influence.k
    for each in found:
        if not ((response := each.response).is_multivariate or response.is_latent):
            data[response.rows], excess[response.rows] = response.data, each.excess
            predicted[response.rows] = np.nan if response.kind == "categorical" else each.predicted

    def listed(numbers: np.ndarray) -> str:
        names = "; ".join(map(observations.name, numbers[:SHOWN]))
        return names + (f"; and {len(numbers) - SHOWN:,} more" if len(numbers) > SHOWN else "")

    outliers = np.argsort(-excess)[: np.sum(excess > 1)]
    if len(outliers):
        text = (
            f"Far outside what the model predicts: {listed(outliers)}. Look for errors in the "
            "data. If there are none, use a family with heavier tails."
        )
        findings.append(Finding(text))
    by_k = np.argsort(-k, kind="stable")
    if (is_high := influence.k > influence.limits).any():
        high = by_k[np.isin(by_k, influence.rows[is_high])]
        text = (
            f"Highly influential: {listed(high)} (Pareto k over "
            f"{influence.limits[is_high].min():.2f}). Check these values. "
            "loo() corrects for a high k."
        )
        findings.append(Finding(text, problem=False))
    chosen = list(dict.fromkeys([*outliers[:SHOWN], *np.argsort(elpd)[:SHOWN], *by_k[:SHOWN]]))
    columns = {"elpd": elpd, "pareto_k": k, "observed": data, "predicted": predicted}
    index = pd.Index(list(map(observations.name, chosen)), name="observation")
    table = pd.DataFrame({name: values[chosen] for name, values in columns.items()}, index)
    summary = (
        f"Of {len(observations):,} observations, those predicted worst when left out (lowest elpd) "
        "and those that move the fit most (highest Pareto k)."
    )
    if len(influence.rows) < len(observations):
        summary += (
            f" k is computed for the {len(influence.rows):,} that are likeliest to stand out."
        )
    formats = {"elpd": ".1f", "pareto_k": ".2f"}
    spreads = dict.fromkeys(("observed", "predicted"), np.abs(data - predicted)[chosen])
    shown = Table(table.dropna(axis=1, how="all"), "", formats, True, spreads)
    plot = Drawing("rows", (influence.elpd, influence.k, influence.k_limit, is_high))
    return Section(summary, findings, shown, plot)
