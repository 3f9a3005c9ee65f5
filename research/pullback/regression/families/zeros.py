"""Families with excess zeros, each made from the family of the other values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.bayes.predictive.host_drawn import poisson
from pullback.regression.families.continuous import BETA, GAMMA, LOGNORMAL
from pullback.regression.families.counts import NEGATIVE_BINOMIAL, POISSON, log_odds
from pullback.regression.families.family import AMOUNTS, PROPORTIONS, Family, Parameter, Values
from pullback.regression.families.links import log1mexp, numpy_for
from pullback.regression.priors import Prior

ZI = Parameter("zi", "logit", Prior("beta", (1.0, 1.0)), 0.5, (0, 1))
HU = replace(ZI, name="hu")
ZOI, COI = replace(ZI, name="zoi"), replace(ZI, name="coi")

Draw = Callable[[np.random.Generator, tuple[int, ...], Values], np.ndarray]


@dataclass(frozen=True)
class _Positive:
    """A family's log P(Y = 0) in JAX, its P(Y > 0), and its draws given that Y > 0."""

    log_zero: Callable[[Values], Any]
    share: Callable[[Values], Any]
    draw: Draw


def _after_first(rng: np.random.Generator, rate: np.ndarray) -> np.ndarray:
    return 1 + poisson(rng, rate.shape, np.maximum(rate, 0))


def _positive_poisson(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> np.ndarray:
    """Draw the time of the first event, given that there is one, and count those after it."""
    mu = p["mu"].value
    return _after_first(rng, mu + np.log1p(rng.random(size) * np.expm1(-mu)))


def _negative_binomial_share(p: Values) -> np.ndarray:
    xp = numpy_for(ratio := p["mu"].value / p["shape"].value)
    return -xp.expm1(-p["shape"].value * xp.log1p(ratio))


def _positive_negative_binomial(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> Any:
    """Draw the time t of the first event, and count those after it.

    That event makes the gamma-distributed rate Gamma(shape + 1, shape + t).
    """
    shape = p["shape"].value
    first = shape * np.expm1(-np.log1p(-rng.random(size) * _negative_binomial_share(p)) / shape)
    return _after_first(rng, rng.gamma(shape + 1, 1 / (shape + first)) * (p["mu"].value - first))


_COUNTS = {
    POISSON: _Positive(
        lambda p: -p["mu"].value,
        lambda p: -numpy_for(p["mu"].eta).expm1(-p["mu"].value),
        _positive_poisson,
    ),
    NEGATIVE_BINOMIAL: _Positive(
        lambda p: -p["shape"].value * jax.nn.softplus(log_odds(p)),
        _negative_binomial_share,
        _positive_negative_binomial,
    ),
}


def _or_zero(draw: Draw, name: str) -> Draw:
    return lambda rng, size, p: np.where(rng.random(size) < p[name].value, 0, draw(rng, size, p))


def zero_inflated(base: Family) -> Family:
    """Zero with probability `zi`, and otherwise a count from `base`, which may be zero too."""

    def log_density(y: Any, p: Values) -> Any:
        zero = jnp.logaddexp(p["zi"].log, p["zi"].log1m + _COUNTS[base].log_zero(p))
        return jnp.where(y == 0, zero, p["zi"].log1m + base.log_density(y, p))

    return Family(
        f"zero_inflated_{base.name}",
        base.domain,
        (*base.parameters, ZI),
        log_density,
        _or_zero(base.draw, "zi"),
        lambda p: (1 - p["zi"].value) * base.mean(p),
    )


def hurdle(base: Family) -> Family:
    """Zero with probability `hu`, and otherwise from `base`, given that it is above zero."""
    counts = _COUNTS.get(base)

    def log_density(y: Any, p: Values) -> Any:
        above = base.log_density(jnp.where(y == 0, 1, y), p)
        if counts:
            above = above - log1mexp(counts.log_zero(p))
        return jnp.where(y == 0, p["hu"].log, p["hu"].log1m + above)

    return Family(
        f"hurdle_{base.name}",
        base.domain if counts else AMOUNTS,
        (*base.parameters, HU),
        log_density,
        _or_zero((counts or base).draw, "hu"),
        lambda p: (1 - p["hu"].value) * base.mean(p) / (counts.share(p) if counts else 1),
        of_logs=base.of_logs,
    )


def _zero_one_inflated(y: Any, p: Values) -> Any:
    """0 or 1 with probability `zoi`, and then 1 with probability `coi`."""
    inside = (y > 0) & (y < 1)
    end = p["zoi"].log + jnp.where(y == 1, p["coi"].log, p["coi"].log1m)
    return jnp.where(inside, p["zoi"].log1m + BETA.log_density(jnp.where(inside, y, 0.5), p), end)


def _draw_zero_one(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> np.ndarray:
    ends = rng.random(size) < p["coi"].value
    return np.where(rng.random(size) < p["zoi"].value, ends, BETA.draw(rng, size, p))


WITH_ZEROS = (
    *map(zero_inflated, _COUNTS),
    *map(hurdle, (*_COUNTS, LOGNORMAL, GAMMA)),
    Family(
        "zero_one_inflated_beta",
        PROPORTIONS,
        (*BETA.parameters, ZOI, COI),
        _zero_one_inflated,
        _draw_zero_one,
        lambda p: p["zoi"].value * p["coi"].value + (1 - p["zoi"].value) * p["mu"].value,
    ),
)
