"""Numba compilation with a disk cache that notices edits and survives damage.

Numba keys its cache on the one file that holds a function, so it would keep stale machine code
after an edit to a callee next door. It also prefers to write beside the source.
"""

import functools
import hashlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, sigutils
from numba.core.runtime import rtsys

from pullback.cache import cache_dir, checksum, intact, unwritable
from pullback.display.progress import notify_once

_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_NEVER_COMPILED = (cache_dir.__module__, notify_once.__module__)


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached under a key that covers its module and all that this imports."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


def cached_cfunc(function: Callable[..., Any], signature: Any, on_miss: Callable[[], None]) -> Any:
    """`numba.cfunc` cached like `cached_jit`. `on_miss` is called before a real compilation."""
    compiled: Any = ccallback.CFunc(
        function, sigutils.normalize_signature(signature), {}, {"error_model": "numpy"}
    )
    compiled._cache = _Cache(function, on_miss)
    compiled.compile()
    return compiled


def source_files(module: str) -> list[Path]:
    """The module's file, and those of its package that it imports, directly or not."""
    package = module.partition(".")[0]
    root = Path(sys.modules[package].__path__[0]).parent
    files, pending, seen = [], [module], {package, *_NEVER_COMPILED}
    while pending:
        if (name := pending.pop()) in seen or not name.startswith(f"{package}."):
            continue
        seen.add(name)
        path = root.joinpath(*name.split("."))
        for file in filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")):
            files.append(file)
            pending += _imported(file)
    return sorted(files)


@functools.cache
def _imported(file: Path) -> list[str]:
    """Every name that could be an imported module. Parsing the file would slow each start."""
    names: list[str] = []
    for parent, members in _IMPORT.findall(file.read_text("utf-8")):
        words = re.findall(r"[\w.]+", members)
        names += [parent, *(f"{parent}.{word}" for word in words)] if parent else words
    return names


@functools.cache
def _fingerprint(module: str) -> str:
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__} {sys.version}".encode())
    for source in (Path(__file__), *source_files(module)):  # this file sets compiler options
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class _Locator(caching.UserProvidedCacheLocator):
    def __init__(self, function: Callable[..., Any], source: str) -> None:
        super().__init__(function, source)
        module = function.__module__
        folder = f"{module.rpartition('.')[2]}-{_fingerprint(module)}"
        self._cache_path = str(cache_dir("kernels", folder))


class _CacheImpl(caching.CompileResultCacheImpl):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._lineno = function.__code__.co_firstlineno
        self._locator = _Locator(function, inspect.getfile(function))
        name = f"{function.__module__}.{function.__qualname__}"
        self._filename_base = self.get_filename_base(name, getattr(sys, "abiflags", ""))


class _CheckedFiles(caching.IndexDataCacheFile):
    """Numba's index and data files, of which a damaged one counts as missing.

    Data carry their key too: two processes that add to one index can choose the same file name.
    """

    def save(self, key: Any, data: Any) -> None:
        content = self._dump((key, data))
        super().save(key, content + checksum([content]))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            if content := intact(super().load(key)):
                stored_key, data = pickle.loads(content)
                return data if stored_key == key else None
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            index = super()._load_index()
            names = {self._data_name(number + 1) for number in range(len(index))}
            if set(index.values()) == names:
                return index
        return {}


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl

    def __init__(
        self, function: Callable[..., Any], on_miss: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(function)
        # The folder's name says what the sources hold, so their time stamps do not matter.
        self._cache_file = _CheckedFiles(self._cache_path, self._impl.filename_base, None)
        self._on_miss = on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import its whole compiler, which takes longer than lowering a model.
        rtsys.initialize(context)
        found = self._load_overload(signature, context)
        if found is None:
            self._on_miss()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            self._save_overload(signature, compiled)
        except OSError as error:
            notify_once(unwritable(Path(self._cache_path).parent, error))
