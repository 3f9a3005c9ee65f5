"""The error function and the normal distribution function, from one polynomial for the tail."""

import functools
import math

import numpy as np

from pullback.ir.kernels.transcendental import exp, log, log1p, polynomial
from pullback.ir.kernels.values import Value, patched, where

_CENTRE, _DEGREE = 3.75, 23
_UNDERFLOW = 28.0  # erfc is zero from here on
_FAR_TAIL = -30.0
_ROOT_HALF = math.sqrt(0.5)


@functools.cache
def _tail_coefficients() -> list[float]:
    """(1 + 2x) erfcx(x) is nearly level in (x - c) / (x + c) (Shepherd and Laframboise, 1981)."""
    from scipy.special import erfcx

    count = 2048  # many more nodes than terms, so that their rounding averages out
    odd = 2 * np.arange(count) + 1
    x = _CENTRE / np.tan(odd * np.pi / (4 * count)) ** 2
    level = (1 + 2 * x) * erfcx(x) - 1.125
    waves = (np.cos(n * odd % (4 * count) * np.pi / (2 * count)) for n in range(_DEGREE + 1))
    series = [2 * math.fsum(level * wave) / count for wave in waves]
    series[0] = series[0] / 2 + 1.125
    return [*map(float, np.polynomial.chebyshev.cheb2poly(series))]


def _erfcx(x: Value) -> Value:
    """exp(x²) erfc(x), for x >= 0."""
    t = 1.0 - (2 * _CENTRE) / (x + _CENTRE)
    return 0.5 * polynomial(t, _tail_coefficients()) / (x + 0.5)


def _erfc_of_size(x: Value) -> Value:
    size = where(abs(x) > _UNDERFLOW, _UNDERFLOW, abs(x))
    square = size * size
    return exp(-square) * (_erfcx(size) * (1.0 - size.intrinsic("fma", size, -square)))


def erfc(x: Value) -> Value:
    tail = _erfc_of_size(x)
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
    near = x * (2 / math.sqrt(math.pi)) * polynomial(x * x, taylor)
    return where(abs(x) < 1.0, near, (1.0 - _erfc_of_size(x)).intrinsic("copysign", x))


def ndtr(x: Value) -> Value:
    return 0.5 * erfc(x * -_ROOT_HALF)


def log_ndtr(x: Value) -> Value:
    scaled, exponent = 0.5 * _erfcx(abs(x) * _ROOT_HALF), -0.5 * x * x
    return where(x > 0.0, log1p(-scaled * exp(exponent)), log(scaled) + exponent)


def log_ndtr_slope(x: Value, log_cdf: Value) -> Value:
    """Density over distribution function. Far to the left, their logarithms would cancel."""
    ratio = exp(-0.5 * x * x - 0.5 * math.log(2 * math.pi) - log_cdf)
    return patched(ratio, x < _FAR_TAIL, lambda: math.sqrt(2 / math.pi) / _erfcx(x * -_ROOT_HALF))
