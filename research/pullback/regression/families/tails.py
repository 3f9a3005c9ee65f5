"""Probabilities in logarithms: of an interval, and of the tails of the beta and gamma."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammainc, gammaincc, gammaln

from pullback.regression.families.family import Tails
from pullback.regression.families.links import log1mexp

DEPTH = 64  # pairs of terms of the continued fraction
_UNDERFLOW = 1e-250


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
    """Where a tail underflows, three terms of its continued fraction give it to all its digits."""
    lower, upper = gammainc(shape, x), gammaincc(shape, x)
    low, high = lower < _UNDERFLOW, upper < _UNDERFLOW
    front = shape * jnp.log(x) - x - gammaln(shape)
    gap = jnp.where(low | high, jnp.abs(x - shape), 1.0)
    a, b = jnp.where(low, x, 0.0), jnp.where(high, shape, 1.0)
    below = gap + a / (gap + 1 + 2 * a / (gap + 2 + 3 * a / (gap + 3)))
    above = gap + 1 + (b - 1) / (gap + 3 + 2 * (b - 2) / (gap + 5 + 3 * (b - 3) / (gap + 7)))
    return (
        jnp.where(low, front - jnp.log(below), jnp.log(jnp.where(low, 1.0, lower))),
        jnp.where(high, front - jnp.log(above), jnp.log(jnp.where(high, 1.0, upper))),
    )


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
