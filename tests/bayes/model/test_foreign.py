from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest

import pullback as pb

Y = np.array([2.1, 3.4, 2.8, 3.9, 2.5, 3.1])


def model():
    mean, sd = numpyro.sample("mean", dist.Normal(0, 10)), numpyro.sample("sd", dist.Exponential())
    numpyro.sample("y", dist.Normal(mean, sd), obs=Y)


@pytest.fixture(scope="module")
def density():
    return pb.lower(model)


@pytest.mark.parametrize(("wide", "rtol"), [(True, 1e-12), (False, 1e-6)])
def test_values_and_gradients_under_nested_transformations(density, wide, rtol):
    xs = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32).astype(float)
    values, gradients = zip(*map(density.value_and_grad, xs.reshape(-1, 2)), strict=True)
    with jax.enable_x64(wide):
        both = jax.value_and_grad(density.as_jax())
        found = jax.jit(jax.vmap(jax.vmap(both, 1), 1))(xs.transpose(2, 1, 0).swapaxes(1, 2))
        forward = jax.jacfwd(density.as_jax())(xs[0, 0])
    np.testing.assert_allclose(np.ravel(found[0]), values, rtol)
    np.testing.assert_allclose(np.reshape(found[1], (-1, 2)), gradients, rtol)
    np.testing.assert_allclose(forward, gradients[0], rtol)


def test_optax_climbs_in_a_compiled_loop_with_no_python_call():
    log_density, adam = pb.lower(model).as_jax(), optax.adam(0.05)  # the density is dropped

    def step(_, carry):
        updates, state = adam.update(-jax.grad(log_density)(carry[0]), carry[1])
        return carry[0] + updates, state

    climb = jax.jit(lambda x: jax.lax.fori_loop(0, 800, step, (x, adam.init(x)))[0])
    assert "callback" not in climb.lower(jnp.zeros(2)).as_text()
    mode = pb.optimize(pb.lower(model), jacobian=True)
    np.testing.assert_allclose(climb(jnp.zeros(2)), mode.x, atol=1e-3)


def test_threads_do_not_share_an_arena(density):
    many = jax.jit(jax.vmap(density.as_jax()))
    batches = np.random.default_rng(0).normal(size=(24, 20_000, 2)).astype(np.float32)
    alone = [np.asarray(many(batch)) for batch in batches]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda b: np.asarray(many(b)), batches)), alone)


def test_a_wrong_shape_is_refused(density):
    with pytest.raises(pb.InputError, match=r"shape \(2,\), not \(3,\)"):
        density.as_jax()(np.zeros(3))
