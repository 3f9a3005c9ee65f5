"""Prior and posterior predictive draws and log likelihood, against exact values and NumPyro."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import pullback as pb
from pullback.bayes.model import outputs

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

RNG = np.random.default_rng(0)
GROUP, X = np.arange(24) % 4, RNG.normal(size=24)
Y = GROUP + 2 * X + RNG.normal(size=24)
QUICK = {"chains": 2, "warmup": 200, "draws": 500, "progress": False}


def regression(group, x, y=None, groups=4):
    slope = numpyro.sample("slope", dist.Normal(1, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    with numpyro.plate("group", groups):
        level = numpyro.sample("level", dist.Normal(0, tau))
    mean = numpyro.deterministic("mean", level[group] + slope * x)
    numpyro.sample("y", dist.Normal(mean, 0.5), obs=y)


@pytest.fixture(scope="module")
def posterior():
    return pb.sample(pb.lower(regression, GROUP, X, Y), **QUICK)


def assert_standard_normal(values):
    assert stats.kstest(np.ravel(values), "norm").pvalue > 1e-3


def test_prior_draws_are_ancestral_and_compile_nothing():
    density = pb.lower(regression, GROUP, X, Y)
    compiled = []
    listener = lambda name, *_, **__: compiled.append(name)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    prior = pb.sample_prior(density, draws=3000, seed=1)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert compiled and not [name for name in compiled if "backend_compile" in name]
    assert list(prior) == ["slope", "tau", "level", "mean", "y"]
    assert_standard_normal((prior["slope"] - 1) / 2)
    assert_standard_normal(prior["level"] / prior["tau"][:, None])
    np.testing.assert_allclose(
        prior["mean"], prior["level"][:, GROUP] + prior["slope"][:, None] * X
    )
    assert_standard_normal((prior["y"] - prior["mean"]) / 0.5)


def test_replicates_and_new_data_follow_each_draw(posterior, monkeypatch):
    monkeypatch.setattr(outputs, "CHUNK_CELLS", 5000)
    replicates = posterior.predict()
    assert replicates["y"].shape == (2, 500, 24)
    assert_standard_normal((replicates["y"] - posterior.draws["mean"]) / 0.5)
    new = posterior.predict(np.array([3, 0]), x=np.array([10.0, 0.0]), seed=1)
    mean = posterior.draws["level"][..., [3, 0]] + posterior.draws["slope"][..., None] * [10, 0]
    np.testing.assert_allclose(new["mean"], mean)
    assert_standard_normal((new["y"] - mean) / 0.5)


def test_log_likelihood_of_fitted_and_new_data(posterior):
    expected = stats.norm.logpdf(Y, posterior.draws["mean"], 0.5)
    np.testing.assert_allclose(posterior.log_likelihood()["y"], expected)
    new = posterior.log_likelihood(GROUP[:3], X[:3], Y[:3])
    np.testing.assert_allclose(new["y"], expected[..., :3])


def test_arguments_that_do_not_suit_the_draws_are_refused(posterior):
    with pytest.raises(pb.InputError, match=r"keep_sites=\['level'\]"):
        posterior.predict(GROUP + 1, X, groups=5)
    level = posterior.predict(GROUP + 1, X, groups=5, keep_sites="level")["level"]
    np.testing.assert_array_equal(level[..., :4], posterior.draws["level"])
    assert_standard_normal(level[..., 4] / posterior.draws["tau"])
    with pytest.raises(pb.InputError, match="'mean' is not a latent site"):
        posterior.predict(redraw_sites="mean")
    with pytest.raises(pb.InputError, match="'y' is not observed"):
        posterior.log_likelihood(GROUP, X)
    with pytest.raises(pb.InputError, match="index"):
        posterior.predict(GROUP + 1, X)
    with pytest.raises(pb.InputError, match="missing 1 required"):
        posterior.predict(GROUP)


def test_a_scan_is_drawn_step_by_step():
    def autoregression(y):
        phi = numpyro.sample("phi", dist.Uniform(-1, 1))

        def step(last, value):
            return numpyro.sample("y", dist.Normal(phi * last, 1), obs=value), None

        scan(step, jnp.zeros(()), y)

    posterior = pb.sample(pb.lower(autoregression, Y[:8]), **QUICK)
    phi, y = posterior.draws["phi"][..., None], posterior.predict()["y"]
    assert_standard_normal(y[..., 1:] - phi * y[..., :-1])
    expected = stats.norm.logpdf(Y[1:8], phi * Y[:7])
    np.testing.assert_allclose(posterior.log_likelihood()["y"][..., 1:], expected)


def test_xla_draws_what_numpy_cannot_and_data_may_outrank_their_distribution():
    def model(y):
        numpyro.sample("y", dist.Gumbel(numpyro.sample("m", dist.Normal(0, 5)), 2), obs=y)

    prior = pb.sample_prior(pb.lower(model, Y[:5]), 500)
    assert prior["y"].shape == (500, 5)
    assert_standard_normal(stats.norm.ppf(stats.gumbel_r.cdf(prior["y"], prior["m"][:, None], 2)))


def test_priors_that_cannot_be_drawn_are_named():
    def flat():
        numpyro.sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))

    def tilted():
        numpyro.factor("tilt", numpyro.sample("m", dist.Normal()))

    with pytest.raises(pb.InputError, match="'m' cannot be drawn: ImproperUniform"):
        pb.sample_prior(pb.lower(flat))
    with pytest.warns(UserWarning, match="ignore the model's factors: 'tilt'"):
        pb.sample_prior(pb.lower(tilted))


def test_draws_that_memory_cannot_hold_are_refused_at_once(posterior):
    for method in (pb.sample_prior, pb.laplace):
        with pytest.raises(pb.InputError, match="GB of memory"):
            method(posterior.fitted.density, 10**12)


def test_stored_draws_ask_for_their_model_and_know_it(posterior, tmp_path):
    posterior.save(tmp_path)
    for alone in (pb.load(tmp_path), pickle.loads(pickle.dumps(posterior))):
        with pytest.raises(pb.InputError, match=r"pb\.load\(folder, model="):
            alone.predict()
    expected = posterior.predict()["y"]
    for joined in (pb.load(tmp_path, model=posterior.fitted.density), copy.deepcopy(posterior)):
        np.testing.assert_array_equal(joined.predict()["y"], expected)
    with pytest.raises(pb.InputError, match="other data"):
        pb.load(tmp_path, model=pb.lower(regression, GROUP, X, Y + 1e-3))


def test_arviz_gets_plates_and_every_group(posterior):
    data = posterior.to_arviz(coords={"group": list("abcd")}, dims={"y": ["home"]})
    assert list(data.posterior["level"]["group"].values) == list("abcd")
    assert data.prior["level"].dims == ("chain", "draw", "group")
    for group in ("log_likelihood", "posterior_predictive", "prior_predictive"):
        assert data[group]["y"].dims == ("chain", "draw", "home")
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    with pytest.raises(pb.InputError, match="4 elements along 'group', which has 2"):
        posterior.to_arviz(coords={"group": ["a", "b"]}, predictive=False)
