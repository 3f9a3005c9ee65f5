"""A Numba function as an object file, which later processes load and call without Numba.

Importing Numba and loading its own cache take longer than a small fit. The file is built by another
process: LLVM serves one thread at a time, and that process can switch off the optimisation and
code generation which Numba would repeat for every function and again for each of its callers.
"""

import ctypes
import hashlib
import importlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from pullback.display.progress import notify
from pullback.native.machine_code import CachedCode, object_file

_WORD = ctypes.c_int64


class Standalone:
    """The `function` of a `module`, which is imported only to compile it. `notice` announces that.

    The function returns an integer, raises nothing and has `_nrt=False`. It takes numbers, arrays,
    NumPy generators and tuples of these, with the types of the module's `example()`.
    """

    def __init__(self, module: str, function: str, sources: Iterable[Path], notice: str) -> None:
        self._name, self._notice = (module, function), notice
        self.code = CachedCode(f"{module}.{function}", [*sources, Path(__file__)], self._build)
        self._entries: dict[Any, Any] = {}

    def load(self) -> None:
        """Waits for the code. A build that began ahead is announced only now that it is needed."""
        if not self.code.is_built:
            notify(self._notice)
        self.code.load()

    def __call__(self, *args: Any) -> int:
        """Runs without Python's lock."""
        if (kinds := _kind(args)) not in self._entries:
            if not (address := self.code.address(_symbol(kinds))):
                raise TypeError(f"{'.'.join(self._name)} was not compiled for {kinds}")
            self._entries[kinds] = ctypes.CFUNCTYPE(ctypes.c_int)(address)
        result, error = _WORD(), _WORD()
        if self._entries[kinds](ctypes.byref(result), ctypes.byref(error), *_fields(args)):
            raise RuntimeError(f"{'.'.join(self._name)} raised an exception")
        return result.value

    def _build(self) -> bytes:
        command = [sys.executable or "python", "-P", "-m", __name__, *self._name]
        settings = {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            return subprocess.check_output(
                command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, env=os.environ | settings
            )
        except (OSError, subprocess.CalledProcessError):
            return _compiled(*self._name)  # slower, and it raises whatever is wrong with the code


def _kind(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_kind, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous
    if isinstance(value, np.random.Generator):
        return "generator"
    return "integer" if isinstance(value, int | np.integer) else type(value).__name__


def _symbol(kinds: Any) -> str:
    """Arguments of other types find no function, where they would corrupt memory."""
    return "entry_" + hashlib.sha256(repr(kinds).encode()).hexdigest()[:16]


def _fields(value: Any) -> Iterator[Any]:
    """Numba passes each field of a value as an argument. Those for Python's objects stay null."""
    if isinstance(value, tuple):
        for each in value:
            yield from _fields(each)
    elif isinstance(value, np.ndarray):
        described = value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        yield from map(_WORD, (0, 0, *described))
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator.ctypes
        functions = bits.next_uint64, bits.next_uint32, bits.next_double
        yield from (_WORD(0), _WORD(bits.state_address), bits.state, *functions)
        yield from (bits.bit_generator, _WORD(0), _WORD(0))
    else:
        yield ctypes.c_double(value) if isinstance(value, float) else _WORD(value)


def _compiled(module: str, function: str) -> bytes:
    import numba

    source = importlib.import_module(module)
    example, dispatcher = source.example(), getattr(source, function)
    dispatcher.compile(signature := tuple(map(numba.typeof, example)))
    compiled = dispatcher.overloads[signature]
    with llvm.parse_assembly(compiled.library.get_llvm_str()) as code:
        for each in (*code.functions, *code.global_variables):
            if not each.is_declaration:
                each.linkage = "internal"
        entry = code.get_function(compiled.fndesc.llvm_func_name)
        entry.name, entry.linkage = _symbol(_kind(example)), "external"
        assert len(list(entry.arguments)) == 2 + len(list(_fields(example))), "Numba's layout"
        return object_file(str(code), thorough=True)


def _make_no_machine_code() -> None:
    """Numba would make each function ready to run, and only LLVM's text for them is wanted."""
    from numba.core.codegen import JITCPUCodegen

    for method in ("_add_module", "set_env"):
        setattr(JITCPUCodegen, method, lambda *_: None)


if __name__ == "__main__":
    _make_no_machine_code()
    sys.stdout.buffer.write(_compiled(*sys.argv[1:]))
