"""Numba compilation, kept in Pullback's cache.

Numba's own cache looks only at the file that holds a function, so it would keep stale machine code
after an edit to a callee next door. It also trusts damaged files, and writes beside the source.
"""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, compiler, serialize, sigutils
from numba.core.runtime import rtsys

from pullback.cache import kernel_path, read_entry, source_digest, write_entry

# A kernel may use these files, and those of its own folder.
SHARED_SOURCES = [
    Path(__file__).with_name(f"{name}.py")
    for name in ("call_frame", "jit", "pages", "threads", "vector")
]


def cached_cfunc(function: Callable[..., Any], signature: Any, on_miss: Callable[[], None]) -> Any:
    """`numba.cfunc`, cached under a hash of the function's folder and the `SHARED_SOURCES`.

    `on_miss` is called before a real compilation.
    """
    compiled: Any = ccallback.CFunc(
        function, sigutils.normalize_signature(signature), {}, {"error_model": "numpy"}
    )
    compiled._cache = _Cache(function, on_miss)
    compiled.compile()
    return compiled


@functools.cache
def _digest(folder: Path) -> str:
    return source_digest([*folder.glob("*.py"), *SHARED_SOURCES])


class _Cache(caching.NullCache):
    """One entry for each signature of a function."""

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        self._name, self._on_miss = f"{function.__module__}.{function.__name__}", on_miss
        self._sources = _digest(Path(inspect.getfile(function)).parent)

    def _path(self, signature: Any, context: Any) -> Path:
        versions = sys.version, numba.__version__, llvmlite.__version__
        processor = context.codegen().magic_tuple()
        return kernel_path(self._name, self._sources, signature, versions, processor)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if stored := read_entry(self._path(signature, context)):
            # Numba's `context.refresh()` would import its whole compiler.
            rtsys.initialize(context)
            return compiler.CompileResult._rebuild(context, *pickle.loads(stored))
        self._on_miss()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "it holds addresses of this process"
        path = self._path(signature, compiled.target_context)
        write_entry(path, serialize.dumps(compiled._reduce()))
