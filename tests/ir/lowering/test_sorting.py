"""Sorting, searching and scatters by an extreme or a product, against XLA, with ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pullback as pb
from pullback.ir.operations.ordering import Argsort

from ...reference import as_model, assert_agrees, points
from ..kernels.test_transcendental import on_constants

RNG = np.random.default_rng(0)
GROUP = RNG.integers(-1, 6, size=7)


def bucket(x):
    return jnp.floor(x + 2).astype(int)


CASES = {
    "sort": lambda a, b: (jnp.sort(a), jnp.sort(b, 0, descending=True), jnp.argsort(a) * b),
    "several keys": lambda a, b: lax.sort((jnp.floor(a), b, a), num_keys=2),
    "top_k": lambda a, b: (lax.top_k(a, 3)[0], lax.top_k(b, 7)[1] * a, jnp.partition(a, 2)),
    "quantiles": lambda a, b: (jnp.median(a), jnp.quantile(b, np.array([0.1, 0.65]), axis=1)),
    "searchsorted": lambda a, b: [
        jax.vmap(lambda x, y, side=side: jnp.searchsorted(x, y, side) * y)(table, b)
        for side, table in (("left", jnp.sort(a)), ("right", a))
    ],
    "interp": lambda a, b: (
        jnp.interp(a, np.linspace(-1.7, 1.6, 7), b[0]),
        jnp.interp(np.linspace(-1, 9, 20), jnp.exp(a[0]).cumsum(), b[1]),
    ),
    "extremes": lambda a, b: (a.at[:, GROUP % 7].max(b), a[0].at[bucket(b)].min(a)),
    "segments": lambda a, b: jnp.maximum(jax.ops.segment_max(a.T, GROUP, 4, mode="drop"), -3.0),
    "product": lambda a, b: a.at[:, np.array([5, 0, 9])].mul(
        b[:, :3], unique_indices=True, mode="drop"
    ),
    "in a loop": lambda a, b: lax.scan(
        lambda x, row: (jnp.sort(x * 0.5 + row), lax.top_k(x, 2)[0]), a[0], jnp.tile(b, (9, 1))
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_xla(case):
    density = pb.lower(as_model(CASES[case], (3, 7), (3, 7)))
    assert density.residual == ()
    assert_agrees(density, np.vstack([xs := points(density, 2), xs.round() + 0.0]))  # no -0


def test_a_product_with_repeated_targets_and_zeros():
    """JAX cannot differentiate this, so it is held to the same product written out."""
    index = np.array([0, 2, 2, 0, 2, 1])
    scattered, written = (
        pb.lower(as_model(product, (3,), (6,)))
        for product in (
            lambda a, b: a.at[index].mul(b),
            lambda a, b: a * jnp.stack([b[index == i].prod() for i in range(3)]),
        )
    )
    for x in points(written, 20).round():
        np.testing.assert_allclose(*(d.value_and_grad(x)[1] for d in (scattered, written)))


@pytest.mark.parametrize("width", [1, 2, 9, 96, 97, 128, 129, 1000])
def test_the_kernel_is_stable_and_puts_nan_last(width):
    rows = RNG.normal(0, 9, (3, width)).round()
    rows[1] = RNG.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0], width)
    found = on_constants(lambda f, x: f.apply(Argsort(width), x), rows)
    np.testing.assert_array_equal(found, rows.argsort(kind="stable").ravel())
