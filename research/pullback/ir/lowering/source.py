"""Which line of the user's code an equation came from."""

import functools
import os
import sysconfig
from pathlib import Path
from typing import Any

import jax

from pullback.ir.graph import Origin

_PACKAGE = Path(__file__).parents[2]


@functools.cache
def is_users(file_name: str) -> bool:
    """Whether a file is neither an installed library's nor the engine's. Models are the user's."""
    path = Path(file_name)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "models")
    libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    libraries.append(str(Path(jax.__file__).parents[1]))
    return not any(path.is_relative_to(folder) for folder in libraries)


def user_line(traceback: Any) -> str:
    for frame in traceback.frames if traceback else ():
        if frame.function_name.startswith("make_jaxpr"):
            break  # further out is whoever asked for the trace
        if is_users(frame.file_name):
            return f"{Path(frame.file_name).name}:{frame.line_num}"
    return ""


def in_log_prob(traceback: Any) -> bool:
    """Whether only JAX and NumPyro's distributions stand between a `log_prob` and the equation."""
    inside = False
    for frame in traceback.frames if traceback else ():
        if f"{os.sep}numpyro{os.sep}distributions{os.sep}" in frame.file_name:
            inside = inside or "log_prob" in frame.function_name
        elif inside or f"{os.sep}jax{os.sep}" not in frame.file_name:
            break
    return inside


def at_line(origin: Origin) -> str:
    return f" at {line}" if (line := origin.locate()) else ""
