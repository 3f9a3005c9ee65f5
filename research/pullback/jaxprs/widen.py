"""A jaxpr made over in float64, whatever types it was traced with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from pullback.jaxprs.interpreter import CALLS, CONTROL, RULES, Retracer, bind, body_of
from pullback.native.precision import in_precision

_ON_BITS = ("bitcast_convert_type", "nextafter", "call_hi_primitive", "ffi_call")
_NARROW = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(complex): np.dtype(np.complex64)}
_TRANSPARENT = (*CALLS, *CONTROL, *RULES, "custom_linear_solve", "reduce", "select_and_scatter")


@dataclass(eq=False)
class Widening(Retracer):
    """Use it in float64. `traced_x64` says whether JAX was 64-bit for the first trace.

    A function with a derivative rule becomes its body, so differentiate first and widen then.
    """

    traced_x64: bool

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype)

    def changes(self, eqn: Any) -> bool:
        results = (var for inner in jaxprs_in_params(eqn.params) for var in inner.outvars)
        types = {getattr(v.aval, "dtype", None) for v in (*eqn.invars, *eqn.outvars, *results)}
        return any(each != self.dtype(each) for each in types)

    def constant(self, value: Any, aval: Any) -> Any:
        if not isinstance(getattr(aval, "dtype", None), np.dtype):
            return value
        with np.errstate(over="ignore"):
            return np.asarray(value, aval.dtype).astype(self.dtype(aval.dtype), copy=False)

    def keeps_its_types(self, eqn: Any) -> bool:
        """Whether it works on bits, or is code that cannot be traced again."""
        name = eqn.primitive.name
        known = name in _TRANSPARENT or name.startswith(("scatter", "reduce_window"))
        foreign = "callback" in eqn.params or (any(jaxprs_in_params(eqn.params)) and not known)
        return foreign or name in _ON_BITS

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if not self.opens(eqn):
            return bind(eqn, args)
        if self.keeps_its_types(eqn):
            narrow = [as_type(x, var.aval.dtype) for x, var in zip(args, eqn.invars, strict=True)]
            with in_precision(self.traced_x64):
                results = bind(eqn, narrow)
            return [as_type(x, self.dtype(x.dtype)) for x in results]
        if eqn.primitive.name in CALLS + RULES:
            return self.run(body_of(eqn), *args)
        return self.rebound(eqn, args)


class _Narrowing(Widening):
    def dtype(self, dtype: Any) -> Any:
        return _NARROW.get(dtype, dtype)


def in_float32(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """An equation on concrete arrays, as a float32 script computes it outside `jit`.

    Call it in float64. A jitted function stays whole, since what XLA fuses changes the rounding.
    """
    narrowing = _Narrowing(traced_x64=True)
    run = narrowing.rebound if eqn.primitive.name == "jit" else narrowing.equation
    with jax.core.eval_context():
        return run(eqn, [*map(narrowing.constant, args, (var.aval for var in eqn.invars))])


@functools.cache
def wide(dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype) or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def as_type(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else jax.lax.convert_element_type(x, dtype)
