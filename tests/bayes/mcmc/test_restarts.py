"""Chains that start badly, and the warnings on what the draws have missed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import pullback as pb
from pullback.bayes.mcmc import restarts, tails
from pullback.bayes.reparam import choice

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")


def two_modes(log_odds, width):
    """The one at -1.5 has these odds, and in `rest` this width."""
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    rest = numpyro.sample("rest", dist.ImproperUniform(dist.constraints.real, (), (10,)))
    right = dist.Normal(1.5, 0.05).log_prob(x) + dist.Normal().log_prob(rest).sum()
    left = dist.Normal(-1.5, 0.05).log_prob(x) + dist.Normal(0, width).log_prob(rest).sum()
    numpyro.factor("density", jnp.logaddexp(right, left + log_odds))


@pytest.fixture
def dear(monkeypatch):
    monkeypatch.setattr(restarts, "DEAR", 0)


def test_chains_leave_a_negligible_mode_and_their_draws_are_exact(dear):
    density = pb.lower(two_modes, -80.0, 1.0)
    posterior = pb.sample(density, 8, 200, 200, thin=3)
    assert posterior.notes and all(note.startswith("Restarted chain") for note in posterior.notes)
    assert stats.kstest(posterior.draws["x"].ravel(), stats.norm(1.5, 0.05).cdf).pvalue > 1e-4
    assert stats.kstest(posterior.draws["rest"].ravel(), stats.norm.cdf).pvalue > 1e-4
    fewer = pb.sample(density, 3, 200, 20, thin=3, threads=1)
    np.testing.assert_array_equal(fewer.draws["x"], posterior.draws["x"][:3, :20])


@pytest.mark.parametrize(("log_odds", "width"), [(-3.0, 1.0), (0.0, 100.0)])
def test_a_mode_with_mass_keeps_its_chains_however_low_it_is(dear, log_odds, width):
    posterior = pb.sample(pb.lower(two_modes, log_odds, width), 8, 300, 300)
    assert not posterior.notes
    assert "different modes" in posterior.warnings[-1]


def test_a_correlated_mode_keeps_its_chains_before_they_have_learnt_its_width(dear, monkeypatch):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (61,)))
        pairs, gate = x[1:].reshape(30, 2) @ np.array([[1, 1], [1, -1]]) / 2**0.5, x[0]
        widths = jnp.where(gate > 0, 0.02, np.array([7.0, 0.1]))
        numpyro.factor("gate", dist.Normal(1, 0.01).log_prob(jnp.abs(gate)))
        numpyro.factor("pairs", dist.Normal(0, widths).log_prob(pairs).sum())

    def sides():
        return pb.sample(density, 16, 60, 4, reparameterize=False).draws["x"][:, -1, 0] > 0

    density = pb.lower(model)
    found = sides()
    monkeypatch.setattr(restarts, "MARGIN", np.inf)
    assert found.tolist() == sides().tolist() and 0 < found.mean() < 1


@pytest.mark.parametrize(("width", "missed"), [(14.0, True), (11.0, False)])
def test_a_mode_that_all_chains_miss_is_reported_if_it_has_mass(width, missed):
    def model():
        mean = numpyro.sample("mean", dist.Normal(0, width))
        noise = dist.Normal(mean, numpyro.sample("sd", dist.HalfCauchy(5)))
        numpyro.sample("y", noise, obs=np.array([100, 101, 99.5, 100.2, 100.4, 99]))

    # By quadrature, the mode at 100 has 82% of the mass under the wider prior, and none otherwise.
    posterior = pb.sample(pb.lower(model))
    assert posterior.draws["mean"].max() < 90
    assert any("mode where mean is near 100" in text for text in posterior.warnings) == missed


@pytest.mark.parametrize(
    ("others", "scale", "missed"), [(1, 500, True), (1, 50, False), (400, 500, True)]
)
def test_a_mode_far_across_the_prior_is_reported(others, scale, missed):
    def model():
        numpyro.sample("rest", dist.Normal().expand([others]))
        mean = numpyro.sample("mean", dist.Normal(0, scale))
        numpyro.sample("y", dist.StudentT(3, mean), obs=np.repeat([0.0, 300.0], 5))

    # The likelihood is symmetric, so the mode at 300 has the odds exp(-0.18), or exp(-18).
    posterior = pb.sample(pb.lower(model), 2, 300, 300)
    assert any("mode where mean is near 300" in text for text in posterior.warnings) == missed


def test_a_stalled_chain_is_restarted_even_from_a_given_start():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor(
            "ripples", jax.lax.stop_gradient(jnp.where(x > 20, jnp.sin(1e5 * x), 0.0) * 300)
        )

    posterior = pb.sample(pb.lower(model), 2, 300, 300, init=[{"x": 0.0}, {"x": 50.0}])
    assert len(posterior.notes) == 1 and "chain 1" in posterior.notes[0]
    assert "had stalled" in posterior.notes[0] and abs(posterior.draws["x"]).max() < 6


def test_only_starts_far_out_in_a_prior_are_moved(monkeypatch):
    def model():
        length = numpyro.sample("length", dist.Weibull(8, 30))
        numpyro.sample("u", dist.Normal(numpyro.sample("mu", dist.Normal()), length / 1000))

    monkeypatch.setattr(choice, "_CHEAP", 0)
    density, start = pb.lower(model), np.array([-1.5, -1.5, -1.5])
    moved = density.constrain(choice.Geometry(density, False).plausible(start)[None])
    assert [v.item() for v in moved.values()] == pytest.approx([8, -1.5, -1.5], rel=0.02)


def test_a_stuck_chain_is_named():
    posterior = pb.sample(pb.lower(lambda: numpyro.sample("x", dist.Normal())), 3, 100, 100)
    posterior.stats["accept"][2] = 0.009
    assert "Chain 2 is stuck: it accepts 0.9%" in posterior.warnings[-1]


@pytest.mark.parametrize(
    ("prior", "heavy"),
    [(dist.HalfCauchy(1), True), (dist.Exponential(1), False), (dist.StudentT(6), False)],
)
def test_a_tail_too_heavy_for_a_standard_deviation_is_reported(prior, heavy):
    posterior = pb.sample(pb.lower(lambda: numpyro.sample("x", prior)))
    assert any(text.startswith("x has a heavy tail") for text in posterior.warnings) == heavy
    # The same from quantiles, for chains that never get to the farthest 0.5%.
    like = stats.halfcauchy if heavy else stats.gamma(0.1)
    x = like.ppf(np.linspace(0, 0.995 if heavy else 0.9999, 4000)).reshape(4, 1000)
    assert bool(tails.on_tails({"x": x}, {}, posterior.method)) == heavy
