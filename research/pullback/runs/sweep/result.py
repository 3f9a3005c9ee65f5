"""A sweep folder as a tidy table: a row per run, a column per swept key and per result."""

import math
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
from pullback.runs.sweep.summary import readable, setting_names, summarize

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
    """A sweep's runs, as they were when its folder was opened. `to_frame` has a row for each.

    Attributes:
        path (Path): The sweep's folder. Each run's folder in it is named in the column `run`.
        passed (bool): Whether no run failed.
    """

    def __init__(self, path: Path) -> None:
        stored = Plan.stored_in(path)
        self.path, self.name = path, stored.name
        self._show, self._labels = stored.show, list(stored.runs[0].labels)
        self._keys = [key for key in self._labels if key != "seed"]
        cases = list(dict.fromkeys(run.labels.get("case") for run in stored.runs))
        self._baseline = (stored.baseline or cases[0]) if len(cases) > 1 else None
        frame = pd.DataFrame([_row(path / run.folder, run.labels) for run in stored.runs])
        finished = frame["run"][frame["status"] == "finished"]
        manifests = [RunFolder(path / run).manifest() for run in finished]
        self._penalties_differ = len({each.get("penalty", "") for each in manifests}) > 1
        tokenizers = pd.DataFrame(
            [each.get("tokenizer", {}) for each in manifests],
            finished.index,
            ["hash", "bytes_per_token"],
        )
        self._tokens_differ = tokenizers["hash"].nunique() > 1
        if self._tokens_differ and "validation_loss" in frame:
            bits = frame["validation_loss"] / math.log(2) / tokenizers["bytes_per_token"]
            frame.insert(len(self._labels) + 1, "validation_bits_per_byte", bits)
        last = ["error", "run"]
        self._frame = frame[[*frame.columns.drop(last), *last]]
        self.passed = not (frame["status"] == "failed").any()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def to_frame(self) -> pd.DataFrame:
        return self._frame.copy()

    def to_dict(self) -> dict[str, Any]:
        runs = self._frame.to_dict("records")
        return {"sweep": self.path, "runs": runs, "summary": self.summary()}

    def summary(self, *results: str) -> pd.DataFrame:
        """Average over the finished seeds, and compare each case with the baseline.

        Args:
            *results: The names of the results to show. By default those of `sweep.show`.

        Returns:
            A row for each setting and result, with `mean`, `sd`, and the `difference` from the
                baseline case with its standard error, `difference_se`.
        """
        table = summarize(self._finished(), self._keys, self._chosen(results), self._baseline)
        if "difference" in table:
            unlike = table["result"].str.endswith("_loss") & self._tokens_differ
            unlike |= table["result"].str.endswith("train_loss") & self._penalties_differ
            table.loc[unlike, ["difference", "difference_se"]] = None
        return table

    def settings(self) -> dict[str, list[RunFolder]]:
        """The runs that have started, grouped by all that is swept but the seed."""
        names = setting_names(self._frame, self._keys or ["seed"])
        groups = {
            str(name): [
                RunFolder(self.path / n) for n in own if (self.path / n / MANIFEST).exists()
            ]
            for name, own in self._frame["run"].groupby(names, sort=False)
        }
        return {name: runs for name, runs in groups.items() if runs}

    def each_run(self) -> Table:
        return Table(self._frame[[*self._labels, "status", *self._shown()]])

    def plot(self, *results: str) -> Plot:
        """Draw results against the swept keys.

        Args:
            *results: The names of the results to draw. By default those of `sweep.show`.

        Returns:
            A figure with a panel for each result.
        """
        if not (shown := self._chosen(results)):
            raise InputError(f"no run of {self.path} has a result to plot")
        return plot_sweep(self._finished(), self._labels, shown, self._baseline)

    def save(self) -> None:
        with replacing(self.path / "sweep.csv") as partial:
            self.to_csv(partial)
        if self._shown():
            self.plot().write(self.path / "sweep.png")

    def blocks(self) -> list[Block]:
        frame, shown = self._frame, self._shown()
        table = self.each_run()
        if self.is_summarized:
            table = Table(readable(self.summary(), self._keys, self._baseline))
        title = "Sweep" if self.name == "sweep" else f"Sweep {self.name}"
        blocks: list[Block] = [Heading(title), table]
        if shown:
            unknown = [name for name in self._show if name not in shown]
            blocks += [
                Note(f"no run has a result {n!r}.{nearest(n, frame.columns)}") for n in unknown
            ]
        if self._tokens_differ:
            unlike = "the runs' tokenizers differ, so their losses for a token do not compare."
            blocks.append(Note(f"{unlike} Go by validation_bits_per_byte."))
        if self._penalties_differ:
            added = "train_loss includes penalties or label smoothing, in which the runs differ."
            blocks.append(Note(f"{added} Go by validation_loss."))
        failed = frame[frame["status"] == "failed"]
        blocks += [Note(f"{run}: {error}") for run, error in failed[["run", "error"]].to_numpy()]
        counts = ", ".join(f"{n} {status}" for status, n in frame["status"].value_counts().items())
        finished = self._finished()["run"]
        codes = [(RunFolder(self.path / run).manifest().get("code") or {}) for run in finished]
        hashes = dict.fromkeys(str(code.get("hash") or "not recorded")[:12] for code in codes)
        if len(hashes) > 1:
            blocks.append(Note("the runs differ in their code."))
        elif "not recorded" in hashes:
            blocks.append(Note("these runs did not record their code, so an edit is not noticed."))
        return [
            *blocks,
            Fields({"Runs": counts, "Code": ", ".join(hashes), "Table": self.path / "sweep.csv"}),
        ]

    def illustrated(self) -> list[Block]:
        blocks = self.blocks()
        if self._shown():
            blocks.append(Picture(self.plot().png(), "Each run, and mean ± sd over seeds"))
        return blocks

    @property
    def is_summarized(self) -> bool:
        """Whether the printed table has a row per setting, and not one per run."""
        several = self._frame["seed"].nunique() > 1
        return bool(self._shown()) and (several or self._baseline is not None)

    def _finished(self) -> pd.DataFrame:
        return self._frame[self._frame["status"] == "finished"]

    def _chosen(self, results: tuple[str, ...]) -> list[str]:
        for name in results:
            if name not in self._numeric():
                hint = nearest(name, self._numeric())
                raise InputError(f"the sweep has no result {name!r}.{hint}")
        return list(results) or self._shown()

    def _numeric(self) -> list[str]:
        numeric = self._frame.drop(columns=self._labels).select_dtypes("number")
        return list(numeric.dropna(axis="columns", how="all"))  # type: ignore[arg-type]

    def _shown(self) -> list[str]:
        numeric = self._numeric()
        varying = [name for name in numeric if self._frame[name].nunique() > 1] or numeric
        # Of a network, the held-out scores come first, and then the cost.
        if scores := [name for name in varying if name.startswith(("validation_", "test_"))]:
            varying = [*scores[: _SHOWN_BY_DEFAULT - 1], *{"seconds"}.intersection(numeric)]
        return [name for name in self._show if name in numeric] or varying[:_SHOWN_BY_DEFAULT]


def _row(run: Path, labels: dict[str, Any]) -> dict[str, Any]:
    status, error = status_of(run)
    row = {**labels, "status": status, "error": error, "run": run.name}
    if status == "finished":
        for key, value in flattened(RunFolder(run).results()).items():
            if not isinstance(value, list):
                row[f"result.{key}" if key in row else key] = value
    return row
