"""Priors as plain data, so that they can be printed, parsed from a config and stored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from pullback.bayes.model.tracing.sites import TAG
from pullback.bayes.predictive.host_drawn import HostDrawn

LINE, POSITIVE = (-math.inf, math.inf), (0.0, math.inf)
CONSTANT, HORSESHOE, LKJ, UNIFORM = "constant", "horseshoe", "lkj", "uniform"


@dataclass(frozen=True)
class Kind:
    """A kind of prior: its NumPyro class, and `in_scipy(scipy.stats, *arguments)`, SciPy's."""

    distribution: Any
    arguments: tuple[str, ...]
    support: tuple[float, float]
    in_scipy: Callable[..., Any]


_LOCATED = ("loc", "scale")
KINDS = {
    "normal": Kind(dist.Normal, _LOCATED, LINE, lambda s, *a: s.norm(*a)),
    "student_t": Kind(dist.StudentT, ("df", *_LOCATED), LINE, lambda s, *a: s.t(*a)),
    "cauchy": Kind(dist.Cauchy, _LOCATED, LINE, lambda s, *a: s.cauchy(*a)),
    "laplace": Kind(dist.Laplace, _LOCATED, LINE, lambda s, *a: s.laplace(*a)),
    "logistic": Kind(dist.Logistic, _LOCATED, LINE, lambda s, *a: s.logistic(*a)),
    UNIFORM: Kind(dist.Uniform, ("low", "high"), LINE, lambda s, a, b: s.uniform(a, b - a)),
    "half_normal": Kind(dist.HalfNormal, ("scale",), POSITIVE, lambda s, a: s.halfnorm(0, a)),
    "half_cauchy": Kind(dist.HalfCauchy, ("scale",), POSITIVE, lambda s, a: s.halfcauchy(0, a)),
    "exponential": Kind(dist.Exponential, ("rate",), POSITIVE, lambda s, r: s.expon(0, 1 / r)),
    "gamma": Kind(dist.Gamma, ("shape", "rate"), POSITIVE, lambda s, a, r: s.gamma(a, 0, 1 / r)),
    "inverse_gamma": Kind(
        dist.InverseGamma, ("shape", "scale"), POSITIVE, lambda s, a, b: s.invgamma(a, 0, b)
    ),
    "lognormal": Kind(
        dist.LogNormal, _LOCATED, POSITIVE, lambda s, m, a: s.lognorm(a, 0, np.exp(m))
    ),
    "beta": Kind(dist.Beta, ("a", "b"), (0.0, 1.0), lambda s, *a: s.beta(*a)),
}
HORSESHOE_DEFAULTS = {
    "df": 1.0,
    "scale_global": 1.0,
    "df_global": 1.0,
    "scale_slab": 2.0,
    "df_slab": 4.0,
}


@dataclass(frozen=True)
class Prior:
    """The prior of one scalar, such as `Prior("normal", (0, 10))`, cut off at `bounds`.

    Beside the `KINDS` there are `constant`, and a `horseshoe`, which equal priors share. One
    that the user did not give is the `default_of` a named parameter.
    """

    kind: str
    arguments: tuple[float, ...]
    bounds: tuple[float, float] = LINE
    default_of: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        """A given prior is exact. A default is rounded, but its centre only by 1% of its scale."""
        parts = [f"{value:.{4 if self.default_of else 15}g}" for value in self.arguments]
        if self.default_of and self.kind in KINDS and KINDS[self.kind].arguments[-2:] == _LOCATED:
            centre, scale = self.arguments[-2:]
            texts = (f"{centre:.{digits}g}" for digits in range(4, 18))
            parts[-2] = next((t for t in texts if abs(float(t) - centre) <= scale / 100), parts[-2])
        if self.kind == HORSESHOE:
            parts = [f"{name}={part}" for name, part in zip(HORSESHOE_DEFAULTS, parts, strict=True)]
        ends = zip(("lb", "ub"), self.bounds, strict=True)
        parts += [f"{name}={value:.15g}" for name, value in ends if math.isfinite(value)]
        return f"{self.kind}({', '.join(parts)})"

    @property
    def form(self) -> object:
        """Equal for priors that can share a site."""
        return self if self.kind == HORSESHOE else (self.kind, *map(math.isfinite, self.bounds))


class Bounded(HostDrawn):
    """A kind of prior between `lower` and `upper`. All its arguments are NumPy arrays."""

    pytree_aux_fields = ("kind", "arguments", "lower", "upper")

    def __init__(self, kind: Kind, arguments: Sequence[Any], lower: Any, upper: Any) -> None:
        self.kind, self.arguments = kind, arguments
        self.lower, self.upper = np.fmax(lower, kind.support[0]), np.fmin(upper, kind.support[1])
        super().__init__(np.shape(lower), validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        if np.isinf(self.upper).all():
            return constraints.greater_than(self.lower)
        if np.isinf(self.lower).all():
            return constraints.less_than(self.upper)
        return constraints.interval(self.lower, self.upper)

    @property
    def mass(self) -> np.ndarray:
        return self._in_scipy.sf(self.lower) - self._in_scipy.sf(self.upper)

    def log_prob(self, value: Any) -> Any:
        return self.kind.distribution(*self.arguments).log_prob(value) - np.log(self.mass)

    def host_sampler(self) -> tuple[Callable[..., np.ndarray], list[Any]]:
        own, mass = self._in_scipy, self.mass
        return lambda rng, size: own.isf(own.sf(self.lower) - mass * rng.random(size)), []

    @property
    def _in_scipy(self) -> Any:
        from scipy import stats

        return self.kind.in_scipy(stats, *self.arguments)


class Ordered(HostDrawn):
    """`count` independent draws from a prior on the whole line, sorted."""

    support = constraints.ordered_vector
    pytree_aux_fields = ("prior",)

    def __init__(self, prior: Prior, count: int) -> None:
        self.prior = prior
        super().__init__((), (count,), validate_args=False)

    def log_prob(self, value: Any) -> Any:
        each = KINDS[self.prior.kind].distribution(*self.prior.arguments).log_prob(value)
        return each.sum(axis=-1) + math.lgamma(self.event_shape[0] + 1)

    def host_sampler(self) -> tuple[Callable[..., np.ndarray], list[Any]]:
        from scipy import stats

        distribution = KINDS[self.prior.kind].in_scipy(stats, *self.prior.arguments)
        return lambda rng, size: np.sort(distribution.rvs(size, random_state=rng)), []


def sample_scalar(name: str, prior: Prior) -> Any:
    """A scalar NumPyro site."""
    if prior.kind == CONSTANT:
        return numpyro.deterministic(name, jnp.asarray(prior.arguments[0], float))
    return _site(name, _distribution(prior, prior.arguments, prior.bounds), [prior])


def sample_ordered(name: str, prior: Prior, count: int) -> Any:
    """An increasing vector, as an ordinal model's thresholds are."""
    return _site(name, Ordered(prior, count), [prior] * count)


def sample_vector(name: str, priors: Sequence[Prior]) -> Any:
    """A vector with one prior for each element, made of the sites that `vector_sites` names."""
    sites = vector_sites(name, priors)
    if name in sites:
        return _sample_alike(name, priors)
    parts = [_sample_alike(site, [priors[k] for k in own]) for site, own in sites.items()]
    order = np.argsort(np.concatenate(list(sites.values())))
    return numpyro.deterministic(name, jnp.concatenate(parts)[order])


def vector_sites(name: str, priors: Sequence[Prior]) -> dict[str, list[int]]:
    """A site's name for each form of prior in a vector, with the elements that have that form."""
    forms: dict[object, list[int]] = {}
    for k, prior in enumerate(priors):
        forms.setdefault(prior.form, []).append(k)
    whole = len(forms) == 1 and priors[0].kind in KINDS
    return {name if whole else f"{name}.{own[0]}": own for own in forms.values()}


def _sample_alike(name: str, priors: Sequence[Prior]) -> Any:
    first = priors[0]
    if first.kind == HORSESHOE:
        return _sample_horseshoe(name, len(priors), *first.arguments)
    arguments = np.array([prior.arguments for prior in priors], dtype=float).T
    if first.kind == CONSTANT:
        return arguments[0]
    bounds = np.array([prior.bounds for prior in priors]).T
    return _site(name, _distribution(first, list(arguments), bounds).to_event(1), priors)


def _site(name: str, distribution: dist.Distribution, priors: Sequence[Prior]) -> Any:
    """The site is tagged with its elements' priors, so that their draws can be found."""
    return numpyro.sample(name, distribution, infer={TAG: tuple(priors)})


def _distribution(like: Prior, arguments: Sequence[Any], bounds: Any) -> dist.Distribution:
    kind = KINDS[like.kind]
    return (
        kind.distribution(*arguments) if like.bounds == LINE else Bounded(kind, arguments, *bounds)
    )


def _sample_horseshoe(
    name: str, count: int, df: float, scale: float, df_global: float, slab: float, df_slab: float
) -> Any:
    """The regularised horseshoe of Piironen and Vehtari (arXiv 1707.01694), non-centred."""
    local = sample_vector(f"{name}.local", [Prior("student_t", (df, 0, 1), POSITIVE)] * count)
    shared = sample_scalar(f"{name}.global", Prior("student_t", (df_global, 0, scale), POSITIVE))
    width = Prior("inverse_gamma", (df_slab / 2, df_slab / 2 * slab**2))
    variance = sample_scalar(f"{name}.slab", width)
    z = numpyro.sample(f"{name}.z", dist.Normal().expand([count]).to_event(1))
    return z / jnp.sqrt(1 / variance + 1 / (shared * local) ** 2)
