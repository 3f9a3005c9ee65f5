"""Triangular solves that are too small to gain by BLAS."""

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import Value, Variable, first_lanes, loop, when, where

AT_ONCE = 4 * WIDTH  # right-hand sides


def solve(operands: Operands) -> None:
    """Forward substitution for `length` systems, with a right-hand side in each lane.

    All steps through memory come from a table, so it solves backwards and transposed as well.
    """
    table, solved = operands.indices(3), operands.doubles(4)
    n, m, unit, *steps = (table[i] for i in range(10))
    next_lower, down, across, next_right, next_row, along, forwards = steps
    with loop(0, operands.length) as system:
        out = operands.doubles(0) + (system * m * n + where(forwards > 0, n.constant(0), n - 1))
        lower = operands.doubles(1) + system * next_lower
        right = operands.doubles(2) + system * next_right

        def some_rows(first: Value, lanes: int) -> None:
            starts = range(0, lanes, WIDTH)
            count = where(m - first < lanes, m - first, lanes)
            with loop(0, n) as i, loop(0, count) as row:
                solved[i * lanes + row] = right[(first + row) * next_row + i * along]
            with loop(0, n) as i:
                inside = [first_lanes(count - start) for start in starts]
                rests = [
                    Variable(where(keep, solved.lanes(i * lanes + start), 0.0))
                    for keep, start in zip(inside, starts, strict=True)
                ]
                with loop(0, i) as k:
                    entry = lower[i * down + k * across]
                    for start, rest in zip(starts, rests, strict=True):
                        rest.set(rest.get() - solved.lanes(k * lanes + start) * entry)
                scale = where(unit > 0, 1.0, 1.0 / lower[i * (down + across)])
                for start, rest in zip(starts, rests, strict=True):
                    solved[i * lanes + start] = rest.get() * scale
            with loop(0, count) as row, loop(0, n) as i:
                out[(first + row) * n + i * forwards] = solved[i * lanes + row]

        with when(m.equals(1)), loop(0, n) as i:
            rest = Variable(right[i * along])
            with loop(0, i) as k:
                rest.set(rest.get() - out[k * forwards] * lower[i * down + k * across])
            out[i * forwards] = rest.get() * where(unit > 0, 1.0, 1.0 / lower[i * (down + across)])
        with when(m > 1):
            most = (m + (AT_ONCE - WIDTH - 1)) & -AT_ONCE
            with loop(0, most, AT_ONCE) as first:
                some_rows(first, AT_ONCE)
            with when(most < m):
                some_rows(most, WIDTH)
