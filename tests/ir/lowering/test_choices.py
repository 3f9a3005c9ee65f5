"""Where mathematics leaves a choice, or a primitive has an unusual parameter, JAX decides."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpyro import deterministic, factor
from tests.reference import assert_close, free

import pullback as pb
from pullback.ir.lowering.rules import RULES, understood

TIMES = np.sort(np.random.default_rng(0).uniform(0, 10, 40))
GAPS, WEIGHTS = np.abs(TIMES[:, None] - TIMES), np.cos(np.arange(40))


def kernel(length):
    return jnp.exp(-GAPS / length)


@pytest.mark.parametrize(
    "vectors",
    [
        lambda a: jnp.linalg.eigh(a)[1],
        pytest.param(lambda a: jnp.linalg.svd(a)[0], marks=pytest.mark.slow),
    ],
)
def test_signs_that_depend_on_rounding_are_jaxs(vectors):
    def function(x):
        return WEIGHTS @ vectors(kernel(jnp.exp(x[0]))) @ WEIGHTS

    with pytest.warns(UserWarning, match="signs that depend on rounding at test_choices"):
        density = pb.lower(lambda: factor("y", function(free("x", 1))))
    with jax.enable_x64():
        for x in np.linspace(-1, 1, 6)[:, None]:
            value, gradient = density.value_and_grad(x)
            assert_close(value, function(x), 1e-7)
            assert_close(gradient, jax.grad(function)(x), 1e-7)


def test_a_basis_from_the_data_has_jaxs_signs_and_costs_nothing():
    with jax.enable_x64():
        density = pb.lower(
            lambda: factor("y", WEIGHTS @ jnp.linalg.eigh(kernel(2.0))[1] @ free("z", 40))
        )
        exact = WEIGHTS @ jnp.linalg.eigh(kernel(2.0))[1]
    assert density.residual == ()
    assert_close(density.value_and_grad(np.zeros(40))[1], exact)


def test_a_model_that_no_sign_changes_stays_native():
    def model():
        values, vectors = jnp.linalg.eigh(kernel(jnp.exp(free("x"))))
        factor("y", -((WEIGHTS @ vectors) ** 2 / (values + 0.1)).sum())

    assert pb.lower(model).residual == ()


TIED = np.array([[1.0, 0.0, 1.0, -0.0, 1.0, 0.0], [-0.0, 2.0, 0.0, 2.0, -1.0, -1.0]] * 2)
PLACES = np.arange(24.0).reshape(4, 6)


def wide(x):
    """Rows of 120 elements, with many ties. Long rows have another kernel."""
    return jnp.tile(x, 20)


CASES = {
    "stable sort": lambda x: [jnp.argsort(y, descending=d) for y in (x, wide(x)) for d in (0, 1)],
    "unstable sort": lambda x: lax.sort((wide(x), wide(PLACES)), is_stable=False, num_keys=1),
    "extremes": lambda x: [f(y, 1) for f in (jnp.argmax, jnp.argmin) for y in (x, wide(x))],
    "top_k": lambda x: [lax.top_k(y, 5)[1] for y in (x, wide(x))],
    "repeated writes": lambda x: x[0].at[np.array([1, 1, 4, 1])].set(x[:, 1] + PLACES[:, 0]),
    "pivots": lambda x: lax.linalg.lu(x[:, :4] + np.eye(4)[::-1]),
    "qr": lambda x: [*jnp.linalg.qr(x.T[:, :2]), *jnp.linalg.qr(x[:2])],
    "permuting broadcast": lambda x: lax.broadcast_in_dim(x + PLACES, (6, 2, 4), (2, 0)),
    "permuting reshape": lambda x: lax.reshape(x + PLACES, (3, 8), dimensions=(1, 0)),
    "falling axes": lambda x: lax.reduce_sum((x * PLACES).reshape(2, 3, 4), (2, 0)),
    "crossed product": lambda x: lax.dot_general(
        x.reshape(2, 3, 2, 2), PLACES.reshape(2, 2, 3, 2), (((3, 1), (0, 2)), ((2, 0), (1, 3)))
    ),
    "negative padding": lambda x: lax.pad(x + PLACES, 7.0, [(-1, 2, 1), (1, -3, 2)]),
    "search that counts": lambda x: jnp.searchsorted(x[1], x[0], method="compare_all"),
}


@pytest.mark.parametrize("name", CASES)
def test_ties_and_unusual_parameters(name):
    def flat(x):
        return jnp.concatenate([y.ravel().astype(float) for y in jax.tree.leaves(CASES[name](x))])

    density = pb.lower(lambda: deterministic("y", flat(free("x", 4, 6))))
    with jax.enable_x64():
        assert_close(density.constrain(TIED.reshape(1, -1))["y"][0], jax.jit(flat)(TIED))


def test_a_product_by_a_named_algorithm_is_left_to_jax():
    def model():
        x = free("x", 6)
        factor("y", jnp.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32))

    with warnings.catch_warnings(action="ignore"):
        assert pb.lower(model).residual_causes == {"y": "dot_general"}


@pytest.mark.parametrize(
    ("function", "changed"),
    [
        (lambda x: x.sum(0), {"axes": (-1,)}),
        (lambda x: lax.cumsum(x, 0), {"reverse": "both"}),
        (lambda x: x[::2], {"strides": (-1, 1)}),
        (lambda x: x.T, {"conjugate": True}),
    ],
)
def test_a_value_that_no_rule_was_written_for_does_not_reach_one(function, changed):
    (eqn,) = jax.make_jaxpr(function)(PLACES).eqns
    parameters = RULES[eqn.primitive.name].parameters
    assert understood(eqn, parameters)
    assert not understood(eqn.replace(params=eqn.params | changed), parameters)
