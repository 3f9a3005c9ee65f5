"""The dispatch from one instruction to the next, and the native entry points around it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pullback.display.progress import notify
from pullback.ir.kernels.encoding import FLAG_SHIFT, WIDTH, WORDS, Header
from pullback.ir.kernels.operands import Kernel, Operands
from pullback.ir.kernels.table import KERNELS, OPCODES
from pullback.ir.kernels.values import DOUBLE, WORD, Pointer, Value, Variable, loop, when, where
from pullback.native.jit import cached_cfunc, cached_jit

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

    def end(instruction: Value, loop_pass: Value, first: Value) -> tuple[Value, Value, Value]:
        with when(loop_pass + 1 < Pointer(instruction, WORD)[1], likely=True):
            _jump(table, (first, loop_pass + 1, first), "musttail")
            instruction.builder.ret_void()
        return instruction + _BYTES, loop_pass.constant(0), first

    def running(kernel: Kernel) -> _Handler:
        def handler(instruction: Value, loop_pass: Value, first: Value) -> Any:
            kernel(Operands(context, Pointer(instruction, WORD), loop_pass))
            return instruction + _BYTES, loop_pass, first

        return handler

    handlers: dict[str, _Handler] = {
        "stop": lambda *_: None,
        "loop": lambda instruction, zero, _: (instruction + _BYTES, zero, instruction + _BYTES),
        "end": end,
        **{name: running(kernel) for name, kernel in KERNELS.items()},
    }
    table.initializer = ir.Constant(kind, [define(name, handlers[name]) for name in OPCODES])
    return table


@intrinsic
def _interpret(typing_context: Any, header: Any, x: Any, out: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        header = Pointer(Value(builder, args[0]), WORD)
        x, out = (Pointer(Value(builder, arg)) for arg in args[1:])
        finite = _copy_in(Pointer(header[Header.INPUT]), x, header[Header.INPUT_SIZE])
        code = header[Header.CODE]
        _jump(_handlers(context, builder.module), (code, code.constant(0), code), False)
        value = Pointer(header[Header.VALUE])[0]
        inside = finite & (value > -np.inf)
        _copy_out(out, Pointer(header[Header.OUTPUT]), header[Header.OUTPUT_SIZE], inside)
        return where(inside, value, -np.inf).raw

    return types.float64(header, x, out), write


def _copy_in(target: Pointer, source: Pointer, size: Value) -> Value:
    """Whether every number is finite, which the rewrites take for granted."""
    poison = Variable(size.constant(0.0, DOUBLE).splat())

    def copy(offset: Value, lanes: Value) -> None:
        target[offset] = lanes
        poison.add(lanes * 0.0)

    whole = size & -WIDTH
    with loop(0, whole, WIDTH) as offset:
        copy(offset, source.lanes(offset))
    copy(whole, source.load_first(whole, size - whole))
    return ~(~poison.get().equals(0.0)).any()


def _copy_out(target: Pointer, source: Pointer, size: Value, keep: Value) -> None:
    with loop(0, size & -WIDTH, WIDTH) as offset:
        target[offset] = where(keep, source.lanes(offset), 0.0)
    with loop(size & -WIDTH, size) as offset:
        target[offset] = where(keep, source[offset], 0.0)


def _entry(header: int, x: int, out: int) -> float:
    return _interpret(header, x, out)  # type: ignore[no-any-return,call-arg]


@functools.cache
def _compiled_entry() -> Any:
    signature = types.float64(types.int64, types.int64, types.int64)
    message = "Compiling the interpreter for this machine. This happens once and serves all models."
    return cached_cfunc(_entry, signature, lambda: notify(message))


def entry_address() -> int:
    """The address of `double f(void *header, double *x, double *out)`, which runs a program.

    It returns the program's value. That is -inf for a NaN or an input that is not finite, and
    the output is then zeros.
    """
    return int(_compiled_entry().address)


@intrinsic
def _call_intrinsic(typing_context: Any, address: Any, header: Any, x: Any, out: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(DOUBLE, [WORD] * 3)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.float64(types.int64, types.int64, types.int64, types.int64), write


_call: Any = _call_intrinsic  # Numba supplies the first argument


@cached_jit(nogil=True)
def _run_once(address: int, header: int, x: int, out: int) -> Any:
    return _call(address, header, x, out)


def bound_call(header: int, x: np.ndarray, out: np.ndarray) -> Callable[[], float]:
    """One run on fixed buffers. Numba's dispatch by type would cost more than a small model."""
    compiled = _run_once.compile((types.int64,) * 4)
    return functools.partial(compiled, entry_address(), header, x.ctypes.data, out.ctypes.data)


@cached_jit(nogil=True)
def run_rows(address: int, header: int, xs: Any, outs: Any, count: int) -> Any:
    """Run on `count` rows of `xs`, going round as often as needed. Returns the values' sum."""
    total, row = 0.0, 0
    for _ in range(count):
        x, out = xs.ctypes.data + row * xs.strides[0], outs.ctypes.data + row * outs.strides[0]
        total += _call(address, header, np.int64(x), np.int64(out))
        row = row + 1 if row + 1 < len(xs) else 0
    return total
