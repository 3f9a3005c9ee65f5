"""Which line of the user's code an equation came from."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from pullback.ir.graph import Origin, Source
from pullback.jaxprs.source import JAX, PACKAGE, TRACES, is_users, traced_frames

LOWERING = f"{Path(__file__).parent}{os.sep}"
_DISTRIBUTIONS = os.path.join("", "numpyro", "distributions", "")
GUARD = "pullback guard: "  # begins the name of a guard's scope


@functools.cache
def in_jax(file_name: str) -> str:
    """The file's path inside JAX, or nothing if it is not JAX's."""
    return Path(file_name[len(JAX) :]).as_posix() if file_name.startswith(JAX) else ""


def jax_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The running functions of JAX from this one outwards, up to their caller or their trace."""
    while frame and in_jax(frame.f_code.co_filename) and TRACES not in frame.f_code.co_name:
        yield frame
        frame = frame.f_back


def scopes(eqn: Any) -> list[str]:
    """The named scopes that it was traced in, outermost first. Transformations keep them."""
    return [scope.name for scope in eqn.source_info.name_stack.stack]


class Traceback(Source):
    """An equation's, inside the equation `outer` that holds its jaxpr."""

    def __init__(self, eqn: Any, outer: Source) -> None:
        self._traceback, self._outer = eqn.source_info.traceback, outer
        self._name_stack = eqn.source_info.name_stack

    @functools.cached_property
    def _all_frames(self) -> list[Any]:
        own = traced_frames(self._traceback)
        return [frame for frame in own if not frame.file_name.startswith(LOWERING)]

    @functools.cached_property
    def _frames(self) -> list[Any]:
        return [frame for frame in self._all_frames if not frame.file_name.startswith(JAX)]

    def jax_calls(self) -> list[tuple[str, str]]:
        """The files and functions of JAX between the equation and JAX's caller, innermost first."""
        frames = itertools.takewhile(lambda each: in_jax(each.file_name), self._all_frames)
        calls = [(in_jax(each.file_name), each.function_name.rpartition(".")[2]) for each in frames]
        if self._frames or not isinstance(self._outer, Traceback):
            return calls
        return calls + self._outer.jax_calls()

    def call_site(self) -> tuple[Any, ...]:
        """Equal in all passes of a Python loop, and not for two expressions on one line."""
        frames = zip(*self._traceback.raw_frames(), strict=True) if self._traceback else ()
        own = tuple(
            (code.co_filename, *self._traceback.code_addr2location(code, instruction))
            for code, instruction in frames
            if not in_jax(code.co_filename)
        )
        return own + (self._outer.call_site() if isinstance(self._outer, Traceback) else ())

    def is_the_engines(self) -> bool:
        """Whether this package's own code called JAX for it, and not a model's."""
        if not self._frames:
            return isinstance(self._outer, Traceback) and self._outer.is_the_engines()
        file_name = self._frames[0].file_name
        return Path(file_name).is_relative_to(PACKAGE) and not is_users(file_name)

    def line(self) -> tuple[str, int] | None:
        lines = (
            (each.file_name, each.line_num) for each in self._frames if is_users(each.file_name)
        )
        return next(lines, None) or self._outer.line()

    def failure(self) -> str:
        names = (scope.name for scope in self._name_stack.stack)
        return next((name.removeprefix(GUARD) for name in names if name.startswith(GUARD)), "")

    def in_log_prob(self) -> bool:
        library = [
            *itertools.takewhile(lambda each: _DISTRIBUTIONS in each.file_name, self._frames)
        ]
        if any("log_prob" in frame.function_name for frame in library):
            return True
        return len(library) == len(self._frames) and self._outer.in_log_prob()


def at_line(origin: Origin) -> str:
    return f" at {line}" if (line := origin.locate()) else ""
