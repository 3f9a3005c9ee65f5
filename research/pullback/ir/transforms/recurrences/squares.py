"""s = sqrt(g(s²)) runs as v = g(v), so that no pass waits for a square root."""

import math
from collections.abc import Sequence

from pullback.ir.graph import between
from pullback.ir.transforms.loops import Carry, History, Recurrence


def squared_carry(recurrence: Recurrence, group: Sequence[Carry]) -> list[History] | None:
    """It holds within rounding. As written, all is NaN after the root of a negative number."""
    f, carry = recurrence.f, group[0]
    if len(group) > 1 or carry.update.op != "sqrt" or carry.links is not None:
        return None
    scale, size = carry.placeholder, carry.start.size
    squares = [node for node in between([scale], [carry.update]) if scale in node.args]
    if any(node.op != "square" for node in squares):
        return None
    variance, failures = f.placeholder(size), f.placeholder(size)
    (update,) = f.substitute(carry.update.args, dict.fromkeys(squares, variance))
    inner = recurrence.with_carries([Carry(variance, f("square", carry.start), update)])
    inner.solve()
    following = f.placeholder(size)
    inner.rows[following] = inner.histories[variance].outgoing(f)
    inner.waiting = [Carry(failures, f.zeros(size), f("add", failures, f("lt", following, 0.0)))]
    inner.solve()
    f.note("the recursion runs on the square of its carry", carry.update.origin)
    roots = f("sqrt", f("select", failures, math.nan, following))
    return [recurrence.history(carry.start, *inner.stack([roots]))]
