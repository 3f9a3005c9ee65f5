"""Into and out of a program: the check of its input, and its output outside the domain."""

import math

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.values import DOUBLE, Pointer, Value, Variable, loop, when, where


def is_inside(finite_input: Value, value: Value) -> Value:
    return finite_input & (value > -math.inf)


def copy_in(target: Pointer | None, source: Pointer, size: Value) -> Value:
    """Whether every number is finite, which the rewrites take for granted."""
    poison = Variable(size.constant(0.0, DOUBLE).splat())

    def copy(offset: Value, lanes: Value) -> None:
        if target:
            target[offset] = lanes
        poison.add(lanes * 0.0)

    whole = size & -WIDTH
    with loop(0, whole, WIDTH) as offset:
        copy(offset, source.lanes(offset))
    with when(whole < size):
        copy(whole, source.load_first(whole, size - whole))
    return ~(~poison.get().equals(0.0)).any()


def copy_out(target: Pointer, source: Pointer, size: Value, keep: Value) -> None:
    with loop(0, size & -WIDTH, WIDTH) as offset:
        target[offset] = where(keep, source.lanes(offset), 0.0)
    with loop(size & -WIDTH, size) as offset:
        target[offset] = where(keep, source[offset], 0.0)
