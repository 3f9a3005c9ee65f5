"""The back end that compiles nothing: a program's rows at real addresses, for `dispatch.py`."""

from collections.abc import Callable, Container, Iterator

import numpy as np

from pullback.ir.backends import dispatch
from pullback.ir.backends.executable import Executable
from pullback.ir.codegen.instructions import Body, Instruction, Place, Region
from pullback.ir.codegen.layout import aligned_zeros
from pullback.ir.codegen.program import Program
from pullback.ir.codegen.table import OPCODES
from pullback.ir.kernels.encoding import FLAG_SHIFT, OPERANDS, WORDS, Control, Header


class Interpreter(Executable):
    def __init__(
        self, program: Program, body: Body | None = None, arena: np.ndarray | None = None
    ) -> None:
        self._arena = aligned_zeros(program.arena_cells) if arena is None else arena
        homes = self._arena.ctypes.data, program.constants.ctypes.data

        def address(place: Place) -> int:
            return int(homes[place.slot.data is not None] + 8 * program.cell(place))

        self._code = encode(program.body if body is None else body, address)
        self._header = np.zeros(len(Header), np.int64)
        self._header[Header.CODE] = self._code.ctypes.data
        self._header[Header.INPUT] = address(program.input)
        self._header[Header.INPUT_SIZE] = program.input_size
        self._header[Header.OUTPUT] = address(program.output)
        self._header[Header.OUTPUT_SIZE] = program.output_size
        self._header[Header.VALUE] = address(program.value)
        self._header[Header.INTERPRET] = dispatch.interpret_address()
        super().__init__(program, dispatch.entry_address(), self._header.ctypes.data)

    def part(
        self, chosen: Container[int], reads_input: bool = False, writes_output: bool = False
    ) -> "Interpreter":
        """Runs only the instructions with these numbers, on what this one's arena holds.

        It is for timing with `run_rows`, and shares the arena.
        """
        kept = {each for number, each in enumerate(self.program.instructions) if number in chosen}
        part = Interpreter(self.program, _only(self.program.body, kept), self._arena)
        part._header[Header.INPUT_SIZE] *= reads_input
        part._header[Header.OUTPUT_SIZE] *= writes_output
        return part


def _only(body: Body, kept: Container[Instruction]) -> Body:
    items: list[Instruction | Region] = []
    for position, item in enumerate(body):
        if isinstance(item, Instruction):
            items += [item] if item in kept else []
        elif (inner := _only(item.body, kept)) and not item.condition:
            items.append(Region(inner, item.origin, item.iterations))
        elif inner and item.condition:  # only with its start and all of its body does it end alike
            before = (each for each in body[:position] if isinstance(each, Instruction))
            starts = [each for each in before if each.result.slot is item.condition.slot]
            items += [*(each for each in starts if each not in kept), item]
    return items


def encode(body: Body, address: Callable[[Place], int]) -> np.ndarray:
    """The rows that `kernels.encoding` describes, and then a STOP."""
    rows: list[list[int]] = [*_rows(body, address), [Control.STOP]]
    code = aligned_zeros(len(rows) * WORDS)[: len(rows) * WORDS].view(np.int64).reshape(-1, WORDS)
    for row, words in zip(code, rows, strict=True):
        row[: len(words)] = words
    return code


def _rows(body: Body, address: Callable[[Place], int]) -> Iterator[list[int]]:
    for item in body:
        if isinstance(item, Region):
            inner = list(_rows(item.body, address))
            limit = address(item.condition) if item.condition else item.iterations
            yield [Control.WHILE if item.condition else Control.LOOP, limit, len(inner) + 1]
            yield from inner
            yield [Control.END_WHILE if item.condition else Control.END, limit]
            continue
        words = [OPCODES[item.kernel], item.length] + [0] * 2 * OPERANDS
        for position, operand in enumerate(item.operands):
            if isinstance(operand, int):
                words[2 + position] = operand
            else:
                words[0] |= operand.scalar << FLAG_SHIFT + position
                words[2 + position] = address(operand)
                words[2 + OPERANDS + position] = 8 * operand.step
        yield words
