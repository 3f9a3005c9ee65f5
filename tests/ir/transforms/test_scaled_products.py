"""Log-sum-exp recursions as scaled products, and their way back to logarithms."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp

import pullback as pb
from pullback.ir.codegen.instructions import Instruction

from ...reference import as_model, assert_matches, by_xla, cells, loops, points

RNG = np.random.default_rng(0)
STEPS = 9
PRESENT = np.arange(STEPS)[:, None] < np.array([9, 4, 0])


def forward(moves, emits, reverse=False):
    def step(alpha, emit):
        alpha = logsumexp(alpha[..., None] + moves, axis=-2) + emit
        return alpha, alpha

    return lax.scan(step, emits[0], emits, reverse=reverse)


def backward(moves, emits):
    def step(beta, emit):
        return logsumexp(moves + (beta + emit), axis=1), beta

    return lax.scan(step, jnp.zeros(len(moves)), emits, reverse=True)


def varying(moves):
    return lax.scan(lambda x, move: (logsumexp(x[:, None] - move, 0), None), moves[0, 0], moves)[0]


def padded(moves, emits):
    def step(alpha, row):
        new = logsumexp(alpha[..., None] + moves + row[0][:, None], axis=1)
        return jnp.where(row[1][:, None], new, alpha), None

    return logsumexp(lax.scan(step, emits[0], (emits, PRESENT))[0], axis=1)


def by_hand(moves, emits):
    def step(t, alpha):
        terms = alpha[:, None] + moves
        top = terms.max(axis=0)
        return emits[t] + top + jnp.log(jnp.exp(terms - top).sum(axis=0))

    return lax.fori_loop(0, STEPS, step, emits[0])


def banded(stay, emits):
    def step(alpha, emit):
        return jnp.logaddexp(alpha + stay, jnp.append(-jnp.inf, alpha[:-1])) + emit, None

    return lax.scan(step, stay, emits)[0]


def factorial(first, second, emits):
    def step(alpha, emit):
        alpha = logsumexp(alpha[:, None] + first[:, :, None], axis=0)
        return logsumexp(alpha[:, :, None] + second, axis=1) + emit, None

    return lax.scan(step, emits[0], emits)[0]


def second_order(moves, emits):
    def step(alpha, emit):
        return logsumexp(alpha[:, :, None] + moves + emit, axis=0), None

    return lax.scan(step, moves[0], emits)[0]


def filtered(moves, emits, reverse=False):
    def step(state, emit):
        joint = logsumexp(state[0][..., None] + moves, axis=-2) + emit
        evidence = logsumexp(joint, axis=-1)
        return (joint - evidence[..., None], state[1] + evidence), (evidence, state[0])

    return lax.scan(step, (emits[0], jnp.zeros(emits.shape[1:-1])), emits, reverse=reverse)


def by_softmax(moves, emits):
    def step(belief, emit):
        joint = logsumexp(belief + moves, axis=1) + emit
        return log_softmax(joint), logsumexp(joint)

    return lax.scan(step, emits[0], emits)


def predicted(moves, emits):
    """It normalises first and moves last, on padded sequences."""

    def step(belief, row):
        evidence = logsumexp(belief + row[0], axis=1, keepdims=True)
        ahead = logsumexp((belief + row[0] - evidence)[..., None] + moves, axis=1)
        return jnp.where(row[1][:, None], ahead, belief), evidence

    return lax.scan(step, emits[0], (emits, PRESENT))


def mapped(moves, emits):
    return lax.map(lambda own: forward(moves, own)[0], emits)


CHAINS = {
    "two states": (forward, (2, 2), (STEPS, 2)),
    "many states, in reverse": (lambda *a: forward(*a, reverse=True), (7, 7), (STEPS, 7)),
    "sequences": (forward, (3, 3), (STEPS, 5, 3)),
    "sequences with their own moves": (forward, (2, 5, 5), (STEPS, 2, 5)),
    "backward messages": (backward, (3, 3), (STEPS, 3)),
    "varying moves": (varying, (STEPS, 5, 5)),
    "padded": (padded, (2, 2), (STEPS, 3, 2)),
    "padded, many states": (padded, (5, 5), (STEPS, 3, 5)),
    "by hand": (by_hand, (5, 5), (STEPS, 5)),
    "banded": (banded, (6,), (STEPS, 6)),
    "factorial": (factorial, (2, 2), (3, 3), (STEPS, 2, 3)),
    "second order": (second_order, (3, 3, 3), (STEPS, 3)),
    "normalised": (filtered, (3, 3), (STEPS, 3)),
    "normalised pair": (filtered, (2, 2), (STEPS, 2)),
    "normalised sequences": (lambda *a: filtered(*a, reverse=True), (5, 5), (STEPS, 6, 5)),
    "by softmax": (by_softmax, (6, 6), (STEPS, 6)),
    "by softmax, few states": (by_softmax, (3, 3), (STEPS, 3)),
    "normalised first": (predicted, (2, 2), (STEPS, 3, 2)),
    "in another loop": (mapped, (2, 2), (4, STEPS, 2)),
}


def has_exp_in_a_loop(density):
    """Of the loops that always run."""
    always = [
        item for item in density.program.body if item in loops(density) and not item.condition
    ]
    kernels = [
        each.kernel for loop in always for each in loop.body if isinstance(each, Instruction)
    ]
    return any("exp" in kernel or "log" in kernel for kernel in kernels)


QUICK = {"two states", "padded, many states", "banded", "by softmax", "normalised first"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CHAINS]
)
def test_agrees_with_xla_where_products_would_underflow_too(name):
    density = pb.lower(as_model(*CHAINS[name]))
    assert not has_exp_in_a_loop(density)
    xs = np.vstack([points(density, 2, radius) for radius in (2, 150, 400, 3000)])
    assert_matches(density, xs, by_xla(density, xs))


@pytest.mark.parametrize("varies", [False, True])
def test_the_program_of_a_sparse_chain_grows_with_its_moves_and_not_its_pairs_of_states(varies):
    states, steps = 12, 40
    shape = (steps, states, states, states) if varies else (steps, states)
    density = pb.lower(as_model(second_order, (states,) * 3, shape))
    assert density.program.arena_cells < 20 * steps * states**3


def test_the_pass_can_be_switched_off():
    density = pb.lower(as_model(*CHAINS["two states"]))
    plain = density.with_passes(scaled_products=False)
    assert has_exp_in_a_loop(plain)
    xs = points(density)
    assert_matches(plain, xs, [*map(density.value_and_grad, xs)])


@pytest.mark.parametrize(("states", "normalise"), [(3, False), (5, False), (3, True), (5, True)])
def test_impossible_states_against_a_sum_over_paths(states, normalise):
    allowed = np.eye(states, dtype=bool) | np.eye(states, k=1, dtype=bool)
    start = np.where(np.arange(states) == 0, 0, -np.inf)

    def by_recursion(moves, emits):
        def step(alpha, emit):
            joint = logsumexp(alpha[:, None] + jnp.where(allowed, moves, -np.inf), 0) + emit
            return (log_softmax(joint), logsumexp(joint)) if normalise else (joint, 0.0)

        last, evidence = lax.scan(step, start, emits)
        return logsumexp(last) + evidence.sum()

    paths = np.cumsum([(0, *steps) for steps in itertools.product([0, 1], repeat=6)], axis=1)
    paths = paths[paths[:, -1] < states]

    def by_paths(moves, emits):
        each = moves[paths[:, :-1], paths[:, 1:]] + emits[np.arange(6), paths[:, 1:]]
        return logsumexp(each.sum(axis=1))

    density, exact = (
        pb.lower(as_model(way, (states, states), (6, states))) for way in (by_recursion, by_paths)
    )
    assert not has_exp_in_a_loop(density)
    xs = np.vstack([points(density, 3, radius) for radius in (2, 100, 1000)])
    assert_matches(density, xs, by_xla(exact, xs))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, moves: logsumexp(0.9 * x[:, None] + moves, 0),
        lambda x, moves: logsumexp(x[:, None] + moves, 0) + x,
        lambda x, moves: jnp.logaddexp(logsumexp(x[:, None] + moves, 0), x),
        lambda x, moves: jnp.logaddexp(x[::-1] + moves[0], moves[1]),
        lambda x, moves: jnp.log(jnp.exp(x[:, None] + moves - x.max()).sum(0)) + x[:2].max(),
        lambda x, moves: (y := logsumexp(x[:, None] + moves, 0)) - logsumexp(2 * y),
        lambda x, moves: logsumexp(x[:, None] + moves, 0) - logsumexp(x),
        lambda x, moves: logsumexp(x[:, None] + moves, 0) - logsumexp(x) - logsumexp(x[1:]),
        lambda x, moves: logsumexp(x[:, None] + moves, 0) - lax.stop_gradient(logsumexp(x)),
        lambda x, moves: logsumexp(x[:, None] + moves, 0) - x[::-1],
    ],
    ids=[
        "tempered",
        "squared",
        "two paths",
        "with an inflow",
        "another shift",
        "another scale",
        "a late scale",
        "two scales",
        "a scale without gradient",
        "a scale for each state",
    ],
)
def test_what_only_looks_like_a_chain_keeps_its_meaning(update):
    def function(moves):
        return lax.scan(lambda x, _: (update(x, moves), None), moves[0], length=5)[0]

    density = pb.lower(as_model(function, (3, 3)))
    xs = points(density)
    assert_matches(density, xs, by_xla(density, xs))


def test_work_is_linear_in_the_steps():
    short, long = (cells(pb.lower(as_model(forward, (3, 3), (n, 3)))) for n in (100, 1000))
    assert long < 11 * short
