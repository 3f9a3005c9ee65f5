"""Logarithms of distribution functions, of survival functions and of the mass of intervals.

Each rule is exact in real arithmetic. Where the function's record has a `logarithm`, the result
keeps its digits however far out it is, and otherwise until the probability underflows.

NumPyro's distributions clip a probability to within rounding of 0 and 1, which stops a log density
at -36. These rules need no such clip, and drop it. One that the model applies itself stays.
"""

import math
from collections.abc import Callable

from pullback.ir.graph import Build, Node
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.identities import rule
from pullback.ir.operations.peel import by_parts, peel, unscaled
from pullback.ir.operations.tail_identities import complement, mirrored, survival
from pullback.ir.operations.views import source

_TINY, _NEARLY_ONE = 1e-30, 1 - 1e-6  # beyond these, a bound is about rounding, even in float32
_FLOOR = 1e-300  # takes the place of the clip, so that a tail that underflows is not -inf


def is_rounding_clip(node: Node) -> bool:
    """Whether this `max` or `min` is how a NumPyro distribution keeps a probability off 0 or 1."""
    if node.op not in ("max", "min") or (bound := node.args[1].number) is None or bound == _FLOOR:
        return False
    tight = 0 <= bound < _TINY if node.op == "max" else _NEARLY_ONE < bound <= 1
    return tight and node.origin.source.in_log_prob()


def _unclipped(f: Build, p: Node) -> tuple[Node, float] | None:
    """The distribution function under NumPyro's clip, and the clip's upper bound."""
    bounds, inner = {"max": -math.inf, "min": math.inf}, p
    while inner.value is None and is_rounding_clip(clip := source(inner)):
        bounds[clip.op] = clip.args[1].number or 0.0
        inner = peel(f, inner, clip.op)[0]
    if inner is p or not complement(f, inner, _survival_or_expm1):
        return None

    def of_part(part: Node) -> Node:
        return (
            part if part.value is None else f.const(part.value.clip(bounds["max"], bounds["min"]))
        )

    return by_parts(f, inner, of_part) or inner, bounds["min"]


def _survival_or_expm1(f: Build, p: Node) -> Node | None:
    return f("neg", f("expm1", *args)) if (args := peel(f, p, "exp")) else survival(f, p)


def _exact_log(f: Build, p: Node) -> Node | None:
    """log(p), if p is a distribution function that has a logarithm of its own."""
    op = source(p).op
    logarithm = OPERATIONS[op].logarithm if op in OPERATIONS and p.value is None else None
    return logarithm(f, *peel(f, p, op)) if logarithm else None


def _log_with_floor(f: Build, p: Node, near_one: bool) -> Node | None:
    """log(p) without NumPyro's clip. With `near_one`, a result close to 0 keeps its digits too."""

    def of_part(p: Node) -> Node:
        if p.value is not None:
            return f("log", p)
        if args := peel(f, p, "exp"):
            return f("min", *args, 0.0)
        if logs := _exact_log(f, p):
            return logs
        floored, rest = f("max", p, _FLOOR), survival(f, p) if near_one else None
        return f("log_probability", rest, floored) if rest else f("log", floored)

    return by_parts(f, p, of_part)


@rule("log")
def log_of_clipped_cdf(f: Build, x: Node) -> Node | None:
    """log(clip(F)) = log F, where the clip is NumPyro's."""
    found = _unclipped(f, x)
    # NumPyro takes the mass of an interval from two such logarithms, and then bounds F below 1.
    return _log_with_floor(f, found[0], near_one=found[1] < 1) if found else None


@rule("log1p")
def log_of_upper_tail(f: Build, x: Node) -> Node | None:
    """log1p(-F) is the logarithm of the survival function, and log1p(expm1(x)) = x.

    A tiny F keeps its digits too, except under NumPyro's clip, where the result is a log density.
    """
    if args := peel(f, x, "expm1"):
        return args[0]
    if source(x).op != "mul" or not (source(x).args[1].number or 0) < 0:
        return None
    inner, factor = peel(f, x, "mul")
    p = f("mul", inner, f("neg", factor))
    if (found := _unclipped(f, p)) and (rest := complement(f, found[0], _survival_or_expm1)):
        return _log_with_floor(f, rest, near_one=False)
    return _log_survival(f, p, _survival_or_expm1)


def _log_survival(f: Build, p: Node, of_part: Callable[[Build, Node], Node | None]) -> Node | None:
    """log(1 - p). Constant bounds on a distribution function become bounds on the logarithm."""
    clip = source(p)
    if clip.op in ("min", "max") and (bound := clip.args[1].number) is not None and bound <= 1:
        logs = _log_survival(f, peel(f, p, clip.op)[0], survival)
        return logs and f("max" if clip.op == "min" else "min", logs, f("log1p", -bound))
    if not (rest := complement(f, p, of_part)):
        return None
    if rest.op == "exp":
        return rest.args[0]
    return _exact_log(f, rest) or f("log_probability", p, rest)


def _log_gap(f: Build, gap: Node, factor: Node | None) -> Node | None:
    """log(gap * factor), or log |gap| without a factor, with the larger tail taken out."""
    args = peel(f, gap, "tail_gap")
    logs = [log for p in args[:2] if (log := _exact_log(f, p))]
    if len(logs) < 2:
        return None
    larger = f("detach", f("max", *logs))
    rest = f("tail_gap", *(f("expm1", f("sub", x, larger)) for x in logs), args[2])
    return f("add", f("log", f("mul", rest, factor) if factor else f("abs", rest)), larger)


@rule("log")
def log_of_a_tail(f: Build, x: Node) -> Node | None:
    """log F(z) and log(F(b) - F(a)) are computed from log F, which does not underflow."""
    if x.op == "mul":
        return _log_gap(f, *x.args) or _log_gap(f, x.args[1], x.args[0])
    return _log_gap(f, x, f.const(1.0)) if source(x).op == "tail_gap" else _exact_log(f, x)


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
    """log |exp(log_ndtr(b) - m) - exp(log_ndtr(a) - m)| + m = log |ndtr(b) - ndtr(a)|.

    The right side keeps its digits above the median too, where both logarithms are nearly 0.
    """
    for logarithm, shift in ((a, b), (b, a)):
        size = peel(f, logarithm.args[0], "abs") if logarithm.op == "log" else ()
        if size and (found := _shifted_normal_gap(f, size[0])) and found[2] is shift:
            return _log_gap(f, mirrored(f, "ndtr", *found[:2]), None)
    return None


@rule("lt")
def normal_interval_is_reversed(f: Build, a: Node, b: Node) -> Node | None:
    """sign(ndtr(b) - ndtr(a)) < 0 is b < a, also where both round to 1."""
    found = _shifted_normal_gap(f, a.args[0]) if a.op == "sign" and b.number == 0 else None
    return f("lt", *found[:2]) if found else None
