"""`ess` and `checkpoint`: a run that goes on has the draws of one that was never stopped."""

import itertools
import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb
from pullback.bayes.mcmc import job
from pullback.bayes.mcmc.nuts import length

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

HITS = np.array([1, 30, 4, 9, 12, 0, 22, 7])
OPTIONS = {"chains": 2, "warmup": 200, "thin": 2, "progress": False}


def groups(hits):
    """It has integrated effects, centred effects, a dense metric and a discrete site."""
    tau, other = numpyro.sample("scales", dist.HalfNormal(1).expand([2]))
    logits = numpyro.sample("u", dist.Normal(0, tau).expand([8]))
    numpyro.sample("hits", dist.Binomial(40, logits=logits), obs=hits)
    v = numpyro.sample("v", dist.Normal(0, other).expand([8]))
    numpyro.sample("y", dist.Normal(v), obs=hits / 10)
    numpyro.sample("pair", dist.MultivariateNormal(0.0, np.array([[1, 0.9], [0.9, 1]])))
    numpyro.sample("coin", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})


@pytest.fixture(scope="module")
def density():
    return pb.lower(groups, HITS)


def assert_same(found, expected):
    np.testing.assert_equal(dict(found.draws), dict(expected.draws))
    np.testing.assert_equal(found.stats, expected.stats)
    assert (found.notes, found.gradients) == (expected.notes, expected.gradients)


def test_a_checkpoint_goes_on_from_any_part(density, tmp_path, monkeypatch):
    longer = length.Trial(4, np.arange(1), np.full(1, 1e-9))
    monkeypatch.setattr(length, "trial_after", lambda *_: longer)
    whole = pb.sample(density, draws=250, **OPTIONS)
    assert np.median(whole.stats["depth"]) == 4
    assert "Integrated" in whole.notes[0] and "centring" in whole.notes[1]
    for draws in (30, 100, 120):
        pb.sample(density, draws=draws, checkpoint=tmp_path, **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(job.Pilot, "warm_up", None)
        assert_same(pb.sample(density, draws=250, checkpoint=tmp_path, **OPTIONS), whole)
        fewer = pb.sample(density, draws=7, checkpoint=tmp_path, **OPTIONS)
    np.testing.assert_array_equal(fewer.draws["u"], whole.draws["u"][:, :7])
    for lost in (0, 1):  # one chain was killed in warm-up, and the other has a gap
        for path in [*tmp_path.glob(f"chain-{lost}-*"), *tmp_path.glob(f"chain-{1 - lost}-*060.*")]:
            path.unlink()
        assert_same(pb.sample(density, draws=250, checkpoint=tmp_path, **OPTIONS), whole)


def test_a_resumed_run_counts_its_earlier_time(density, tmp_path, monkeypatch):
    options = {"chains": 1, "warmup": 20, "draws": 5, "checkpoint": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(job, "time", SimpleNamespace(perf_counter=itertools.count(0, 1e6).__next__))
        pb.sample(density, **options)
    seconds = pb.sample(density, **options).seconds
    assert seconds["total"] >= seconds["warmup"] + seconds["sampling"] >= 2e6


def test_a_checkpoint_refuses_any_other_run(density, tmp_path):
    options = {"chains": 1, "warmup": 20, "draws": 5, "checkpoint": tmp_path}
    pb.sample(density, **options)
    with pytest.raises(pb.InputError, match="another model or other data"):
        pb.sample(pb.lower(groups, HITS[::-1]), **options)
    for change, message in [
        ({"seed": 1}, "seed=0 and not 1"),
        ({"sites": ["u"]}, "sites="),
        ({"init": {"scales": 1.0}}, "another init"),
        ({"engine": "xla"}, "native"),
        ({"checkpoint": True}, "path of a folder"),
        ({"checkpoint": tmp_path / "sampling.json"}, "sampling.json"),
    ]:
        with pytest.raises(pb.InputError, match=message):
            pb.sample(density, **options | change)
    min(tmp_path.glob("chain-*")).write_bytes(b"cut")
    with pytest.raises(pb.InputError, match="damaged"):
        pb.sample(density, **options)


def test_a_checkpoint_refuses_a_bound_that_has_moved_where_no_draw_is(tmp_path):
    def model(bound):
        def bounded():
            x = numpyro.sample("x", dist.Normal())
            numpyro.factor("bound", jnp.where(x < bound, 0, -np.inf))

        return pb.lower(bounded)

    pb.sample(model(2.0), 1, 20, 5, checkpoint=tmp_path)
    assert pb.sample(model(2.0), 1, 20, 9, checkpoint=tmp_path).shape == (1, 9)
    with pytest.raises(pb.InputError, match="another model"):
        pb.sample(model(3.0), 1, 20, 9, checkpoint=tmp_path)


def test_ess_goes_on_until_every_scalar_has_it(density):
    posterior = pb.sample(density, draws=50, ess=600, **OPTIONS)
    table = posterior.summary()
    assert table[["ess_bulk", "ess_tail"]].min(axis=None) >= 600 and table.r_hat.max() <= 1.01
    assert_same(posterior, pb.sample(density, draws=posterior.shape[1], **OPTIONS))


def test_ess_says_when_its_budget_ends(density):
    with pytest.warns(
        pb.SamplingWarning, match="ess=5,000 was not reached.* 80 draws.* has an ESS"
    ):
        assert pb.sample(density, draws=2, ess=5000, max_draws=80, **OPTIONS).shape == (2, 80)
    with pytest.raises(pb.InputError, match="budget for an ess"):
        pb.sample(density, max_draws=2000)


@pytest.mark.slow
def test_a_killed_run_says_so_and_goes_on(tmp_path):
    run, keys = tmp_path / "r", ["sampler.chains=1", "sampler.warmup=100", "sampler.sites=['tau']"]
    command = [sys.executable, "-m", "pullback", "run", "radon_sample", "--out", run, *keys]
    with subprocess.Popen([*command, "sampler.draws=1000000"]) as process:
        while not list(run.glob("checkpoint/chain-*")):
            assert process.poll() is None
            time.sleep(0.05)
        assert pb.load(run).folder.manifest()["status"] == "running"
        process.send_signal(signal.SIGKILL)
    assert pb.load(run).folder.manifest()["status"] == "killed"
    resumed = pb.run(run, {"sampler.draws": 60}, resume=True)
    whole = pb.sample(pb.radon(), 1, 100, 60, sites=["tau"])
    np.testing.assert_array_equal(resumed.draws["tau"], whole.draws["tau"])
    assert json.loads((run / "run.json").read_text())["status"] == "finished"
