"""What has no rule is left to JAX, one operation at a time."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax

import pullback as pb

from ...reference import as_model, assert_agrees, free, kernels, unknown_sine

pytestmark = pytest.mark.filterwarnings("ignore:site .* uses")


def test_only_the_operation_is_left_to_jax():
    def model(y):
        numpyro.sample("near", dist.Cauchy(centre := free("centre")), obs=y)
        numpyro.sample("far", dist.Cauchy(unknown_sine(centre)), obs=y)

    line = model.__code__.co_firstlineno + 2
    with pytest.warns(UserWarning, match=r"'far' uses unknown_sine at \S+\.py:\d+.*xla") as caught:
        density = pb.lower(model, np.linspace(-1, 1, 50))
    assert f"test_fallback.py:{line}" in str(caught[0].message) or "reference.py" in str(
        caught[0].message
    )
    assert density.residual_causes == {"far": "unknown_sine"}
    assert [i.length for i in density.program.instructions if i.kernel == "jax"] == [1, 1]
    gc.collect()  # the program alone keeps its callbacks
    assert_agrees(density)


def test_xla_is_not_advised_where_the_fallback_is_a_small_part():
    def model(y):
        numpyro.sample("y", dist.Cauchy(unknown_sine(free("centre"))), obs=y)

    with pytest.warns(UserWarning, match="take turns at that.$"):
        pb.lower(model, np.linspace(-1, 1, 100_000))


def random_weights(x):
    key = jax.random.fold_in(jax.random.key(0), jnp.int32(5 * x[0] ** 2))
    return x * jax.random.normal(key, x.shape)


def keys_in_a_scan(x):
    def step(carry, element):
        key, own = jax.random.split(carry[0])
        return (key, jnp.sin(carry[1]) + element * jax.random.normal(own)), None

    return lax.scan(step, (jax.random.key(1), 0.0), x)[0][1]


def through_a_reference(x):
    total = jax.new_ref(jnp.zeros(6))
    total[...] += jnp.sin(x)
    total[0] *= x[1]
    return total[...]


CASES = {
    "a key that is computed": random_weights,
    "a key that is carried": keys_in_a_scan,
    "in a scan": lambda x: lax.scan(lambda c, y: (unknown_sine(c * y), unknown_sine(y)), x[0], x),
    "in a branch": lambda x: lax.cond(x[0] > 0, unknown_sine, jnp.cos, x),
    "a mutable array": through_a_reference,
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_xla(name):
    with jax.enable_x64():  # as the reference is, since a key's draws depend on the precision
        density = pb.lower(as_model(CASES[name], (6,)))
    assert density.residual and "jax" in kernels(density)
    assert_agrees(density)


def fragile(x):
    """A float32 identity in Python, which raises beyond 1."""

    def check(value):
        if value > 1:
            raise ValueError("beyond the table")
        return value

    identity = jax.custom_jvp(lambda y: jax.pure_callback(check, y, y, vmap_method="sequential"))
    identity.defjvp(lambda y, t: (identity(*y), t[0]))
    return identity(x.astype(np.float32))


def test_an_exception_in_the_fallback_is_raised():
    density = pb.lower(lambda: numpyro.factor("f", -(fragile(free("x")) ** 2) / 50))
    native = density.native()
    for run in (density.value_and_grad, native.run, lambda x: native.run_rows(x[None])):
        with pytest.raises(Exception, match="beyond the table"):
            run(np.array([2.0]))
        assert run(np.array([0.5]))[0] == pytest.approx(-0.005)
    with pytest.raises(Exception, match="beyond the table"):
        pb.sample(density, 2, 200, 200, init={"x": 0.0}, progress=False)


def test_a_branch_that_is_not_taken_calls_nothing():
    def model():
        x = free("x")
        numpyro.factor("f", lax.cond(x < 1, lambda: fragile(x).astype(float), lambda: x * x))

    assert pb.lower(model).value_and_grad([3.0]) == (9, [6])
