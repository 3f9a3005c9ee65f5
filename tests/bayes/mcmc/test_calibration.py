"""Simulation-based calibration (Talts et al., arXiv 1804.06788).

With parameters drawn from the prior and data from them, each parameter's rank among independent
posterior draws is uniform. Several independent data sets can share one model, and one run.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import pullback as pb
from pullback.bayes.reparam import centring, fixed_basis

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

GROUPS, ROWS, DRAWS, BINS = 5, 3, 99, 10


def hierarchy(y, prior_scale):
    with numpyro.plate("data sets", y.shape[-1]):
        mu = numpyro.sample("mu", dist.Normal(0, prior_scale))
        tau = numpyro.sample("tau", dist.HalfNormal(prior_scale))
        sigma = numpyro.sample("sigma", dist.LogNormal(0.5, 0.3))
        with numpyro.plate("groups", GROUPS):
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def ranks(seed, copies, prior_scale):
    """(quantities, copies). The likelihood is among them, so that ignoring the data fails too."""
    rng = np.random.default_rng(seed)
    mu, tau = rng.normal(size=copies), np.abs(rng.normal(size=copies))
    sigma, theta = rng.lognormal(0.5, 0.3, copies), mu + tau * rng.normal(size=(GROUPS, copies))
    y = rng.normal(theta, sigma, (ROWS, GROUPS, copies))

    def quantities(mu, tau, sigma, theta):
        terms = stats.norm.logpdf(y, theta[..., None, :, :], sigma[..., None, None, :])
        return np.array([mu, tau, sigma, theta[..., 0, :], terms.sum(axis=(-2, -3))])

    density, sites = pb.lower(hierarchy, y, prior_scale), ["mu", "tau", "sigma", "theta"]
    posterior = pb.sample(density, 1, 500, DRAWS, seed, thin=10, sites=sites, target_accept=0.9)
    assert "Integrated out" in posterior.notes[0]
    drawn = quantities(*(draws[0] for draws in posterior.draws.values()))
    return np.sum(drawn < quantities(mu, tau, sigma, theta)[:, None], axis=1)


def least_p_value(runs, copies, prior_scale=1.0):
    pooled = np.hstack([ranks(seed, copies, prior_scale) for seed in range(runs)])
    counts = [np.bincount(row * BINS // (DRAWS + 1), minlength=BINS) for row in pooled]
    return stats.chisquare(counts, axis=1).pvalue.min()


@pytest.mark.parametrize(
    ("runs", "copies"), [(5, 100), pytest.param(400, 1, marks=pytest.mark.exhaustive)]
)
def test_ranks_are_uniform(runs, copies):
    assert least_p_value(runs, copies) > 0.001


def test_ranks_under_a_wrong_prior_are_not():
    assert least_p_value(3, 100, prior_scale=0.6) < 1e-6


def binomial_groups():
    trials, rng = np.array([[400], [400], [2], [2], [2]]), np.random.default_rng(0)
    tau = np.abs(rng.normal(size=300))
    effects = tau * rng.normal(size=(GROUPS, len(tau)))
    hits = rng.binomial(trials, 1 / (1 + np.exp(-effects)))

    def model():
        scale = numpyro.sample("tau", dist.HalfNormal(1).expand(tau.shape))
        logits = numpyro.sample("effects", dist.Normal(0, scale).expand(effects.shape))
        numpyro.sample("hits", dist.Binomial(trials, logits=logits), obs=hits)

    return pb.lower(model), tau, effects


def test_centring_many_scales_does_not_hang_on_the_seed():
    density = binomial_groups()[0]
    assert all(pb.sample(density, 1, 500, 1, seed, max_depth=7).notes for seed in range(8))


def test_ranks_are_uniform_under_learned_centring():
    density, tau, effects = binomial_groups()
    posterior = pb.sample(density, 1, 500, DRAWS, thin=5, max_depth=7)
    assert "effects by partial centring" in posterior.notes[0]
    drawn = np.hstack([posterior.draws["tau"][0, :, None], posterior.draws["effects"][0]])
    places = np.sum(drawn < np.vstack([tau, effects]), axis=0) * BINS // (DRAWS + 1)
    counts = [np.bincount(row, minlength=BINS) for row in places]
    assert stats.chisquare(counts, axis=1).pvalue.min() > 0.001


def positive_walks(y):
    """Each row is a walk from 1 that stays positive, with a known scale, written as a factor."""
    level = numpyro.sample("level", dist.ImproperUniform(dist.constraints.positive, (), y.shape))
    steps = jnp.diff(level, prepend=np.ones((len(y), 1)))
    numpyro.factor("walk", dist.Normal(0, 0.4).log_prob(steps).sum())
    numpyro.sample("y", dist.Poisson(5 * level), obs=y)


def spatial_counts(y):
    """Each row is a ring of linked effects with a soft sum to zero, and has its own scale."""
    u = numpyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), y.shape))
    numpyro.factor("ring", -jnp.sum((u - jnp.roll(u, 1, 1)) ** 2) / 2)
    numpyro.factor("sum", -jnp.sum(u.sum(1) ** 2) / 2)
    scale = numpyro.sample("scale", dist.LogNormal(-1, 0.3).expand([len(y), 1]))
    numpyro.sample("y", dist.Poisson(5 * jnp.exp(scale * u)), obs=y)


def simulated(model, rng, copies=16, length=12):
    if model is positive_walks:
        walks = 1 + rng.normal(0, 0.4, (20 * copies, length)).cumsum(1)
        level = walks[walks.min(1) > 0][:copies]
        return {"level": level}, rng.poisson(5 * level)
    steps = np.eye(length) - np.roll(np.eye(length), 1, 1)
    u = rng.multivariate_normal(np.zeros(length), np.linalg.inv(steps.T @ steps + 1), copies)
    scale = rng.lognormal(-1, 0.3, (copies, 1))
    return {"level": u, "scale": scale}, rng.poisson(5 * np.exp(scale * u))


@pytest.mark.parametrize("model", [positive_walks, spatial_counts])
@pytest.mark.parametrize(
    "runs",
    [pytest.param(6, marks=pytest.mark.slow), pytest.param(40, marks=pytest.mark.exhaustive)],
)
def test_ranks_are_uniform_in_a_fixed_basis_and_next_to_bounds(model, runs, monkeypatch):
    def fixed(symbols, quadratic, wide, multipliers, budget, evaluate):
        return fixed_basis.FixedBasis(symbols, quadratic, wide, multipliers, evaluate, np.inf)

    monkeypatch.setattr(centring, "_factored", fixed)
    monkeypatch.setattr(fixed_basis, "_ALL_DENSE", 2)
    monkeypatch.setattr(fixed_basis, "_WIDE", 8)
    monkeypatch.setattr("pullback.bayes.reparam.choice._KEPT", 0)
    monkeypatch.setattr("pullback.bayes.reparam.choice._WORTHWHILE", 0)
    monkeypatch.setattr("pullback.bayes.reparam.choice._UNNOTICED", np.inf)
    places = []
    for seed in range(runs):
        truth, y = simulated(model, np.random.default_rng(seed))
        posterior = pb.sample(pb.lower(model, y), 1, 300, DRAWS, seed, thin=4, max_depth=6)
        assert "level by partial centring" in posterior.notes[0]
        own = [np.sum(posterior.draws[site][0] < v, axis=0) for site, v in truth.items()]
        places.append(np.hstack(own) * BINS // (DRAWS + 1))
    counts = [np.bincount(column, minlength=BINS) for column in np.vstack(places).T]
    assert stats.chisquare(counts, axis=1).pvalue.min() > 2e-4
