"""Data with NaN in masked rows, which the interpreter skips and which spoil XLA's gradient."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from pullback.bayes.model.tracing.traced import Traced


def with_nan_filled(traced: Traced) -> Traced:
    """Where data first meet a parameter, each NaN becomes another number of the same array.

    What is computed from the data alone, such as a mask from `isnan`, still sees the NaNs. The
    result is the same function only if they reach no output, which the caller has to check. Call
    it under `in_precision`.
    """
    jaxpr = traced.jaxpr.jaxpr
    varying, on_data, on_parameters = set(jaxpr.invars), [], []
    for equation in jaxpr.eqns:
        if any(isinstance(v, Var) and v in varying for v in equation.invars):
            varying.update(equation.outvars)
            on_parameters.append(equation)
        else:
            on_data.append(equation)
    read = [*(v for equation in on_parameters for v in equation.invars), *jaxpr.outvars]
    boundary = list(dict.fromkeys(v for v in read if isinstance(v, Var) and v not in varying))

    unnamed = jaxpr.debug_info.with_unknown_names()
    first = jaxpr.replace(eqns=on_data, outvars=boundary, debug_info=unnamed)
    zeros = map(np.zeros, traced.shapes.values())
    data = jaxpr_as_fun(ClosedJaxpr(first, traced.jaxpr.consts))(*zeros)
    filled = [_filled(np.array(a)) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in data]
    rest = type(jaxpr)(boundary, jaxpr.invars, jaxpr.outvars, on_parameters, jaxpr.effects, unnamed)
    return dataclasses.replace(traced, jaxpr=ClosedJaxpr(rest, filled))


def _filled(array: np.ndarray) -> np.ndarray:
    finite = array[np.isfinite(array)]
    array[np.isnan(array)] = finite[0] if finite.size else 1.0
    return array
