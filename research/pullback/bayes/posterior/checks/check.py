"""Runs each check in turn. One that does not apply to a model says why, and the others go on."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from pullback.bayes.posterior.checks import computation, predictive, priors
from pullback.bayes.posterior.checks.calibration import calibration
from pullback.bayes.posterior.checks.report import Check, Section
from pullback.bayes.posterior.checks.responses import Response, draw_count, replicated
from pullback.bayes.posterior.draws import Sites
from pullback.bayes.posterior.fitted import Drawn, Fitted
from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.bayes.posterior.loo.estimate import loo
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.nuts_run import NutsRun
from pullback.bayes.posterior.refit import affordable
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.errors import InputError, nearest

CALIBRATION_REFITS, FEWEST_REFITS = 200, 10


class _Checks:
    """What several checks share is computed once, by the first that needs it."""

    def __init__(
        self, run: NutsRun, fitted: Fitted, sites: Sites, seed: int, progress: bool
    ) -> None:
        self.run, self.fitted, self.sites = run, fitted, sites
        self.seed, self.progress, self.rng = seed, progress, np.random.default_rng(seed)

    @functools.cached_property
    def observations(self) -> Observations:
        return Observations(self.fitted, self.sites)

    @functools.cached_property
    def prior(self) -> Drawn:
        model = self.fitted.model
        return Simulator(model, model.names("latent", "observed"))({}, draw_count(model), self.rng)

    @functools.cached_property
    def replicates(self) -> tuple[list[Response], Drawn]:
        return replicated(self.observations, self.rng)

    @functools.cached_property
    def elpd(self) -> Elpd:
        return loo(self.fitted, self.sites, 0, self.seed, self.progress)

    def prior_predictive(self) -> Section:
        return predictive.prior_predictive(self.observations, self.prior)

    def posterior_predictive(self) -> Section:
        (found, given), elpd = self.replicates, self.elpd
        pits = predictive.loo_pit(self.observations, found, given, elpd, self.rng)
        return predictive.posterior_predictive(found, pits)

    def rows(self) -> Section:
        found: list[Response] = []
        with contextlib.suppress(InputError):
            found = self.replicates[0]
        return predictive.rows(self.elpd, found)

    def sensitivity(self, top: list[str], names: list[str]) -> Section:
        prior, may_refit, labels = None, affordable(self.run) > 0, self.run.labels
        with contextlib.suppress(InputError):
            prior = self.prior
        return priors.sensitivity(self.fitted, top, names, labels, prior, may_refit, self.seed)


def check(
    run: NutsRun,
    fitted: Fitted,
    warnings: list[str],
    calibrate: int,
    parameters: Sites,
    sites: Sites,
    seed: int,
    progress: bool,
) -> Check:
    check_seed(seed)
    refits = CALIBRATION_REFITS if calibrate is True else calibrate
    if refits:
        check_count("calibrate", refits, FEWEST_REFITS)
    if sites is not None:
        fitted.likelihood_sites(sites)
    own, top = _Checks(run, fitted, sites, seed, progress), priors.top_level(fitted)
    names = [parameters] if isinstance(parameters, str) else list(parameters or top)
    known = run.draws if fitted.reported else fitted.latent
    for name in names:
        if name not in known:
            raise InputError(f"parameters: {name!r} is not one.{nearest(str(name), known)}")
    sections = {
        "sampler": computation.sampler(run, warnings),
        "density": _or_skipped(lambda: computation.density(run, fitted)),
        "prior predictive": _or_skipped(own.prior_predictive),
        "posterior predictive": _or_skipped(own.posterior_predictive),
        "rows": _or_skipped(own.rows),
        "prior sensitivity": _or_skipped(lambda: own.sensitivity(top, names)),
    }
    if refits:
        sections["calibration"] = calibration(fitted, refits, names, run.labels, seed, progress)
    return Check(sections)


def _or_skipped(section: Callable[[], Section]) -> Section:
    try:
        return section()
    except InputError as error:
        return Section(str(error), skipped=True)
