"""A planned program as a module of LLVM. It holds sizes and short index maps, but no data."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from llvmlite import ir

from pullback.ir.backends import boundary
from pullback.ir.backends.compiled import fusion, team, unrolled
from pullback.ir.backends.compiled.cells import MOST_CELLS, Cells, chunks, store
from pullback.ir.backends.compiled.plan import Called, Item, Loop, Plan
from pullback.ir.backends.compiled.shards import Sharded
from pullback.ir.codegen.instructions import Instruction, Place, Region, Slot
from pullback.ir.codegen.program import Program
from pullback.ir.kernels.values import (
    DOUBLE,
    WORD,
    Pointer,
    Value,
    Variable,
    call,
    define,
    loop,
    repeat,
    where,
)

EVALUATE = "evaluate"


class Context(IntEnum):
    """The first words of an executable's context. `team.Board` has the others."""

    ARENA = 0
    CONSTANTS = 1
    CALLS = 2  # for each of `Module.calls`, the address of the interpreter's rows
    INTERPRET = 3  # `dispatch.interpret_address()`


@dataclass
class Module:
    """`calls` are the instructions left to the interpreter, with the cells that slots move by."""

    plan: Plan
    starts: Mapping[Slot, int]
    code: Any = field(default_factory=ir.Module)
    calls: list[tuple[Instruction | Region, Mapping[Slot, int]]] = field(default_factory=list)


def write_module(program: Program, plan: Plan, starts: Mapping[Slot, int]) -> Module:
    module = Module(plan, starts)
    context, x, out = define(module.code, EVALUATE, DOUBLE, 3)
    source, size = Pointer(x) + 0, program.input_size
    in_place = program.input.slot not in plan.in_memory
    writer = _Writer(module, context, (program.input.slot, source, size) if in_place else None)
    copy = None if in_place else writer.address(program.input)
    finite = boundary.copy_in(copy, source, x.constant(size))
    writer.write(plan.body)
    value = writer.cells.scalar(program.value)
    inside = boundary.is_inside(finite, value)
    output, size = program.output, program.output_size
    if size > MOST_CELLS:
        boundary.copy_out(Pointer(out), writer.address(output), x.constant(size), inside)
    else:
        for start, count in chunks(size):
            numbers = writer.cells.read(output, start, count)
            store(Pointer(out), start, where(inside, numbers, 0.0), count)
    context.builder.ret(where(inside, value, -float("inf")).raw)
    if plan.has_shards:
        team.write_helper(module.code)
    return module


class _Writer:
    """Writes one function. `borrowed` is a slot in the caller's memory, its address and size."""

    def __init__(
        self,
        module: Module,
        context: Value,
        borrowed: tuple[Slot, Pointer, int] | None = None,
        shard: tuple[Sharded, Value] | None = None,
    ) -> None:
        self._module, self._context, self._borrowed, self._shard = module, context, borrowed, shard
        self._words = [Pointer(context, WORD)[word] for word in Context]
        self._homes = [Pointer(self._words[at]) + 0 for at in (Context.ARENA, Context.CONSTANTS)]
        self._iteration = context.constant(0)
        bounded = borrowed and (borrowed[0], borrowed[2])
        self.cells = Cells(context, self.address, module.plan.in_memory, bounded)

    def address(self, place: Place) -> Pointer:
        slot = place.slot
        if self._borrowed and slot is self._borrowed[0]:
            start = self._borrowed[1] + place.cell
        else:
            start = self._homes[slot.data is not None] + (self._module.starts[slot] + place.cell)
        if self._shard and (stride := self._shard[0].private.get(slot)):
            start += self._shard[1] * stride
        return start + self._iteration * place.step if place.step else start

    def write(self, body: Sequence[Item]) -> None:
        for item in body:
            if isinstance(item, Instruction):
                unrolled.write(self.cells, item)
            elif isinstance(item, fusion.Fused):
                fusion.write(self.cells, item, self._module.plan.in_memory)
            elif isinstance(item, Called):
                self._call(item.instruction)
            elif isinstance(item.region, Sharded):
                self._share_out(item.region, item.body)
            else:
                self._loop(item)

    def _call(self, instruction: Instruction | Region) -> None:
        calls = self._module.calls
        number = self._context.constant(len(calls))
        if self._shard:
            region, shard = self._shard
            number += shard
            calls += [
                (instruction, {slot: i * stride for slot, stride in region.private.items()})
                for i in range(region.iterations)
            ]
        else:
            calls.append((instruction, {}))
        row = Pointer(self._words[Context.CALLS], WORD)[number]
        call(self._words[Context.INTERPRET], ir.VoidType(), row, self._iteration)
        self.cells.forget_memory()

    def _share_out(self, region: Sharded, body: Sequence[Item]) -> None:
        context, shard = define(self._module.code, "shard", ir.VoidType(), 2)
        _Writer(self._module, context, shard=(region, shard)).write(body)
        context.builder.ret_void()
        team.share_out(self._context, context.builder.function, region.iterations)
        self.cells.forget_memory()

    def _loop(self, item: Loop) -> None:
        """A short carry crosses iterations in registers, besides being stored."""
        cells, outer_iteration = self.cells, self._iteration
        carries = [
            (place, start, count, Variable(cells.read(place.moved(0, -place.step), start, count)))
            for place, size in item.region.carries
            if size <= unrolled.ALWAYS_UNROLLED
            for start, count in chunks(size)
        ]
        cells.forget_memory()
        with self._iterations(item.region) as self._iteration:
            for place, start, count, variable in carries:
                cells.hold(place, start, variable.get(), count)
            self.write(item.body)
            for place, start, count, variable in carries:
                variable.set(cells.read(place.moved(place.step), start, count))
        self._iteration = outer_iteration
        cells.forget_memory()

    def _iterations(self, region: Region) -> AbstractContextManager[Value]:
        iterations = self._context.constant(region.iterations)
        if condition := region.condition:
            return repeat(lambda: ~self.address(condition)[0].equals(0.0), iterations)
        if not self._shard:
            return loop(0, iterations)
        halvings, shard = self._shard[0].iterations.bit_length() - 1, self._shard[1]
        return loop(shard * iterations >> halvings, (shard + 1) * iterations >> halvings)
