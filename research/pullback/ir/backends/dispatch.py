"""The dispatch from one instruction to the next, and the native entry point around it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir

from pullback.display.progress import notify
from pullback.ir.backends import boundary
from pullback.ir.codegen.table import KERNELS, OPCODES
from pullback.ir.kernels.encoding import FLAG_SHIFT, WORDS, Header, LoopWord
from pullback.ir.kernels.operands import Kernel, Operands
from pullback.ir.kernels.values import DOUBLE, WORD, Pointer, Value, call, define, when, where
from pullback.native.machine_code import CachedCode, object_file

_BYTES = 8 * WORDS


# Every handler takes the instruction, the loop's iteration, and the loop's first instruction.
_HANDLER = ir.FunctionType(ir.VoidType(), [WORD] * 3)
_State = tuple[Value, Value, Value]
_Handler = Callable[[Value, Value, Value], _State | None]


def _jump(table: Any, state: _State, tail: str | bool) -> None:
    builder = state[0].builder
    opcode = Pointer(state[0], WORD)[0] & (1 << FLAG_SHIFT) - 1
    handler = builder.load(builder.gep(table, [WORD(0), opcode.raw]))
    builder.call(handler, [value.raw for value in state], tail=tail)


def _handlers(module: Any) -> Any:
    """Threaded code: each handler ends by jumping to the next, so there is no loop to return to."""
    kind = ir.ArrayType(_HANDLER.as_pointer(), len(OPCODES))
    table = ir.GlobalVariable(module, kind, module.get_unique_name("handlers"))
    table.linkage, table.global_constant = "internal", True

    def write(name: str, handler: _Handler) -> Any:
        row, *loop_state = define(module, f"handler.{name}", ir.VoidType(), 3)
        row.builder.function.linkage = "internal"
        if following := handler(row, *loop_state):
            _jump(table, following, "musttail")
        row.builder.ret_void()
        return row.builder.function

    def opening(row: Value, outer_iteration: Value, outer_first: Value) -> _State:
        words = Pointer(row, WORD)
        words[LoopWord.OUTER_ITERATION], words[LoopWord.OUTER_FIRST] = outer_iteration, outer_first
        return row + _BYTES, row.constant(0), row + _BYTES

    def opening_to_test(row: Value, *outer: Value) -> _State:
        return row + Pointer(row, WORD)[LoopWord.ROWS] * _BYTES, *opening(row, *outer)[1:]

    def closing(goes_on: Callable[[Value, Value], Value]) -> _Handler:
        def handler(row: Value, iteration: Value, first: Value) -> _State:
            with when(goes_on(iteration, Pointer(row, WORD)[LoopWord.LIMIT]), likely=True):
                _jump(table, (first, iteration + 1, first), "musttail")
                row.builder.ret_void()
            words = Pointer(first - _BYTES, WORD)
            return row + _BYTES, words[LoopWord.OUTER_ITERATION], words[LoopWord.OUTER_FIRST]

        return handler

    def running(kernel: Kernel) -> _Handler:
        def handler(instruction: Value, iteration: Value, first: Value) -> Any:
            kernel(Operands(Pointer(instruction, WORD), iteration))
            return instruction + _BYTES, iteration, first

        return handler

    handlers: dict[str, _Handler] = {
        "stop": lambda *_: None,
        "loop": opening,
        "end": closing(lambda iteration, iterations: iteration + 1 < iterations),
        "while": opening_to_test,
        "end_while": closing(lambda _, condition: ~Pointer(condition)[0].equals(0.0)),
        **{name: running(kernel) for name, kernel in KERNELS.items()},
    }
    table.initializer = ir.Constant(kind, [write(name, handlers[name]) for name in OPCODES])
    return table


def write_interpreter() -> Any:
    """The module that has every kernel, and the functions `interpret` and `evaluate`."""
    module = ir.Module()
    row, iteration = define(module, "interpret", ir.VoidType(), 2)
    _jump(_handlers(module), (row, iteration, row), False)
    row.builder.ret_void()

    context, x, out = define(module, "evaluate", DOUBLE, 3)
    header = Pointer(context, WORD)
    finite = boundary.copy_in(Pointer(header[Header.INPUT]), Pointer(x), header[Header.INPUT_SIZE])
    call(header[Header.INTERPRET], ir.VoidType(), header[Header.CODE], context.constant(0))
    value, output = Pointer(header[Header.VALUE])[0], Pointer(header[Header.OUTPUT])
    inside = boundary.is_inside(finite, value)
    boundary.copy_out(Pointer(out), output, header[Header.OUTPUT_SIZE], inside)
    context.builder.ret(where(inside, value, -math.inf).raw)
    return module


def _build() -> bytes:
    notify("Compiling the interpreter for this machine. This happens once and serves all models.")
    return object_file(str(write_interpreter()), thorough=True)


_IR = Path(__file__).parents[1]
_RECORDS = ("functions", "derivatives", "arithmetic", "elementary", "special", "probabilities")
SOURCES = [
    Path(__file__),
    *(_IR / name for name in ("backends/boundary.py", "codegen/patterns.py", "codegen/table.py")),
    *(_IR / "operations" / f"{name}.py" for name in _RECORDS),
    _IR / "traits.py",
    *_IR.glob("kernels/*.py"),
]
_CODE = CachedCode("interpreter", SOURCES, _build)


def interpret_address() -> int:
    """The address of `void f(row, iteration)`, which runs instructions from a row until a STOP."""
    return _CODE.address("interpret")


def entry_address() -> int:
    """The address of the `Executable` function whose context is a `Header`."""
    return _CODE.address("evaluate")
