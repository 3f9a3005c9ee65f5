"""SciPy's special functions, called through the C pointers of `scipy.special.cython_special`.

Machine code names a cell that holds the pointer, so no address is cached with it. The cell is
filled when an instruction first needs it, and a program without one never imports SciPy.
"""

import ctypes
import functools
import re
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from pullback.ir.kernels.values import DOUBLE, Value, by_lane

_ARITY = {"erfinv": 1, "ndtri": 1, "i0e": 1, "i1e": 1, "gammainc": 2, "gammaincc": 2}
_ARITY |= {"betainc": 3, "betaincc": 3}
_CELLS = {name: ctypes.c_void_p() for name in _ARITY}
for _name, _cell in _CELLS.items():
    llvm.add_symbol(f"pullback_scipy_{_name}", ctypes.addressof(_cell))

_INT = ir.IntType(32)  # Cython adds a last argument, which functions of a module ignore


def call(name: str, *args: Value) -> Value:
    builder, symbol = args[0].builder, f"pullback_scipy_{name}"
    kind = ir.FunctionType(DOUBLE, [*[DOUBLE] * len(args), _INT]).as_pointer()
    cell = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, kind, symbol)
    function = builder.load(cell)
    return by_lane(
        lambda *x: x[0].new(builder.call(function, [*(v.raw for v in x), _INT(0)])), *args
    )


@functools.cache
def link(kernel: str) -> None:
    """Makes the kernel ready to run, if it is one of these."""
    if kernel not in _CELLS:
        return
    from scipy.special import cython_special

    # A function of several types is exported once for each, under a numbered name.
    signature = f'"double ({"double, " * _ARITY[kernel]}int '
    (exported,) = (
        capsule
        for name, capsule in cython_special.__pyx_capi__.items()
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{kernel}", name) and signature in repr(capsule)
    )
    _CELLS[kernel].value = capsule_address(exported)


def capsule_address(capsule: Any) -> int:
    """The address of a C function that a Cython module exports in its `__pyx_capi__`."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature))
