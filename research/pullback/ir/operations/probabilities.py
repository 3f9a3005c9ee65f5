"""Elementwise distribution functions, their inverses, and what keeps the digits of their tails."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.kernels import from_scipy, incomplete_beta, incomplete_gamma, normal
from pullback.ir.kernels.transcendental import exp_neg_abs, log, log1p
from pullback.ir.kernels.values import Value, libm, patched, where
from pullback.ir.operations.derivatives import LIBM, SERIES, Function, flat, in_scipy, slopes
from pullback.ir.operations.elementary import POSITIVE_AND_FINITE
from pullback.ir.operations.special import calls_scipy
from pullback.ir.traits import Trait

_ERF_HEIGHT = 2 / math.sqrt(math.pi)
_NORMAL_HEIGHT = 1 / math.sqrt(2 * math.pi)
_SYMMETRIC = POSITIVE_AND_FINITE | Trait.SYMMETRIC_CDF
_NEAR_END = 1e-3  # closer to 1 than this, the limit of `betainc` is taken from its distance to 1


def _bell(f: Any, x: Any, rate: float, height: float) -> Any:
    return f("mul", f("exp", f("mul", f("square", x), rate)), height)


def _log_ndtr_slope(x: Any, _: Any) -> Any:
    return math.sqrt(2 / math.pi) / in_scipy("erfcx")(x * -math.sqrt(0.5))


def _laplace_cdf(x: Value) -> Value:
    tail = 0.5 * exp_neg_abs(x)
    return where(x < 0.0, tail, 1.0 - tail)


def _log_laplace_cdf(f: Any, x: Any) -> Any:
    below = f("le", x, 0.0)
    near = f("log1p", f("mul", f("exp", f("neg", f("select", below, 0.0, x))), -0.5))
    return f("select", below, f("sub", x, math.log(2)), near)


def _gamma_density(f: Any, a: Any, x: Any) -> Any:
    return f("exp", f("sub", f("sub", f("xlogy", f("sub", a, 1.0), x), x), f("lgamma", a)))


def _by_shape(tail: Callable[[Any], Any], upper: Any, a: Any) -> Any:
    """By central differences of eighth order, of the logarithm of the smaller tail."""
    step, size = np.minimum(a, np.sqrt(a)) / 64, tail(a)
    weights = enumerate([4 / 5, -1 / 5, 4 / 105, -1 / 280], 1)
    slope = sum(w * np.log(tail(a + i * step) / tail(a - i * step)) for i, w in weights) / step
    return np.where(size < 1e-290, 0.0, np.where(upper, -size, size) * slope)


def _gammainc_by_shape(a: Any, x: Any) -> Any:
    def tail(shape: Any) -> Any:
        return np.where(x > a, in_scipy("gammaincc")(shape, x), in_scipy("gammainc")(shape, x))

    return _by_shape(tail, x > a, a)


def _betainc_by_shape(a: Any, b: Any, x: Any, rest: Any) -> Any:
    upper, below, above = x * b > rest * a, in_scipy("betainc"), in_scipy("betaincc")

    def tail(shape: Any) -> Any:
        near = np.where(upper, above(shape, b, x), below(shape, b, x))
        far = np.where(upper, below(b, shape, rest), above(b, shape, rest))
        return np.where(x < rest, near, far)

    return _by_shape(tail, upper, a)


def _incomplete_gamma(name: str, other: str, sign: float) -> Function:
    return Function(
        in_scipy(name),
        lambda a, x: incomplete_gamma.tail(name, a, x),
        slopes(
            lambda f, y, a, x: f("mul", f("gammainc_by_shape", a, x), sign),
            lambda f, y, a, x: f("mul", _gamma_density(f, a, x), sign),
        ),
        Trait.NONE,
        4 * LIBM,
        (name,),
        complement=lambda f, a, x: f(other, a, x),
    )


def _betainc(a: Any, b: Any, x: Any, rest: Any) -> Any:
    from_end = in_scipy("betaincc")(b, a, rest)
    return np.where(rest < _NEAR_END, from_end, in_scipy("betainc")(a, b, x))


def _betainc_code(a: Value, b: Value, x: Value, rest: Value) -> Value:
    usual = from_scipy.call("betainc", a, b, x)
    return patched(usual, rest < _NEAR_END, lambda: from_scipy.call("betaincc", b, a, rest))


def _beta_density(f: Any, a: Any, b: Any, x: Any, rest: Any) -> Any:
    def log_power(shape: Any, base: Any, other: Any) -> Any:
        power = f("sub", shape, 1.0)
        near_one = f("xlog1py", power, f("neg", other))
        return f("select", f("lt", base, 0.5), f("xlogy", power, base), near_one)

    powers = f("add", log_power(a, x, rest), log_power(b, rest, x))
    return f("exp", f("sub", powers, f("betaln", a, b)))


def _by_smaller(adjoint: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """The rules for two last operands that add up to 1, given the adjoint of the first of them.

    That is `adjoint(f, g, *args)`. All of it goes through the smaller of the two, since the
    derivatives of the larger may cancel.
    """

    def by_first(f: Any, g: Any, y: Any, *args: Any) -> Any:
        return f("select", f("lt", args[-2], 0.5), adjoint(f, g, *args), 0.0)

    def by_second(f: Any, g: Any, y: Any, *args: Any) -> Any:
        return f("neg", f("select", f("lt", args[-2], 0.5), 0.0, adjoint(f, g, *args)))

    return by_first, by_second


PROBABILITIES: dict[str, Function] = {
    "erf": Function(
        in_scipy("erf"),
        normal.erf,
        slopes(lambda f, y, x: _bell(f, x, -1.0, _ERF_HEIGHT)),
        Trait.KEEPS_FINITE,
        3 * SERIES,
        complement=lambda f, x: f("erfc", x),
    ),
    "erfc": Function(
        in_scipy("erfc"),
        normal.erfc,
        slopes(lambda f, y, x: _bell(f, x, -1.0, -_ERF_HEIGHT)),
        POSITIVE_AND_FINITE,
        3 * SERIES,
    ),
    "erfinv": calls_scipy("erfinv", Trait.NONE, lambda f, y, x: _bell(f, y, 1.0, 1 / _ERF_HEIGHT)),
    "ndtr": Function(
        in_scipy("ndtr"),
        normal.ndtr,
        slopes(lambda f, y, x: _bell(f, x, -0.5, _NORMAL_HEIGHT)),
        _SYMMETRIC,
        3 * SERIES,
        complement=lambda f, x: f("ndtr", f("neg", x)),
        logarithm=lambda f, x: f("log_ndtr", x),
    ),
    "ndtri": calls_scipy("ndtri", Trait.NONE, lambda f, y, x: _bell(f, y, 0.5, 1 / _NORMAL_HEIGHT)),
    "log_ndtr": Function(
        in_scipy("log_ndtr"),
        normal.log_ndtr,
        slopes(lambda f, y, x: f("log_ndtr_slope", x, y)),
        Trait.KEEPS_FINITE,
        3 * SERIES,
    ),
    # Only ever a derivative. Its operands are x and log_ndtr(x).
    "log_ndtr_slope": Function(
        _log_ndtr_slope, normal.log_ndtr_slope, flat(2), POSITIVE_AND_FINITE
    ),
    "laplace_cdf": Function(
        lambda x: np.where(x < 0, np.exp(x) / 2, 1 - np.exp(-x) / 2),
        _laplace_cdf,
        slopes(lambda f, y, x: f("mul", f("exp_neg_abs", x), 0.5)),
        _SYMMETRIC,
        SERIES,
        complement=lambda f, x: f("laplace_cdf", f("neg", x)),
        logarithm=_log_laplace_cdf,
    ),
    "cauchy_cdf": Function(
        lambda x: np.arctan2(1, -x) / math.pi,
        lambda x: libm("atan2", x.constant(1.0), -x) * (1 / math.pi),
        slopes(lambda f, y, x: f("div", 1 / math.pi, f("add", f("square", x), 1.0))),
        _SYMMETRIC,
        LIBM,
        complement=lambda f, x: f("cauchy_cdf", f("neg", x)),
    ),
    "gammainc": _incomplete_gamma("gammainc", "gammaincc", 1.0),
    "gammaincc": _incomplete_gamma("gammaincc", "gammainc", -1.0),
    "gammainc_by_shape": Function(  # only ever a derivative
        _gammainc_by_shape, incomplete_gamma.by_shape, flat(2), Trait.NONE
    ),
    # The last two operands are x and 1 - x, so that either can be tiny and keep its digits.
    "betainc": Function(
        _betainc,
        _betainc_code,
        (
            *slopes(
                lambda f, y, a, b, x, rest: f("betainc_by_shape", a, b, x, rest),
                lambda f, y, a, b, x, rest: f("neg", f("betainc_by_shape", b, a, rest, x)),
            ),
            *_by_smaller(lambda f, g, *args: f("mul", g, _beta_density(f, *args))),
        ),
        Trait.NONE,
        4 * LIBM,
        ("betainc", "betaincc"),
        complement=lambda f, a, b, x, rest: f("betainc", b, a, rest, x),
    ),
    "betainc_by_shape": Function(  # only ever a derivative
        _betainc_by_shape, incomplete_beta.by_shape, flat(4), Trait.NONE
    ),
    # log(p), from the operands 1 - p and p.
    "log_probability": Function(
        lambda rest, p: np.where(rest < 0.5, np.log1p(-rest), np.log(p)),
        lambda rest, p: where(rest < 0.5, log1p(-rest), log(p)),
        _by_smaller(lambda f, g, rest, p: f("neg", f("div_or_zero", g, p))),
        Trait.FINITE_ON_POSITIVE,
        2 * SERIES,
    ),
    # (p - q) * sign. It marks a difference that needs no more rewriting.
    "tail_gap": Function(
        lambda p, q, sign: (p - q) * sign,
        lambda p, q, sign: (p - q) * sign,
        slopes(lambda f, y, p, q, sign: sign, lambda f, y, p, q, sign: f("neg", sign), None),
        Trait.KEEPS_FINITE,
    ),
}
