"""Implementations of one function are compared with each other, and only rounding is excused."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb
from pullback.bayes.model.tracing import terms
from pullback.ir.lowering.rules import RULES
from pullback.measure.gradcheck.objective import Implementations

PARAMS = {"w": np.linspace(0.5, 1.5, 12).reshape(3, 4), "b": np.array(0.3)}


def loss(p):
    return jnp.sum(jnp.sin(p["w"]) * p["b"])


def check(other, **options):
    return pb.gradcheck(Implementations({"reference": loss, "fast": other}), PARAMS, **options)


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_another_order_of_operations_agrees(precision):
    result = check(lambda p: p["b"] * jnp.sin(p["w"]).sum(0).sum(), precision=precision)
    assert result.passed and "fast against reference" in str(result)
    assert {each.tensor for each in result.comparisons["fast", "reference"]} == {None, "w", "b"}


@pytest.mark.parametrize(("precision", "size"), [("float64", 1e-7), ("float32", 1e-2)])
def test_another_function_fails_though_its_gradient_is_right(precision, size):
    shifted = check(lambda p: loss(p) + size, precision=precision)
    assert shifted.verdict == "failed" and not shifted.counts["wrong"]
    assert "fast differs from reference" in str(shifted)

    tilted = check(lambda p: loss(p) + size * (p["w"] - PARAMS["w"])[1, 2], precision=precision)
    [differing] = [c for c in json.loads(tilted.to_json())["comparisons"] if not c["agrees"]]
    assert (differing["tensor"], differing["index"], tilted.passed) == ("w", [1, 2], False)


def test_an_implementation_that_loses_digits_does_not_excuse_itself():
    assert check(lambda p: (loss(p) + 1e11 * p["b"]) - 1e11 * jnp.abs(p["b"])).disagreements


@pytest.mark.parametrize(("offset", "passed"), [(0.0, True), (1e-6, False), (np.nan, False)])
def test_an_implementation_in_numpy_is_compared_by_value(offset, passed):
    def decode(p):
        return np.sin(np.asarray(p["w"])).sum() * float(p["b"]) + offset

    target = Implementations({"reference": loss}, {"decode": decode}, {"Kernels": "none"})
    result = pb.gradcheck(target, PARAMS)
    assert result.passed == passed and list(result.probes) == ["reference"]
    assert "Kernels" in str(result) and "decode against reference" in str(result)


def test_a_gradient_of_zeros_is_pointed_out():
    result = pb.gradcheck(loss, PARAMS | {"unused": np.ones(3)})
    assert result.passed and result.to_dict()["zero_gradients"] == {"loss": ["unused"]}
    assert "unused is all zero" in str(result)
    assert "all zero" not in str(pb.gradcheck(loss, PARAMS))


def test_cancellation_that_both_suffer_is_no_alarm():
    def variance(order):
        def function(p):
            far = (p["w"] + 1e5).ravel()[::order]
            return jnp.cumsum(far**2 / 12)[-1] - jnp.cumsum(far / 12)[-1] ** 2

        return function

    result = pb.gradcheck(Implementations({"up": variance(1), "down": variance(-1)}), PARAMS)
    assert result.comparisons["down", "up"][0].difference > 1e-9 and not result.disagreements


def gaussian_process():
    t = np.linspace(-1.7, 1.7, 60)
    y = np.sin(4 * t) + 0.7 * np.random.default_rng(0).normal(size=len(t))
    height, length, sd = numpyro.sample("scales", dist.LogNormal().expand([3]))
    covariance = height**2 * jnp.exp(-0.5 * ((t[:, None] - t) / length) ** 2)
    noisy = covariance + sd**2 * jnp.eye(len(t))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(t)), noisy), obs=y)


@pytest.mark.slow
def test_rounding_in_a_gaussian_process_is_no_alarm_and_hides_no_fault(monkeypatch):
    density, point = pb.lower(gaussian_process), np.array([2.0, 1.0, -6.0])
    check, profile = pb.gradcheck(density, point), pb.profile(density, points=[point], seconds=1e-3)
    assert max(each.difference for each in check.comparisons["interpreter", "XLA"]) > 1e-9
    assert check.passed and profile.passed and "ill-conditioned" in str(profile)
    assert not pb.gradcheck(density, [3.0, 2.0, -9.0]).counts["wrong"]

    right = density.interpreted
    monkeypatch.setattr(density, "interpreted", lambda x: tuple(1.001 * r for r in right(x)))
    assert pb.gradcheck(density, point).disagreements == [("interpreter", "XLA")]


@pytest.mark.parametrize("discrete", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fault_of_the_tracing_that_all_engines_share_fails(monkeypatch, discrete):
    def model():
        b = numpyro.sample("b", dist.Normal())
        z = numpyro.sample("z", dist.Bernoulli(0.3)) if discrete else 1
        with numpyro.handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(b + z), obs=0.5)

    monkeypatch.setattr(terms, "_term", lambda site, fn: fn.log_prob(site["value"]))  # no scale
    check = pb.gradcheck(pb.lower(model))
    assert check.disagreements == [("traced model", "NumPyro")] and "site 'y'" in str(check)


def test_a_lowering_rule_that_is_slightly_off_fails(monkeypatch):
    def model():
        numpyro.factor("f", jnp.sin(1e-2 * numpyro.sample("z", dist.Normal())))

    monkeypatch.setitem(RULES, "sin", RULES["tanh"])
    result = pb.gradcheck(pb.lower(model), [1.0])
    assert result.verdict == "failed" and not result.counts["wrong"]
