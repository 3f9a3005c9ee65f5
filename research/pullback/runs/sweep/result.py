"""A sweep folder as a tidy table: a row per run, a column per swept key and per result."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from pullback.atomic import replacing
from pullback.display.blocks import Block, Fields, Heading, Note, Picture, Table
from pullback.display.figures import Plot
from pullback.display.result import Result
from pullback.errors import InputError, nearest
from pullback.runs.config_sources import flattened
from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.sweep.plan import Plan
from pullback.runs.sweep.plot import plot_sweep

CHECK_FAILED = "the run's check failed"
_SHOWN_BY_DEFAULT = 4


def failure_file(run: Path) -> Path:
    """Beside the run and not in it, since a run that met bad input leaves no folder."""
    return run.with_name(f"{run.name}.failed")


def status_of(run: Path) -> tuple[str, str | None]:
    """A run's status, and its error if it has one."""
    status, error = "pending", None
    if (run / MANIFEST).exists():
        try:
            manifest = RunFolder(run).manifest()
            status, error = manifest["status"], manifest.get("error")
        except InputError as damage:
            status, error = "failed", str(damage)
    if failure_file(run).exists():
        failure = failure_file(run).read_text("utf-8").strip()
        # The run may have been finished since, by hand or by the process that had it locked.
        if status != "finished" or failure == CHECK_FAILED:
            return "failed", failure
    return status, error


class Sweep(Result):
    """The state of a sweep folder when it was opened."""

    def __init__(self, path: Path) -> None:
        stored = Plan.stored_in(path)
        self.path, self.name = path, stored.name
        self._show, self._labels = stored.show, list(stored.runs[0].labels)
        frame = pd.DataFrame([_row(path / run.folder, run.labels) for run in stored.runs])
        last = ["error", "run"]
        self._frame = frame[[*frame.columns.drop(last), *last]]
        self.passed = not (frame["status"] == "failed").any()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def to_frame(self) -> pd.DataFrame:
        return self._frame.copy()

    def to_dict(self) -> dict[str, Any]:
        return {"sweep": self.path, "runs": self._frame.to_dict("records")}

    def plot(self, *results: str) -> Plot:
        """These results, or those of `sweep.show`, against the swept keys."""
        for name in results:
            if name not in self._numeric():
                raise InputError(
                    f"the sweep has no result {name!r}.{nearest(name, self._numeric())}"
                )
        if not (shown := list(results) or self._shown()):
            raise InputError(f"no run of {self.path} has a result to plot")
        return plot_sweep(self._frame[self._frame["status"] == "finished"], self._labels, shown)

    def save(self) -> None:
        with replacing(self.path / "sweep.csv") as partial:
            self.to_csv(partial)
        if self._shown():
            self.plot().write(self.path / "sweep.png")

    def blocks(self) -> list[Block]:
        frame, shown = self._frame, self._shown()
        blocks: list[Block] = [
            Heading(f"Sweep {self.name}"),
            Table(frame[[*self._labels, "status", *shown]]),
        ]
        if shown:
            unknown = [name for name in self._show if name not in shown]
            blocks += [
                Note(f"no run has a result {n!r}.{nearest(n, frame.columns)}") for n in unknown
            ]
        failed = frame[frame["status"] == "failed"]
        blocks += [Note(f"{run}: {error}") for run, error in failed[["run", "error"]].to_numpy()]
        counts = ", ".join(f"{n} {status}" for status, n in frame["status"].value_counts().items())
        return [*blocks, Fields({"Runs": counts, "Table": self.path / "sweep.csv"})]

    def illustrated(self) -> list[Block]:
        blocks = self.blocks()
        if self._shown():
            blocks.append(Picture(self.plot().png(), "Each run, and the median over seeds"))
        return blocks

    def _numeric(self) -> list[str]:
        numeric = self._frame.drop(columns=self._labels).select_dtypes("number")
        return list(numeric.dropna(axis="columns", how="all"))  # type: ignore[arg-type]

    def _shown(self) -> list[str]:
        numeric = self._numeric()
        varying = [name for name in numeric if self._frame[name].nunique() > 1] or numeric
        return [name for name in self._show if name in numeric] or varying[:_SHOWN_BY_DEFAULT]


def _row(run: Path, labels: dict[str, Any]) -> dict[str, Any]:
    status, error = status_of(run)
    row = {**labels, "status": status, "error": error, "run": run.name}
    if status == "finished":
        for key, value in flattened(RunFolder(run).results()).items():
            if not isinstance(value, list):
                row[f"result.{key}" if key in row else key] = value
    return row
