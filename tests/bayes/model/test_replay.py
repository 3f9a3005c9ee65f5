"""Whatever concerns the fitted data comes from the trace that was made when it was lowered."""

import collections
import dataclasses
import functools
import types

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import cond, scan
from scipy import stats

import pullback as pb
from pullback.bayes.model.tracing.containers import replacing_parts
from pullback.bayes.model.tracing.precision import private_copy
from pullback.bayes.posterior import refit

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

X, NOISE = np.random.default_rng(0).normal(size=(2, 30))
Y = 2 * X + NOISE
QUICK = {"chains": 2, "warmup": 150, "draws": 200, "progress": False}


@pytest.fixture(scope="module")
def changed():
    """A posterior whose model reads a variable that has changed since, and its runs of late."""
    outside, runs = {"x": X.copy()}, []

    def model(y=None):
        runs.append(None)
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        sd = numpyro.sample("sd", dist.Uniform(0, 10 * outside["x"].std()))
        numpyro.sample("y", dist.Normal(slope * outside["x"], sd), obs=y)

    density = pb.lower(model, Y)
    outside["x"][:] = 50 * NOISE
    runs.clear()
    return pb.sample(density, init={"sd": 1.0}, **QUICK), runs


def test_the_function_is_not_run_again_for_the_fitted_data(changed, tmp_path):
    posterior, runs = changed
    runs.clear()
    mean, sd = posterior.draws["slope"][..., None] * X, posterior.draws["sd"][..., None]
    np.testing.assert_allclose(posterior.log_likelihood()["y"], stats.norm.logpdf(Y, mean, sd))
    assert stats.kstest(((posterior.predict()["y"] - mean) / sd).ravel(), "norm").pvalue > 1e-3
    assert pb.sample_prior(posterior.fitted.density)["sd"].max() < 10 * X.std()
    assert abs(posterior.kfold(2).elpd - posterior.loo().elpd) < 4
    posterior.save(tmp_path)
    assert not runs


def test_new_arguments_are_refused_if_the_function_has_changed(changed):
    with pytest.raises(pb.InputError, match="no longer means what it did"):
        changed[0].predict(None)
    check = changed[0].check()
    assert check.passed and check.sections["density"].skipped
    assert "no longer means" in check.sections["density"].summary


STEP = {"size": 1.0}


def _step(level, _):
    return level, numpyro.deterministic("path", level + STEP["size"])


def test_a_change_in_the_body_of_a_loop_is_seen_through_jaxs_cache(monkeypatch):
    def model(count):
        scan(_step, numpyro.sample("start", dist.Normal()), None, length=count)

    posterior = pb.laplace(pb.lower(model, 3), 10)
    monkeypatch.setitem(STEP, "size", 2.0)
    with pytest.raises(pb.InputError, match="no longer means"):
        posterior.predict(4)


class Plain:
    def __init__(self, y):
        self.y, self.itself = y, self


@pytest.mark.parametrize(
    "holder",
    [
        Plain,
        types.SimpleNamespace,
        collections.namedtuple("Data", "y"),
        dataclasses.make_dataclass("Data", ["y"], frozen=True, slots=True),
        lambda y: pd.DataFrame({"y": y}, copy=False),
        lambda y: types.SimpleNamespace(y=collections.OrderedDict(inner=[y])),
    ],
)
def test_data_are_copied_in_any_container(holder):
    def read(data):
        return data.y["inner"][0] if isinstance(data.y, dict) else data.y

    original = holder(y=(y := Y.copy()))
    copied = private_copy(((original,), {}))[0][0]
    y[:] = 0
    assert type(copied) is type(original)
    np.testing.assert_array_equal(read(copied), Y)


def test_parts_are_replaced_inside_functions_and_the_rest_is_shared():
    def scaled(factor):
        return lambda x, *, shift=1: factor * x + shift

    whole = {"f": functools.partial(scaled(np.ones(1)), np.ones(1)), "other": [object()]}
    new = replacing_parts(whole, lambda _, x: 3 * x if isinstance(x, np.ndarray) else None)
    assert (new["f"]().item(), whole["f"]().item()) == (10, 2) and new["other"] is whole["other"]


def awkward(y):
    top = numpyro.sample("top", dist.LogNormal())

    def step(last, value):
        level = numpyro.sample("level", dist.Uniform(last, last + top))
        return level + 0.1 * numpyro.sample("y", dist.Normal(level, 1), obs=value), None

    last, _ = scan(step, jnp.zeros(()), y, reverse=True)
    cond(
        top > 1,
        lambda _: numpyro.sample("z", dist.Normal(last, 1.0), obs=0.5),
        lambda _: numpyro.sample("z", dist.Normal(-last, top), obs=0.5),
        None,
    )


def test_a_replay_goes_through_backward_scans_and_branches():
    density, other = (pb.lower(awkward, y) for y in (Y[:4], X[:4]))
    xs, model = np.random.default_rng(1).normal(size=(5, density.size)), density.source
    draws = density.constrain(xs)
    np.testing.assert_allclose(model.points(draws), xs)
    for name, terms in model.at("term", ["level", "y", "z"], draws).items():
        np.testing.assert_allclose(terms, model.evaluate([("term", name)], xs)["term", name])
    variant = refit.with_data(model, {"y": X[:4]})
    np.testing.assert_allclose(*(np.hstack(d.value_and_grad(xs[0])) for d in (variant, other)))


def test_a_model_may_pass_its_observations_to_numpy():
    def model(kind, y=None):
        kind = numpyro.sample("kind", dist.Bernoulli(0.5), obs=kind)
        mean = numpyro.sample("b", dist.Normal()) * np.array([1.0, 100.0])[kind]
        numpyro.sample("y", dist.Normal(mean, 0.01), obs=y)

    posterior = pb.laplace(pb.lower(model, np.array([0, 1]), np.array([1.0, 100.0])), 100)
    assert abs(posterior.predict(np.array([1, 1, 0]))["y"] - [100, 100, 1]).max() < 0.1
    with pytest.raises(pb.InputError, match="passes the value of an observed site to NumPy"):
        posterior.predict()


def test_replicates_of_whole_numbers_and_of_compared_data_reach_later_sites():
    def model():
        height = numpyro.sample("height", dist.Normal(numpyro.sample("m", dist.Normal())), obs=2)
        numpyro.deterministic("twice", 2 * height)
        numpyro.deterministic("tall", height >= 0.7)

    prior = pb.sample_prior(pb.lower(model), 50)
    np.testing.assert_allclose(prior["twice"], 2 * prior["height"])
    np.testing.assert_array_equal(prior["tall"], prior["height"] >= 0.7)


def test_a_distribution_of_the_users_own_keeps_what_its_functions_read():
    class Shifted(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, shift):
            self.shift = shift
            super().__init__()

        def sample(self, key, sample_shape=()):
            return self.shift(dist.Normal(0, 0.01).sample(key, sample_shape))

        def log_prob(self, value):
            return dist.Normal(self.shift(0.0), 0.01).log_prob(value)

    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", Shifted(lambda x: x + mean), obs=0.0)

    prior = pb.sample_prior(pb.lower(model), 50)
    assert abs(prior["y"] - prior["mean"]).max() < 0.05


TABLE = np.array([1.0, 2.0, 3.0])


def looked_up(group):
    return TABLE[group]


def test_a_change_that_only_new_rows_meet_is_refused_and_an_idle_one_is_not(monkeypatch):
    settings = {"cap": 5.0, "title": "one"}

    def model(group, y=None):
        mean = np.minimum(looked_up(group) ** 2, settings["cap"])
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.Uniform(0, 0.01))), obs=y)

    posterior = pb.laplace(pb.lower(model, np.arange(2), np.array([1.001, 4.001])), 10)
    settings["title"] = "other"
    assert abs(posterior.predict(np.array([2]))["y"] - 5).max() < 0.1
    for holder, key, value in ((settings, "cap", 7.0), (globals(), "TABLE", np.r_[1.0, 2, 0])):
        with monkeypatch.context() as patch, pytest.raises(pb.InputError, match="no longer means"):
            patch.setitem(holder, key, value)
            posterior.predict(np.array([2]))
