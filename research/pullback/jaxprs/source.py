"""Which line and named scope of the user's code an equation came from."""

import functools
import itertools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.linear_util import wrap_init
from jax.extend.source_info_util import user_context

from pullback.jaxprs import interpreter

JAX = f"{Path(jax.__file__).parent}{os.sep}"
TRACES = "trace_to_jaxpr"  # is in the name of the functions of JAX that start a trace
PACKAGE = Path(__file__).parents[1]
# The parts of a name stack that JAX, Equinox and `Derivative` add. An arrow is an einsum's.
_STRUCTURAL = re.compile(
    r"while|cond|scan|closed_call|shard_map|checkpoint|rematted_computation|remat2?"
    r"|branch_\d+_fun|custom_(jvp|vjp)_call\w*|eqx\.nn\.\w+|<\d+>|.*->.*|"
)


class Line(NamedTuple):
    file: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}" if self.file else "an unknown line"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@functools.cache
def is_users(file_name: str) -> bool:
    """Whether a file is neither an installed library's nor the engine's. Models are the user's."""
    path = Path(file_name)
    if path.is_relative_to(PACKAGE):
        return path.is_relative_to(PACKAGE / "models")
    libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    libraries.append(str(Path(jax.__file__).parents[1]))
    return not any(path.is_relative_to(folder) for folder in libraries)


def traced_frames(traceback: Any) -> Iterator[Any]:
    """Innermost first, up to the trace. Beyond it they are of whoever first had JAX cache it."""
    every = traceback.frames if traceback else ()
    return itertools.takewhile(lambda each: TRACES not in each.function_name, every)


def frames(path: interpreter.Path) -> list[Any]:
    """The callers of an equation, innermost first, without JAX's and the engine's."""
    found = (frame for eqn in reversed(path) for frame in traced_frames(eqn.source_info.traceback))
    ours = (JAX, f"{PACKAGE}{os.sep}")
    return [f for f in found if is_users(f.file_name) or not f.file_name.startswith(ours)]


def users_line(path: interpreter.Path) -> Line | None:
    own = (Line(each.file_name, each.line_num) for each in frames(path) if is_users(each.file_name))
    return next(own, None)


def innermost_line(path: interpreter.Path) -> Line:
    """The line that called JAX, which may be a library's."""
    return next((Line(each.file_name, each.line_num) for each in frames(path)), Line())


def line_of(path: interpreter.Path) -> Line:
    return users_line(path) or innermost_line(path)


def name_stack(path: interpreter.Path) -> str:
    return "/".join(str(eqn.source_info.name_stack) for eqn in path)


def is_backward(path: interpreter.Path) -> bool:
    return "transpose(" in name_stack(path)


def is_repeated(path: interpreter.Path) -> bool:
    return "rematted_computation" in name_stack(path).rpartition("transpose(")[2]


def named_scopes(stack: str) -> str:
    """The user's named scopes in a stack such as `jit(f)/transpose(jvp(a))/while/body/b`."""
    bare = re.sub(r"\w+\(|\)", "/", re.sub(r"\bp?jit\([^()]*\)", "", stack))
    bare = re.sub(r"(?<![^/])while/+body(_pred)?(?![^/])", "", bare)  # a layer may be called body
    parts = [part for part in bare.split("/") if not _STRUCTURAL.fullmatch(part)]
    # A custom or checkpointed backward pass repeats the scopes of its forward pass.
    for size in range(len(parts) // 2, 0, -1):
        if "transpose(" in stack and parts[:size] == parts[size : 2 * size]:
            parts = parts[size:]
            break
    return "/".join(parts)


def name_of(eqn: Any) -> str:
    """Of the function that a call or a derivative rule belongs to, or else of the primitive."""
    if eqn.primitive.name in interpreter.RULES:
        return str(interpreter.opened(interpreter.body_of(eqn)).debug_info.func_name)
    return str(eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name)


def with_own_lines(eqn: Any) -> Any:
    """JAX puts all that a derivative rule computes at the line of the call. This one will not."""

    def located(rule: Any) -> Any:
        def call(*args: Any) -> Any:
            with user_context(_NoTraceback()):  # type: ignore[arg-type]
                return rule.call_wrapped(*args)

        return wrap_init(call, debug_info=rule.debug_info)

    if eqn.primitive.name not in interpreter.RULES:
        return eqn
    parts = eqn.params.keys() & {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"}
    return eqn.replace(params=eqn.params | {key: located(eqn.params[key]) for key in parts})


class _NoTraceback:
    """Makes JAX read the stack again, where None would keep the traceback that it has."""

    def __bool__(self) -> bool:
        return False

    def as_python_traceback(self) -> None:
        return None
