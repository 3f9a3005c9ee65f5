"""The index of a summary, in which a labelled row answers to its name by position too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.posterior.labels import RowName


class RowIndex(pd.Index):
    def _spelt(self, keys: Sequence[Any]) -> list[Any]:
        names = {row.by_position: row for row in self if isinstance(row, RowName)}
        return [names.get(key, key) if isinstance(key, str) else key for key in keys]

    def get_loc(self, key: Any) -> Any:
        known = isinstance(key, str) and super().__contains__(key)
        return super().get_loc(key if known else self._spelt([key])[0])

    def get_indexer(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return super().get_indexer(pd.Index(self._spelt(target), dtype=object), *args, **kwargs)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or super().__contains__(self._spelt([key])[0])


def row_index(names: Sequence[str]) -> pd.Index:
    if not any(isinstance(name, RowName) for name in names):
        return pd.Index(names, name="parameter")
    # pandas' constructor chooses the class from the type of the data, and never a subclass.
    return RowIndex._simple_new(np.array(names, object), "parameter")  # type: ignore[attr-defined]


def by_position(summary: pd.DataFrame) -> pd.DataFrame:
    """A summary for programs to read: rows named by position, and any levels under `label`."""
    if not isinstance(summary.index, RowIndex):
        return summary
    names = [getattr(row, "by_position", row) for row in summary.index]
    labelled = summary.assign(label=list(map(str, summary.index)))
    return labelled.set_axis(pd.Index(names, name="parameter"))
