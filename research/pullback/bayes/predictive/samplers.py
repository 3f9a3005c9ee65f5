"""NumPyro's common distributions drawn by NumPy, which needs no compilation.

A sampler takes a generator, the shape to fill and the named parameters, each with a leading axis
of draws and as many axes after it as it needs to broadcast against the result.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import AffineTransform
from scipy.special import expit, log_ndtr, ndtri_exp, softmax

from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.predictive.host_drawn import HostDrawn, poisson

Sampler = Callable[..., np.ndarray]
Rng = np.random.Generator
Shape = tuple[int, ...]


def _gamma(rng: Rng, size: Shape, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """A small shape underflows to zero, which is outside the support."""
    return np.maximum(rng.gamma(shape, 1 / rate, size), np.finfo(float).tiny)


def _inside_unit_interval(shares: np.ndarray) -> np.ndarray:
    """Small concentrations give shares that round to 0 or 1. NumPyro clips them too."""
    return np.clip(shares, np.finfo(float).tiny, 1 - np.finfo(float).eps)


def _beta(rng: Rng, size: Shape, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _inside_unit_interval(rng.beta(a, b, size))


def _gamma_poisson(rng: Rng, size: Shape, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return poisson(rng, size, _gamma(rng, size, shape, rate))


def _binomial(rng: Rng, size: Shape, count: np.ndarray, share: np.ndarray) -> np.ndarray:
    return rng.binomial(count.astype(np.int64), share, size)


def _categorical(rng: Rng, size: Shape, shares: np.ndarray) -> np.ndarray:
    sums = np.cumsum(shares, axis=-1)
    return np.sum(rng.random((*size, 1)) * sums[..., -1:] > sums[..., :-1], axis=-1)


def _dirichlet(rng: Rng, size: Shape, concentration: np.ndarray) -> np.ndarray:
    """In logarithms, since Gamma(a) = Gamma(a + 1) U^(1/a) underflows for a small a."""
    logs = np.log(rng.gamma(concentration + 1, 1, size)) - rng.exponential(1, size) / concentration
    return _inside_unit_interval(softmax(logs, axis=-1))


def _multivariate_normal(rng: Rng, size: Shape, loc: np.ndarray, root: np.ndarray) -> np.ndarray:
    return loc + np.einsum("...ij,...j->...i", root, rng.standard_normal(size))


def _lkj_cholesky(rng: Rng, size: Shape, concentration: np.ndarray) -> np.ndarray:
    """Bartlett's factor of a Wishart with 2 c + d - 1 degrees of freedom, with rows of length 1."""
    rows = np.arange(size[-1])
    factor = np.tril(rng.standard_normal(size), -1)
    freedom = 2 * concentration[..., None] + size[-1] - 1 - rows
    factor[..., rows, rows] = np.sqrt(rng.chisquare(freedom, size[:-1]))
    return factor / np.linalg.norm(factor, axis=-1, keepdims=True)


def _truncated_normal(rng: Rng, size: Shape, *parameters: np.ndarray) -> np.ndarray:
    """The inverse distribution function, in logarithms and mirrored into the lower tail."""
    loc, scale, low, high = parameters
    step = np.where(low + high > 2 * loc, -scale, scale)
    ends, share = [log_ndtr((end - loc) / step) for end in (low, high)], rng.random(size)
    z = ndtri_exp(np.logaddexp(ends[0] + np.log(share), ends[1] + np.log1p(-share)))
    return np.clip(loc + step * z, low, high)


_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_GAMMA_POISSON = ("concentration rate", _gamma_poisson)
_SAMPLERS: dict[Any, tuple[str, Sampler]] = {
    dist.Normal: ("loc scale", lambda r, n, m, s: m + s * r.standard_normal(n)),
    dist.LogNormal: ("loc scale", lambda r, n, m, s: np.exp(m + s * r.standard_normal(n))),
    dist.StudentT: ("df loc scale", lambda r, n, df, m, s: m + s * r.standard_t(df, n)),
    dist.Cauchy: ("loc scale", lambda r, n, m, s: m + s * r.standard_cauchy(n)),
    dist.Laplace: ("loc scale", lambda r, n, m, s: m + s * r.laplace(size=n)),
    dist.Logistic: ("loc scale", lambda r, n, m, s: m + s * r.logistic(size=n)),
    dist.HalfNormal: ("scale", lambda r, n, s: s * np.abs(r.standard_normal(n))),
    dist.HalfCauchy: ("scale", lambda r, n, s: s * np.abs(r.standard_cauchy(n))),
    dist.Uniform: ("low high", lambda r, n, low, high: low + (high - low) * r.random(n)),
    dist.Exponential: ("rate", lambda r, n, rate: r.standard_exponential(n) / rate),
    dist.Gamma: ("concentration rate", _gamma),
    dist.InverseGamma: ("concentration rate", lambda r, n, a, b: 1 / _gamma(r, n, a, b)),
    dist.Weibull: ("scale concentration", lambda r, n, s, k: s * r.weibull(k, n)),
    dist.Beta: ("concentration1 concentration0", _beta),
    dist.BernoulliProbs: ("probs", lambda r, n, p: r.random(n) < p),
    dist.BernoulliLogits: ("logits", lambda r, n, x: r.random(n) < expit(x)),
    dist.BinomialProbs: ("total_count probs", _binomial),
    dist.BinomialLogits: ("total_count logits", lambda r, n, k, x: _binomial(r, n, k, expit(x))),
    dist.BetaBinomial: (
        "total_count concentration1 concentration0",
        lambda r, n, k, a, b: _binomial(r, n, k, r.beta(a, b, n)),
    ),
    dist.Poisson: ("rate", poisson),
    dist.GammaPoisson: _GAMMA_POISSON,
    dist.NegativeBinomial2: _GAMMA_POISSON,
    dist.NegativeBinomialLogits: _GAMMA_POISSON,
    dist.NegativeBinomialProbs: _GAMMA_POISSON,
    dist.CategoricalProbs: ("probs", _categorical),
    dist.CategoricalLogits: ("probs", _categorical),
    dist.OrderedLogistic: ("probs", _categorical),
    dist.Dirichlet: ("concentration", _dirichlet),
    dist.MultivariateNormal: ("loc scale_tril", _multivariate_normal),
    dist.LKJCholesky: ("concentration", _lkj_cholesky),
}
_EVENT_AXES = {_categorical: (1,), _dirichlet: (1,), _multivariate_normal: (1, 2)}


def sampler_of(distribution: dist.Distribution, rank: int) -> tuple[Sampler, list[Any]] | None:
    """A sampler of values with `rank` axes and its parameters, or None if JAX must draw them."""
    base = unwrapped(distribution)
    if type(base) is dist.TransformedDistribution:
        return _shifted(base, rank)
    if isinstance(base, HostDrawn):
        sampler, parameters = base.host_sampler()
        return sampler, [_with_rank(value, rank) for value in parameters]
    if type(base) in _TRUNCATED and type(normal := base.base_dist) is dist.Normal:
        ends = getattr(base, "low", -np.inf), getattr(base, "high", np.inf)
        return _truncated_normal, [_with_rank(v, rank) for v in (normal.loc, normal.scale, *ends)]
    if type(base) not in _SAMPLERS:
        return None
    names, sampler = _SAMPLERS[type(base)]
    events = _EVENT_AXES.get(sampler, (0, 0, 0))
    return sampler, [
        _with_rank(getattr(base, name), rank - base.event_dim + own)
        for name, own in zip(names.split(), events, strict=False)
    ]


def _shifted(transformed: Any, rank: int) -> tuple[Sampler, list[Any]] | None:
    inner, (change, *more) = sampler_of(transformed.base_dist, rank), transformed.transforms
    if inner is None or more or type(change) is not AffineTransform:
        return None
    sampler, parameters = inner
    outer = [_with_rank(value, rank) for value in (change.loc, change.scale)]
    return lambda r, n, m, s, *own: m + s * sampler(r, n, *own), outer + parameters


def _with_rank(value: Any, rank: int) -> Any:
    return jnp.reshape(value, (1,) * (rank - jnp.ndim(value)) + jnp.shape(value))
