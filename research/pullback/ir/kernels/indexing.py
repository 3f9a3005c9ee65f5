"""Kernels that move numbers: copies, gathers, and the sums that are their transposes.

The sums add into their destination. `operations/index_plans.py` picks among them by the shape of
an index that is data. A table of runs is: their count, then a (position, length) pair for each.
`take` and the `put`s have an index that the program computes, and so holds as doubles.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.products import totals
from pullback.ir.kernels.running_sums import add_up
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


def copy_scalar(operands: Operands) -> None:
    operands.doubles(0)[0] = operands.doubles(1)[0]


def copy(operands: Operands) -> None:
    """out[:] = a, writing nothing past the end."""
    _store_exactly(operands.doubles(0), operands.stream(1), operands.length)


def _store_exactly(out: Pointer, read: Callable[[Value], Value], length: Value) -> None:
    whole = length & -WIDTH
    with loop(0, whole, WIDTH) as offset:
        out[offset] = read(offset)
    with when(whole < length):
        out.store_first(whole, read(whole), length - whole)


def fill(operands: Operands) -> None:
    """out[:] = a, in whole vectors."""
    out, read = operands.doubles(0), operands.stream(1)
    with loop(0, operands.length, WIDTH) as offset:
        out[offset] = read(offset)


def gather(operands: Operands) -> None:
    """out[i] = source[index[i]]"""
    out, read = operands.doubles(0), operands.gathered(1)
    with loop(0, operands.length, WIDTH) as offset:
        out[offset] = read(offset)


def scatter(operands: Operands) -> None:
    """out[index[i]] += source[i]"""
    out, source, index = operands.doubles(0), operands.doubles(1), operands.indices(2)

    def step(i: Value) -> None:
        target = index[i]
        out[target] = out[target] + source[i]

    length = operands.length
    with loop(0, length & -4, 4) as i:
        for ahead in range(4):
            step(i + ahead)
    with loop(length & -4, length) as i:
        step(i)


@contextmanager
def _runs(table: Pointer) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over a table of runs, giving each one's position, first row and length."""
    count = table[0]
    row = Variable(count.constant(0))
    with loop(0, count * 2, 2) as entry:
        length = table[entry + 2]
        yield table[entry + 1], row.get(), length
        row.add(length)


def repeat_runs(operands: Operands) -> None:
    """A gather whose index stays the same for runs of rows.

    A run's last vector spills into the runs after it, which overwrite that. From the row `tail` on,
    a vector would spill out of the result, so those rows are written one by one.
    """
    out, source = operands.doubles(0), operands.doubles(1)
    tail = operands.length - (WIDTH - 1)
    with _runs(operands.indices(2)) as (position, row, length):
        value, end = source[position], row + length
        with when(end <= tail, likely=True), loop(row, end, WIDTH) as offset:
            out[offset] = value.splat()
        with when(end > tail, likely=False):
            with loop(row, tail, WIDTH) as offset:
                out[offset] = value.splat()
            with loop(where(row > tail, row, tail), end) as offset:
                out[offset] = value


def sum_runs(operands: Operands) -> None:
    """A scatter whose index stays the same for runs of rows."""
    out, source = operands.doubles(0), operands.doubles(1)
    with _runs(operands.indices(2)) as (position, row, length):
        out[position] = out[position] + add_up((source + row).lanes, length)


def sum_short_runs(operands: Operands) -> None:
    """`sum_runs` where each run fits in a vector and the targets follow each other.

    Sums across lanes are what short runs cost, and `WIDTH` runs share theirs.
    """
    out, source, table = operands.doubles(0), operands.doubles(1), operands.indices(2)
    count, out = table[0], out + table[1]
    row = Variable(count.constant(0))

    def lanes(run: Value) -> Value:
        first, length = row.get(), table[run * 2 + 2]
        row.add(length)
        return where(first_lanes(length), source.lanes(first), 0.0)

    with loop(0, count & -WIDTH, WIDTH) as run:
        out[run] = out.lanes(run) + totals([lanes(run + ahead) for ahead in range(WIDTH)])
    with loop(count & -WIDTH, count) as run:
        out[run] = out[run] + lanes(run).total()


def copy_ranges(operands: Operands) -> None:
    """A gather whose index counts up for runs of rows, as in a part of a matrix."""
    out, source = operands.doubles(0), operands.doubles(1)
    with _runs(operands.indices(2)) as (position, row, length):
        _store_exactly(out + row, (source + position).lanes, length)


def sum_ranges(operands: Operands) -> None:
    """A scatter whose index counts up for runs of rows."""
    out, source = operands.doubles(0), operands.doubles(1)
    with _runs(operands.indices(2)) as (position, row, length):
        target, own = out + position, source + row
        _store_exactly(target, lambda at: target.lanes(at) + own.lanes(at), length)


def sum_groups(operands: Operands) -> None:
    """A scatter onto few targets, as a sum over each one's rows, so that no store is awaited."""
    out, source, rows = operands.doubles(0), operands.doubles(1), operands.indices(3)
    with _runs(operands.indices(2)) as (position, first, length):
        sums = [Variable(length.constant(0.0, DOUBLE)) for _ in range(4)]
        whole = first + (length & -4)
        with loop(first, whole, 4) as i:
            for ahead, partial in enumerate(sums):
                partial.add(source[rows[i + ahead]])
        with loop(whole, first + length) as i:
            sums[0].add(source[rows[i]])
        a, b, c, d = (partial.get() for partial in sums)
        out[position] = out[position] + ((a + b) + (c + d))


def tile(operands: Operands) -> None:
    """out = source[:period], again and again.

    A tile's last vector spills into the next, except where it would spill out of the result.
    """
    out, source, period = operands.doubles(0), operands.doubles(1), operands.integer(2)
    length, done = operands.length, Variable(period.constant(0))
    with loop(0, length - ((period + (WIDTH - 1)) & -WIDTH) + 1, period) as start:
        with loop(0, period, WIDTH) as offset:
            out[start + offset] = source.lanes(offset)
        done.set(start + period)
    with loop(done.get(), length, period) as start:
        with loop(0, period & -WIDTH, WIDTH) as offset:
            out[start + offset] = source.lanes(offset)
        with loop(period & -WIDTH, period) as offset:
            out[start + offset] = source[offset]


def sum_tiles(operands: Operands) -> None:
    """out[:period] += each row of `source`, taken as a matrix of that width."""
    out, source, period = operands.doubles(0), operands.doubles(1), operands.integer(2)
    with loop(0, period, WIDTH) as offset:
        total = Variable(period.constant(0.0, DOUBLE).splat())
        with loop(offset, operands.length, period) as start:
            total.add(source.lanes(start))
        sums, left = out.lanes(offset) + total.get(), period - offset
        with when(left >= WIDTH):
            out[offset] = sums
        with when(left < WIDTH):
            out.store_first(offset, sums, left)


def take(operands: Operands) -> None:
    """out[i] = source[index[i]]. An index that is out of range gives NaN."""
    out, source, index = (operands.doubles(position) for position in range(3))
    size = operands.integer(3).to_double()
    with loop(0, operands.length, unroll=True) as i:
        at, found = index[i], Variable(size.constant(math.nan))
        with when((at >= 0.0) & (at < size), likely=True):
            found.set(source[at.to_integer()])
        out[i] = found.get()


def put(operands: Operands) -> None:
    """out[index[i]] += source[i]"""
    _combine(operands, lambda old, x: old + x)


def put_extreme(operands: Operands) -> None:
    """The largest of each target's elements, the least if `sign` is -1, or NaN if it has one."""
    sign = operands.integer(4).to_double()
    _start_at(operands, sign * -math.inf)
    _combine(operands, lambda old, x: where((x * sign > old * sign) | ~x.equals(x), x, old))


def put_product(operands: Operands) -> None:
    """The product of each target's elements."""
    _start_at(operands, operands.length.constant(1.0, DOUBLE))
    _combine(operands, lambda old, x: old * x)


def _start_at(operands: Operands, value: Value) -> None:
    out = operands.doubles(0)
    with loop(0, operands.integer(3), unroll=True) as i:
        out[i] = value


def _combine(operands: Operands, function: Callable[[Value, Value], Value]) -> None:
    """out[index[i]] = function(out[index[i]], source[i]). An index out of range is skipped."""
    out, source, index = (operands.doubles(position) for position in range(3))
    size = operands.integer(3).to_double()
    with loop(0, operands.length, unroll=True) as i:
        at = index[i]
        with when((at >= 0.0) & (at < size), likely=True):
            target = at.to_integer()
            out[target] = function(out[target], source[i])
