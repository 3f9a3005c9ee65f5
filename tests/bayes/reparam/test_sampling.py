"""Whole runs on funnels, against posteriors that quadrature gives."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import pullback as pb

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

SHARES = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
TRIALS = np.repeat([2000, 3], [3, 17])
HITS = np.random.default_rng(1).binomial(TRIALS, special.expit(0.1 * np.sin(np.arange(20))))


def assert_uniform(posterior, site, shares):
    """`shares` is the exact distribution function at the draws. Within 4.5 standard errors."""
    ess = posterior.summary(site)[["ess_bulk", "ess_tail"]].min(axis=None)
    assert ess > 1000
    below = np.mean(shares.reshape(-1, 1) < SHARES, axis=0)
    assert (abs(below - SHARES) < 4.5 * np.sqrt(SHARES * (1 - SHARES) / min(ess, 4000))).all()


def on_grid(grid, log_weights, draws):
    weights = np.exp(log_weights - log_weights.max())
    return np.interp(draws, grid, (np.cumsum(weights) - weights / 2) / weights.sum())


def test_neals_funnel():
    def model():
        sample("x", dist.Normal(0, jnp.exp(sample("v", dist.Normal(0, 3)) / 2)).expand([9]))

    posterior = pb.sample(pb.lower(model), progress=False)
    v, x = posterior.draws.values()
    assert_uniform(posterior, "v", stats.norm.cdf(v / 3))
    assert_uniform(posterior, "x", stats.norm.cdf(x[..., 0] / np.exp(v / 2)))
    assert posterior.divergences == 0


def schools():
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau).expand([8])), ERRORS), obs=EFFECTS)


def test_a_light_tailed_scale_does_not_diverge():
    def model():
        sample("x", dist.Normal(0, sample("tau", dist.HalfNormal(5))).expand([8]))

    posterior = pb.sample(pb.lower(model), progress=False)
    assert_uniform(posterior, "tau", stats.halfnorm.cdf(posterior.draws["tau"] / 5))
    assert posterior.divergences == 0


def test_a_funnel_that_remains_beside_integrated_effects_still_diverges():
    def model():
        schools()
        sample("x", dist.Logistic(0, sample("width", dist.HalfNormal(1))).expand([3]))

    posterior = pb.sample(pb.lower(model), draws=2000, progress=False)
    assert posterior.notes[0].startswith("Integrated out theta")
    assert "diverged" in posterior.warnings[0] and "width is under" in posterior.warnings[0]


def test_centred_schools():
    density = pb.lower(schools)
    posterior = pb.sample(density, progress=False)
    mu, tau, theta = posterior.draws.values()
    grid = np.linspace(-12, 6, 600)
    likelihood = [
        stats.multivariate_normal.logpdf(EFFECTS, cov=np.diag(ERRORS**2 + t**2) + 25)
        for t in np.exp(grid)
    ]
    weights = likelihood + stats.cauchy.logpdf(np.exp(grid) / 5) + grid
    assert_uniform(posterior, "tau", on_grid(grid, weights, np.log(tau)))
    precision = tau**-2 + ERRORS[0] ** -2
    mean = (mu / tau**2 + EFFECTS[0] / ERRORS[0] ** 2) / precision
    assert_uniform(posterior, "theta", stats.norm.cdf((theta[..., 0] - mean) * precision**0.5))
    assert posterior.divergences <= 2
    assert "Integrated out theta (8 parameters)" in str(posterior)
    last = np.array([mu[-1, -1], np.log(tau[-1, -1]), *theta[-1, -1]])
    assert posterior.stats["log_density"][-1, -1] == pytest.approx(density.value_and_grad(last)[0])

    written = pb.sample(density, reparameterize=False, progress=False)
    assert not written.notes
    assert written.summary("tau")["ess_bulk"].item() < 500


def uneven():
    effect = sample("effect", dist.Normal(0, sample("sd", dist.HalfNormal(1))).expand([20]))
    sample("y", dist.Binomial(TRIALS, logits=effect), obs=HITS)


@pytest.fixture(scope="module")
def uneven_density():
    return pb.lower(uneven)


def test_uneven_groups(uneven_density):
    posterior = pb.sample(uneven_density, draws=2000, progress=False)
    assert posterior.notes == ["Reparameterised effect by partial centring."]
    assert posterior.divergences <= 2
    log_sd, z = np.linspace(-10, 1, 150), np.linspace(-6, 6, 1201)
    effects = np.exp(log_sd)[:, None] * z
    hits, trials = HITS[:, None, None], TRIALS[:, None, None]
    terms = hits * effects - trials * np.logaddexp(0, effects) - z**2 / 2
    each = special.logsumexp(terms, axis=2)
    weights = each.sum(axis=0) - np.exp(2 * log_sd) / 2 + log_sd
    assert_uniform(posterior, "sd", on_grid(log_sd, weights, np.log(posterior.draws["sd"])))
    order = np.argsort(effects, axis=None)
    for group in (0, 19):
        joint = (terms[group] + (weights - each[group])[:, None]).ravel()[order]
        shares = on_grid(effects.ravel()[order], joint, posterior.draws["effect"][..., group])
        assert_uniform(posterior, "effect", shares)


def test_a_chain_depends_on_its_seed_alone(uneven_density):
    first = pb.sample(uneven_density, 3, draws=50, progress=False)
    again = pb.sample(pb.lower(uneven), 2, draws=50, threads=1, progress=False)
    assert first.notes
    np.testing.assert_array_equal(first.draws["effect"][:2], again.draws["effect"])


@pytest.mark.parametrize(
    "options",
    [{}, {"reparameterize": False}, pytest.param({"engine": "xla"}, marks=pytest.mark.slow)],
)
def test_obs_mask_samples_only_the_missing_entries(options):
    y = np.array([np.nan, 0.5, 1, np.nan, 1.5])

    def model():
        mean = sample("mean", dist.Normal())
        with numpyro.plate("row", 5):
            sample("y", dist.Normal(mean), obs=y, obs_mask=~np.isnan(y))

    posterior = pb.sample(pb.lower(model), 2, draws=3000, progress=False, **options)
    assert not posterior.warnings
    assert "3 entries of y_unobserved" in posterior.notes[0]
    assert not posterior.draws["y_unobserved"][..., [1, 2, 4]].any()
    imputed = posterior.draws["y"][..., 3]
    assert (imputed.mean(), imputed.var()) == pytest.approx((0.75, 1.25), abs=0.1)
