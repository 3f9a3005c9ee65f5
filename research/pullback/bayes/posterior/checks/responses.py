"""An observed site's data beside data sets that the model draws."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import AffineTransform

from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.tracing.traced import Key
from pullback.bayes.posterior.fitted import Drawn, evenly
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.predictive.conditioned import Conditioned, evaluate
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.predictive.sites import unwrapped
from pullback.errors import InputError

Kind = Literal["binary", "categorical", "count", "continuous"]

MOST_DRAWS, FEWEST_DRAWS, MOST_CELLS = 1000, 100, 1 << 23
SCALE_DRAWS = 200


@dataclass(eq=False)
class Response:
    """`data` is (values,), and `drawn` and its expectations `means` are (draws, values).

    `rows` gives each value's observation, of which a multivariate one has several.
    """

    site: str
    name: str
    kind: Kind
    rows: np.ndarray
    data: np.ndarray
    drawn: np.ndarray
    means: np.ndarray | None = None

    @functools.cached_property
    def centres(self) -> np.ndarray:
        return np.median(self.drawn, axis=0)[None] if self.means is None else self.means

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """Each value's typical residual, whatever the tails. That of a rare event is not zero."""
        sizes = np.abs(self.drawn[:SCALE_DRAWS] - self.centres[:SCALE_DRAWS])
        least = np.finfo(float).tiny if self.kind == "continuous" else 0.5
        return np.maximum(np.quantile(sizes, 0.68, axis=0), least)

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """Standardised, as (draws, values)."""
        return (values - self.centres) / self.scales


def draw_count(model: Conditioned) -> int:
    """As many data sets as fit in bounded memory."""
    cells = sum(math.prod(model.sites[name].shape) for name in model.names("latent", "observed"))
    return int(np.clip(MOST_CELLS // cells, FEWEST_DRAWS, MOST_DRAWS))


def responses(observations: Observations, drawn: Drawn, means: Drawn) -> list[Response]:
    """Censored data are left out: they cannot be set beside draws that are not."""
    found, sites = [], observations.fitted.model.sites
    for number, name in enumerate(observations.sites):
        if "Censored" in sites[name].distribution or not len(observations.elements[name]):
            continue
        data = observations.data(name).astype(float)
        rows = np.repeat(np.flatnonzero(observations.site_of == number), data[0].size)
        own = [
            v[name].reshape(len(v[name]), -1, data[0].size)[:, observations.elements[name]]
            for v in (drawn, means)
            if name in v
        ]
        values, *expected = (v.reshape(len(v), -1).astype(float, copy=False) for v in own)
        kind: Kind = "count" if sites[name].discrete else "continuous"
        if sites[name].discrete and max(data.max(), values.max()) <= 1 and data.min() >= 0:
            kind = "binary"
        elif sites[name].distribution.startswith(("Categorical", "Ordered")):
            kind, expected = "categorical", []
        usable = [each for each in expected if np.isfinite(each).all()]
        shown = observations.fitted.response or name
        found.append(Response(name, shown, kind, rows, data.ravel(), values, *usable))
    if not found:
        raise InputError("The data are censored, and the model's draws are not.")
    return found


def replicated(
    observations: Observations, rng: np.random.Generator
) -> tuple[list[Response], Drawn]:
    """From the posterior, with the draws that were used."""
    model = observations.fitted.model
    given = evenly(observations.fitted.latent, draw_count(model))
    count = len(next(iter(given.values())))
    drawn = Simulator(model, observations.sites)(given, count, rng)

    def means(messages: dict[str, Any]) -> dict[Key, Any]:
        own = {name: _mean(messages[name]["fn"]) for name in observations.sites}
        return {
            ("value", name): jnp.broadcast_to(mean, model.sites[name].shape)
            for name, mean in own.items()
            if mean is not None
        }

    traced = model.trace(model.names("latent"), means)
    keys = list(traced.positions)
    found = evaluate(Outputs(traced, keys), traced, given, count) if keys else {}
    return responses(observations, drawn, {name: v for (_, name), v in found.items()}), given


def _mean(distribution: dist.Distribution) -> Any:
    """None if NumPyro does not know it."""
    base = unwrapped(distribution)
    if type(base) is dist.TransformedDistribution:
        inner, (change, *more) = _mean(base.base_dist), base.transforms
        affine = inner is not None and not more and type(change) is AffineTransform
        return change(inner) if affine else None
    try:
        return base.mean
    except NotImplementedError:
        return None
