"""The elementwise operations: their meaning in NumPy, their partial derivatives and their cost.

To add one, add a row here or in `special.py`, and its machine code to
`kernels/elementwise.py`, and map a JAX primitive to it in `lowering/arithmetic.py`.
"""

import functools
from typing import Any

import numpy as np

from pullback.ir.operations.derivatives import (
    CHEAP,
    LIBM,
    SERIES,
    Function,
    flat,
    in_scipy,
    scaled,
    smooth,
)
from pullback.ir.operations.special import SPECIAL


def _same(f: Any, g: Any, *_: Any) -> Any:
    return g


def _negated(f: Any, g: Any, *_: Any) -> Any:
    return f("neg", g)


def _over(f: Any, g: Any, x: Any) -> Any:
    """g / x. For vectors by way of 1 / x, which the other derivatives that divide by x share."""
    return f("mul", g, f("div", 1.0, x)) if x.size > 1 else f("div", g, x)


def _by_factor(f: Any, g: Any, y: Any, a: Any, b: Any) -> Any:
    """g * a. If y = a * (1 / s), that is g * y * s, and the reverse pass has no other use for a."""
    varies = g.value is None and g.op != "broadcast" and a.value is None
    if varies and b.size < a.size and b.op == "div" and b.args[0].number == 1:
        return f("mul", f("mul", g, y), b.args[1])
    return f("mul", g, a)


def _through_log(f: Any, g: Any, x: Any) -> Any:
    """g / x, but 0 where g is: an impossible state, log(0), has no weight and passes on none."""
    everywhere = g.value is not None or g.op == "broadcast"
    return _over(f, g, x) if everywhere or (x.positive and x.finite) else f("div_or_zero", g, x)


def _through_log1p(f: Any, g: Any, x: Any) -> Any:
    plain = g.value is not None or g.op == "broadcast" or x.positive or x.op == "square"
    return f("div" if plain else "div_or_zero", g, f("add", x, 1.0))


def _logaddexp_share(f: Any, a: Any, b: Any, exp_neg_abs: Any) -> Any:
    share = f("logistic", f("sub", a, b), exp_neg_abs)
    return share if a.finite or b.finite else f("half_if_nan", share)  # from two impossible states


def _inverse_root(f: Any, x: Any) -> Any:
    return f("div", 1.0, f("sqrt", x))


def _one_minus_square(f: Any, x: Any) -> Any:
    return f("mul", f("sub", 1.0, x), f("add", 1.0, x))


def _extreme(choose: Any, arity: int) -> Function:
    """The largest or smallest of several. As in JAX, those that tie share the adjoint equally."""

    def pullback(i: int, f: Any, g: Any, y: Any, *args: Any) -> Any:
        ties = [f("eq", arg, y) for arg in args]
        count = functools.reduce(functools.partial(f, "add"), ties)
        return f("mul", f("div", g, count), ties[i])

    pullbacks = tuple(functools.partial(pullback, i) for i in range(arity))
    return Function(lambda *args: functools.reduce(choose, args), pullbacks)


def _sign_or_one(f: Any, x: Any) -> Any:
    return f("select", f("le", 0.0, x), 1.0, -1.0)


def _pow_base(f: Any, y: Any, x: Any, p: Any) -> Any:
    return f("mul", p, f("pow", x, f("sub", p, 1.0)))


def _pow_exponent(f: Any, y: Any, x: Any, p: Any) -> Any:
    return f("mul", y, f("log", f("select", f("eq", x, 0.0), 1.0, x)))


def _over_radius(f: Any, top: Any, a: Any, b: Any) -> Any:
    """top / (a² + b²), with no square that could leave the range."""
    size = f("add", f("abs", a), f("abs", b))
    squares = f("add", *(f("square", f("div", side, size)) for side in (a, b)))
    return f("div", f("div", top, size), f("mul", squares, size))


def _max_grad_weight(a: Any, b: Any) -> Any:
    return np.where(a > b, 1.0, np.where(a == b, 0.5, 0.0))


OPERATIONS: dict[str, Function] = {
    "add": Function(np.add, (_same, _same)),
    "sub": Function(np.subtract, (_same, _negated)),
    "neg": Function(np.negative, (_negated,)),
    "mul": Function(np.multiply, (scaled(lambda f, y, a, b: b), _by_factor)),
    "div": Function(
        np.divide,
        (
            lambda f, g, y, a, b: _over(f, g, b),
            lambda f, g, y, a, b: f("neg", f("mul", _over(f, g, b), y)),
        ),
        2 * CHEAP,
    ),
    "rem": Function(
        np.fmod, (_same, scaled(lambda f, y, a, b: f("neg", f("trunc", f("div", a, b))))), SERIES
    ),
    "square": Function(np.square, (lambda f, g, y, x: f("mul", f("mul", g, x), 2.0),)),
    "sqrt": Function(np.sqrt, (lambda f, g, y, x: f("mul", _over(f, g, y), 0.5),), 3 * CHEAP),
    "cbrt": smooth(np.cbrt, lambda f, y, x: f("div", 1 / 3, f("square", y)), LIBM),
    "pow": Function(np.power, (scaled(_pow_base), scaled(_pow_exponent)), 4 * SERIES),
    "abs": smooth(np.abs, lambda f, y, x: _sign_or_one(f, x), CHEAP),
    # As in JAX, a tie shares the adjoint equally.
    "max": Function(
        np.maximum,
        (
            scaled(lambda f, y, a, b: f("max_grad_weight", a, b)),
            scaled(lambda f, y, a, b: f("max_grad_weight", b, a)),
        ),
    ),
    "min": Function(
        np.minimum,
        (
            scaled(lambda f, y, a, b: f("max_grad_weight", b, a)),
            scaled(lambda f, y, a, b: f("max_grad_weight", a, b)),
        ),
    ),
    "max3": _extreme(np.maximum, 3),
    "max4": _extreme(np.maximum, 4),
    "min3": _extreme(np.minimum, 3),
    "min4": _extreme(np.minimum, 4),
    "select": Function(
        lambda condition, yes, no: np.where(condition != 0, yes, no),
        (
            None,
            lambda f, g, y, condition, *_: f("select", condition, g, 0.0),
            lambda f, g, y, condition, *_: f("select", condition, 0.0, g),
        ),
    ),
    "to_float32": Function(lambda x: x.astype(np.float32), (_same,)),
    "detach": flat(np.positive, 1),
    "max_grad_weight": flat(_max_grad_weight, 2),
    "div_or_zero": flat(lambda a, b: np.where(a == 0, 0.0, a / b), 2),
    "half_if_nan": flat(lambda x: np.where(np.isnan(x), 0.5, x), 1),
    # (p - q) * sign. It marks a difference that needs no more rewriting.
    "tail_gap": Function(
        lambda p, q, sign: (p - q) * sign,
        (
            scaled(lambda f, y, p, q, sign: sign),
            scaled(lambda f, y, p, q, sign: f("neg", sign)),
            None,
        ),
    ),
    "clamp_index": flat(lambda index, last: np.fmin(np.fmax(index, 0), last), 2),
    "floor": flat(np.floor, 1),
    "trunc": flat(np.trunc, 1),
    "rint": flat(np.rint, 1),
    "sign": flat(np.sign, 1),
    "is_finite": flat(np.isfinite, 1),
    "lt": flat(np.less, 2),
    "le": flat(np.less_equal, 2),
    "eq": flat(np.equal, 2),
    "not": flat(np.logical_not, 1),
    "and": flat(np.logical_and, 2),
    "or": flat(np.logical_or, 2),
    "exp": smooth(np.exp, lambda f, y, x: y, SERIES),
    "expm1": smooth(np.expm1, lambda f, y, x: f("add", y, 1.0), SERIES),
    "log": Function(np.log, (lambda f, g, y, x: _through_log(f, g, x),), SERIES),
    "log1p": Function(np.log1p, (lambda f, g, y, x: _through_log1p(f, g, x),), SERIES),
    "tanh": smooth(np.tanh, lambda f, y, x: _one_minus_square(f, y), SERIES),
    # The next three take exp(-|x|) as a last operand, so that value and slope share it.
    "exp_neg_abs": flat(lambda x: np.exp(-np.abs(x)), 1),
    "softplus": Function(
        lambda x, _: np.logaddexp(x, 0.0),
        (scaled(lambda f, y, x, exp_neg_abs: f("logistic", x, exp_neg_abs)), None),
        2 * SERIES,
    ),
    "logistic": Function(
        lambda x, exp_neg_abs: np.where(x >= 0, 1.0, exp_neg_abs) / (1 + exp_neg_abs),
        # Near 1, the rounding of 1 - y must cancel that in a model's own log(1 - y).
        (scaled(lambda f, y, *_: f("mul", y, f("sub", 1.0, y))), None),
        SERIES,
    ),
    "logaddexp": Function(
        lambda a, b, _: np.logaddexp(a, b),
        (
            scaled(lambda f, y, a, b, exp_neg_abs: _logaddexp_share(f, a, b, exp_neg_abs)),
            scaled(lambda f, y, a, b, exp_neg_abs: _logaddexp_share(f, b, a, exp_neg_abs)),
            None,
        ),
        2 * SERIES,
    ),
    "xlogy": Function(
        in_scipy("xlogy"),
        (scaled(lambda f, _, x, y: f("log", y)), scaled(lambda f, _, x, y: f("div", x, y))),
        SERIES,
    ),
    "xlog1py": Function(
        in_scipy("xlog1py"),
        (
            scaled(lambda f, _, x, y: f("log1p", y)),
            scaled(lambda f, _, x, y: f("div", x, f("add", y, 1.0))),
        ),
        SERIES,
    ),
    **SPECIAL,
    "sin": smooth(np.sin, lambda f, y, x: f("cos", x), 2 * SERIES),
    "cos": smooth(np.cos, lambda f, y, x: f("neg", f("sin", x)), 2 * SERIES),
    "tan": smooth(np.tan, lambda f, y, x: f("add", f("square", y), 1.0), LIBM),
    "asin": smooth(np.arcsin, lambda f, y, x: _inverse_root(f, _one_minus_square(f, x)), LIBM),
    "acos": smooth(
        np.arccos, lambda f, y, x: f("neg", _inverse_root(f, _one_minus_square(f, x))), LIBM
    ),
    "atan": smooth(np.arctan, lambda f, y, x: f("div", 1.0, f("add", f("square", x), 1.0)), LIBM),
    "atan2": Function(
        np.arctan2,
        (
            scaled(lambda f, y, a, b: _over_radius(f, b, a, b)),
            scaled(lambda f, y, a, b: _over_radius(f, f("neg", a), a, b)),
        ),
        LIBM,
    ),
    "sinh": smooth(np.sinh, lambda f, y, x: f("cosh", x), LIBM),
    "cosh": smooth(np.cosh, lambda f, y, x: f("sinh", x), LIBM),
    "asinh": smooth(np.arcsinh, lambda f, y, x: f("div", 1.0, f("cosh", y)), LIBM),
    "acosh": smooth(np.arccosh, lambda f, y, x: f("div", 1.0, f("sinh", y)), LIBM),
    "atanh": smooth(np.arctanh, lambda f, y, x: f("div", 1.0, _one_minus_square(f, x)), LIBM),
}

COMMUTATIVE = frozenset({"add", "mul", "max", "min", "eq", "and", "or"})
TRUTH_VALUED = frozenset({"is_finite", "lt", "le", "eq", "not", "and", "or"})
