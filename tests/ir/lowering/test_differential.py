"""Corner cases and seeded random programs against XLA. PULLBACK_TEST_SEEDS asks for more seeds."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.scipy import special

import pullback as pb
from pullback.ir.lowering.rules import RULES

from ...reference import agreeing, as_model, assert_agrees

BINARY = [
    lambda a, b: special.xlogy(a, 1 + b * b),
    lambda a, b: special.xlog1py(a, b * b),
    jnp.logaddexp,
    jnp.hypot,
    lambda a, b: special.log_ndtr(a) * jax.nn.relu(b),
    lambda a, b: dist.Poisson(jnp.exp(a)).log_prob(jnp.arange(b.size).reshape(b.shape)) * b,
    lambda a, b: special.logsumexp(jnp.stack([a + b, a * b, a - b]), 0),
]
TRANSFORMS = [
    jax.jit,
    jax.checkpoint,
    lambda g: jax.grad(lambda a, b: g(a, b).sum()),
    lambda g: lambda a, b: jax.jvp(g, (a, b), (jnp.cos(a), b))[1],
]


@pytest.mark.filterwarnings("ignore:site 'f0' uses")
@pytest.mark.parametrize("seed", range(int(os.environ.get("PULLBACK_TEST_SEEDS", 14))))
def test_a_function_under_random_transformations(seed):
    rng = np.random.default_rng(seed)
    function, shapes, plain = BINARY[seed % len(BINARY)], [[], [3]], seed // len(BINARY) % 2 == 0
    for _ in range(2):
        axes, length = [int(rng.integers(len(s) + 1)) for s in shapes], int(rng.choice([3, 3, 5]))
        if rng.random() < 0.3:
            axes[rng.integers(2)] = None
        for shape, axis in zip(shapes, axes, strict=True):
            if axis is not None:
                shape.insert(axis, length)
        function = jax.vmap(function, tuple(axes), int(rng.integers(2)))
    if not plain:
        function = TRANSFORMS[rng.integers(len(TRANSFORMS))](function)
    density = pb.lower(as_model(function, *map(tuple, shapes)))
    assert not (plain and density.residual)
    assert_agrees(density)


def congruential(dtype, factor):
    def function(x):
        def step(state, _):
            return state * dtype(factor) + dtype(12345), state % 1000

        return x * lax.scan(step, (x[0] > 0).astype(dtype) + 1, None, length=45)[1].sum()

    return function


PAST = np.array([0, 1, 7])
CORNERS = {
    "wrapping in a loop": congruential(jnp.uint32, 1664525),
    "wrapping": lambda x: x * ((x * 50).astype(jnp.int8) * 7).astype(jnp.uint8),
    "saturating": lambda x: x * (x * 500).astype(jnp.int8),
    "dividing by zero": lambda x: x * (lax.div(9, x.astype(int)) + lax.rem(9, x.astype(int))),
    "ties": lambda x: [(x - lax.stop_gradient(x)).max(), (x - lax.stop_gradient(x)).min()],
    "far log1mexp": lambda x: jnp.log(-jax.nn.log1mexp(40 + x)),
    "power of zero": lambda x: (np.arange(3.0) * x)[:, None] ** jnp.arange(4),
    "fill": lambda x: jnp.exp(x.at[PAST].get(mode="fill", fill_value=-jnp.inf)),
    "fill with NaN": lambda x: jnp.nansum(x.at[PAST].get(mode="fill")),
    "drop": lambda x: jnp.zeros(3).at[PAST].add(x, mode="drop"),
    "apply": lambda x: x * jnp.arange(1.0, 4).at[PAST[:2]].apply(jnp.log10),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner(name):
    agreeing(as_model(CORNERS[name], (3,)))


def test_integers_that_outgrow_float64_are_left_to_jax():
    with pytest.warns(UserWarning, match="uses mul"):
        assert_agrees(pb.lower(as_model(congruential(jnp.int64, 3), (3,))))


def test_the_body_of_a_known_function_with_another_rule_keeps_that_rule():
    impostor = jax.custom_jvp(special.xlogy.fun)
    impostor.defjvp(lambda x, t: (impostor(*x), t[0] - t[1]))
    agreeing(as_model(lambda x: impostor(x, 1 + x * x), (3,)))


def test_the_slope_of_the_normal_tail():
    density = pb.lower(as_model(special.log_ndtr, ()))
    near, far = (density.value_and_grad(np.array([z]))[1][0] for z in (-1e7, -1e10))
    assert far / near == pytest.approx(1e3, rel=1e-12)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
def test_narrow_data_give_the_density_of_wide_data(dtype):
    def model(y):
        rate = numpyro.sample("rate", dist.LogNormal())
        numpyro.sample("y", dist.Poisson(rate), obs=y)  # which takes lgamma(y + 1)
        if dtype is not np.uint8:  # there the wrapping may be meant, so it is refused
            numpyro.sample("z", dist.Normal(rate), obs=-(y + 1))

    counts = [0, min(np.iinfo(dtype).max, 255)]
    narrow, wide = (pb.lower(model, np.array(counts, t)) for t in (dtype, np.int64))
    assert narrow.value_and_grad(np.ones(1))[0] == wide.value_and_grad(np.ones(1))[0]


@pytest.mark.parametrize(("right", "wrong"), [("sin", "cos"), ("max", "min"), ("sub", "add")])
def test_a_fault_planted_in_a_rule_is_found(right, wrong, monkeypatch):
    monkeypatch.setitem(RULES, right, dataclasses.replace(RULES[right], lower=RULES[wrong].lower))
    with pytest.raises(AssertionError, match="Not equal"):
        agreeing(as_model(lambda x: jnp.maximum(jnp.sin(x), x - x**2), (3,)))
