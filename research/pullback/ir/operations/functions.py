"""The elementwise operations: their meaning in NumPy, their partial derivatives and their cost.

To add one, add a row here and its machine code to `kernels/elementwise.py`, and map a JAX
primitive to it in `lowering/arithmetic.py`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# A rule takes (f, g, y, *args) and gives one operand's adjoint, where y is the result, g its
# adjoint, and f("mul", a, 2.0) builds a node. None stands for a derivative of zero.
Pullback = Callable[..., Any] | None

CHEAP, SERIES, LIBM = 1, 6, 60  # the relative cost per element, forward and backward together


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    pullbacks: tuple[Pullback, ...]
    cost: int = CHEAP


def _scipy(name: str) -> Callable[..., Any]:
    def compute(*args: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return compute


def _smooth(compute: Callable[..., Any], slope: Callable[..., Any], cost: int) -> Function:
    """A function of one operand whose derivative is `slope(f, y, x)`."""
    return Function(compute, (lambda f, g, y, x: f("mul", g, slope(f, y, x)),), cost)


def _flat(compute: Callable[..., Any], arity: int) -> Function:
    return Function(compute, (None,) * arity)


def _same(f: Any, g: Any, *_: Any) -> Any:
    return g


def _negated(f: Any, g: Any, *_: Any) -> Any:
    return f("neg", g)


def _scaled(slope: Callable[..., Any]) -> Pullback:
    return lambda f, g, *rest: f("mul", g, slope(f, *rest))


def _over(f: Any, g: Any, x: Any) -> Any:
    """g / x. For vectors by way of 1 / x, which the other derivatives that divide by x share."""
    return f("mul", g, f("div", 1.0, x)) if x.size > 1 else f("div", g, x)


def _inverse_root(f: Any, x: Any) -> Any:
    return f("div", 1.0, f("sqrt", x))


def _one_minus_square(f: Any, x: Any) -> Any:
    return f("mul", f("sub", 1.0, x), f("add", 1.0, x))


def _bell(f: Any, x: Any, height: float) -> Any:
    return f("mul", f("exp", f("neg", f("square", x))), height)


def _log_ndtr_slope(x: Any, _: Any) -> Any:
    return math.sqrt(2 / math.pi) / _scipy("erfcx")(x * -math.sqrt(0.5))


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


def _digamma_gap(f: Any, a: Any, b: Any) -> Any:
    return f("sub", f("digamma", a), f("digamma", f("add", a, b)))


def _over_radius(f: Any, top: Any, a: Any, b: Any) -> Any:
    return f("div", top, f("add", f("square", a), f("square", b)))


def _max_grad_weight(a: Any, b: Any) -> Any:
    return np.where(a > b, 1.0, np.where(a == b, 0.5, 0.0))


_ERF_HEIGHT = 2 / math.sqrt(math.pi)

OPERATIONS: dict[str, Function] = {
    "add": Function(np.add, (_same, _same)),
    "sub": Function(np.subtract, (_same, _negated)),
    "neg": Function(np.negative, (_negated,)),
    "mul": Function(np.multiply, (_scaled(lambda f, y, a, b: b), _scaled(lambda f, y, a, b: a))),
    "div": Function(
        np.divide,
        (
            lambda f, g, y, a, b: _over(f, g, b),
            lambda f, g, y, a, b: f("neg", f("mul", _over(f, g, b), y)),
        ),
        2 * CHEAP,
    ),
    "rem": Function(
        np.fmod, (_same, _scaled(lambda f, y, a, b: f("neg", f("trunc", f("div", a, b))))), LIBM
    ),
    "square": _smooth(np.square, lambda f, y, x: f("mul", x, 2.0), CHEAP),
    "sqrt": Function(np.sqrt, (lambda f, g, y, x: f("mul", _over(f, g, y), 0.5),), 3 * CHEAP),
    "cbrt": _smooth(np.cbrt, lambda f, y, x: f("div", 1 / 3, f("square", y)), LIBM),
    "pow": Function(np.power, (_scaled(_pow_base), _scaled(_pow_exponent)), LIBM),
    "abs": _smooth(np.abs, lambda f, y, x: _sign_or_one(f, x), CHEAP),
    # As in JAX, a tie shares the adjoint equally.
    "max": Function(
        np.maximum,
        (
            _scaled(lambda f, y, a, b: f("max_grad_weight", a, b)),
            _scaled(lambda f, y, a, b: f("max_grad_weight", b, a)),
        ),
    ),
    "min": Function(
        np.minimum,
        (
            _scaled(lambda f, y, a, b: f("max_grad_weight", b, a)),
            _scaled(lambda f, y, a, b: f("max_grad_weight", a, b)),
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
    "detach": _flat(np.positive, 1),
    "max_grad_weight": _flat(_max_grad_weight, 2),
    "clamp_index": _flat(lambda index, last: np.fmin(np.fmax(index, 0), last), 2),
    "floor": _flat(np.floor, 1),
    "trunc": _flat(np.trunc, 1),
    "rint": _flat(np.rint, 1),
    "sign": _flat(np.sign, 1),
    "is_finite": _flat(np.isfinite, 1),
    "lt": _flat(np.less, 2),
    "le": _flat(np.less_equal, 2),
    "eq": _flat(np.equal, 2),
    "not": _flat(np.logical_not, 1),
    "and": _flat(np.logical_and, 2),
    "or": _flat(np.logical_or, 2),
    "exp": _smooth(np.exp, lambda f, y, x: y, SERIES),
    "expm1": _smooth(np.expm1, lambda f, y, x: f("add", y, 1.0), SERIES),
    "log": Function(np.log, (lambda f, g, y, x: _over(f, g, x),), SERIES),
    "log1p": Function(np.log1p, (lambda f, g, y, x: f("div", g, f("add", x, 1.0)),), SERIES),
    "tanh": _smooth(np.tanh, lambda f, y, x: _one_minus_square(f, y), SERIES),
    # The next three take exp(-|x|) as a last operand, so that value and slope share it.
    "exp_neg_abs": _flat(lambda x: np.exp(-np.abs(x)), 1),
    "softplus": Function(
        lambda x, _: np.logaddexp(x, 0.0),
        (_scaled(lambda f, y, x, exp_neg_abs: f("logistic", x, exp_neg_abs)), None),
        2 * SERIES,
    ),
    "logistic": Function(
        lambda x, exp_neg_abs: np.where(x >= 0, 1.0, exp_neg_abs) / (1 + exp_neg_abs),
        (_scaled(lambda f, y, *_: f("mul", y, f("sub", 1.0, y))), None),
        SERIES,
    ),
    "logaddexp": Function(
        lambda a, b, _: np.logaddexp(a, b),
        (
            _scaled(lambda f, y, a, b, exp_neg_abs: f("logistic", f("sub", a, b), exp_neg_abs)),
            _scaled(lambda f, y, a, b, exp_neg_abs: f("logistic", f("sub", b, a), exp_neg_abs)),
            None,
        ),
        2 * SERIES,
    ),
    "xlogy": Function(
        _scipy("xlogy"),
        (_scaled(lambda f, _, x, y: f("log", y)), _scaled(lambda f, _, x, y: f("div", x, y))),
        SERIES,
    ),
    "xlog1py": Function(
        _scipy("xlog1py"),
        (
            _scaled(lambda f, _, x, y: f("log1p", y)),
            _scaled(lambda f, _, x, y: f("div", x, f("add", y, 1.0))),
        ),
        SERIES,
    ),
    "lgamma": _smooth(_scipy("gammaln"), lambda f, y, x: f("digamma", x), 4 * SERIES),
    "digamma": _smooth(_scipy("digamma"), lambda f, y, x: f("trigamma", x), 4 * SERIES),
    "trigamma": _flat(lambda x: _scipy("polygamma")(1, x), 1),  # only ever a derivative
    "betaln": Function(
        _scipy("betaln"),
        (
            _scaled(lambda f, y, a, b: _digamma_gap(f, a, b)),
            _scaled(lambda f, y, a, b: _digamma_gap(f, b, a)),
        ),
        LIBM,
    ),
    "log_ndtr": _smooth(_scipy("log_ndtr"), lambda f, y, x: f("log_ndtr_slope", x, y), LIBM),
    "log_ndtr_slope": _flat(_log_ndtr_slope, 2),  # only ever a derivative, of x and log_ndtr(x)
    "erf": _smooth(_scipy("erf"), lambda f, y, x: _bell(f, x, _ERF_HEIGHT), LIBM),
    "erfc": _smooth(_scipy("erfc"), lambda f, y, x: _bell(f, x, -_ERF_HEIGHT), LIBM),
    "sin": _smooth(np.sin, lambda f, y, x: f("cos", x), LIBM),
    "cos": _smooth(np.cos, lambda f, y, x: f("neg", f("sin", x)), LIBM),
    "tan": _smooth(np.tan, lambda f, y, x: f("add", f("square", y), 1.0), LIBM),
    "asin": _smooth(np.arcsin, lambda f, y, x: _inverse_root(f, _one_minus_square(f, x)), LIBM),
    "acos": _smooth(
        np.arccos, lambda f, y, x: f("neg", _inverse_root(f, _one_minus_square(f, x))), LIBM
    ),
    "atan": _smooth(np.arctan, lambda f, y, x: _over_radius(f, 1.0, x, 1.0), LIBM),
    "atan2": Function(
        np.arctan2,
        (
            _scaled(lambda f, y, a, b: _over_radius(f, b, a, b)),
            _scaled(lambda f, y, a, b: _over_radius(f, f("neg", a), a, b)),
        ),
        LIBM,
    ),
    "sinh": _smooth(np.sinh, lambda f, y, x: f("cosh", x), LIBM),
    "cosh": _smooth(np.cosh, lambda f, y, x: f("sinh", x), LIBM),
    "asinh": _smooth(np.arcsinh, lambda f, y, x: f("div", 1.0, f("cosh", y)), LIBM),
    "acosh": _smooth(np.arccosh, lambda f, y, x: f("div", 1.0, f("sinh", y)), LIBM),
    "atanh": _smooth(np.arctanh, lambda f, y, x: f("div", 1.0, _one_minus_square(f, x)), LIBM),
}

COMMUTATIVE = frozenset({"add", "mul", "max", "min", "eq", "and", "or"})
TRUTH_VALUED = frozenset({"is_finite", "lt", "le", "eq", "not", "and", "or"})
