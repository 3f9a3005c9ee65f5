"""Ctrl-C and SIGTERM, from a command's first instant to the trainer's stop between steps."""

import _thread
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RETRY_SECONDS = 0.02
_IMPORT_PATIENCE_SECONDS = 3.0

_received: list[tuple[int, float]] = []  # the command's signals, and when each came


def hold_signals() -> None:
    """From now on, note a signal for `interruptible` to act on."""
    for number in _heeded():
        signal.signal(number, lambda number, _: _received.append((number, time.monotonic())))


def ignore_signals() -> None:
    """Ignore Ctrl-C and SIGTERM at the end of a command, whose exit status is settled."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def interruptible() -> Iterator[None]:
    """Either signal raises KeyboardInterrupt, as does one that was held."""

    def handle(number: int, frame: FrameType | None) -> None:
        _received.append((number, time.monotonic()))
        # An extension module that is interrupted while it loads may crash, or swallow the error.
        if _importing(frame) and time.monotonic() < _received[0][1] + _IMPORT_PATIENCE_SECONDS:
            again(number)
        else:
            raise KeyboardInterrupt

    earlier = threading.enumerate()
    try:
        with redelivered_interrupts() as again, _handled(_heeded(), handle):
            if _received:
                raise KeyboardInterrupt
            yield
    except SystemError as error:  # what compiled code makes of an interrupt in a callback
        if _received:
            raise KeyboardInterrupt from error
        raise
    finally:
        # Interrupted while it looks for devices, JAX leaves a timer that holds up the exit.
        for thread in threading.enumerate() if _received else ():
            if isinstance(thread, threading.Timer) and thread not in earlier:
                thread.cancel()
        _received.clear()


@contextmanager
def redelivered_interrupts() -> Iterator[Callable[[int], None]]:
    """Python drops an exception in a callback of the garbage collector, and JAX has one.

    An interrupt that is dropped is sent again a moment later, by the function that this yields.
    """
    previous, active = sys.unraisablehook, True

    def send(number: int) -> None:
        time.sleep(_RETRY_SECONDS)
        if active and hasattr(signal, "pthread_kill"):  # which also ends a wait for a process
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        elif active:
            _thread.interrupt_main(signal.Signals(number))

    def again(number: int) -> None:
        _thread.start_new_thread(send, (number,))  # `threading` takes locks that may be held now

    def hook(dropped: Any) -> None:
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            again(_received[-1][0] if _received else signal.SIGINT)
        else:
            previous(dropped)

    if _in_main_thread():
        sys.unraisablehook = hook
    try:
        yield again
    finally:
        active = False
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C interrupts at once, as usual."""
    requested = threading.Event()
    if _received:  # a library has caught the interrupt and carried on
        requested.set()

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with _handled(_SIGNALS, handle):
        yield requested


@contextmanager
def _handled(numbers: tuple[int, ...], handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {n: signal.signal(n, handler) for n in numbers if _in_main_thread()}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _heeded() -> tuple[int, ...]:
    """The signals that are not ignored. A shell starts a background job with Ctrl-C ignored."""
    return tuple(number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _importing(frame: FrameType | None) -> bool:
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return "<frozen importlib._bootstrap>" in files
