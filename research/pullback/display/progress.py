"""Progress bars and notices. They go to stderr, so that stdout holds only the result."""

import functools
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from pullback.display.blocks import printable

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10.0
_COUNT = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}] {desc}"
_COUNT_WIDTH = 30


class _Stderr:
    """`sys.stderr`, except that work goes on if it is closed or its reader has left."""

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except (AttributeError, OSError, ValueError):
            discard(sys.stderr)
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        with suppress(AttributeError, ValueError):
            return sys.stderr.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


class _Log(_Stderr):
    """Each redraw of a bar is a line of its own."""

    def write(self, text: str) -> int:
        return super().write(f"{text.strip()}\n" if text.strip() else "")


stderr = _Stderr()


def discard(stream: TextIO) -> None:
    """Send a broken stream nowhere. Python would exit with 120 on failing to flush it."""
    with suppress(AttributeError, OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Bar:
    """A widget in a notebook, one redrawn line in a terminal, and a line now and then in a log."""

    def __init__(self, label: str, total: int, enabled: bool) -> None:
        notebook = "ipykernel" in type(sys.stderr).__module__
        self._live, self._started = notebook or stderr.isatty(), False
        self._room = shutil.get_terminal_size().columns - 1 if stderr.isatty() else None
        label = printable(label).replace("{", "{{").replace("}", "}}")
        self._lead = f"{label} {{bar}} " if self._live else f"{label} "
        self._drawn: tuple[int, str] | None = None
        seconds = _REDRAW_SECONDS if self._live else _LOG_SECONDS
        self._tqdm = _tqdm_class(notebook)(
            total=total,
            file=stderr if self._live else _Log(),
            disable=not enabled,
            bar_format=self._lead + _COUNT,
            ncols=self._room,
            ascii=False,
            delay=seconds,
            mininterval=seconds,
            miniters=0,
            position=0,
        )

    def update(self, done: int, status: str = "") -> None:
        """Say that `done` of the total are finished. Cheap enough to call on every step."""
        bar = self._tqdm
        if not self._started:  # a resume begins with many steps done, in no time
            self._started, bar.n, bar.last_print_n, bar.initial = True, done, done, done
        short = self._room and len(self._lead) + _COUNT_WIDTH + len(status) > self._room
        bar.bar_format = _COUNT if short else self._lead + _COUNT
        if done == bar.initial:  # there is no rate yet
            bar.bar_format = bar.bar_format.replace("<{remaining}", "")
        bar.set_description_str(printable(status), refresh=False)
        if bar.update(done - bar.n):
            self._drawn = done, status
        # Closing draws the bar once more, which a log needs only if that says something new.
        bar.leave = self._live or self._drawn != (done, status)

    def erase(self) -> None:
        if self._live:
            self._tqdm.clear()

    def close(self) -> None:
        self._tqdm.close()


def _tqdm_class(notebook: bool) -> Any:
    from tqdm import tqdm

    if notebook:
        with warnings.catch_warnings(action="ignore"):  # without ipywidgets the bar is text
            from tqdm.auto import tqdm
    # By default tqdm starts a thread and makes a semaphore, for bars in several processes.
    return type("tqdm", (tqdm,), {"monitor_interval": 0, "_lock": _drawing})


_drawing = threading.RLock()
_open_bars: list[Bar] = []


@contextmanager
def progress(label: str, total: int, enabled: bool = True) -> Iterator[Bar]:
    """A bar that appears only if the work lasts long enough to need one."""
    bar = Bar(label, total, enabled)
    _open_bars.append(bar)
    try:
        yield bar
    finally:
        _open_bars.remove(bar)
        bar.close()


def notify(text: str) -> None:
    """Write one line to stderr, clear of any bar."""
    for bar in _open_bars:
        bar.erase()
    stderr.write(f"{printable(text)}\n")


@functools.cache
def notify_once(text: str) -> None:
    """`notify`, unless this process has said the same before."""
    notify(text)
