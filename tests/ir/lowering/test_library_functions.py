"""Every one-array and two-array function of these JAX modules, on data and on parameters.

Lowering knows some of them by their formulas, and their bodies change between releases of JAX.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

import pullback as pb

from ...reference import as_model, assert_agrees

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:site 'f0' uses")]
ARGUMENTS = np.random.default_rng(0).uniform(0.1, 0.9, (2, 6))


def arity(function):
    """How many of `ARGUMENTS` give one real array, or None."""
    for count in (1, 2):
        try:
            result = jax.eval_shape(function, *ARGUMENTS[:count])
        except Exception:
            continue
        return count if jnp.issubdtype(getattr(result, "dtype", bool), jnp.floating) else None


NAMES = [(module, name) for module in (special, jax.nn) for name in dir(module) if name[0] != "_"]


@pytest.mark.parametrize(("module", "name"), NAMES, ids=[name for _, name in NAMES])
@pytest.mark.one_in(4)
def test_agrees_with_xla(module, name):
    function = getattr(module, name)
    with jax.enable_x64():
        if inspect.isclass(function) or not (count := arity(function)):
            pytest.skip("not a real function of one or two arrays")
        arguments = ARGUMENTS[:count]
        try:
            slopes = jax.jit(jax.grad(lambda a: function(*a).sum()))(arguments)
        except (NotImplementedError, TypeError, ValueError):
            pytest.skip("JAX has no derivative")
        if not (np.isfinite(slopes).all() and np.isfinite(jax.jit(function)(*arguments)).all()):
            pytest.skip("outside its domain")
    on_data = as_model(lambda x: x * function(*jnp.asarray(arguments)), ())
    assert_agrees(pb.lower(on_data), np.ones((1, 1)))
    assert_agrees(pb.lower(as_model(function, *[(6,)] * count)), arguments.reshape(1, -1))
