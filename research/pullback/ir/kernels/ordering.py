"""Sorting."""

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import (
    DOUBLE,
    INDEX,
    WORD,
    Pointer,
    Value,
    Variable,
    loop,
    on_stack,
    repeat,
    when,
    where,
)

_COUNTED = 96  # up to this width, comparing all pairs in vectors beats merging


def argsort(operands: Operands) -> None:
    """The positions that sort each row of `width` keys: stably, with NaN last."""
    width = operands.integer(2)
    with loop(0, operands.length, width) as first:
        row, keys = operands.doubles(0) + first, operands.doubles(1) + first
        numbers = Variable(width.constant(0))  # the keys that are not NaN
        with loop(0, width) as i:
            numbers.add(where(keys[i].equals(keys[i]), i.constant(1), 0))
        is_counted = (width <= _COUNTED) & numbers.get().equals(width)
        with when(is_counted):
            _rank(row, keys, width)
        with when(~is_counted):
            _merge_sort(row, keys, width, numbers.get())


def _rank(row: Pointer, keys: Pointer, width: Value) -> None:
    """A key's place is the count of smaller keys, or the next place that no equal key has taken."""
    free = width.constant(-1.0, DOUBLE)
    with loop(0, width) as i:
        row[i] = free
    with loop(0, width, WIDTH) as start:
        own, smaller = keys.lanes(start), Variable(width.constant(0).splat())
        with loop(0, width) as j:
            smaller.add(where(keys[j] < own, j.constant(1).splat(), 0))
        ranks = Pointer(on_stack(width, WORD, WIDTH), WORD)
        ranks[0] = smaller.get()
        with loop(start, _least(start + WIDTH, width)) as i:
            at = Variable(ranks[i - start])
            with repeat(lambda: row[at.get()] > free, start):
                at.add(1)
            row[at.get()] = i.to_double()


def _merge_sort(row: Pointer, keys: Pointer, width: Value, numbers: Value) -> None:
    """The row is room for two lists of 32-bit positions. Each pass merges one into the other."""
    cells = Pointer(row.address, INDEX)
    old, run = Variable(width.constant(0)), Variable(width.constant(1))

    def next_pass() -> None:
        old.set(width - old.get())
        run.set(run.get() * 2)

    with repeat(lambda: run.get() < width, width):  # so that the last pass ends in the first list
        next_pass()
    front, back = Variable(old.get()), Variable(numbers)
    with loop(0, width) as i:
        is_number = keys[i].equals(keys[i])
        with when(is_number, likely=True):
            cells[front.get()] = i
            front.add(1)
        with when(~is_number):
            cells[back.get()] = cells[width + back.get()] = i
            back.add(1)
    run.set(width.constant(1))
    with repeat(lambda: run.get() < width, width):
        with loop(0, numbers, run.get() * 2) as start:
            middle, end = (_least(start + run.get() * runs, numbers) for runs in (1, 2))
            _merge(cells + (width - old.get()), cells + old.get(), keys, start, middle, end)
        next_pass()
    with loop(0, width) as i:  # from the end, since a double covers two positions
        row[width - 1 - i] = cells[width - 1 - i].to_double()


def _merge(
    new: Pointer, old: Pointer, keys: Pointer, start: Value, middle: Value, end: Value
) -> None:
    """Merges the sorted runs old[start:middle] and old[middle:end], with no branch on a key."""
    i, j = Variable(start), Variable(middle)
    with repeat(lambda: (i.get() < middle) & (j.get() < end), start):
        left, right = old[i.get()], old[j.get()]
        takes_right = keys[right] < keys[left]
        new[i.get() + j.get() - middle] = where(takes_right, right, left)
        step = where(takes_right, start.constant(1), 0)
        i.add(1 - step)
        j.add(step)
    with loop(i.get(), middle) as rest:
        new[rest + j.get() - middle] = old[rest]
    with loop(j.get(), end) as rest:
        new[rest] = old[rest]


def _least(a: Value, b: Value) -> Value:
    return where(a < b, a, b)
