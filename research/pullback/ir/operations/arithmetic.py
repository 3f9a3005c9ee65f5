"""Elementwise arithmetic, rounding, comparison and choice. Truth is 1.0 and falsehood 0.0."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.kernels import transcendental
from pullback.ir.kernels.values import Value, where
from pullback.ir.operations.derivatives import CHEAP, SERIES, Function, flat, scaled, slopes
from pullback.ir.traits import MOVES, Trait

_SUM = Trait.LINEAR | Trait.KEEPS_FINITE | Trait.KEEPS_OFFSET
_PRODUCT = Trait.SCALES_FIRST | Trait.SCALES_SECOND | Trait.KEEPS_FINITE | Trait.KEEPS_OFFSET
_SMALLEST = MOVES | Trait.CHOICE
_LARGEST = _SMALLEST | Trait.MAXIMUM


def _same(f: Any, g: Any, *_: Any) -> Any:
    return g


def _negated(f: Any, g: Any, *_: Any) -> Any:
    return f("neg", g)


def over(f: Any, g: Any, x: Any) -> Any:
    """g / x. For vectors by way of 1 / x, which the other derivatives that divide by x share."""
    return f("mul", g, f("div", 1.0, x)) if x.size > 1 else f("div", g, x)


def _by_factor(f: Any, g: Any, y: Any, a: Any, b: Any) -> Any:
    """g * a. If y = a * (1 / s), that is g * y * s, and the reverse pass has no other use for a."""
    varies = g.value is None and g.op != "broadcast" and a.value is None
    if varies and b.size < a.size and b.op == "div" and b.args[0].number == 1:
        return f("mul", f("mul", g, y), b.args[1])
    return f("mul", g, a)


def _max(a: Value, b: Value) -> Value:
    return where((a > b) | ~a.equals(a), a, b)


def _min(a: Value, b: Value) -> Value:
    return where((a < b) | ~a.equals(a), a, b)


def _if_first_is_larger(f: Any, y: Any, a: Any, b: Any) -> Any:
    return f("max_grad_weight", a, b)


def _if_second_is_larger(f: Any, y: Any, a: Any, b: Any) -> Any:
    return f("max_grad_weight", b, a)


def _extreme(choose: Any, code: Callable[..., Value], arity: int, traits: Trait) -> Function:
    """The largest or smallest of several. As in JAX, those that tie share the adjoint equally."""

    def pullback(i: int, f: Any, g: Any, y: Any, *args: Any) -> Any:
        ties = [f("eq", arg, y) for arg in args]
        count = functools.reduce(functools.partial(f, "add"), ties)
        return f("mul", f("div", g, count), ties[i])

    pullbacks = tuple(functools.partial(pullback, i) for i in range(arity))
    return Function(lambda *args: functools.reduce(choose, args), code, pullbacks, traits)


def _rounding(compute: Callable[..., Any], intrinsic: str) -> Function:
    traits = Trait.KEEPS_FINITE | Trait.KEEPS_OFFSET
    return Function(compute, lambda a: a.intrinsic(intrinsic), flat(1), traits)


def _predicate(
    compute: np.ufunc, holds: Callable[..., Value], traits: Trait = Trait.NONE
) -> Function:
    def code(*args: Value) -> Value:
        return where(holds(*args), 1.0, 0.0)

    return Function(compute, code, flat(compute.nin), Trait.TRUTH | traits)


ARITHMETIC: dict[str, Function] = {
    "add": Function(
        np.add, operator.add, (_same, _same), _SUM | Trait.COMMUTATIVE | Trait.KEEPS_POSITIVE
    ),
    "sub": Function(np.subtract, operator.sub, (_same, _negated), _SUM),
    "neg": Function(np.negative, operator.neg, (_negated,), _SUM | Trait.NO_OVERFLOW),
    "mul": Function(
        np.multiply,
        operator.mul,
        (scaled(lambda f, y, a, b: b), _by_factor),
        _PRODUCT | Trait.COMMUTATIVE | Trait.KEEPS_POSITIVE,
    ),
    "div": Function(
        np.divide,
        operator.truediv,
        (
            lambda f, g, y, a, b: over(f, g, b),
            lambda f, g, y, a, b: f("neg", f("mul", over(f, g, b), y)),
        ),
        Trait.SCALES_FIRST | Trait.KEEPS_POSITIVE | Trait.FINITE_ON_POSITIVE,
        2 * CHEAP,
    ),
    "rem": Function(
        np.fmod,
        transcendental.remainder,
        (_same, scaled(lambda f, y, a, b: f("neg", f("trunc", f("div", a, b))))),
        Trait.FINITE_ON_POSITIVE,
        SERIES,
    ),
    "square": Function(
        np.square,
        lambda a: a * a,
        (lambda f, g, y, x: f("mul", f("mul", g, x), 2.0),),
        Trait.KEEPS_POSITIVE | Trait.KEEPS_FINITE,
    ),
    "sqrt": Function(
        np.sqrt,
        lambda a: a.intrinsic("sqrt"),
        (lambda f, g, y, x: f("mul", over(f, g, y), 0.5),),
        Trait.KEEPS_POSITIVE | Trait.FINITE_ON_POSITIVE,
        3 * CHEAP,
    ),
    "abs": Function(
        np.abs, abs, slopes(lambda f, y, x: f("select", f("le", 0.0, x), 1.0, -1.0)), MOVES
    ),
    "sign": Function(
        np.sign,
        lambda a: where(a > 0.0, 1.0, where(a < 0.0, -1.0, a)),
        flat(1),
        Trait.UNIT_SIZE | Trait.KEEPS_FINITE,
    ),
    "floor": _rounding(np.floor, "floor"),
    "trunc": _rounding(np.trunc, "trunc"),
    "rint": _rounding(np.rint, "rint"),
    "to_float32": Function(
        lambda x: x.astype(np.float32), Value.to_float32, (_same,), Trait.KEEPS_FINITE
    ),
    "max": Function(
        np.maximum,
        _max,
        slopes(_if_first_is_larger, _if_second_is_larger),
        _LARGEST | Trait.COMMUTATIVE,
    ),
    "min": Function(
        np.minimum,
        _min,
        slopes(_if_second_is_larger, _if_first_is_larger),
        _SMALLEST | Trait.COMMUTATIVE,
    ),
    "max3": _extreme(np.maximum, lambda a, b, c: _max(_max(a, b), c), 3, _LARGEST),
    "min3": _extreme(np.minimum, lambda a, b, c: _min(_min(a, b), c), 3, _SMALLEST),
    "max4": _extreme(np.maximum, lambda a, b, c, d: _max(_max(a, b), _max(c, d)), 4, _LARGEST),
    "min4": _extreme(np.minimum, lambda a, b, c, d: _min(_min(a, b), _min(c, d)), 4, _SMALLEST),
    "select": Function(
        lambda condition, yes, no: np.where(condition != 0, yes, no),
        lambda condition, yes, no: where(~condition.equals(0.0), yes, no),
        (
            None,
            lambda f, g, y, condition, *_: f("select", condition, g, 0.0),
            lambda f, g, y, condition, *_: f("select", condition, 0.0, g),
        ),
        MOVES | Trait.CHOICE,
    ),
    "clamp_index": Function(
        lambda index, last: np.fmin(np.fmax(index, 0), last),
        lambda index, last: where(index > 0.0, where(index < last, index, last), 0.0),
        flat(2),
        Trait.KEEPS_FINITE,
    ),
    "lt": _predicate(np.less, operator.lt),
    "le": _predicate(np.less_equal, operator.le),
    "eq": _predicate(np.equal, Value.equals, Trait.COMMUTATIVE),
    "is_finite": _predicate(np.isfinite, lambda a: abs(a) < math.inf),
    "not": _predicate(np.logical_not, lambda a: a.equals(0.0)),
    "or": _predicate(np.logical_or, lambda a, b: ~(a + b).equals(0.0), Trait.COMMUTATIVE),
    "and": Function(np.logical_and, operator.mul, flat(2), Trait.TRUTH | Trait.COMMUTATIVE),
    # The rest steer the reverse pass, or are parts of derivatives.
    "detach": Function(np.positive, lambda a: a, flat(1), MOVES),
    # The slope of max(a, b) by a. As in JAX, a tie shares the adjoint equally.
    "max_grad_weight": Function(
        lambda a, b: np.where(a > b, 1.0, np.where(a == b, 0.5, 0.0)),
        lambda a, b: where(a > b, 1.0, where(a.equals(b), 0.5, 0.0)),
        flat(2),
        Trait.UNIT_SIZE | Trait.KEEPS_FINITE,
    ),
    "div_or_zero": Function(
        lambda a, b: np.where(a == 0, 0.0, a / b),
        lambda a, b: where(a.equals(0.0), 0.0, a / b),
        flat(2),
        Trait.FINITE_ON_POSITIVE,
    ),
    "half_if_nan": Function(
        lambda x: np.where(np.isnan(x), 0.5, x),
        lambda x: where(x.equals(x), x, 0.5),
        flat(1),
        Trait.KEEPS_FINITE,
    ),
}
