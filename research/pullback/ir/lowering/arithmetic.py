"""Elementwise primitives."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.integers import type_bounds
from pullback.ir.lowering.rules import RULES, any_value, counts, named, operand_kind, rule, unset
from pullback.ir.lowering.tensors import elementwise
from pullback.ir.lowering.values import Tensor, Unsupported
from pullback.ir.lowering.zeta import polygamma, zeta

_SAME_NAME = """add sub mul neg square sqrt cbrt abs max min floor sign is_finite lt le eq exp expm1
log log1p tanh lgamma digamma erf erfc sin cos tan asin acos atan atan2 sinh cosh asinh acosh
atanh"""

# Every kernel is accurate to a few ulp, whatever accuracy is asked for.
_PARAMETERS = {"out_dtype": unset, **any_value("accuracy unroll use_exp2")}
_EARLIER_RULES = frozenset(RULES)


def logistic(f: Builder, x: Node) -> Node:
    return f("logistic", x, f("exp_neg_abs", x))


def logaddexp(f: Builder, a: Node, b: Node) -> Node:
    for x, other in ((a, b), (b, a)):
        if other.value is not None and not other.value.any():
            return f("softplus", x, f("exp_neg_abs", x))
    return f("logaddexp", a, b, f("exp_neg_abs", f("sub", a, b)))


def in_order(f: Builder, a: Node, b: Node) -> Node:
    """a <= b in XLA's total order, where NaN is the largest number."""
    return f("or", f("le", a, b), f("not", f("eq", b, b)))


def strictly_in_order(f: Builder, a: Node, b: Node) -> Node:
    return f("not", in_order(f, b, a))


def _half_turns(op: str) -> Callable[[Builder, Node], Node]:
    def apply(f: Builder, x: Node) -> Node:
        turns = f("mul", f("rint", f("mul", x, 0.5)), 2.0)
        return f(op, f("mul", f("sub", x, turns), math.pi))

    return apply


def _horner(f: Builder, x: Node, *coefficients: Node) -> Node:
    return functools.reduce(lambda rest, c: f("add", f("mul", rest, x), c), coefficients[::-1])


def _clamp(f: Builder, low: Node, x: Node, high: Node) -> Node:
    """A bound that is reached takes the whole gradient, and one that is NaN is the result."""

    def unless(inside: Node, value: Node, bound: Node) -> Node:
        return f("select", f("or", inside, f("not", f("eq", value, value))), value, bound)

    raised = unless(f("lt", low, x), x, low)
    return unless(f("lt", raised, high), raised, high)


def _log2(f: Builder, x: Node) -> Node:
    """On data it is exact at the powers of two, where it is apt to be rounded down or up."""
    if x.value is None:
        return f("div", f("log", x), math.log(2))
    with np.errstate(all="ignore"):
        return f.const(np.log2(x.value))


_SPELLED_OUT: dict[str, Callable[..., Node]] = {
    "add_any": lambda f, a, b: f("add", a, b),
    "gt": lambda f, a, b: f("lt", b, a),
    "ge": lambda f, a, b: f("le", b, a),
    "ne": lambda f, a, b: f("not", f("eq", a, b)),
    "ceil": lambda f, x: f("neg", f("floor", f("neg", x))),
    "rsqrt": lambda f, x: f("div", 1.0, f("sqrt", x)),
    "exp2": lambda f, x: f("exp", f("mul", x, math.log(2))),
    "log2": _log2,
    "fma": lambda f, a, b, c: f("add", f("mul", a, b), c),
    "fmuladd": lambda f, a, b, c: f("add", f("mul", a, b), c),
    "stop_gradient": lambda f, x: f("detach", x),
    "one_minus_square": lambda f, x: f("mul", f("sub", 1.0, x), f("add", x, 1.0)),
    "logistic": logistic,
    "sinpi": _half_turns("sin"),
    "cospi": _half_turns("cos"),
    "polynomial": _horner,
    "clamp": _clamp,
    "lt_to": strictly_in_order,
    "le_to": in_order,
    "erf_inv": lambda f, x: f("erfinv", x),
    "bessel_i0e": lambda f, x: f("i0e", x),
    "bessel_i1e": lambda f, x: f("i1e", x),
    "igamma": lambda f, a, x: f("gammainc", a, x),
    "igammac": lambda f, a, x: f("gammaincc", a, x),
    "zeta": zeta,
    "polygamma": polygamma,
    "regularized_incomplete_beta": lambda f, a, b, x: f("betainc", a, b, x, f("sub", 1.0, x)),
}


def _register(primitive: str, apply: Callable[..., Node]) -> None:
    @rule(primitive, **_PARAMETERS)
    def lower(f: Builder, eqn: Any, *args: Tensor) -> Tensor:
        return elementwise(f, functools.partial(apply, f), *args)


for _name in _SAME_NAME.split():
    _register(_name, functools.partial(lambda op, f, *args: f(op, *args), _name))
for _name, _apply in _SPELLED_OUT.items():
    _register(_name, _apply)


@rule("and", "or", "not", "xor")
def _logic(f: Builder, eqn: Any, *args: Tensor) -> Tensor:
    if operand_kind(eqn) != "b":
        raise Unsupported
    apply = _SPELLED_OUT["ne"] if eqn.primitive.name == "xor" else None
    return elementwise(f, lambda *x: apply(f, *x) if apply else f(eqn.primitive.name, *x), *args)


@rule("div", "rem")
def _divide(f: Builder, eqn: Any, a: Tensor, b: Tensor) -> Tensor:
    """As in XLA, an integer over 0 is -1, and leaves itself as the remainder."""
    name = eqn.primitive.name
    if not b.bounds:
        return elementwise(f, functools.partial(f, name), a, b)
    may_be_zero = b.bounds[0] <= 0 <= b.bounds[1]

    def whole(x: Node, y: Node) -> Node:
        result = f("rem", x, y)
        if name == "div":  # an exact multiple of y, times a rounded 1 / y, is close enough to round
            result = f("rint", f("div", f("sub", x, result), y))
        by_zero = -1.0 if name == "div" else x
        return f("select", f("eq", y, 0.0), by_zero, result) if may_be_zero else result

    return elementwise(f, whole, a, b)


@rule("pow")
def _pow(f: Builder, eqn: Any, base: Tensor, exponent: Tensor) -> Tensor:
    def whole(x: Node, n: Node) -> Node:
        """As in JAX, x ** 0 is flat even at x = 0, where n * x ** (n - 1) is NaN."""
        is_zero = f("eq", n, 0.0)
        return f("select", is_zero, 1.0, f("pow", x, f("add", n, is_zero)))

    if operand_kind(eqn) != "f":
        raise Unsupported
    return elementwise(f, whole if exponent.bounds else functools.partial(f, "pow"), base, exponent)


@rule("round", rounding_method=named("TO_NEAREST_EVEN", "AWAY_FROM_ZERO"))
def _round(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    def away_from_zero(node: Node) -> Node:
        whole = f("trunc", node)
        half_or_more = f("le", 0.5, f("abs", f("sub", node, whole)))
        return f("add", whole, f("mul", f("sign", node), half_or_more))

    to_even = eqn.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return elementwise(f, functools.partial(f, "rint") if to_even else away_from_zero, x)


@rule("integer_pow", **counts("y", -math.inf))
def _integer_pow(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    def power(node: Node, n: int) -> Node:
        if n <= 1:
            return node if n == 1 else f.const(1.0) if n == 0 else f("div", 1.0, power(node, -n))
        even = f("square", power(node, n // 2))
        return f("mul", even, node) if n % 2 else even

    return elementwise(f, lambda node: power(node, eqn.params["y"]), x)


@rule("select_n")
def _select(f: Builder, eqn: Any, which: Tensor, *cases: Tensor) -> Tensor:
    def choose(number: Node, *nodes: Node) -> Node:
        if len(nodes) == 2:
            return f("select", number, nodes[1], nodes[0])
        chosen = nodes[0]
        for position, node in enumerate(nodes[1:], 1):
            chosen = f("select", f("eq", number, position), node, chosen)
        return chosen

    return elementwise(f, choose, which, *cases)


@rule("convert_element_type", **any_value("new_dtype weak_type"))
def _convert(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    source, target = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if target.kind == "b" and source.kind != "b":
        return elementwise(f, lambda node: f("not", f("eq", node, 0.0)), x)
    if target.kind in "iu" and source.kind == "f":
        return elementwise(f, functools.partial(_saturated, f, *type_bounds(target)), x)
    if target.kind == "f" and target != np.float64 and x.data is not None:
        return Tensor(f.const(x.data.astype(target)), x.shape)
    return Tensor(x.node, x.shape)


@rule("reduce_precision", exponent_bits=lambda bits: bits == 8, mantissa_bits=lambda n: n == 23)
def _to_float32(f: Builder, eqn: Any, x: Tensor) -> Tensor:
    return elementwise(f, functools.partial(f, "to_float32"), x)


def _saturated(f: Builder, low: float, high: float, x: Node) -> Node:
    """As in XLA, a float beyond an integer type becomes its nearest end, and NaN becomes 0."""
    return f("select", f("eq", x, x), f("min", f("max", f("trunc", x), low), high), 0.0)


ELEMENTWISE_PRIMITIVES = frozenset(RULES) - _EARLIER_RULES
