"""A named scope for each layer of a Flax NNX or Equinox module, which set none of their own."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

import jax

_LIBRARIES = ("flax.nnx", "equinox")
# It is each thread's own, and part of the key to JAX's traces, so none without scopes is reused.
_NAMING = jax.make_user_context(False)


@contextlib.contextmanager
def layer_scopes() -> Iterator[None]:
    """In this block a module runs in a scope that is its attribute's name, as in `blocks.0`."""
    bases = tuple(sys.modules[name].Module for name in _LIBRARIES if name in sys.modules)
    calls = {kind: vars(kind).get("__call__") for base in bases for kind in _subclasses(base)}
    calls = {kind: call for kind, call in calls.items() if call is not None}
    try:
        for kind, call in calls.items():
            type.__setattr__(kind, "__call__", _scoped(call, bases))
        with _NAMING(True):
            yield
    finally:
        for kind, call in calls.items():
            type.__setattr__(kind, "__call__", call)


def _subclasses(base: Any) -> Iterator[type]:
    """Without Equinox's own wrappers, such as that of `filter_jit`, which are no layers."""
    for kind in base.__subclasses__():
        if not kind.__module__.startswith(("equinox._", "equinox.internal")):
            yield kind
        yield from _subclasses(kind)


def _scoped(call: Any, bases: tuple[type, ...]) -> Callable[..., Any]:
    def layer_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = _name(layer, sys._getframe(1), bases) if _NAMING.value else ""
        with jax.named_scope(name) if name else contextlib.nullcontext():
            return call.__get__(layer, type(layer))(*args, **kwargs)

    return functools.wraps(call)(layer_call) if isinstance(call, FunctionType) else layer_call


def _name(layer: Any, frame: FrameType | None, bases: tuple[type, ...]) -> str:
    """Its path in the module that calls it, or else in its callers' variables."""
    variables: list[tuple[str, Any]] = []
    while frame and (package := frame.f_globals.get("__name__", "").split(".")[0]) != "pullback":
        if package not in ("jax", "flax", "equinox"):
            used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            variables = [*(used | frame.f_locals).items(), *variables]
        frame = frame.f_back
    parent = frame.f_locals["layer"] if frame and frame.f_code.co_name == "layer_call" else None
    if parent is layer:  # through `super`
        return ""

    def path_in(holder: Any) -> str:
        return next(_paths(layer, holder, bases, set()), "")

    if path := path_in(parent):
        return path
    holders = [(name, each) for name, each in variables if each is layer or path_in(each)]
    if not holders:  # a transformation, such as `nnx.scan`, calls a copy
        return type(layer).__name__
    # The outermost holder knows the whole path. Its variable tells it from another network.
    name, holder = max(holders, key=lambda each: len(path_in(each[1])))
    modules = [each for other, each in variables if other != name and isinstance(each, bases)]
    alone = all(each is holder or any(_paths(each, holder, bases, set())) for each in modules)
    is_leaf = not any(isinstance(each, bases) for _, each in _members(layer, bases))
    path = path_in(holder)
    return path if alone and (path or not is_leaf) else f"{name}.{path}".rstrip(".")


def _paths(layer: Any, holder: Any, bases: tuple[type, ...], seen: set[int]) -> Iterator[str]:
    for name, member in _members(holder, bases):
        if member is layer:
            yield str(name)
        elif id(member) not in seen:
            seen.add(id(member))
            yield from (f"{name}.{path}" for path in _paths(layer, member, bases, seen))


def _members(holder: Any, bases: tuple[type, ...]) -> list[tuple[Any, Any]]:
    if isinstance(holder, bases):
        return [*vars(holder).items()]
    if isinstance(holder, list | tuple):
        return [*enumerate(holder)]
    return [*holder.items()] if type(holder) is dict else []
