"""Distribution functions that JAX or NumPyro spell out, made one operation with both its tails."""

import math
import sys

from pullback.ir.graph import Build, Node
from pullback.ir.operations.identities import rule
from pullback.ir.operations.peel import unscaled
from pullback.ir.operations.views import VIEWS, as_gather


@rule("add")
def spelled_out_cdf(f: Build, a: Node, b: Node) -> Node | None:
    """1 + erf(x) = erfc(-x), and 1/2 + atan(x) / pi is Cauchy's distribution function.

    The right sides are as accurate everywhere, and do not cancel for negative x.
    """
    if b.number == 1 and a.op == "erf":
        return f("erfc", f("neg", a.args[0]))
    angle = unscaled(f, a, 1 / math.pi) if b.number == 0.5 else None
    return f("cauchy_cdf", *angle.args) if angle and angle.op == "atan" else None


@rule("sub")
def spelled_out_laplace_cdf(f: Build, a: Node, b: Node) -> Node | None:
    """1/2 - sign(x) expm1(-|x|) / 2 is Laplace's distribution function, which does not cancel."""
    product = unscaled(f, b, 0.5) if a.number == 0.5 else None
    factors = {arg.op: arg for arg in product.args} if product and product.op == "mul" else {}
    if factors.keys() == {"sign", "expm1"}:
        x, size = factors["sign"].args[0], unscaled(f, factors["expm1"].args[0], -1.0)
        if size and size.op == "abs" and size.args[0] is x:
            return f("laplace_cdf", x)
    return None


@rule("select")
def erfc_by_cases(f: Build, condition: Node, yes: Node, no: Node) -> Node | None:
    """2 - erfc |x| for x > 0, and else erfc |x|, is exactly erfc(-x): JAX 0.10's `ndtr`."""
    if no.op == "erfc" and yes.op == "sub" and yes.args[0].number == 2 and yes.args[1] is no:
        size = no.args[0]
        if condition.op == "lt" and condition.args[0].number == 0 and size.op == "abs":
            return f("erfc", f("neg", size.args[0])) if size.args[0] is condition.args[1] else None
    return None


@rule("mul")
def half_of_erfc(f: Build, a: Node, b: Node) -> Node | None:
    """erfc(x) / 2 = ndtr(-x sqrt(2)), within an ulp of x."""
    if a.op == "erfc" and b.number == 0.5:
        return f("ndtr", f("mul", a.args[0], -math.sqrt(2)))
    return None


def _remainder(f: Build, x: Node) -> Node | None:
    """1 - x with all its digits, if x is u / (u + v) or 1 - v."""
    if x.op in VIEWS:
        inner, index = as_gather(x)
        return f.gather(rest, index) if (rest := _remainder(f, inner)) else None
    if x.op == "select" and x.args[1].value is not None and (rest := _remainder(f, x.args[2])):
        return f("select", x.args[0], f("sub", 1.0, x.args[1]), rest)
    if x.op == "sub" and x.args[0].number == 1:
        return x.args[1]
    quotient = x.args[0] if x.op == "mul" else x  # a constant factor of u has moved outside
    if quotient.op == "div" and (total := quotient.args[1]).op == "add":
        for u, v in (total.args, total.args[::-1]):
            if f("div", u, total) is x:
                share = f("div", f("min", v, sys.float_info.max), total)  # never inf / inf
                return f("select", f("lt", x, 0.5), f("sub", 1.0, x), share)
    return None


@rule("betainc")
def both_ends_of_beta(f: Build, a: Node, b: Node, x: Node, rest: Node) -> Node | None:
    """1 - u / (u + v) = v / (u + v) within an ulp, in the t, F and negative binomial functions."""
    subtracted = rest.op == "sub" and rest.args[0].number == 1 and rest.args[1] is x
    return f("betainc", a, b, x, exact) if subtracted and (exact := _remainder(f, x)) else None
