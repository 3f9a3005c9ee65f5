import jax
import numpy as np
import pytest
from numpyro import handlers
from scipy import special, stats

from pullback.regression.families.observation import Observation
from pullback.regression.families.table import FAMILIES
from pullback.regression.model import LinearPredictor, Regression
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
    kind, priors = FAMILIES[family], [Prior("normal", (0.0, 1.0))]
    mean = LinearPredictor(x[:, None], priors, link=kind.links[0], origin=offset)
    scalars = {parameter.name: (UNIT, 1.0) for parameter in kind.parameters}
    model = Regression(kind, y, {"mu": mean}, scalars, Observation(np.full(9, 5)))
    with jax.enable_x64():
        site = traced(model, {"beta": np.array([0.7]), "sigma": 1.5, "shape": 1.5})["y"]
        np.testing.assert_allclose(
            site["fn"].log_prob(y), reference(y, offset + 0.7 * x), rtol=1e-6
        )
