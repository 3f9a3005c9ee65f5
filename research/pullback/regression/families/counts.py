"""The families of a counted response."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln

from pullback.bayes.predictive.host_drawn import poisson
from pullback.regression.families.continuous import PHI, SHAPE, concentrations, draw_share
from pullback.regression.families.family import (
    COUNTS,
    OUTCOMES,
    SUCCESSES,
    Cdf,
    Family,
    Tails,
    Values,
)
from pullback.regression.families.links import Linked
from pullback.regression.families.tails import beta_tails, gamma_tails, mass_between


def _in_order(successes: Any, trials: Any, mu: Linked) -> Any:
    """The log probability of one sequence of outcomes."""
    if mu.link == "logit":
        return successes * mu.whole + trials * mu.log1m
    won = jnp.where(successes > 0, successes * mu.log, 0)
    return won + jnp.where(successes < trials, (trials - successes) * mu.log1m, 0)


def _log_choose(n: Any, k: Any) -> Any:
    return gammaln(n + 1.0) - gammaln(k + 1.0) - gammaln(n - k + 1.0)


def _trials(p: Values) -> np.ndarray:
    return np.asarray(p["trials"]).astype(np.int64)


def _successes(p: Values) -> np.ndarray:
    return p["trials"] * p["mu"].value


BERNOULLI = Family(
    "bernoulli",
    OUTCOMES,
    (),
    lambda y, p: _in_order(y, 1, p["mu"]),
    lambda rng, size, p: (rng.random(size) < p["mu"].value).astype(int),
)
BINOMIAL = Family(
    "binomial",
    SUCCESSES,
    (),
    lambda y, p: _log_choose(p["trials"], y) + _in_order(y, p["trials"], p["mu"]),
    lambda rng, size, p: rng.binomial(_trials(p), p["mu"].value, size),
    _successes,
)


def _beta_binomial(y: Any, p: Values) -> Any:
    (a, b), n, phi = concentrations(p), p["trials"], p["phi"].value
    rising = gammaln(a + y) - gammaln(a) + gammaln(b + (n - y)) - gammaln(b)
    return _log_choose(n, y) + rising - (gammaln(phi + n) - gammaln(phi))


BETA_BINOMIAL = Family(
    "beta_binomial",
    SUCCESSES,
    (PHI,),
    _beta_binomial,
    lambda rng, size, p: rng.binomial(_trials(p), draw_share(rng, size, p)),
    _successes,
)


def _poisson_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    return p["mu"].value * mass_between(stats.poisson(p["mu"].value), lower - 1, upper - 1)


POISSON = Family(
    "poisson",
    COUNTS,
    (),
    lambda y, p: y * p["mu"].log - p["mu"].value - gammaln(y + 1.0),
    lambda rng, size, p: poisson(rng, size, p["mu"].value),
    cdf=Cdf(
        lambda y, p: gamma_tails(y + 1.0, p["mu"].value)[::-1],
        lambda stats, p: stats.poisson(p["mu"].value),
        _poisson_part,
    ),
)


def log_odds(p: Values) -> Any:
    """The logits of a negative binomial with mean mu and variance mu + mu² / shape."""
    return p["mu"].log - p["shape"].log


def _negative_binomial(y: Any, p: Values) -> Any:
    return dist.NegativeBinomialLogits(p["shape"].value, log_odds(p)).log_prob(y)


def _negative_binomial_tails(y: Any, p: Values) -> Tails:
    odds = log_odds(p)
    return beta_tails(p["shape"].value, y + 1.0, -jax.nn.softplus(odds), -jax.nn.softplus(-odds))


def _draw_negative_binomial(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> Any:
    shape = p["shape"].value
    return poisson(rng, size, rng.gamma(shape, p["mu"].value / shape, size))


def _nbinom(stats: Any, p: Values, more: int = 0) -> Any:
    shape = p["shape"].value
    return stats.nbinom(shape + more, shape / (shape + p["mu"].value))


def _negative_binomial_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    return p["mu"].value * mass_between(_nbinom(stats, p, 1), lower - 1, upper - 1)


NEGATIVE_BINOMIAL = Family(
    "negative_binomial",
    COUNTS,
    (SHAPE,),
    _negative_binomial,
    _draw_negative_binomial,
    cdf=Cdf(_negative_binomial_tails, _nbinom, _negative_binomial_part),
)
