"""Instructions that are calls of SciPy's BLAS and LAPACK, written as Fortran would write them.

Fortran reads a row-major matrix as its transpose.
"""

import ctypes
import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pullback.ir.calls import Call, Encoded, Scratch, Whole
from pullback.ir.graph import Node
from pullback.ir.kernels.from_scipy import capsule_address
from pullback.ir.kernels.routines import CALL_WORDS, FROM_PIVOTS, Base, Script, Shared
from pullback.ir.operations.matrices import Strided

_THREAD_COUNTS = [  # the getter and setter of each library that SciPy is built with
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("flexiblas_get_num_threads", "flexiblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
    ("bli_thread_get_num_threads", "bli_thread_set_num_threads"),
]
_SHARED = np.zeros(len(Shared), np.int64)


@dataclass(frozen=True)
class Cell:
    base: Base
    offset: int = 0

    def __add__(self, cells: int) -> "Cell":
        return replace(self, offset=self.offset + cells)


RESULT, FIRST, SECOND = Cell(Base.RESULT), Cell(Base.FIRST), Cell(Base.SECOND)
STATUS, IGNORED, WORK = (Cell(Base.SCRATCH, offset) for offset in (0, 1, 8))

Routine = tuple[str, *tuple[Cell | str | int | float, ...]]  # a name and its arguments


def call_routines(
    node: Node, count: int, routines: Sequence[Routine], inputs: Sequence[Strided], work: int = 0
) -> Call[Node]:
    """The routines in turn, for each of `count` members, with `work` cells from `WORK` on."""
    words = np.zeros(Script.END + len(routines) * CALL_WORDS, np.int64)
    words[: Script.STRIDES] = len(routines), *_thread_count(), _SHARED.ctypes.data
    words[Script.STRIDES + Base.RESULT] = node.size // count
    words[Script.STRIDES + Base.FIRST :][: len(inputs)] = [each.member for each in inputs]
    scalars: dict[int, int] = {}

    def stored(scalar: str | int | float) -> Cell:
        word = ord(scalar) if isinstance(scalar, str) else scalar
        bits = int(np.float64(word).view(np.int64)) if isinstance(word, float) else word
        return Cell(Base.SCRIPT, len(words) + scalars.setdefault(bits, len(scalars)))

    for call, (name, *args) in zip(
        words[Script.END :].reshape(-1, CALL_WORDS), routines, strict=True
    ):
        cells = [arg if isinstance(arg, Cell) else stored(arg) for arg in args]
        call[0] = FROM_PIVOTS if name == "from_pivots" else _address(name)
        call[1:][: 2 * len(cells)] = [word for cell in cells for word in (cell.base, cell.offset)]
    script = Encoded(np.append(words, [*scalars]), np.asarray)
    reads = [Whole(each.source, each.start) for each in inputs]
    return Call("routines", count, [script, Scratch(WORK.offset + work), *reads])


@functools.cache
def _address(name: str) -> int:
    blas = importlib.import_module("scipy.linalg.cython_blas")
    module = "cython_blas" if name in blas.__pyx_capi__ else "cython_lapack"
    return capsule_address(importlib.import_module(f"scipy.linalg.{module}").__pyx_capi__[name])


@functools.cache
def _thread_count() -> list[int]:
    """A name that is looked up in SciPy's module is found in the library that it links."""
    library = ctypes.CDLL(importlib.import_module("scipy.linalg.cython_blas").__file__)
    for names in _THREAD_COUNTS:
        if all(hasattr(library, name) for name in names):
            return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
    return [0, 0]
