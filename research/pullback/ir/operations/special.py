"""The special functions among the elementwise operations. See `functions.py`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.operations.derivatives import (
    LIBM,
    SERIES,
    Function,
    flat,
    in_scipy,
    scaled,
    smooth,
)

_ERF_HEIGHT = 2 / math.sqrt(math.pi)
_NORMAL_HEIGHT = 1 / math.sqrt(2 * math.pi)


def _bell(f: Any, x: Any, rate: float, height: float) -> Any:
    return f("mul", f("exp", f("mul", f("square", x), rate)), height)


def _log_ndtr_slope(x: Any, _: Any) -> Any:
    return math.sqrt(2 / math.pi) / in_scipy("erfcx")(x * -math.sqrt(0.5))


def _cancels(a: Any, k: Any) -> Any:
    return (a > 256) & (np.abs(k) < a / 2)


def _lgamma_series(a: Any, k: Any) -> Any:
    def tail(x: Any) -> Any:
        return (1 / 12 - (1 / 360 - 1 / 1260 / x / x) / x / x) / x

    return (a - 0.5) * np.log1p(k / a) + k * (np.log(a + k) - 1) + (tail(a + k) - tail(a))


def _lgamma_gap(rough: Any, a: Any, k: Any) -> Any:
    return np.where(_cancels(a, k), _lgamma_series(a, k), rough)


def _digamma_gap(rough: Any, a: Any, k: Any) -> Any:
    def tail(x: Any) -> Any:
        return (1 / 12 - (1 / 120 - 1 / 252 / x / x) / x / x) / x / x

    series = np.log1p(k / a) + k / a / (a + k) / 2 + (tail(a) - tail(a + k))
    return np.where(_cancels(a, k), series, rough)


def _betaln_gap(rough: Any, a: Any, b: Any, j: Any, k: Any) -> Any:
    series = _lgamma_series(a, j) + _lgamma_series(b, k) - _lgamma_series(a + b, j + k)
    return np.where(_cancels(a, j) & _cancels(b, k), series, rough)


def _digamma_rise(f: Any, a: Any, k: Any, end: Any = None) -> Any:
    """digamma(a + k) - digamma(a). `end` is a + k, if there is a node for it."""
    rough = f("sub", f("digamma", end or f("add", a, k)), f("digamma", a))
    return f("digamma_gap", rough, a, k)


def _lgamma_gap_by_start(f: Any, y: Any, rough: Any, end: Any, a: Any, k: Any) -> Any:
    return _digamma_rise(f, a, k, end)


def _betaln_gap_by_start(f: Any, a: Any, b: Any, j: Any, k: Any) -> Any:
    return f("sub", _digamma_rise(f, a, j), _digamma_rise(f, f("add", a, b), f("add", j, k)))


def _betaln_gap_by_step(f: Any, a: Any, b: Any, j: Any, k: Any) -> Any:
    return f("neg", _digamma_rise(f, f("add", a, j), f("add", b, k)))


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


def _incomplete_gamma(name: str, sign: float) -> Function:
    by_shape = scaled(lambda f, y, a, x: f("mul", f("gammainc_by_shape", a, x), sign))
    by_limit = scaled(lambda f, y, a, x: f("mul", _gamma_density(f, a, x), sign))
    return Function(in_scipy(name), (by_shape, by_limit), 4 * LIBM)


def _beta_density(f: Any, y: Any, a: Any, b: Any, x: Any) -> Any:
    left, right = f("xlogy", f("sub", a, 1.0), x), f("xlog1py", f("sub", b, 1.0), f("neg", x))
    return f("exp", f("sub", f("add", left, right), f("betaln", a, b)))


def _i0e_slope(f: Any, y: Any, x: Any) -> Any:
    return f("sub", f("i1e", x), f("mul", f("sign", x), y))


def _i1e_slope(f: Any, y: Any, x: Any) -> Any:
    slope = f("sub", f("i0e", x), f("add", f("mul", f("sign", x), y), f("div", y, x)))
    return f("select", f("lt", f("abs", x), 1e-100), 0.5, slope)


SPECIAL: dict[str, Function] = {
    "lgamma": smooth(in_scipy("gammaln"), lambda f, y, x: f("digamma", x), 4 * SERIES),
    "digamma": smooth(in_scipy("digamma"), lambda f, y, x: f("trigamma", x), 4 * SERIES),
    "trigamma": flat(lambda x: in_scipy("polygamma")(1, x), 1),  # only ever a derivative
    "betaln": Function(
        in_scipy("betaln"),
        (
            scaled(lambda f, y, a, b: f("neg", _digamma_rise(f, a, b))),
            scaled(lambda f, y, a, b: f("neg", _digamma_rise(f, b, a))),
        ),
        LIBM,
    ),
    # The next three are F(a + k) - F(a). They are given it as computed plainly, and replace it by a
    # series where it has cancelled. The first is given a + k too, for its derivatives to share.
    "lgamma_gap": Function(
        lambda rough, end, a, k: _lgamma_gap(rough, a, k),
        (
            None,
            None,
            scaled(_lgamma_gap_by_start),
            scaled(lambda f, y, rough, end, a, k: f("digamma", end)),
        ),
    ),
    "digamma_gap": flat(_digamma_gap, 3),  # only ever a derivative
    "betaln_gap": Function(
        _betaln_gap,
        (
            None,
            scaled(lambda f, y, _, a, b, j, k: _betaln_gap_by_start(f, a, b, j, k)),
            scaled(lambda f, y, _, a, b, j, k: _betaln_gap_by_start(f, b, a, k, j)),
            scaled(lambda f, y, _, a, b, j, k: _betaln_gap_by_step(f, a, b, j, k)),
            scaled(lambda f, y, _, a, b, j, k: _betaln_gap_by_step(f, b, a, k, j)),
        ),
    ),
    "gammainc": _incomplete_gamma("gammainc", 1.0),
    "gammaincc": _incomplete_gamma("gammaincc", -1.0),
    "gammainc_by_shape": flat(_gammainc_by_shape, 2),  # only ever a derivative
    "betainc": Function(
        in_scipy("betainc"),
        (
            scaled(lambda f, y, a, b, x: f("betainc_by_shape", a, b, x, f("sub", 1.0, x))),
            scaled(
                lambda f, y, a, b, x: f("neg", f("betainc_by_shape", b, a, f("sub", 1.0, x), x))
            ),
            scaled(_beta_density),
        ),
        4 * LIBM,
    ),
    "betainc_by_shape": flat(_betainc_by_shape, 4),  # only ever a derivative
    "erf": smooth(in_scipy("erf"), lambda f, y, x: _bell(f, x, -1.0, _ERF_HEIGHT), 3 * SERIES),
    "erfc": smooth(in_scipy("erfc"), lambda f, y, x: _bell(f, x, -1.0, -_ERF_HEIGHT), 3 * SERIES),
    "erfinv": smooth(in_scipy("erfinv"), lambda f, y, x: _bell(f, y, 1.0, 1 / _ERF_HEIGHT), LIBM),
    "ndtr": smooth(in_scipy("ndtr"), lambda f, y, x: _bell(f, x, -0.5, _NORMAL_HEIGHT), 3 * SERIES),
    "ndtri": smooth(in_scipy("ndtri"), lambda f, y, x: _bell(f, y, 0.5, 1 / _NORMAL_HEIGHT), LIBM),
    "log_ndtr": smooth(in_scipy("log_ndtr"), lambda f, y, x: f("log_ndtr_slope", x, y), 3 * SERIES),
    "log_ndtr_slope": flat(_log_ndtr_slope, 2),  # only ever a derivative, of x and log_ndtr(x)
    "laplace_cdf": smooth(
        lambda x: np.where(x < 0, np.exp(x) / 2, 1 - np.exp(-x) / 2),
        lambda f, y, x: f("mul", f("exp_neg_abs", x), 0.5),
        SERIES,
    ),
    "cauchy_cdf": smooth(
        lambda x: np.arctan2(1, -x) / math.pi,
        lambda f, y, x: f("div", 1 / math.pi, f("add", f("square", x), 1.0)),
        LIBM,
    ),
    "i0e": smooth(in_scipy("i0e"), _i0e_slope, LIBM),
    "i1e": smooth(in_scipy("i1e"), _i1e_slope, LIBM),
}
