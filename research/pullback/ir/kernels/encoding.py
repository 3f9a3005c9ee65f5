"""How a program lies in memory. The interpreter writes this form and the dispatch loop reads it.

An instruction is `WORDS` 64-bit words:

    opcode + (scalar flags << 16), length, OPERANDS values, OPERANDS steps

An operand is an address or a plain integer; the destination comes first. In iteration t of the
innermost loop it means `value + t * step`. Flag i says that operand i is one number, to be used in
every lane.

A loop is its body between two rows of `Control`, whose words `LoopWord` names.

A kernel writes its result and nothing else. Only the elementwise kernels, `fill`, `gather` and
`matvec` round their length up to whole vectors of `WIDTH` doubles, and where that adds cells, the
result they are given ends at its slot's padding. The last vector that a kernel loads from an
operand may have lanes past its end, which must have no effect on any bit of the result.
"""

from enum import IntEnum

WIDTH = 8
OPERANDS = 7
WORDS = 2 + 2 * OPERANDS
FLAG_SHIFT = 16


class Header(IntEnum):
    """The words of the context that the entry point is handed."""

    CODE = 0
    INPUT = 1
    INPUT_SIZE = 2
    OUTPUT = 3
    OUTPUT_SIZE = 4
    VALUE = 5
    INTERPRET = 6


class Control(IntEnum):
    """The opcodes that the dispatch loop handles itself. Kernels are numbered after them."""

    STOP = 0
    LOOP = 1
    END = 2
    WHILE = 3
    END_WHILE = 4


class LoopWord(IntEnum):
    LIMIT = 1  # the number of iterations, or the address of the condition
    ROWS = 2  # from the opening row to the closing one
    OUTER_ITERATION = 3  # where the opening row keeps the state of the loop around it
    OUTER_FIRST = 4
