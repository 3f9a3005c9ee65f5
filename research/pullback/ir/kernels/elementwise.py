"""The machine code of each elementwise operation. Truth is 1.0 and falsehood 0.0."""

import math
from collections.abc import Callable

from pullback.ir.kernels import (
    from_scipy,
    incomplete_beta,
    incomplete_gamma,
    normal,
    special,
    transcendental,
)
from pullback.ir.kernels.values import Value, libm, where


def _number(condition: Value) -> Value:
    return where(condition, 1.0, 0.0)


def _holds(a: Value) -> Value:
    return ~a.equals(0.0)


def _clamp_index(index: Value, last: Value) -> Value:
    return where(index > 0.0, where(index < last, index, last), 0.0)


def _max(a: Value, b: Value) -> Value:
    return where((a > b) | ~a.equals(a), a, b)


def _min(a: Value, b: Value) -> Value:
    return where((a < b) | ~a.equals(a), a, b)


def _xlogy(x: Value, y: Value) -> Value:
    return where(x.equals(0.0) & y.equals(y), 0.0, x * transcendental.log(y))


def _xlog1py(x: Value, y: Value) -> Value:
    return where(x.equals(0.0) & y.equals(y), 0.0, x * transcendental.log1p(y))


def _logaddexp(a: Value, b: Value, exp_neg_abs: Value) -> Value:
    """Given `exp_neg_abs(a - b)`, which is NaN for two equal infinities."""
    gain = transcendental.softplus_from(a.constant(0.0), where(a.equals(b), 1.0, exp_neg_abs))
    return where(a < b, b, a) + gain


def _laplace_cdf(x: Value) -> Value:
    tail = 0.5 * transcendental.exp_neg_abs(x)
    return where(x < 0.0, tail, 1.0 - tail)


def _from_libm(name: str) -> Callable[[Value], Value]:
    return lambda a: libm(name, a)


def _from_scipy(name: str) -> Callable[[Value], Value]:
    return lambda a: from_scipy.call(name, a)


_FROM_LIBM = "tan asin acos atan sinh cosh asinh acosh atanh cbrt"

ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "rem": transcendental.remainder,
    "neg": lambda a: -a,
    "detach": lambda a: a,
    "abs": abs,
    "square": lambda a: a * a,
    "sqrt": lambda a: a.intrinsic("sqrt"),
    "floor": lambda a: a.intrinsic("floor"),
    "trunc": lambda a: a.intrinsic("trunc"),
    "rint": lambda a: a.intrinsic("rint"),
    "to_float32": lambda a: a.to_float32(),
    "sign": lambda a: where(a > 0.0, 1.0, where(a < 0.0, -1.0, a)),
    "max": _max,
    "min": _min,
    "max3": lambda a, b, c: _max(_max(a, b), c),
    "min3": lambda a, b, c: _min(_min(a, b), c),
    "max4": lambda a, b, c, d: _max(_max(a, b), _max(c, d)),
    "min4": lambda a, b, c, d: _min(_min(a, b), _min(c, d)),
    "lt": lambda a, b: _number(a < b),
    "le": lambda a, b: _number(a <= b),
    "eq": lambda a, b: _number(a.equals(b)),
    "not": lambda a: _number(a.equals(0.0)),
    "and": lambda a, b: a * b,
    "or": lambda a, b: _number(_holds(a + b)),
    "is_finite": lambda a: _number(abs(a) < math.inf),
    "select": lambda condition, yes, no: where(_holds(condition), yes, no),
    "max_grad_weight": lambda a, b: where(a > b, 1.0, where(a.equals(b), 0.5, 0.0)),
    "div_or_zero": lambda a, b: where(a.equals(0.0), 0.0, a / b),
    "half_if_nan": lambda a: where(a.equals(a), a, 0.5),
    "tail_gap": lambda p, q, sign: (p - q) * sign,
    "clamp_index": _clamp_index,
    "exp": transcendental.exp,
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "log1p": transcendental.log1p,
    "tanh": transcendental.tanh,
    "sin": transcendental.sin,
    "cos": transcendental.cos,
    "exp_neg_abs": transcendental.exp_neg_abs,
    "softplus": transcendental.softplus_from,
    "logistic": transcendental.logistic_from,
    "logaddexp": _logaddexp,
    "xlogy": _xlogy,
    "xlog1py": _xlog1py,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "trigamma": special.trigamma,
    "betaln": special.betaln,
    "lgamma_gap": special.lgamma_gap,
    "digamma_gap": special.digamma_gap,
    "betaln_gap": special.betaln_gap,
    "gammainc": lambda a, x: incomplete_gamma.tail("gammainc", a, x),
    "gammaincc": lambda a, x: incomplete_gamma.tail("gammaincc", a, x),
    "gammainc_by_shape": incomplete_gamma.by_shape,
    "betainc": lambda a, b, x: from_scipy.call("betainc", a, b, x),
    "betainc_by_shape": incomplete_beta.by_shape,
    **{name: _from_scipy(name) for name in ("erfinv", "ndtri", "i0e", "i1e")},
    "erf": normal.erf,
    "erfc": normal.erfc,
    "ndtr": normal.ndtr,
    "laplace_cdf": _laplace_cdf,
    "cauchy_cdf": lambda a: libm("atan2", a.constant(1.0), -a) * (1 / math.pi),
    "log_ndtr": normal.log_ndtr,
    "log_ndtr_slope": normal.log_ndtr_slope,
    "pow": transcendental.power,
    "atan2": lambda a, b: libm("atan2", a, b),
    **{name: _from_libm(name) for name in _FROM_LIBM.split()},
}
