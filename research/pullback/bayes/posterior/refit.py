"""A fitted model sampled again with a change: rows left out, other data or weaker priors."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpyro.handlers import substitute
from numpyro.primitives import Messenger

from pullback.bayes.model.density import Density
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.handlers import Site
from pullback.bayes.posterior.fitted import Drawn, Fitted, evenly
from pullback.bayes.posterior.nuts_run import NutsRun
from pullback.ir.passes import Passes

Model = Callable[[], Any]

MOST_REFITS, REFIT_SECONDS = 10, 30.0


class _Changed(Messenger):
    """Applies each named sample site's change to its message."""

    def __init__(self, model: Model, changes: Mapping[str, Callable[[Site], None]]) -> None:
        super().__init__(model)
        self._changes = changes

    def process_message(self, message: Site) -> None:
        if message["type"] == "sample" and message["name"] in self._changes:
            self._changes[message["name"]](message)


def without(fitted: Fitted, left_out: Mapping[str, np.ndarray]) -> Model:
    """The model with these elements of its sites masked. A group with no rows left stays in it."""

    def mask(elements: np.ndarray, message: Site) -> None:
        shape = fitted.model.sites[message["name"]].batch_shape
        kept = ~np.isin(np.arange(math.prod(shape)), elements).reshape(shape)
        message["fn"] = message["fn"].mask(kept)

    changes = {name: functools.partial(mask, elements) for name, elements in left_out.items()}
    return _Changed(fitted.model.model, changes)


def with_data(fitted: Fitted, data: Drawn) -> Model:
    return substitute(fitted.model.model, data)


def with_power(fitted: Fitted, sites: list[str], power: float) -> Model:
    """The model with these sites' densities raised to a power."""

    def scale(message: Site) -> None:
        message["scale"] = power * (1.0 if message["scale"] is None else message["scale"])

    return _Changed(fitted.model.model, dict.fromkeys(sites, scale))


def refit(fitted: Fitted, model: Model, seed: int, nearby: bool = True, **changes: Any) -> NutsRun:
    """Draws of `model`'s latent sites, by the fit's sampler with some `changes` of settings.

    Chains of a `nearby` model start at the fit's draws, so that they find the same mode.
    """
    density = Density(TracedModel(model, (), {}, fitted.density.source.precision), Passes())
    settings, init = fitted.settings.model_copy(update=changes), None
    if nearby:
        starts = evenly(fitted.latent, settings.chains)
        init = [
            {name: starts[name][chain % len(starts[name])] for name in density.sites}
            for chain in range(settings.chains)
        ]
    run = fitted.sampler(density, settings, seed, list(fitted.latent), init, progress=False)
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def affordable(run: NutsRun) -> int:
    """The refits that are made unasked, judged by the time that the run itself took."""
    return min(MOST_REFITS, int(REFIT_SECONDS / (run.seconds.get("total") or REFIT_SECONDS)))
