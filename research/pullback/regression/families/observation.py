"""A family's response as it was recorded: perhaps weighted, censored or truncated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.predictive.host_drawn import HostDrawn
from pullback.bayes.predictive.recorded import Recorded
from pullback.regression.families.continuous import GAUSSIAN, noise
from pullback.regression.families.family import Family, Tails, Values
from pullback.regression.families.links import log1mexp
from pullback.regression.families.tails import log_between
from pullback.regression.families.truncation import Truncated


@dataclass(frozen=True, eq=False)
class Observation:
    """What is known of each row beside its response. Each array has the rows on its first axis.

    `censored` and `truncated` are (rows, 2): the value is above the first and at most the second.
    In `censored` they are NaN where the value is exact.
    """

    trials: np.ndarray | None = None
    se: np.ndarray | None = None
    weights: np.ndarray | None = None
    censored: np.ndarray | None = None
    truncated: np.ndarray | None = None

    def __getitem__(self, index: Any) -> "Observation":
        arrays = (getattr(self, field.name) for field in fields(self))
        return Observation(*(None if array is None else array[index] for array in arrays))

    def joined(self, parameters: Values) -> Values:
        known = {"trials": self.trials, "se": self.se}
        return {**parameters, **{name: v for name, v in known.items() if v is not None}}

    def mean(self, family: Family, parameters: Values) -> np.ndarray:
        p = self.joined(parameters)
        if self.truncated is None:
            return family.mean(p)
        return Truncated(family, p, self.truncated).mean()

    def draw(
        self, family: Family, parameters: Values, rng: np.random.Generator, size: tuple[int, ...]
    ) -> np.ndarray:
        """New responses, truncated but not censored."""
        p = self.joined(parameters)
        if self.truncated is None:
            return family.draw(rng, size, p)
        return Truncated(family, p, self.truncated).draw(rng, size)


def likelihood(family: Family, parameters: Values, observation: Observation) -> dist.Distribution:
    """The distribution of all the rows' responses."""
    mu: Any = parameters.get("mu")
    terms = observation.weights, observation.censored, observation.truncated
    if family is not GAUSSIAN or mu.link != "identity" or any(t is not None for t in terms):
        return Likelihood(family, parameters, observation)
    normal = dist.Normal(mu.eta, noise(observation.joined(parameters)))
    if isinstance(mu.origin, float) and not mu.origin:
        return normal
    return dist.TransformedDistribution(normal, dist.transforms.AffineTransform(mu.origin, 1.0))


class Likelihood(HostDrawn):
    """A family as a NumPyro distribution over the rows, with their weights, censoring and bounds.

    A censored row's term is the probability of its interval, whatever value is passed for it.
    """

    pytree_data_fields = ("parameters",)
    pytree_aux_fields = ("family", "observation")

    def __init__(self, family: Family, parameters: Values, observation: Observation) -> None:
        self.family, self.parameters, self.observation = family, parameters, observation
        leaves = jax.tree.leaves(observation.joined(parameters))
        event = (len(family.responses),) if family.responses else ()
        super().__init__(np.broadcast_shapes(*map(jnp.shape, leaves)), event, validate_args=False)

    @dist.constraints.dependent_property
    def support(self) -> dist.constraints.Constraint:
        return self.family.domain.support

    @property
    def replicable(self) -> bool:
        """Whether its draws can be set beside the data. They are neither censored nor weighted."""
        return self.observation.censored is None and self.observation.weights is None

    @property
    def recorded(self) -> Recorded:
        """What checks and comparisons must know of the rows. Truncation changes no row's event."""
        seen, bounds = self.observation, None

        def within(rows: np.ndarray) -> Callable[..., np.ndarray]:
            own = replace(seen[rows], truncated=seen[rows].censored)
            return lambda rng, size, *p: own.draw(family, jax.tree.unflatten(tree, p), rng, size)

        family, tree = self.family, jax.tree.structure(self.parameters)
        if seen.censored is not None:
            at_bound = False if seen.truncated is None else seen.censored == seen.truncated
            lower, upper = np.where(at_bound, [-np.inf, np.inf], seen.censored).T
            bounds = lower, upper
        ends = (getattr(self.support, end, None) for end in ("lower_bound", "upper_bound"))
        atoms = tuple(end for end in ends if end is not None)
        limits = None if seen.truncated is None else tuple(seen.truncated.T)
        return Recorded(bounds, seen.weights, seen.trials, atoms, within, limits)

    @property
    def categorical(self) -> bool:
        """Whether its values are the codes of categories, as opposed to counts."""
        return self.family.has_categories

    @property
    def mean(self) -> Any:
        if self.family.has_categories or self.observation.truncated is not None:
            raise NotImplementedError
        return self.family.mean(self.observation.joined(self.parameters))

    def host_sampler(self) -> tuple[Callable[..., np.ndarray], list[Any]]:
        leaves, tree = jax.tree.flatten(self.parameters)
        family, observation = self.family, self.observation
        if family.responses:  # The parameters must broadcast along the responses' axis too.
            return lambda rng, size, *own: family.draw(
                rng, size[:-1], jax.tree.unflatten(tree, [leaf[..., 0] for leaf in own])
            ), [jnp.asarray(leaf)[..., None] for leaf in leaves]
        return lambda rng, size, *own: observation.draw(
            family, jax.tree.unflatten(tree, own), rng, size
        ), leaves

    def log_prob(self, value: Any) -> Any:
        seen, y = self.observation, jnp.asarray(value, float)
        p = seen.joined(self.parameters)
        if seen.censored is None:
            terms = self.family.log_density(y, p)
        else:
            bounds, exact = seen.censored, np.isnan(seen.censored[:, 0])
            terms = _by_rows(
                p,
                [
                    (exact, lambda rows, own: self.family.log_density(y[..., rows], own)),
                    (~exact, lambda rows, own: self._log_mass(own, bounds[rows])),
                ],
                y.shape[:-1],
            )
        if seen.truncated is not None:
            terms = terms - self._log_mass(p, seen.truncated)
        if seen.weights is None:
            return terms
        return jnp.where(seen.weights > 0, seen.weights * terms, 0)

    def _log_mass(self, p: Values, bounds: np.ndarray) -> Any:
        lower, upper = bounds.T
        least, most = self.family.domain.bounds
        cut_below, cut_above = lower > least, upper < most

        def between(rows: np.ndarray, own: Values) -> Any:
            return log_between(self._tails(lower[rows], own), self._tails(upper[rows], own))

        return _by_rows(
            p,
            [
                (cut_below & cut_above, between),
                (cut_below & ~cut_above, lambda rows, own: self._tails(lower[rows], own)[1]),
                (~cut_below & cut_above, lambda rows, own: self._tails(upper[rows], own)[0]),
                (~cut_below & ~cut_above, lambda rows, own: 0.0),
            ],
        )

    def _tails(self, at: np.ndarray, p: Values) -> Tails:
        if self.family.domain.discrete and not at.any():
            zero = self.family.log_density(jnp.asarray(at), p)
            return zero, log1mexp(zero)
        assert self.family.cdf
        return self.family.cdf.tails(jnp.asarray(at), p)


def _by_rows(
    p: Values,
    cases: Iterable[tuple[np.ndarray, Callable[[np.ndarray, Values], Any]]],
    leading: tuple[int, ...] = (),
) -> Any:
    """Each case computed on its own rows alone, so that no other's NaN reaches the gradient."""
    order, parts = [], []
    for mask, function in cases:
        if len(rows := np.flatnonzero(mask)):
            own = jax.tree.map(lambda v, rows=rows: v[..., rows] if jnp.ndim(v) else v, p)
            parts.append(jnp.broadcast_to(function(rows, own), (*leading, len(rows))))
            order.append(rows)
    return jnp.concatenate(parts, axis=-1)[..., np.argsort(np.concatenate(order))]
