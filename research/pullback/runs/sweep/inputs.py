"""The code and data behind each run of a sweep, so that none is kept once they have changed."""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from pullback.atomic import locked
from pullback.data.files import data_hash, read_json, write_json
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.runs.config import load_config
from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.provenance import source_file, sources_hash
from pullback.runs.task import RunConfig, task_named
from pullback.settings import MAY_BE_PATH

SUPERSEDED = "superseded"


def inputs_file(run: Path) -> Path:
    return run.with_name(f"{run.name}.inputs")


class Inputs:
    """Hashes for one call of a sweep, which reads each data file once."""

    def __init__(self) -> None:
        self._data = functools.cache(lambda path: data_hash([path]))

    def record(self, config: RunConfig, run: Path) -> None:
        write_json(inputs_file(run), self._of(config, sources_hash(source_file(config))))

    def set_aside_outdated(self, runs: Sequence[tuple[RunConfig, Path]]) -> None:
        """Move each run whose code or data differ from today's into `superseded/`.

        What cannot be read today, or was not recorded then, is not taken for a change.
        """
        code, changes = functools.cache(sources_hash), {}
        started = [(config, run) for config, run in runs if (run / MANIFEST).exists()]
        for config, run in started:
            if inputs_file(run).exists():
                then, file = read_json(inputs_file(run)), source_file(config)
                now = self._of(config, code(file) if file is None or file.exists() else None)
                changes[run] = [key for key in then if now.get(key) not in (None, then[key])]
        loading = [
            run
            for config, run in started
            if source_file(config) and task_named(config.task).fingerprint and not changes.get(run)
        ]
        changes |= {run: ["data"] for run in _with_other_data(loading)}
        if outdated := [run for run in changes if changes[run]]:
            what = " and ".join(dict.fromkeys(key for run in outdated for key in changes[run]))
            notify(
                f"The {what} changed since {len(outdated)} run(s) began, so they start again. "
                f"The old ones go to {outdated[0].parent / SUPERSEDED}."
            )
            for run in outdated:
                _set_aside(run)

    def _of(self, config: RunConfig, code: str | None) -> dict[str, str | None]:
        found = {"code": code}
        found |= {key: self._data(path) for key, path in _paths(config, "") if path.exists()}
        if config._problem is not None and (fingerprint := task_named(config.task).fingerprint):
            with suppress(InputError):  # the run itself will say what is wrong
                found |= fingerprint(config)
        return found


def _paths(section: BaseModel, prefix: str) -> Iterator[tuple[str, Path]]:
    """The files and folders that a config names, by key. Code is hashed with its imports."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from _paths(value, f"{prefix}{name}.")
        elif isinstance(value, dict):
            yield from ((f"{prefix}{name}.{k}", v) for k, v in value.items() if isinstance(v, Path))
        elif not value or name in ("source", "callback"):
            continue
        elif isinstance(value, Path) or MAY_BE_PATH in field.metadata:
            yield prefix + name, Path(value)


def _set_aside(run: Path) -> None:
    (run.parent / SUPERSEDED).mkdir(exist_ok=True)
    places = (run.parent / SUPERSEDED / f"{run.name}-{n}" for n in itertools.count(1))
    with locked(run):
        run.rename(next(place for place in places if not place.exists()))
    inputs_file(run).unlink(missing_ok=True)


def _with_other_data(runs: list[Path]) -> list[Path]:
    """The runs whose own code now loads other data. That may claim a GPU, so a child finds out."""
    if not runs:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "runs.json")
        exchange.write_text(json.dumps([os.fspath(run) for run in runs]))
        command = [sys.executable, "-c", f"import {__name__} as own; own.keep_changed()", exchange]
        if subprocess.run(command, capture_output=True).returncode:  # type: ignore[arg-type]
            notify("Warning: could not load the data, to see whether it has changed.")
            return []
        return list(map(Path, json.loads(exchange.read_text())))


def keep_changed() -> None:
    """The child process: keep, in the JSON list at `sys.argv[1]`, the runs whose data changed."""

    def changed(run: str) -> bool:
        config, then = load_config(run), RunFolder(Path(run)).manifest()
        fingerprint = task_named(config.task).fingerprint
        now = fingerprint(config) if fingerprint and then.get("data_hash") else {}
        return any(then.get(f"{key}_hash") not in (None, value) for key, value in now.items())

    exchange = Path(sys.argv[1])
    exchange.write_text(json.dumps(list(filter(changed, json.loads(exchange.read_text())))))
