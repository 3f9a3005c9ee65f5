"""Branch-free exp, log, sin and their relatives, good to a few ulp over all of float64.

For one number, the C library's table-driven exp and log have half the latency, and are used.
"""

import math

from pullback.ir.kernels.values import Value, libm, patched, where

_LN2_HIGH = 6.93147180369123816490e-01  # 32 trailing zero bits: its multiples are exact
_LN2_LOW = 1.90821492927058770002e-10
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to an integer, which lands in the low bits
_ROUNDER_BITS = 0x4338 << 48
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# They add up to pi. All but the last have 30 bits, so that their small multiples are exact.
_PI_PARTS = (3.141592651605606, 1.9841871583270443e-09, 1.03403659577805e-18, 5.807711947958721e-28)
_LARGEST_ANGLE = 2.0**22
_SMALLEST_NORMAL = 2.0**-1022


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """Sum of coefficients[i] * x**i by Estrin's scheme, whose steps overlap in the processor."""
    terms = [x.constant(c) for c in coefficients]
    while len(terms) > 1:
        paired = [terms[i] + terms[i + 1] * x for i in range(0, len(terms) - 1, 2)]
        terms, x = paired + terms[2 * len(paired) :], x * x
    return terms[0]


def _reduce(x: Value) -> tuple[Value, Value]:
    """Integer k and p with exp(x) = 2**k * (1 + p), from the Taylor series on |r| <= ln(2) / 2."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    series = polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])
    return shifted.bits() - _ROUNDER_BITS, r + (r * r) * series


def _two_to(k: Value) -> Value:
    return ((k + 1023) << 52).from_bits()


def _at_least(x: Value, low: float) -> Value:
    return where(x < low, low, x)


def _at_most(x: Value, high: float) -> Value:
    return where(x > high, high, x)


def exp(x: Value) -> Value:
    if not x.is_vector:
        return libm("exp", x)
    k, p = _reduce(_at_most(_at_least(x, -746.0), 710.0))
    half = k >> 1  # scaling in two steps reaches the subnormals and overflows properly
    scale = _two_to(half)
    return (p * scale + scale) * _two_to(k - half)


def expm1(x: Value) -> Value:
    k, p = _reduce(_at_most(_at_least(x, -40.0), 710.0))
    half = _two_to(k - 1)
    return where(abs(x) < 1e-17, x, (p * half + (half - 0.5)) * 2.0)


def _log_parts(x: Value, correction: Value | None = None) -> tuple[Value, Value, Value]:
    """log(x) + correction as a + f - c, where a and f are exact and c is small.

    For normal x = 2**k * (1 + f), by log(1 + f) = 2 atanh(f / (2 + f)).
    """
    exponent = (x.bits() - _SQRT_HALF_BITS) >> 52
    f = (x.bits() - (exponent << 52)).from_bits() - 1.0
    k = (exponent + _ROUNDER_BITS).from_bits() - _ROUNDER
    s = f / (2.0 + f)
    z = s * s
    series = z * polynomial(z, [2 / (2 * n + 1) for n in range(1, 11)])
    low = k * _LN2_LOW if correction is None else k * _LN2_LOW + correction
    return k * _LN2_HIGH, f, s * (f - series) - low


def _log_plus(x: Value, correction: Value) -> Value:
    whole, f, rest = _log_parts(x, correction)
    return whole + (f - rest)


def _outside_log(x: Value, result: Value) -> Value:
    edge = where(x.equals(0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, edge)


def log(x: Value) -> Value:
    if not x.is_vector:
        return libm("log", x)
    subnormal = x < _SMALLEST_NORMAL
    correction = where(subnormal, -54 * math.log(2), 0.0)
    return _outside_log(x, _log_plus(where(subnormal, x * 2.0**54, x), correction))


def log1p(x: Value) -> Value:
    u = 1.0 + x
    lost = (x - (u - 1.0)) / u  # what rounding 1 + x took from the logarithm
    if not x.is_vector:
        return libm("log", u) + where(lost.equals(lost), lost, 0.0)
    return _outside_log(u, _log_plus(u, lost))


def power(x: Value, y: Value) -> Value:
    """exp(y log(x)), with the exponent in two parts. The C library takes the rare cases."""
    if not x.is_vector:
        return libm("pow", x, y)
    whole, f, rest = _log_parts(x)
    exact = whole + f
    high = exact - rest
    low = ((whole - exact) + f) + ((exact - high) - rest)
    exponent = y * high
    result = exp(exponent) * (1.0 + (y.intrinsic("fma", high, -exponent) + y * low))
    zero = x.bits().equals(0) & (y > 0.0)
    usual = (x >= _SMALLEST_NORMAL) & (x < math.inf) & (abs(exponent) < 700.0)
    precise = zero | (usual & (abs(y * rest) < 2.0))
    return patched(where(zero, 0.0, result), ~precise, lambda: libm("pow", x, y))


def exp_neg_abs(x: Value) -> Value:
    """exp(-|x|), the one exponential that softplus and its derivative share."""
    return exp(-abs(x))


def softplus_from(x: Value, exp_neg_abs: Value) -> Value:
    """log(1 + exp(x)), from `exp_neg_abs(x)`. In [0, 1], that needs no range reduction."""
    upper = exp_neg_abs > math.sqrt(2) - 1
    s = where(upper, exp_neg_abs - 1.0, exp_neg_abs) / (exp_neg_abs + where(upper, 3.0, 2.0))
    z = s * s
    series = z * polynomial(z, [2 / (2 * n + 1) for n in range(1, 11)])
    small = where(exp_neg_abs < 1e-17, exp_neg_abs, (s + s) + s * series)
    return (small + where(upper, math.log(2), 0.0)) + _at_least(x, 0.0)


def logistic_from(x: Value, exp_neg_abs: Value) -> Value:
    """1 / (1 + exp(-x)), given `exp_neg_abs(x)`."""
    return where(x >= 0.0, 1.0, exp_neg_abs) / (1.0 + exp_neg_abs)


def tanh(x: Value) -> Value:
    grown = expm1(2.0 * _at_most(abs(x), 20.0))
    size = grown / (grown + 2.0)
    return where(x < 0.0, -size, size)


def _wave(name: str, x: Value, phase: float) -> Value:
    """sin(x + phase * pi) = +-sin(r), from the Taylor series on |r| <= pi / 2."""
    if not x.is_vector:
        return libm(name, x)
    shifted = (x * (1 / math.pi) + phase) + _ROUNDER
    r, half_turns = x, (shifted - _ROUNDER) - phase
    for part in _PI_PARTS:
        r = r - half_turns * part
    z = r * r
    series = polynomial(z, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)])
    sine = r + (r * z) * series
    sine = where(sine > 1.0, 1.0, _at_least(sine, -1.0))
    signed = (sine.bits() + (shifted.bits() << 63)).from_bits()
    return patched(signed, abs(x) > _LARGEST_ANGLE, lambda: libm(name, x))


def sin(x: Value) -> Value:
    return _wave("sin", x, 0.0)


def cos(x: Value) -> Value:
    return _wave("cos", x, 0.5)


def remainder(a: Value, b: Value) -> Value:
    """C's fmod. One fused multiply-add gives it exactly, unless the quotient was rounded up."""
    size, step = abs(a), abs(b)
    rest = (-(size / step).intrinsic("trunc")).intrinsic("fma", step, size)
    wrong = ~((rest >= 0.0) & (rest < step))
    return patched(rest.intrinsic("copysign", a), wrong, lambda: libm("fmod", a, b))
