"""The dispatch from one instruction to the next, and the native entry point around it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pullback.display.progress import notify
from pullback.ir.backends.boundary import copy_in, copy_out, is_inside
from pullback.ir.kernels.encoding import FLAG_SHIFT, WORDS, Header, LoopWord
from pullback.ir.kernels.operands import Kernel, Operands
from pullback.ir.kernels.table import KERNELS, OPCODES
from pullback.ir.kernels.values import WORD, Pointer, Value, when, where
from pullback.native.jit import cached_cfunc

_BYTES = 8 * WORDS


# Every handler takes the instruction, the loop's pass, and the loop's first instruction.
_HANDLER = ir.FunctionType(ir.VoidType(), [WORD] * 3)
_Handler = Callable[[Value, Value, Value], tuple[Value, Value, Value] | None]


def _jump(table: Any, state: tuple[Value, Value, Value], tail: str | bool) -> None:
    builder = state[0].builder
    opcode = Pointer(state[0], WORD)[0] & (1 << FLAG_SHIFT) - 1
    handler = builder.load(builder.gep(table, [WORD(0), opcode.raw]))
    builder.call(handler, [value.raw for value in state], tail=tail)


def _handlers(context: Any, module: Any) -> Any:
    """Threaded code: each handler ends by jumping to the next, so there is no loop to return to."""
    kind = ir.ArrayType(_HANDLER.as_pointer(), len(OPCODES))
    table = ir.GlobalVariable(module, kind, module.get_unique_name("handlers"))
    table.linkage, table.global_constant = "internal", True

    def define(name: str, handler: _Handler) -> Any:
        function = ir.Function(module, _HANDLER, module.get_unique_name(f"handler.{name}"))
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block())
        if following := handler(*(Value(builder, arg) for arg in function.args)):
            _jump(table, following, "musttail")
        builder.ret_void()
        return function

    def opening(row: Value, outer_pass: Value, outer_first: Value) -> tuple[Value, Value, Value]:
        words = Pointer(row, WORD)
        words[LoopWord.OUTER_PASS], words[LoopWord.OUTER_FIRST] = outer_pass, outer_first
        return row + _BYTES, row.constant(0), row + _BYTES

    def opening_to_test(row: Value, *outer: Value) -> tuple[Value, Value, Value]:
        return row + Pointer(row, WORD)[LoopWord.ROWS] * _BYTES, *opening(row, *outer)[1:]

    def closing(goes_on: Callable[[Value, Value], Value]) -> _Handler:
        def handler(row: Value, loop_pass: Value, first: Value) -> tuple[Value, Value, Value]:
            with when(goes_on(loop_pass, Pointer(row, WORD)[LoopWord.LIMIT]), likely=True):
                _jump(table, (first, loop_pass + 1, first), "musttail")
                row.builder.ret_void()
            words = Pointer(first - _BYTES, WORD)
            return row + _BYTES, words[LoopWord.OUTER_PASS], words[LoopWord.OUTER_FIRST]

        return handler

    def running(kernel: Kernel) -> _Handler:
        def handler(instruction: Value, loop_pass: Value, first: Value) -> Any:
            kernel(Operands(context, Pointer(instruction, WORD), loop_pass))
            return instruction + _BYTES, loop_pass, first

        return handler

    handlers: dict[str, _Handler] = {
        "stop": lambda *_: None,
        "loop": opening,
        "end": closing(lambda loop_pass, passes: loop_pass + 1 < passes),
        "while": opening_to_test,
        "end_while": closing(lambda _, condition: ~Pointer(condition)[0].equals(0.0)),
        **{name: running(kernel) for name, kernel in KERNELS.items()},
    }
    table.initializer = ir.Constant(kind, [define(name, handlers[name]) for name in OPCODES])
    return table


@intrinsic
def _dispatch(typing_context: Any, row: Any, loop_pass: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row, loop_pass = (Value(builder, arg) for arg in args)
        _jump(_handlers(context, builder.module), (row, loop_pass, row), False)
        return context.get_dummy_value()

    return types.none(row, loop_pass), write


@intrinsic
def _evaluate(typing_context: Any, header: Any, x: Any, out: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        header = Pointer(Value(builder, args[0]), WORD)
        x, out = (Pointer(Value(builder, arg)) for arg in args[1:])
        finite = copy_in(Pointer(header[Header.INPUT]), x, header[Header.INPUT_SIZE])
        interpret(header[Header.INTERPRET], header[Header.CODE], header.address.constant(0))
        value = Pointer(header[Header.VALUE])[0]
        inside = is_inside(finite, value)
        copy_out(out, Pointer(header[Header.OUTPUT]), header[Header.OUTPUT_SIZE], inside)
        return where(inside, value, -np.inf).raw

    return types.float64(header, x, out), write


def interpret(address: Value, row: Value, loop_pass: Value) -> None:
    """Writes a call of the function at `interpret_address`."""
    kind = ir.FunctionType(ir.VoidType(), [WORD] * 2)
    row.builder.call(row.builder.inttoptr(address.raw, kind.as_pointer()), [row.raw, loop_pass.raw])


def _interpret(row: int, loop_pass: int) -> None:
    _dispatch(row, loop_pass)  # type: ignore[call-arg]


def _entry(header: int, x: int, out: int) -> float:
    return _evaluate(header, x, out)  # type: ignore[no-any-return,call-arg]


@functools.cache
def _compiled() -> tuple[Any, Any]:
    word = types.int64
    message = "Compiling the interpreter for this machine. This happens once and serves all models."
    return (
        cached_cfunc(_interpret, types.none(word, word), lambda: notify(message)),
        cached_cfunc(_entry, types.float64(word, word, word), lambda: None),
    )


def interpret_address() -> int:
    """The address of `void f(row, pass)`, which runs instructions from a row until a STOP."""
    return int(_compiled()[0].address)


def entry_address() -> int:
    """The address of the `Executable` function whose context is a `Header`."""
    return int(_compiled()[1].address)
