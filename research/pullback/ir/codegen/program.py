"""A finished program: instructions, constants and the layout of the arena that it runs in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.codegen import layout
from pullback.ir.codegen.emit import Emitter
from pullback.ir.codegen.instructions import Instruction, Place, Slot
from pullback.ir.graph import Node
from pullback.ir.passes import Passes

CONTROL = ("loop", "end")


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Maps `input_size` numbers to a value and `output_size` numbers. Printing lists it."""

    instructions: Sequence[Instruction]
    input: Place
    input_size: int
    output: Place
    output_size: int
    value: Place
    starts: dict[Slot, int]
    constants: np.ndarray
    arena_cells: int
    guards: Sequence[str] = ()

    def cell(self, place: Place) -> int:
        """The place's first cell, in `constants` if its slot has data and else in the arena."""
        return self.starts[place.slot] + place.cell

    def passes(self) -> list[int]:
        """How often each instruction runs in one evaluation."""
        counts, current = [], 1
        for instruction in self.instructions:
            current = instruction.length if instruction.kernel == "loop" else current
            counts.append(current)
            current = 1 if instruction.kernel == "end" else current
        return counts

    def __repr__(self) -> str:
        return f"<Program of {len(self.instructions)} instructions, {self.arena_cells} arena cells>"

    def __str__(self) -> str:
        lines = [
            "a: arena cell; c: constant cell; +n: moves by n cells in each pass; [n]: length",
            f"input      {self._name(self.input)}[{self.input_size}]",
        ]
        indent = ""
        for number, each in enumerate(self.instructions):
            indent = "" if each.kernel == "end" else indent
            text = f"loop {each.length}" if each.kernel == "loop" else each.kernel
            if each.kernel not in CONTROL:
                result, *operands = map(self._name, each.operands)
                text = f"{result} = {each.kernel}[{each.length}] {', '.join(operands)}"
            about = filter(None, (each.origin.stage.value, each.origin.site, each.origin.locate()))
            lines.append(f"{number:>5}  {indent + text:<66} ; {', '.join(about)}")
            indent = "  " if each.kernel == "loop" else indent
        lines.append(f"objective  {self._name(self.value)}")
        lines.append(f"gradient   {self._name(self.output)}[{self.output_size}]")
        return "\n".join([*lines, *(f"guard      {guard}" for guard in self.guards)])

    def _name(self, operand: Place | int) -> str:
        if isinstance(operand, int):
            return f"#{operand}"
        constant = operand.slot.data is not None
        if constant and operand.slot.cells == 1:
            return f"{self.constants[self.cell(operand)]:.6g}"
        return f"{'ac'[constant]}{self.cell(operand)}" + (
            f"{operand.step:+}" if operand.step else ""
        )


def build_program(
    value: Node,
    output: Node,
    input_size: int,
    passes: Passes,
    also: Sequence[Node] = (),
    guards: Sequence[str] = (),
) -> Program:
    """`also` is computed though nothing reads it. `guards` describe what `value` checks."""
    emitter = Emitter(input_size, passes)
    emitter.run([value, output, *also])
    instructions = emitter.instructions
    source, target, result = Place(emitter.input), emitter.place(output), emitter.place(value)
    kept = [source.slot, target.slot, result.slot]
    pooled, constants = layout.pool(instructions, kept)
    starts, cells = layout.arena(instructions, kept, passes.reuse_slots)
    for slot in pooled:  # the pool's copy is the only one worth keeping
        slot.data = constants[pooled[slot] :][: slot.cells]
    return Program(
        instructions,
        source,
        input_size,
        target,
        output.size,
        result,
        starts | pooled,
        constants,
        cells,
        guards,
    )
