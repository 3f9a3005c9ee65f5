"""Eigenvectors and singular vectors of the data, as a float32 script gets them.

LAPACK's choice of a sign, and of a basis for a repeated value, depends on rounding. So a
decomposition of the data is also computed as the script would, and the float64 vectors are turned
to point the same way.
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
    narrow = [np.asarray(each, np.float64) for each in narrow]
    if name == "eigh":
        vectors, values = results
        return [_towards(vectors, values, narrow[0], narrow[1])(vectors), values]
    values, left, right = results
    turn_left = _towards(left, values, narrow[1], narrow[0])
    turn_right = _towards(right.mT, values, narrow[2].mT, narrow[0])
    # The two vectors of a singular value turn together, unless it is zero.
    paired = _padded(values, right.shape[-2]) > _rounding(values)
    together = _padded(turn_left(_padded(right.mT, left.shape[-1])), right.shape[-2])
    right = jnp.where(paired[..., None, :], together, turn_right(right.mT)).mT
    return [values, turn_left(left), right]


def _towards(vectors: Any, values: Any, targets: Any, their_values: Any) -> Callable[[Any], Any]:
    """What mixes columns of equal value so that `vectors` come closest to `targets`.

    That is the orthogonal factor of their overlaps, which for a single vector is a sign.
    """
    count = vectors.shape[-1]
    signs = jnp.where((vectors * targets).sum(-2, keepdims=True) < 0, -1.0, 1.0)
    gaps = np.abs(np.diff(_padded(their_values, count, np), axis=-1))
    if not np.any(gaps <= 1e-5 * np.abs(their_values).max(-1, keepdims=True, initial=0)):
        return lambda columns: columns * signs
    values = _padded(values, count)
    equal = jnp.abs(values[..., None] - values[..., None, :]) <= _rounding(values)[..., None]
    alone = equal.sum(-1, keepdims=True) == 1
    overlaps = jnp.where(alone, signs, vectors.mT @ targets) * equal
    outer, _, inner = jnp.linalg.svd(overlaps)
    return lambda columns: columns @ (outer @ inner)


def _rounding(values: Any) -> Any:
    """How far apart float64 may leave values that are equal."""
    return 1e-13 * jnp.abs(values).max(-1, keepdims=True, initial=0)


def _padded(array: Any, size: int, library: Any = jnp) -> Any:
    """With zeros added to its last axis, or cut, to this size."""
    widths = [(0, 0)] * (array.ndim - 1) + [(0, max(0, size - array.shape[-1]))]
    return library.pad(array, widths)[..., :size]
