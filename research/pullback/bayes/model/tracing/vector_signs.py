"""Eigenvectors and singular vectors of the data, with the signs that a float32 script gets.

LAPACK's choice of sign depends on rounding. So a decomposition of the data is also computed as the
script would, and each float64 vector is turned to point the same way.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pullback.jaxprs.interpreter import CALLS, Retracer, bind, body_of, nested
from pullback.jaxprs.widen import in_float32


def with_float32_signs(closed: Any) -> Any:
    """Call it in float64, on a float64 jaxpr."""
    turning = _Turning()
    if not any(map(turning.changes, nested(closed.jaxpr.eqns))):
        return closed
    turned = turning.retraced(closed)
    return turned if turning.found else closed


class _Turning(Retracer):
    """Keeps, for each value that depends on the data alone, a way to compute it in float32."""

    def __init__(self) -> None:
        self.found = False
        self._narrow: dict[int, tuple[Any, Callable[[], Any]]] = {}  # by the value's identity

    def changes(self, eqn: Any) -> bool:
        name = eqn.primitive.name
        return bool(name == "eigh" or (name == "svd" and eqn.params["compute_uv"]))

    def constant(self, value: Any, aval: Any) -> Any:
        value = np.asarray(value, aval.dtype) if isinstance(aval.dtype, np.dtype) else value
        self._narrow[id(value)] = value, lambda: value
        return value

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in CALLS and self.opens(eqn):
            return self.run(body_of(eqn), *args)
        results = bind(eqn, args)
        if not all(id(arg) in self._narrow for arg in args):
            return results
        operands = [self._narrow[id(arg)][1] for arg in args]

        narrow = functools.cache(lambda: in_float32(eqn, [operand() for operand in operands]))
        if self.changes(eqn) and not jnp.iscomplexobj(args[0]):
            results, self.found = _turned(eqn.primitive.name, results, narrow()), True
        for position, result in enumerate(results):
            self._narrow[id(result)] = result, functools.partial(lambda i: narrow()[i], position)
        return results


def _turned(name: str, results: list[Any], narrow: list[Any]) -> list[Any]:
    def signs(position: int, axis: int) -> Any:
        overlap = results[position] * np.asarray(narrow[position], np.float64)
        return jnp.where(overlap.sum(axis) < 0, -1.0, 1.0)

    if name == "eigh":
        return [results[0] * signs(0, -2)[..., None, :], results[1]]
    values, left, right = results
    of_left, paired = signs(1, -2), values.shape[-1]
    # The two vectors of a singular value turn together.
    of_right = jnp.concatenate([of_left[..., :paired], signs(2, -1)[..., paired:]], -1)
    return [values, left * of_left[..., None, :], right * of_right[..., None]]
