"""What holds of an operation whatever its operands are. Rewrites ask this, not for its name."""

import enum


class Trait(enum.Flag):
    """Each operation states its traits. Claims about size hold barring overflow and underflow."""

    NONE = 0
    COMMUTATIVE = enum.auto()  # its two operands may change places
    TRUTH = enum.auto()  # the result is 0 or 1, even for NaN
    UNIT_SIZE = enum.auto()  # the result is 0 or about ±1, so as a factor it changes no range
    POSITIVE = enum.auto()  # the result is positive or NaN
    KEEPS_POSITIVE = enum.auto()  # the result is positive if all operands are
    KEEPS_FINITE = enum.auto()  # the result is finite if all operands are
    FINITE_ON_POSITIVE = enum.auto()  # the same, if the last operand is also positive
    NO_OVERFLOW = enum.auto()  # as KEEPS_FINITE, but even for the largest floats
    KEEPS_OFFSET = enum.auto()  # it moves, adds or scales, so an offset such as a date's survives
    CHOICE = enum.auto()  # each element of the result is an element of an operand
    MAXIMUM = enum.auto()  # each element of the result is the largest of those that it reads
    LINEAR = enum.auto()  # in all operands together
    SCALES_FIRST = enum.auto()  # linear in the first operand, with the second as coefficients
    SCALES_SECOND = enum.auto()  # the reverse
    SYMMETRIC_CDF = enum.auto()  # a distribution function with F(-z) = 1 - F(z)


# Those of an operation whose results are its operands' elements, or their sizes.
MOVES = Trait.KEEPS_POSITIVE | Trait.KEEPS_FINITE | Trait.NO_OVERFLOW | Trait.KEEPS_OFFSET
