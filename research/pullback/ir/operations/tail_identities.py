"""Distribution functions far out in a tail, where 1 - F and F(b) - F(a) lose every digit.

Each rule is exact in real arithmetic. It works from the tail that is small, so in floating point it
keeps its relative accuracy until that tail underflows.
"""

from collections.abc import Callable

import numpy as np

from pullback.ir.graph import Build, Node, Stage
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.identities import rule
from pullback.ir.operations.peel import by_parts, peel, unscaled
from pullback.ir.operations.views import source
from pullback.ir.traits import Trait


def _operands(f: Build, family: str, z: Node) -> tuple[Node, ...]:
    """The operands that a symmetric distribution function takes at z."""
    return (z, f("exp_neg_abs", z)) if family == "logistic" else (z,)


def _family(p: Node) -> str | None:
    """The symmetric distribution function that gives `p`, or some of its parts."""
    inner = source(p)
    parts = map(source, inner.args) if inner.op == "concat" else [inner]
    return next((x.op for x in parts if Trait.SYMMETRIC_CDF in x.traits and x.value is None), None)


def _quantile(f: Build, family: str, p: Node) -> Node | None:
    """z such that p = F(z). It is infinite where p is a constant 0 or 1."""

    def of_part(p: Node) -> Node | None:
        if p.value is not None:
            certain = ((p.value == 0) | (p.value == 1)).all()
            return f.const(np.where(p.value, np.inf, -np.inf)) if certain else None
        if (args := peel(f, p, "select")) and all(arg.value is not None for arg in args[1:]):
            yes, no = map(of_part, args[1:])
            return yes and no and f("select", args[0], yes, no)
        return args[0] if (args := peel(f, p, family)) else None

    return by_parts(f, p, of_part)


def survival(f: Build, p: Node) -> Node | None:
    """1 - p without cancellation, if p is a distribution function or a usual formula for one."""
    op = source(p).op
    if p.value is not None or op not in OPERATIONS:
        return None
    if complement := OPERATIONS[op].complement:
        return complement(f, *peel(f, p, op))  # type: ignore[no-any-return]
    if op == "select":
        condition, yes, no = peel(f, p, op)
        rests = [rest for branch in (yes, no) if (rest := survival(f, branch))]
        return f("select", condition, *rests) if len(rests) == 2 else None
    if op in ("sub", "tail_gap"):
        return _of_difference(f, p)
    return _of_product(f, p) if op == "mul" else None


def _of_product(f: Build, p: Node) -> Node | None:
    """The survival function for -expm1(x), and for Student's t as (c - B) / 2 or B / 2.

    B is `betainc` with a sign, and c is 0 or 2. So 2 - c is exact, and only B is left in the tail.
    """
    inner, factor = source(p).args
    if factor.number == -1 and source(inner).op == "expm1":
        return f("exp", *peel(f, peel(f, p, "mul")[0], "expm1"))
    if factor.number == 0.5 and _is_signed_beta(inner):
        return f("tail_gap", 1.0, p, 1.0)
    if (
        factor.number == 0.5
        and source(inner).op == "sub"
        and _is_signed_beta(source(inner).args[1])
    ):
        whole, tail = peel(f, peel(f, p, "mul")[0], "sub")
        return f("mul", f("add", f("sub", 2.0, whole), tail), 0.5)
    return None


def _is_signed_beta(node: Node) -> bool:
    def is_sign(x: Node) -> bool:
        return x.op == "sign" if x.value is None else bool((np.abs(x.value) <= 1).all())

    factors = [*map(source, source(node).args)] if source(node).op == "mul" else [source(node)]
    return [factor.op for factor in factors if not is_sign(factor)] == ["betainc"]


def _of_difference(f: Build, p: Node) -> Node | None:
    """The survival function for 1 - S, and for a folded distribution's 2 F - 1."""
    op, (a, b, *sign) = source(p).op, source(p).args
    if sign:  # as `_of_product` leaves 1 - B / 2
        return peel(f, p, op)[1] if a.number == sign[0].number == 1 else None
    power = source(b)
    if a.number == 1 and (power.op == "exp" or (power.op == "pow" and power.args[0].positive)):
        return peel(f, p, op)[1]
    whole = unscaled(f, peel(f, p, op)[0], 2.0) if b.number == 1 else None
    return f("mul", rest, 2.0) if whole and (rest := survival(f, whole)) else None


def complement(
    f: Build, p: Node, of_computed: Callable[[Build, Node], Node | None] = survival
) -> Node | None:
    """As `survival`, where p may be joined from several such parts and from constants."""

    def of_part(part: Node) -> Node | None:
        return of_computed(f, part) if part.value is None else f("sub", 1.0, part)

    return by_parts(f, p, of_part) if p.value is None else None


def _in_model(f: Build) -> bool:
    """The reverse pass subtracts probabilities too, and needs none of this."""
    return f.origin.stage not in (Stage.BACKWARD, Stage.CHAIN)


@rule("sub")
def upper_tail(f: Build, a: Node, b: Node) -> Node | None:
    """1 - F(x) is the survival function, which is at least as accurate for every x."""
    return complement(f, b) if a.number == 1 and _in_model(f) else None


def mirrored(f: Build, family: str, b: Node, a: Node) -> Node:
    """F(b) - F(a) for a symmetric F, computed as F(-a) - F(-b) where a is above the median."""
    sign = f("select", f("lt", 0.0, a), -1.0, 1.0)
    tails = (f(family, *_operands(f, family, f("mul", z, sign))) for z in (b, a))
    return f("tail_gap", *tails, sign)


@rule("sub")
def interval_from_its_tail(f: Build, p: Node, q: Node) -> Node | None:
    """F(b) - F(a) = S(a) - S(b) for the survival function S, which is used above the median."""
    if p.value is not None or q.value is not None or not _in_model(f):
        return None
    if family := _family(p) or _family(q):
        b = _quantile(f, family, p)
        a = b and _quantile(f, family, q)
        return mirrored(f, family, b, a) if a and b else None
    if source(p).op != source(q).op:
        return None
    if source(p).op == "expm1":  # the signs of two values of -expm1 have been folded in
        p, q = f("neg", q), f("neg", p)
    if (p_rest := complement(f, p)) and (q_rest := complement(f, q)):
        above = f("lt", 0.5, q)
        tails = f("select", above, p_rest, p), f("select", above, q_rest, q)
        return f("tail_gap", *tails, f("select", above, -1.0, 1.0))
    return None
