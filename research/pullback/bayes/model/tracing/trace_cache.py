"""Keeps a model from meeting a stale trace of one of its own functions.

JAX keeps the trace of a loop's body or a jitted function, with the globals that it read then.
Pullback's traces lie in that cache under a key of their own. Once a function of the user's is among
them, later models get a new key. Until then they share the traces of JAX's own functions, which
halves the time to lower a model.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.interpreters import partial_eval

from pullback.bayes.model.tracing.authors import is_library

_KEYS_KEPT = 32  # JAX never drops a trace by itself, and each key has about a hundred

_CONTEXT = jax.make_user_context(None)
_NEW_TRACE = partial_eval.DynamicJaxprTrace.__init__
_numbers = itertools.count(1)


class _Shared:
    key = object()


def shared_key() -> object:
    """A key under which JAX has traced none of the user's functions."""
    return _Shared.key


def new_key() -> object:
    """A key under which JAX has traced nothing."""
    if next(_numbers) % _KEYS_KEPT == 0:
        partial_eval.trace_to_jaxpr.cache_clear()
    return object()


@contextlib.contextmanager
def cached_under(key: object) -> Iterator[None]:
    """Use it inside `abstractly`, which lets one thread in at a time."""

    def new_trace(trace: Any, debug_info: Any, *args: Any, **kwargs: Any) -> None:
        if key is _Shared.key and debug_info and not is_library(debug_info.func_filename or ""):
            _Shared.key = new_key()
        _NEW_TRACE(trace, debug_info, *args, **kwargs)

    with _CONTEXT(key), mock.patch.object(partial_eval.DynamicJaxprTrace, "__init__", new_trace):
        yield
