"""The engine checks pass where only NumPyro loses digits, and still find a fault there."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb
from pullback.bayes.verify.as_written import AsWritten

from ...reference import free


def truncated():
    numpyro.sample("y", dist.TruncatedNormal(free("x"), 1.0, low=2.0, high=12.0), obs=2.1)


def overdispersed():
    numpyro.sample("y", dist.NegativeBinomial2(50.0, jnp.exp(free("x"))), obs=np.array([41, 60]))
    numpyro.factor("slope", 0.1 * free("other"))


def impossible():
    weights = jnp.log(jnp.exp(free("x")) * np.array([1.0, 0, 2, 0, 3]))
    numpyro.factor("y", jax.nn.logsumexp(weights))


CASES = {
    "wrong slope": (truncated, [-6.0]),
    "infinite": (truncated, [-20.0]),
    "smooth and wrong": (overdispersed, [40.0, 0.0]),
    "no gradient": (impossible, [0.3]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(2)
def test_being_better_is_no_error(case):
    model, x = CASES[case]
    check = pb.gradcheck(pb.lower(model), np.array(x))
    assert check.passed and "XLA" not in check.probes
    assert "As the model is written" in str(check)


@pytest.mark.slow
def test_the_profile_agrees():
    points = np.array([[1.0, 0.0], [25.0, 0.0], [40.0, 0.0], [46.0, 0.0]])
    assert pb.profile(pb.lower(overdispersed), points=points, seconds=0.01).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "fault"),
    [
        (-6.0, lambda value, gradient: (value, gradient * 1.001)),
        (-20.0, lambda value, gradient: (value, gradient * 1.001)),
        (-1.0, lambda value, gradient: (value + 1e-7, gradient)),
    ],
)
def test_a_planted_fault_is_found(x, fault, monkeypatch):
    density = pb.lower(truncated)
    right = density.interpreted
    monkeypatch.setattr(density, "interpreted", lambda x: fault(*right(x)))
    assert pb.gradcheck(density, np.array([x])).verdict == "failed"


def test_leaving_the_support_is_no_breakdown():
    def as_written(model):
        density = pb.lower(model)
        return AsWritten(density.source.traced, density.keys)

    written = as_written(lambda: numpyro.sample("y", dist.Uniform(free("x"), 9), obs=1.0))
    assert not written.breaks_down({"x": np.array(2.0)})
    assert as_written(truncated).breaks_down({"x": np.array(-90.0)})


@pytest.mark.slow
def test_a_model_that_jax_cannot_differentiate(monkeypatch):
    def model():
        student = dist.StudentT(2 + jnp.exp(free("df")), free("mean"), 1.0)
        numpyro.factor("y", jnp.log(student.cdf(np.array([-3.0, 0.4, 2.0]))).sum())

    density = pb.lower(model)
    check = pb.gradcheck(density)
    assert check.passed and "only XLA's value was compared" in str(check)
    with pytest.raises(pb.InputError, match="JAX cannot differentiate this model"):
        pb.profile(density)
    right = density.interpreted
    monkeypatch.setattr(density, "interpreted", lambda x: (right(x)[0], right(x)[1] * 1.001))
    assert pb.gradcheck(density).verdict == "failed"
