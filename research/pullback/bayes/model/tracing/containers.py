"""The arrays inside any Python object: a container, a user's own class, a distribution."""

import copy
import enum
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Place = tuple[Hashable, ...]  # the keys, positions and attributes that lead to a part
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_NO_PARTS = (type, types.ModuleType, enum.Enum, np.ndarray, jax.Array)


def is_pandas(part: Any) -> bool:
    return type(part).__module__.partition(".")[0] == "pandas"


def is_column(part: Any) -> bool:
    """Whether it is a pandas column of numbers."""
    return type(part).__name__ == "Series" and np.asarray(part).dtype.kind in "fiub"


def replacing_parts(whole: Any, replace: Callable[[Place, Any], Any]) -> Any:
    """`whole` with each part for which `replace(place, part)` is not None replaced by that.

    An object is copied only if something in it was replaced, so the original is never changed.
    JAX's own trees would not do: they leave out undeclared attributes, and sort a dict's keys.
    """
    done: dict[int, tuple[Any, Any]] = {}  # it holds each part, so that no id is used again

    def visit(place: Place, part: Any) -> Any:
        if isinstance(part, int | float | str | None):
            return part
        if id(part) not in done:
            done[id(part)] = part, part  # for a part that holds itself
            new = replace(place, part)
            done[id(part)] = part, opened(place, part) if new is None else new
        return done[id(part)][1]

    def opened(place: Place, part: Any) -> Any:
        old = parts_of(part)
        new = {key: visit((*place, key), value) for key, value in old.items()}
        return part if all(new[key] is old[key] for key in old) else rebuilt(part, new)

    return visit((), whole)


def parts_of(whole: Any) -> dict[Any, Any]:
    if isinstance(whole, dict):
        return whole
    if isinstance(whole, list | tuple):
        return dict(enumerate(whole))
    if isinstance(whole, functools.partial):
        return {"func": whole.func, "args": whole.args, "keywords": whole.keywords}
    if isinstance(whole, types.FunctionType):
        return dict(enumerate(whole.__closure__ or ()))
    if isinstance(whole, types.CellType):
        return {} if whole == types.CellType() else {"contents": whole.cell_contents}
    if isinstance(whole, _NO_PARTS) or is_pandas(whole):
        return {}
    slots = (name for kind in type(whole).__mro__ for name in vars(kind).get("__slots__", ()))
    held = {
        name: getattr(whole, name) for name in slots if name[:2] != "__" and hasattr(whole, name)
    }
    return {**getattr(whole, "__dict__", {}), **held}


def rebuilt(whole: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(whole, list | tuple):
        return getattr(whole, "_make", type(whole))(parts.values())
    if isinstance(whole, functools.partial):
        return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
    if isinstance(whole, types.CellType):
        return types.CellType(parts["contents"])
    if isinstance(whole, types.FunctionType):
        code, cells = whole.__code__, tuple(parts.values())
        function = types.FunctionType(code, whole.__globals__, None, whole.__defaults__, cells)
        function.__kwdefaults__ = whole.__kwdefaults__
        return function
    new = copy.copy(whole)
    if isinstance(new, dict):
        new.update(parts)
        return new
    for name, value in parts.items() if new is not whole else ():
        if name in getattr(new, "__dict__", ()):
            vars(new)[name] = value
        else:
            object.__setattr__(new, name, value)  # it may be frozen
    return new


def is_table(part: Any) -> bool:
    """Whether it is an array, a column, a table or a list of numbers."""
    if isinstance(part, list | tuple):
        return bool(part) and all(isinstance(each, int | float | np.number) for each in part)
    return (isinstance(part, np.ndarray | jax.Array) or is_pandas(part)) and np.ndim(part) > 0


def arrays_in(function: Callable[..., Any], arguments: Arguments) -> dict[Place, np.ndarray]:
    """By their places, each of which starts with a parameter's name."""
    found: dict[Place, np.ndarray] = {}

    def note(place: Place, part: Any) -> None:
        if is_pandas(part) and np.ndim(part) == 2:
            found.update({(*place, column): np.asarray(v) for column, v in part.items()})
        elif is_table(part) and not jnp.issubdtype(_type_of(part), jax.dtypes.prng_key):
            found[place] = np.asarray(part)

    bound = inspect.signature(function).bind(*arguments[0], **arguments[1])
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        replacing_parts({name: value}, note)
    return found


def _type_of(part: Any) -> Any:
    return part.dtype if isinstance(part, jax.Array) else float
