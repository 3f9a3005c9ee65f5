"""Distribution functions far out in a tail, where 1 - F, F(b) - F(a) and log F lose everything.

Each rule is exact in real arithmetic, and works from the tail that is small. A bound that the
model puts on a probability stays.
"""

import math

import numpy as np

from pullback.ir.graph import Build, Node, Stage
from pullback.ir.operations.identities import rule
from pullback.ir.operations.peel import peel, source, unscaled
from pullback.ir.operations.views import as_gather

_OTHER_TAIL = {"gammainc": "gammaincc", "gammaincc": "gammainc"}
_SYMMETRIC = ("ndtr", "logistic", "laplace_cdf", "cauchy_cdf")  # F(-z) = 1 - F(z)


def _cdf(f: Build, family: str, z: Node) -> Node:
    return f(family, z, f("exp_neg_abs", z)) if family == "logistic" else f(family, z)


def _log_cdf(f: Build, family: str, z: Node) -> Node:
    if family == "logistic":
        return f("neg", f("softplus", f("neg", z), f("exp_neg_abs", z)))
    if family == "laplace_cdf":
        below = f("le", z, 0.0)
        near = f("log1p", f("mul", f("exp", f("neg", f("select", below, 0.0, z))), -0.5))
        return f("select", below, f("sub", z, math.log(2)), near)
    return f("log_ndtr", z)


def _family(p: Node) -> str | None:
    """The symmetric distribution function that gives `p`, or some of its parts."""
    inner = source(p)
    parts = map(source, inner.args) if inner.op == "concat" else [inner]
    return next((part.op for part in parts if part.op in _SYMMETRIC and part.value is None), None)


def _quantile(f: Build, family: str, p: Node) -> Node | None:
    """z such that p = F(z). It is infinite where p is a constant 0 or 1."""
    if p.value is not None:
        certain = ((p.value == 0) | (p.value == 1)).all()
        return f.const(np.where(p.value, np.inf, -np.inf)) if certain else None
    if args := peel(f, p, family):
        return f.broadcast(args[0], p.size)
    if (args := peel(f, p, "select")) and all(arg.value is not None for arg in args[1:]):
        yes, no = (_quantile(f, family, arg) for arg in args[1:])
        return yes and no and f.broadcast(f("select", args[0], yes, no), p.size)
    if source(p).op == "concat":
        joined, index = as_gather(p)
        parts = [z for part in joined.args if (z := _quantile(f, family, part))]
        return f.gather(f.concat(parts), index) if len(parts) == len(joined.args) else None
    return None


def _complement(f: Build, p: Node) -> Node | None:
    """1 - p without a subtraction, if p is the value of a distribution function."""
    op = source(p).op
    if op not in (*_SYMMETRIC, *_OTHER_TAIL, "min", "max", "mul", "sub") or p.value is not None:
        return None
    args = peel(f, p, op)
    if op in _SYMMETRIC:
        return f(op, f("neg", args[0]), *args[1:])
    if op in _OTHER_TAIL:
        return f(_OTHER_TAIL[op], *args)
    if op == "mul":
        power = peel(f, args[0], "expm1") if args[1].number == -1 else ()
        return f("exp", *power) if power else None
    if op == "sub":
        return args[1] if args[0].number == 1 and source(args[1]).op == "exp" else None
    inner = _complement(f, args[0]) if args[1].number is not None else None
    return inner and f("max" if op == "min" else "min", inner, f("sub", 1.0, args[1]))


def _in_model(f: Build) -> bool:
    """The reverse pass subtracts probabilities too, and needs none of this."""
    return f.origin.stage not in (Stage.BACKWARD, Stage.CHAIN)


@rule("sub")
def upper_tail(f: Build, a: Node, b: Node) -> Node | None:
    """1 - F(x) is the survival function, and 1 - erf(x) = erfc(x)."""
    # A parameter in (0, 1) is a clipped sigmoid, and a second one would slow many small models.
    if a.number != 1 or not _in_model(f) or source(b).op in ("min", "max"):
        return None
    return f("erfc", *args) if (args := peel(f, b, "erf")) else _complement(f, b)


@rule("log1p")
def log_of_upper_tail(f: Build, x: Node) -> Node | None:
    """log1p(-F(x)) is the logarithm of the survival function, and log1p(expm1(x)) = x."""
    if args := peel(f, x, "expm1"):
        return args[0]
    p = unscaled(f, x, -1.0)
    return f("log", rest) if p and (rest := _complement(f, p)) else None


def _mirrored(f: Build, family: str, b: Node, a: Node) -> Node:
    sign = f("select", f("lt", 0.0, a), -1.0, 1.0)
    return f("tail_gap", *(_cdf(f, family, f("mul", z, sign)) for z in (b, a)), sign)


@rule("sub")
def interval_from_its_tail(f: Build, p: Node, q: Node) -> Node | None:
    """F(b) - F(a) = S(a) - S(b) for the survival function S, which is used above the median."""
    if p.value is not None or q.value is not None or not _in_model(f):
        return None
    if family := _family(p) or _family(q):
        b = _quantile(f, family, p)
        a = b and _quantile(f, family, q)
        return _mirrored(f, family, b, a) if a and b else None
    alike = source(p).op == source(q).op in ("gammainc", "mul", "sub")
    if alike and (p_rest := _complement(f, p)) and (q_rest := _complement(f, q)):
        above = f("lt", 0.5, q)
        tails = f("select", above, p_rest, p), f("select", above, q_rest, q)
        return f("tail_gap", *tails, f("select", above, -1.0, 1.0))
    return None


def _log_gap(f: Build, gap: Node, factor: Node | None) -> Node | None:
    """log(gap * factor), or log |gap| without a factor, with the larger tail taken out."""
    args = peel(f, gap, "tail_gap")
    if not args or (family := source(args[0]).op) not in ("ndtr", "logistic", "laplace_cdf"):
        return None
    if source(args[1]).op != family:
        return None
    logs = [_log_cdf(f, family, peel(f, p, family)[0]) for p in args[:2]]
    larger = f("detach", f("max", *logs))
    rest = f("tail_gap", *(f("expm1", f("sub", x, larger)) for x in logs), args[2])
    return f("add", f("log", f("mul", rest, factor) if factor else f("abs", rest)), larger)


@rule("log")
def log_of_a_tail(f: Build, x: Node) -> Node | None:
    """log F(z) and log(F(b) - F(a)) are computed from log F, which does not underflow."""
    if (family := source(x).op) in ("ndtr", "logistic", "laplace_cdf"):
        return _log_cdf(f, family, peel(f, x, family)[0])
    if x.op == "mul":
        return _log_gap(f, *x.args) or _log_gap(f, x.args[1], x.args[0])
    return _log_gap(f, x, f.const(1.0)) if family == "tail_gap" else None


def _shifted_normal_gap(f: Build, x: Node) -> tuple[Node, Node, Node] | None:
    """b, a and m, if x is exp(log_ndtr(b) - m) - exp(log_ndtr(a) - m), as `logsumexp` writes it."""
    found = []
    if terms := peel(f, x, "add"):
        terms = (unscaled(f, terms[0], 1.0) or terms[0], unscaled(f, terms[1], -1.0) or x)
    for term in terms or peel(f, x, "sub"):
        power = peel(f, term, "exp")
        shifted = power and peel(f, power[0], "sub")
        if shifted and (z := peel(f, shifted[0], "log_ndtr")):
            found.append((z[0], shifted[1]))
    if len(found) == 2 and found[0][1] is found[1][1]:
        return found[0][0], *found[1]
    return None


@rule("add")
def log_of_normal_interval(f: Build, a: Node, b: Node) -> Node | None:
    """log |exp(log_ndtr(b) - m) - exp(log_ndtr(a) - m)| + m = log |ndtr(b) - ndtr(a)|."""
    for logarithm, shift in ((a, b), (b, a)):
        size = peel(f, logarithm.args[0], "abs") if logarithm.op == "log" else ()
        if size and (found := _shifted_normal_gap(f, size[0])) and found[2] is shift:
            return _log_gap(f, _mirrored(f, "ndtr", *found[:2]), None)
    return None


@rule("lt")
def normal_interval_is_reversed(f: Build, a: Node, b: Node) -> Node | None:
    """sign(ndtr(b) - ndtr(a)) < 0 is b < a, also where both round to 1."""
    found = _shifted_normal_gap(f, a.args[0]) if a.op == "sign" and b.number == 0 else None
    return f("lt", *found[:2]) if found else None


@rule("add")
def spelled_out_cdf(f: Build, a: Node, b: Node) -> Node | None:
    """1 + erf(x) = erfc(-x), and 1/2 + atan(x) / pi is Cauchy's distribution function."""
    if b.number == 1 and a.op == "erf":
        return f("erfc", f("neg", a.args[0]))
    angle = unscaled(f, a, 1 / math.pi) if b.number == 0.5 else None
    return f("cauchy_cdf", *angle.args) if angle and angle.op == "atan" else None


@rule("sub")
def spelled_out_laplace_cdf(f: Build, a: Node, b: Node) -> Node | None:
    """1/2 - sign(x) expm1(-|x|) / 2 is Laplace's distribution function."""
    product = unscaled(f, b, 0.5) if a.number == 0.5 else None
    factors = {arg.op: arg for arg in product.args} if product and product.op == "mul" else {}
    if factors.keys() == {"sign", "expm1"}:
        x, size = factors["sign"].args[0], unscaled(f, factors["expm1"].args[0], -1.0)
        if size and size.op == "abs" and size.args[0] is x:
            return f("laplace_cdf", x)
    return None


@rule("select")
def erfc_by_cases(f: Build, condition: Node, yes: Node, no: Node) -> Node | None:
    """2 - erfc |x| for x > 0, and else erfc |x|, is erfc(-x). JAX 0.10 writes `ndtr` so."""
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
