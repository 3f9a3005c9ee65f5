"""Sites that the IR cannot express: JAX differentiates them, and they are added in."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.ir.backends.executable import Executable

_DOUBLES = ctypes.POINTER(ctypes.c_double)
_Callback = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, _DOUBLES, _DOUBLES)


class JaxFallback:
    """The sum of some terms. XLA compiles it on the first call."""

    def __init__(self, traced: Traced, keys: Sequence[Key]) -> None:
        self._compiled = jax.jit(jax.value_and_grad(traced.sum_by_jax(keys)))
        self._cpu = jax.devices("cpu")[0]

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        with jax.enable_x64(), jax.default_device(self._cpu):
            value, gradient = self._compiled(x)
        return float(value), np.asarray(gradient)


class MachineWithFallback:
    """Has an Executable's `run`, `address` and `context`. The address calls back into Python."""

    context = 0

    def __init__(self, machine: Executable, fallback: JaxFallback) -> None:
        self._machine, self._fallback = machine, fallback
        self._callback = _Callback(self._from_native)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def run(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._machine.run(x)
        if value > -math.inf:
            extra, slope = self._fallback(x)
            if value + extra > -math.inf:
                return value + extra, gradient + slope
        return -math.inf, np.zeros_like(gradient)

    def _from_native(self, _: Any, x: Any, gradient: Any) -> float:
        shape = (self._machine.program.input_size,)
        value, np.ctypeslib.as_array(gradient, shape)[:] = self.run(
            np.ctypeslib.as_array(x, shape).copy()
        )
        return value
