"""A fitted model fitted again with a change: rows left out, other data or weaker priors.

Each change is made to the model's trace, so a refit owes nothing to the function's present state.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.model.replay import Found, Inputs, Statement, replay
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.posterior.advice import SamplingWarning
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.method import Method, Purpose, Refit
from pullback.errors import InputError
from pullback.ir.passes import Passes

MOST_REFITS, REFIT_SECONDS = 10, 30.0


def weighted(model: TracedModel, weights: Mapping[str, np.ndarray]) -> Density:
    """With these sites' terms multiplied. A weight of zero masks a row, and its group stays."""

    def times(name: str, term: Any) -> Any:
        masked = jnp.where(weights[name] == 0, 0.0, term)
        return masked if np.isin(weights[name], (0, 1)).all() else masked * weights[name]

    return _variant(model, terms=dict.fromkeys(weights, times))


def with_power(model: TracedModel, sites: list[str], power: float) -> Density:
    """With these sites' densities raised to a power."""
    return _variant(model, terms=dict.fromkeys(sites, lambda _, term: power * term))


def with_data(model: TracedModel, data: Draws) -> Density:
    return _variant(model, data=data)


def refit(fitted: Fitted, density: Density, seed: int, purpose: Purpose) -> Fitted:
    """A variant with draws by the fit's own method, which starts at the fit's if the data stay."""
    near = None if purpose == "calibration" else fitted.latent
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):
        posterior = fitted.method.refit(Refit(density, seed, purpose, near))
    if posterior.interrupted:
        raise KeyboardInterrupt
    return posterior.fitted  # type: ignore[no-any-return]


def affordable(method: Method, most: int = MOST_REFITS) -> int:
    """The refits that are made unasked, judged by the time that the first run took."""
    return min(most, int(REFIT_SECONDS / (method.seconds.get("total") or REFIT_SECONDS)))


def _variant(
    model: TracedModel,
    terms: Mapping[str, Callable[[str, Any], Any]] = {},
    data: Mapping[str, np.ndarray] = {},
) -> Density:
    """With some sites' `terms` changed, or their `data`, and without the deterministic sites."""
    sites = {name: site for name, site in model.sites.items() if site.role != "deterministic"}

    def visit(statement: Statement, _: Inputs) -> None:
        if (name := statement.site) in data:
            if statement.value.size < math.prod(statement.shape):
                raise InputError(f"site {name!r} has one datum for several terms.")
            statement.value = jnp.asarray(statement.part(data[name]))

    def finish(found: Found) -> Found:
        kept = {(k, name): v for (k, name), v in found.items() if k != "value" or name in sites}
        kept |= {
            ("term", name): change(name, found["term", name]) for name, change in terms.items()
        }
        # It is no longer the density of the model's function, which NumPyro would compute.
        return kept | {("departs", name): True for name in (*terms, *data)}

    joint = replay(model.joint, model.joint.shapes, visit, finish)
    joint = dataclasses.replace(joint, finite=model.joint.finite, sites=sites)
    args, kwargs = model.given
    return Density(TracedModel(model.function, args, kwargs, model.precision, joint), Passes())
