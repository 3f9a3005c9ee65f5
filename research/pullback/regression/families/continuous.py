"""The families of a measured response."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr
from scipy import special

from pullback.regression.families.family import (
    POSITIVES,
    REALS,
    SHARES,
    Cdf,
    Family,
    Parameter,
    Tails,
    Values,
)
from pullback.regression.families.links import Linked, log1mexp, numpy_for
from pullback.regression.families.tails import beta_tails, gamma_tails, mass_between
from pullback.regression.priors import Prior

SIGMA = Parameter("sigma", "log", Prior("exponential", (1.0,)), 1.0, is_scale=True)
NU = Parameter("nu", "logm1", Prior("gamma", (2.0, 0.1)), 10.0, (1, np.inf))
SHAPE = Parameter("shape", "log", Prior("lognormal", (1.0, 2.0)), math.e)
PHI = Parameter("phi", "log", Prior("lognormal", (2.0, 2.0)), math.e**2)

_LOG_ROOT_TAU = math.log(math.tau) / 2
TINY = np.finfo(float).tiny


def noise(p: Values) -> Any:
    """The scale of a response on the line: `sigma`, a known `se`, or both."""
    if "se" not in p:
        return p["sigma"].value
    return (p["se"] ** 2 + p["sigma"].value ** 2) ** 0.5 if "sigma" in p else p["se"]


def _log_noise(p: Values) -> Any:
    return jnp.log(noise(p)) if "se" in p else p["sigma"].log


def _standard(y: Any, p: Values) -> Any:
    return p["mu"].residual(y) / noise(p)


def _gaussian(y: Any, p: Values) -> Any:
    return -0.5 * _standard(y, p) ** 2 - _log_noise(p) - _LOG_ROOT_TAU


def _gaussian_tails(y: Any, p: Values) -> Tails:
    z = _standard(y, p)
    return log_ndtr(z), log_ndtr(-z)


def _gaussian_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    a, b, normal = _standard(lower, p), _standard(upper, p), stats.norm
    return p["mu"].value * mass_between(normal, a, b) + noise(p) * (normal.pdf(a) - normal.pdf(b))


GAUSSIAN = Family(
    "gaussian",
    REALS,
    (SIGMA,),
    _gaussian,
    lambda rng, size, p: rng.normal(p["mu"].value, noise(p), size),
    cdf=Cdf(_gaussian_tails, lambda stats, p: stats.norm(p["mu"].value, noise(p)), _gaussian_part),
)


def _student(y: Any, p: Values) -> Any:
    nu = p["nu"].value
    constant = gammaln((nu + 1) / 2) - gammaln(nu / 2) - jnp.log(nu * math.pi) / 2
    return constant - _log_noise(p) - (nu + 1) / 2 * jnp.log1p(_standard(y, p) ** 2 / nu)


def _student_tails(y: Any, p: Values) -> Tails:
    z, nu = _standard(y, p), p["nu"].value
    ratio = z**2 / nu + 1e-100  # The logarithm is needed at the centre too.
    log_x = -jnp.log1p(ratio)
    outer = beta_tails(nu / 2, 0.5, log_x, jnp.log(ratio) + log_x)[0] - math.log(2)
    inner = log1mexp(outer)
    return jnp.where(z < 0, outer, inner), jnp.where(z < 0, inner, outer)


def _student_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    a, b, nu = _standard(lower, p), _standard(upper, p), p["nu"].value
    ends = [(1 + z**2 / nu) ** ((1 - nu) / 2) for z in (a, b)]
    moment = nu / (nu - 1) * stats.t.pdf(0, nu) * (ends[0] - ends[1])
    return p["mu"].value * mass_between(stats.t(nu), a, b) + noise(p) * moment


STUDENT = Family(
    "student",
    REALS,
    (SIGMA, NU),
    _student,
    lambda rng, size, p: p["mu"].value + noise(p) * rng.standard_t(p["nu"].value, size),
    cdf=Cdf(
        _student_tails,
        lambda stats, p: stats.t(p["nu"].value, p["mu"].value, noise(p)),
        _student_part,
    ),
)


def _lognormal_mean(p: Values) -> np.ndarray:
    exponent = p["mu"].value + noise(p) ** 2 / 2
    return numpy_for(exponent).exp(exponent)


def _lognormal_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    biased = stats.lognorm(noise(p), 0, np.exp(p["mu"].value + noise(p) ** 2))
    return _lognormal_mean(p) * mass_between(biased, lower, upper)


LOGNORMAL = Family(
    "lognormal",
    POSITIVES,
    (SIGMA,),
    lambda y, p: _gaussian(jnp.log(y), p) - jnp.log(y),
    lambda rng, size, p: rng.lognormal(p["mu"].value, noise(p), size),
    _lognormal_mean,
    Cdf(
        lambda y, p: _gaussian_tails(jnp.log(y), p),
        lambda stats, p: stats.lognorm(noise(p), 0, np.exp(p["mu"].value)),
        _lognormal_part,
    ),
    of_logs=True,
)


def _gamma(y: Any, p: Values) -> Any:
    shape, log_ratio = p["shape"].value, jnp.log(y) - p["mu"].log
    constant = shape * p["shape"].log - gammaln(shape)
    return constant + shape * (log_ratio - jnp.exp(log_ratio)) - jnp.log(y)


def _gamma_scale(p: Values) -> Any:
    return p["mu"].value / p["shape"].value


def _gamma_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    biased = stats.gamma(p["shape"].value + 1, 0, _gamma_scale(p))
    return p["mu"].value * mass_between(biased, lower, upper)


GAMMA = Family(
    "gamma",
    POSITIVES,
    (SHAPE,),
    _gamma,
    lambda rng, size, p: np.maximum(rng.gamma(p["shape"].value, _gamma_scale(p), size), TINY),
    cdf=Cdf(
        lambda y, p: gamma_tails(p["shape"].value, y / _gamma_scale(p)),
        lambda stats, p: stats.gamma(p["shape"].value, 0, _gamma_scale(p)),
        _gamma_part,
    ),
)


def _exponential_tails(y: Any, p: Values) -> Tails:
    return _hazard_tails(jnp.log(y) - p["mu"].log)


def _hazard_tails(log_hazard: Any) -> Tails:
    """From the logarithm of the cumulative hazard, which is the lower tail's where it is small."""
    lower = log1mexp(-jnp.exp(jnp.maximum(log_hazard, -40)))
    return jnp.where(log_hazard < -40, log_hazard, lower), -jnp.exp(log_hazard)


EXPONENTIAL = Family(
    "exponential",
    POSITIVES,
    (),
    lambda y, p: -p["mu"].log - y * jnp.exp(-p["mu"].log),
    lambda rng, size, p: np.maximum(rng.exponential(p["mu"].value, size), TINY),
    cdf=Cdf(
        _exponential_tails,
        lambda stats, p: stats.expon(0, p["mu"].value),
        lambda stats, p, *bounds: _gamma_part(stats, {**p, "shape": Linked(1.0)}, *bounds),
    ),
)


def _log_hazard(y: Any, p: Values) -> Any:
    """The logarithm of a Weibull's cumulative hazard."""
    shape = p["shape"].value
    return shape * (jnp.log(y) - p["mu"].log + gammaln(1 + 1 / shape))


def _weibull(y: Any, p: Values) -> Any:
    z = _log_hazard(y, p)
    return p["shape"].log - jnp.log(y) + z - jnp.exp(z)


def _weibull_scale(p: Values) -> np.ndarray:
    return p["mu"].value * special.rgamma(1 + 1 / p["shape"].value)


def _weibull_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    shape = p["shape"].value
    biased = stats.gengamma(1 + 1 / shape, shape, 0, _weibull_scale(p))
    return p["mu"].value * mass_between(biased, lower, upper)


WEIBULL = Family(
    "weibull",
    POSITIVES,
    (SHAPE,),
    _weibull,
    lambda rng, size, p: np.maximum(_weibull_scale(p) * rng.weibull(p["shape"].value, size), TINY),
    cdf=Cdf(
        lambda y, p: _hazard_tails(_log_hazard(y, p)),
        lambda stats, p: stats.weibull_min(p["shape"].value, 0, _weibull_scale(p)),
        _weibull_part,
    ),
)


def concentrations(p: Values) -> tuple[Any, Any]:
    mu, phi = p["mu"].value, p["phi"].value
    return mu * phi, (1 - mu) * phi


def draw_share(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> np.ndarray:
    a, b = (np.maximum(each, TINY) for each in concentrations(p))
    return np.clip(rng.beta(a, b, size), TINY, np.nextafter(1, 0))


def _beta(y: Any, p: Values) -> Any:
    a, b = concentrations(p)
    constant = gammaln(p["phi"].value) - gammaln(a) - gammaln(b)
    return constant + (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y)


def _beta_part(stats: Any, p: Values, lower: Any, upper: Any) -> np.ndarray:
    a, b = concentrations(p)
    return p["mu"].value * mass_between(stats.beta(a + 1, b), lower, upper)


BETA = Family(
    "beta",
    SHARES,
    (PHI,),
    _beta,
    draw_share,
    cdf=Cdf(
        lambda y, p: beta_tails(*concentrations(p), jnp.log(y), jnp.log1p(-y)),
        lambda stats, p: stats.beta(*concentrations(p)),
        _beta_part,
    ),
)
