"""The picture of a sweep: a panel per result, along one swept key, a line per rest of the keys."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pullback.display.figures import Plot, figure, literal
from pullback.runs.sweep.summary import setting_names

_MOST_LEGEND_ENTRIES = 12


def plot_sweep(
    runs: pd.DataFrame, labels: Sequence[str], results: Sequence[str], baseline: str | None
) -> Plot:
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
    plot = figure(2 + 3.2 * len(results), min(1.2 + 0.4 * names.nunique(), 40))
    panels = plot.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for panel, result in zip(panels, results, strict=True):
        # Points, since bars from zero would hide the small differences that an ablation is about.
        over_seeds = runs[result].groupby(names, sort=False).agg(["mean", "std"])
        place = pd.Series(range(len(over_seeds)), over_seeds.index)
        panel.errorbar(over_seeds["mean"], place, xerr=over_seeds["std"], fmt="o", capsize=3)
        panel.plot(runs[result], names.map(place) + 0.2, ".", color="C0", alpha=0.45)
        if baseline is not None and keys == ["case"] and literal(baseline) in place:
            panel.axvline(over_seeds["mean"][literal(baseline)], color="C7", linestyle=":")
        panel.set(
            xlabel=literal(result), xscale=_scale(runs[result]), ylim=(len(place) - 0.4, -0.6)
        )
        panel.set_yticks(place, place.index)
        panel.grid(axis="x", alpha=0.25)
    return plot


def _lines(panel: Axes, runs: pd.DataFrame, axis: str, others: list[str], result: str) -> None:
    for name, group in runs.groupby(_names(runs, others), sort=False):
        own = group.groupby(axis)[result].agg(["mean", "std"])
        line = panel.errorbar(own.index, own["mean"], own["std"], label=name, capsize=2)[0]
        panel.plot(group[axis], group[result], "o", color=line.get_color(), markersize=3)
    panel.set(xscale=_scale(runs[axis]), yscale=_scale(runs[result]))
    panel.set(xlabel=literal(axis), ylabel=literal(result))
    panel.grid(alpha=0.25)


def _names(runs: pd.DataFrame, keys: list[str]) -> pd.Series:
    return setting_names(runs, keys).map(literal)


def _scale(values: pd.Series) -> str:
    low, high = np.nanmin(values), np.nanmax(values)
    return "log" if low > 0 and high >= 9 * low else "linear"
