"""Each NumPy sampler draws from the distribution that NumPyro means."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

from pullback.bayes.predictive.samplers import _SAMPLERS, sampler_of

DRAWS = 20_000
SHARES = np.array([0.2, 0.5, 0.3])
COVARIANCE = np.array([[2.0, -0.9], [-0.9, 1.0]])
LINEAR = stats.rv_discrete(values=([0, 1, 2], SHARES))
CASES = [
    (lambda: dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    (lambda: dist.LogNormal(0.5, 0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    (lambda: dist.StudentT(3.0, 1.0, 2.0), stats.t(3, 1, 2)),
    (lambda: dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
    (lambda: dist.Laplace(1.0, 2.0), stats.laplace(1, 2)),
    (lambda: dist.Logistic(1.0, 2.0), stats.logistic(1, 2)),
    (lambda: dist.HalfNormal(2.0), stats.halfnorm(0, 2)),
    (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
    (lambda: dist.Uniform(1.0, 4.0), stats.uniform(1, 3)),
    (lambda: dist.Exponential(2.0), stats.expon(0, 0.5)),
    (lambda: dist.Gamma(3.0, 2.0), stats.gamma(3, 0, 0.5)),
    (lambda: dist.InverseGamma(3.0, 2.0), stats.invgamma(3, 0, 2)),
    (lambda: dist.Weibull(2.0, 3.0), stats.weibull_min(3, 0, 2)),
    (lambda: dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    (lambda: dist.TruncatedNormal(-100.0, 2.0, low=0.0), stats.truncnorm(50, np.inf, -100, 2)),
    (lambda: dist.TruncatedNormal(1.0, 2.0, high=2.0), stats.truncnorm(-np.inf, 0.5, 1, 2)),
    (lambda: dist.TruncatedNormal(45.0, low=0.95, high=1.0), stats.truncnorm(-44.05, -44, 45)),
    (lambda: dist.BernoulliProbs(0.2), stats.bernoulli(0.2)),
    (lambda: dist.BernoulliLogits(np.log(0.25)), stats.bernoulli(0.2)),
    (lambda: dist.BinomialProbs(0.2, 9), stats.binom(9, 0.2)),
    (lambda: dist.BinomialLogits(np.log(0.25), 9), stats.binom(9, 0.2)),
    (lambda: dist.BetaBinomial(2.0, 5.0, 9), stats.betabinom(9, 2, 5)),
    (lambda: dist.Poisson(3.0), stats.poisson(3)),
    (lambda: dist.GammaPoisson(3.0, 0.5), stats.nbinom(3, 1 / 3)),
    (lambda: dist.NegativeBinomial2(6.0, 3.0), stats.nbinom(3, 1 / 3)),
    (lambda: dist.NegativeBinomialLogits(3.0, np.log(2)), stats.nbinom(3, 1 / 3)),
    (lambda: dist.NegativeBinomialProbs(3.0, 2 / 3), stats.nbinom(3, 1 / 3)),
    (lambda: dist.CategoricalProbs(SHARES), LINEAR),
    (lambda: dist.CategoricalLogits(np.log(SHARES) + 4), LINEAR),
    (lambda: dist.OrderedLogistic(1.0, 1 + stats.logistic.ppf([0.2, 0.7])), LINEAR),
    (lambda: dist.Dirichlet(np.array([0.5, 2.0, 0.1])), stats.beta(0.1, 2.5)),
    (lambda: dist.MultivariateNormal(np.array([0.0, 3.0]), COVARIANCE), stats.norm(3, 1)),
    (lambda: dist.LKJCholesky(4, 1.5), stats.beta(2.5, 2.5, -1, 2)),
    (
        lambda: dist.TransformedDistribution(dist.Exponential(1.0), AffineTransform(2.0, 3.0)),
        stats.expon(2, 3),
    ),
]


@pytest.fixture(scope="module")
def drawn():
    """One program for all the parameters: run eagerly, each operation would be compiled."""
    samplers = []

    def parameters():
        made = [make() for make, _ in CASES]
        found = [sampler_of(each, each.event_dim) for each in made]
        samplers.extend((type(d), d.event_shape, f[0]) for d, f in zip(made, found, strict=True))
        return [own for _, own in found]

    values, rng = jax.jit(parameters)(), np.random.default_rng(0)
    return [
        (kind, sampler(rng, (DRAWS, *shape), *(np.asarray(p, float)[None] for p in own)))
        for (kind, shape, sampler), own in zip(samplers, values, strict=True)
    ]


def test_every_sampler_has_a_case(drawn):
    assert {kind for kind, _ in drawn} >= set(_SAMPLERS)


@pytest.mark.parametrize("case", range(len(CASES)))
def test_draws_follow_the_distribution(drawn, case):
    (kind, draws), exact = drawn[case], CASES[case][1]
    if kind is dist.LKJCholesky:
        draws = np.sum(draws[:, 3] * draws[:, 2], axis=-1)  # a correlation
    if kind is dist.MultivariateNormal:
        np.testing.assert_allclose(np.cov(draws.T), COVARIANCE, atol=0.07)
    draws = draws.reshape(DRAWS, -1)[:, -1]
    points = exact.ppf(np.linspace(0.02, 0.98, 25))
    np.testing.assert_allclose(np.mean(draws[:, None] <= points, 0), exact.cdf(points), atol=0.014)
