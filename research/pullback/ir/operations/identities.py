"""Algebraic identities, applied as each elementwise node is built.

A rule takes the builder and the operands, and returns a replacement or None. Operands of a
commutative operation arrive with vectors before scalars and, among those, constants last.
No rule regroups additions, so none can cancel digits that the model as written keeps, and products
are regrouped only as `ranges.py` allows. The rules of `tail_identities.py`, `log_tails.py`,
`cdf_formulas.py` and `gamma_identities.py` save digits that the model as written loses.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable

from pullback.ir.graph import Build, Node
from pullback.ir.operations.ranges import is_moderate, may_regroup
from pullback.ir.operations.views import source

Rule = Callable[..., Node | None]
RULES: dict[str, list[Rule]] = defaultdict(list)


def simplify(f: Build, op: str, args: tuple[Node, ...]) -> Node | None:
    for each in RULES.get(op, ()):
        if (replacement := each(f, *args)) is not None:
            return replacement
    return None


def rule(op: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[op].append(function)
        return function

    return register


def _negated(x: Node) -> Node | None:
    return x.args[0] if x.op == "mul" and x.args[1].number == -1 else None


def _factor(x: Node) -> tuple[Node, Node] | None:
    """`x` as (rest, factor), if the factor is cheaper than the rest: a scalar or a constant."""
    if x.op != "mul":
        return None
    rest, factor = x.args
    return (rest, factor) if factor.size < rest.size or factor.number is not None else None


@rule("neg")
def negation_is_a_factor(f: Build, x: Node) -> Node | None:
    """-x = x * -1, exactly. Signs then travel with other factors."""
    return f("mul", x, -1.0)


@rule("add")
def add_zero_or_negated(f: Build, a: Node, b: Node) -> Node | None:
    """a + 0 = a and a + -b = a - b, exactly but for the sign of zero."""
    if b.number == 0:
        return a
    if negated := _negated(b):
        return f("sub", a, negated)
    return f("sub", b, negated) if (negated := _negated(a)) else None


@rule("sub")
def subtract_zero_or_negated(f: Build, a: Node, b: Node) -> Node | None:
    """a - 0 = a, 0 - b = -b and a - -b = a + b, exactly but for the sign of zero."""
    if b.number == 0:
        return a
    if a.number == 0:
        return f("neg", b)
    return f("add", a, negated) if (negated := _negated(b)) else None


def _common_factor(f: Build, a: Node, b: Node) -> tuple[Node, Node, Node]:
    """x, y and c such that a = x * c and b = y * c."""
    if a.op == b.op == "mul":
        for (x, c), (y, d) in itertools.product((a.args, a.args[::-1]), (b.args, b.args[::-1])):
            if c is d:
                return x, y, c
    return a, b, f.const(1.0)


@rule("add")
def softplus(f: Build, a: Node, b: Node) -> Node | None:
    """n max(x, 0) + n log1p(exp(-|x|)) = n softplus(x), within an ulp for every x.

    At 0 the slope becomes the true n / 2.
    """
    *terms, factor = _common_factor(f, a, b)
    for ramp, tail in (terms, terms[::-1]):
        if ramp.op == "max" and ramp.args[1].number == 0 and tail.op == "log1p":
            x, power = ramp.args[0], tail.args[0]
            size = _negated(power.args[0]) if power.op == "exp" else None
            if size and size.op == "abs" and size.args[0] is x:
                return f("mul", f("softplus", x, f("exp_neg_abs", x)), factor)
    return None


@rule("add")
def log_sum_of_two(f: Build, a: Node, b: Node) -> Node | None:
    """log(exp(x - m) + exp(y - m)) + m = logaddexp(x, y) for finite m, with no exp to overflow."""
    for logarithm, shift in ((a, b), (b, a)):
        if logarithm.op == "log" and logarithm.args[0].op == "add":
            gaps = [power.args[0] for power in logarithm.args[0].args if power.op == "exp"]
            terms = [gap.args[0] for gap in gaps if gap.op == "sub" and gap.args[1] is shift]
            if len(terms) == 2:
                return f("logaddexp", *terms, f("exp_neg_abs", f("sub", *terms)))
    return None


@rule("mul")
def trivial_product(f: Build, a: Node, b: Node) -> Node | None:
    """a * 1 = a and a * a = square(a), exactly. a * 0 = 0 for finite a, even if a overflows."""
    if b.number == 1:
        return a
    if b.number == 0 and a.finite:
        return b
    return f("square", a) if a is b else None


@rule("mul")
def merge_constants(f: Build, a: Node, b: Node) -> Node | None:
    """(x * c) * d = x * (c * d) for moderate constants, within an ulp. None is made longer."""
    if a.op == "mul" and b.value is not None and is_moderate(b):
        for x, c in (a.args, a.args[::-1]):
            if c.size >= b.size and c.value is not None and is_moderate(c):
                return f("mul", x, f("mul", c, b))
    return None


@rule("mul")
def factors_move_out(f: Build, a: Node, b: Node) -> Node | None:
    """(v * s) * t = v * (s * t) and (v * s) * w = (v * w) * s, within an ulp if one is moderate."""
    for x, other in ((a, b), (b, a)):
        if x.value is None and x.size >= other.size and (split := _factor(x)):
            rest, factor = split
            if not may_regroup(rest, factor, other):
                continue
            if other.size < x.size:
                return f("mul", rest, f("mul", factor, other))
            if other.number is None:
                return f("mul", f("mul", rest, other), factor)
    return None


@rule("div")
def divide_once(f: Build, a: Node, b: Node) -> Node | None:
    """a / b = a * (1 / b) for a moderate constant b or a scalar under a vector.

    It holds within an ulp unless b or 1 / b is subnormal, and XLA takes such a number for 0.
    """
    if b.size < a.size if b.value is None else b.value.all() and is_moderate(b):
        return f("mul", a, f("div", 1.0, b))
    return None


@rule("div")
def factors_leave_a_quotient(f: Build, a: Node, b: Node) -> Node | None:
    """(v * s) / w = (v / w) * s and v / (w * s) = (v / w) / s, within an ulp if one is moderate."""
    if a.value is None and (split := _factor(a)) and may_regroup(*split, b):
        return f("mul", f("div", split[0], b), split[1])
    if b.value is None and (split := _factor(b)) and may_regroup(*split, a):
        return f("div", f("div", a, split[0]), split[1])
    return None


def _with_constant(x: Node) -> tuple[Node, Node] | None:
    """`x` as v * c, for a moderate constant c with no 0 that could hide a huge element of v."""
    for v, c in (x.args, x.args[::-1]) if x.op == "mul" else ():
        if c.value is not None and is_moderate(c) and (v.size < c.size or c.value.all()):
            return v, c
    return None


@rule("square")
def square_of_a_product(f: Build, x: Node) -> Node | None:
    """(v * c)² = v² * c² and (v * c * s)² = (v * s)² * c² for a moderate constant, within 2 ulp."""
    if found := _with_constant(x):
        return f("mul", f("square", found[0]), f("square", found[1]))
    if (split := _factor(x)) and (found := _with_constant(split[0])):
        return f("mul", f("square", f("mul", found[0], split[1])), f("square", found[1]))
    return None


@rule("log")
def log_of_known_forms(f: Build, x: Node) -> Node | None:
    """log(exp(a)) = a, log(sqrt(a)) = log(a) / 2, and log(a * c) = log(a) + log(c) for c > 0.

    These hold to a few ulp of 1 + |result| + |log c|, where c is a moderate constant. Where exp
    overflows, the right side is the truth.
    """
    if x.op == "exp":
        return x.args[0]
    if x.op == "sqrt":
        return f("mul", f("log", x.args[0]), 0.5)
    if x.op == "mul":
        for a, c in (x.args, x.args[::-1]):
            if c.positive and c.value is not None and is_moderate(c):
                return f("add", f("log", a), f("log", c))
    return None


@rule("pow")
def small_powers(f: Build, x: Node, p: Node) -> Node | None:
    """Powers 0, 1, 2, -1 and 1/2 need no `pow`. They agree within an ulp, but for sqrt(-inf)."""
    match p.number:
        case 0:
            return f.const(1.0)
        case 1:
            return x
        case 2:
            return f("square", x)
        case -1:
            return f("div", 1.0, x)
        case 0.5:
            return f("sqrt", x)
    return None


def _may_be_log_of_zero(x: Node) -> bool:
    """Whether x is, but for constants, the logarithm of something that no floor keeps from 0."""
    if x.op in ("add", "mul") and x.args[1].value is not None:
        return _may_be_log_of_zero(x.args[0])
    if x.op != "log":
        return False
    inner = source(x.args[0])
    while inner.op == "min":
        inner = source(inner.args[0])
    return not (inner.op == "max" and (inner.args[1].number or 0) > 0)


def _times_logarithm(logarithm: str) -> Rule:
    def known_multiplier(f: Build, x: Node, y: Node) -> Node | None:
        """xlogy(c, y) = c * log(y) on the rows where c is not 0, and 0 on the others, exactly."""
        if x.value is None:
            return None
        logs = f(logarithm, y)
        if not (logs.finite and x.finite):
            return f("select", f.const(x.value != 0), f("mul", logs, x), 0.0)
        if y.size > 1 and not x.value.all() and _may_be_log_of_zero(logs):  # by underflow
            logs = f("log", f("add", y, f.const(x.value == 0)))
        return f("mul", logs, x)

    return known_multiplier


rule("xlogy")(_times_logarithm("log"))
rule("xlog1py")(_times_logarithm("log1p"))


@rule("abs")
def size_of_a_positive(f: Build, x: Node) -> Node | None:
    """|x| = x for x >= 0, exactly."""
    return x if x.positive or x.op in ("abs", "square") else None


@rule("max")
def no_lower_bound(f: Build, a: Node, b: Node) -> Node | None:
    """max(a, -inf) = a, exactly."""
    return a if b.number == -math.inf else None


@rule("min")
def no_upper_bound(f: Build, a: Node, b: Node) -> Node | None:
    """min(a, inf) = a, exactly."""
    return a if b.number == math.inf else None


@rule("select")
def trivial_choice(f: Build, condition: Node, yes: Node, no: Node) -> Node | None:
    """A choice between equals is none, and a negated condition swaps the branches, exactly."""
    if yes is no:
        return yes
    return f("select", condition.args[0], no, yes) if condition.op == "not" else None


def _surely_finite(f: Build, x: Node) -> bool:
    """Whether a test of x for infinity or NaN may go.

    The model's own test stays unless x cannot overflow. One inside a NumPyro distribution goes if
    only overflow could trip it, since the log density is then not finite anyway.
    """
    return x.never_overflows or (x.finite and f.origin.source.in_log_prob())


@rule("is_finite")
def known_to_be_finite(f: Build, x: Node) -> Node | None:
    """is_finite(x) is true where `_surely_finite` says so."""
    return f.const(1.0) if _surely_finite(f, x) else None


@rule("eq")
def finite_equals(f: Build, a: Node, b: Node) -> Node | None:
    """x == x, and x is no infinity, where `_surely_finite` says so."""
    if (a is b or b.number in (math.inf, -math.inf)) and _surely_finite(f, a):
        return f.const(a is b)
    return None


@rule("lt")
@rule("le")
def finite_between_infinities(f: Build, a: Node, b: Node) -> Node | None:
    """-inf < x < inf, where `_surely_finite` says so."""
    below = b.number == math.inf and _surely_finite(f, a)
    return f.const(1.0) if below or (a.number == -math.inf and _surely_finite(f, b)) else None


@rule("le")
def positive_is_not_negative(f: Build, a: Node, b: Node) -> Node | None:
    """0 <= x for positive x, even if it underflows."""
    return f.const(1.0) if a.number == 0 and b.positive and b.finite else None


@rule("not")
def double_negation(f: Build, x: Node) -> Node | None:
    """not not x = x, as x is 0 or 1."""
    return x.args[0] if x.op == "not" else None


@rule("and")
def trivial_conjunction(f: Build, a: Node, b: Node) -> Node | None:
    """a and true = a and a = a; a and false = false. Exact, as a is 0 or 1."""
    return a if b.number == 1 or a is b else b if b.number == 0 else None


@rule("or")
def trivial_disjunction(f: Build, a: Node, b: Node) -> Node | None:
    """a or false = a or a = a; a or true = true. Exact, as a is 0 or 1."""
    return a if b.number == 0 or a is b else b if b.number == 1 else None


@rule("and")
def spelled_out_finiteness(f: Build, a: Node, b: Node) -> Node | None:
    """x == x and x != inf and x != -inf is is_finite(x), exactly."""
    tests = [test for side in (a, b) for test in (side.args if side.op == "and" else [side])]
    same = [t.args[0] for t in tests if t.op == "eq" and t.args[0] is t.args[1]]
    unequal = [t.args[0].args for t in tests if t.op == "not" and t.args[0].op == "eq"]
    if len(tests) != 3 or len(same) != 1:
        return None
    bounds = {bound.number for x, bound in unequal if x is same[0]}
    return f("is_finite", same[0]) if bounds == {math.inf, -math.inf} else None
