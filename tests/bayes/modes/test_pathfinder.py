"""`pathfinder`, against posteriors that are known exactly."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import pullback as pb


def test_a_correlated_normal_in_unequal_units(tmp_path):
    mean, sd = np.array([1.0, -20, 300, 0]), np.array([0.01, 1, 100, 3])
    covariance = 0.9 ** np.abs(np.subtract.outer(range(4), range(4))) * np.outer(sd, sd)
    density = pb.lower(lambda: numpyro.sample("x", dist.MultivariateNormal(mean, covariance)))
    posterior = pb.pathfinder(density, 4000)
    z = np.linalg.solve(np.linalg.cholesky(covariance), (posterior.draws["x"][0] - mean).T)
    np.testing.assert_allclose(z @ z.T / 4000, np.eye(4), atol=0.12)
    np.testing.assert_allclose(z.mean(axis=1), 0, atol=0.1)
    assert not posterior.warnings and "Pathfinder" in str(posterior)
    posterior.save(tmp_path)
    assert pb.load(tmp_path).elbos == posterior.elbos


def test_modes_get_their_mass_whatever_the_paths_that_found_them():
    mixture = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.2, 0.8])), dist.Normal(np.array([-1, 2.0]), 0.1)
    )
    x = pb.pathfinder(pb.lower(lambda: numpyro.sample("x", mixture)), paths=16).draws["x"]
    assert np.mean(x < 0) == pytest.approx(0.2, abs=0.04)


def test_a_mode_that_no_start_near_zero_leads_to_is_found():
    y = 100 + np.random.default_rng(1).normal(size=40)

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 7))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfCauchy(5))), obs=y)

    # The mode near 28, where the noise explains the data, has exp(-75) of the mass.
    assert pb.pathfinder(pb.lower(model)).draws["mean"].mean() == pytest.approx(y.mean(), abs=0.1)


def test_a_mode_far_across_the_prior_gets_its_mass():
    def model():
        x = numpyro.sample("x", dist.Normal(50, 50))
        numpyro.sample("y", dist.Normal(x * (100 - x) / 100, 0.1), obs=16.0)

    assert np.mean(pb.pathfinder(pb.lower(model)).draws["x"] > 50) == pytest.approx(0.5, abs=0.05)


def test_the_best_of_very_many_modes_is_sought_and_doubted():
    angles = 2 * np.pi * np.arange(200)

    def model():
        wave = jnp.sin(angles / numpyro.sample("period", dist.LogNormal(3, 1)))
        noise = np.random.default_rng(0).normal(0, 0.7, 200)
        numpyro.sample("y", dist.Normal(wave, 0.7), obs=np.sin(angles / 29.5) + noise)

    with pytest.warns(pb.SamplingWarning, match="different modes"):
        period = pb.pathfinder(pb.lower(model)).draws["period"]
    assert period.mean() == pytest.approx(29.5, abs=0.3)


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
@pytest.mark.parametrize("counts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_draws_of_a_scale_reach_down_towards_zero(counts):
    y = np.array([3, 5, 4, 6, 2, 5, 4, 7] if counts else [-2, 0.4, 3.2, 1, -0.3, 1.4, 3.9, -2.9])
    prior = dist.HalfNormal() if counts else dist.LogUniform(1e-6, 10)

    def model():
        u = numpyro.sample("u", dist.Normal(0, numpyro.sample("tau", prior)).expand([8]))
        numpyro.sample("y", dist.Poisson(4 * jnp.exp(u)) if counts else dist.Normal(u, 1.3), obs=y)

    tau, z = np.geomspace(1.1e-6, 9, 300), np.linspace(-6, 6, 121)
    u, rows = tau[:, None, None] * z, y[:, None]
    each = stats.poisson.pmf(rows, 4 * np.exp(u)) if counts else stats.norm.pdf(rows, u, 1.3)
    weights = (each @ stats.norm.pdf(z)).prod(axis=1) * (tau * stats.norm.pdf(tau) if counts else 1)
    exact = np.average(np.log(tau), weights=weights)
    found = np.log(pb.pathfinder(pb.lower(model), 2000).draws["tau"]).mean()
    assert found == pytest.approx(exact, abs=0.2 if counts else 0.4)


def two_even_modes(left):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (21,)))
    right = dist.Normal().log_prob(x[1:]).sum()
    numpyro.factor("gate", dist.Normal(1, 0.01).log_prob(jnp.abs(x[0])))
    numpyro.factor("rest", jnp.where(x[0] > 0, right, left(x[1:]).sum()))


def test_a_correlated_mode_gets_its_mass_beside_one_that_is_easy_to_fit():
    def pairs(x):
        turned = x.reshape(10, 2) @ np.array([[1, 1], [1, -1]]) / 2**0.5
        return dist.Normal(0, np.array([7.0, 0.1])).log_prob(turned)

    posterior = pb.pathfinder(pb.lower(two_even_modes, pairs))
    assert np.mean(posterior.draws["x"][0, :, 0] > 0) == pytest.approx(0.5, abs=0.05)


def test_a_mode_that_no_normal_covers_is_a_warning_beside_one_that_is_covered():
    with pytest.warns(pb.SamplingWarning, match="do not trust"):
        pb.pathfinder(pb.lower(two_even_modes, dist.StudentT(0.3).log_prob))


def test_effects_are_integrated_out_and_the_result_is_a_whole_posterior():
    y = np.random.default_rng(0).normal(0, 2, 60)

    def model(y):
        u = numpyro.sample(
            "u", dist.Normal(0, numpyro.sample("tau", dist.LogNormal())).expand([60])
        )
        numpyro.sample("y", dist.Normal(u), obs=y)

    posterior = pb.pathfinder(density := pb.lower(model, y))
    tau = np.exp(grid := np.linspace(-2, 2, 400))
    weights = stats.norm.pdf(y[:, None], 0, np.hypot(tau, 1)).prod(axis=0) * stats.norm.pdf(grid)
    assert posterior.draws["tau"].mean() == pytest.approx(np.average(tau, weights=weights), 0.02)
    point = np.append(np.log(posterior.draws["tau"][0, 0]), posterior.draws["u"][0, 0])
    assert posterior.stats["log_density"][0, 0] == pytest.approx(density.value_and_grad(point)[0])
    assert posterior.predict()["y"].shape == (1, 1000, 60)
    assert np.isfinite(posterior.kfold(2).elpd)


def test_a_poor_cover_is_a_warning_and_bad_requests_are_refused():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([30]))
        numpyro.sample("y", dist.Normal(jnp.square(x), 0.1))

    density = pb.lower(model)
    with pytest.warns(pb.SamplingWarning, match="do not trust"):
        pb.pathfinder(density, paths=2)
    for options in ({"paths": 0}, {"draws": 1.5}, {"seed": -1}, {"init": {"z": 1}}):
        with pytest.raises(pb.InputError, match=next(iter(options))):
            pb.pathfinder(density, **options)
