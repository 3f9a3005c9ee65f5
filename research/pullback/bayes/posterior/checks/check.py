"""Runs each check in turn. One that does not apply to a model says why, and the others go on."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from pullback.bayes.posterior.checks import computation, predictive, priors
from pullback.bayes.posterior.checks.calibration import calibration
from pullback.bayes.posterior.checks.report import Check, Section
from pullback.bayes.posterior.checks.responses import Response, draw_count, replicated
from pullback.bayes.posterior.draws import Draws, Labels, Sites, evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.bayes.posterior.loo.estimate import loo
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.predictive.prior import prior_simulator
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.errors import InputError, nearest

CALIBRATION_REFITS, FEWEST_REFITS = 200, 10


class Checks:
    """What several checks share is computed once, by the first that needs it."""

    def __init__(
        self, fitted: Fitted, labels: Labels, sites: Sites, seed: int, progress: bool
    ) -> None:
        check_seed(seed)
        if sites is not None:
            fitted.likelihood_sites(sites)
        self.fitted, self.labels, self.sites = fitted, labels, sites
        self.seed, self.progress, self.rng = seed, progress, np.random.default_rng(seed)

    def run(self, warnings: list[str], calibrate: int, parameters: Sites) -> Check:
        """See `Posterior.check`. The `warnings` are the posterior's."""
        fitted, refits = self.fitted, CALIBRATION_REFITS if calibrate is True else calibrate
        if refits:
            check_count("calibrate", refits, FEWEST_REFITS)
        top, known = priors.top_level(fitted), fitted.parameters(evenly(fitted.latent, 1))
        names = [parameters] if isinstance(parameters, str) else list(parameters or top)
        for name in names:
            if name not in known:
                raise InputError(f"parameters: {name!r} is not one.{nearest(str(name), known)}")
        sections = {
            "sampler": computation.sampler(fitted.method, warnings),
            "density": _or_skipped(lambda: computation.density(fitted)),
            "prior predictive": _or_skipped(self.prior_predictive),
            "posterior predictive": _or_skipped(self.posterior_predictive),
            "rows": _or_skipped(self.rows),
            "prior sensitivity": _or_skipped(lambda: self.sensitivity(top, names)),
        }
        if refits:
            sections["calibration"] = calibration(
                fitted, refits, names, self.labels, self.seed, self.progress
            )
        return Check(sections)

    @functools.cached_property
    def observations(self) -> Observations:
        return Observations(self.fitted, self.sites)

    @functools.cached_property
    def prior(self) -> Draws:
        model = self.fitted.model
        return prior_simulator(model)({}, draw_count(model), self.rng)

    @functools.cached_property
    def replicates(self) -> tuple[list[Response], Draws]:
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
        prior = None
        with contextlib.suppress(InputError):
            prior = self.prior
        return priors.sensitivity(self.fitted, top, names, self.labels, prior, self.seed)


def _or_skipped(section: Callable[[], Section]) -> Section:
    try:
        return section()
    except InputError as error:
        return Section(str(error), skipped=True)
