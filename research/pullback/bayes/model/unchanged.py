"""Whether a model's function still means what it did when it was lowered.

What NumPy computes from a variable, such as `table[group]`, reaches a trace only as its result. So
a trace on new arguments is compared with that of a snapshot, which has the variables as they were.
"""

import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from pullback.bayes.model.replay import mark_of
from pullback.bayes.model.tracing.constants import numbers
from pullback.bayes.model.tracing.containers import is_pandas, parts_of, rebuilt
from pullback.bayes.model.tracing.traced import Traced
from pullback.errors import InputError
from pullback.ir.lowering.source import is_users
from pullback.jaxprs.interpreter import nested

_HOLDERS = (dict, list, functools.partial, types.SimpleNamespace, Messenger)


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with its own closure and globals, and so for the user's functions and objects in them.

    Modules, classes and the objects of libraries are shared.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def visit(part: Any) -> Any:
        if isinstance(part, int | float | str | None):
            return part
        if id(part) not in done:
            done[id(part)] = part, part  # for a part that holds itself
            done[id(part)] = part, copied(part)
        return done[id(part)][1]

    def copied(part: Any) -> Any:
        if isinstance(part, np.ndarray | set) or (is_pandas(part) and hasattr(part, "copy")):
            return part.copy()
        if isinstance(part, types.MethodType):
            return types.MethodType(visit(part.__func__), visit(part.__self__))
        if isinstance(part, types.FunctionType) and is_users(part.__code__.co_filename):
            code, outer = part.__code__, part.__globals__
            names = [*_names(code), "__name__", "__package__", "__builtins__"]
            own = {n: outer[n] if n[:2] == "__" else visit(outer[n]) for n in names if n in outer}
            cells = tuple(map(visit, part.__closure__ or ()))
            new = types.FunctionType(code, outer | own, None, visit(part.__defaults__), cells)
            new.__kwdefaults__ = visit(part.__kwdefaults__)
            return new
        if isinstance(part, (*_HOLDERS, tuple, types.CellType)) or _is_users_class(type(part)):
            parts = {key: visit(value) for key, value in parts_of(part).items()}
            return rebuilt(part, parts) if parts or type(part) in (dict, list) else part
        return part

    return visit(function)  # type: ignore[no-any-return]


def is_same(one: Traced, other: Traced) -> bool:
    """Whether two traces have the same sites, operations and constants."""
    pairs = itertools.zip_longest(_contents(one), _contents(other))
    return one.sites == other.sites and all(itertools.starmap(_same, pairs))


def require_same(trace: Callable[[], Traced], other: Traced) -> None:
    """Refuses unless `trace` gives the same as `other`."""
    try:
        if is_same(trace(), other):
            return
    except InputError:
        pass  # the other could be traced
    raise InputError(
        "The model's function no longer means what it did when it was lowered: a variable that it "
        "reads from outside its arguments has changed. Restore that variable, or make it an "
        "argument and fit again."
    )


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users(file) if file else kind.__module__ == "__main__"


def _contents(model: Traced) -> Iterator[Any]:
    yield from (array for array, _ in numbers(model.jaxpr))
    for eqn in nested(model.jaxpr.jaxpr.eqns):
        yield eqn.primitive.name
        for leaf in jax.tree.leaves(mark.template if (mark := mark_of(eqn)) else eqn.params):
            if isinstance(leaf, int | float | np.number | np.ndarray):
                yield np.asarray(leaf)


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return type(one) is type(other) and one == other
    return one.shape == other.shape and np.allclose(one, other, 1e-12, 0, equal_nan=True)
