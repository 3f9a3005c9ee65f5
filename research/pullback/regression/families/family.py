"""What a family of response distributions declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from pullback.regression.priors import Prior

Values = Mapping[str, Any]
"""A `Linked` for each parameter, with `trials` and `se` as arrays. `thresholds`, and the `mu` of a
categorical response, are tuples. All their elements broadcast against the response."""

Tails = tuple[Any, Any]
"""log P(Y <= y) and log P(Y > y)."""


@dataclass(frozen=True, eq=False)
class Domain:
    """The values that a response may take, and the links that suit its mean, the default first."""

    description: str
    holds: Callable[[np.ndarray], np.ndarray]
    support: constraints.Constraint
    links: tuple[str, ...]
    bounds: tuple[float, float] = (-np.inf, np.inf)  # no mass is at or below the first

    @property
    def discrete(self) -> bool:
        return bool(self.support.is_discrete)


def is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (np.abs(y - np.round(y)) <= 1e-8) & (y <= 2**53)


_SHARE_LINKS = ("logit", "probit", "cloglog")
_WHOLE, _NATURAL = "a whole number from 0", constraints.nonnegative_integer

REALS = Domain("a number", np.isfinite, constraints.real, ("identity", "log", "inverse"))
POSITIVES = Domain(
    "a number above 0",
    lambda y: y > 0,
    constraints.positive,
    ("log", "identity", "inverse"),
    (0, np.inf),
)
AMOUNTS = Domain("a number from 0", lambda y: y >= 0, constraints.nonnegative, POSITIVES.links)
SHARES = Domain(
    "a number strictly between 0 and 1",
    lambda y: (y > 0) & (y < 1),
    constraints.unit_interval,
    _SHARE_LINKS,
    (0, 1),
)
PROPORTIONS = Domain(
    "a number from 0 to 1", lambda y: (y >= 0) & (y <= 1), constraints.unit_interval, _SHARE_LINKS
)
COUNTS = Domain(_WHOLE, is_count, _NATURAL, ("log", "identity", "sqrt"), (-1, np.inf))
SUCCESSES = Domain(_WHOLE, is_count, _NATURAL, _SHARE_LINKS)
OUTCOMES = Domain("0 or 1", lambda y: (y == 0) | (y == 1), constraints.boolean, _SHARE_LINKS)
RANKS = Domain("ordered categories", is_count, _NATURAL, _SHARE_LINKS)
CATEGORIES = Domain("categories", is_count, _NATURAL, ("logit",))


@dataclass(frozen=True)
class Parameter:
    """One beside the mean. `prior` is the default where it has no formula; where it has one, the
    intercept's prior is centred on `typical`. Both are in the response's units if it `is_scale`.
    One that `is_shift` lies below every response, and they are shares of the least."""

    name: str
    link: str
    prior: Prior
    typical: float
    bounds: tuple[float, float] = (0, np.inf)
    is_scale: bool = False
    is_shift: bool = False


def site_of(name: str) -> str:
    """The NumPyro site of a parameter that has no formula. `beta` is that of the coefficients."""
    return "family_beta" if name == "beta" else name


@dataclass(frozen=True)
class Cdf:
    """What censoring and truncation need of a family.

    `in_scipy(scipy.stats, p)` is SciPy's distribution. `partial_mean(scipy.stats, p, lower, upper)`
    is the expectation of Y where lower < Y <= upper, and of zero elsewhere.
    """

    tails: Callable[[Any, Values], Tails]
    in_scipy: Callable[[Any, Values], Any]
    partial_mean: Callable[[Any, Values, Any, Any], np.ndarray]


@dataclass(frozen=True, eq=False)
class Family:
    """`log_density` and `cdf.tails` are JAX functions, the rest NumPy's, and `mean` both.

    The `mean` of a response in categories is their probabilities on a new last axis, in NumPy. With
    `of_logs`, `mu` and `sigma` describe the response's logarithm. Several `responses` each have a
    mean of their own name in place of `mu`, and lie on a last axis.
    """

    name: str
    domain: Domain
    parameters: tuple[Parameter, ...]
    log_density: Callable[[Any, Values], Any]
    draw: Callable[[np.random.Generator, tuple[int, ...], Values], np.ndarray]
    mean: Callable[[Values], np.ndarray] = lambda p: p["mu"].value
    cdf: Cdf | None = None
    of_logs: bool = False
    responses: tuple[str, ...] = ()

    @property
    def links(self) -> tuple[str, ...]:
        return ("identity",) if self.of_logs else self.domain.links

    @property
    def has_categories(self) -> bool:
        return self.domain in (RANKS, CATEGORIES)
