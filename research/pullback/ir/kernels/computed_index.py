"""Gathers and scatters by an index that the program computes, and so holds as doubles."""

import math
from collections.abc import Callable

from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import DOUBLE, Value, Variable, loop, when, where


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
