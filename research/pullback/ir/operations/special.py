"""Elementwise gamma, beta and Bessel functions, and differences of them that do not cancel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.kernels import from_scipy, special
from pullback.ir.operations.derivatives import LIBM, SERIES, Function, flat, in_scipy, slopes
from pullback.ir.traits import Trait


def calls_scipy(name: str, traits: Trait, slope: Callable[..., Any]) -> Function:
    """A function of one operand whose machine code is a call of SciPy's."""
    return Function(
        in_scipy(name), lambda x: from_scipy.call(name, x), slopes(slope), traits, LIBM, (name,)
    )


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


def _i0e_slope(f: Any, y: Any, x: Any) -> Any:
    return f("sub", f("i1e", x), f("mul", f("sign", x), y))


def _i1e_slope(f: Any, y: Any, x: Any) -> Any:
    slope = f("sub", f("i0e", x), f("add", f("mul", f("sign", x), y), f("div", y, x)))
    return f("select", f("lt", f("abs", x), 1e-100), 0.5, slope)


SPECIAL: dict[str, Function] = {
    "lgamma": Function(
        in_scipy("gammaln"),
        special.lgamma,
        slopes(lambda f, y, x: f("digamma", x)),
        Trait.FINITE_ON_POSITIVE,
        4 * SERIES,
    ),
    "digamma": Function(
        in_scipy("digamma"),
        special.digamma,
        slopes(lambda f, y, x: f("trigamma", x)),
        Trait.FINITE_ON_POSITIVE,
        4 * SERIES,
    ),
    "trigamma": Function(  # only ever a derivative
        lambda x: in_scipy("polygamma")(1, x),
        special.trigamma,
        flat(1),
        Trait.POSITIVE | Trait.FINITE_ON_POSITIVE,
    ),
    "betaln": Function(
        in_scipy("betaln"),
        special.betaln,
        slopes(
            lambda f, y, a, b: f("neg", _digamma_rise(f, a, b)),
            lambda f, y, a, b: f("neg", _digamma_rise(f, b, a)),
        ),
        Trait.NONE,
        LIBM,
    ),
    # The next three are F(a + k) - F(a). They are given it as computed plainly, and replace it by a
    # series where it has cancelled. The first is given a + k too, for its derivatives to share.
    "lgamma_gap": Function(
        lambda rough, end, a, k: _lgamma_gap(rough, a, k),
        special.lgamma_gap,
        slopes(None, None, _lgamma_gap_by_start, lambda f, y, rough, end, a, k: f("digamma", end)),
        Trait.NONE,
    ),
    "digamma_gap": Function(_digamma_gap, special.digamma_gap, flat(3), Trait.NONE),
    "betaln_gap": Function(
        _betaln_gap,
        special.betaln_gap,
        slopes(
            None,
            lambda f, y, _, a, b, j, k: _betaln_gap_by_start(f, a, b, j, k),
            lambda f, y, _, a, b, j, k: _betaln_gap_by_start(f, b, a, k, j),
            lambda f, y, _, a, b, j, k: _betaln_gap_by_step(f, a, b, j, k),
            lambda f, y, _, a, b, j, k: _betaln_gap_by_step(f, b, a, k, j),
        ),
        Trait.NONE,
    ),
    "i0e": calls_scipy("i0e", Trait.POSITIVE | Trait.KEEPS_FINITE, _i0e_slope),
    "i1e": calls_scipy("i1e", Trait.KEEPS_FINITE, _i1e_slope),
}
