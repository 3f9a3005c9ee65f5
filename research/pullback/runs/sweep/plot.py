"""The picture of a sweep: a panel per result, along one swept key, a line per rest of the keys."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pullback.display.figures import Plot, figure, literal

_MOST_LEGEND_ENTRIES = 12


def plot_sweep(runs: pd.DataFrame, labels: Sequence[str], results: Sequence[str]) -> Plot:
    """The axis is the numeric key with the most values; without one, the settings are listed."""
    keys = [key for key in labels if key != "seed" and runs[key].nunique() > 1] or ["seed"]
    numeric = [key for key in keys if runs[key].dtype.kind in "iuf" and runs[key].notna().all()]
    if numeric:
        axis = max(numeric, key=lambda key: runs[key].nunique())
        plot = figure(1 + 3.8 * len(results), 3.6)
        panels = plot.subplots(1, len(results), squeeze=False)[0]
        for panel, result in zip(panels, results, strict=True):
            _lines(panel, runs, axis, [key for key in keys if key != axis], result)
        if 1 < len(panels[0].get_legend_handles_labels()[1]) <= _MOST_LEGEND_ENTRIES:
            panels[0].legend(fontsize="small", frameon=False)
        return plot
    names = _names(runs, keys)
    plot = figure(2 + 3.2 * len(results), min(1.2 + 0.32 * names.nunique(), 40))
    panels = plot.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for panel, result in zip(panels, results, strict=True):
        medians = runs[result].groupby(names, sort=False).median()
        panel.barh(medians.index, medians.to_numpy(), color="C0", alpha=0.5)
        panel.plot(runs[result].to_numpy(), names.to_numpy(), ".", color="C0")
        panel.set_xlabel(literal(result))
    panels[0].invert_yaxis()
    return plot


def _lines(panel: Axes, runs: pd.DataFrame, axis: str, others: list[str], result: str) -> None:
    for name, group in runs.groupby(_names(runs, others), sort=False):
        medians = group.groupby(axis)[result].median()
        [line] = panel.plot(medians.index, medians.to_numpy(), label=name)
        panel.plot(group[axis], group[result], "o", color=line.get_color(), markersize=3)
    panel.set(xscale=_scale(runs[axis]), yscale=_scale(runs[result]))
    panel.set(xlabel=literal(axis), ylabel=literal(result))
    panel.grid(alpha=0.25)


def _names(runs: pd.DataFrame, keys: list[str]) -> pd.Series:
    names = [
        literal(", ".join(str(row[k]) if k == "case" else f"{k}={row[k]}" for k in keys))
        for row in runs.to_dict("records")
    ]
    return pd.Series(names, index=runs.index)


def _scale(values: pd.Series) -> str:
    low, high = np.nanmin(values), np.nanmax(values)
    return "log" if low > 0 and high >= 9 * low else "linear"
