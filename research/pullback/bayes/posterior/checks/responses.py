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
from pullback.bayes.model.replay import Statement, at_values
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.posterior.draws import Draws, evenly
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.predictive.simulate import Simulator
from pullback.errors import InputError

Kind = Literal["binary", "categorical", "count", "continuous"]

MOST_DRAWS, FEWEST_DRAWS, MOST_CELLS = 1000, 100, 1 << 23
SCALE_DRAWS = 200


@dataclass(eq=False)
class Response:
    """`data` is (values,), and `drawn` and its expectations `means` are (draws, values).

    `rows` gives each value's observation, of which a multivariate one has several.
    """

    name: str
    kind: Kind
    rows: np.ndarray
    data: np.ndarray
    drawn: np.ndarray
    means: np.ndarray | None = None

    @property
    def is_multivariate(self) -> bool:
        return bool(np.any(self.rows[1:] == self.rows[:-1]))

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


def draw_count(model: TracedModel) -> int:
    """As many data sets as fit in bounded memory."""
    cells = sum(math.prod(model.sites[name].shape) for name in model.names("latent", "observed"))
    return int(np.clip(MOST_CELLS // cells, FEWEST_DRAWS, MOST_DRAWS))


def responses(observations: Observations, drawn: Draws, means: Draws) -> list[Response]:
    """Scalar sites of one distribution, as a loop over rows makes, count as one response.

    Censored and weighted data are left out: they cannot be set beside draws that are not.
    """
    sites, groups = observations.fitted.model.sites, dict[Any, list[str]]()
    for name in observations.sites:
        site = sites[name]
        if name in drawn and site.replicable and len(observations.unmasked[name]):
            groups.setdefault(name if site.shape else (site.distribution,), []).append(name)
    if not groups:
        raise InputError("The data are censored or weighted, and the model's draws are not.")
    return [_response(observations, names, drawn, means) for names in groups.values()]


def _response(observations: Observations, names: list[str], drawn: Draws, means: Draws) -> Response:
    site = observations.fitted.model.sites[names[0]]
    width = math.prod(site.shape[len(site.batch_shape) :])

    def joined(draws: Draws) -> np.ndarray:
        count = len(draws[names[0]])
        parts = [draws[n].reshape(count, -1, width)[:, observations.unmasked[n]] for n in names]
        return np.concatenate(parts, axis=1, dtype=float).reshape(count, -1)

    data, values = (
        joined({n: observations.fitted.observed[n][None] for n in names})[0],
        joined(drawn),
    )
    expected = joined(means) if means.keys() >= set(names) else None
    kind: Kind = "count" if site.discrete else "continuous"
    if site.discrete and max(data.max(), values.max()) <= 1 and data.min() >= 0:
        kind = "binary"
    elif site.categorical:
        kind, expected = "categorical", None
    if expected is not None and not _is_mean_of(expected, values):
        expected = None
    rows = np.repeat(np.concatenate([observations.rows_with_data(n) for n in names]), width)
    name = observations.fitted.response or " to ".join(dict.fromkeys([names[0], names[-1]]))
    return Response(name, kind, rows, data, values, expected)


def _is_mean_of(means: np.ndarray, drawn: np.ndarray) -> bool:
    """A distribution's `mean` may be infinite, or a share where its draws are counts."""
    with np.errstate(invalid="ignore"):
        gaps = (drawn - means).mean(axis=1)
        return bool(abs(gaps.mean()) <= 6 * gaps.std() / math.sqrt(len(gaps)))


def replicated(
    observations: Observations, rng: np.random.Generator
) -> tuple[list[Response], Draws]:
    """From the posterior, with the draws that were used."""
    model = observations.fitted.model
    given = evenly(observations.fitted.latent, draw_count(model))
    count = len(next(iter(given.values())))
    if not (names := [name for name in model.names("observed") if name in observations.sites]):
        raise InputError("A factor has no data to replicate.")
    drawn = Simulator(model.joint, names)(given, count, rng)

    def output_mean(statement: Statement) -> None:
        if statement.site in names and (mean := _mean(statement.distribution)) is not None:
            statement.output("mean", jnp.broadcast_to(mean, statement.shape).astype(float))

    traced = at_values(model.joint, output_mean)
    keys = [key for key in traced.positions if key[0] == "mean"]
    found = Outputs(traced, keys).at(given, count) if keys else {}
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
