"""Hurwitz's zeta function and the polygamma functions, which SciPy does not export to C."""

import math

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.values import Unsupported

_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
_SUMMED = 14
_LOWEST = -3.0  # of q: too few terms are summed to get from further down to where the series holds


def zeta(f: Builder, s: Node, q: Node) -> Node:
    """The first terms of the sum of (q + k)^-s, and the rest by Euler-Maclaurin (DLMF 25.11.43)."""
    if s.value is not None and q.value is not None:
        raise Unsupported  # JAX computes it once, and everywhere
    power, end = f("neg", s), f("add", q, _SUMMED)
    rest, rising = f("add", f("div", end, f("sub", s, 1.0)), 0.5), f("div", s, end)
    for n, number in enumerate(_BERNOULLI, 1):
        rest = f("add", rest, f("mul", rising, number / math.factorial(2 * n)))
        step = f("mul", f("add", s, 2 * n - 1), f("add", s, 2 * n))
        rising = f("mul", rising, f("div", step, f("square", end)))
    total = f("mul", f("pow", end, power), rest)
    for k in reversed(range(_SUMMED)):
        total = f("add", total, f("pow", f("add", q, k), power))
    return f("select", f("and", f("le", 1.0, s), f("lt", _LOWEST, q)), total, math.nan)


def polygamma(f: Builder, order: Node, x: Node) -> Node:
    """(-1)^(n + 1) n! zeta(n + 1, x) for order n > 0."""
    s = f("add", f("max", order, 1.0), 1.0)
    sign = f("sub", f("mul", f("rem", order, 2.0), 2.0), 1.0)
    higher = f("mul", zeta(f, s, x), f("mul", f("exp", f("lgamma", s)), sign))
    return f("select", f("eq", order, 0.0), f("digamma", x), higher)
