"""Runs each check in turn. One that does not apply to a model says why, and the others go on."""

import contextlib
import functools
import math
from collections.abc import Callable

from pullback.bayes.posterior.checks import computation, predictive, priors
from pullback.bayes.posterior.checks.report import Check, Section
from pullback.bayes.posterior.checks.responses import Responses, draw_count
from pullback.bayes.posterior.checks.rows import Influence, standing_out
from pullback.bayes.posterior.draws import Draws, Labels, Sites, evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.streams import stream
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
        self.seed, self.progress, self.rng = seed, progress, stream("check", seed)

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
            from pullback.bayes.posterior.checks.calibration import calibration

            sections["calibration"] = calibration(
                fitted, refits, names, self.labels, self.seed, self.progress
            )
        return Check(sections)

    @functools.cached_property
    def observations(self) -> Observations:
        return Observations(self.fitted, self.sites)

    @functools.cached_property
    def responses(self) -> Responses:
        return Responses(self.observations)

    @functools.cached_property
    def prior(self) -> Draws:
        """Of the latent sites."""
        model, names = self.fitted.model, self.fitted.model.names("latent")
        count = draw_count(sum(math.prod(model.sites[name].shape) for name in names))
        return Simulator(model.joint, names)({}, count, self.rng)

    @functools.cached_property
    def replicated(self) -> list[predictive.Replicated]:
        return predictive.replicated(self.responses, self.fitted.latent, self.rng, self.progress)

    @functools.cached_property
    def influence(self) -> Influence:
        return Influence(self.observations, self.progress)

    def prior_predictive(self) -> Section:
        observations = self.observations
        in_rows = {part for parts in observations.parts.values() for part in parts[1:]}
        if not in_rows.issuperset(self.fitted.model.names("factor")):
            raise InputError("Draws from the prior would ignore the model's factors.")
        return predictive.prior_predictive(
            self.responses, self.prior, self.fitted.latent, self.rng, self.progress
        )

    def posterior_predictive(self) -> Section:
        found, rough = self.replicated, True
        with contextlib.suppress(InputError):
            rough = self.influence.is_rough
        return predictive.posterior_predictive(found, self.responses.unlike, rough)

    def rows(self) -> Section:
        found: list[predictive.Replicated] = []
        with contextlib.suppress(InputError):
            found = self.replicated
        return standing_out(self.influence, found)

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
