"""Python functions that a program calls. An exception cannot unwind machine code, so it waits."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_thread = threading.local()  # `on_error` and `errors`, inside `raising`


class Callback(int):
    """The address of `void f(double *result, double *operand)`, valid while this object lives.

    If `function` raises, the result is NaN. Outside `raising`, Python then prints the exception.
    """

    name: str
    _entry: Any

    def __new__(
        cls, name: str, function: Callable[[np.ndarray], np.ndarray], reads: int, writes: int
    ) -> Self:
        def cells(address: int, count: int) -> np.ndarray:
            return np.frombuffer(memoryview((ctypes.c_double * count).from_address(address)))

        def call(result: int, operand: int) -> None:
            out, errors = cells(result, writes), getattr(_thread, "errors", None)
            try:
                out[:] = np.nan if errors else function(cells(operand, reads).copy())
            except BaseException as error:
                out[:] = np.nan
                if errors is None:
                    raise
                errors.append(error)
                _thread.on_error()

        entry = _SIGNATURE(call)
        self = super().__new__(cls, ctypes.cast(entry, ctypes.c_void_p).value or 0)
        self.name, self._entry = name, entry
        return self

    def __format__(self, _: str) -> str:
        return self.name


@contextmanager
def raising(on_error: Callable[[], Any] = lambda: None) -> Iterator[None]:
    """Raises, at its end, the first exception of a callback on this thread. No other is called."""
    outer, errors = dict(vars(_thread)), list[BaseException]()
    _thread.errors, _thread.on_error = errors, on_error
    try:
        yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(outer)
        if errors:
            raise errors[0]
