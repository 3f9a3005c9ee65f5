"""Triangular solves and factors that are too small to gain by BLAS and LAPACK."""

import math

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import (
    DOUBLE,
    Pointer,
    Value,
    Variable,
    first_lanes,
    loop,
    when,
    where,
)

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
            with when(n >= WIDTH), loop(0, count) as row, loop(0, n) as i:
                out[(first + row) * n + i * forwards] = solved[i * lanes + row]
            with when(n < WIDTH), loop(0, n) as i, loop(0, count) as row:  # the longer loop inside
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


def cholesky(operands: Operands) -> None:
    """Lower factors of `length` matrices, from their lower triangles. A failure gives NaN."""
    n = operands.integer(2)
    with loop(0, operands.length * n * n, n * n) as start:
        out, source = operands.doubles(0) + start, operands.doubles(1) + start
        failed = Variable(n < 0)

        def remainders(first: Value, count: int, j: Value) -> list[Value]:
            """What the earlier columns leave of column j, in `count` rows whose sums overlap."""
            rows = [(first + ahead) * n for ahead in range(count)]
            rests = [Variable(source[row + j]) for row in rows]
            with loop(0, j) as k:
                for row, rest in zip(rows, rests, strict=True):
                    rest.set(rest.get() - (out + row)[k] * (out + j * n)[k])
            return [rest.get() for rest in rests]

        with loop(0, n) as j:
            (square,) = remainders(j, 1, j)
            failed.set(failed.get() | ~(square > 0.0))
            out[j * n + j] = root = square.intrinsic("sqrt")
            scale, done = 1.0 / root, Variable(j + 1)
            for count in 4, 1:
                with loop(done.get(), n - (count - 1), count) as i:
                    for ahead, rest in enumerate(remainders(i, count, j)):
                        out[(i + ahead) * n + j] = rest * scale
                        out[j * n + i + ahead] = rest.constant(0.0)
                    done.add(count)
        with when(failed.get(), likely=False), loop(0, n * n) as i:
            out[i] = n.constant(math.nan, DOUBLE)


def lu(operands: Operands) -> None:
    """`length` column-major LU factorisations, each followed by its pivots and order of rows."""
    n = operands.integer(2)
    with loop(0, operands.length) as member:
        out = operands.doubles(0) + member * n * (n + 2)
        source, pivots, order = operands.doubles(1) + member * n * n, out + n * n, out + n * (n + 1)
        with loop(0, n * n) as i:
            out[i] = source[i]
        with loop(0, n) as i:
            order[i] = i.to_double()
        with loop(0, n) as k:
            column = out + k * n
            best = _largest(column, k, n)
            pivots[k] = best.to_double()
            order[k], order[best] = order[best], order[k]
            with loop(0, n * n, n) as other:
                out[other + k], out[other + best] = out[other + best], out[other + k]
            scale = where(column[k].equals(0.0), 1.0, 1.0 / column[k])
            with loop(k + 1, n) as i:
                column[i] = factor = column[i] * scale
                with loop((k + 1) * n, n * n, n) as other:
                    out[other + i] -= factor * out[other + k]


def _largest(column: Pointer, start: Value, stop: Value) -> Value:
    """The position of the first element of the largest magnitude."""
    best, size = Variable(start), Variable(abs(column[start]))
    with loop(start + 1, stop) as i:
        is_larger = abs(column[i]) > size.get()
        best.set(where(is_larger, i, best.get()))
        size.set(where(is_larger, abs(column[i]), size.get()))
    return best.get()
