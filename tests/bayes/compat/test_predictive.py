"""`Predictive` and `log_likelihood` beside NumPyro's, and beside exact results."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import util
from scipy import stats

import pullback as pb
from pullback import infer

KEY = jax.random.key(0)
GROUP, Y = np.array([0, 2, 1, 2]), np.array([1, 0, 3, 2])
RNG = np.random.default_rng(0)
SAMPLES = {"effect": RNG.normal(size=(2, 3, 3)), "sd": RNG.gamma(2, size=(2, 3))}


def model(group, y=None):
    sd = numpyro.sample("sd", dist.HalfNormal(numpyro.param("width", 1.0)))
    effect = numpyro.sample("effect", dist.Normal(0, sd), sample_shape=(3,))
    rate = numpyro.deterministic("rate", jnp.exp(effect[group]))
    numpyro.deterministic("ends", {"first": rate[0], "is_high": rate[-1] > 1})
    numpyro.factor("penalty", -sd)
    with numpyro.plate("row", len(group)), handlers.scale(scale=3.0), handlers.mask(mask=group > 0):
        numpyro.sample("y", dist.Poisson(rate), obs=y)


@pytest.fixture
def natively(monkeypatch):
    """Calls a function while NumPyro's own loop over samples is out of order."""

    def call(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.delattr(util, "soft_vmap")
            return function(*args, **kwargs)

    return call


def types(tree):
    return jax.tree.map(lambda v: (v.shape, v.dtype), tree)


@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({"posterior_samples": SAMPLES, "batch_ndims": 2}, None),
        ({"posterior_samples": SAMPLES, "batch_ndims": 2, "return_sites": ["sd", "y", "no"]}, Y),
        ({"posterior_samples": {"sd": np.array(2.0)}, "batch_ndims": 0}, Y),
        ({"num_samples": 5, "params": {"width": 0.1}}, None),
    ],
)
def test_the_sites_shapes_and_types_are_numpyros(natively, options, y):
    found = natively(infer.Predictive(model, **options), KEY, GROUP, y)
    expected = jax.eval_shape(lambda: util.Predictive(model, **options)(KEY, GROUP, y))
    assert types(found) == types(expected)
    if y is not None:
        assert (np.asarray(found["y"]) == y).all()


def test_draws_follow_the_samples_and_the_key(natively):
    samples = {"effect": np.tile([0.0, 1, 2], (4000, 1)), "rate": np.zeros((4000, 4)), "ends": {}}
    draw = infer.Predictive(model, samples, params={"width": 0.1})
    found, other = (jax.device_get(natively(draw, jax.random.key(k), GROUP)) for k in range(2))
    np.testing.assert_allclose(found["rate"][0], np.exp(GROUP), rtol=1e-6)
    assert (abs(found["y"].mean(axis=0) - np.exp(GROUP)) < 5 * np.sqrt(np.exp(GROUP) / 4000)).all()
    assert stats.kstest(found["sd"], stats.halfnorm(scale=0.1).cdf).pvalue > 1e-4
    assert not np.any(found["sd"] == other["sd"])


def test_draws_stay_inside_their_support(natively):
    def extreme():
        numpyro.sample("x", dist.Gamma(0.01, 1))
        numpyro.sample("shares", dist.Dirichlet(np.full(2, 0.001)))
        numpyro.deterministic("log", jnp.log1p(-numpyro.sample("share", dist.Beta(1, 0.01))))

    found = jax.device_get(natively(infer.Predictive(extreme, num_samples=100), KEY))
    assert np.isfinite(found.pop("log")).all()
    assert all(v.min() > 0 and (name == "x" or v.max() < 1) for name, v in found.items())


def test_a_key_gives_the_same_draws_whichever_sites_are_returned(natively):
    def wide():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("after", dist.Normal(x))
        numpyro.deterministic("copies", x + np.zeros(5000))  # so many that they come in pieces

    x, copies = (
        np.asarray(natively(infer.Predictive(wide, num_samples=1000, return_sites=[n]), KEY)[n])
        for n in ("x", "copies")
    )
    np.testing.assert_array_equal(copies[:, 0], x)


def walk():
    scan(lambda x, _: (numpyro.sample("x", dist.Normal(x)), None), 0.0, None, length=3)


def normal():
    numpyro.sample("y", dist.Normal(numpyro.deterministic("d", numpyro.sample("x", dist.Normal()))))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda: numpyro.deterministic("x", jax.random.normal(numpyro.prng_key())), {}),
        (lambda: numpyro.sample("x", dist.Normal(), rng_key=KEY), {}),
        (lambda: numpyro.deterministic("d", -numpyro.sample("x", dist.LogNormal(1e3))), {}),
        (handlers.substitute(normal, {"x": 1.0}), {}),
        (handlers.block(normal, hide=["x"]), {}),
        (handlers.seed(normal, 0), {}),
        (
            lambda: numpyro.sample("k", dist.Poisson(3)),
            {"posterior_samples": {"k": np.ones(2) / 2}},
        ),
        (walk, {"posterior_samples": {"x": np.zeros((2, 1))}}),
        (normal, {"posterior_samples": {"x": np.full(2, np.inf)}}),
        (handlers.condition(normal, {"x": 1.0}), {"posterior_samples": {"x": np.zeros(2)}}),
        (normal, {"posterior_samples": {"d": np.zeros(2)}, "condition_deterministic": True}),
    ],
)
def test_numpyro_draws_where_a_replay_would_mean_something_else(function, options, monkeypatch):
    monkeypatch.setattr(util, "soft_vmap", lambda *args: "NumPyro's")
    assert infer.Predictive(function, num_samples=2, **options)(KEY) == "NumPyro's"


def test_samples_in_a_list_are_refused_and_not_drawn_again():
    samples = {"x": [5.0, 5.0], "d": np.zeros(2)}
    with pytest.raises(pb.InputError, match="'x' must be one array"):
        infer.Predictive(normal, samples)(KEY)
    with pytest.raises(pb.InputError, match="'z' must be one array"):
        infer.log_likelihood(mixture, {"share": np.full(1, 0.5), "z": [Y > 0]}, Y)


def test_a_guide_may_have_a_network_as_its_parameter():
    def guide():
        numpyro.param("layers", [(np.ones((2, 3)), np.ones(3)), ()])
        numpyro.sample("x", dist.Delta(2.0))

    found = jax.eval_shape(lambda: util.Predictive(normal, guide=guide, num_samples=1)(KEY))
    ours = infer.Predictive(normal, guide=guide, num_samples=1)(KEY)
    assert types(ours) == types(found) and ours["d"].tolist() == [2]


def test_an_index_out_of_range_is_refused():
    with pytest.raises(pb.InputError, match="Indices count from 0"):
        infer.Predictive(model, num_samples=2)(KEY, GROUP + 1)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_a_sample_that_equals_a_datum_stays_equal_to_it(natively, kind):
    def steps(t, y):
        is_after = numpyro.deterministic("after", t >= numpyro.sample("start", dist.Uniform()))
        numpyro.sample("y", dist.Normal(is_after + 0.1 * jnp.asarray(t)), obs=y)

    t, y = np.arange(1, 10) / 10, np.zeros(9)
    samples, after = {"start": t.astype(kind)}, t >= t[:, None]
    assert np.array_equal(natively(infer.Predictive(steps, samples), KEY, t, y)["after"], after)
    terms = natively(infer.log_likelihood, steps, samples, t, y)["y"]
    np.testing.assert_allclose(terms, -((after + t / 10) ** 2 + np.log(2 * np.pi)) / 2, rtol=1e-5)


@pytest.mark.parametrize("by_numpyro", [False, True])
def test_a_product_of_large_integers_does_not_wrap(by_numpyro):
    def cases(people, days):
        rate = numpyro.sample("rate", dist.LogNormal())
        mean = numpyro.deterministic("mean", rate * (jnp.asarray(people) * days) / 1e6)
        numpyro.sample("y", dist.Normal(mean), obs=np.array([2920.0, 4745]))

    model = handlers.seed(cases, 0) if by_numpyro else cases
    samples, data = {"rate": jnp.ones(1)}, (np.array([8, 13]) * 10**6, np.array([365, 365]))
    np.testing.assert_allclose(infer.Predictive(model, samples)(KEY, *data)["mean"], [[2920, 4745]])
    terms = infer.log_likelihood(model, samples, *data)["y"]
    np.testing.assert_allclose(terms, -np.log(2 * np.pi) / 2, rtol=1e-6)


def test_later_edits_of_the_samples_are_seen(natively):
    samples = {"x": np.zeros(2)}
    predictive = infer.Predictive(normal, samples)
    samples["x"] = np.array([1.0, 2])
    expected = util.Predictive(normal, samples)(KEY)["d"]
    np.testing.assert_array_equal(natively(predictive, KEY)["d"], expected)


@pytest.mark.parametrize("fitted", [1, 3])
def test_a_longer_plate_gives_the_samples_no_further_group(natively, fitted):
    def groups(group):
        with numpyro.plate("groups", 4):
            effect = numpyro.sample("effect", dist.Normal())
        numpyro.deterministic("mean", effect[group])

    predictive = infer.Predictive(groups, {"effect": np.arange(2.0 * fitted).reshape(2, -1)})
    assert natively(predictive, KEY, np.array([0]))["mean"].tolist() == [[0], [fitted]]
    with pytest.raises(pb.InputError, match="Indices count from 0"):
        predictive(KEY, np.array([0, fitted]))


@pytest.mark.parametrize("more", [{}, {"rate": np.full((2, 3, 4), 5.0)}])
def test_the_log_likelihood_is_numpyros(natively, more):
    """Without the scale, with the factor, and with any deterministic site as it is given."""
    arguments = model, SAMPLES | more, GROUP, Y
    found = natively(infer.log_likelihood, *arguments, batch_ndims=2)
    expected = jax.jit(lambda: util.log_likelihood(*arguments, batch_ndims=2))()
    assert types(found) == types(expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


def test_arguments_mean_what_they_do_in_the_fit(natively):
    def line(transform, x, y=None):
        column = numpyro.deterministic("column", transform(x))
        slope = numpyro.sample("direction", dist.ProjectedNormal(np.ones(2)))[0]
        numpyro.sample("y", dist.Normal(slope * jnp.asarray(column)), obs=y)

    def scaled(x):
        return (x - x[0]) / x.std()

    x, samples = pd.Series([1.0, 2, 4], index=[2, 1, 0]), {"direction": np.eye(1, 2)}
    draw = infer.Predictive(line, samples)
    np.testing.assert_allclose(natively(draw, KEY, scaled, x, x)["column"][0], scaled(x), 1e-6)
    terms = natively(infer.log_likelihood, line, samples, scaled, x, x)["y"][0]
    np.testing.assert_allclose(terms, stats.norm.logpdf(x, scaled(x)), 1e-6)
    with pytest.raises(pb.InputError, match="uint8"):
        draw(KEY, np.invert, np.arange(3, dtype=np.uint8))


@pytest.mark.parametrize(
    ("transform", "x", "expected"),
    [
        (lambda x: x, pd.Series([1.0, 2, 3]), [1, 2, 3]),
        (lambda x: (x / x.std()).to_numpy(), pd.Series([1.0, 3, 5]), [0.5, 1.5, 2.5]),
        (lambda x: x * 100, np.int8([1, 2, 3]), [100, 200, 300]),
    ],
)
def test_arguments_keep_their_meaning_where_numpyro_computes(transform, x, expected):
    def walk(x, y=None):
        drift = numpyro.sample("slope", dist.Normal()) * transform(x)

        def step(_, row):
            return None, numpyro.sample("y", dist.Normal(row[0], 1e-3), obs=row[1])

        scan(step, None, (drift, y))

    samples, y = {"slope": np.ones(2)}, jnp.array(expected, float)
    np.testing.assert_allclose(infer.Predictive(walk, samples)(KEY, x)["y"][0], y, atol=0.01)
    terms = jax.jit(lambda samples: infer.log_likelihood(walk, samples, x, y))(samples)
    np.testing.assert_allclose(terms["y"], stats.norm.logpdf(0, 0, 1e-3), 1e-5)


def test_a_site_without_samples_is_named():
    with pytest.raises(pb.InputError, match="'effect' is not observed"):
        infer.log_likelihood(model, {"sd": np.ones(2)}, GROUP, Y)


def mixture(y):
    share = numpyro.sample("share", dist.Beta(1, 1))
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(share))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", 3 * z), 1), obs=y)


def test_discrete_sites_are_summed_out_or_inferred(natively):
    samples = {"share": np.full(4000, 0.3)}
    high, low = 0.3 * stats.norm.pdf(Y, 3), 0.7 * stats.norm.pdf(Y)
    terms = infer.log_likelihood(handlers.scale(mixture, 2.0), samples, Y)["y"]
    np.testing.assert_allclose(np.asarray(terms)[0], np.log(high + low), rtol=1e-6)
    draw = infer.Predictive(mixture, samples, infer_discrete=True)
    found, other = (jax.device_get(natively(draw, jax.random.key(k), Y)) for k in range(2))
    np.testing.assert_allclose(found["z"].mean(axis=0), high / (high + low), atol=0.035)
    np.testing.assert_array_equal(found["mean"], 3 * found["z"])
    assert (found["z"] != other["z"]).any() and found.keys() == {"z", "y", "mean"}


def switched(y, new=False):
    kind = numpyro.sample("kind", dist.Bernoulli(0.5))
    share = jnp.array([0.2, 0.8])[numpyro.sample("on", dist.Bernoulli(0.1 + 0.8 * kind))]
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(share))
        numpyro.sample("y", dist.Normal(3 * z, 1), obs=y)
        if new:
            numpyro.sample("new", dist.Normal(z))


def test_discrete_sites_are_inferred_given_those_that_have_samples(natively):
    draw = infer.Predictive(switched, {"on": np.repeat([0, 1], 4000)}, infer_discrete=True)
    found, share = jax.device_get(natively(draw, KEY, Y)), np.array([[0.2], [0.8]])
    high, low = share * stats.norm.pdf(Y, 3), (1 - share) * stats.norm.pdf(Y)
    np.testing.assert_allclose(
        found["z"].reshape(2, -1, 4).mean(1), high / (high + low), atol=0.035
    )
    np.testing.assert_allclose(found["kind"].reshape(2, -1).mean(1), [0.1, 0.9], atol=0.02)
    terms = infer.log_likelihood(switched, {"on": np.arange(2)}, Y)
    assert terms.keys() == {"y"}
    np.testing.assert_allclose(terms["y"], np.log(high + low), rtol=1e-6)
    with pytest.raises(pb.InputError, match="'new' has none"):
        draw(KEY, Y, new=True)


def test_discrete_sites_are_inferred_before_a_forecast_and_not_in_it():
    def hidden(y, future=0):
        def step(z, _):
            z = numpyro.sample("z", dist.Bernoulli(0.1 + 0.8 * z))
            return z, numpyro.sample("y", dist.Normal(3 * z))

        with handlers.condition(data={"y": jnp.asarray(y, float)}):
            scan(step, 0, None, length=len(y) + future)

    draw = infer.Predictive(hidden, num_samples=2, infer_discrete=True, return_sites=["z"])
    with pytest.raises(pb.InputError, match="second Predictive"):
        draw(KEY, Y, future=2)
    states = draw(KEY, Y)
    draw.model = handlers.substitute(hidden, {"z": jnp.ones(4, int)})
    if not importlib.util.find_spec("funsor"):
        with pytest.raises(pb.InputError, match="sets values by itself"):
            draw(KEY, Y)
    with pytest.raises(pb.InputError, match="all 4 steps of site 'z'"):
        infer.Predictive(hidden, {"z": states["z"][:, :2]}, infer_discrete=True)(KEY, Y)
    assert jax.eval_shape(lambda: infer.Predictive(hidden, states)(KEY, Y, 2))["y"].shape == (2, 6)


def test_no_draws_repeat_the_numbers_that_a_script_gets_for_the_same_seed():
    def noisy(y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 0.01))
        numpyro.sample("y", dist.Normal(mean).expand([500]), obs=y)

    y = np.random.default_rng(0).normal(size=501)
    density, zero = pb.lower(noisy, y[1:]), {"mean": np.zeros(1)}
    fit = pb.laplace(density, draws=500)
    rows = [
        *(y[:-1], y[1:], fit.draws["mean"].ravel(), fit.predict()["y"][0, 0]),
        pb.sample_prior(density, 1)["y"][0],
        *(infer.Predictive(noisy, zero)(jax.random.key(k))["y"][0] for k in range(2)),
    ]
    assert np.abs(np.triu(np.corrcoef(rows), 1)).max() < 5 / np.sqrt(500)


def test_the_model_is_not_masked_while_discrete_sites_are_inferred():
    def coin():
        numpyro.sample("z", dist.Bernoulli(0.5))
        numpyro.deterministic("masked", numpyro.get_mask() is False)

    for infers in False, True:
        found = infer.Predictive(coin, num_samples=1, infer_discrete=infers)(KEY)
        assert found["masked"][0] == (not infers)


def test_a_guides_draws_are_the_samples():
    def guide(y):
        numpyro.sample("share", dist.Delta(numpyro.param("at", 0.5)))

    options = {"guide": guide, "params": {"at": 0.01}, "num_samples": 4000, "infer_discrete": True}
    found = infer.Predictive(mixture, **options)(KEY, np.array([1.5]))
    assert np.asarray(found["z"]).mean() == pytest.approx(0.01, abs=0.008)


@pytest.mark.slow
def test_discrete_sites_are_summed_out_at_samples_on_a_bound():
    def bounded(y):
        numpyro.sample("unrelated", dist.HalfNormal())
        z = numpyro.sample("z", dist.Categorical(numpyro.sample("w", dist.Dirichlet(np.ones(3)))))
        numpyro.sample("below", dist.Uniform(0, 1 + z))
        numpyro.sample("y", dist.Normal(z), obs=y)

    samples = {"unrelated": np.zeros(2), "w": np.array([[0, 1.0, 0], [0.5, 0, 0.5]])}
    samples["below"] = np.array([2.0, 1.5])  # the second rules out z = 0
    draw = infer.Predictive(bounded, samples, infer_discrete=True)
    assert draw(KEY, -1.0)["z"].tolist() == [1, 2]
    terms = infer.log_likelihood(bounded, samples, -1.0)["y"]
    np.testing.assert_allclose(terms, stats.norm.logpdf(-1, [1, 2]), rtol=1e-6)
    samples["below"][1] = 3.5
    with pytest.raises(pb.InputError, match="'z' cannot be drawn given sample 1"):
        infer.Predictive(bounded, samples, infer_discrete=True)(KEY, -1.0)


def test_samples_replace_parameters_data_and_deterministic_sites_in_a_sum():
    def shifted():
        shift = numpyro.deterministic("shift", numpyro.sample("x", dist.Normal()))
        z = numpyro.sample("z", dist.Bernoulli(numpyro.param("share", 0.1)))
        numpyro.sample("y", dist.Normal(shift * z), obs=0.0)

    values = {"x": 1.0, "shift": 3.0, "share": 0.7, "y": 2.0}
    samples = {name: np.full(4000, value) for name, value in values.items()}
    high, low = 0.7 * stats.norm.pdf(1), 0.3 * stats.norm.pdf(2)
    terms = infer.log_likelihood(shifted, samples | {"shift": np.zeros(4000)})["y"]
    np.testing.assert_allclose(terms, np.log(high + low), rtol=1e-6)
    draw = infer.Predictive(
        shifted, samples | {"x": np.zeros(4000)}, infer_discrete=True, condition_deterministic=True
    )
    assert np.mean(draw(KEY)["z"]) == pytest.approx(high / (high + low), abs=0.025)


@pytest.mark.slow
def test_discrete_sites_are_inferred_in_a_backward_scan():
    def backwards(y):
        def step(_, y):
            shift = numpyro.sample("x", dist.Normal()) + numpyro.sample("k", dist.Bernoulli(0.5))
            low = numpyro.deterministic("low", shift + numpyro.sample("z", dist.Bernoulli(0.5)))
            return None, numpyro.sample("y", dist.Uniform(low, low + 1), obs=y)

        scan(step, None, y, reverse=True)

    samples, y = {"x": jnp.array([[0.0, 5]]), "k": jnp.array([[1, 0]])}, np.array([2.5, 5.5])
    found = infer.Predictive(backwards, samples, infer_discrete=True)(KEY, y)
    assert found["z"].tolist() == [[1, 0]] and found["low"].tolist() == [[2, 5]]
