"""What every back end makes of a program: a C function, and the ways to call it from Python."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pullback.ir.callbacks import raising
from pullback.ir.codegen.program import Program
from pullback.native.jit import cached_jit


class Executable:
    """`address` is `double f(void *context, double *x, double *out)`, which allocates nothing.

    It returns the program's value. That is -inf for a NaN or an input that is not finite, and the
    output is then zeros. An executable owns its memory, so one thread at a time may use it.
    """

    def __init__(self, program: Program, address: int, context: int) -> None:
        self.program, self.address, self.context = program, address, context
        self._x, self._out = np.zeros(program.input_size), np.zeros(program.output_size)
        # Numba's dispatch by type would cost more than a small model.
        once = _run_once.compile((types.int64,) * 4)
        buffers = self._x.ctypes.data, self._out.ctypes.data
        self._run = functools.partial(once, address, context, *buffers)
        if program.callbacks:
            self._run = raising()(self._run)

    def run(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the output. The caller checks that `x` has the input's shape."""
        self._x[...] = x
        return self._run(), self._out.copy()

    def run_rows(self, xs: np.ndarray, count: int | None = None) -> tuple[float, np.ndarray]:
        """The sum of the values, and the outputs, cycling through the rows for `count` runs."""
        outs = np.empty((len(xs), self.program.output_size))
        count = len(xs) if count is None else count
        with raising():
            return _run_rows(self.address, self.context, xs, outs, count), outs


@intrinsic
def _call_intrinsic(typing_context: Any, address: Any, context: Any, x: Any, out: Any) -> Any:
    def write(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 3)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.float64(types.int64, types.int64, types.int64, types.int64), write


call_address: Any = _call_intrinsic  # Numba supplies the first argument


@cached_jit(nogil=True)
def _run_once(address: int, context: int, x: int, out: int) -> Any:
    return call_address(address, context, x, out)


@cached_jit(nogil=True)
def _run_rows(address: int, context: int, xs: Any, outs: Any, count: int) -> Any:
    total, row = 0.0, 0
    for _ in range(count):
        x, out = xs.ctypes.data + row * xs.strides[0], outs.ctypes.data + row * outs.strides[0]
        total += call_address(address, context, np.int64(x), np.int64(out))
        row = row + 1 if row + 1 < len(xs) else 0
    return total
