"""Warnings name the cause, and advise only what applies."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, sample

import pullback as pb
from pullback.bayes.posterior.advice import gatherings
from pullback.bayes.posterior.draws import Scalars

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

Y = np.random.default_rng(0).normal(3, 1, 40)


def advice(model, chains=2, **options):
    options = {"warmup": 300, "draws": 300, "progress": False} | options
    return " ".join(pb.sample(pb.lower(model), chains, **options).warnings)


def flat(name):
    return sample(name, dist.ImproperUniform(dist.constraints.real, (), ()))


def test_few_divergences_are_not_laid_on_one_of_many_bystanders():
    draws = np.random.default_rng(0).normal(size=(2, 1000, 400))
    diverging = draws[..., 7] < -2.5
    found = gatherings(Scalars({"x": draws}), np.arange(400), diverging)
    assert [(each.number, each.low) for each in found] == [(7, True)]


def test_divergences_are_placed_and_plotted(tmp_path):
    def model():
        sample("calm", dist.Normal().expand([3]))
        tau = sample("tau", dist.HalfNormal(1))
        deterministic("variance", tau**2)
        sample("u", dist.Normal(0, tau).expand([4]))

    density = pb.lower(model)
    runs = [pb.sample(density, seed=seed, reparameterize=False) for seed in range(8)]
    placed = [run for run in runs if "Half are where tau is under" in run.warnings[0]]
    assert len(placed) > 4 and sum("calm" in run.warnings[0] for run in runs) < 2
    posterior = min(placed, key=lambda run: run.draws["tau"].min())  # the deepest in the funnel
    said = posterior.warnings[0]
    assert "reparameterize=True, which adapts u" in said
    assert "calm" not in said and "variance" not in said
    corner = posterior.plot_pairs().axes[-4]
    assert (corner.get_xlabel(), corner.get_xscale()) == ("tau", "log")
    assert len(corner.lines[1].get_xdata()) == posterior.divergences
    with pytest.raises(pb.InputError, match="two scalars"):
        posterior.plot_pairs("tau")
    posterior.save(tmp_path)
    assert pb.load(tmp_path).warnings == posterior.warnings


def test_a_bound_on_the_data_is_named_and_no_smaller_step_advised():
    def model():
        low = sample("low", dist.Normal(0, 2))
        sample("y", dist.Uniform(low, low + sample("width", dist.LogNormal(0, 2))), obs=Y[:4])

    said = advice(model)
    assert "density is zero" in said and "site 'y'" in said
    assert "target_accept" not in said and "reparameterize" not in said


def test_a_flat_direction_is_named_and_no_deeper_tree_advised():
    said = advice(lambda: (sample("mean", dist.Normal()), flat("idle")), max_depth=6)
    assert "flat in idle:" in said and "max_depth" not in said and "more draws" not in said


@pytest.mark.parametrize(("lean", "expected"), [(0, "equally high"), (2, "chain 1 is highest")])
def test_chains_in_different_modes(lean, expected):
    def model():
        sample("y", dist.Normal(sample("root", dist.Normal(lean, 1)) ** 2, 0.3), obs=Y)

    said = advice(model, init=[{"root": -1.7}, {"root": 1.7}])
    assert "modes of root (chain 0 near -1.7" in said and expected in said


@pytest.mark.parametrize("combine", [np.add, np.multiply])
def test_parameters_that_only_trade_off(combine):
    def model():
        prior = dist.Normal(0, 1e4) if combine is np.add else dist.LogNormal(0, 3)
        a, b, sd = sample("a", prior), sample("b", prior), sample("sd", dist.HalfNormal(1))
        sample("y", dist.Normal(a + b if combine is np.add else a * b, sd / 30), obs=3 + Y / 100)

    said = advice(model, metric="diagonal", max_depth=6)
    assert "a and b only trade off" in said or "b and a only trade off" in said
    assert "max_depth" not in said


def test_a_short_run_is_blamed_on_nothing_else():
    said = advice(lambda: sample("shares", dist.Dirichlet(np.ones(2))), draws=60)
    assert said.endswith("Take more draws.") and "trade" not in said
