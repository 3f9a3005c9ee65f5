"""The run folder: config.toml, run.json, metrics.jsonl, results.json and the task's own files."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.atomic import is_locked
from pullback.data.files import data_hash, read_json, write_text
from pullback.display.records import jsonable
from pullback.errors import InputError
from pullback.migrations.runs import RUN

if TYPE_CHECKING:
    import pandas as pd

MANIFEST = "run.json"

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class RunFolder:
    """A run's files. In a shared run only one process's folder is `writable`.

    Attributes:
        best: Whether a network is read from its best checkpoint, and not from its last.
        callbacks: Each gets every row that is logged.
    """

    path: Path
    writable: bool = True
    best: bool = False
    callbacks: tuple[Callback, ...] = ()
    opened: float = field(default_factory=time.perf_counter, compare=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> RunFolder:
        """An existing run, in a format that this version reads."""
        folder = cls(Path(path).expanduser())
        if not os.path.isfile(folder / MANIFEST):
            cause = f"it has no {MANIFEST}" if os.path.exists(folder.path) else "it does not exist"
            raise InputError(f"{folder.path} is not a run folder: {cause}")
        folder.manifest()
        return folder

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def manifest(self) -> dict[str, Any]:
        """What run.json holds. A "running" run that no process holds has the status "killed"."""
        held = is_locked(self.path)  # asked before and after, as a run may start or end meanwhile
        manifest = RUN.read(self / MANIFEST)
        if not {"task", "status"} <= manifest.keys():
            raise InputError(f"{self / MANIFEST} is damaged: it names no task or status")
        if manifest["status"] == "running" and not held and not is_locked(self.path):
            return manifest | {"status": "killed"}
        return manifest

    def update(self, **entries: Any) -> None:
        """Set entries of run.json."""
        if self.writable:
            old = RUN.read(self / MANIFEST) if (self / MANIFEST).exists() else {}
            RUN.write(self / MANIFEST, old | entries)

    def record_data(self, *paths: str | os.PathLike[str], digest: str | None = None) -> None:
        """Store the hash of the run's input, and refuse to continue a run on other data."""
        if not self.writable:
            return
        digest = digest or data_hash(paths)
        if self.manifest().get("data_hash") not in (None, digest):
            raise InputError(
                f"the data has changed since {self.path} was started. Start a new run instead."
            )
        self.update(data_hash=digest)

    def log(self, row: Mapping[str, Any]) -> None:
        """Append a row to metrics.jsonl."""
        if self.writable:
            with open(self / "metrics.jsonl", "a", encoding="utf-8") as file:
                file.write(json.dumps(jsonable(row)) + "\n")
            for callback in self.callbacks:
                callback(dict(row))

    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.jsonl. A line that a kill cut short is left out."""
        import pandas as pd

        return pd.DataFrame(self._rows())

    def rewind(self, key: str, last: float) -> None:
        """Forget the metrics logged after `key` was `last`, which a resumed run will log again."""
        if self.writable:
            kept = (row for row in self._rows() if row.get(key, last) <= last)
            write_text(self / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in kept))

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        with suppress(FileNotFoundError), open(self / "metrics.jsonl", "rb") as file:
            for line in file:
                with suppress(ValueError):
                    rows.append(json.loads(line))
        return rows

    def results(self) -> dict[str, Any]:
        """What the run's result gave as `to_dict()`."""
        if not (self / "results.json").exists():
            status = self.manifest()["status"]
            raise InputError(f"{self.path} has no results: its status is {status!r}")
        return read_json(self / "results.json")
