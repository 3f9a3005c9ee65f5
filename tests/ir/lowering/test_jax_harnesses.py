"""The primitive cases that JAX ships, in value and gradient, with float64 for their float32.

A turn runs every sixteenth. PULLBACK_TEST_HARNESSES=all runs every one, and any other word those
with it in their name.
"""

import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import pullback as pb

from ... import turn
from ...reference import free

pytestmark = pytest.mark.slow
EXCUSED = {
    "digamma": "JAX is the inexact one",
    "cholesky": "JAX symmetrises the input, and the cases' is not symmetric",
    "eig": "eigenvectors are defined up to a factor",
    "eigh": "eigenvectors are defined up to a sign",
}


def compare(case):
    """What differs, if anything. None if the case does not run natively on real numbers."""
    args = [np.asarray(arg) for arg in case.dyn_args_maker(np.random.RandomState(0))]
    if any(a.dtype.kind not in "fiub" or a.size > 5000 for a in args):
        return None
    args = [a.astype(float) if a.dtype.kind == "f" else a for a in args]
    # Infinities are no parameters, and neither are the indices of a case about floats.
    varied = [
        i
        for i, a in enumerate(args)
        if np.isfinite(a).all() and (a.dtype.kind == "f" or a.dtype == case.dtype)
    ]

    def outputs(*params):
        given = {i: param.astype(args[i].dtype) for i, param in zip(varied, params, strict=True)}
        results = jax.tree.leaves(case.dyn_fun(*(given.get(i, a) for i, a in enumerate(args))))
        if any(result.dtype.kind not in "fiub" or result.dtype == np.float32 for result in results):
            raise TypeError("not real, or rounded to float32")
        return jnp.concatenate([jnp.ravel(result).astype(float) for result in results])

    def total(*params):
        values = outputs(*params)
        return values @ np.cos(np.arange(len(values)))

    def model():
        free("unused")
        params = [free(f"x{i}", *args[i].shape) for i in varied]
        numpyro.deterministic("outputs", outputs(*params))
        if differentiable:
            numpyro.factor("total", total(*params))

    point = [args[i].astype(float) for i in varied]
    try:
        expected = jax.jit(outputs)(*point)
    except (TypeError, ValueError, NotImplementedError):  # the case fixes a type of its own
        return None
    try:
        slopes = jax.jit(jax.grad(total, range(len(point))))(*point)
        slope = np.concatenate([[0], *map(np.ravel, slopes)])
        differentiable = np.isfinite(slope).all() and np.isfinite(expected).all()
    except (TypeError, ValueError, NotImplementedError):
        differentiable = False
    x = np.concatenate([[0.0], *map(np.ravel, point)])
    try:
        density = pb.lower(model)
        found = density.constrain(x[None], ["outputs"])["outputs"][0]
    except pb.InputError as error:
        return None if "out of range" in str(error) else str(error)
    if density.residual:
        return None
    if not np.allclose(found, expected, 1e-7, 1e-9, equal_nan=True):
        return "value"
    for run in (density.value_and_grad, density.native().run) if differentiable else ():
        gradient = run(x)[1]
        if np.allclose(gradient, slope, 1e-6, 1e-8 * np.abs(slope).max()):
            continue
        # JAX's gradient is not that of its own value for a gather that breaks its promise of
        # bounds, or a clamp whose bounds cross. Differences of the value decide.
        steps = [1e-6 * np.sin(np.arange(each.size)).reshape(each.shape) for each in point]
        above, below = (total(*map(move, point, steps)) for move in (np.add, np.subtract))
        along = gradient[1:] @ np.concatenate([*map(np.ravel, steps)])
        if not np.isclose(2 * along, above - below, 1e-6, 0):
            return "gradient"
    return ""


def test_values_and_gradients_agree_with_xla():
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    cases = [
        case
        for case in all_harnesses
        if case.dtype in (np.float32, np.int32, np.bool_)
        and case.group_name not in EXCUSED
        and "isstable_False" not in case.fullname  # ties may come in any order
        and case.filter("cpu")
    ]
    word = os.environ.get("PULLBACK_TEST_HARNESSES")
    cases = (
        [case for case in cases if word in ("all", *case.fullname.split("_"))]
        if word
        else turn.current().share(cases, 16)
    )
    with jax.enable_x64(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {case.fullname: compare(case) for case in cases}
    assert {name: difference for name, difference in found.items() if difference} == {}
    assert list(found.values()).count("") > len(found) / 2
