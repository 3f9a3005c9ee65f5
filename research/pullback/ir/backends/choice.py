"""The one way from a program to something that runs. No clock has a say in it."""

import functools
import math
import threading

from pullback.ir.backends.compiled.executable import Compiled, CompiledProgram
from pullback.ir.backends.compiled.plan import code_size
from pullback.ir.backends.executable import Executable
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.codegen.instructions import walk
from pullback.ir.codegen.program import Program

MOST_INSTRUCTIONS = 20_000  # compiling that many takes some seconds

# Rough nanoseconds: to compile at all and one of LLVM's instructions; what compiled code saves on
# an instruction, and on one element of it.
_START, _PER_LINE = 1.5e7, 7e4
_PER_INSTRUCTION, _PER_ELEMENT = 2.5, 0.05


class Backends:
    """Makes executables of one program, which is compiled at most once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._compiled: CompiledProgram | None = None
        self._lock = threading.Lock()

    def executable(self, runs: float = math.inf, threads: int = 1) -> Executable:
        """The quickest way to `runs` evaluations, with the time to compile counted in."""
        if runs <= 1 or not self._may_compile or runs < self._break_even:
            return Interpreter(self.program)
        with self._lock:
            self._compiled = self._compiled or CompiledProgram(self.program)
        return Compiled(self._compiled, threads)

    @functools.cached_property
    def _may_compile(self) -> bool:
        program = self.program
        return program.passes.compile and 0 < len(program.instructions) <= MOST_INSTRUCTIONS

    @functools.cached_property
    def _break_even(self) -> float:
        saved = sum(
            iterations * (_PER_INSTRUCTION + _PER_ELEMENT * each.length)
            for each, iterations in walk(self.program.body)
        )
        return (_START + _PER_LINE * code_size(self.program)) / saved
