"""A NumPyro model from `FILE.py:FUNCTION`, its parameters filled from a table's columns by name."""

import inspect
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from pullback.bayes.model.bound import BoundModel
from pullback.data.tables.labels import label_notes, quantity_notes
from pullback.data.tables.table import DataTable, describe_columns, read_table
from pullback.display.progress import notify
from pullback.errors import InputError, nearest
from pullback.runs.python_source import load_function
from pullback.settings import Section, validated

RADON_CSV = Path(str(resources.files("pullback.data") / "radon.csv"))
MOST_ROWS = 50_000_000

_COUNT_PREFIXES = ("n_", "num_")


class ModelConfig(Section):
    """`source` is FILE.py:FUNCTION, or radon if unset; `args` are values for its parameters."""

    source: Path | None = None
    args: dict[str, Any] = {}


class DataConfig(Section):
    """The table, its columns that hold labels, and the size to resample it to."""

    path: Path | None = None
    labels: tuple[str, ...] = ()
    rows: int | None = Field(None, ge=1, le=MOST_ROWS)
    groups: int | None = Field(None, ge=1, le=MOST_ROWS)


def radon(rows: int | None = None, groups: int | None = None, seed: int = 0) -> BoundModel:
    """Give the built-in radon model with its data: 919 homes in 85 Minnesota counties.

    Args:
        rows: Resample the table to this many rows, with at least one from each county.
        groups: First draw this many counties, each a copy of a real one.
        seed: The seed of that resampling.

    Returns:
        The NumPyro model as `function`, its arguments as `kwargs`, and the table's path as
            `files[0]`. Whatever takes a lowered model takes this too.

    Examples:
        >>> larger = pb.lower(pb.radon(rows=10_000, groups=200))
    """
    data = validated(DataConfig, {"rows": rows, "groups": groups}, "radon")
    return bind_model(ModelConfig(), data, seed)


def bind_model(model: ModelConfig, data: DataConfig, seed: int = 0) -> BoundModel:
    """Load the model and give each parameter its value.

    A parameter gets, of these, the first that exists: its entry in `model.args`; the column of
    its name; the number of levels of the label column `g` if it is called `n_g` or `num_g`; its
    default. Labels become codes from 0, whole numbers int64, other numbers float64.
    """
    if model.source is None:
        from pullback.models.radon import model as radon_model

        function: Callable[..., Any] = radon_model
        name, path, files = "radon", data.path or RADON_CSV, []
        labels, numeric = ["county"], ["floor", "log_uranium", "log_radon"]
    else:
        file, function = load_function(model.source)
        name, files = model.source.name, [file]
        path, labels, numeric = data.path, [], []  # type: ignore[assignment]

    table = None if path is None else read_table(path)
    columns, counts = _plan(function, name, model.args, table)
    if table is None:
        if data != DataConfig():
            raise InputError("data.labels, data.rows and data.groups need data.path")
        return BoundModel(function, dict(model.args), name, 0, 0, {}, tuple(files), [])

    declared = {table.find(label) for label in (*labels, *data.labels, *counts.values())}
    used = list(dict.fromkeys([*columns, *counts.values()]))
    frame = table.select(
        used,
        labels=[c for c in used if table.find(c) in declared or table.holds_words(c)],
        numeric=[column for column in numeric if column in used],
    )
    dropped = len(table) - len(frame)
    if data.path:
        read = [
            "  {column} ({type}): {values}".format(**c) for c in describe_columns(frame.items())
        ]
        notify("\n".join([f"Using {len(frame):,} rows of {table.name}:", *read]))
    notes = [*table.guesses, *table.dropped_notes(len(frame))]
    for column in map(str, frame.select_dtypes("category")):
        notes += label_notes(column, frame[column].cat.categories)
        if table.find(column) not in declared:
            notes += quantity_notes(column, list(frame[column].cat.categories))
    if data.rows or data.groups:
        frame = _resampled(frame, data.rows, data.groups, np.random.default_rng(seed))
        notes.append(f"Resampled to {len(frame):,} rows with seed {seed}.")
    levels = {c: list(frame[c].cat.categories) for c in map(str, frame.select_dtypes("category"))}
    kwargs: dict[str, Any] = {column: _array(frame[column]) for column in columns}
    kwargs |= {parameter: len(levels[column]) for parameter, column in counts.items()} | model.args
    return BoundModel(function, kwargs, name, len(frame), dropped, levels, (*files, path), notes)


def _plan(
    function: Callable[..., Any], name: str, args: Mapping[str, Any], table: DataTable | None
) -> tuple[list[str], dict[str, str]]:
    """The parameters that take a column, and those that take a column's number of levels."""
    every = inspect.signature(function).parameters.values()
    parameters = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for key in args:
        if key not in parameters and not any(p.kind == p.VAR_KEYWORD for p in every):
            raise InputError(
                f"model.args: {name} has no parameter {key!r}.{nearest(key, parameters)}"
            )
    columns, counts = [], {}
    for key, parameter in parameters.items():
        counted = key.partition("_")[2] if key.startswith(_COUNT_PREFIXES) else None
        if key in args:
            continue
        if table is not None and key in table:
            columns.append(key)
        elif table is not None and counted and counted in table:
            counts[key] = counted
        elif parameter.default is parameter.empty:
            if table is None:
                cause = "Give a table with --data or data.path"
            else:
                cause = f"{table.name} has no such column.{nearest(key, table.columns)} Add one"
            raise InputError(f"{name} needs {key!r}. {cause}, or set model.args.{key}.")
        elif table is not None and parameter.default is None:
            # An observation that silently stays None would sample the prior.
            unclaimed = [c for c in table.columns if c not in parameters]
            if hint := nearest(key, unclaimed):
                raise InputError(
                    f"{name} takes {key!r}, and {table.name} has no such column.{hint} "
                    f"Rename it, or set model.args.{key}=none."
                )
    if table is not None and not columns:
        raise InputError(f"no parameter of {name} is named like a column of {table.name}")
    return columns, counts


def _array(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(np.int64)
    values = column.to_numpy(np.float64, copy=True)
    whole = (values == np.round(values)).all() and (np.abs(values) < 2**53).all()
    return values.astype(np.int64) if whole else values


def _resampled(
    frame: pd.DataFrame, rows: int | None, groups: int | None, rng: np.random.Generator
) -> pd.DataFrame:
    """Draw `rows` rows with replacement, at least one from each group of the first label column.

    With `groups`, that many groups are drawn first, each a copy of one of the table's own.
    """
    label = next(iter(frame.select_dtypes("category")), None)
    if label is None:
        if groups:
            raise InputError("data.groups needs a label column; name one in data.labels")
        return frame.iloc[rng.integers(len(frame), size=rows)]
    codes, names = frame[label].cat.codes.to_numpy(), frame[label].cat.categories
    sizes = np.bincount(codes)
    copied = np.resize(rng.permutation(len(sizes)), groups) if groups else np.arange(len(sizes))
    rows = rows or int(sizes[copied].sum())
    if rows < len(copied):
        raise InputError(f"data.rows = {rows} is fewer than the {len(copied)} groups of {label!r}")
    counts = 1 + rng.multinomial(rows - len(copied), sizes[copied] / sizes[copied].sum())
    group = rng.permutation(np.repeat(np.arange(len(copied)), counts))
    starts = np.cumsum(sizes) - sizes
    drawn = np.argsort(codes, kind="stable")[
        starts[copied[group]] + rng.integers(sizes[copied[group]])
    ]
    if groups:
        names = pd.Index([f"{names[old]} {new}" for new, old in enumerate(copied.tolist())])
    return frame.iloc[drawn].assign(**{str(label): pd.Categorical.from_codes(group, names)})
