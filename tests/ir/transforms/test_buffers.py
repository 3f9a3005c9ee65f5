"""Long carries that are updated in place."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pullback as pb
from pullback.ir.build import Builder
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import order
from pullback.ir.passes import Passes

from ...reference import agreeing, as_model, assert_close, assert_matches, by_xla, cells, points

RNG = np.random.default_rng(0)
SIZE = 40
GAMES = RNG.integers(SIZE // 4, size=(60, 2)) * 3  # some players meet themselves, many never play


def filled(x):
    def step(t, h):
        return h.at[t].set(jnp.sin(h[t - 1]) + x[0] * h[jnp.maximum(t - 3, 0)] + h[t])

    return lax.fori_loop(1, len(x), step, x)


def rated(x, reverse=False):
    def step(ratings, pair):
        change = jnp.tanh(ratings[pair[0]] - ratings[pair[1]] + x[1])
        ratings = ratings.at[pair[0]].add(change).at[pair[1]].subtract(change / 2)
        return ratings, (change, ratings[pair[0]], ratings[3])

    return lax.scan(step, x, GAMES, reverse=reverse)


def by_rows(x):
    def step(t, h):
        return h.at[t, :].set(jnp.tanh(h[t - 1] @ x[:5]) + h[t - 2, ::-1])

    return lax.fori_loop(2, len(x), step, x)


def seasonal(x):
    def step(state, y):
        level, seasons = state
        miss = y - level - seasons[0]
        return (level + 0.3 * miss, jnp.append(seasons[1:], seasons[0] + x[1] * miss)), miss

    return lax.scan(step, (x[0], x), np.sin(np.arange(2.5 * len(x))))


def lagged(x):
    def step(lags, which):
        new = jnp.sin(lags[0] + lags[7] * lags[which])
        return jnp.roll(lags.at[which].add(x[2]), 2).at[0].set(new), lags[-1]

    return lax.scan(step, x, GAMES[:, 0], reverse=True)


def past_the_end(x):
    def step(h, t):
        new = h.at[t].set(jnp.cos(h[0] + h[SIZE - 1]), mode="drop")
        return new.at[t + 5].add(h[t // 2], mode="drop"), None

    return lax.scan(step, x, np.arange(0, 2 * SIZE, 3))[0]


def two_buffers(x):
    def step(t, state):
        a, b = state
        b = lax.cond(a[t] > 0, lambda: b.at[t].set(a[t - 1] * b[t - 1]), lambda: b)
        return lax.dynamic_update_slice(a, jnp.sin(b[t] + x[:2]), (jnp.minimum(t, SIZE - 2),)), b

    return lax.fori_loop(1, SIZE, step, (x, x[::-1]))


def renewed(x, lags, reverse=False):
    def step(h, t):
        window = lax.dynamic_slice(h, (t + reverse,), (lags,))
        return h.at[t + (0 if reverse else lags)].add(jnp.sin(window @ x[:lags])), None

    return lax.scan(step, x, np.arange(len(x) - lags), reverse=reverse)[0]


def grid(x):
    def row(i, h):
        return lax.fori_loop(
            1, x.shape[1], lambda j, h: h.at[i, j].set(jnp.sin(h[i - 1, j] * h[i, j - 1])), h
        )

    return lax.fori_loop(1, len(x), row, x)


BUFFERS = {
    "a window": (lambda x: renewed(x, 6), (SIZE,)),
    "a short window in reverse": (lambda x: renewed(x, 2, reverse=True), (SIZE,)),
    "a grid": (grid, (SIZE, 10)),
    "a wide grid": (grid, (4, 2 * SIZE)),
    "filled": (filled, (SIZE,)),
    "ratings": (rated, (SIZE,)),
    "ratings in reverse": (lambda x: rated(x, reverse=True), (SIZE,)),
    "rows": (by_rows, (SIZE, 5)),
    "seasons": (seasonal, (SIZE,)),
    "lags": (lagged, (SIZE,)),
    "dropped writes": (past_the_end, (SIZE,)),
    "written only": (
        lambda x: lax.fori_loop(3, 30, lambda t, h: h.at[t].set(x[t] ** 2), x),
        (SIZE,),
    ),
    "two buffers": (two_buffers, (SIZE,)),
    "in another loop": (lambda x: lax.map(filled, x), (3, SIZE)),
}


QUICK = {"a window", "a wide grid", "filled", "ratings in reverse", "seasons", "dropped writes"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in BUFFERS]
)
def test_agrees_with_xla(name):
    density = pb.lower(as_model(*BUFFERS[name]))
    assert density.residual == ()
    xs = points(density, radius=1)
    expected, copying = by_xla(density, xs), density.with_passes(in_place=False, compile=False)
    assert_matches(density, xs, expected)
    assert_matches(copying, xs, expected)
    assert_matches(density.with_passes(fold=False, cse=False, compile=False), xs, expected)
    assert 2 * cells(density) < cells(copying)


@pytest.mark.parametrize(
    "update",
    [
        lambda h, t: h.at[t].set(jnp.sin(h.sum())),
        lambda h, t: h.at[jnp.argmax(h[:9])].add(-1.0),
        lambda h, t: (0.9 * h).at[t].add(h[t - 1]),
    ],
    ids=["reads all", "a computed position", "changes all"],
)
def test_a_carry_that_must_be_copied_keeps_its_meaning(update):
    agreeing(as_model(lambda x: lax.fori_loop(1, 9, lambda t, h: update(h, t), x), (SIZE,)))


@pytest.mark.parametrize("function", [filled, seasonal])
def test_work_and_memory_are_linear_in_the_steps(function):
    short, long = (pb.lower(as_model(function, (size,))) for size in (300, 3000))
    assert cells(long) < 11 * cells(short)
    assert long.program.arena_cells < 11 * short.program.arena_cells


def test_the_shorter_of_two_loops_over_a_grid_is_the_one_written_out():
    short, long = (pb.lower(as_model(grid, (4, size))) for size in (200, 2000))
    assert cells(long) < 11 * cells(short)
    assert len(long.program.instructions) < 2 * len(short.program.instructions)


def test_a_long_run_of_updates_does_not_nest():
    f = Builder(Passes())
    x, new = f.param(0, 50), [f("sin", f.param(50 + i, 1)) for i in range(1200)]
    for i, value in enumerate(new):
        x = f.gather(f.concat([x, value]), np.where(np.arange(50) == 1 + i % 48, 50, np.arange(50)))
    assert len(order([x])) < 300
    point = RNG.normal(size=1250)
    assert_close(evaluate([x], point)[x], np.r_[point[0], np.sin(point[-48:]), point[49]])
