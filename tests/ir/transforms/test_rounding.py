"""No rewrite loses digits that the model as written keeps, or removes its test for overflow."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb
from pullback.ir.transforms.rewrites.quadratic_form import CompensatedSum

from ...reference import assert_agrees, cells, free

RNG = np.random.default_rng(0)
ROWS, EPOCH = 3000, 1.7e12  # a timestamp in milliseconds
NOISE, GROUP, OTHER = RNG.normal(size=ROWS), RNG.integers(5, size=ROWS), RNG.integers(5, size=ROWS)
TIME, DAYS = EPOCH + 3 * RNG.normal(size=ROWS), 8.64e7 * np.arange(5)

# Of a slope near 1, a time near the epoch, and two sets of five such times.
DIFFERENCES = {
    "slope": lambda b, m, u, v: b * (TIME - m),
    "slope, as a sum": lambda b, m, u, v: b * (-TIME + m),
    "slope and scale": lambda b, m, u, v: 0.1 * b * (TIME - m) * NOISE,
    "origin by day": lambda b, m, u, v: b * (TIME + DAYS[GROUP] - (u + DAYS)[GROUP]),
    "two unknown times": lambda b, m, u, v: u[GROUP] - v[OTHER],
    "offset first": lambda b, m, u, v: (TIME - m) + (u - v)[GROUP],
    "later of two": lambda b, m, u, v: jnp.maximum(u[GROUP], v[OTHER]) - m,
    "a time or a wave": lambda b, m, u, v: jnp.where(b * NOISE > 9, jnp.sin(b), u[GROUP]) - m,
    "either of two": lambda b, m, u, v: jnp.where(b * NOISE > 0, u[GROUP], v[OTHER]) - m,
}


@pytest.mark.parametrize("name", DIFFERENCES)
@pytest.mark.parametrize("term", ["normal", "linear"])
def test_a_difference_of_large_values_is_taken_first(name, term):
    def model():
        gap = DIFFERENCES[name](free("b"), free("m"), free("u", 5), free("v", 5))
        numpyro.factor("y", dist.Normal(gap, 1.0).log_prob(NOISE) if term == "normal" else -gap)

    x = np.r_[1.1, EPOCH + RNG.normal(size=11)]
    assert_agrees(pb.lower(model), x[None])


def test_a_harmless_difference_still_gets_sufficient_statistics():
    def model():
        numpyro.sample("y", dist.Normal(free("b") * (TIME - EPOCH - free("m")), 1.0), obs=NOISE)

    assert cells(pb.lower(model)) < 100


def test_a_compensated_sum_is_the_exact_one_rounded():
    a, b = 1e12 + RNG.normal(size=(2, 6, 20))
    a, b = np.vstack([a, a + RNG.normal(size=a.shape)]), np.vstack([b, -b])
    total = CompensatedSum(np.zeros(20), np.zeros(20))
    for pair in zip(a, b, strict=True):
        total = total.plus_product(*pair)
    exact = (np.vectorize(Fraction)(a) * np.vectorize(Fraction)(b)).sum(axis=0).astype(float)
    np.testing.assert_allclose(total.rounded(), exact, rtol=1e-14)
    assert not np.allclose((a * b).sum(axis=0), exact, rtol=1e-6)


@pytest.mark.parametrize(
    "overflowed",
    [
        lambda a: jnp.isinf(jnp.exp(24 * a)),
        lambda a: ~jnp.isfinite(jnp.cosh(24 * a)),
        lambda a: ~(jnp.exp(12 * a) ** 2 < jnp.inf),
        lambda a: jnp.isnan(jnp.exp(24 * a) - jnp.exp(25 * a)),
        lambda a: a * 1e307 == jnp.inf,
    ],
)
@pytest.mark.parametrize("instead", [-1e10, -np.inf])
def test_a_models_test_for_overflow_stays(overflowed, instead):
    def model():
        a = free("a")
        numpyro.factor("f", jnp.where(overflowed(a), instead, -a))

    density = pb.lower(model)
    assert [density.value_and_grad([a])[0] for a in (1.0, 30.0)] == [-1.0, instead]


def test_a_distributions_test_for_infinite_arguments_costs_nothing():
    def model():
        logits = jnp.exp(free("b")) * NOISE
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=GROUP % 2)

    assert "is_finite" not in str(pb.lower(model).program)
