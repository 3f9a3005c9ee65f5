"""A solver that runs out of steps rejects the point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.sparse import linalg
from numpyro import factor
from tests.reference import free

import pullback as pb
from pullback.native.precision import in_precision


def spring(k, times, steps):
    return odeint(
        lambda s, t, k: jnp.array([s[1], -k * s[0]]), jnp.array([1.0, 0.0]), times, k, mxstep=steps
    )[-1, 0]


@pytest.mark.parametrize(
    "solve",
    [
        lambda k: spring(k, np.arange(5.0), 60),
        pytest.param(lambda k: spring(k, np.array([0.0, 4.0]), 200), marks=pytest.mark.slow),
        pytest.param(
            lambda k: jax.vmap(lambda k: spring(k, np.arange(5.0), 60))(jnp.stack([k, 1.0]))[0],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_odeint_out_of_steps(solve):
    density = pb.lower(lambda: factor("y", solve(free("k"))))
    value, gradient = density.value_and_grad([1.0])
    assert [value, *gradient] == pytest.approx([np.cos(4), -2 * np.sin(4)], abs=1e-5)
    assert density.value_and_grad([2500.0])[0] == -np.inf
    why = density.explain([2500.0])
    assert "log density" in why and "odeint ran out of steps" in why and "test_solvers.py" in why


@pytest.mark.slow
def test_the_adjoint_out_of_steps():
    def model():
        """The path rests, so it takes few steps. Its adjoint swings."""
        swing = lambda s, t, k: jnp.array([s[1], -k * s[0]])  # noqa: E731
        path = odeint(swing, free("start", 2), np.arange(5.0), 2500.0, mxstep=60)
        factor("y", path[-1, 0])

    density = pb.lower(model)
    assert not np.isfinite(density.value_and_grad(np.zeros(2))[1]).any()
    why = density.explain(np.zeros(2))
    assert "gradient" in why and "odeint ran out of steps" in why and "test_solvers.py" in why


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cg", {"maxiter": 3}),
        pytest.param("bicgstab", {"maxiter": 2}, marks=pytest.mark.slow),
        pytest.param("gmres", {"maxiter": 1, "restart": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_linear_solver_out_of_steps(name, options):
    def model():
        diagonal = 2 + free("spread") * np.arange(12.0) ** 2
        factor("y", getattr(linalg, name)(lambda x: diagonal * x, jnp.ones(12), **options)[0])

    density = pb.lower(model)
    assert density.value_and_grad([1e-7])[0] == pytest.approx(6, abs=1e-4)
    assert f"{name} did not converge" in density.explain([1.0])


def test_a_solution_to_rounding_needs_no_tolerance():
    def model():
        diagonal = 2 + free("spread") * np.arange(5.0)
        factor("y", linalg.cg(lambda x: diagonal * x, jnp.ones(5), tol=0.0, maxiter=5)[0])

    assert pb.lower(model).value_and_grad([1.0])[0] == pytest.approx((1 / np.arange(2, 7)).sum())


@pytest.mark.slow
def test_xla_rejects_the_point_too():
    density = pb.lower(lambda: factor("y", spring(free("k"), np.arange(5.0), 60)))
    traced = density.source.traced
    with in_precision():
        by_xla = jax.jit(jax.value_and_grad(traced.sum_by_jax([("term", "y")])))
        assert by_xla(np.array([1.0]))[0] == pytest.approx(np.cos(4), abs=1e-5)
        assert np.isnan(by_xla(np.array([2500.0]))[0])
