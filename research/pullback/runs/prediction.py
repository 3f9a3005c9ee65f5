"""What `pullback predict` makes of a fit: its responses for a table."""

from collections.abc import Sequence

from pullback.display.result import Result, Rows
from pullback.errors import InputError
from pullback.runs.folder import RunFolder


def predict(run: RunFolder, inputs: Sequence[str], top: int, invert: bool) -> Result:
    from pullback.formulas.result import load_fit

    model = load_fit(run.path)
    if len(inputs) > 1:
        raise InputError(f"{run.path} is a fit, which predicts for one table, not {len(inputs)}")
    frame = model.predict(inputs[0])
    frame = frame.set_axis(range(1, len(frame) + 1)).rename_axis("row")
    return Rows("Expected response, with its 90% interval", frame)
