"""A finished program: a tree of instructions, its constants, and the layout of its arena."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.callbacks import Callback
from pullback.ir.codegen import layout
from pullback.ir.codegen.emit import Emitter
from pullback.ir.codegen.instructions import Body, Instruction, Place, Region, Slot, walk
from pullback.ir.graph import Node, Remark
from pullback.ir.passes import Passes


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Maps `input_size` numbers to a value and `output_size` numbers. Printing lists it."""

    body: Body
    input: Place
    input_size: int
    output: Place
    output_size: int
    value: Place
    starts: dict[Slot, int]
    constants: np.ndarray
    arena_cells: int
    passes: Passes
    guards: Sequence[str] = ()
    remarks: Sequence[Remark] = ()

    def cell(self, place: Place) -> int:
        """The place's first cell, in `constants` if its slot has data and else in the arena."""
        return self.starts[place.slot] + place.cell

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for instruction, _ in walk(self.body)]

    @property
    def callbacks(self) -> list[tuple[Callback, Instruction, int]]:
        """What is left to JAX, each with its instruction and how often that runs."""
        return [
            (operand, instruction, iterations)
            for instruction, iterations in walk(self.body)
            for operand in instruction.operands
            if isinstance(operand, Callback)
        ]

    def __repr__(self) -> str:
        return f"<Program of {len(self.instructions)} instructions, {self.arena_cells} arena cells>"

    def __str__(self) -> str:
        lines = [
            "a: arena cell; c: constant cell; +n: moves by n cells in each iteration; [n]: length",
            f"input      {self._name(self.input)}[{self.input_size}]",
        ]
        lines += self._listing(self.body, itertools.count(), "")
        lines.append(f"objective  {self._name(self.value)}")
        lines.append(f"gradient   {self._name(self.output)}[{self.output_size}]")
        return "\n".join([*lines, *(f"guard      {guard}" for guard in self.guards)])

    def _listing(self, body: Body, numbers: Iterator[int], indent: str) -> Iterator[str]:
        for item in body:
            if isinstance(item, Instruction):
                result, *operands = map(self._name, item.operands)
                number, text = str(next(numbers)), f"{item.kernel}[{item.length}]"
                text = f"{result} = {text} {', '.join(operands)}"
            else:
                number = ""
                text = (
                    f"while {self._name(item.condition)}"
                    if item.condition
                    else f"loop {item.iterations}"
                )
            about = filter(None, (item.origin.stage.value, item.origin.site, item.origin.locate()))
            yield f"{number:>5}  {indent + text:<66} ; {', '.join(about)}"
            if isinstance(item, Region):
                yield from self._listing(item.body, numbers, indent + "  ")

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
    remarks: Sequence[Remark] = (),
) -> Program:
    """`also` is computed though nothing reads it. `guards` describe what `value` checks."""
    emitter = Emitter(input_size, passes)
    emitter.run([value, output, *also])
    body = emitter.body
    source, target, result = Place(emitter.input), emitter.place(output), emitter.place(value)
    kept = [source.slot, target.slot, result.slot]
    pooled, constants = layout.pool(body, kept)
    starts, cells = layout.arena(body, kept, passes.reuse_slots)
    for slot in pooled:  # the pool's copy is the only one worth keeping
        slot.data = constants[pooled[slot] :][: slot.cells]
    return Program(
        body,
        source,
        input_size,
        target,
        output.size,
        result,
        starts | pooled,
        constants,
        cells,
        passes,
        guards,
        remarks,
    )
