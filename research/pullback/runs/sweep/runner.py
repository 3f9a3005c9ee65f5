"""Running a sweep. Each run has its own process, so a crash or a leak ends with that run."""

import os
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pullback.data.files import write_text
from pullback.display.progress import notify
from pullback.errors import InputError, RunFailed
from pullback.runs.config import load_config
from pullback.runs.config_sources import Overrides, Source, builtin_configs
from pullback.runs.run import RUNS, execute
from pullback.runs.sweep.inputs import Inputs
from pullback.runs.sweep.jobs import Job, first_to_end, slots, stop
from pullback.runs.sweep.plan import MANIFEST, Plan, Point, plan
from pullback.runs.sweep.result import Sweep, failure_file, status_of
from pullback.runs.task import RunConfig


def sweep(
    config: Source,
    overrides: Overrides = None,
    *,
    out: str | os.PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
    jobs: int = 1,
) -> Sweep:
    """Do a run for each combination of settings and seeds, as for an ablation.

    Finished runs are kept unless their code or data have changed. A failed run is recorded, the
    others go on, and the next call tries it again.

    Args:
        config: As for `run`, with `sweep.grid`, `sweep.cases` or `sweep.seeds` among its keys or
            the overrides. A sweep's folder continues that sweep, or repeats it in `out`.
        overrides: Dotted keys, such as `{"sweep.seeds": [0, 1, 2]}`.
        out: The sweep's folder. By default one under runs/ with the config's name.
        shard: `(i, n)` does every n-th run from the i-th, so that n machines can share a folder.
        jobs: How many runs go at once, each on its own cores and GPUs. A `Problem`, or a function
            that makes one, is trained in this process, one run at a time.

    Returns:
        The table of runs, with a `summary` over seeds and a `plot`.

    Examples:
        >>> rates = pb.sweep(problem, {"train.steps": 5, "sweep.grid.train.lr": [0.01, 0.1]})
        >>> rates.to_frame()
    """
    problem = None if isinstance(config, str | os.PathLike | Mapping) else config
    if jobs < 1 or (jobs > 1 and problem is not None):
        cause = "a problem in a file that model.source names" if jobs > 1 else "to be 1 or more"
        raise InputError(f"jobs={jobs} needs {cause}")
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise InputError(f"shard {index}/{count}: the index counts from 0 and is below the count")
    if earlier := _sweep_folder(config):
        if overrides:
            raise InputError(f"{earlier} is a sweep's folder: override keys of its config instead")
        planned = Plan.stored_in(earlier)
    else:
        planned = plan(config, overrides)
    folder = (earlier or RUNS / planned.name) if out is None else Path(out).expanduser()
    _claim(folder)
    planned.save(folder)

    def config_of(point: Point) -> RunConfig:
        own = load_config(tomllib.loads(point.config))
        own._problem = problem
        return own

    inputs, share = Inputs(), planned.runs[index::count]
    with _alone_in(folder):
        started = [point for point in planned.runs if (folder / point.folder).exists()]
        inputs.set_aside_outdated([(config_of(point), folder / point.folder) for point in started])

    def unfinished() -> Iterator[tuple[Point, Path]]:
        for number, point in enumerate(share, 1):
            if status_of(run := folder / point.folder)[0] != "finished":
                notify(f"[{number}/{len(share)}] {point.description}")
                failure_file(run).unlink(missing_ok=True)
                inputs.record(config_of(point), run)
                yield point, run

    try:
        if problem is None:
            _in_processes(unfinished(), planned.name, jobs)
        else:
            for point, run in unfinished():
                try:
                    execute(config_of(point), planned.name, run, resume=True)
                except (InputError, RunFailed) as error:
                    write_text(failure_file(run), f"{error}\n")
    except KeyboardInterrupt:
        notify("The same command continues the sweep.")
        raise
    finally:
        result = Sweep(folder)
        result.save()
    return result


def _sweep_folder(source: Source) -> Path | None:
    if not isinstance(source, str | os.PathLike) or source in builtin_configs():
        return None
    path = Path(source).expanduser()
    return path if os.path.exists(path / MANIFEST) else None


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Another shard may be writing the manifest, under a hidden name, at this moment.
        visible = [entry for entry in os.listdir(folder) if not entry.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot make the sweep folder {folder}: {error.strerror}") from None
    if MANIFEST in visible:
        Plan.stored_in(folder)
    elif visible:
        raise InputError(f"{folder} already holds files that are no sweep's: choose another --out")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Shards that start together must not set aside each other's new runs."""
    lock = FileLock(folder / ".lock")
    with suppress(OSError, NotImplementedError):  # some network file systems have no locks
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _in_processes(runs: Iterator[tuple[Point, Path]], name: str, jobs: int) -> None:
    free = slots(jobs)
    running: list[Job] = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for point, run in runs:
                config = Path(scratch, point.folder, f"{name}.toml")
                config.parent.mkdir()
                config.write_text(point.config, encoding="utf-8")
                running.append(Job(config, run, free.pop(0)))
                if not free:
                    free.append(first_to_end(running))
            while running:
                first_to_end(running)
        finally:
            stop(running)
