"""A program made runnable: its code at real addresses, and an arena of its own."""

import copy
from collections.abc import Container

import numpy as np

from pullback.ir.backends import dispatch
from pullback.ir.codegen.instructions import Place
from pullback.ir.codegen.layout import aligned_zeros
from pullback.ir.codegen.program import CONTROL, Program
from pullback.ir.kernels.encoding import FLAG_SHIFT, OPERANDS, WORDS, Header
from pullback.ir.kernels.table import OPCODES


class Machine:
    """Owns one arena, so one thread at a time may use it. It allocates nothing while it runs.

    `address` is a C function `double f(void *context, double *x, double *out)`.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.address = dispatch.entry_address()
        self._arena = aligned_zeros(program.arena_cells)
        self._code = self._encode()
        self._header = np.zeros(len(Header), np.int64)
        self._header[Header.CODE] = self._code.ctypes.data
        self._header[Header.INPUT] = self._address(program.input)
        self._header[Header.INPUT_SIZE] = program.input_size
        self._header[Header.OUTPUT] = self._address(program.output)
        self._header[Header.OUTPUT_SIZE] = program.output_size
        self._header[Header.VALUE] = self._address(program.value)
        self.context = self._header.ctypes.data
        self._x, self._out = np.zeros(program.input_size), np.zeros(program.output_size)
        self._run = dispatch.bound_call(self.context, self._x, self._out)

    def _address(self, place: Place) -> int:
        home = self._arena if place.slot.data is None else self.program.constants
        return int(home.ctypes.data + 8 * self.program.cell(place))

    def _encode(self) -> np.ndarray:
        count = len(self.program.instructions) + 1  # the last row of zeros is STOP
        code = aligned_zeros(count * WORDS)[: count * WORDS].view(np.int64).reshape(count, WORDS)
        homes = self._arena.ctypes.data, self.program.constants.ctypes.data
        for row, instruction in zip(code, self.program.instructions, strict=False):
            words = [OPCODES[instruction.kernel], instruction.length] + [0] * 2 * OPERANDS
            for position, operand in enumerate(instruction.operands):
                if isinstance(operand, int):
                    words[2 + position] = operand
                    continue
                home = homes[operand.slot.data is not None]
                words[0] |= operand.scalar << FLAG_SHIFT + position
                words[2 + position] = home + 8 * self.program.cell(operand)
                words[2 + OPERANDS + position] = 8 * operand.step
            row[:] = words
        return code

    def part(self, chosen: Container[int], reads_input: bool = False) -> "Machine":
        """A machine that runs only these instructions, on what this one's arena holds.

        It is for timing with `run_rows`, and shares the arena. Its output is not written.
        """
        rows: list[int] = []
        for number, instruction in enumerate(self.program.instructions):
            if instruction.kernel == "end" and self.program.instructions[rows[-1]].kernel == "loop":
                rows.pop()
            elif number in chosen or instruction.kernel in CONTROL:
                rows.append(number)
        part = copy.copy(self)
        part._code, part._header = self._code[[*rows, -1]], self._header.copy()
        part._header[Header.CODE] = part._code.ctypes.data
        part._header[Header.INPUT_SIZE] *= reads_input
        part._header[Header.OUTPUT_SIZE] = 0
        part.context = part._header.ctypes.data
        return part

    def run(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the output. The caller checks that `x` has the input's shape."""
        self._x[...] = x
        return self._run(), self._out.copy()

    def run_rows(self, xs: np.ndarray, count: int | None = None) -> tuple[float, np.ndarray]:
        """The sum of the values, and the outputs, going round the rows `count` times in all."""
        outs = np.empty((len(xs), self.program.output_size))
        count = len(xs) if count is None else count
        return dispatch.run_rows(self.address, self.context, xs, outs, count), outs
