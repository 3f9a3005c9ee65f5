"""A model means what it does in the caller's script, and is still computed in float64."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.random import uniform
from jax.scipy.sparse.linalg import cg
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy
from scipy import stats

import pullback as pb
from pullback.bayes.verify.by_numpyro import compare_with_numpyro

from ...reference import free

KEY = jax.random.key(1)
TENTHS = np.arange(1, 31) / 10
SHORT = TENTHS.astype(np.float32)
START, COUNT = jnp.array([1.0, 0.5]), jnp.array(0)
NEARLY_SINGULAR = np.outer(TENTHS[:3], TENTHS[:3]) + 1e-8 * np.eye(3)
TIMES = 1.7e9 + 10 * np.arange(40.0) + 0.25


def weighted(function):
    """A model whose density is `b` times a sum that tells every element of the result apart."""

    def model(*args):
        b = free("b")
        result = jnp.ravel(function(b, *args))
        numpyro.factor("f", b * jnp.sum(result * np.cos(np.arange(result.size))))

    return model


def assert_as_in_the_script(model, *args, tolerance=2e-5):
    density = pb.lower(model, *args)
    potential = jax.jit(jax.value_and_grad(lambda b: -potential_energy(model, args, {}, {"b": b})))
    compiled = potential.lower(0.8).compile({"xla_backend_optimization_level": 0})
    value, gradient = density.value_and_grad(np.array([0.8]))
    np.testing.assert_allclose([value, *gradient], compiled(0.8), tolerance, tolerance)
    assert not density.residual
    return density


def clock(b, step):
    return lax.scan(lambda c, _: ((c[0] + step, b * c[1]), c[0] >= 3.0), (0.0, b), length=32)[1]


def steps_until(b, end):
    return lax.while_loop(lambda c: c[0] < end, lambda c: (c[0] + 0.1, c[1] + 1), (0.0, 0))[1]


def in_branch(b, y):
    return lax.cond(b > 0, lambda y: 1.0 * (y >= 0.7), lambda y: 0 * y, jnp.minimum(y, 0.7))


def infused(b, y):
    """The data reach the solver's function as an argument, and its adjoint as a residual."""
    return odeint(
        lambda z, t, k, y: jnp.floor(y / 0.1) - k * z**2 / 9, 0 * TENTHS, TENTHS[:2], b, y
    )


def linear_system(b, y):
    return cg(lambda v: (b + jnp.floor(y / 0.1)) * v, jnp.ones(30), tol=1e-7)[0]


def root(b, y):
    def solve(function, start):
        return start - function(start) / b

    def gap(z):
        return b * z - jnp.floor(y / 0.1)

    return lax.custom_root(gap, 0 * TENTHS, solve, lambda _, v: v / b) ** 2 / 100


DECISIONS = {
    "odeint": (infused, TENTHS),
    "cg": (linear_system, TENTHS),
    "custom_root": (root, TENTHS),
    "at least": (lambda b, y: y >= 0.7, jnp.asarray(SHORT)),
    "NumPy's own": (lambda b, y: y >= 0.7, SHORT),
    "equal": (lambda b, y: jnp.asarray(y) == 0.3, SHORT),
    "closed over": (lambda b: jnp.asarray(SHORT) > jnp.asarray(TENTHS),),
    "floor": (lambda b, y: jnp.floor(y / 0.1), TENTHS),
    "cast": (lambda b, y: (y * 10).astype(int), jnp.asarray(SHORT)),
    "floor division": (lambda b, y: y // 0.1, jnp.asarray(SHORT)),
    "remainder": (lambda b, y: jnp.asarray(y) % 0.1, TENTHS),
    "bins": (lambda b, y: jnp.digitize(y, TENTHS[::3]), jnp.asarray(SHORT)),
    "rows of a scan": (lambda b, y: lax.scan(lambda c, v: (c * b, v > 0.3), b, y)[1], SHORT),
    "carry": (clock, 0.1),
    "while": (steps_until, 3.0),
    "branch": (in_branch, jnp.asarray(SHORT)),
    "jit": (lambda b, y: jax.jit(lambda b, y: b * (y * 3 <= 0.9))(b, y), TENTHS),
}
DRAWS = {
    "normal": lambda b: jax.random.normal(KEY, (5,)),
    "imported by name": lambda b: uniform(jax.random.PRNGKey(3), (5,), maxval=b),
    "integers": lambda b: jax.random.randint(KEY, (5,), 0, 100),
    "bernoulli": lambda b: jax.random.bernoulli(KEY, 0.5, (20,)),
    "distribution": lambda b: dist.Laplace(b, 2).sample(KEY, (5,)),
    "initialiser": lambda b: jax.nn.initializers.lecun_normal()(KEY, (3, 2)),
}
TOLERANCES = {
    "finfo": lambda b: jnp.log(jnp.finfo(b.dtype).eps),
    "NumPy's finfo": lambda b: jnp.log(jnp.clip(0 * b, np.finfo(jnp.result_type(float)).tiny)),
    "of float64 data": lambda b: jnp.log(jnp.finfo(TENTHS.dtype).eps),
    "rank": lambda b: jnp.linalg.matrix_rank(NEARLY_SINGULAR),
    "pinv": lambda b: jnp.linalg.pinv(NEARLY_SINGULAR),
}


@jax.custom_vjp
def doubled_slope(x):
    return lax.mul(x, START)


doubled_slope.defvjp(lambda x: (x * START, None), lambda _, g: (lax.mul(g, 2 * START),))

TYPES = {
    "scan": lambda b: lax.scan(lambda c, v: (b * c + v, c), START, TENTHS)[1],
    "fori_loop": lambda b: lax.fori_loop(0, 5, lambda i, c: jax.nn.softplus(b * c), START),
    "counter": lambda b: lax.scan(lambda c, v: (c + v, b * c), COUNT, jnp.arange(5))[1],
    "explicit": lambda b: lax.scan(lambda c, v: (c + b, c), jnp.zeros((), jnp.float32), TENTHS)[1],
    "cond": lambda b: lax.cond(b > 0, lambda: b * START, lambda: START),
    "lax": lambda b: lax.add(START, jnp.full(2, b)).at[jnp.array([0, 0])].add(b),
    "custom_vjp": lambda b: doubled_slope(jnp.full(2, b)),
    "solve": lambda b: jnp.linalg.solve(b + jnp.eye(2), lax.mul(START, jnp.full(2, b))),
    "odeint": lambda b: odeint(lambda z, t, k: -k * z[::-1], START, TENTHS[:4], b),
}


@pytest.mark.parametrize("name", DECISIONS)
@pytest.mark.one_in(2)
def test_data_are_compared_and_rounded_as_in_a_float32_script(name):
    function, *args = DECISIONS[name]
    assert_as_in_the_script(weighted(function), *args)


@pytest.mark.parametrize("function", (DRAWS | TOLERANCES | TYPES).items(), ids=lambda f: f[0])
@pytest.mark.one_in(3)
def test_draws_tolerances_and_carries_are_those_of_a_float32_script(function):
    assert_as_in_the_script(weighted(function[1]))


@pytest.mark.parametrize("name", ["at least", "NumPy's own", "cast", "floor"])
@pytest.mark.one_in(2)
def test_a_float64_script_keeps_its_own_meaning(name):
    function, *args = DECISIONS[name]
    with jax.enable_x64():
        assert_as_in_the_script(weighted(function), *args)


def test_float32_data_at_the_end_of_a_support_are_inside_it():
    def model(y):
        numpyro.sample("y", dist.TruncatedNormal(free("b"), 1.0, low=0.7), obs=y)

    assert_as_in_the_script(model, jnp.array([0.7, 1.0]))


def test_float64_data_near_the_end_of_a_support_stay_inside_it():
    y = np.array([1e-60, 1 - 1e-12])
    density = pb.lower(lambda: numpyro.sample("y", dist.Beta(2.0, free("b")), obs=y))
    expected = stats.beta.logpdf(y, 2, 3).sum()
    assert density.value_and_grad([3.0])[0] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("also", [None, DRAWS["normal"], TYPES["scan"]], ids=["", "draw", "carry"])
def test_float64_data_keep_their_digits(also):
    def model(t, y):
        b = free("b")
        elapsed = jnp.asarray(t) - (TIMES[0] - 0.1)
        mean = b * jnp.where(jnp.asarray(t) > TIMES[20], elapsed, 0.3 * elapsed)
        if also:
            numpyro.deterministic("other", also(b))
        numpyro.sample("y", dist.Normal(mean, 0.7), obs=y - y.mean())

    y = np.random.default_rng(0).normal(size=len(TIMES))
    mean = 0.8 * np.where(TIMES[20] < TIMES, 1, 0.3) * (TIMES - (TIMES[0] - 0.1))
    expected = stats.norm.logpdf(y - y.mean(), mean, 0.7).sum()
    assert pb.lower(model, TIMES, y).value_and_grad([0.8])[0] == pytest.approx(expected, rel=1e-13)


def test_numbers_that_the_scripts_precision_confuses_are_refused_if_it_must_be_used():
    def function(b):
        return (b - TIMES[0]) * (b - TIMES[1]) * DRAWS["normal"](b)

    with pytest.raises(pb.InputError, match=r"cannot tell 1700000000\.25 from 1700000010\.25"):
        pb.lower(weighted(function))


def features(x, y=None):
    angles = x[:, None] * jax.random.normal(KEY, (3,))
    weights = numpyro.sample("weights", dist.Normal().expand([3]))
    mean = numpyro.deterministic("mean", jnp.sin(angles) @ weights)
    scan(lambda c, m: (c, numpyro.sample("noise", dist.Normal(m, 0.01))), START, mean[:2])
    numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)


@pytest.mark.slow
def test_what_follows_the_fit_has_the_same_meaning_whatever_the_precision_is_by_then():
    basis = np.sin(TENTHS[:, None] * np.asarray(jax.random.normal(KEY, (3,)), float))
    density = pb.lower(features, TENTHS, basis @ [1.0, -1.0, 0.5])
    x = np.linspace(-1, 1, density.size)
    with jax.enable_x64():
        copy = pickle.loads(cloudpickle.dumps(density))
        prior = pb.sample_prior(density, 5)
    assert copy.value_and_grad(x)[0] == density.value_and_grad(x)[0]
    np.testing.assert_allclose(prior["mean"], prior["weights"] @ basis.T, atol=1e-12)
    np.testing.assert_allclose(prior["noise"], prior["mean"][:, :2], atol=0.06)


def test_a_tolerance_in_the_users_own_distribution_is_the_callers():
    class Floored(dist.Normal):
        def log_prob(self, value):
            return jnp.log(jnp.abs(value - self.loc) + jnp.finfo(self.loc.dtype).eps)

    def model():
        centre = numpyro.sample("b", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", Floored(centre).expand([2]).to_event(1), obs=np.zeros(2))

    assert pb.lower(model).value_and_grad([0.0])[0] == pytest.approx(2 * np.log(2.0**-23))


RING = np.roll(np.eye(12), 1, 0) + np.roll(np.eye(12), -1, 0)  # its eigenvalues come in pairs


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "basis",
    [
        lambda t: jnp.linalg.eigh(RING)[1][:, 1:6],
        lambda t: jnp.linalg.svd(np.vstack([RING, RING]))[0][:, [2, 3, 10, 11, 20]],
        lambda t: jnp.linalg.svd(np.hstack([RING, RING]))[2][np.array([2, 3, 10, 11, 20])].T,
        lambda t: jnp.linalg.svd(t, full_matrices=False)[0][:, :5],
        lambda t: jnp.linalg.eigh(jnp.exp(-jnp.abs(t[:, :1] - t[:, 0]) / 0.3))[1][:, -5:],
        lambda t: jnp.linalg.svd(jnp.sin(t) - jnp.sin(t).mean(0))[2][:5].T,
    ],
)
def test_vectors_of_the_data_have_the_scripts_signs_and_all_their_digits(basis):
    t = np.random.default_rng(0).uniform(size=(60, 40))

    def model():
        numpyro.sample("b", dist.Normal())
        numpyro.deterministic("basis", basis(t))

    found = pb.lower(model).constrain([[0.0]])["basis"][0]
    np.testing.assert_allclose(found, basis(t), atol=1e-3)
    np.testing.assert_allclose(found.T @ found, np.eye(5), atol=1e-13)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "feature",
    [
        lambda t: jnp.digitize(t, jnp.linspace(0, 3, 31)),
        lambda t: jnp.floor(jnp.asarray(t) / 0.1),
        lambda t: lax.scan(lambda _, u: (None, jnp.floor(u / 0.1)), None, t)[1],
        lambda t: jnp.histogram(t, 30, (-0.3, 2.7))[0],
        lambda t: jnp.log(jnp.nan_to_num(1 / jnp.asarray(t))),
        lambda t: (jnp.arange(30) * 1640531527) >> 28,
    ],
)
def test_what_xla_and_the_types_limits_decide_is_as_in_the_script(feature):
    t = np.round(np.arange(30) * 0.1, 1)

    def model():
        slope = numpyro.sample("b", dist.Normal())
        mean = numpyro.deterministic("mean", slope * feature(t))
        numpyro.sample("y", dist.Normal(mean), obs=t)

    density = pb.lower(model)
    np.testing.assert_allclose(density.constrain([[1.0]])["mean"][0], feature(t), rtol=1e-6)
    assert all(each.agrees for each in compare_with_numpyro(density, np.ones((1, 1))))


def test_a_division_in_a_loop_with_parameters_rounds_as_xlas_does():
    def model():
        def step(level, u):
            return level + jnp.floor(u / 0.1), None

        start = numpyro.sample("b", dist.Normal())
        numpyro.deterministic("end", lax.scan(step, start, np.array([1.3, 2.1, 2.6]))[0])

    assert pb.lower(model).constrain([[0.0]])["end"] == 13 + 21 + 26


@pytest.mark.slow
def test_gradcheck_keeps_the_rounding_of_a_decision():
    def model():
        slope, t = numpyro.sample("b", dist.Normal()), np.round(np.arange(30) * 0.1, 1)
        end = lax.scan(lambda x, u: (0.9 * x + slope * jnp.floor(u / 0.1), None), 0.0, t)[0]
        numpyro.sample("y", dist.Normal(end, 100), obs=1.0)

    assert pb.gradcheck(pb.lower(model)).passed


def test_a_solver_on_the_data_ends_though_float32_cannot_meet_its_tolerance():
    def model():
        squares = np.arange(2.0, 12.0)
        roots = lax.while_loop(
            lambda x: jnp.abs(x * x - squares).max() > 1e-12,
            lambda x: (x + squares / x) / 2,
            squares,
        )
        numpyro.deterministic("roots", roots + numpyro.sample("b", dist.Normal()))

    found = pb.lower(model).constrain([[0.0]])["roots"][0]
    np.testing.assert_allclose(found, np.sqrt(np.arange(2.0, 12.0)), rtol=1e-13)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("start", [lambda z: z * 0.1, lambda z: jnp.arange(0, 3, 0.1)[z]])
def test_data_are_compared_with_a_discrete_site_in_float32(start):
    t = np.round(np.arange(30) * 0.1, 1)

    def model():
        step = numpyro.sample("b", dist.Normal())
        after = t >= start(numpyro.sample("z", dist.DiscreteUniform(0, 29)))
        numpyro.sample("y", dist.Normal(step * after), obs=3.0 * (t >= 0.7))

    after = np.array([t >= start(jnp.array(z)) for z in range(30)])
    terms = -0.5 * (3.0 * (t >= 0.7) - 2.0 * after) ** 2 - 0.5 * np.log(2 * np.pi)
    exact = np.log(np.exp(terms.sum(1)).mean()) - 2.0 - 0.5 * np.log(2 * np.pi)
    assert pb.lower(model).value_and_grad([2.0])[0] == pytest.approx(exact, rel=1e-12)


def test_the_epsilon_of_a_float32_column_is_float32s():
    def model(t):
        logs = jnp.log(t + jnp.finfo(t.dtype).eps)
        numpyro.deterministic("logs", numpyro.sample("b", dist.Normal()) * logs)

    found = pb.lower(model, np.arange(3, dtype=np.float32)).constrain([[1.0]])["logs"]
    assert found[0, 0] == pytest.approx(np.log(2.0**-23))


@jax.custom_jvp
def above(dose):
    return 1.0 * (dose >= 0.7)


above.defjvp(lambda primals, _: (above(*primals), 0.0 * primals[0]))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "feature",
    [
        lambda t, b: t.at[0].set(b) >= 0.7,
        lambda t, b: jnp.maximum(t - 0.1, 0) ** (b / 10),
        lambda t, b: b * above(t[2]) + 0 * t,
        lambda t, b: b * jnp.log1p(-jnp.minimum(t, jnp.nextafter(1.0, 0.0))),
    ],
)
def test_float32_data_equal_the_numbers_that_they_equal_in_the_script(feature):
    def model(t):
        numpyro.deterministic("found", feature(t, numpyro.sample("b", dist.Normal())))

    t = jnp.array([0.0, 0.1, 0.7, 1.0])
    found = pb.lower(model, t).constrain([[1.0]])["found"][0]
    np.testing.assert_allclose(found, feature(t, 1.0), rtol=1e-6)


def test_a_guard_and_what_it_protects_see_one_number():
    ring = 2 * np.eye(9) - np.roll(np.eye(9), 1, 0) - np.roll(np.eye(9), -1, 0)

    def scales():
        values = jnp.linalg.eigvalsh(ring)
        return jnp.where(jnp.abs(values) > 1e-12, jnp.abs(values) ** -0.5, 0.0)

    def model():
        numpyro.deterministic("scales", numpyro.sample("b", dist.Normal()) * scales())

    np.testing.assert_allclose(pb.lower(model).constrain([[1.0]])["scales"][0], scales(), rtol=1e-5)


def test_a_round_number_is_not_taken_for_one_that_rounds_to_it():
    def model():
        below = jnp.minimum(numpyro.sample("b", dist.Normal()), 1 - 1e-9)
        numpyro.deterministic("gap", 1.0 - below)

    assert pb.lower(model).constrain([[2.0]])["gap"] == pytest.approx(1e-9, rel=1e-6, abs=0)


def test_counts_that_are_whole_in_float32_are_counts():
    def model(y):
        numpyro.sample("y", dist.Poisson(jnp.exp(numpyro.sample("b", dist.Normal()))), obs=y)

    computed = pb.lower(lambda: model(jnp.asarray(np.array([0.07, 0.28])) * 100))
    exact = pb.lower(model, np.array([7, 28]))
    assert computed.value_and_grad([1.0])[0] == pytest.approx(exact.value_and_grad([1.0])[0])


DRIFT = 1.0


def drifting(level, _):
    return level + DRIFT, None


@pytest.mark.parametrize(
    "function",
    [
        lambda b: lax.scan(drifting, b, length=1)[0],
        lambda b, jitted=jax.jit(drifting): jitted(b, None)[0],  # noqa: B008
        lambda b: jax.checkpoint(drifting)(b, None)[0],
        lambda b, inlined=jax.jit(drifting, inline=True): inlined(b, None)[0],  # noqa: B008
        lambda b: jax.closure_convert(drifting, b, b)[0](b, b)[0],
    ],
)
def test_each_lower_reads_globals_anew(function, monkeypatch):
    for drift in (1.0, 2.0):
        monkeypatch.setitem(globals(), "DRIFT", drift)
        assert pb.lower(weighted(function)).value_and_grad([3.0])[0] == 3 * (3 + drift)


@pytest.mark.parametrize("call", [lambda density: density, pb.gradcheck, pb.sample_prior])
def test_the_callers_arrays_keep_their_types_afterwards(call):
    kernel, index = np.ones(3) / 3, np.array([0, 2])

    def smoothed(x):
        return lax.scan(lambda c, _: (c * (c @ kernel), c[index]), x * jnp.ones(3), length=3)[1]

    def model():
        numpyro.sample("y", dist.Normal(smoothed(numpyro.sample("b", dist.Normal()))), obs=0.5)

    kept = call(pb.lower(model))
    jaxpr = jax.make_jaxpr(smoothed)(1.0)
    assert kept and max(each.dtype.itemsize for each in jaxpr.consts) == 4
