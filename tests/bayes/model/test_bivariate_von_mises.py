"""The normaliser that stands in for NumPyro's."""

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy.special import gammaln, ive, logsumexp

import pullback as pb
from pullback.bayes.model.tracing.bivariate_von_mises import log_normaliser

from ...reference import assert_close


def test_it_is_the_series_of_bessel_functions():
    kappas = np.geomspace(1e-3, 1e6, 28)
    first, second = np.meshgrid(kappas, kappas)
    correlation, m = 0.97 * np.sqrt(first * second), np.arange(50)[:, None, None]
    powers = gammaln(2 * m + 1) - 2 * gammaln(m + 1) + m * np.log(0.97**2 / 4)
    scaled = logsumexp(powers + np.log(ive(m, first)) + np.log(ive(m, second)), 0)

    def ours():
        sine = dist.SineBivariateVonMises(0.0, 0.0, first, second, correlation, validate_args=False)
        return log_normaliser(sine)

    with jax.enable_x64():
        lowered = jax.jit(ours).lower().compile({"xla_backend_optimization_level": 0})
        assert_close(lowered(), scaled + first + second + 2 * np.log(2 * np.pi), 1e-13)


def test_many_rows_may_each_have_a_concentration():
    def model(x):
        kappa = x * sample("b", dist.HalfNormal())
        sample("y", dist.SineBivariateVonMises(0.0, 0.0, kappa, 2.0, 0.5), obs=np.ones((500, 2)))

    own = dist.SineBivariateVonMises.norm_const
    assert np.isfinite(pb.lower(model, np.linspace(1, 9, 500)).value_and_grad([0.1])[1]).all()
    assert dist.SineBivariateVonMises.norm_const is own
