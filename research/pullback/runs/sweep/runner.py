"""Running a sweep. Each run has its own process, so a crash or a leak ends with that run."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pullback.data.files import write_text
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.runs.config_sources import Overrides, Source, builtin_configs
from pullback.runs.run import RUNS
from pullback.runs.sweep.plan import MANIFEST, Plan, Point, plan
from pullback.runs.sweep.result import CHECK_FAILED, Sweep, failure_file, status_of

_GRACE_SECONDS = 3


def sweep(
    config: Source,
    overrides: Overrides = None,
    *,
    out: str | os.PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
) -> Sweep:
    """Do the runs of a config's [sweep] table that are not yet finished in `out`.

    `shard=(i, n)` does every n-th run, starting from the i-th, so that n machines can share one
    folder. A failed run is recorded, the others go on, and the next call tries it again.
    `config` may be a sweep's folder, to continue it or to repeat it in `out`.
    """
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

    share = planned.runs[index::count]
    try:
        for number, point in enumerate(share, 1):
            if status_of(folder / point.folder)[0] != "finished":
                notify(f"[{number}/{len(share)}] {point.description}")
                _run_point(point, planned.name, folder / point.folder)
    except KeyboardInterrupt:
        notify("The same command continues the sweep.")
        raise
    finally:
        result = Sweep(folder)
        result.save()
    return result


def _sweep_folder(source: Source) -> Path | None:
    if isinstance(source, Mapping) or source in builtin_configs():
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


def _run_point(point: Point, name: str, folder: Path) -> None:
    failure_file(folder).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        config, output = Path(scratch, f"{name}.toml"), Path(scratch, "output.json")
        config.write_text(point.config, encoding="utf-8")
        arguments = ["run", str(config), "--out", str(folder.absolute()), "--resume", "--json"]
        with open(output, "wb") as stdout:
            status = _wait(
                subprocess.Popen([sys.executable, "-m", "pullback", *arguments], stdout=stdout)
            )
        if status == 130:
            raise KeyboardInterrupt
        if status == 0:
            return
        try:
            message = json.loads(output.read_bytes()).get("error") or CHECK_FAILED
        except ValueError:
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            message = status_of(folder)[1] or f"the process ended with {ending}"
    write_text(failure_file(folder), message + "\n")


def _wait(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait()
    except KeyboardInterrupt:
        # A terminal or a scheduler signals the run as well; `kill` and a notebook may not.
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()
        raise
