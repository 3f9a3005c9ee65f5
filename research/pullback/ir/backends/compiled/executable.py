"""A compiled program, and an executable of it for each thread that wants one."""

import functools
from collections.abc import Mapping

import numpy as np

from pullback.ir.backends import dispatch
from pullback.ir.backends.compiled import team
from pullback.ir.backends.compiled.function import EVALUATE, Context, write_module
from pullback.ir.backends.compiled.plan import make_plan, memory_uses
from pullback.ir.backends.executable import Executable
from pullback.ir.backends.interpreter import encode
from pullback.ir.codegen import layout
from pullback.ir.codegen.instructions import Place, Slot
from pullback.ir.codegen.program import Program
from pullback.native.machine_code import MachineCode, object_file


@functools.lru_cache(16)
def machine_code(text: str) -> MachineCode:
    """It is kept for programs that differ only in their data."""
    return MachineCode(object_file(text))


class CompiledProgram:
    def __init__(self, program: Program) -> None:
        self.program, plan = program, make_plan(program)
        ends = [program.input.slot, program.output.slot, program.value.slot]
        kept = [slot for slot in ends if slot in plan.in_memory]
        uses = memory_uses(plan.body, plan.in_memory)
        starts, self.arena_cells = layout.arena(uses, kept, program.passes.reuse_slots)
        self.starts = {slot: at for slot, at in program.starts.items() if slot.data is not None}
        self.starts |= starts
        module = write_module(program, plan, self.starts)
        self.calls, self.has_shards = module.calls, plan.has_shards
        self.code = machine_code(str(module.code))


class Compiled(Executable):
    """With several `threads`, the others help with long loops. The result is the same."""

    def __init__(self, compiled: CompiledProgram, threads: int = 1) -> None:
        self.compiled, program = compiled, compiled.program
        self._arena = layout.aligned_zeros(compiled.arena_cells)
        homes = self._arena.ctypes.data, program.constants.ctypes.data

        def address(moved: Mapping[Slot, int], place: Place) -> int:
            cell = compiled.starts[place.slot] + moved.get(place.slot, 0) + place.cell
            return int(homes[place.slot.data is not None] + 8 * cell)

        self._rows = [
            encode([call], functools.partial(address, moved)) for call, moved in compiled.calls
        ]
        self._calls = np.array([rows.ctypes.data for rows in self._rows], np.int64)
        self._context = layout.aligned_zeros(max(team.Board) + 1).view(np.int64)
        self._context[[Context.ARENA, Context.CONSTANTS]] = homes
        self._context[Context.CALLS] = self._calls.ctypes.data
        self._context[Context.INTERPRET] = dispatch.interpret_address()
        super().__init__(program, compiled.code.address(EVALUATE), self._context.ctypes.data)
        if compiled.has_shards and threads > 1:
            helper, keep = compiled.code.address(team.HELP), (compiled.code, self._context)
            team.start_helpers(self, threads - 1, helper, self.context, keep)
