"""What was read from a table's columns, for a result to show."""

from collections.abc import Hashable, Iterable

import pandas as pd

_LEVELS_SHOWN = 4


def describe_columns(columns: Iterable[tuple[Hashable, pd.Series]]) -> list[dict[str, str]]:
    """A row for each name and values from `Table.select`: column, type, and range or levels.

    The rows are plain text, to be shown or stored as they are.
    """
    return [{"column": str(name), **_described(values)} for name, values in columns]


def _described(values: pd.Series) -> dict[str, str]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = [level[:30] for level in values.cat.remove_unused_categories().cat.categories]
        count = f"{len(levels):,} level{'s' * (len(levels) != 1)}"
        if len(levels) > _LEVELS_SHOWN + 1:
            levels[_LEVELS_SHOWN - 1 : -1] = ["..."]
        return {"type": "labels", "values": f"{count}: {', '.join(levels)}"}
    if (values == values.round()).all() and values.abs().max() < 1e15:
        return {"type": "integer", "values": f"{values.min():.0f} to {values.max():.0f}"}
    return {"type": "number", "values": f"{values.min():.6g} to {values.max():.6g}"}
