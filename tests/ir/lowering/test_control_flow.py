"""Loops that end on a condition, and functions that bring their own derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import cg
from jax.scipy.special import logsumexp
from scipy import linalg

import pullback as pb

from ...reference import agreeing, as_model, assert_close, assert_matches, by_xla, free, points

ROWS = np.linspace(-1, 1, 5)


def newton(function, start):
    def step(state):
        value, slope = jax.jvp(function, (state[0],), (jnp.ones_like(start),))
        return state[0] - value / slope, jnp.abs(value).max()

    return lax.while_loop(lambda state: state[1] > 1e-13, step, (start, 1.0))[0]


def root(a):
    return lax.custom_root(
        lambda y: y**3 + y - a, jnp.zeros_like(a), newton, lambda g, y: y / g(jnp.ones_like(y))
    )


# The rules that follow are not their bodies' derivatives, so that taking the body shows.
@jax.custom_jvp
def logaddexp(a, b):
    """It has the name of one of JAX's."""
    return a * b, jnp.argmax(a * b)


logaddexp.defjvp(lambda x, t: (y := logaddexp(*x), (t[0] * y[0] - t[1], np.zeros((), jax.float0))))


@jax.custom_vjp
def clipped(a, b):
    return jnp.sin(a) * b, jnp.sum(a > 0), jnp.sum(a)


clipped.defvjp(
    lambda a, b: (clipped(a, b), (a, b)),
    lambda saved, g: (jnp.clip(g[0] * saved[1], -0.3, 0.3) + g[2], jnp.sum(g[0] * saved[0])),
)


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda x, t: (rounded(*x), t[0]))

RULES = {
    "custom_jvp": lambda x, s: logaddexp(x, s * x)[0],
    "custom_jvp on data": lambda x, s: x * logaddexp(np.full(x.shape, 0.5), s)[0],
    "straight through": lambda x, s: rounded(3 * x) * s,
    "custom_vjp": lambda x, s: sum(clipped(x, s)),
    "custom_root": lambda x, s: root(x * s),
}


def scanned(function):
    def run(x, s):
        def step(carry, row):
            return jnp.tanh(function(carry + row, s)), function(x * row, s)

        return lax.scan(step, x, ROWS)

    return run


@pytest.mark.parametrize("name", RULES)
def test_a_custom_rule_is_obeyed_alone_batched_and_in_a_scan(name):
    function = RULES[name]

    def everywhere(x, s):
        return function(x[0], s[0]), jax.vmap(function)(x, s), scanned(function)(x[1, :2], s[1])

    agreeing(as_model(everywhere, (3, 6), (3,)))


def test_a_masked_nan_stays_out_of_a_custom_jvp():
    def model(t):
        numpyro.factor("f", logaddexp(free("x") * t, t)[0][np.isfinite(t)].sum())

    holes, clean = (pb.lower(model, t) for t in (np.append(ROWS, np.nan), ROWS))
    assert_matches(holes, points(clean), by_xla(clean, points(clean)))


def test_conjugate_gradients():
    agreeing(as_model(lambda a, b: cg(a @ a.T + 3 * np.eye(5), b, tol=1e-14)[0], (5, 5), (5,)))


def test_a_linear_solve_that_is_not_symmetric():
    def solved(a, b):
        matrix = jnp.eye(3) + jnp.tril(a, -1)

        def by_series(product, y):
            return lax.fori_loop(0, 3, lambda _, x: y + x - product(x), y)

        return lax.custom_linear_solve(lambda x: matrix @ x, b, by_series, by_series)

    agreeing(as_model(solved, (3, 3), (3,)))


def until(passes, step, start):
    return lax.fori_loop(0, passes, step, start)


def at_most_30(passes, step, start):
    """The same as a loop that JAX can reverse."""
    return lax.fori_loop(0, 30, lambda i, x: jnp.where(i < passes, step(i, x), x), start)


def test_the_gradient_through_a_while_loop():
    def model(loop):
        def one(x, s):
            return loop(jnp.int32(7 * s * s), lambda i, y: jnp.sin(y * s + i) + y / 2, x)

        def everywhere(x, s):
            nested = loop(jnp.int32(2 + s[0]), lambda _, y: one(y, s[1]), x[0, 0])
            return one(x[0], s[0]), jax.vmap(one)(x, s), scanned(one)(x[1, 0], s[2]), nested

        return pb.lower(as_model(everywhere, (3, 6), (3,)))

    ours, xs = model(until), np.vstack([points(model(until), 4), np.zeros(21)])
    assert_matches(ours, xs, by_xla(model(at_most_30), xs))


def test_newton_iterations_have_the_implicit_gradient():
    ours = pb.lower(as_model(lambda a: newton(lambda y: y**3 + y - a, jnp.zeros(6)), (6,)))
    assert_matches(ours, points(ours), by_xla(pb.lower(as_model(root, (6,))), points(ours)))


def test_what_a_solver_tests_and_then_steps_from_is_computed_once():
    def solve(f, start):
        return lax.while_loop(lambda y: jnp.abs(f(y)).max() > 1e-13, lambda y: y - f(y), start)

    def logarithm(a):
        return lax.custom_root(
            lambda y: 1 - a / jnp.exp(y), jnp.ones(20), solve, lambda g, y: y / g(jnp.ones(20))
        )

    # The second solver starts from the first one's result.
    ours = pb.lower(as_model(lambda x: logarithm(2 + logarithm(2 + x * x)), (20,)))
    exact = pb.lower(as_model(lambda x: jnp.log(2 + jnp.log(2 + x * x)), (20,)))
    assert_matches(ours, points(ours), by_xla(exact, points(ours)))
    assert str(ours.program).count("= exp[20]") == 4  # once in each loop, and once at its root


def halvings(x):
    """It never ends from a negative number."""
    return lax.while_loop(lambda y: (y > 1) | (y <= 0), lambda y: y / 2, x)


def test_a_loop_in_a_branch_that_is_not_taken_makes_no_pass():
    density = pb.lower(as_model(lambda x: lax.cond(x > 0, halvings, jnp.sin, x), ()))
    slopes = [density.value_and_grad([x])[1][0] for x in (-1.0, 3.0)]
    assert_close(slopes[0] / slopes[1], np.cos(1) * 4)


def test_a_loop_that_never_ends_rejects_the_point():
    density = pb.lower(as_model(halvings, ()))
    for run in (density.value_and_grad, density.native().run):
        assert run(np.array([-1.0]))[0] == -np.inf
    assert "did not end in 1,000,000 iterations at test_control_flow.py" in density.explain([-1.0])


def test_an_index_out_of_range_in_a_loop_is_refused():
    def function(x):
        return lax.while_loop(lambda y: y < 9, lambda y: y + jnp.exp(x)[np.array([7])][0], x[0])

    with pytest.raises(pb.InputError, match="index 7 is out of range"):
        pb.lower(as_model(function, (3,)))


def test_odeint_agrees_with_jax_and_with_the_exact_solution():
    times = np.linspace(0, 1, 5)

    def path(a, start):
        return odeint(lambda y, t: a @ y, start, jnp.array(times), rtol=1e-10, atol=1e-10)

    density = agreeing(as_model(path, (2, 2), (2,)))
    x, weights = points(density)[0], np.random.default_rng(0).uniform(0.5, 1.5, (5, 2))
    exact = [linalg.expm(x[:4].reshape(2, 2) * t) @ x[4:] for t in times]
    assert_close(density.value_and_grad(x)[0], np.sum(weights * exact), 1e-8)


@pytest.mark.parametrize(
    "function",
    [
        logsumexp,
        lambda x: logsumexp(x, 1, keepdims=True),
        jax.vmap(lambda x: logsumexp(x, (0, 1)), in_axes=1),
    ],
)
def test_logsumexp_takes_each_exponential_once(function):
    density = agreeing(as_model(function, (5, 6, 7)))
    assert sum(i.length for i in density.program.instructions if "exp" in i.kernel) <= 5 * 6 * 7


def test_logsumexp_with_a_rule_along_another_axis_keeps_that_rule():
    body = getattr(jax._src.ops.special, "_logsumexp_impl", None)
    impostor = jax.custom_jvp(lambda x: (body.fun if body else logsumexp)(x, 1))
    impostor.defjvp(lambda x, t: (impostor(*x), jnp.sum(jax.nn.softmax(x[0], 0) * t[0], 1)))
    agreeing(as_model(impostor, (5, 5)))


@pytest.mark.parametrize("scale", [2.0, 3.0, np.array([2.0, 2.0, 3.0])])
def test_a_rule_that_differentiates_nearly_the_body_is_kept(scale):
    function = jax.custom_jvp(lambda x: jnp.sin(x * np.full(np.shape(scale), 2.0)))
    function.defjvp(lambda x, t: (function(*x), jax.jvp(lambda y: jnp.sin(y * scale), x, t)[1]))
    agreeing(as_model(function, (3,)))


def test_a_callback_on_constants_waits_for_its_branch():
    def fail():
        raise AssertionError

    def function(x):
        return lax.cond(x > 9, lambda: jax.pure_callback(fail, jax.typeof(x)), lambda: x * x)

    with pytest.warns(UserWarning, match="uses pure_callback"):
        density = pb.lower(as_model(function, ()))
    value, gradient = density.value_and_grad([2.0])
    assert_close(gradient, value)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="they are not primitives before")
def test_mantissa_and_exponent():
    scales = np.array([1e-300, 1e-9, 0.0, 1.0, -3.0, 1e300])
    density = agreeing(as_model(lambda x: [jnp.ldexp(x, -3), *jnp.frexp(x * scales)], (6,)))
    powers = np.array([[1.0, 1, 1, 0.5, 1, 1], [1, 1, 1, np.nextafter(4, 0), 1, 1]])
    assert_matches(density, powers, by_xla(density, powers))
