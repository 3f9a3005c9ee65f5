"""`pb.lower` on whole models: NumPyro's features, and the contract of a Density."""

import concurrent.futures
import ctypes
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import reparam

import pullback as pb

from ...reference import agreeing, assert_agrees, assert_close, free, points, unknown_sine

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=60), RNG.normal(size=60), RNG.integers(7, size=60)


@pytest.fixture(scope="module")
def radon():
    bound = pb.radon()
    return pb.lower(bound.function, **bound.kwargs)


def test_radon(radon):
    assert radon.sites == {"beta": (3,), "sigma": (), "tau": (2,), "L": (1,), "z": (85, 2)}
    assert (radon.size, radon.residual) == (177, ())
    assert_agrees(radon, points(radon, 16))


def schools(y=Y[:8], sigma=1 + X[:8] ** 2):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", 8):
        theta = sample("theta", dist.Normal(mu, tau))
        sample("y", dist.Normal(theta, sigma), obs=y)


def grouped(likelihood, y):
    scale, slope = sample("scale", dist.Exponential()), sample("slope", dist.StudentT(3))
    effects = sample("effects", dist.Normal(0, scale).expand([7]))
    sample("y", likelihood(effects[GROUP] + slope * X), obs=y)


def scaled_and_masked():
    with handlers.scale(scale=0.3), plate("groups", 7), handlers.mask(mask=np.arange(7) != 2):
        spread = sample("spread", dist.Gamma(2, 2))
    with handlers.scale(scale=1 + X**2), handlers.mask(mask=Y > -1):
        sample("y", dist.Laplace(0, spread[GROUP]), obs=Y)
    numpyro.factor("penalty", -jnp.abs(spread - 1).sum())


def nested_plates():
    with plate("columns", 6):
        centre = sample("centre", dist.Normal())
        with plate("rows", 10):
            sample("y", dist.Normal(centre, sample("s", dist.LogNormal())), obs=Y.reshape(10, 6))


def dependent_support():
    upper = sample("upper", dist.Uniform(1, 3))
    sample("share", dist.Uniform(0, upper))
    sample("pair", dist.Normal(), sample_shape=(2,))


def partly_observed():
    sample("y", dist.Normal(sample("mu", dist.Normal()), 2).expand([60]), obs=Y, obs_mask=X > 0)


def state_space():
    noise = sample("noise", dist.HalfNormal())

    def step(level, y):
        level = sample("level", dist.LogNormal(jnp.log(level) / 2, noise))
        sample("y", dist.Normal(level), obs=y)
        return level, None

    scan(step, 1.0, Y[:9])


def branched():
    x = sample("x", dist.Normal())
    cond(x > 0, *(lambda _, s=s: sample("y", dist.Normal(x, s), obs=1.0) for s in (1.0, 2.0)), None)


def transformed():
    affine = dist.transforms.AffineTransform(sample("mu", dist.Normal()), numpyro.param("s", 2.0))
    sample("x", dist.TransformedDistribution(dist.Normal(), affine))
    sample("direction", dist.ProjectedNormal(jnp.ones(3)))


def ordinal():
    to_cuts = dist.transforms.SimplexToOrderedTransform(0.0)
    cuts = sample("cuts", dist.TransformedDistribution(dist.Dirichlet(jnp.ones(7)), to_cuts))
    sample("y", dist.OrderedLogistic(sample("b", dist.Normal()) * X, cuts), obs=GROUP)


MODELS = {
    "eight schools": schools,
    "non-centred": handlers.reparam(schools, {"theta": reparam.LocScaleReparam(0)}),
    "conditioned": handlers.condition(schools, {"tau": 2.0}),
    "logistic": lambda: grouped(lambda eta: dist.Bernoulli(logits=eta), (Y > 0) * 1),
    "poisson": lambda: grouped(lambda eta: dist.Poisson(jnp.exp(eta)), GROUP),
    "softmax": lambda: grouped(lambda e: dist.Categorical(logits=e[:, None] * X[:7]), GROUP),
    "truncated": lambda: grouped(lambda eta: dist.TruncatedNormal(eta, 2, low=-4, high=4), Y),
    "scaled and masked": scaled_and_masked,
    "nested plates": nested_plates,
    "dependent support": dependent_support,
    "partly observed": partly_observed,
    "scan": state_space,
    "cond": branched,
    "reparametrised": handlers.reparam(
        transformed,
        {"x": reparam.TransformReparam(), "direction": reparam.ProjectedNormalReparam()},
    ),
    "ordinal": ordinal,
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_numpyro(name):
    agreeing(MODELS[name])


@pytest.mark.slow
def test_a_fresh_process_samples_without_xla_and_keeps_its_precision():
    script = """
import jax, numpy as np, pullback as pb
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: "backend_compile" in event and compiles.append(event))
bound = pb.radon()
density = pb.lower(bound.function, **bound.kwargs)
x = density.unconstrain({"sigma": 0.7}, np.zeros(density.size))
assert density.value_and_grad(x)[1].dtype == np.float64
assert abs(density.constrain([x])["sigma"][0] - 0.7) < 1e-15
assert density.explain(x + 900)
assert not compiles, compiles
assert jax.numpy.ones(3).dtype == np.float32
assert compiles, "the listener hears nothing"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_data_that_jax_has_already_seen_in_float32_are_not_rounded():
    y, index = Y.copy(), GROUP.copy()

    def by_value():
        sample("y", dist.Normal(sample("mu", dist.Normal()) * jnp.asarray(y), 0.01), obs=1.0)

    def by_index():
        sample("y", dist.Normal(sample("mu", dist.Normal().expand([7]))[index]), obs=1.0)

    for model, array in ((by_value, y), (by_index, index)):
        before = pb.lower(model)
        x = points(before)[0]
        expected = before.value_and_grad(x)[0]
        in_float32 = jax.jit(lambda v, array=array: (v * array).sum())
        assert in_float32(1.0).dtype == np.float32
        assert pb.lower(model).value_and_grad(x)[0] == expected


def test_pandas_columns_and_float32_arrays_are_taken_as_float64():
    y = Y[:8].astype(np.float32)
    x = points(expected := pb.lower(schools, y.astype(float), 1 + y.astype(float) ** 0))[0]
    for given in (pd.Series(y), y, jnp.asarray(y)):
        assert pb.lower(schools, given, sigma=2.0).value_and_grad(x)[0] == pytest.approx(
            expected.value_and_grad(x)[0], rel=1e-14
        )


def scaled_by(function):
    def model(*args):
        sample("y", dist.Normal(free("b") * jnp.asarray(function(*args))), obs=Y[:4])

    return model


@pytest.mark.parametrize(
    "function",
    [
        lambda x, other: (x - x.mean()) / x.std(),
        lambda x, other: x - other,
        lambda x, other: other[np.arange(4)],
        lambda x, other: x.values * other.iloc[0],
    ],
)
def test_a_pandas_column_means_what_it_does_in_the_script(function):
    columns = pd.Series([1.0, 2, 4, 8]), pd.Series([3.0, 1, 0, 5], [3, 1, 0, 2])
    _, gradient = pb.lower(scaled_by(function), *columns).value_and_grad([0.0])
    assert gradient == pytest.approx(Y[:4] @ np.asarray(function(*columns)))


def test_unsigned_data_are_widened_unless_their_width_has_a_meaning():
    pixels = np.array([0, 1, 200, 255], np.uint8)
    for function in (
        lambda y: ~y,
        lambda y: ~jnp.asarray(y),
        lambda y: y / np.iinfo(y.dtype).max,
        lambda y: 2 * y - 1,
    ):
        with pytest.raises(pb.InputError, match="type uint8"):
            pb.lower(scaled_by(function), pixels)
    for function in (lambda y: y / 255, lambda y: ~(y > 1), lambda y: jnp.arange(256.0)[y]):
        _, gradient = pb.lower(scaled_by(function), pixels).value_and_grad([0.0])
        assert gradient == pytest.approx(Y[:4] @ np.asarray(function(pixels.astype(int))))


def test_running_a_model_several_times_does_not_change_its_arguments():
    def halved(x):
        x /= 2
        return x

    def by_row(rows):
        mean = free("mean")
        for i, y in rows:
            sample(f"y{i}", dist.Normal(mean), obs=y)

    _, gradient = pb.lower(scaled_by(halved), X[:4]).value_and_grad([0.0])
    assert gradient == pytest.approx(Y[:4] @ X[:4] / 2)
    with pytest.raises(pb.InputError, match="'y0' was gone"):
        pb.lower(by_row, enumerate(Y[:2]))


def test_a_scale_that_leaks_out_of_a_scan_is_refused():
    def step(mean, weight):
        with handlers.scale(scale=weight):
            sample("y", dist.Normal(mean), obs=0.5)
        return mean, None

    with pytest.raises(pb.InputError, match="varies by step"):
        pb.lower(lambda: scan(step, free("mean"), np.arange(1.0, 4)))


def test_constrain_and_unconstrain():
    def model():
        dependent_support()
        weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
        deterministic("heavy", weights > 0.3)
        deterministic("sines", unknown_sine(weights))

    density = pb.lower(model)
    xs = points(density, 4)
    values = density.constrain(xs)
    assert_close(values["upper"], 1 + 2 / (1 + np.exp(-xs[:, 0])))
    assert_close(values["share"], values["upper"] / (1 + np.exp(-xs[:, 1])))
    assert_close(values["sines"], np.sin(values["weights"]))
    np.testing.assert_array_equal(values["heavy"], values["weights"] > 0.3, strict=True)
    latent = {name: values[name][0] for name in density.sites}
    assert_close(density.unconstrain(latent, xs[1]), xs[0])
    for wrong in ({"upper": 4.0}, {"weights": [0.5, 0.6, 0.7]}, {"weights": [1, 0]}, {"uper": 2}):
        with pytest.raises(pb.InputError, match=r"'(upper|weights)'"):
            density.unconstrain(wrong, xs[0])


def test_a_start_can_be_given_for_a_site_in_a_scan():
    density = pb.lower(state_space)
    x = density.unconstrain({"level": np.arange(1.0, 10)}, np.zeros(10))
    assert_close(x, np.log([1, *range(1, 10)]))


def test_the_prior_leaves_out_the_data():
    density, other = pb.lower(schools), pb.lower(handlers.block(schools, hide=["y"]))
    x = points(density)[0]
    assert_close(density.prior.value_and_grad(x)[0], other.value_and_grad(x)[0])


def test_threads_share_a_density(radon):
    xs = points(radon, 400)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = [gradient for _, gradient in pool.map(radon.value_and_grad, xs)]
    np.testing.assert_array_equal(together, [radon.value_and_grad(x)[1] for x in xs])


@pytest.mark.filterwarnings("ignore:site 'angle' uses unknown_sine")
@pytest.mark.parametrize("residual", [False, True])
def test_the_c_function_gives_the_same_and_stays_inside_its_arrays(residual):
    def model():
        schools()
        sine = unknown_sine if residual else jnp.sin
        sample("angle", dist.Normal(sine(sample("k", dist.Gamma(2.0)))), obs=0.5)

    density = pb.lower(model)
    assert density.residual == ("angle",) * residual
    native, x, out = density.native(), points(density)[0], np.full(density.size + 8, 7.0)
    function = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 3)(native.address)
    value, gradient = native.run(x)
    assert_close([value, *gradient], np.append(*density.value_and_grad(x)), 1e-13)
    assert function(native.context, x.ctypes.data, out.ctypes.data) == value
    np.testing.assert_array_equal(out, [*gradient, *[7.0] * 8])


def test_rows_are_read_whatever_their_layout(radon):
    native, xs = radon.native(), np.sin(np.arange(3 * 177)).reshape(177, 3).T
    expected = [native.run(x) for x in xs]
    total, gradients = native.run_rows(xs, 4)
    np.testing.assert_array_equal(gradients, [gradient for _, gradient in expected])
    assert total == pytest.approx(sum(expected[row][0] for row in (0, 1, 2, 0)), rel=1e-14)


@pytest.mark.parametrize("x", [np.zeros(176), np.zeros((1, 177)), 0.0, "abc", None, {"beta": 1}])
def test_a_point_of_the_wrong_shape_is_refused(radon, x):
    with pytest.raises(pb.InputError, match="177"):
        radon.value_and_grad(x)


def test_any_array_like_is_a_point(radon):
    strided = np.ones(2 * 177)[::2]
    for x in (strided, [1] * 177, jnp.ones(177), np.ones(177, int)):
        assert radon.value_and_grad(x)[0] == radon.value_and_grad(np.ones(177))[0]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("position", [0, 176])
def test_a_point_that_is_not_finite_is_outside(radon, bad, position):
    x = np.where(np.arange(177) == position, bad, 0.0)
    value, gradient = radon.value_and_grad(x)
    assert value == -np.inf and not gradient.any()
    assert ("'z'" if position else "'beta'") in radon.explain(x)


def test_the_listing_names_sites_lines_and_guards():
    def model(y):
        sample("y", dist.Uniform(-sample("reach", dist.HalfNormal()), 9), obs=y)

    listing = str(pb.lower(model, Y).program)
    line = f"test_density.py:{model.__code__.co_firstlineno + 1}"
    assert f"constraining, reach, {line}" in listing
    assert "guard      site 'y': le[60]" in listing
    assert "\nobjective  a" in listing
