"""Integers keep their type's meaning, though they are held as float64.

Every integer tensor carries bounds, found by interval arithmetic. A result that may leave a type of
up to 32 bits is wrapped. One that may pass 2**53, where float64 starts to round, is left to JAX.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.lowering.tensors import elementwise
from pullback.ir.lowering.values import Bounds, Tensor, Unsupported, Value, hull, measured

_EXACT = 2.0**53 - 2.0**32  # with room for the shift that wrapping makes
_EXACT_QUOTIENT = 2.0**50  # a product with a rounded reciprocal still rounds to the quotient
# Nothing bounds an int64 that is cast from a parameter. It is taken to be no larger than this.
_FROM_FLOAT = 2.0**44


def type_bounds(dtype: np.dtype) -> Bounds:
    ends = np.iinfo(dtype)
    return float(ends.min), float(ends.max)


def _size(*bounds: Bounds) -> float:
    return max(abs(end) for pair in bounds for end in pair)


def _within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _cut(bounds: Bounds, dtype: np.dtype) -> Bounds:
    low, high = type_bounds(dtype)
    return max(bounds[0], low), min(bounds[1], high)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _sum(a: Bounds, count: int) -> Bounds:
    """Of up to `count` terms."""
    return min(a[0], 0) * count, max(a[1], 0) * count


def _power(a: Bounds, count: int) -> Bounds:
    """Of up to `count` factors."""
    size = max(_size(a), 1.0)
    size = size**count if count * math.log2(size) < 64 else math.inf
    return -size if a[0] < 0 else 0.0, size


def _quotient(eqn: Any, a: Bounds, b: Bounds) -> Bounds:
    if _size(a) > _EXACT_QUOTIENT:
        raise Unsupported
    if b[0] > 0:
        return min(a[0] // b[0], 0), max(a[1] // b[0], 0)
    return -max(_size(a), 1), _size(a)


def _remainder(eqn: Any, a: Bounds, b: Bounds) -> Bounds:
    size = math.inf if b[0] <= 0 <= b[1] else _size(b) - 1
    return max(min(a[0], 0), -size), min(max(a[1], 0), size)


def _scattered(eqn: Any, x: Bounds, _: Bounds, updates: Bounds) -> Bounds:
    change = _size(updates) * eqn.invars[2].aval.size
    return x[0] - change, x[1] + change


def _terms(eqn: Any) -> int:
    """How many elements of the first operand one result combines."""
    if "axis" in eqn.params:
        axes = [eqn.params["axis"]]
    else:
        axes = eqn.params["axes"] if "axes" in eqn.params else eqn.params["dimension_numbers"][0][0]
    return math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)


# Bounds on the result before it wraps, and on every step towards it.
_ARITHMETIC: dict[str, Callable[..., Bounds]] = {
    "add": lambda eqn, a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda eqn, a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda eqn, a: (-a[1], -a[0]),
    "abs": lambda eqn, a: (0.0, _size(a)),
    "mul": lambda eqn, a, b: _product(a, b),
    "square": lambda eqn, a: (0.0, _size(a) ** 2),
    "integer_pow": lambda eqn, a: _power(a, eqn.params["y"]),
    "div": _quotient,
    "rem": _remainder,
    "reduce_sum": lambda eqn, a: _sum(a, _terms(eqn)),
    "cumsum": lambda eqn, a: _sum(a, _terms(eqn)),
    "reduce_prod": lambda eqn, a: _power(a, _terms(eqn)),
    "cumprod": lambda eqn, a: _power(a, _terms(eqn)),
    "dot_general": lambda eqn, a, b: _sum(_product(a, b), _terms(eqn)),
    "conv_general_dilated": lambda eqn, a, b: _sum(_product(a, b), eqn.invars[1].aval.size),
    "scatter-add": _scattered,
    "scatter-sub": _scattered,
}


def _converted(eqn: Any, a: Bounds) -> Bounds:
    if eqn.invars[0].aval.dtype.kind != "f":
        return a
    return _cut((-_FROM_FLOAT, _FROM_FLOAT), eqn.outvars[0].aval.dtype)


def _gathered(eqn: Any, a: Bounds, _: Bounds) -> Bounds:
    """JAX fills with an end of the range by default. In 64 bits that stands for an infinity."""
    fill = eqn.params["fill_value"]
    return a if fill is None or abs(float(fill)) > _EXACT else (min(a[0], fill), max(a[1], fill))


_MOVES = """copy stage device_put name optimization_barrier sharding_constraint stop_gradient
reshape squeeze transpose broadcast_in_dim slice split unstack concatenate stack tile rev pad sort
dynamic_update_slice scatter scatter-max scatter-min select_n reduce_max reduce_min cummax
cummin"""

# Bounds on results that take no arithmetic, and so are exact however large they are.
_CHOICES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(_MOVES.split(), lambda eqn, *a: (min(a)[0], max(high for _, high in a))),
    **dict.fromkeys(("argmax", "argmin"), lambda eqn, _: (0.0, _terms(eqn) - 1.0)),
    "max": lambda eqn, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "min": lambda eqn, a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "clamp": lambda eqn, low, x, high: (
        min(max(x[0], low[0]), high[0]),
        min(max(x[1], low[1]), high[1]),
    ),
    "sign": lambda eqn, a: (-1.0 if a[0] < 0 else 0.0, 1.0),
    "gather": _gathered,
    "dynamic_slice": lambda eqn, a, *starts: a,
    "lu_pivots_to_permutation": lambda eqn, _: (0.0, eqn.params["permutation_size"] - 1.0),
    "lu": lambda eqn, _: (0.0, eqn.invars[0].aval.shape[-2] - 1.0),
    "convert_element_type": _converted,
}


def as_its_type(
    f: Builder, eqn: Any, operands: Sequence[Tensor], result: Tensor, dtype: np.dtype
) -> Tensor:
    """A rule's result, which took no notice of its integer type, wrapped and with its bounds."""
    name, given = eqn.primitive.name, [x.bounds or (0.0, 1.0) for x in operands]
    if name in _ARITHMETIC:
        bounds = _ARITHMETIC[name](eqn, *given)
        if _size(bounds, *given) > _EXACT:
            raise Unsupported
    elif name in _CHOICES:
        bounds = _CHOICES[name](eqn, *given)
    elif result.bounds:  # positions, whose rule knows their range
        bounds = result.bounds
    elif result.data is None:
        raise Unsupported
    if result.data is not None:
        bounds = measured(result.data)
    if _within(bounds, type_bounds(dtype)):
        return Tensor(result.node, result.shape, bounds)
    if dtype.itemsize == 8 or _size(bounds) > _EXACT:
        raise Unsupported
    return _wrapped(f, result, dtype)


def _wrapped(f: Builder, x: Tensor, dtype: np.dtype) -> Tensor:
    low, high = type_bounds(dtype)
    period = high - low + 1

    def wrap(node: Any) -> Any:
        turns = f("floor", f("mul", f("sub", node, low), 1 / period))
        # `rint` changes nothing, but keeps a later sum from being split into two huge ones.
        return f("rint", f("sub", node, f("mul", turns, period)))

    y = elementwise(f, wrap, x)
    return dataclasses.replace(y, bounds=(low, high) if y.data is None else measured(y.data))


def carry_bounds(start: Bounds | None, length: int, dtype: np.dtype) -> list[Bounds]:
    """Guesses at the bounds of a loop's carry, from a counter's to the whole type's."""
    if not start:
        return []
    reaches = (length, 2.0**24, 2.0**44, math.inf)
    return [_cut((start[0] - reach, start[1] + reach), dtype) for reach in reaches]


def carry_stays_within(start: Value, guess: Bounds | None, update: Value, length: int) -> bool:
    """Whether `length` iterations stay within `guess`, if each gains what one at its edge does."""
    first, last = hull(start), hull(update)
    if not guess or not first or not last:  # real, empty or opaque
        return True
    down, up = max(guess[0] - last[0], 0), max(last[1] - guess[1], 0)
    return _within((first[0] - length * down, first[1] + length * up), guess)
