"""Kernels whose steps depend on one another."""

import math

from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import DOUBLE, Variable, loop, when, where


def recurrence(operands: Operands) -> None:
    """x = x * a + b for `length` steps, from a start, with x in a register and each one stored.

    The reverse pass of any loop over one number has this form.
    """
    x = Variable(operands.doubles(1)[0])
    with loop(0, operands.length) as t:
        now = operands.in_iteration(t)
        x.set(x.get() * now.doubles(2)[0] + now.doubles(3)[0])
        now.doubles(0)[0] = x.get()


def cumsum(operands: Operands) -> None:
    """Running sums along each row of `width` numbers, from its end if the last operand is set."""
    out, source, width = operands.doubles(0), operands.doubles(1), operands.integer(2)
    reverse = operands.integer(3) > 0
    for backwards, chosen in (False, ~reverse), (True, reverse):
        with when(chosen), loop(0, operands.length, width) as start:
            total = Variable(width.constant(0.0, DOUBLE))
            with loop(0, width, unroll=True) as i:
                at = start + (width - 1 - i if backwards else i)
                total.add(source[at])
                out[at] = total.get()


def row_max(operands: Operands) -> None:
    """The largest of each of `length` rows, or NaN if the row has one."""
    out, source, width = operands.doubles(0), operands.doubles(1), operands.integer(2)
    with loop(0, operands.length) as row:
        best = Variable(width.constant(-math.inf, DOUBLE))
        with loop(0, width, unroll=True) as i:
            x = source[row * width + i]
            best.set(where(x.equals(x), where(x > best.get(), x, best.get()), x))
        out[row] = best.get()
