"""Which line of the user's code an equation came from."""

import functools
import itertools
import os
import sysconfig
from pathlib import Path
from typing import Any

import jax

from pullback.ir.graph import Origin, Source

_PACKAGE = Path(__file__).parents[2]
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_DISTRIBUTIONS = os.path.join("", "numpyro", "distributions", "")


@functools.cache
def is_users(file_name: str) -> bool:
    """Whether a file is neither an installed library's nor the engine's. Models are the user's."""
    path = Path(file_name)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "models")
    libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    libraries.append(str(Path(jax.__file__).parents[1]))
    return not any(path.is_relative_to(folder) for folder in libraries)


class Traceback(Source):
    """An equation's, inside the equation `outer` that holds its jaxpr."""

    def __init__(self, eqn: Any, outer: Source) -> None:
        self._traceback, self._outer = eqn.source_info.traceback, outer

    @functools.cached_property
    def _frames(self) -> list[Any]:
        """Innermost first, without JAX's. Beyond the trace they are stale, since JAX caches it."""
        frames = self._traceback.frames if self._traceback else ()
        own = itertools.takewhile(lambda frame: "trace_to_jaxpr" not in frame.function_name, frames)
        return [frame for frame in own if not frame.file_name.startswith(_JAX)]

    def line(self) -> tuple[str, int] | None:
        lines = (
            (each.file_name, each.line_num) for each in self._frames if is_users(each.file_name)
        )
        return next(lines, None) or self._outer.line()

    def in_log_prob(self) -> bool:
        library = [
            *itertools.takewhile(lambda each: _DISTRIBUTIONS in each.file_name, self._frames)
        ]
        if any("log_prob" in frame.function_name for frame in library):
            return True
        return len(library) == len(self._frames) and self._outer.in_log_prob()


def at_line(origin: Origin) -> str:
    return f" at {line}" if (line := origin.locate()) else ""
