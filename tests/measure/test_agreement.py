"""Implementations of one function are compared with each other, and only rounding is excused."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import pullback as pb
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

    target = Implementations({"reference": loss}, {"decode": decode}, ["Kernels: none."])
    result = pb.gradcheck(target, PARAMS)
    assert result.passed == passed and list(result.probes) == ["reference"]
    assert "Kernels: none." in str(result) and "decode against reference" in str(result)


def test_a_gradient_of_zeros_is_pointed_out():
    result = pb.gradcheck(loss, PARAMS | {"unused": np.ones(3)})
    assert result.passed and result.to_dict()["zero_gradients"] == {"loss": ["unused"]}
    assert "unused is all zero" in str(result)
    assert "all zero" not in str(pb.gradcheck(loss, PARAMS))
