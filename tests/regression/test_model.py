import jax
import numpy as np
import pytest
from numpyro import handlers
from scipy import special, stats

from pullback.regression.model import Grouping, MixedModel
from pullback.regression.priors import Prior

UNIT = Prior("half_normal", (1.0,))


def traced(model, values):
    return handlers.trace(handlers.substitute(model, values)).get_trace()


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        ("gaussian", lambda y, eta: stats.norm.logpdf(y, eta, 1.5)),
        ("bernoulli", lambda y, eta: stats.bernoulli.logpmf(y, special.expit(eta))),
        ("binomial", lambda y, eta: stats.binom.logpmf(y, 5, special.expit(eta))),
        ("poisson", lambda y, eta: stats.poisson.logpmf(y, np.exp(eta))),
        (
            "negative_binomial",
            lambda y, eta: stats.nbinom.logpmf(y, 1.5, 1.5 / (1.5 + np.exp(eta))),
        ),
    ],
)
def test_likelihoods_equal_scipy(family, reference):
    rng = np.random.default_rng(0)
    y, (x, offset) = (
        rng.integers(2 if family == "bernoulli" else 6, size=9),
        rng.normal(size=(2, 9)),
    )
    dispersion = UNIT if family in ("gaussian", "negative_binomial") else None
    priors = [Prior("normal", (0.0, 1.0))]
    model = MixedModel(y, x[:, None], priors, (), family, dispersion, np.full(9, 5), offset)
    with jax.enable_x64():
        site = traced(model, {"beta": np.array([0.7]), "sigma": 1.5, "shape": 1.5})["y"]
        np.testing.assert_allclose(
            site["fn"].log_prob(y), reference(y, offset + 0.7 * x), rtol=1e-6
        )


def test_stretching_leaves_the_distribution_of_the_effects_as_it_was():
    rng = np.random.default_rng(0)
    tau, correlation = np.array([0.5, 2.0, 1.0]), np.corrcoef(rng.normal(size=(3, 5)))
    information = rng.uniform(0, 30, (1, 3))
    grouping = Grouping(
        np.zeros(1, int), 1, np.ones((1, 3)), [UNIT] * 3, 2.0, "", information, np.ones(1)
    )
    model = MixedModel(np.zeros(1), np.zeros((1, 0)), [], [grouping], dispersion_prior=UNIT)
    fixed = {"sigma": 1.0, "tau": tau, "L": np.linalg.cholesky(correlation)}

    def effects(z):
        trace = traced(model, fixed | {f"z.{k}": z[k : k + 1] for k in range(3)})
        b = jax.numpy.concatenate([trace[f"b.{k}"]["value"] for k in range(3)])
        return b, (b, sum(trace[f"z.{k}"]["fn"].log_prob(z[k : k + 1]) for k in range(3)))

    with jax.enable_x64():
        jacobian, (b, log_prior) = jax.jit(jax.jacfwd(effects, has_aux=True))(rng.normal(size=3))
    expected = stats.multivariate_normal(cov=np.outer(tau, tau) * correlation).logpdf(b)
    assert float(log_prior) - np.linalg.slogdet(jacobian)[1] == pytest.approx(expected)
