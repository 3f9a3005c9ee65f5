"""Huge, tiny and far-off operands through the identities and rewrites, against the plain graph.

A point counts if the plain graph stays between 1e-200 and 1e200, forward and backward. A difference
is excused only if rounding the plain graph's operations another way makes as large a one.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy import special

import pullback as pb
from pullback.ir.build import Builder
from pullback.ir.evaluate import compute, evaluate_in_order
from pullback.ir.graph import order
from pullback.ir.operations import identities, ranges
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.passes import Passes
from pullback.ir.traits import Trait
from pullback.ir.transforms.differentiate import differentiate

from ...reference import assert_close, assert_matches, free
from .test_rewrites import SHAPES

PLAIN = Passes(
    **{field.name: field.name in ("fold", "cse") for field in dataclasses.fields(Passes)}
)
SIZES = (1e-170, 1e-85, 1.0, 1e85, 1e170)
OFFSET = 1e12
UNDERFLOWS = {"mul", "div", "square", "exp", "exp_neg_abs", "pow", "ndtr", "erfc", "gammainc"}


class Graph:
    """The sum of `expression(f, *operands)`, times a last input that brings it near 1."""

    def __init__(self, expression, sizes, passes):
        f = Builder(passes)
        *operands, unit = params = [*map(f.param, np.cumsum([0, *sizes]).tolist(), [*sizes, 1])]
        self.terms = expression(f, *operands)
        weights = 1 + np.arange(self.terms.size) % 3 / 4
        found = differentiate(f, [f("mul", f.sum(f("mul", self.terms, weights)), unit)], params)
        self.outputs = found.value, found.gradient
        self.forward, self.nodes = order([self.terms]), order(self.outputs)

    def results(self, values, x):
        """The value, and its change for a relative change of each input."""
        with np.errstate(all="ignore"):
            return np.r_[values[self.outputs[0]], values[self.outputs[1]] * x]

    def rounded_otherwise(self, x, rng):
        values = evaluate_in_order([n for n in self.nodes if not n.args], x, {})
        for node in (node for node in self.nodes if node.args):
            values[node] = compute(node.operation, [values[arg] for arg in node.args])
            if not node.traits & (Trait.TRUTH | Trait.NO_OVERFLOW):
                values[node] = values[node] * (1 + rng.uniform(-1e-15, 1e-15, node.size))
        return self.results(values, x)


def in_range(values):
    for node, value in values.items():
        size = np.abs(value)
        if node.args and not (size.max() < 1e200 and size[size > 0].min(initial=1) > 1e-200):
            return False
        if node.op in UNDERFLOWS and not size.all() and all(values[a].all() for a in node.args):
            return False
    return True


def failures(expression, sizes, rng, most=None):
    """The operands' magnitudes where the rewritten graph is wrong, and how many points counted."""
    plain, rewritten = (Graph(expression, sizes, passes) for passes in (PLAIN, Passes()))
    grid = [*itertools.product((*SIZES, OFFSET), repeat=len(sizes))]
    wrong, counted = [], 0
    for magnitudes in rng.permutation(grid)[:most]:
        scale = np.repeat([*magnitudes, 1.0], [*sizes, 1])
        draws = rng.uniform(0.5, 2, len(scale))
        x = np.where(scale == OFFSET, OFFSET + draws, scale * draws)
        values = evaluate_in_order(plain.forward, x, {})
        if not in_range(values):
            continue
        x[-1] = 1 / (np.abs(values[plain.terms]).max() or 1.0)
        values = evaluate_in_order(plain.nodes, x, {})
        if not in_range(values):
            continue
        counted += 1
        expected = plain.results(values, x)
        found = rewritten.results(evaluate_in_order(rewritten.nodes, x, {}), x)
        error = np.abs(found - expected) - 1e-9 * (1 + np.abs(expected))
        if not (error <= 0).all():
            others = np.array([plain.rounded_otherwise(x, rng) for _ in range(6)])
            noise = np.nan_to_num(np.abs(others - expected), nan=np.inf).max(axis=0)
            wrong += [] if (error <= 30 * noise).all() else [magnitudes.tolist()]
    return wrong, counted


@pytest.mark.parametrize("name", SHAPES)
def test_identity(name):
    """`test_rewrites.py` sees to it that every identity has an expression."""
    wrong, counted = failures(SHAPES[name], (6, 6, 1), np.random.default_rng(0), 100)
    assert not wrong
    assert counted or name == "spelled_out_finiteness"  # which is all about infinity


ROWS = 240


def random_expression(seed):
    """Mostly products and sums, of vectors by row and by group, scalars and data of any size."""

    def expression(f, v, w, s, t):
        rng = np.random.default_rng(seed)
        group = rng.integers(6, size=ROWS)

        def data(*shape):
            size = rng.choice([1, 1, 1, 1e-15, 1e15, *SIZES])
            return size * rng.uniform(0.5, 2, shape) + OFFSET * (rng.random() < 0.1)

        leaves = [
            lambda: f.gather(v, group),
            lambda: f.gather(w, group[::-1] if seed % 2 else group),
            lambda: s,
            lambda: t,
            lambda: f.const(data()),
            lambda: f.const(data(ROWS)),
            lambda: f.matvec(data(ROWS, 6), v),
            lambda: f("sub", data(ROWS), f.gather(v, group)),
        ]
        ops = ["mul", "mul", "mul", "div", "div", "square", "square", "add", "sub"]
        ops += ["sqrt", "log", "neg", "abs", "sum", "scatter"]

        def grow(depth):
            if depth == 0 or rng.random() < 0.1:
                return leaves[rng.integers(len(leaves))]()
            op = ops[rng.integers(len(ops))]
            if op in OPERATIONS:
                return f(op, *(grow(depth - 1) for _ in OPERATIONS[op].pullbacks))
            x = f.broadcast(grow(depth - 1), ROWS)
            return f.sum(x) if op == "sum" else f.gather(f.scatter(x, group, 6), group)

        return grow(2 + seed % 3)

    return expression


def random_failures(seeds):
    for seed in seeds:
        with np.errstate(all="ignore"):
            yield (
                seed,
                *failures(random_expression(seed), (6, 6, 1, 1), np.random.default_rng(seed), 40),
            )


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 500), marks=pytest.mark.slow)], ids=len
)
def test_random_expressions(seeds):
    found = [*random_failures(seeds)]
    assert {seed: wrong[0] for seed, wrong, _ in found if wrong} == {}
    assert sum(counted for _, _, counted in found) > 10 * len(seeds)


def residuals(f, v):
    rng = np.random.default_rng(0)
    return f("sub", rng.normal(size=ROWS), f.gather(v, np.arange(ROWS) % 6))


def by_group(f, v):
    return f.gather(v, np.arange(ROWS) % 6)


def design(f, v):
    return f.matvec(np.random.default_rng(0).uniform(1, 2, (ROWS, 6)), v)


# What the whole-graph rewrites look for, which random expressions seldom hit at the right sizes.
SUMS = {
    "scaled square": lambda f, v, w, s: f("square", f("mul", v, s)),
    "one scale": lambda f, v, w, s: f("square", f("div", residuals(f, v), s)),
    "one scale, no data": lambda f, v, w, s: f("square", f("div", by_group(f, v), s)),
    "many scales": lambda f, v, w, s: f("square", f("div", residuals(f, v), by_group(f, w))),
    "precision": lambda f, v, w, s: f("mul", f("square", f("mul", residuals(f, v), s)), s),
    "linear mean": lambda f, v, w, s: f("square", f("div", f("sub", 1.0, design(f, v)), s)),
    "two factors": lambda f, v, w, s: f("mul", f("mul", v, s), f.slice(w, 0, 1)),
    "two factors in a mean": lambda f, v, w, s: f(
        "square", f("sub", 1.0, f("mul", f("mul", design(f, v), s), f.slice(w, 0, 1)))
    ),
    **{
        f"data of {size}": lambda f, v, w, s, size=size: f(
            "square", f("div", f("sub", size * np.sin(np.arange(ROWS)), by_group(f, v)), s)
        )
        for size in (1e-170, 1e170)
    },
}


@pytest.mark.parametrize("name", SUMS)
def test_rewrite(name):
    wrong, counted = failures(SUMS[name], (6, 6, 1), np.random.default_rng(0))
    assert not wrong
    assert counted > 10


def test_a_rule_that_squares_each_factor_is_caught(monkeypatch):
    def square_each(f, x):
        return f("mul", *(f("square", arg) for arg in x.args)) if x.op == "mul" else None

    monkeypatch.setitem(identities.RULES, "square", [square_each])
    assert failures(SHAPES["square_of_a_product"], (6, 6, 1), np.random.default_rng(0), 100)[0]


def test_regrouping_any_product_is_caught(monkeypatch):
    monkeypatch.setattr(ranges, "is_moderate", lambda x: True)
    assert any(wrong for _, wrong, _ in random_failures(range(100)))


@pytest.mark.parametrize("rows", [3, 20, 5000])
@pytest.mark.parametrize("log_unit", [-400.0, 400.0])
def test_a_normal_model_in_other_units(rows, log_unit):
    y = np.random.default_rng(0).normal(size=rows)

    def model(unit):
        numpyro.sample("y", dist.Normal(free("mean") * unit, jnp.exp(free("scale"))), obs=y * unit)

    z = (y - 0.3) / np.exp(0.1)
    value = -np.sum(z**2 / 2 + 0.1 + log_unit + np.log(2 * np.pi) / 2)
    gradient = [z.sum() / np.exp(0.1), np.sum(z**2 - 1)]
    with jax.enable_x64():
        density = pb.lower(model, np.exp(log_unit))
    assert_matches(density, [np.array([0.3, 0.1 + log_unit])], [(value, gradient)])


@pytest.mark.parametrize("log_unit", [-400.0, 400.0])
@pytest.mark.parametrize(
    "function",
    [jnp.atan2, lambda a, b: jnp.hypot(a, b) / b, lambda a, b: (a / b) ** 3],
    ids=["angle", "norm", "quotient"],
)
def test_a_gradient_that_does_not_depend_on_the_unit(function, log_unit):
    density = pb.lower(lambda: numpyro.factor("f", function(*jnp.exp(free("x", 2)))))
    x = np.array([0.25, -0.5])
    assert_matches(density, [x + log_unit], [density.value_and_grad(x)])


def value_and_slope(function, x):
    return pb.lower(lambda: numpyro.factor("f", function(free("x")))).value_and_grad([x])


def test_a_count_of_zero_where_the_rate_underflows():
    def log_prob(x):
        rates = jnp.exp(x) * jnp.exp(-((x - np.array([0.0, 50.0, 1.0])) ** 2))
        return special.xlogy(np.array([2.0, 0.0, 1.0]), rates).sum()

    assert_close(np.hstack(value_and_slope(log_prob, 0.5)), [0.75, 2.0])


@pytest.mark.parametrize(
    ("cdf", "slope"),
    [
        (lambda x: special.gammainc(2.0, jnp.exp(x) * 2**0.5), 2),
        (lambda x: special.betainc(2.0, 1.0, jnp.exp(x)), 2),
        (lambda x: jnp.clip(jax.nn.sigmoid(x), 0.0, 0.99), 1),
        (jnp.exp, 1),
    ],
    ids=["gamma", "beta", "clipped", "exp"],
)
def test_a_tiny_cumulative_hazard(cdf, slope):
    found = value_and_slope(lambda x: jnp.log(-jnp.log1p(-cdf(x))), -60.0)
    assert_close(np.hstack(found), [-60 * slope, slope])


def test_the_step_between_two_log_gammas_is_summed_in_its_own_order():
    def model():
        start, (early, late, rest) = jnp.exp(free("a")), free("t", 3)
        step = (late - early) + rest
        numpyro.factor("f", special.gammaln(start + step) - special.gammaln(start))

    value = pb.lower(model).value_and_grad([np.log(1e3), 1e15, 1e15 + 2, 0.3])[0]
    assert_close(value, math.lgamma(1002.3) - math.lgamma(1e3))
