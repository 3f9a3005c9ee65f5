"""Lets an object choose what `az.from_numpyro` reads in its place, by a method `_for_arviz`.

ArviZ has no such protocol, so the constructor that takes a NumPyro run is wrapped, whether ArviZ is
imported before or after this. It gets any other object as it is. A release of ArviZ without that
constructor is left alone, and reads the run itself as it would NumPyro's.
"""

import functools
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_READERS = {"arviz.data.io_numpyro": "NumPyroConverter", "arviz_base.io_numpyro": "MCMCAdapter"}


def install() -> None:
    for name in _READERS.keys() & sys.modules.keys():
        _wrap_reader(sys.modules[name])
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Wraps a reader as soon as its module has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _READERS else None
        if spec:
            spec.loader.exec_module = functools.partial(_execute, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


def _execute(exec_module: Any, module: ModuleType) -> None:
    exec_module(module)
    _wrap_reader(module)


def _wrap_reader(module: ModuleType) -> None:
    if not (reader := getattr(module, _READERS[module.__name__], None)):
        return
    original = reader.__init__

    @functools.wraps(original)
    def initialise(*args: Any, **kwargs: Any) -> None:
        original(*map(_view, args), **{name: _view(value) for name, value in kwargs.items()})

    reader.__init__ = initialise


def _view(value: Any) -> Any:
    return value._for_arviz() if hasattr(type(value), "_for_arviz") else value
