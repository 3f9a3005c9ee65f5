"""What a report says: an overview, how configs and results differ, curves, sweeps and each run."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pullback.display.blocks import Block, Code, Fields, Heading, Note, Picture, Table
from pullback.errors import InputError
from pullback.measure.network.result import NetworkProfile
from pullback.runs.config_sources import flattened
from pullback.runs.folder import RunFolder
from pullback.runs.report.costs import cost_table, metrics_with_costs
from pullback.runs.report.curves import plot_curves
from pullback.runs.sweep.result import Sweep
from pullback.runs.task import task_named


@dataclass(frozen=True)
class Part:
    """A section of the page. `folded` blocks are shown on request."""

    title: str
    blocks: list[Block]
    folded: list[Block] = field(default_factory=list)


def comparison(runs: Mapping[str, RunFolder]) -> list[Part]:
    """The sections that set the runs side by side."""
    columns = ["task", "status", "seed", "started", "seconds"]
    overview = pd.DataFrame([run.manifest() for run in runs.values()], index=list(runs))
    table = Table(overview.reindex(columns=columns).rename_axis("run"), index=True)
    parts = [Part("Runs", [table])]
    # Runs of different tasks share few keys, and their losses are not alike.
    tasks = {
        str(task): {name: runs[name] for name in group.index}
        for task, group in overview.groupby("task", sort=False)
    }
    for title, describe in (
        ("Config differences", _config_differences),
        ("Result differences", _result_differences),
        ("Curves", _curves),
    ):
        if blocks := [block for task, own in tasks.items() for block in describe(task, own)]:
            parts.append(Part(title, blocks))
    return parts


def _config_differences(task: str, runs: Mapping[str, RunFolder]) -> list[Block]:
    configs = {}
    for name, run in runs.items():
        try:
            values = flattened(tomllib.loads(_config_text(run)))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{run / 'config.toml'} is damaged: {error}") from None
        configs[name] = {key: _text(value) for key, value in values.items()}
    differing = _differing(pd.DataFrame(list(configs.values()), list(configs)).fillna("unset"))
    if len(differing.columns):
        return [Table(differing, task, index=True)]
    return [f"The {task} runs have the same config."] if len(runs) > 1 else []


def _result_differences(task: str, runs: Mapping[str, RunFolder]) -> list[Block]:
    finished = {name: run for name, run in runs.items() if run.manifest()["status"] == "finished"}
    results = pd.DataFrame([flattened(run.results()) for run in finished.values()], list(finished))
    differing = _differing(results.select_dtypes("number"))
    return [Table(differing, task, index=True)] if len(differing.columns) else []


def _differing(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.loc[:, frame.nunique() > 1].rename_axis("run")


def _curves(task: str, runs: Mapping[str, RunFolder]) -> list[Block]:
    plot = plot_curves({name: [metrics_with_costs(run)] for name, run in runs.items()})
    pictures = [Picture(plot.png(), f"Logged metrics of the {task} runs")] if plot else []
    return [*cost_table({name: [run] for name, run in runs.items()}), *pictures]


def profile_parts(folders: Mapping[str, Path]) -> list[Part]:
    """Each saved profile of a network, and for all but the first its change from the first."""
    profiles = {name: NetworkProfile.stored_in(path) for name, path in folders.items()}
    parts = [Part(name, profile.illustrated()) for name, profile in profiles.items()]
    for name in list(profiles)[1:]:
        change = profiles[name].compare(profiles[parts[0].title])
        parts.append(Part(f"{name} against {parts[0].title}", change.blocks()))
    return parts


def run_part(name: str, run: RunFolder) -> Part:
    """A run's own result and pictures. One that did not finish shows what it has."""
    manifest = run.manifest()
    blocks: list[Block] = []
    if manifest["status"] != "finished":
        blocks.append(
            Note(f"this run's status is {manifest['status']}. {manifest.get('error') or ''}")
        )
    try:
        task = task_named(manifest["task"], str(run.path))
        blocks += task.load(run).illustrated()
        blocks += task.report_blocks(run)
    except InputError as error:
        blocks.append(Note(str(error)))
    shown = {_png(block) for block in blocks if isinstance(block, Picture)}
    pictures = (
        Picture(path, path.stem.replace("_", " ")) for path in sorted(run.path.glob("*.png"))
    )
    blocks += [picture for picture in pictures if _png(picture) not in shown]
    return Part(name, blocks, run_record(run))


def run_record(run: RunFolder) -> list[Block]:
    """The config, versions, hardware and hashes with which to repeat a run."""
    manifest = run.manifest()
    record = {key: manifest.get(key) or {} for key in ("hardware", "versions", "code")}
    facts = {**flattened(record), "data hash": manifest.get("data_hash")}
    return [Heading("Config"), Code(_config_text(run)), Fields(facts)]


def _png(picture: Picture) -> bytes:
    return picture.png if isinstance(picture.png, bytes) else picture.png.read_bytes()


def _config_text(run: RunFolder) -> str:
    try:
        return (run / "config.toml").read_text("utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {run / 'config.toml'}: {error.strerror}") from None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def sweep_part(sweep: Sweep) -> Part:
    """A sweep's table, picture and curves for each setting. The single runs are folded away."""
    blocks, settings = sweep.illustrated(), sweep.settings()
    blocks += cost_table(settings)
    metrics = {name: list(map(metrics_with_costs, runs)) for name, runs in settings.items()}
    if plot := plot_curves(metrics):
        blocks.append(Picture(plot.png(), "Logged metrics: mean and range over seeds"))
    folded: list[Block] = [sweep.each_run()] if sweep.is_summarized else []
    for name, (first, *_) in list(settings.items())[:1]:
        if (first / "config.toml").exists():
            folded += [f"The first run, of {name}:", *run_record(first)]
    return Part(sweep.path.name, blocks, folded)
