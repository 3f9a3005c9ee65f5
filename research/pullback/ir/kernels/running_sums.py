"""Sums that a kernel's loop keeps in vector registers."""

from collections.abc import Callable

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.transcendental import log1p
from pullback.ir.kernels.values import DOUBLE, Value, Variable, first_lanes, loop, when, where


class RunningSum:
    """Two sums of vectors take turns, so that additions overlap."""

    def __init__(self, like: Value) -> None:
        self._even, self._odd = (Variable(like.constant(0.0, DOUBLE).splat()) for _ in range(2))

    def add(self, value: Value, inside: Value | None = None) -> None:
        """Only the lanes that are `inside`, if that is given."""
        newest = self._even.get() + (value if inside is None else where(inside, value, 0.0))
        self._even.set(self._odd.get())
        self._odd.set(newest)

    def lanes(self) -> Value:
        return self._even.get() + self._odd.get()


class SoftplusSum:
    """A sum of softplus with one logarithm for many rows: sum log(1 + d) = log prod(1 + d).

    The product is kept less 1, so tiny terms survive. As d <= 1, `MOST_ROWS` cannot overflow it.
    """

    MOST_ROWS = 512 * WIDTH

    def __init__(self, like: Value) -> None:
        zero = like.constant(0.0, DOUBLE).splat()
        self._ramps, self._even, self._odd = (Variable(zero) for _ in range(3))

    def add(self, x: Value, exp_neg_abs: Value, inside: Value | None = None) -> None:
        counts = ~(x < 0.0) if inside is None else inside & ~(x < 0.0)
        self._ramps.add(where(counts, x, 0.0))
        d = exp_neg_abs if inside is None else where(inside, exp_neg_abs, 0.0)
        newest = self._even.get() * (d + 1.0) + d
        self._even.set(self._odd.get())
        self._odd.set(newest)

    def lanes(self) -> Value:
        even, odd = self._even.get(), self._odd.get()
        return self._ramps.get() + log1p(even * (odd + 1.0) + odd)


def add_up(at: Callable[[Value], Value], length: Value) -> Value:
    """The sum of the first `length` numbers that `at` gives, a vector at a time."""
    total, whole = RunningSum(length), length & -WIDTH
    with loop(0, whole, WIDTH) as offset:
        total.add(at(offset))
    with when(whole < length):
        total.add(at(whole), first_lanes(length - whole))
    return total.lanes().total()
