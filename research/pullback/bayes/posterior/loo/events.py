"""What each observed site's terms are the probability of: its values, censoring and weights."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.replay import Statement, at_values, inputs_read
from pullback.bayes.model.tracing.arguments import WRAPPERS, unwrapped
from pullback.bayes.model.tracing.sites import SiteInfo
from pullback.bayes.posterior.draws import Draws, evenly
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.predictive.recorded import Recorded, recorded, uncensored

_SAME_CHANCE = 1e-5  # a factor written in float32 is that close to the distribution's tail


@dataclass(eq=False)
class Events:
    """One site's values, flat: those at `positions` in an array of `shape`, without the masked.

    A value is above `lower` and at most `upper`, or is exact where they are equal. They are NaN
    where a factor stands for it in a way that is not known. `rows` numbers its observation, and
    `has_mass` says whether that has a probability, as opposed to a density. A continuous
    distribution ranges from `least` to `most`. `unlike` is why the site's draws cannot be set
    beside these data, if they cannot.
    """

    shape: tuple[int, ...]
    positions: np.ndarray
    rows: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray
    trials: np.ndarray
    has_mass: np.ndarray
    least: np.ndarray
    most: np.ndarray
    categorical: bool
    unlike: str | None

    @property
    def censored(self) -> np.ndarray:
        return np.asarray(self.lower != self.upper)

    @property
    def values(self) -> np.ndarray:
        """For a censored one, an end of its interval."""
        return np.where(np.isfinite(self.upper), self.upper, self.lower)


def events_of(observations: Observations) -> dict[str, Events]:
    """By observed site. A factor with rows of its own has none: its data are hidden in it."""
    fitted, declared = observations.fitted, dict[str, Recorded | None]()
    model, first = fitted.model, evenly(fitted.latent, 1)
    names = [name for name in observations.sites if model.sites[name].role == "observed"]

    def look(statement: Statement) -> None:
        if (name := statement.site) in names:
            declared[name] = own = recorded(statement.distribution, statement.value)
            _output(statement, own, model.sites[name], len(observations.parts[name]) > 1)

    traced = at_values(model.joint, look)
    keys = [key for key in traced.positions if key[0] in _KINDS and key[1] in names]
    found = Outputs(traced, keys).at(first, 1) if keys else {}
    others = [n for n in (*observations.sites, *observations.left_out) if n not in names]
    reads, events = inputs_read(traced) if others else {}, {}
    for name in names:
        own = {kind: values[0] for (kind, site), values in found.items() if site == name}
        if len(parts := observations.parts[name]) > 1 or model.sites[name].scaled:
            own["term"], *factors = (v[0] for v in model.at("term", parts, first).values())
            own |= {"factor": np.sum(factors, axis=0)} if factors else {}
        events[name] = _events(observations, name, own, declared.get(name, Recorded()))
        # One that reads all of a site's parameters is no prior, and may hold its censored rows.
        if data := [n for n in others if reads["term", n] >= reads["term", name] != set()]:
            events[name].unlike = _by_factor(name, data[0])
    return events


_KINDS = ("lower", "upper", "weights", "trials", "kept", "log_prob", "cdf", "least", "most")


def _range(distribution: dist.Distribution, own: Recorded | None) -> Iterator[tuple[str, Any]]:
    """The ends of a continuous distribution, where it has any."""
    support = uncensored(distribution).support
    support = getattr(support, "base_constraint", support)
    limits = own.limits if own and own.limits else (None, None)
    for kind, end, limit, inner in zip(
        ("least", "most"), ("lower_bound", "upper_bound"), limits, (jnp.fmax, jnp.fmin), strict=True
    ):
        if ends := [each for each in (getattr(support, end, None), limit) if each is not None]:
            yield kind, functools.reduce(inner, ends)


def _output(statement: Statement, own: Recorded | None, site: SiteInfo, has_factor: bool) -> None:
    distribution, base = statement.distribution, unwrapped(statement.distribution)
    shape = statement.shape[: -1 if isinstance(base, dist.IntervalCensoredDistribution) else None]
    lower, upper = own.bounds if own and own.bounds else (None, None)
    arrays: dict[str, Any] = {"lower": lower, "upper": upper}
    arrays |= {"weights": own.weights, "trials": own.trials} if own else {}
    arrays |= {} if site.discrete else dict(_range(distribution, own))
    while isinstance(distribution, WRAPPERS):
        if isinstance(distribution, dist.MaskedDistribution):
            events = (1,) * (distribution.event_dim - len(statement.shape) + len(shape))
            mask = jnp.reshape(distribution._mask, jnp.shape(distribution._mask) + events)
            arrays["kept"] = arrays.get("kept", True) & mask
        distribution = distribution.base_dist
    if has_factor and not statement.distribution.event_dim:
        with contextlib.suppress(NotImplementedError):
            arrays["cdf"] = base.cdf(statement.value)
    for kind, array in arrays.items():
        if array is not None:
            statement.output(kind, jnp.broadcast_to(jnp.asarray(array, float), shape))
    if site.scaled:
        statement.output("log_prob", statement.distribution.log_prob(statement.value))


def _events(observations: Observations, name: str, own: Draws, declared: Recorded | None) -> Events:
    site, data = observations.fitted.model.sites[name], observations.fitted.observed[name]
    shape = own.get("lower", data).shape
    width, elements = math.prod(shape[len(site.batch_shape) :]), observations.elements[name]

    def flat(kind: str, default: np.ndarray | float) -> np.ndarray:
        return np.array(np.broadcast_to(own.get(kind, default), shape), float).reshape(-1, width)

    lower, upper, weights = flat("lower", np.nan), flat("upper", np.nan), flat("weights", 1.0)
    if shape == data.shape:
        lower, upper = (
            np.where(np.isnan(end), data.reshape(end.shape), end) for end in (lower, upper)
        )
    # A mask of whole observations is in `elements`, unless parameters decide it.
    kept = flat("kept", 1.0) != 0
    kept[~kept.any(axis=1)] = True
    unlike = None if declared else f"the distribution of {name} says that it is not replicable"
    if np.any(np.isinf(lower) & np.isinf(upper) & (lower < upper)) and shape != site.shape:
        unlike = f"some values of {name} are censored on both sides"
    if "log_prob" in own:
        with np.errstate(all="ignore"):
            scale = np.broadcast_to(own["term"] / own["log_prob"], site.batch_shape).reshape(-1, 1)
        weights *= np.where(np.isfinite(scale), scale, 1).astype(np.float32)
    if "factor" in own:
        masked = np.ones((len(lower), 1), bool)
        masked[observations.unmasked[name]] = False
        chance = np.exp(own["factor"]).reshape(-1, 1)
        right, left = (
            masked & (np.abs(chance - tail) < _SAME_CHANCE)
            for tail in (1 - flat("cdf", np.nan), flat("cdf", np.nan))
        )
        lower[left & ~right], upper[right] = -np.inf, np.inf
        unknown = (chance != 1) & ~right & ~left
        lower[unknown & masked] = upper[unknown & masked] = np.nan
        kept &= ~masked | right | left | unknown
        unlike = _by_factor(name, observations.parts[name][1]) if unknown.any() else unlike
    positions = (elements[:, None] * width + np.arange(width))[kept[elements]]
    start = observations.site_of.searchsorted(observations.sites.index(name))
    rows = start + elements.searchsorted(positions // width)
    lower, upper, weights, trials = (
        each.ravel()[positions] for each in (lower, upper, weights, flat("trials", np.nan))
    )
    has_mass = site.discrete | (lower != upper) | np.isin(lower, declared.atoms if declared else ())
    least, most = (
        flat(kind, end).ravel()[positions] for kind, end in (("least", -np.inf), ("most", np.inf))
    )
    columns = rows, lower, upper, weights, trials, has_mass, least, most
    return Events(shape, positions, *columns, site.categorical, unlike)


def _by_factor(site: str, factor: str) -> str:
    return f"the factor {factor!r} changes the likelihood of {site}, and draws would ignore it"
