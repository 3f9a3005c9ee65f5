"""Simulation-based calibration (Talts et al., arXiv 1804.06788), on the fit's own design.

Parameters and data are drawn from the prior, and the model is fitted to those data. If the draws
are right, the rank of each true value among them is uniform.
"""

from contextlib import closing

import numpy as np
import pandas as pd

from pullback.bayes.model.density import Density
from pullback.bayes.posterior.checks import workers
from pullback.bayes.posterior.checks.priors import scalars_of
from pullback.bayes.posterior.checks.report import Drawing, Finding, Section
from pullback.bayes.posterior.draws import Draws, Labels, evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.method import CALIBRATION_DRAWS, Method
from pullback.bayes.posterior.refit import refit, with_data
from pullback.bayes.predictive.prior import prior_simulator
from pullback.bayes.streams import stream
from pullback.display.blocks import Table
from pullback.display.progress import progress as progress_bar
from pullback.errors import InputError

FALSE_ALARMS = 0.005  # over all the parameters
MOST_FAILED, SHOWN = 0.05, 8


class _Refits:
    """What a worker needs of the fit. Its draws stay behind."""

    def __init__(self, method: Method, density: Density, seed: int) -> None:
        self._fitted, self._seed = Fitted(method, lambda: density, {}), seed
        self.prior = prior_simulator(density.source)

    def __call__(self, task: tuple[int, np.random.Generator]) -> tuple[Draws, bool] | str:
        """The true values followed by the draws, and whether the chain diverged; or an error."""
        fitted, (number, stream) = self._fitted, task
        try:
            truth = self.prior({}, 1, stream)
            data = {name: truth[name][0] for name in fitted.model.names("observed")}
            again = refit(fitted, with_data(fitted.model, data), self._seed + number, "calibration")
        except InputError as error:
            return str(error)
        draws = evenly(again.latent, CALIBRATION_DRAWS)
        joined = {name: np.concatenate([truth[name], draws[name]]) for name in draws}
        return joined, bool(again.method.diverging.any())

    def __reduce__(self) -> tuple[object, ...]:
        return _Refits, (self._fitted.method, self._fitted.density, self._seed)


def calibration(
    fitted: Fitted, count: int, names: list[str], labels: Labels, seed: int, progress: bool
) -> Section:
    model, rng = fitted.model, stream("calibration", seed)
    if model.names("factor") or not model.names("observed"):
        raise InputError("Calibration needs a model with observed sites and no factor.")
    if not all(site.replicable for site in model.sites.values()):
        raise InputError("The data are censored or weighted, and the model's draws are not.")
    refits = _Refits(fitted.method, fitted.density, seed)
    refits.prior({}, 1, rng)  # a prior that cannot be drawn from is no failed refit
    results = workers.in_order(refits, list(enumerate(rng.spawn(count))))
    runs, failures, diverged = list[Draws](), [], 0
    with progress_bar("calibrating", count, progress) as bar, closing(results):
        for done, result in enumerate(results, 1):
            if isinstance(result, str):
                failures.append(result)
            else:
                runs.append(result[0])
                diverged += result[1]
            bar.update(done)
    if len(runs) < count / 2:
        raise InputError(f"Most data sets from the prior cannot be fitted: {failures[0]}")
    joined = {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
    values = scalars_of(fitted, joined, names, labels)
    values = values.loc[:, values.std() > 0]
    stacked = values.to_numpy().reshape(len(runs), -1, values.shape[1])
    below, level = (side(stacked, stacked[:, :1]).sum(axis=1) for side in (np.less, np.equal))
    places = pd.DataFrame((below + rng.random(level.shape) * level) / stacked.shape[1])
    section = judged(places.set_axis(values.columns, axis=1))
    section.summary += f" {diverged:,} had a divergence."
    if failures:
        text = (
            f"{len(failures):,} data sets from the prior could not be fitted, and are left out. "
            f"Tighten the priors. The first failed with: {failures[0]}"
        )
        section.findings.append(Finding(text, problem=len(failures) > MOST_FAILED * count))
    return section


def judged(places: pd.DataFrame) -> Section:
    """`places` are ranks as shares. One test sees a bias in them, and one a wrong width."""
    from scipy.stats import kstest

    tests = [kstest(v, "uniform", axis=0).pvalue for v in (places, 2 * np.abs(places - 0.5))]
    table = pd.DataFrame(
        {
            "mean_rank": places.mean(),
            "in_50%": (np.abs(places - 0.5) < 0.25).mean(),
            "in_90%": (np.abs(places - 0.5) < 0.45).mean(),
            "p": np.minimum(1, 2 * np.minimum(*tests)),
        }
    )
    table = table.sort_values("p").rename_axis("parameter")
    findings = [
        Finding(
            f"The draws of {name} are not calibrated: {row['mean_rank']:.0%} of them lie below the "
            f"truth, and their 90% intervals hold it {row['in_90%']:.0%} of the time. Raise "
            "target_accept, tighten vague priors or reparameterise, and check that each "
            "distribution's sample agrees with its log_prob."
        )
        for name, row in table[table["p"] < FALSE_ALARMS / len(table)].head(SHOWN).iterrows()
    ]
    summary = f"The ranks of the true values in {len(places):,} refits to data from the prior."
    formats = {"mean_rank": ".0%", "in_50%": ".0%", "in_90%": ".0%", "p": ".3f"}
    shown = table.head(SHOWN)
    plot = Drawing("ranks", (places[shown.index],))
    return Section(summary, findings, Table(shown, "", formats, index=True), plot)
