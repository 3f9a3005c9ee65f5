"""`sample` from a user's side. Tolerances are multiples of the Monte Carlo error."""

import os
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb
from pullback.bayes.posterior import diagnostics

from ...reference import unknown_sine

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SHORT = {"chains": 2, "warmup": 200, "draws": 200}


def schools(centred=False):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        if centred:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


@pytest.fixture(scope="module")
def density():
    return pb.lower(schools)


def assert_mean(draws, expected):
    """`draws` is (chains, draws, ...)."""
    scalars = np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0)
    table = dict(zip(diagnostics.COLUMNS, diagnostics.describe(scalars).T, strict=True))
    assert np.abs((table["mean"] - np.ravel(expected)) / table["mcse_mean"]).max() < 4.5


@pytest.mark.slow
def test_radon_agrees_with_numpyro():
    radon, sites = pb.radon(), ["beta", "sigma", "tau"]
    density = pb.lower(radon.function, **radon.kwargs)
    ours = pb.sample(density, draws=4000, sites=sites).summary()
    theirs = pb.sample(density, 1, 500, 3000, sites=sites, engine="xla", progress=False).summary()
    error = np.hypot(ours.mcse_mean, theirs.mcse_mean)
    assert (abs(ours["mean"] - theirs["mean"]) < 4 * error).all()
    assert (abs(ours.sd / theirs.sd - 1) < 4 / np.sqrt(theirs.ess_tail)).all()
    assert (ours.r_hat < 1.01).all()


@pytest.mark.parametrize("seed", range(3))
def test_non_centred_funnel_has_its_exact_moments(seed):
    def funnel():
        v = numpyro.sample("v", dist.Normal(0, 3))
        z = numpyro.sample("z", dist.Normal().expand([9]))
        numpyro.deterministic("x", jnp.exp(v / 2) * z)

    posterior = pb.sample(pb.lower(funnel), draws=4000, seed=seed)
    v, x = posterior.draws["v"], posterior.draws["x"]
    assert_mean(v, 0)
    assert_mean(v**2, 9)
    assert_mean(np.log(x**2), np.full(9, -np.euler_gamma - np.log(2)))
    assert_mean(1.0 * (v < -6), 0.02275)  # the neck
    assert not posterior.warnings


def test_correlated_gaussian_has_its_exact_moments():
    mean, sd = np.array([1.0, -20, 300, 0]), np.array([0.01, 1, 100, 3])
    covariance = 0.98 ** np.abs(np.subtract.outer(range(4), range(4))) * np.outer(sd, sd)
    density = pb.lower(lambda: numpyro.sample("x", dist.MultivariateNormal(mean, covariance)))
    x = pb.sample(density, draws=4000).draws["x"] - mean
    assert_mean(x, np.zeros(4))
    assert_mean(x[..., :, None] * x[..., None, :], covariance)


@pytest.mark.parametrize("metric", ["diagonal", "dense"])
def test_a_seed_gives_the_same_draws_on_any_number_of_threads(density, metric):
    def draws(**options):
        return pb.sample(density, 3, 200, 100, metric=metric, **options).draws["theta"]

    first = draws(threads=1)
    np.testing.assert_array_equal(draws(threads=2), first)
    np.testing.assert_array_equal(draws(), first)
    assert not np.any(draws(seed=1) == first)
    assert not np.any(first[0] == first[1])


def test_draws_are_constrained_and_include_deterministic_sites(density):
    draws = pb.sample(density, **SHORT).draws
    assert {name: (v.shape[2:], v.dtype) for name, v in draws.items()} == {
        name: (shape, np.float64)
        for name, shape in {"mu": (), "tau": (), "z": (8,), "theta": (8,)}.items()
    }
    assert draws["tau"].min() > 0
    expected = draws["mu"][..., None] + draws["tau"][..., None] * draws["z"]
    np.testing.assert_allclose(draws["theta"], expected, atol=1e-10)


def test_thinning_and_a_choice_of_sites_keep_part_of_the_same_draws(density):
    whole = pb.sample(density, 2, 200, 200)
    part = pb.sample(density, 2, 200, 50, thin=4, sites=["theta"])
    assert list(part.draws) == ["theta"]
    np.testing.assert_array_equal(part.draws["theta"], whole.draws["theta"][:, 3::4])
    assert part.gradients == whole.gradients


@pytest.mark.slow
def test_nothing_is_compiled_by_xla_and_the_precision_setting_is_left_alone():
    script = """
import jax, numpy as np, pullback as pb
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
def compiled():
    return sum("backend_compile" in name for name in events)
radon = pb.radon()
pb.sample(pb.lower(radon.function, **radon.kwargs), 2, 50, 50, init={"sigma": 1.0}).summary()
table = __import__("pandas").DataFrame(radon.kwargs)
pb.fit("log_radon ~ floor + (floor | county)", table, warmup=50, draws=50).predict(table)
print(compiled(), jax.config.jax_enable_x64)
jax.numpy.sin(np.ones(3))
print(compiled() > 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "False", "True"], done.stderr


def interrupt_once(condition):
    """Press Ctrl-C as soon as `condition()` holds."""

    def watch():
        while not condition():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@pytest.fixture
def iterations(monkeypatch):
    """What the progress bar has been told."""
    seen = [0]
    monkeypatch.setattr("pullback.display.progress.Bar.update", lambda _, done: seen.append(done))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in the background
    yield seen
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_keeps_the_draws_so_far(density, iterations, monkeypatch):
    # Else only the long run would be compiled, and round differently.
    monkeypatch.setattr("pullback.bayes.reparam.coordinates._BRIEF", np.inf)
    interrupt_once(lambda: iterations[-1] > 5000)
    with pytest.warns(pb.SamplingWarning, match="interrupted"):
        cut = pb.sample(density, 2, 100, 2_000_000, sites=["tau"])
    chains, draws = cut.shape
    assert cut.interrupted and 1000 < draws < 2_000_000
    assert cut.stats["steps"].shape == cut.draws["tau"].shape
    whole = pb.sample(density, 2, 100, draws).draws["tau"]
    assert sum(np.array_equal(a, b) for a in cut.draws["tau"] for b in whole) == chains


def test_ctrl_c_during_warm_up_is_raised(density, iterations):
    interrupt_once(lambda: iterations[-1] > 0)
    with pytest.raises(KeyboardInterrupt):
        pb.sample(density, 2, 5_000_000, 10)


def test_given_starts_are_used(density):
    starts = [{"mu": 40.0, "tau": 2.0}, {"mu": -40.0, "z": np.zeros(8)}]
    first = pb.sample(density, 2, 0, 1, init=starts, max_depth=1).draws["mu"][:, 0]
    np.testing.assert_allclose(first, [40, -40], atol=10)


@pytest.mark.parametrize(
    "likelihood", [lambda m: dist.Normal(m, 1), lambda m: dist.Uniform(m - 900, m + 900)]
)
def test_a_prior_centred_far_away_is_found(likelihood):
    def model():
        mean = numpyro.sample("mean", dist.Normal(100_000, 100))
        numpyro.sample("y", likelihood(mean), obs=100_000.0)

    posterior = pb.sample(pb.lower(model))
    assert_mean(posterior.draws["mean"], 100_000)
    assert posterior.summary().r_hat.max() < 1.01


def test_a_response_near_1e8_with_unit_noise_is_resolved():
    y = 1e8 + np.random.default_rng(0).normal(size=200)

    def model():
        mean = numpyro.sample("mean", dist.Normal(1e8, 1e3))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal(5))), obs=y)

    draws = pb.sample(pb.lower(model)).draws
    assert_mean(draws["mean"] - 1e8, np.mean(y - 1e8))
    assert draws["sd"].mean() == pytest.approx(y.std(), rel=0.02)


@pytest.mark.parametrize(
    ("term", "operation"),
    [
        (lambda x: jnp.log(-1 - x**2), "log"),
        (lambda x: jnp.where(x**2 >= 0, 0.0, jnp.sqrt(-1 - x**2)), "sqrt"),
    ],
)
def test_without_a_finite_start_the_site_and_the_operation_are_named(term, operation):
    def model():
        numpyro.factor("broken", term(numpyro.sample("x", dist.Normal())))

    with pytest.raises(pb.InputError, match=rf"No start(?=.*'broken')(?=.*{operation})"):
        pb.sample(pb.lower(model))


def test_a_model_with_a_jax_fallback_samples_and_says_why_it_is_slower():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([2]))
        numpyro.factor("tilt", jnp.arcsin(unknown_sine(x[0] / 8)) * 8)

    with pytest.warns(UserWarning, match="tilt"):
        density = pb.lower(model)
    posterior = pb.sample(density, 2, 150, 300)
    assert_mean(posterior.draws["x"], [1, 0])
    assert "tilt" in posterior.notes[0] and "Python" in posterior.notes[0]


@pytest.mark.parametrize(
    ("model", "options", "advice"),
    [
        (lambda: schools(centred=True), {"reparameterize": False}, "diverged.*target_accept=0.95"),
        (schools, {"max_depth": 1}, "depth limit.*max_depth=3"),
        (schools, {"warmup": 0, "draws": 20, "max_depth": 1}, "chains disagree"),
        (schools, {"draws": 30}, "worth only"),
    ],
)
def test_trouble_is_a_warning_that_says_what_to_try(model, options, advice):
    with pytest.warns(pb.SamplingWarning, match=advice) as caught:
        pb.sample(pb.lower(model), **options)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains"),
        ({"draws": 2.5}, "draws"),
        ({"seed": -1}, "seed"),
        ({"seed": jax.random.key}, "seed"),
        ({"metric": "full"}, "dense"),
        ({"metric": "low_rank", "engine": "xla"}, "no low-rank"),
        ({"sites": ["thetas"]}, "Did you mean 'theta'"),
        ({"init": {"theta": 0}}, "not a latent site"),
        ({"init": {"tau": -1.0}}, "tau"),
        ({"init": {"z": np.zeros(3)}}, "shape"),
        ({"init": [{}]}, "1 starts for 4 chains"),
        ({"draws": 10**8, "chains": 1000}, "GB"),
    ],
)
def test_bad_requests_are_refused(density, options, message):
    with pytest.raises(pb.InputError, match=message):
        pb.sample(density, **options)


def test_a_model_must_be_lowered_first():
    with pytest.raises(pb.InputError, match=r"lower\(model"):
        pb.sample(schools)
