"""Calls of an executable's C function from Python, without the GIL.

One call through ctypes would cost more than a small model's gradient. So a single run is a built-in
function of Python's, and many runs are a loop in machine code.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from pullback.ir.kernels import encoding, values
from pullback.ir.kernels.values import DOUBLE, WORD, Pointer, Variable, call, define, loop, where
from pullback.native.machine_code import CachedCode, object_file

_METH_NOARGS = 4


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def bound(address: int, context: int, x: np.ndarray, out: np.ndarray) -> Callable[[], float]:
    """A Python function that calls the one at `address`. The caller keeps the arrays alive."""
    words = np.array([address, context, x.ctypes.data, out.ctypes.data], np.int64)
    return _new_function()(words.tobytes(), None)  # type: ignore[no-any-return]


def over_rows(address: int, context: int, xs: np.ndarray, outs: np.ndarray, count: int) -> float:
    """The sum of `count` calls, which cycle through the rows of the two contiguous arrays."""
    arrays = xs.ctypes.data, xs.strides[0], outs.ctypes.data, outs.strides[0]
    return float(_run_rows()(address, context, *arrays, len(xs), count))


def _write_run_once(module: Any) -> None:
    """`PyObject *f(PyObject *self, PyObject *)`, where `self` is the bytes that `bound` packs."""
    packed, _ = define(module, "run_once", WORD, 2)
    words = Pointer(call("PyBytes_AsString", WORD, packed), WORD)
    release = ir.Function(module, ir.FunctionType(WORD, []), "PyEval_SaveThread")
    thread = packed.new(packed.builder.call(release, []))
    value = call(words[0], DOUBLE, words[1], words[2], words[3])
    call("PyEval_RestoreThread", ir.VoidType(), thread)
    packed.builder.ret(call("PyFloat_FromDouble", WORD, value).raw)


def _write_run_rows(module: Any) -> None:
    address, context, xs, x_bytes, outs, out_bytes, rows, count = define(
        module, "run_rows", DOUBLE, 8
    )
    total, row = Variable(count.constant(0.0, DOUBLE)), Variable(count.constant(0))
    with loop(0, count):
        at = row.get()
        total.add(call(address, DOUBLE, context, xs + at * x_bytes, outs + at * out_bytes))
        row.set(where(at + 1 < rows, at + 1, 0))
    count.builder.ret(total.get().raw)


def _build() -> bytes:
    module = ir.Module()
    _write_run_once(module)
    _write_run_rows(module)
    return object_file(str(module))


_CODE = CachedCode("calling", map(Path, (__file__, values.__file__, encoding.__file__)), _build)
_RUN_ONCE = _PyMethodDef(b"run", None, _METH_NOARGS, None)
# A bound function reads it when it is freed, which at exit can be after this module is.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_RUN_ONCE))


@functools.cache
def _new_function() -> Any:
    _RUN_ONCE.function = _CODE.address("run_once")
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    return functools.partial(new, ctypes.addressof(_RUN_ONCE))


@functools.cache
def _run_rows() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 8)(_CODE.address("run_rows"))
