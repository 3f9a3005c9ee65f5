"""`scan` as a native loop, and its reverse pass."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pullback as pb
from pullback.ir.codegen.instructions import walk

from ...reference import (
    agreeing,
    as_model,
    assert_agrees,
    assert_matches,
    by_xla,
    loops,
    points,
    unknown_sine,
)

RNG = np.random.default_rng(0)
Y = RNG.normal(size=12)
ROWS = RNG.normal(size=(12, 6))
STATE = RNG.integers(6, size=12)


def autoregression(x, reverse=False):
    def step(level, y):
        return jnp.tanh(x[0] * level + jnp.exp(x[1] * y)), level * y

    return lax.scan(step, x[2], Y, reverse=reverse)


def recurrent(w, inputs):
    def step(h, row):
        return jnp.tanh(w @ h + row), jnp.sum(h**2)

    return lax.scan(step, jnp.zeros(6), inputs)


def shifted(x):
    """Carries that only pass values on, one that never changes, and one that is swapped."""

    def step(carry, y):
        a, b, fixed, lag = carry
        return (b, 0.5 * a + fixed * lag, fixed, y * x[3]), a

    return lax.scan(step, (x[0], x[1], x[2], 0.0), Y)


def counted(x):
    def step(t, total):
        return 0.9 * total + x[jnp.asarray(STATE)[t]] * jnp.asarray(Y)[t] * jnp.cos(total)

    return lax.fori_loop(0, 12, step, 0.0)


def filled(x):
    def step(t, levels):
        return levels.at[t].set(jnp.sin(levels[t - 1]) + x[t])

    return lax.fori_loop(1, 6, step, x)


def nested(x):
    def inner(total, element):
        return jnp.sin(total + element), total

    def outer(total, row):
        return lax.scan(inner, total, row * x)

    return lax.scan(outer, 0.0, ROWS)


def thrice_nested(x):
    def innermost(t, level):
        return jnp.sin(level * x[t])

    def inner(total, y):
        return lax.fori_loop(0, 6, innermost, total + y), total

    return lax.scan(lambda total, row: lax.scan(inner, total, row, reverse=True), x[0], ROWS[:5])


def totals(x):
    def step(carry, row):
        level, one, many, doubled = carry
        return (
            jnp.sin(level + row[0]),
            one - level**2 + x[1],
            row * level + many,
            doubled * 2,
        ), many

    return lax.scan(step, (x[0], x[2], x, x[3] / 99), ROWS, reverse=True)


def volatility(x):
    def step(scale, y):
        return jnp.sqrt(jnp.exp(x[0]) * y**2 + x[1] ** 2 * scale**2), scale

    return lax.scan(step, x[2], Y)


def branching(x):
    def step(level, y):
        return lax.cond(level > y, lambda: jnp.log(level - y), lambda: level + x[0] ** 2), level

    return lax.scan(step, x[1], Y)


def kalman(x):
    noise, move = jnp.diag(jnp.exp(x[0])), x[1:] / 4

    def step(carry, row):
        mean, spread = move @ carry[0], move @ carry[1] @ move.T + noise
        factor = jnp.linalg.cholesky(spread + jnp.eye(5))
        gain = jax.scipy.linalg.cho_solve((factor, True), spread).T
        return (mean + gain @ (row - mean), spread - gain @ spread), jnp.diag(factor)

    return lax.scan(step, (jnp.zeros(5), jnp.eye(5)), ROWS[:, :5])


def forward_algorithm(x):
    def step(alpha, row):
        return jax.nn.logsumexp(alpha[:, None] + x, axis=0) + row[: len(x)], alpha

    return lax.scan(step, x[0], ROWS)


def mapped(x):
    def each(row):
        scaled = jnp.cumsum(ROWS[:6] @ (row * x))
        return jnp.concatenate([scaled, scaled.max(keepdims=True), x[:2]])

    return lax.map(each, ROWS)


CASES = {
    "forwards": (autoregression, (3,)),
    "backwards": (lambda x: autoregression(x, reverse=True), (3,)),
    "vector carry": (recurrent, (6, 6), (12, 6)),
    "two passes": (recurrent, (6, 6), (2, 6)),
    "no pass": (recurrent, (6, 6), (0, 6)),
    "shifted": (shifted, (4,)),
    "counted": (counted, (6,)),
    "filled": (filled, (6,)),
    "nested": (nested, (6,)),
    "thrice nested": (thrice_nested, (6,)),
    "totals": (totals, (6,)),
    "volatility": (volatility, (3,)),
    "volatilities": (volatility, (3, 5)),
    "branching": (branching, (2,)),
    "kalman": (kalman, (6, 5)),
    "two states": (forward_algorithm, (2, 2)),
    "three states": (forward_algorithm, (3, 3)),
    "six states": (forward_algorithm, (6, 6)),
    "mapped": (mapped, (6,)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_agrees_with_xla(name):
    density = pb.lower(as_model(*CASES[name]))
    assert density.residual == ()
    xs = points(density, radius=1)
    expected = by_xla(density, xs)
    assert_matches(density, xs, expected)
    plain = density.with_passes(fold=False, identities=False, cse=False, fuse=False)
    assert_matches(plain, xs, expected)


def test_work_that_needs_no_carry_leaves_the_loop():
    program = pb.lower(as_model(autoregression, (3,))).program
    counts = dict(walk(program.body))
    inside = {each.kernel for each, count in counts.items() if count > 1}
    assert "tanh.scalar" in inside
    assert not [kernel for kernel in inside if kernel.startswith("exp")]
    assert [each.length for each in counts if each.kernel == "exp"] == [12]


def test_a_map_needs_no_loop():
    assert not loops(pb.lower(as_model(mapped, (6,))))


def test_the_program_does_not_grow_with_the_length():
    def of_length(n):
        return pb.lower(as_model(recurrent, (6, 6), (n, 6))).program.instructions

    assert len(of_length(2000)) <= len(of_length(20)) + 30


def test_an_inner_loop_stays_a_loop():
    def of_length(n):
        def outer(level, y):
            return lax.fori_loop(0, n, lambda t, z: z + jnp.sin(y - z) / (n + t), level), level

        return pb.lower(as_model(lambda x: lax.scan(outer, x[0], x), (6,))).program.instructions

    assert len(of_length(10_000)) <= len(of_length(20)) + 10


def test_a_running_total_leaves_the_loop():
    def function(x):
        def step(carry, y):
            return (jnp.tanh(carry[0] * y), carry[1] + jnp.cos(carry[0])), None

        return lax.scan(step, (x[0], 0.0), Y)[0]

    (cosine,) = (
        i for i in agreeing(as_model(function, (1,))).program.instructions if i.kernel == "cos"
    )
    assert cosine.length == len(Y)


def test_a_scale_recurs_as_its_square():
    density = pb.lower(as_model(volatility, (3,)))
    assert all(region.rare for region in loops(density))
    assert not all(region.rare for region in loops(density.with_passes(squared_carries=False)))


def test_a_negative_square_spoils_all_later_scales():
    def function(x):
        return lax.scan(lambda s, y: (jnp.sqrt(s**2 + y), None), x[0], np.array([-1.0, 2, 2]))[0]

    density = pb.lower(as_model(function, (1,)))
    assert [np.isfinite(density.value_and_grad([x])[0]) for x in (0.5, 1.5)] == [False, True]


def test_a_counter_that_runs_past_the_end_is_refused():
    def past_the_end(x):
        return lax.fori_loop(0, 7, lambda t, total: jnp.sin(total) + x[t], 0.0)

    with pytest.raises(pb.InputError, match="index 6 is out of range for an axis of size 6"):
        pb.lower(as_model(past_the_end, (6,)))


def test_an_unknown_primitive_in_a_carry_spoils_only_what_reads_it():
    def function(x):
        def step(carry, y):
            return (jnp.sin(carry[0] + y), unknown_sine(carry[1] * y), carry[1]), None

        return lax.scan(step, (x[0], x, x), Y)[0]

    with pytest.warns(UserWarning, match="uses unknown_sine"):
        density = pb.lower(as_model(function, (6,)))
    assert density.residual == ("f1", "f2")
    assert_agrees(density)


def test_a_branch_that_is_not_taken_gives_no_nan():
    agreeing(as_model(lambda x: lax.cond(x[0] > 5, lambda: jnp.sqrt(x - 5), lambda: x), (6,)))


def test_a_map_is_cut_down_before_it_is_vectorised():
    def few_of_many(rows, table):
        return lax.map(lambda row: jnp.sin(row * table[STATE.repeat(10_000)])[:5], rows)

    tracemalloc.start()
    density = pb.lower(as_model(few_of_many, (500,), (6,)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6 and not density.residual


def test_a_loop_whose_states_do_not_fit_in_memory_is_refused():
    def mixed(start):
        return lax.fori_loop(0, 300_000, lambda _, x: jnp.sin(x + x.mean()), start)

    with pytest.raises(pb.InputError, match=r"carries 300,000 numbers.*GB of memory"):
        pb.lower(as_model(mixed, (300_000,)))
