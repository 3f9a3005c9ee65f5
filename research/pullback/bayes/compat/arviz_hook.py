"""Lets an object choose what `az.from_numpyro` reads in its place, by a method `_for_arviz`.

ArviZ has no such protocol, so the constructor that takes a NumPyro run is wrapped, whether ArviZ is
imported before or after this. So is its log likelihood, for a model that `reads_draw_numbers` at
the site `DRAW` in place of samples, which JAX may round until they cannot be told apart. Any other
run is read as it is. A release of ArviZ without these two is left alone, and reads the run itself.
"""

import copy
import functools
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

DRAW = "(the number of the draw)"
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
    reader: Any = getattr(module, _READERS[module.__name__], None)
    converter: Any = getattr(module, "NumPyroConverter", None)
    if not reader or not hasattr(converter, "log_likelihood_to_xarray"):
        return
    original, terms = reader.__init__, converter.log_likelihood_to_xarray

    @functools.wraps(original)
    def initialise(*args: Any, **kwargs: Any) -> None:
        original(*map(_view, args), **{name: _view(value) for name, value in kwargs.items()})

    reader.__init__ = initialise
    converter.log_likelihood_to_xarray = functools.wraps(terms)(lambda self: terms(_numbered(self)))


def _numbered(converter: Any) -> Any:
    """A copy whose only samples are the draws' numbers, if its model reads those."""
    if not hasattr(converter.model, "reads_draw_numbers") or not converter.observations:
        return converter
    numbered = copy.copy(converter)

    def get_samples(group_by_chain: bool = True) -> dict[str, np.ndarray]:
        chains, draws = next(iter(converter._samples.values())).shape[:2]
        numbers = np.arange(chains * draws)
        return {DRAW: numbers.reshape(-1, draws) if group_by_chain else numbers}

    numbered.posterior = SimpleNamespace(get_samples=get_samples)
    return numbered


def _view(value: Any) -> Any:
    return value._for_arviz() if hasattr(type(value), "_for_arviz") else value
