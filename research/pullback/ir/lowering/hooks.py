"""What a jaxpr would not show, noted while JAX traces.

JAX gives a write with no `mode` the same equation as one with `mode="drop"`, and a solver's loop
says nothing of whether it reached its goal. So, under `guarding`, these primitives are bound
through a hook. Another keeps `x[codes[k]]` from looking like `x[-1]`.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src.numpy import indexing

from pullback.ir.lowering.index_checks import INDEXING, mode_scope
from pullback.ir.lowering.solvers import unless_unfinished

# It is each thread's own, and part of the key to JAX's traces, so no other caller gets ours.
_GUARDING = jax.make_user_context(False)
_LOCK = threading.Lock()
_open: set[object] = set()  # the blocks that any thread is in


def _indexing(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    if not _GUARDING.value:
        return bind(*args, **params)
    with mode_scope(sys._getframe(1)):
        return bind(*args, **params)


def _while(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    finals = bind(*args, **params)
    return unless_unfinished(sys._getframe(1), args, params, finals) if _GUARDING.value else finals


def _parse_as_data(indices: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
    """A NumPy integer that names the last element becomes an array, which the jaxpr keeps."""
    parsed = _PARSE(indices, shape)
    for at, (index, _, axes) in enumerate(parsed if _GUARDING.value else ()):
        if isinstance(index, np.signedinteger) and index in (-1, shape[axes[0]] - 1):
            parsed[at] = indexing.ParsedIndex(np.array(int(index)), indexing.IndexType.ARRAY, axes)
    return parsed


_PARSE = indexing._parse_indices
_HOOKS = {**dict.fromkeys(INDEXING, _indexing), lax.while_p: _while}


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    """For tracing a model, or a derivative rule of one, which JAX traces only when it is used."""
    with _LOCK:
        for primitive, hook in {} if _open else _HOOKS.items():
            vars(primitive)["bind"] = functools.partial(hook, primitive.bind)
        vars(indexing)["_parse_indices"] = _parse_as_data
        _open.add(entry := object())
    try:
        with _GUARDING(True):
            yield
    finally:
        with _LOCK:
            _open.remove(entry)
            if not _open:
                vars(indexing)["_parse_indices"] = _PARSE
                for primitive in _HOOKS:
                    del vars(primitive)["bind"]
