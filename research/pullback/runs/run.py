"""Running a config into a folder, new or resumed."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pullback.atomic import LOCK, locked
from pullback.data.files import write_json, write_text
from pullback.display.progress import notify
from pullback.display.result import Result
from pullback.errors import InputError, RunFailed
from pullback.native.xla_cache import cached_xla_programs
from pullback.runs.config import config_text, config_values, load_config, source_name
from pullback.runs.config_sources import Overrides, Source, flattened, run_folder_of, source_stem
from pullback.runs.folder import MANIFEST, Callback, RunFolder
from pullback.runs.provenance import code_of, hardware, versions
from pullback.runs.stored import Run
from pullback.runs.task import RunConfig, required, task_named
from pullback.train.signals import redelivered_interrupts

RUNS = Path("runs")
_RECORD = (MANIFEST, "config.toml")


def run(
    config: Source,
    overrides: Overrides = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    data: Any = None,
) -> Run:
    """Train a network, or do whatever else a config describes, and keep the results in a folder.

    Args:
        config: A `Problem`, or a function that makes one from the keys under `model`. Or a config:
            a TOML file, a built-in name, a dict, or a run's folder to repeat or resume.
        overrides: Dotted keys, such as `{"train.epochs": 1}`.
        out: The run's folder, which must be new or empty. By default a new one under runs/.
        resume: Continue the run in `out`, or the folder given as `config`, or else the latest run
            of this config under runs/.
        callback: Is given each row of metrics as it is logged.
        data: Arrays for an image classifier: `(images, labels)`, or a dict of such pairs by split.

    Returns:
        The finished run, which `load` opens again from its `path`.

    Examples:
        >>> digits = pb.run("lenet5", {"train.steps": 20})
        >>> print(digits.path, digits.results["validation_accuracy"])
    """
    settings = load_config(config, overrides)
    if data is not None:
        adapt = required(
            settings.task, lambda task: task.with_arrays, source_name(config), "config"
        )
        settings = adapt(settings, data)
    if settings.sweep:
        notify("Running the base config once; `pullback sweep` runs its [sweep] table.")
    if earlier := run_folder_of(config):
        name = earlier.manifest().get("name", settings.task)
    else:
        name = source_stem(config, settings.task)
    if out is None and resume:
        out = earlier or _latest(name)
    path = None if out is None else Path(out).expanduser()
    return execute(settings, name, path, resume, (callback,) if callback else ())


def execute(
    config: RunConfig,
    name: str,
    out: Path | None,
    resume: bool,
    callbacks: tuple[Callback, ...] = (),
) -> Run:
    """Run a validated config. Resuming in a new folder starts the run, which suits a batch job."""
    task = task_named(config.task)
    if not task.writes():
        if out is None:
            raise InputError("a run over several processes needs --out, the same for each")
        folder = RunFolder(out, writable=False)
        return Run(folder, task.run(config, folder, resume))

    existed = out is not None and os.path.exists(out)
    folder = RunFolder(make_folder(name, out), callbacks=callbacks)
    _check_free(folder, resume)  # before the lock leaves its file in a folder that is not ours
    cache = cached_xla_programs() if task.cache_xla else nullcontext()
    with locked(folder.path), redelivered_interrupts(), cache:
        _check_free(folder, resume)
        resume = resume and (folder / MANIFEST).exists()
        if resume:
            _check_resumable(config, folder)
        kept = {f: (folder / f).read_text("utf-8") for f in _RECORD if resume}
        before = _work_in(folder)
        try:
            return Run(folder, _run_task(config, name, folder, resume))
        except InputError as error:
            if not isinstance(error, RunFailed) and _work_in(folder) == before:
                _undo(folder, kept, existed)
            raise


def _check_free(folder: RunFolder, resume: bool) -> None:
    if (folder / MANIFEST).exists():
        if not resume:
            advice = "pass --resume to continue it, or choose another --out"
            raise InputError(f"{folder.path} already holds a run: {advice}")
    elif any(entry.name != LOCK for entry in folder.path.iterdir()):
        raise InputError(f"{folder.path} already holds files: choose another --out")


def _run_task(config: RunConfig, name: str, folder: RunFolder, resume: bool) -> Result:
    task, earlier = task_named(config.task), folder.manifest() if resume else {}
    # Work whose result is replaced whole leaves a finished run as it is, until it has finished too.
    repeats = earlier.get("status") == "finished" and bool(task.saved_as or not task.resumable)
    start, status, message = time.monotonic(), "failed", None
    try:
        if not repeats:
            _record_start(config, name, folder, earlier)
        result = task.run(config, folder, resume)
        write_json(folder / "results.json", result.to_dict())
        if repeats:
            _record_start(config, name, folder, earlier)
        status = "interrupted" if result.interrupted else "finished"
        return result
    except KeyboardInterrupt:
        status = "interrupted"
        if not repeats:
            notify(f"Interrupted. Continue with: pullback run {folder.path} --resume")
        raise
    except Exception as error:
        message = str(error) or type(error).__name__
        raise
    finally:
        if repeats and status != "finished":
            notify(f"The finished run in {folder.path} is kept.")
        elif (folder / MANIFEST).exists():
            seconds = earlier.get("seconds", 0) + time.monotonic() - start
            folder.update(status=status, error=message, seconds=round(seconds, 3))


def _record_start(config: RunConfig, name: str, folder: RunFolder, earlier: dict[str, Any]) -> None:
    code, before = code_of(config), earlier.get("code")
    if before and before["hash"] != code["hash"] and task_named(config.task).resumable:
        notify(f"Warning: the code has changed since {folder.path} last ran.")
        folder.update(earlier_code=[*earlier.get("earlier_code", ()), before])
    folder.update(
        task=config.task,
        name=name,
        seed=config.seed,
        status="running",
        error=None,
        started=earlier.get("started") or datetime.now(UTC).isoformat(timespec="seconds"),
        data_hash=earlier.get("data_hash"),
        code=code,
        versions=versions(),
        hardware=hardware(),
    )
    write_text(folder / "config.toml", config_text(config))
    (folder / "metrics.jsonl").touch()


def _work_in(folder: RunFolder) -> dict[Path, int]:
    """The size of each file that the task has written: metrics, checkpoints, draws."""
    files = (path for path in folder.path.rglob("*") if path.is_file())
    return {f: size for f in files if f.name not in (*_RECORD, LOCK) and (size := f.stat().st_size)}


def _undo(folder: RunFolder, kept: Mapping[str, str], existed: bool) -> None:
    """Leave things as they were before a run that met bad input and did no work."""
    for name, text in kept.items():
        write_text(folder / name, text)
    if not kept:
        for entry in folder.path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not existed:
            with suppress(OSError):  # NFS keeps the open lock file under another name
                folder.path.rmdir()


def make_folder(name: str, out: Path | None) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        path = out or RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True, exist_ok=out is not None)
            break
        except OSError as error:
            if out is not None or not os.path.isdir(path):
                cause = f"cannot make the run folder {path}: {error.strerror}"
                raise InputError(f"{cause}. Choose another with --out.") from None
    return path


def _latest(name: str) -> Path:
    pattern = re.compile(rf"{re.escape(name)}-\d{{8}}-\d{{6}}(-\d+)?")
    found = [
        path.parent for path in RUNS.glob(f"*/{MANIFEST}") if pattern.fullmatch(path.parent.name)
    ]
    if not found:
        raise InputError(
            f"there is no run of {name!r} under {RUNS}/ to resume; name one with --out"
        )
    return max(found)


def _check_resumable(config: RunConfig, folder: RunFolder) -> None:
    old, new = (flattened(config_values(c)) for c in (load_config(folder.path), config))
    # Data may move: the hash, not the path, says whether it is the same.
    free = ("data.path", *task_named(config.task).resumable)
    changes = [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and not any(f"{key}.".startswith(f"{f}.") for f in free)
    ]
    if changes:
        raise InputError(
            f"cannot resume {folder.path} with other settings: {'; '.join(changes[:5])}. "
            f"`pullback run {folder.path} --resume` uses the stored ones."
        )
