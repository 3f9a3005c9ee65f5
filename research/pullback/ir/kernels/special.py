"""Gamma functions, from their asymptotic series (DLMF 5.11 and 5.15)."""

import math

from pullback.ir.kernels.transcendental import log, log1p, polynomial
from pullback.ir.kernels.values import Value, libm, patched, where

_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
_LARGE = 8  # from here on the series are good to 1e-16
_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def _stirling_tail(x: Value, terms: int = len(_BERNOULLI)) -> Value:
    r, numbers = 1.0 / x, enumerate(_BERNOULLI[:terms], 1)
    return r * polynomial(r * r, [b / (2 * n * (2 * n - 1)) for n, b in numbers])


def _digamma_tail(r: Value, terms: int = len(_BERNOULLI)) -> Value:
    """log(x) - 1 / 2x - digamma(x), for r = 1 / x."""
    return (r * r) * polynomial(r * r, [b / (2 * n) for n, b in enumerate(_BERNOULLI[:terms], 1)])


def _rising(x: Value) -> tuple[Value, Value]:
    """x (x + 1) ... (x + _LARGE - 1) and its derivative."""
    product, slope = x, x.constant(1.0)
    for step in range(1, _LARGE):
        product, slope = product * (x + step), slope * (x + step) + product
    return product, slope


def lgamma(x: Value) -> Value:
    """Accurate relative to 1 + |result|, which is what a log density needs."""
    small = x < _LARGE
    y = where(small, x + _LARGE, x)
    series = (y - 0.5) * (log(y) - 1.0) + (_HALF_LOG_TAU - 0.5) + _stirling_tail(y)
    result = series - log(where(small, _rising(x)[0], 1.0))
    return patched(result, x < 0.0, lambda: libm("lgamma", x))


def digamma(x: Value) -> Value:
    negative = x < 0.0
    positive = where(negative, 1.0 - x, x)
    small = positive < _LARGE
    y = where(small, positive + _LARGE, positive)
    r = 1.0 / y
    product, slope = _rising(positive)
    result = log(y) - 0.5 * r - _digamma_tail(r) - where(small, slope / product, 0.0)

    def reflected() -> Value:
        offset = x - x.intrinsic("rint")
        return where(offset.equals(0.0), math.nan, result - math.pi / libm("tan", math.pi * offset))

    return patched(result, negative, reflected)


def trigamma(x: Value) -> Value:
    negative = x < 0.0
    positive = where(negative, 1.0 - x, x)
    small = positive < _LARGE
    r = 1.0 / where(small, positive + _LARGE, positive)
    skipped = x.constant(0.0)
    for step in range(_LARGE):
        skipped = skipped + 1.0 / ((positive + step) * (positive + step))
    result = r + (r * r) * (0.5 + r * polynomial(r * r, _BERNOULLI)) + where(small, skipped, 0.0)

    def reflected() -> Value:
        sine = libm("sin", math.pi * (x - x.intrinsic("rint")))
        return math.pi**2 / (sine * sine) - result

    return patched(result, negative, reflected)


def betaln(a: Value, b: Value) -> Value:
    """log B(a, b), without the cancellation of three log-gammas when an argument is large."""
    p, q = where(a < b, a, b), where(a < b, b, a)
    both = p + q
    tails = _stirling_tail(q) - _stirling_tail(both)
    ratio = tails + p - p * log(both) - (q - 0.5) * log1p(p / q)
    direct = ~((q >= _LARGE) & (p > 0.0))
    return lgamma(p) + patched(ratio, direct, lambda: lgamma(q) - lgamma(both))


def _cancels(a: Value, k: Value) -> Value:
    """Whether a function loses digits between a and a + k. Three terms of a series then do."""
    return (a > 256.0) & (abs(k) < 0.5 * a)


def _lgamma_series(a: Value, k: Value) -> Value:
    tails = _stirling_tail(a + k, 3) - _stirling_tail(a, 3)
    return (a - 0.5) * log1p(k / a) + k * (log(a + k) - 1.0) + tails


def lgamma_gap(rough: Value, end: Value, a: Value, k: Value) -> Value:
    """lgamma(a + k) - lgamma(a), which `rough` is but for cancellation."""
    return patched(rough, _cancels(a, k), lambda: _lgamma_series(a, k))


def digamma_gap(rough: Value, a: Value, k: Value) -> Value:
    def series() -> Value:
        tails = _digamma_tail(1.0 / a, 3) - _digamma_tail(1.0 / (a + k), 3)
        return log1p(k / a) + 0.5 * (k / a) / (a + k) + tails

    return patched(rough, _cancels(a, k), series)


def betaln_gap(rough: Value, a: Value, b: Value, j: Value, k: Value) -> Value:
    def series() -> Value:
        return _lgamma_series(a, j) + _lgamma_series(b, k) - _lgamma_series(a + b, j + k)

    return patched(rough, _cancels(a, j) & _cancels(b, k), series)
