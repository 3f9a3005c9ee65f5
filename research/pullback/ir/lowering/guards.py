"""Comparisons that guard a term, and the proofs that let them fold away.

A guard is `a <= b`, traced under `guard(...)`. It need not catch NaN, which rejects a point by
itself, so it folds wherever the operands' ranges decide it.
"""

import functools
import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from pullback.ir.evaluate import evaluate_in_order
from pullback.ir.graph import Node, order
from pullback.ir.lowering.source import GUARD, scopes
from pullback.ir.lowering.values import Bounds
from pullback.ir.operations.fallback import Fallback
from pullback.ir.operations.leaves import Param, Placeholder
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.views import VIEWS, as_gather
from pullback.ir.traits import Trait
from pullback.ir.transforms.loops import Loop

_IDENTITY = "pullback identity"
_ANY, _NOT_NEGATIVE, _UNIT = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)
_SCALES = (0.1, 1.0, 1.0, 3.0, 10.0, 30.0)  # of the points at which an identity is tried


def guard(failure: str) -> AbstractContextManager[Any]:
    """The scope of a guard. `failure` is what `explain` says of a point that it rejects."""
    return jax.named_scope(GUARD + failure)


def identity() -> AbstractContextManager[Any]:
    """The scope of a guard on an equation, such as a sum of 1, whose left side is the error.

    A model meets an equation by construction or almost nowhere, so a few points decide.
    """
    return jax.named_scope(_IDENTITY)


class Proofs:
    """Remembers the range of each node that it has met."""

    def __init__(self) -> None:
        self._ranges: weakref.WeakKeyDictionary[Node, Bounds] = weakref.WeakKeyDictionary()

    def always_holds(self, eqn: Any, a: Node, b: Node) -> bool:
        """Whether the equation `a <= b` is a guard that no parameters can fail."""
        names = scopes(eqn)
        if not any(name.startswith(GUARD) for name in names) or not a.size or not b.size:
            return False
        if a.value is not None and b.value is not None:
            return False
        if _IDENTITY in names:
            return _holds_at_random_points(a, b)
        return self._range(a)[1] <= self._range(b)[0] or _rises_to(a, b, self._range)

    def _range(self, root: Node) -> Bounds:
        """Where its elements lie, unless they are NaN."""
        if root not in self._ranges:
            for node in order([root], skip=self._ranges):
                self._ranges[node] = _range_of(node, [self._ranges[arg] for arg in node.args])
        return self._ranges[root]


def _holds_at_random_points(a: Node, b: Node) -> bool:
    nodes, rng = order([a, b]), np.random.default_rng(0)
    if any(isinstance(node.operation, Loop | Fallback) for node in nodes):
        return False  # NumPy would take too long
    params = [(n.operation.offset, n.size) for n in nodes if isinstance(n.operation, Param)]
    unknown = [node for node in nodes if isinstance(node.operation, Placeholder)]
    held = False
    for scale in _SCALES:
        x = scale * rng.normal(size=max(map(sum, params), default=0))
        given = {node: scale * rng.normal(size=node.size) for node in unknown}
        values = evaluate_in_order(nodes, x, given)
        if (values[a] > values[b]).any():
            return False
        held |= bool((values[a] <= values[b]).any())
    return held


def _rises_to(a: Node, b: Node, range_of: Callable[[Node], Bounds]) -> bool:
    """Whether b is a plus what is not negative, as the elements of an ordered vector are."""
    if b.op == "add" and a in b.args:
        return range_of(b.args[b.args[0] is a])[0] >= 0
    (source, early), (other, late) = as_gather(a), as_gather(b)
    if source is not other or source.op != "concat" or source.size != len(source.args):
        return False
    pairs = zip(early.tolist(), late.tolist(), strict=True)
    return all(_rises_to(source.args[i], source.args[j], range_of) for i, j in pairs)


def _hull(*ranges: Bounds) -> Bounds:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)


def _reciprocal(a: Bounds) -> Bounds:
    if a[0] < 0 or not a[1]:
        return _ANY
    return 1 / a[1], 1 / a[0] if a[0] else math.inf


def _sum(a: Bounds) -> Bounds:
    """Of any number of terms."""
    return -math.inf if a[0] < 0 else 0.0, math.inf if a[1] > 0 else 0.0


def _size(a: Bounds) -> Bounds:
    return max(a[0], -a[1], 0.0), max(-a[0], a[1])


def _rising(function: Callable[[Any], Any], start: float = -math.inf) -> Callable[..., Bounds]:
    """The rule of a function that rises from `start` on, and is NaN before."""

    def rule(a: Bounds) -> Bounds:
        with np.errstate(all="ignore"):
            low, high = function(np.maximum(a, start))
        return float(low), float(high)

    return rule


def _power(base: Bounds, exponent: Bounds) -> Bounds:
    if base[0] < 0:
        return _ANY
    return _UNIT if base[1] <= 1 and exponent[0] >= 0 else _NOT_NEGATIVE


def _always(bounds: Bounds) -> Callable[..., Bounds]:
    return lambda *_: bounds


_RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys([*VIEWS, "concat", "detach", "row_max", "max3", "max4", "min3", "min4"], _hull),
    **dict.fromkeys(["logistic", "ndtr", "gammainc", "betainc"], _always(_UNIT)),
    **dict.fromkeys(["softplus", "cosh", "erfc"], _always(_NOT_NEGATIVE)),
    **dict.fromkeys(["tanh", "erf", "sin", "cos"], _always((-1.0, 1.0))),
    **dict.fromkeys(["take", "with_gradient"], lambda x, _: x),
    **dict.fromkeys(["sum", "scatter", "cumsum", "put"], lambda x, *_: _sum(x)),
    "select": lambda _, yes, no: _hull(yes, no),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda a: (-a[1], -a[0]),
    "mul": _product,
    "div": lambda a, b: _product(a, _reciprocal(b)),
    "matmul": lambda a, b: _sum(_product(a, b)),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "abs": _size,
    "square": lambda a: _product(_size(a), _size(a)),
    "pow": _power,
    "exp": _rising(np.exp),
    "expm1": _rising(np.expm1),
    "trunc": _rising(np.trunc),
    "sqrt": _rising(np.sqrt, 0.0),
    "log": _rising(np.log, 0.0),
    "log1p": _rising(np.log1p, -1.0),
}


def _measured(array: np.ndarray) -> Bounds:
    reduce = functools.partial(np.ufunc.reduce, axis=None, initial=math.nan)
    return float(reduce(np.fmin, array)), float(reduce(np.fmax, array))


def _range_of(node: Node, args: list[Bounds]) -> Bounds:
    if node.value is not None and node.op != "broadcast":
        low, high = _measured(node.value)
    elif Trait.TRUTH in node.traits:
        low, high = _UNIT
    elif isinstance(node.operation, Matvec):
        low, high = _sum(_product(_measured(node.operation.matrix), args[0]))
    else:
        low, high = _RULES[node.op](*args) if node.op in _RULES else _ANY
    return (low, high) if low <= high else _ANY
