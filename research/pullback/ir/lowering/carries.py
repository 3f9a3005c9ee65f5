"""What the body of a native loop sees of its operands: placeholders, with bounds for integers."""

import math
from collections.abc import Sequence

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering import integers
from pullback.ir.lowering.tensors import SHORT, columns
from pullback.ir.lowering.values import Tensor, Value, hull, opaque
from pullback.ir.transforms.loops import Carry


def pieces(f: Builder, rows: Node, width: int) -> list[Node]:
    """Rows of a tiny width are held as scalars, so that their zeros fold, and wider ones whole."""
    return columns(f, rows, width) if width <= SHORT else [rows]


def one_row(f: Builder, stack: Value, length: int) -> tuple[Value, dict[Node, Node]]:
    """A stand-in for any of the `length` rows, and what each of its placeholders runs through."""
    if not isinstance(stack, Tensor):
        return opaque(stack, "scan"), {}
    shape = stack.shape[1:]
    parts = {f.placeholder(p.size // length): p for p in pieces(f, stack.node, math.prod(shape))}
    return Tensor(f.concat(list(parts)), shape, stack.bounds), parts


class Carried:
    """One array that a loop carries through at most `length` iterations.

    `value` stands for it in the body. That rests on two assumptions, which only the lowered body
    can confirm: that it stays a tensor, and that an integer stays within guessed bounds.
    """

    def __init__(self, f: Builder, start: Value, dtype: np.dtype, length: int) -> None:
        self._f, self._start, self._length = f, start, length
        self._starts: dict[Node, Node] = {}  # by placeholder
        self._guesses = []
        self.value: Value = opaque(start, "scan")
        if isinstance(start, Tensor):
            self._starts = {f.placeholder(p.size): p for p in self._pieces(start)}
            self._guesses = integers.carry_bounds(start.bounds, length, dtype)
            self.value = Tensor(f.concat(list(self._starts)), start.shape, self._next_guess())

    def revise(self, update: Value) -> bool:
        """Give up an assumption that the body's `update` breaks. True if there was one."""
        value = self.value
        if not isinstance(value, Tensor):
            return False
        if self._starts and not isinstance(update, Tensor):
            self.value, self._starts = opaque(update, "scan"), {}
        elif integers.carry_stays_within(self._start, value.bounds, update, self._length):
            return False
        else:
            self.value = Tensor(value.node, value.shape, self._next_guess())
        return True

    def carries(self, update: Value) -> list[Carry]:
        if not self._starts or not isinstance(update, Tensor):
            return []
        pairs = zip(self._starts.items(), self._pieces(update), strict=True)
        return [Carry(placeholder, start, new) for (placeholder, start), new in pairs]

    def final(self, last: dict[Node, Node], *possible: Value) -> Value:
        """From the `last` value of each placeholder. It is one of the `possible` values."""
        if not isinstance(self.value, Tensor):
            return self.value
        node = self._f.concat([last[placeholder] for placeholder in self._starts])
        return Tensor(node, self.value.shape, hull(*possible))

    def _pieces(self, x: Tensor) -> list[Node]:
        return pieces(self._f, x.node, x.node.size)

    def _next_guess(self) -> tuple[float, float] | None:
        return self._guesses.pop(0) if self._guesses else None


def revised(state: Sequence[Carried], updates: Sequence[Value]) -> bool:
    """Revise them all. True if the body has to be lowered again."""
    changed = [each.revise(update) for each, update in zip(state, updates, strict=True)]
    return any(changed)


def carries_of(state: Sequence[Carried], updates: Sequence[Value]) -> list[Carry]:
    pairs = zip(state, updates, strict=True)
    return [carry for each, update in pairs for carry in each.carries(update)]
