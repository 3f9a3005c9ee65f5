"""Families of response times: a lognormal after a fixed delay, and a Gaussian before a wait."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from pullback.regression.families.continuous import GAUSSIAN, LOGNORMAL, SIGMA, TINY
from pullback.regression.families.family import (
    POSITIVES,
    REALS,
    Cdf,
    Family,
    Parameter,
    Tails,
    Values,
)
from pullback.regression.families.links import Linked, log1mexp
from pullback.regression.families.tails import mass_between
from pullback.regression.priors import UNIFORM, Prior

NDT = Parameter("ndt", "log", Prior(UNIFORM, (0.0, 1.0)), 0.5, is_shift=True)
WAIT = replace(SIGMA, name="beta")

_HALVINGS = 60
_FAR = 1000.0  # standard deviations, where the series and the plain form both have ten digits

assert LOGNORMAL.cdf and GAUSSIAN.cdf
_LOGNORMAL, _GAUSSIAN = LOGNORMAL.cdf, GAUSSIAN.cdf


def _after_delay(y: Any, p: Values) -> Any:
    return jnp.maximum(y - p["ndt"].value, TINY**0.25)


def _shifted(y: Any, p: Values) -> Any:
    return jnp.where(y > p["ndt"].value, LOGNORMAL.log_density(_after_delay(y, p), p), -jnp.inf)


def _shifted_in_scipy(stats: Any, p: Values) -> Any:
    return stats.lognorm(p["sigma"].value, p["ndt"].value, np.exp(p["mu"].value))


def _shifted_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    delay = p["ndt"].value
    rest = _LOGNORMAL.partial_mean(stats, p, lower - delay, upper - delay)
    return rest + delay * mass_between(_shifted_in_scipy(stats, p), lower, upper)


SHIFTED_LOGNORMAL = Family(
    "shifted_lognormal",
    POSITIVES,
    (SIGMA, NDT),
    _shifted,
    lambda rng, size, p: p["ndt"].value + LOGNORMAL.draw(rng, size, p),
    lambda p: p["ndt"].value + LOGNORMAL.mean(p),
    Cdf(lambda y, p: _LOGNORMAL.tails(_after_delay(y, p), p), _shifted_in_scipy, _shifted_part),
    of_logs=True,
)


def _standard(y: Any, p: Values) -> Any:
    """As in brms, `mu` is the whole mean, so that of the Gaussian part is `mu` less `beta`."""
    return (p["mu"].residual(y) + p["beta"].value) / p["sigma"].value


def _log_waiting(y: Any, p: Values) -> Any:
    """The log probability that the Gaussian part ends before y, and the wait after it."""
    z, ratio = _standard(y, p), p["sigma"].value / p["beta"].value
    # For a short wait the two terms cancel, so Mills' ratio is taken from its series.
    far = jnp.maximum(ratio - z, _FAR)
    series = -(z**2 + np.log(2 * np.pi)) / 2 - jnp.log(far) - far**-2
    return jnp.where(ratio - z > _FAR, series, ratio * (ratio / 2 - z) + log_ndtr(z - ratio))


def _exgaussian_tails(y: Any, p: Values) -> Tails:
    z, waiting = _standard(y, p), _log_waiting(y, p)
    return log_ndtr(z) + log1mexp(waiting - log_ndtr(z)), jnp.logaddexp(log_ndtr(-z), waiting)


class _ExGaussian:
    """SciPy's distribution, with quantiles for all elements at once: its own take one at a time."""

    def __init__(self, stats: Any, p: Values) -> None:
        sigma, wait = p["sigma"].value, p["beta"].value
        centre = p["mu"].value - wait
        self._own = stats.exponnorm(wait / sigma, centre, sigma)
        self._range = centre - 40 * sigma, centre + 40 * sigma + 750 * wait

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def ppf(self, share: np.ndarray) -> np.ndarray:
        return self._first(lambda y: self.cdf(y) >= share)

    def isf(self, share: np.ndarray) -> np.ndarray:
        return self._first(lambda y: self.sf(y) <= share)

    def _first(self, holds: Any) -> np.ndarray:
        low, high = self._range
        for _ in range(_HALVINGS):
            above = holds(middle := (low + high) / 2)
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        return high


def _exgaussian_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    """By parts, since the density f has f + beta f' equal to that of the Gaussian part."""
    own, wait = _ExGaussian(stats, p), p["beta"].value
    first = {"mu": Linked(p["mu"].value - wait), "sigma": p["sigma"]}
    low, high = (np.where(np.isfinite(end), end, 0) for end in (lower, upper))
    rest = mass_between(own, lower, upper) + low * own.pdf(low) - high * own.pdf(high)
    return _GAUSSIAN.partial_mean(stats, first, lower, upper) + wait * rest


def _draw_exgaussian(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> np.ndarray:
    wait = p["beta"].value * (rng.standard_exponential(size) - 1)
    return rng.normal(p["mu"].value, p["sigma"].value, size) + wait


EXGAUSSIAN = Family(
    "exgaussian",
    REALS,
    (SIGMA, WAIT),
    lambda y, p: _log_waiting(y, p) - p["beta"].log,
    _draw_exgaussian,
    cdf=Cdf(_exgaussian_tails, _ExGaussian, _exgaussian_part),
)
