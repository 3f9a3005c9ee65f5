"""Seeded random models agree with the passes on and off, and with XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import pullback as pb
from pullback.ir.passes import Passes

from ...reference import assert_agrees, assert_matches, free, points

PASSES = [field.name for field in dataclasses.fields(Passes)]

UNARY = [
    jnp.negative,
    jnp.square,
    jnp.tanh,
    jnp.abs,
    jax.nn.softplus,
    jax.nn.sigmoid,
    lambda x: jnp.exp(jnp.tanh(x)),
    lambda x: jnp.log(3 * jnp.sqrt(1 + x**2)),
    lambda x: jnp.log1p(x * x),
    lambda x: 0.3 * x - 2,
]
BINARY = [
    *[jnp.add, jnp.subtract, jnp.multiply] * 3,
    jnp.logaddexp,
    lambda a, b: a / (1 + b**2),
    lambda a, b: (a - b) ** 2,
    lambda a, b: jnp.where(a > b + 0.1234, a, 2 * b),
]


def random_model(seed):
    """Rows of group effects, scalars and data, which often repeat, mixed and then summed."""
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([3, 17, 200, 2048, 2600]))

    def pick(options):
        return options[rng.integers(len(options))]

    def index(groups):
        drawn = rng.integers(groups, size=rows)
        return pick([drawn, drawn, np.sort(drawn), np.arange(rows) % groups])

    scalars = free("scalars", 3)
    effects = [free(f"effects{i}", int(rng.choice([2, 7, 40]))) for i in range(2)]
    indices = [index(len(effect)) for effect in effects]

    def data():
        return pick(
            [rng.normal(size=rows), *(rng.normal(size=40)[i] for i in [*indices, index(2)])]
        )

    def leaf():
        which = rng.integers(2)
        effect = effects[which]
        return pick(
            [
                lambda: effect[indices[which]],
                lambda: (scalars[0] * effect)[indices[which]],
                lambda: scalars[rng.integers(3)] * data(),
                lambda: scalars[rng.integers(3)] + jnp.zeros(rows),
                lambda: jnp.dot(np.column_stack([data() for _ in effect]), effect) / len(effect),
                lambda: jnp.asarray(data()),
            ]
        )()

    def mixed(x):
        return pick(
            [
                lambda: jnp.where(data() > 0, x, 0.0),
                lambda: x - x.mean(),
                lambda: x[::-1],
                lambda: jnp.cumsum(x) / rows,
                lambda: jax.ops.segment_sum(x, indices[0], 40)[indices[1]] / rows,
                lambda: jnp.concatenate([x[1:], scalars[:1]]),
            ]
        )()

    pool = [leaf() for _ in range(5)]
    for _ in range(rng.integers(4, 14)):
        a, b, kind = pick(pool[-3:]), pick(pool), rng.uniform()
        pool.append(
            pick(BINARY)(a, b) if kind < 0.6 else pick(UNARY)(a) if kind < 0.9 else mixed(a)
        )
        pool[-1] = jnp.tanh(pool[-1]) if len(pool) % 4 == 0 else pool[-1]
    numpyro.factor("sum", pool[-1] * pick([1.0, scalars[1], data()]) / rows)
    numpyro.factor("part", pick(pool)[rows // 3 :] / rows)
    scale = pick([jnp.exp(scalars[2]), jnp.exp(effects[1])[indices[1]], 1 + data() ** 2])
    mean = pick([pick(pool), leaf() + leaf() - leaf()])
    numpyro.sample("y", numpyro.distributions.Normal(mean, scale), obs=rng.normal(size=rows))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.one_in(3)
def test_passes_change_nothing(seed):
    density = pb.lower(random_model, seed)
    assert density.residual == ()
    xs = points(density, 2, radius=1, seed=seed)
    plain = density.with_passes(**dict.fromkeys(PASSES, False))
    expected = [plain.value_and_grad(x) for x in xs]
    assert_matches(density, xs, expected)
    assert_matches(density.with_passes(**{PASSES[seed % len(PASSES)]: False}), xs, expected)
    switches = np.random.default_rng(seed).integers(2, size=len(PASSES)) == 1
    assert_matches(density.with_passes(**dict(zip(PASSES, switches, strict=True))), xs, expected)
    if seed % 5 == 0:
        assert_agrees(density, xs)
