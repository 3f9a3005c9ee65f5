"""A named scope for each layer of a Flax NNX or Equinox module, which set none of their own."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import jax

_LIBRARIES = ("flax.nnx", "equinox")
_TRANSFORMING = ("jax", "flax", "equinox")
_Variables = list[tuple[str, Any]]
# It is each thread's own, and part of the key to JAX's traces, so none without scopes is reused.
_NAMING = jax.make_user_context(False)


@contextlib.contextmanager
def layer_scopes() -> Iterator[None]:
    """In this block a module runs in a scope that is its attribute's name, as in `blocks.0`."""
    bases = tuple(sys.modules[name].Module for name in _LIBRARIES if name in sys.modules)
    calls = {kind: vars(kind).get("__call__") for base in bases for kind in _subclasses(base)}
    calls = {kind: call for kind, call in calls.items() if call is not None}
    with contextlib.ExitStack() as stack:
        namer = _Namer(bases, lambda: stack.enter_context(_NAMING(object())))
        for kind, call in calls.items():
            stack.callback(type.__setattr__, kind, "__call__", call)
            type.__setattr__(kind, "__call__", namer.scoped(call))
        if calls:
            namer.forget_traces()
        yield


def _subclasses(base: Any) -> Iterator[type]:
    """Without Equinox's own wrappers, such as that of `filter_jit`, which are no layers."""
    for kind in base.__subclasses__():
        if not kind.__module__.startswith(("equinox._", "equinox.internal")):
            yield kind
        yield from _subclasses(kind)


@dataclass(frozen=True)
class _Namer:
    """`bases` are the libraries' classes of modules."""

    bases: tuple[type, ...]
    forget_traces: Callable[[], Any]

    def scoped(self, call: Any) -> Callable[..., Any]:
        def layer_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            name = self._name(layer, sys._getframe(1)) if _NAMING.value else ""
            name = type(layer).__name__ if name is None else name
            with jax.named_scope(name) if name else contextlib.nullcontext():
                return call.__get__(layer, type(layer))(*args, **kwargs)

        return functools.wraps(call)(layer_call) if isinstance(call, FunctionType) else layer_call

    def _name(self, layer: Any, frame: FrameType | None) -> str | None:
        """Its path in the module that calls it, or else in its callers' variables."""
        variables: _Variables = []
        received = [layer]
        while frame and _package(frame) != "pullback":
            if _package(frame) not in _TRANSFORMING:
                used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
                variables = [*(used | frame.f_locals).items(), *variables]
                received = _arguments(frame)
            elif frame.f_back and _package(frame.f_back) not in _TRANSFORMING:
                original = self._original(layer, received, _arguments(frame))
                if original is not None and (name := self._name(original, frame.f_back)):
                    self.forget_traces()  # or the next block would get this trace, with this name
                    return name
            frame = frame.f_back
        is_nested = frame and frame.f_code.co_name == "layer_call"
        parent = frame.f_locals["layer"] if frame and is_nested else None
        if parent is layer:  # through `super`
            return ""
        return self._path(layer, parent) or self._by_variable(layer, variables)

    def _original(self, layer: Any, received: list[Any], given: list[Any]) -> Any:
        """What `layer` is a copy of, if a transformation was `given` one module like its holder."""
        for holder in filter(lambda each: isinstance(each, self.bases), received):
            alike = [each for each in map(self._unwrapped, given) if type(each) is type(holder)]
            if len(alike) == 1 and (path := self._path(layer, holder)) is not None:
                return dict(self._modules(alike[0])).get(path)
        return None

    def _by_variable(self, layer: Any, variables: _Variables) -> str | None:
        found = ((name, each, self._path(layer, each)) for name, each in variables)
        if not (holders := [(name, each, path) for name, each, path in found if path is not None]):
            return None
        # The outermost holder knows the whole path. Its variable tells it from another network.
        exact = [each for each in holders if dict(self._modules(each[1]))[each[2]] is layer]
        name, holder, path = max(exact or holders, key=lambda each: len(each[2]))
        modules = [x for other, x in variables if other != name and isinstance(x, self.bases)]
        alone = set(map(id, modules)) <= {id(each) for _, each in self._modules(holder)}
        is_leaf = not any(inner for inner, _ in self._modules(layer))
        return path if alone and (path or not is_leaf) else f"{name}.{path}".rstrip(".")

    def _path(self, layer: Any, holder: Any) -> str | None:
        """Equinox's wrappers keep a copy of a module, which has the same arrays."""
        alike = [(path, x) for path, x in self._modules(holder) if type(x) is type(layer)]
        same = [path for path, each in alike if each is layer]
        if alike and not same and (arrays := _arrays(layer)):
            same = [path for path, each in alike if _arrays(each) == arrays]
        return next(iter(same), None)

    def _modules(
        self, holder: Any, path: str = "", seen: dict[int, Any] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Each module in `holder` with its path, which is empty for the holder itself."""
        seen, holder = {} if seen is None else seen, self._unwrapped(holder)
        if id(holder) in seen:
            return
        seen[id(holder)] = holder
        if isinstance(holder, self.bases):
            yield path, holder
            holder = vars(holder)
        members = [*holder.items()] if type(holder) is dict else []
        for name, member in enumerate(holder) if isinstance(holder, list | tuple) else members:
            yield from self._modules(member, f"{path}.{name}" if path else str(name), seen)

    def _unwrapped(self, each: Any) -> Any:
        """The module behind Equinox's wrappers and bound methods."""
        if isinstance(each, self.bases) and type(each).__module__.startswith("equinox._"):
            return self._unwrapped(getattr(each, "__self__", getattr(each, "__wrapped__", None)))
        return each


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "").split(".")[0])


def _arguments(frame: FrameType) -> list[Any]:
    names, more, _, values = inspect.getargvalues(frame)
    rest = values.get(more or "")
    return [*map(values.get, names), *(rest if isinstance(rest, tuple) else ())]


def _arrays(layer: Any) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(layer) if isinstance(leaf, jax.Array)]
