"""What a kernel sees of the instruction that it runs."""

from collections.abc import Callable

from pullback.ir.kernels.encoding import FLAG_SHIFT, OPERANDS, WIDTH
from pullback.ir.kernels.values import INDEX, Pointer, Value, pack, where


class Operands:
    """The decoded words of one instruction in one iteration of its loop."""

    def __init__(self, words: Pointer, iteration: Value) -> None:
        self._words = words
        self._iteration = iteration

    @property
    def length(self) -> Value:
        return self._words[1]

    def in_iteration(self, iteration: Value) -> "Operands":
        """For a kernel that is a loop of its own."""
        return Operands(self._words, iteration)

    def integer(self, position: int) -> Value:
        return self._words[2 + position] + self._iteration * self._words[2 + OPERANDS + position]

    def doubles(self, position: int) -> Pointer:
        return Pointer(self.integer(position))

    def indices(self, position: int) -> Pointer:
        return Pointer(self.integer(position), INDEX)

    def stream(self, position: int) -> Callable[[Value], Value]:
        """A reader of the lanes at an offset, for an operand that may be a vector or a scalar."""
        start = self.doubles(position)
        is_vector = (self._words[0] & (1 << FLAG_SHIFT + position)).equals(0)
        keep = where(is_vector, self.length.constant(-1), 0)
        everywhere = start[0].splat()
        # Reading a vector across a scalar that was just stored would stall, so a scalar's unused
        # reads are sent to the instruction itself.
        source = Pointer(where(is_vector, start.address, self._words.address))
        return lambda offset: where(is_vector, source.lanes(offset & keep), everywhere)

    def gathered(self, position: int) -> Callable[[Value], Value]:
        """A reader of `source[index]`, given as two operands."""
        source, index = self.doubles(position), self.indices(position + 1)
        return lambda offset: pack([source[index[offset + lane]] for lane in range(WIDTH)])


Kernel = Callable[[Operands], None]
