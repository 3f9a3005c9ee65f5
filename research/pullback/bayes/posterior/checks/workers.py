"""Many refits on every core. Lowering holds Python's lock, so they need processes."""

import functools
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import cloudpickle
import loky

from pullback.display.progress import notify
from pullback.native.resources import usable_cores

Task = TypeVar("Task")
Done = TypeVar("Done")

TASKS_PER_WORKER = 25  # at least, to repay its imports
# A worker takes no GPU memory, and the caller has had the model's warnings.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "PYTHONWARNINGS": "ignore"}


def in_order(work: Callable[[Task], Done], tasks: Sequence[Task]) -> Generator[Done, None, None]:
    """The result of each task. What the workers cannot do is done here. Close it to end them."""
    done, workers = 0, min(usable_cores(), len(tasks) // TASKS_PER_WORKER)
    if workers > 1:
        try:
            for result in _by_workers(work, tasks, workers):
                done += 1
                yield result
        except Exception as error:
            notify(f"Going on with one core, as other processes cannot run the model: {error}")
    yield from map(work, tasks[done:])


def _by_workers(work: Callable[[Task], Done], tasks: Sequence[Task], count: int) -> Iterator[Done]:
    pickled, ignoring = cloudpickle.dumps(work), (signal.SIGINT, signal.SIG_IGN)
    pool = loky.ProcessPoolExecutor(
        count, initializer=signal.signal, initargs=ignoring, env=_ENVIRONMENT
    )
    try:
        for future in [pool.submit(_call, pickled, task) for task in tasks]:
            yield future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _call(pickled: bytes, task: Any) -> Any:
    return _unpickled(pickled)(task)


_unpickled = functools.cache(cloudpickle.loads)
