import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pullback as pb

rng = np.random.default_rng(0)
X = rng.normal(size=(16, 60)).astype(np.float32)
NETWORK = {
    "hidden": {
        "w": rng.normal(size=(60, 50)).astype(np.float32) / 8,
        "b": np.zeros(50, np.float32),
    },
    "out": [rng.normal(size=50).astype(np.float32) / 7],
    "count": 3,
}


def scaling_gradient(factor):
    """The identity, with a gradient that is off by `factor`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * jnp.asarray(factor, g.dtype),))
    return identity


def network(activation=jnp.tanh, tamper=lambda w: w):
    def loss(p):
        hidden = activation(X @ tamper(p["hidden"]["w"]) + p["hidden"]["b"])
        return jnp.mean((hidden @ p["out"][0] - p["count"]) ** 2)

    return loss


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_right_gradient_passes(activation, precision):
    before = jax.config.jax_enable_x64
    check = pb.gradcheck(network(activation), NETWORK, precision=precision)
    assert check.passed and not check.notes
    assert set(check.to_frame()["tensor"]) == {"hidden.w", "hidden.b", "out.0"}
    assert jax.config.jax_enable_x64 == before


@pytest.mark.parametrize("index", [(0, 0), (17, 33), (59, 49)])
def test_one_percent_in_one_entry_of_thousands_is_located(index):
    factor = np.ones((60, 50))
    factor[index] = 1.01
    check = pb.gradcheck(network(jax.nn.relu, scaling_gradient(factor)), NETWORK)
    assert check.verdict == "failed"
    assert (check.worst.tensor, check.worst.index) == ("hidden.w", index)
    assert check.worst.analytic / check.worst.numeric == pytest.approx(1.01, rel=1e-4)
    assert str(list(index)) in str(check)


def test_the_quick_check_is_the_classic_one():
    def quick(factor):
        loss = network(tamper=scaling_gradient(factor))
        return pb.gradcheck(loss, NETWORK, precision="float32")

    frame = quick(1.01).to_frame()
    assert len(frame) == 9 and set(frame["step"]) == {1e-2} and set(frame["status"]) == {"agrees"}
    assert quick(1.5).verdict == "failed"


def test_a_function_in_use_in_float32_is_checked_and_still_works():
    rows = np.array([0, 2])
    loss = jax.jit(lambda x: jnp.sin(x)[rows].sum())
    before = loss(np.ones(3))
    assert pb.gradcheck(loss, np.ones(3)).passed
    assert loss(np.ones(4)) == before


HARD = {
    "steep": (lambda x: jnp.sin(1e4 * x).sum(), [0.3, 1.0]),
    "tiny inputs": (lambda x: jnp.log(x).sum(), [1e-9, 3e-9]),
    "huge inputs": (lambda x: jnp.log(x).sum(), [1e9, 3e9]),
    "far from zero": (lambda x: jnp.sum((x - 1e8) ** 4), [1e8 + 0.5, 1e8 - 2]),
    "tiny loss": (lambda x: 1e-14 * jnp.exp(x).sum(), [0.3, 1.0]),
    "huge loss": (lambda x: 1e14 * jnp.exp(x).sum(), [0.3, 1.0]),
    "offset": (lambda x: 1e6 + jnp.exp(x).sum(), [0.3, 1.0]),
    "next to a kink": (lambda x: jnp.abs(x).sum(), [1e-7, -1e-6]),
    "Python branch": (lambda x: x @ x if x[0] > 0 else x[1], [0.3, 1.0]),
}


@pytest.mark.parametrize("name", HARD)
def test_awkward_functions_pass_when_right_and_fail_when_wrong(name):
    function, point = HARD[name]
    assert pb.gradcheck(function, np.array(point)).verdict == "passed"
    wrong = scaling_gradient(1.01)
    assert pb.gradcheck(lambda x: function(wrong(x)), np.array(point)).verdict == "failed"


SPREAD = np.random.default_rng(1).uniform(0.5, 1.5, 300)
STEEP = np.r_[1e9, np.ones(299)]
# Each takes `cut`, which hides a part of the slope that something else could be taken to excuse.
HIDING = {
    "narrow bump": (lambda cut, x: cut(jnp.exp(-(((x - 0.3) / 1e-4) ** 2))), 0.30007),
    "tent": (lambda cut, x: cut(jax.nn.relu(1 - 1e3 * abs(x - 0.3))), 0.3005),
    "ripple": (lambda cut, x: x + 1e-7 * cut(jnp.sin(1e6 * x)), 0.25),
    "spectral line": (lambda cut, x: 1e12 * x**2 + cut(jnp.exp(-((1e8 * x - 50) ** 2))), 5.05e-7),
    "absorbed step": (lambda cut, x: cut(x - 2.0**40), 2.0**40),
    "many sizes": (lambda cut, x: jnp.log(x.at[77].set(cut(x[77]))).sum(), 1e11 ** (SPREAD - 1.5)),
    "one of many small": (
        lambda cut, x: jnp.sin(STEEP * x.at[77].set(cut(x[77]))).sum(),
        SPREAD / STEEP,
    ),
}


@pytest.mark.parametrize("name", HIDING)
@pytest.mark.one_in(2)
def test_neither_long_steps_nor_other_entries_excuse_a_missing_slope(name):
    function, point = HIDING[name]
    assert pb.gradcheck(lambda x: function(lambda y: y, x), point).passed
    assert pb.gradcheck(lambda x: function(jax.lax.stop_gradient, x), point).verdict == "failed"


def test_an_entry_that_cannot_be_probed_is_named_and_hides_no_other():
    point, factor = SPREAD * (np.arange(300) != 5), 1 + 0.01 * (np.arange(300) == 77)
    check = pb.gradcheck(lambda x: jnp.sum(x**1.5), point)
    frame = check.to_frame()
    assert check.verdict == "inconclusive" and frame["covers"].sum() == 300
    assert frame.query("status != 'agrees'")["index"].tolist() == [(5,)]
    check = pb.gradcheck(lambda x: jnp.sum(scaling_gradient(factor)(x) ** 1.5), point)
    assert check.counts["wrong"] and check.worst.index == (77,)


def test_kinks_hide_no_entry_that_is_wrong_only_at_the_point():
    def loss(x):
        return jax.nn.relu(x[1:]).sum() + jnp.where(x[0] == 0, 0, jnp.sin(x[0]))

    check = pb.gradcheck(loss, np.zeros(300))
    assert (check.verdict, check.worst.index) == ("failed", (0,))


def test_a_small_kink_in_a_parabola_is_no_fault():
    assert pb.gradcheck(lambda x: jnp.sum((x - 1) ** 2 + 1e-3 * abs(x)), np.zeros(9)).passed


def test_a_pass_says_how_closely_it_compared():
    def loss(x):
        return 1e9 + jnp.exp(x).sum()

    check = pb.gradcheck(loss, np.array([0.3, 1.0]))
    assert check.passed and 1e-5 < check.resolution < 1e-3 and "only to within" in str(check)
    assert pb.gradcheck(loss, np.array([0.3, 1.0]), tolerance=1e-9).verdict == "inconclusive"


@pytest.mark.parametrize(
    "function", [lambda x: jnp.sum(x**3), lambda x: jax.nn.softmax(x).sum() - 1]
)
def test_a_zero_gradient_passes(function):
    assert pb.gradcheck(function, np.zeros(9)).passed


def max_pool(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (2,), (2,), "VALID")


@pytest.mark.parametrize("kinked", [jax.nn.relu, max_pool])
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_kink_is_inconclusive_and_hides_no_error(kinked, precision):
    check = pb.gradcheck(lambda x: kinked(x).sum(), np.zeros(12), precision=precision)
    assert check.counts["inconclusive"] and check.passed and "kink" in str(check)
    wrong = scaling_gradient(1.5)
    assert pb.gradcheck(lambda x: kinked(wrong(x)).sum(), np.zeros(12)).verdict == "failed"


@pytest.mark.parametrize("length", [50, 200])
def test_a_chaotic_loop_is_not_judged_by_its_trend(length):
    def orbit(rate):
        return jax.lax.scan(lambda h, _: (rate * h * (1 - h), h), 0.3, length=length)[1].mean()

    check = pb.gradcheck(orbit, 3.9)
    assert check.verdict == "inconclusive"
    assert pb.gradcheck(lambda x: orbit(scaling_gradient(1.5)(x)), 3.9).culprits


def test_a_gradient_that_is_far_too_large_is_not_taken_for_chaos():
    assert pb.gradcheck(lambda x: jnp.sin(scaling_gradient(1e9)(x)), 0.3).counts["wrong"]


def test_a_hopeless_scale_is_neither_wrong_nor_passed():
    check = pb.gradcheck(lambda x: 1e20 + jnp.sum(x**2), np.ones(9))
    assert (check.verdict, check.passed, check.counts["wrong"]) == ("inconclusive", False, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cast_inside_is_raised_to_float64(dtype):
    check = pb.gradcheck(lambda x: jnp.sin(x.astype(dtype)).sum() + x @ x, X[0])
    assert check.passed and not check.notes and check.worst.error < 1e-7


@pytest.mark.parametrize("pack", [lambda a, b: (a, {"aux": b}), lambda a, b: {"aux": b, "loss": a}])
def test_the_loss_is_checked_without_its_aux_and_by_the_arguments_name(pack):
    check = pb.gradcheck(lambda w: pack(w**2, jax.lax.stop_gradient(w)), 3.0)
    assert check.passed and check.worst.tensor == "w" and abs(check.worst.analytic) == 6


def test_a_nan_gradient_under_a_finite_value_is_located():
    point = np.ones(500)
    point[321] = -1
    check = pb.gradcheck(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), point)
    assert (check.verdict, check.worst.index) == ("failed", (321,))
    assert json.loads(check.to_json())["worst"]["analytic"] is None


@pytest.mark.parametrize(
    ("function", "params", "options", "message"),
    [
        (jnp.sin, np.ones(3), {}, "one real number"),
        (lambda x: {"error": x}, 1.0, {}, "one number, not a dict"),
        (jnp.sum, np.arange(3), {}, "nothing to check"),
        (jnp.sum, np.ones(3, complex), {}, "complex"),
        (lambda x: float(x), 1.0, {}, "cannot differentiate"),
        (jnp.log, -1.0, {}, "nan at this point"),
        (jnp.sin, 1.0, {"precision": "half"}, "precision"),
        ("sin", 1.0, {}, "function or a Density"),
    ],
)
def test_bad_input_is_named(function, params, options, message):
    with pytest.raises(pb.InputError, match=message):
        pb.gradcheck(function, params, **options)
