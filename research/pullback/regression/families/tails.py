"""Probabilities in logarithms: of an interval, and of the tails of the beta and gamma."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammainc, gammaincc, gammaln

from pullback.regression.families.family import Tails
from pullback.regression.families.links import log1mexp

DEPTH = 64  # pairs of terms of the continued fraction


def log_between(lower: Tails, upper: Tails) -> Any:
    """log P(lower < Y <= upper), from whichever tail is the smaller."""
    right = lower[1] < upper[0]
    whole, part = jnp.where(right, lower[1], upper[0]), jnp.where(right, upper[1], lower[0])
    return whole + log1mexp(part - whole)


def mass_between(distribution: Any, lower: Any, upper: Any) -> np.ndarray:
    """P(lower < Y <= upper) under a SciPy distribution, from whichever tail is the smaller."""
    sf, cdf = distribution.sf, distribution.cdf
    above = sf(lower)
    return np.where(above < 0.5, above - sf(upper), cdf(upper) - cdf(lower))


def gamma_tails(shape: Any, x: Any) -> Tails:
    return jnp.log(gammainc(shape, x)), jnp.log(gammaincc(shape, x))


def beta_tails(a: Any, b: Any, log_x: Any, log_rest: Any) -> Tails:
    """At x, given log(x) and log(1 - x). JAX's `betainc` has no derivative by `a` or `b`.

    The smaller tail is the continued fraction of DLMF 8.17.22, evaluated from its last term.
    """
    lower = log_x < jnp.log((a + 1) / (a + b + 2))
    p, q = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x = jnp.exp(jnp.where(lower, log_x, log_rest))

    def step(rest: Any, m: Any) -> tuple[Any, None]:
        even = (m + 1) * (q - m - 1) * x / ((p + 2 * m + 1) * (p + 2 * m + 2))
        odd = -(p + m) * (p + q + m) * x / ((p + 2 * m) * (p + 2 * m + 1))
        return 1 + odd / (1 + even / rest), None

    fraction, _ = jax.lax.scan(step, jnp.ones_like(x), np.arange(DEPTH, dtype=float)[::-1])
    front = a * log_x + b * log_rest + gammaln(a + b) - gammaln(a) - gammaln(b)
    small = front - jnp.log(p * fraction)
    large = log1mexp(small)
    return jnp.where(lower, small, large), jnp.where(lower, large, small)
