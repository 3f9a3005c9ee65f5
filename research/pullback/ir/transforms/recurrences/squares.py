"""s = sqrt(g(s²)) runs as v = g(v), so that no iteration waits for a square root."""

import math
from collections.abc import Sequence

from pullback.ir.graph import Node, between
from pullback.ir.transforms.loops import Carry, History, Recurrence, scan
from pullback.ir.transforms.when import when


def squared_carry(recurrence: Recurrence, group: Sequence[Carry]) -> list[History] | None:
    """The history of a scale whose update reads only its square, as in GARCH.

    The loop as written forms the same squares, so the range is the same and the values agree within
    rounding. As there, every value after the root of a negative number is NaN.
    """
    f, carry = recurrence.f, group[0]
    if len(group) > 1 or carry.update.op != "sqrt" or carry.links is not None:
        return None
    scale, size = carry.placeholder, carry.start.size
    squares = [node for node in between([scale], [carry.update]) if scale in node.args]
    if any(node.op != "square" for node in squares):
        return None
    variance = f.placeholder(size)
    (update,) = f.substitute(carry.update.args, dict.fromkeys(squares, variance))
    inner = recurrence.with_carries([Carry(variance, f("square", carry.start), update)])
    inner.solve()
    variances = inner.histories[variance].outgoing(f)
    negative = f("lt", variances, 0.0)

    def failures() -> Node:
        count, row = f.placeholder(size), f.placeholder(size)
        total = Carry(count, f.zeros(size), f("add", count, row))
        return scan(f, inner.length, inner.reverse, [total], {row: negative})[0].outgoing(f)

    spoiled = when(f, f.sum(negative), failures, rare=True)
    f.note("the recursion runs on the square of its carry", carry.update.origin)
    return [recurrence.history(carry.start, f("sqrt", f("select", spoiled, math.nan, variances)))]
