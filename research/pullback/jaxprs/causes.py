"""The usual reasons why an operation on finite numbers gives none, and what to write instead."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Cause(NamedTuple):
    """`kind` is a short name for programs to test, and `advice` is a few sentences."""

    kind: str
    advice: str


DATA = Cause("data", "Remove or fill that entry before the computation: a mask afterwards is late.")
UNUSED_BRANCH = Cause(
    "unused branch",
    "The backward pass goes through both branches of jnp.where, and zero times NaN or infinity is "
    "NaN. Make the unused branch's input safe too: jnp.where(ok, f(jnp.where(ok, x, 1.0)), other).",
)
INFINITE_MASK = Cause(
    "infinite mask",
    "An infinite constant met another, or zero, as in a softmax whose whole row is masked. "
    "Mask with a large finite number, or pass where= to the softmax.",
)
EMPTY_SEGMENT = Cause(
    "empty segment",
    "The maximum or minimum of a segment without members is infinite. "
    "Replace it before it is used: jnp.where(counts > 0, result, 0).",
)
OVERFLOW = Cause("overflow", "The result is too large for its type. Rescale, or use a wider type.")

_EXP = Cause(
    "overflow",
    "exp overflows. Stay on the log scale, or use jax.nn.softmax, logsumexp, softplus or sigmoid.",
)
_ROOT_OF_ZERO = Cause(
    "root at zero",
    "A root, or a power below 1, has no finite slope at zero. Keep zeros out of it: "
    "jnp.where(x == 0, 0, f(jnp.where(x == 0, 1, x))).",
)
_SQRT_OF_ZERO = _ROOT_OF_ZERO._replace(
    advice=f"{_ROOT_OF_ZERO.advice} If it is a norm or a standard deviation, add 1e-12 under the "
    "root, or use the square."
)
_LOG_OF_ZERO = Cause(
    "log of zero",
    "If the input is truly zero, as a measurement can be, leave that entry out, add an offset, or "
    "use jax.scipy.special.xlogy for p log p. If it is a probability that has underflowed, use "
    "jax.nn.log_softmax or log_sigmoid on the logits.",
)
_NEGATIVE = Cause(
    "outside the domain",
    "Its input is negative. Keep it positive with softplus or exp, or, if rounding put it below "
    "zero, take jnp.maximum(x, 1e-12).",
)
_BY_ZERO = Cause(
    "division by zero",
    "The divisor d is zero or tiny. If the whole formula f is 0/0 there, as sin(d) / d is, supply "
    "its limit, and its slope for the gradient: jnp.where(d == 0, limit + slope * d, "
    "f(jnp.where(d == 0, 1, d))). If it has no limit, add a small constant to d.",
)
_EDGE = Cause(
    "outside the domain",
    "Its input is at or beyond the edge of its domain. Clip it to just inside, as with "
    "jnp.clip(x, -1 + 1e-6, 1 - 1e-6).",
)
_SINGULAR = Cause(
    "singular matrix",
    "The matrix is singular, or not positive definite, to this precision. "
    "Add a small multiple of the identity.",
)
_REPEATED = Cause(
    "repeated eigenvalues",
    "The vectors have no derivative where eigenvalues or singular values are equal or zero. "
    "Use only the values, or perturb the matrix.",
)
_OUT_OF_RANGE = Cause("index out of range", "An index is out of range, and JAX fills in NaN.")
_ORIGIN = Cause("angle at zero", "An angle has no derivative at the origin. Move off it.")

_ALWAYS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), _EXP),
    **dict.fromkeys(("acos", "asin", "acosh", "atanh", "erf_inv"), _EDGE),
    **dict.fromkeys(("cholesky", "triangular_solve", "lu", "custom_linear_solve"), _SINGULAR),
    **dict.fromkeys(("eigh", "eig", "svd"), _REPEATED),
    "gather": _OUT_OF_RANGE,
    "atan2": _ORIGIN,
}
_GROWING = (
    *("add", "add_any", "sub", "mul", "square", "dot_general", "conv_general_dilated"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "convert_element_type"),
)


def cause_of(operation: str, inputs: Sequence[float], derivative: bool = False) -> Cause | None:
    """`operation` is named as in `jax.lax`. `inputs` are its own, or those of its derivative."""
    first = inputs[0] if inputs else math.nan
    if operation in ("log", "log1p"):
        return _NEGATIVE if not derivative and first < -(operation == "log1p") else _LOG_OF_ZERO
    if operation in ("sqrt", "cbrt"):
        at_zero = _SQRT_OF_ZERO if operation == "sqrt" else _ROOT_OF_ZERO
        return at_zero if derivative else _NEGATIVE
    if operation in ("pow", "rsqrt") and first < 0:
        return _NEGATIVE
    if operation in ("pow", "integer_pow"):
        at_zero = _ROOT_OF_ZERO if derivative and operation == "pow" else _BY_ZERO
        return at_zero if abs(first) < 0.01 else OVERFLOW
    if operation == "div" and len(inputs) == 2 and abs(first * inputs[1]) > 1:
        return OVERFLOW  # the dividend is more extreme than the divisor
    if operation in ("div", "rem", "rsqrt"):
        return _BY_ZERO
    return OVERFLOW if operation in _GROWING else _ALWAYS.get(operation)
