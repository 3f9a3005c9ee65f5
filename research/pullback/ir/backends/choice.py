"""The one way from a program to something that runs. No clock has a say in it."""

import functools
import math
import threading

from pullback.ir.backends.compiled.executable import Compiled, CompiledProgram
from pullback.ir.backends.compiled.plan import code_size
from pullback.ir.backends.executable import Executable
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.codegen.instructions import Body, Instruction
from pullback.ir.codegen.program import Program

MOST_INSTRUCTIONS = 20_000  # compiling that many takes some seconds

# Rough nanoseconds: to compile at all and one of LLVM's instructions; what compiled code saves on
# an instruction, and on one element of it.
_START, _PER_LINE = 1.5e7, 7e4
_PER_INSTRUCTION, _PER_ELEMENT = 2.5, 0.05
_SOLVER_STEPS = 10  # taken for a loop that runs until a condition holds


class Backends:
    """Makes executables of one program, which is compiled at most once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._compiled: CompiledProgram | None = None
        self._lock = threading.Lock()

    def executable(self, runs: float = math.inf, threads: int = 1) -> Executable:
        """The quickest way to `runs` evaluations, with the time to compile counted in."""
        if runs <= 1 or not self._may_compile or runs < self.break_even:
            return Interpreter(self.program)
        with self._lock:
            self._compiled = self._compiled or CompiledProgram(self.program)
        return Compiled(self._compiled, threads)

    @functools.cached_property
    def _may_compile(self) -> bool:
        program = self.program
        return program.passes.compile and 0 < len(program.instructions) <= MOST_INSTRUCTIONS

    @functools.cached_property
    def break_even(self) -> float:
        """The runs that repay compiling."""
        if not self._may_compile:
            return math.inf
        return (_START + _PER_LINE * code_size(self.program)) / _saved(self.program.body)


def _saved(body: Body) -> float:
    saved = 0.0
    for item in body:
        if isinstance(item, Instruction):
            saved += _PER_INSTRUCTION + _PER_ELEMENT * item.length
        elif not item.rare:
            saved += (_SOLVER_STEPS if item.repeats else item.iterations) * _saved(item.body)
    return saved
