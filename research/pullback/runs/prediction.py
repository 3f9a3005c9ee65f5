"""What `pullback predict` makes of a fit: its responses for a table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pullback.atomic import replacing
from pullback.display.result import Result, TableResult
from pullback.errors import InputError
from pullback.runs.folder import RunFolder

OPTIONS = ("level", "noise", "trials", "groups", "seed", "parameter", "draws")


def predict(run: RunFolder, inputs: Sequence[str], given: Mapping[str, Any]) -> Result:
    from pullback.regression.result import load_fit

    model = load_fit(run.path)
    if len(inputs) > 1:
        raise InputError(f"{run.path} is a fit, which predicts for one table, not {len(inputs)}")
    options = {name: value for name, value in given.items() if name in OPTIONS}
    level, draws_file = options.pop("level", 0.9), options.pop("draws", None)
    in_categories = model.layout.family in ("cumulative", "categorical")
    summarised = options | {"noise": False} if draws_file and in_categories else options
    frame = model.predict(inputs[0], level=level, **summarised)
    if draws_file:
        with replacing(Path(draws_file).expanduser()) as partial, partial.open("wb") as file:
            np.save(file, model.predict_draws(inputs[0], **options))
    title = f"{_subject(frame, options)}, with its {100 * level:g}% interval"
    return TableResult(title, _numbered(frame))


def _subject(frame: pd.DataFrame, options: Mapping[str, Any]) -> str:
    if frame.index.nlevels > 1:
        return "Each category's probability"
    return options.get("parameter") or (
        "A new response" if options.get("noise") else "Expected response"
    )


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows count from 1, and a category becomes a column."""
    if frame.index.nlevels > 1:
        frame = frame.reset_index("category").astype({"category": str})
    return frame.set_axis(frame.index + 1).rename_axis("row")
