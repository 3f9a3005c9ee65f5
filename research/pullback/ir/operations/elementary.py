"""Elementwise powers, exponentials, logarithms, and trigonometric and hyperbolic functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.kernels import transcendental
from pullback.ir.kernels.values import Value, libm, where
from pullback.ir.operations.arithmetic import over
from pullback.ir.operations.derivatives import LIBM, SERIES, Function, flat, in_scipy, slopes
from pullback.ir.traits import Trait

POSITIVE_AND_FINITE = Trait.POSITIVE | Trait.KEEPS_FINITE
_BOUNDED = Trait.KEEPS_FINITE | Trait.NO_OVERFLOW


def _from_libm(
    compute: Callable[..., Any], name: str, traits: Trait, *partials: Callable[..., Any]
) -> Function:
    return Function(compute, lambda *args: libm(name, *args), slopes(*partials), traits, LIBM)


def _through_log(f: Any, g: Any, y: Any, x: Any) -> Any:
    """g / x, but 0 where g is: an impossible state, log(0), has no weight and passes on none."""
    everywhere = g.value is not None or g.op == "broadcast"
    return over(f, g, x) if everywhere or (x.positive and x.finite) else f("div_or_zero", g, x)


def _through_log1p(f: Any, g: Any, y: Any, x: Any) -> Any:
    plain = g.value is not None or g.op == "broadcast" or x.positive or x.op == "square"
    return f("div" if plain else "div_or_zero", g, f("add", x, 1.0))


def _logaddexp(a: Value, b: Value, exp_neg_abs: Value) -> Value:
    """Given `exp_neg_abs(a - b)`, which is NaN for two equal infinities."""
    gain = transcendental.softplus_from(a.constant(0.0), where(a.equals(b), 1.0, exp_neg_abs))
    return where(a < b, b, a) + gain


def _logaddexp_share(f: Any, a: Any, b: Any, exp_neg_abs: Any) -> Any:
    share = f("logistic", f("sub", a, b), exp_neg_abs)
    return share if a.finite or b.finite else f("half_if_nan", share)  # from two impossible states


def _times(logarithm: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(x.equals(0.0) & y.equals(y), 0.0, x * logarithm(y))


def _one_minus_square(f: Any, x: Any) -> Any:
    return f("mul", f("sub", 1.0, x), f("add", 1.0, x))


def _asin_slope(f: Any, y: Any, x: Any) -> Any:
    return f("div", 1.0, f("sqrt", _one_minus_square(f, x)))


def _over_radius(f: Any, top: Any, a: Any, b: Any) -> Any:
    """top / (a² + b²), with no square that could leave the range."""
    size = f("add", f("abs", a), f("abs", b))
    squares = f("add", *(f("square", f("div", side, size)) for side in (a, b)))
    return f("div", f("div", top, size), f("mul", squares, size))


ELEMENTARY: dict[str, Function] = {
    "pow": Function(
        np.power,
        transcendental.power,
        slopes(
            lambda f, y, x, p: f("mul", p, f("pow", x, f("sub", p, 1.0))),
            lambda f, y, x, p: f("mul", y, f("log", f("select", f("eq", x, 0.0), 1.0, x))),
        ),
        Trait.NONE,
        4 * SERIES,
    ),
    "cbrt": _from_libm(
        np.cbrt, "cbrt", Trait.KEEPS_FINITE, lambda f, y, x: f("div", 1 / 3, f("square", y))
    ),
    "exp": Function(
        np.exp, transcendental.exp, slopes(lambda f, y, x: y), POSITIVE_AND_FINITE, SERIES
    ),
    "expm1": Function(
        np.expm1,
        transcendental.expm1,
        slopes(lambda f, y, x: f("add", y, 1.0)),
        Trait.KEEPS_FINITE,
        SERIES,
    ),
    "log": Function(np.log, transcendental.log, (_through_log,), Trait.FINITE_ON_POSITIVE, SERIES),
    "log1p": Function(
        np.log1p, transcendental.log1p, (_through_log1p,), Trait.FINITE_ON_POSITIVE, SERIES
    ),
    "xlogy": Function(
        in_scipy("xlogy"),
        _times(transcendental.log),
        slopes(lambda f, _, x, y: f("log", y), lambda f, _, x, y: f("div", x, y)),
        Trait.FINITE_ON_POSITIVE,
        SERIES,
    ),
    "xlog1py": Function(
        in_scipy("xlog1py"),
        _times(transcendental.log1p),
        slopes(lambda f, _, x, y: f("log1p", y), lambda f, _, x, y: f("div", x, f("add", y, 1.0))),
        Trait.FINITE_ON_POSITIVE,
        SERIES,
    ),
    # The three after this one take it as a last operand, so that value and slope share it.
    "exp_neg_abs": Function(
        lambda x: np.exp(-np.abs(x)), transcendental.exp_neg_abs, flat(1), POSITIVE_AND_FINITE
    ),
    "softplus": Function(
        lambda x, _: np.logaddexp(x, 0.0),
        transcendental.softplus_from,
        slopes(lambda f, y, x, exp_neg_abs: f("logistic", x, exp_neg_abs), None),
        POSITIVE_AND_FINITE,
        2 * SERIES,
    ),
    "logistic": Function(
        lambda x, exp_neg_abs: np.where(x >= 0, 1.0, exp_neg_abs) / (1 + exp_neg_abs),
        transcendental.logistic_from,
        # Near 1, the rounding of 1 - y must cancel that in a model's own log(1 - y).
        slopes(lambda f, y, *_: f("mul", y, f("sub", 1.0, y)), None),
        POSITIVE_AND_FINITE | Trait.SYMMETRIC_CDF,
        SERIES,
        complement=lambda f, x, exp_neg_abs: f("logistic", f("neg", x), exp_neg_abs),
        logarithm=lambda f, x, exp_neg_abs: f("neg", f("softplus", f("neg", x), exp_neg_abs)),
    ),
    "logaddexp": Function(
        lambda a, b, _: np.logaddexp(a, b),
        _logaddexp,
        slopes(
            lambda f, y, a, b, exp_neg_abs: _logaddexp_share(f, a, b, exp_neg_abs),
            lambda f, y, a, b, exp_neg_abs: _logaddexp_share(f, b, a, exp_neg_abs),
            None,
        ),
        Trait.KEEPS_FINITE,
        2 * SERIES,
    ),
    "sin": Function(
        np.sin, transcendental.sin, slopes(lambda f, y, x: f("cos", x)), _BOUNDED, 2 * SERIES
    ),
    "cos": Function(
        np.cos,
        transcendental.cos,
        slopes(lambda f, y, x: f("neg", f("sin", x))),
        _BOUNDED,
        2 * SERIES,
    ),
    "tan": _from_libm(
        np.tan, "tan", Trait.KEEPS_FINITE, lambda f, y, x: f("add", f("square", y), 1.0)
    ),
    "asin": _from_libm(np.arcsin, "asin", Trait.NONE, _asin_slope),
    "acos": _from_libm(
        np.arccos, "acos", Trait.NONE, lambda f, y, x: f("neg", _asin_slope(f, y, x))
    ),
    "atan": _from_libm(
        np.arctan, "atan", _BOUNDED, lambda f, y, x: f("div", 1.0, f("add", f("square", x), 1.0))
    ),
    "atan2": _from_libm(
        np.arctan2,
        "atan2",
        _BOUNDED,
        lambda f, y, a, b: _over_radius(f, b, a, b),
        lambda f, y, a, b: _over_radius(f, f("neg", a), a, b),
    ),
    "sinh": _from_libm(np.sinh, "sinh", Trait.KEEPS_FINITE, lambda f, y, x: f("cosh", x)),
    "cosh": _from_libm(np.cosh, "cosh", POSITIVE_AND_FINITE, lambda f, y, x: f("sinh", x)),
    "tanh": Function(
        np.tanh,
        transcendental.tanh,
        slopes(lambda f, y, x: _one_minus_square(f, y)),
        _BOUNDED,
        SERIES,
    ),
    "asinh": _from_libm(
        np.arcsinh, "asinh", Trait.KEEPS_FINITE, lambda f, y, x: f("div", 1.0, f("cosh", y))
    ),
    "acosh": _from_libm(
        np.arccosh, "acosh", Trait.NONE, lambda f, y, x: f("div", 1.0, f("sinh", y))
    ),
    "atanh": _from_libm(
        np.arctanh, "atanh", Trait.NONE, lambda f, y, x: f("div", 1.0, _one_minus_square(f, x))
    ),
}
