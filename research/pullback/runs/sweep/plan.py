"""From a config's [sweep] table to its list of validated runs, which sweep.json stores."""

import hashlib
import itertools
import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pullback.display.progress import notify
from pullback.display.records import jsonable
from pullback.errors import InputError, nearest
from pullback.migrations.runs import SWEEP
from pullback.runs.config import build_config, config_text, config_values, replaced_by, source_name
from pullback.runs.config_sources import (
    Layer,
    Overrides,
    Source,
    flattened,
    nested,
    override_layer,
    read_layers,
    source_stem,
)
from pullback.runs.task import RunConfig, SweepConfig, task_named

MANIFEST = "sweep.json"
MOST_RUNS = 10_000


@dataclass(frozen=True)
class Point:
    """One run: the values that set it apart, its whole config as TOML, and its folder's name."""

    labels: dict[str, Any]
    config: str
    folder: str

    @property
    def description(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.labels.items())


@dataclass(frozen=True)
class Plan:
    name: str
    show: tuple[str, ...]
    runs: list[Point]
    baseline: str | None = None

    def save(self, folder: Path) -> None:
        SWEEP.write(folder / MANIFEST, asdict(self))

    @classmethod
    def stored_in(cls, folder: Path) -> "Plan":
        manifest = SWEEP.read(folder / MANIFEST)
        try:
            runs = [Point(**run) for run in manifest["runs"]]
            stored = cls(manifest["name"], tuple(manifest["show"]), runs, manifest["baseline"])
            # Both become file names, and a sweep folder may have come from anyone.
            names = [stored.name, *(point.folder for point in stored.runs)]
            if stored.runs and all(Path(name).name == name != ".." for name in names):
                return stored
        except (LookupError, TypeError):
            pass
        raise InputError(f"{folder / MANIFEST} is damaged: an entry is missing or wrong")


def plan(source: Source, overrides: Overrides) -> Plan:
    """Every run, validated before any starts. An override of a swept key holds that key fixed."""
    name, layers, last = source_name(source), read_layers(source), override_layer(overrides)
    base = build_config([*layers, last], name)
    sweep = base.sweep or SweepConfig()
    if not (sweep.grid or sweep.cases or sweep.seeds):
        raise InputError(f"{name} has nothing to sweep: set sweep.grid, sweep.cases or sweep.seeds")
    if sweep.baseline is not None and sweep.baseline not in sweep.cases:
        hint = nearest(sweep.baseline, sweep.cases)
        raise InputError(f"{name}: sweep.baseline {sweep.baseline!r} is not in sweep.cases.{hint}")
    axes = flattened(sweep.grid)
    for key, values in axes.items():
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"{name}: sweep.grid.{key} should be a list of values, not {values!r}")
    if "seed" in axes and sweep.seeds:
        raise InputError(f"{name}: give the seeds in sweep.seeds or in sweep.grid, not in both")
    if seeds := axes.pop("seed", sweep.seeds):
        axes["seed"] = seeds
    groups = task_named(base.task).alternatives
    fixed = replaced_by(last.values, groups)
    axes = {key: values for key, values in axes.items() if key not in fixed}
    swept = replaced_by({key: values[0] for key, values in axes.items()}, groups)
    cases = sweep.cases or {"": {}}
    for case, own_values in cases.items():
        for key in sorted((fixed | swept) & flattened(own_values).keys()):
            cause = "override" if key in fixed else "sweep"
            notify(f"The {cause} of {key} also replaces the value that case {case!r} gives it.")
    if (count := len(cases) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"{name} asks for {count:,} runs; the limit is {MOST_RUNS:,}")

    declared = [layer for layer in (*layers, last) if {"grid", "cases"} & _sweep_keys(layer)]
    folder = declared[-1].folder if declared else last.folder
    points: dict[str, Point] = {}
    for case, *combination in itertools.product(cases, *axes.values()):
        values = dict(zip(axes, combination, strict=True))
        own = [Layer(nested(cases[case]), folder), Layer(nested(values), folder)]
        config = build_config([*layers, *own, last], f"{name} at {f'{case} {values}'.strip()}")
        labels = {"case": case} if sweep.cases else {}
        labels |= {key: _label(value) for key, value in values.items()} | {"seed": config.seed}
        point = Point(labels, config_text(config), _folder_name(labels, config))
        points[point.folder] = point
    return Plan(source_stem(source, "sweep"), sweep.show, list(points.values()), sweep.baseline)


def _folder_name(labels: dict[str, Any], config: RunConfig) -> str:
    """Named for the whole config, so that a changed config is a new run."""
    values = json.dumps(config_values(config), sort_keys=True)
    words = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(map(str, labels.values())))
    return f"{words.strip('-.')[:60]}_{hashlib.sha256(values.encode()).hexdigest()[:8]}"


def _sweep_keys(layer: Layer) -> set[str]:
    return set(layer.values.get("sweep") or ())


def _label(value: Any) -> Any:
    value = jsonable(value)
    return json.dumps(value) if isinstance(value, list | dict) else value
