"""What every back end makes of a program: a C function, and the ways to call it from Python."""

import numpy as np

from pullback.ir.backends import calling
from pullback.ir.callbacks import raising
from pullback.ir.codegen.program import Program


class Executable:
    """`address` is `double f(void *context, double *x, double *out)`, which allocates nothing.

    It returns the program's value. That is -inf for a NaN or an input that is not finite, and the
    output is then zeros. An executable owns its memory, so one thread at a time may use it.
    """

    def __init__(self, program: Program, address: int, context: int) -> None:
        self.program, self.address, self.context = program, address, context
        self._x, self._out = np.zeros(program.input_size), np.zeros(program.output_size)
        self._run = calling.bound(address, context, self._x, self._out)
        if program.callbacks:
            self._run = raising()(self._run)

    def run(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the output. The caller checks that `x` has the input's shape."""
        self._x[...] = x
        return self._run(), self._out.copy()

    def run_rows(self, xs: np.ndarray, count: int | None = None) -> tuple[float, np.ndarray]:
        """The sum of the values, and the outputs, cycling through the rows for `count` runs."""
        xs, outs = np.ascontiguousarray(xs, float), np.empty((len(xs), self.program.output_size))
        count = len(xs) if count is None else count
        with raising():
            return calling.over_rows(self.address, self.context, xs, outs, count), outs
