"""Terms that a Python loop makes one by one."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample

import pullback as pb

from ...reference import agreeing, cells

RNG = np.random.default_rng(0)
Y, X = RNG.normal(size=400), RNG.normal(size=(400, 3))


def autoregression(count):
    b, sd = sample("b", dist.Normal().expand([2])), sample("sd", dist.HalfNormal(1))
    for t in range(count):
        sample(f"y{t}", dist.Normal(b[0] + b[1] * Y[t], sd), obs=Y[t + 1])


def one_factor(count):
    b, total = sample("b", dist.Normal().expand([2])), 0.0
    for t in range(count):
        total += dist.Poisson(jnp.exp(b[0] + b[1] * Y[t])).log_prob(2 + t % 3)
    factor("y", total)


def latent_walk(count):
    level, sd = 0.0, sample("sd", dist.HalfNormal(1))
    for t in range(count):
        level = sample(f"level{t}", dist.Normal(0.9 * level, sd))
        sample(f"y{t}", dist.Normal(level, sample(f"sd{t}", dist.Exponential(1))), obs=Y[t])


def ragged_groups(count):
    b = sample("b", dist.Normal().expand([3]))
    for g in range(count):
        rows = slice(10 * g, 10 * g + 5 + g % 4)
        mean = sample(f"a{g}", dist.Normal()) + X[rows] @ b
        sample(f"y{g}", dist.Normal(mean, sample(f"sd{g}", dist.HalfNormal(1))), obs=Y[rows])


def smoothed(count):
    """Each level needs the last, so only the terms can be joined."""
    rate = level = sample("rate", dist.Uniform(0, 1))
    for t in range(count):
        level = jnp.tanh(rate * level + Y[t])
        sample(f"y{t}", dist.StudentT(4, level, rate), obs=Y[t + 1])


@pytest.mark.parametrize(
    "model", [autoregression, one_factor, latent_walk, ragged_groups, smoothed]
)
def test_sites_become_vectors(model):
    density = agreeing(model, 12)
    apart = density.with_passes(vectorise=False)
    assert len(density.program.instructions) < 0.75 * len(apart.program.instructions)


def test_joined_terms_get_sufficient_statistics():
    few, many = (cells(pb.lower(autoregression, count)) for count in (70, 100))
    assert many == few
