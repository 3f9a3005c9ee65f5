"""Makes a kernel known to XLA."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np

from pullback.display.progress import notify_once
from pullback.native.jit import cached_cfunc

Handler = Callable[[Any], int]


def target(handler: Handler, dtype: np.dtype) -> str:
    """The name for `jax.ffi.ffi_call` of the handler in this precision, float32 or float64."""
    return _registered(handler, dtype.name)[0]


def _announce() -> None:
    notify_once("Compiling native kernels, once for this machine.")


@functools.cache
def _registered(handler: Handler, dtype: str) -> tuple[str, Any]:
    """The handler's name in XLA, and its machine code, which this cache keeps alive."""
    signature = numba.intp(numba.types.CPointer(getattr(numba, dtype)))
    compiled = cached_cfunc(handler, signature, on_miss=_announce)
    name = f"{handler.__module__}.{handler.__name__}.{dtype}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(compiled.address)))
    return name, compiled
