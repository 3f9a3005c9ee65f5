"""Seeded random programs and distributions against XLA, on both back ends.

PULLBACK_TEST_SEEDS=500 runs more of them, and PULLBACK_TEST_SEEDS=500:600 others. Settle a mismatch
by finite differences: under `checkpoint`, XLA can lose a maximum's gradient to rounding (seed 88).
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb

from ...reference import as_model, assert_agrees, free, points
from .random_programs import program, random_shape

pytestmark = pytest.mark.filterwarnings("ignore:site '.*' uses")
EPOCH = 1.7e12  # a timestamp in milliseconds


def seeds(usual):
    return range(*map(int, os.environ.get("PULLBACK_TEST_SEEDS", str(usual)).split(":")))


@pytest.mark.parametrize("seed", seeds(12))
@pytest.mark.one_in(3)
def test_a_random_program(seed):
    """Every fourth takes its first array as a difference from large data."""
    rng, function = np.random.default_rng([seed, 1]), program(seed)
    shapes = random_shape(rng), random_shape(rng, empty=0)
    offset = EPOCH * (seed % 4 == 3)
    times = offset + rng.normal(size=shapes[0])
    density = pb.lower(as_model(lambda a, b: function(a - times if offset else a, b), *shapes))
    xs = points(density, 2, radius=1.5, seed=seed)
    xs[:, : times.size] += offset
    assert_agrees(density, xs, tolerance=1e-8)


# From a location and a positive number, and from an array of counts.
DISTRIBUTIONS = [
    lambda m, s, n: dist.Poisson(s).log_prob(n) + m,
    lambda m, s, n: dist.Binomial(9, logits=m * s).log_prob(n),
    lambda m, s, n: dist.Binomial(9, probs=jax.nn.sigmoid(m * s)).log_prob(n),
    lambda m, s, n: dist.NegativeBinomial2(jnp.exp(m), s).log_prob(n),
    lambda m, s, n: dist.BetaBinomial(s, jnp.exp(m), 9).log_prob(n),
    lambda m, s, n: dist.ZeroInflatedPoisson(jax.nn.sigmoid(m), s).log_prob(n),
    lambda m, s, n: dist.Gamma(s, jnp.exp(m)).log_prob(n + 0.5),
    lambda m, s, n: dist.Beta(s, jnp.exp(m)).log_prob((n + 0.5) / 10),
    lambda m, s, n: dist.StudentT(1 + s, m, s).log_prob(n),
    lambda m, s, n: dist.TruncatedNormal(m, 1 + s, low=-1.0).log_prob(n),
    lambda m, s, n: dist.VonMises(m, s).log_prob(n / 3),
    lambda m, s, n: dist.Gamma(s, jnp.exp(m)).cdf(n + 0.5),
    lambda m, s, n: dist.Weibull(jnp.exp(m), s).log_prob(n + 0.5),
    lambda m, s, n: dist.Categorical(logits=m[..., None] * jnp.arange(9.0)).log_prob(n) * s,
]


@pytest.mark.parametrize("seed", seeds(len(DISTRIBUTIONS)))
@pytest.mark.one_in(2)
def test_a_distribution_under_vmap_with_any_axes(seed):
    rng, function = np.random.default_rng([seed, 2]), DISTRIBUTIONS[seed % len(DISTRIBUTIONS)]
    shapes = [[], [], [int(rng.choice([3, 4]))]]
    for _ in range(2):
        length = int(rng.choice([3, 3, 4, 7]))
        axes = [int(rng.integers(len(shape) + 1)) for shape in shapes]
        axes[rng.integers(3)] = None
        for shape, axis in zip(shapes, axes, strict=True):
            if axis is not None:
                shape.insert(axis, length)
        function = jax.vmap(function, tuple(axes), int(rng.integers(2)))
    function = [function, jax.jit(function), jax.checkpoint(function)][rng.integers(3)]
    counts = rng.integers(9, size=shapes[2])

    def model():
        terms = function(free("m", *shapes[0]), jnp.exp(free("s", *shapes[1])), counts)
        numpyro.factor("y", terms * np.random.default_rng(0).uniform(0.5, 1.5, terms.shape))

    density = pb.lower(model)
    assert density.residual == ()
    assert_agrees(density, points(density, 2, radius=1))
