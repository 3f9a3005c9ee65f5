"""The metrics of several runs, drawn over each other."""

import math
from collections.abc import Mapping

import pandas as pd

from pullback.display.figures import Plot, figure, literal

_AXES = ("step", "epoch")
_COLUMNS = 3
_MOST_POINTS = 400


def plot_curves(metrics: Mapping[str, pd.DataFrame]) -> Plot | None:
    """A panel for each metric logged more than once and a colour for each run, if there is any."""
    curves: dict[tuple[str, str], dict[str, pd.DataFrame]] = {}
    for run, frame in metrics.items():
        numeric = frame.select_dtypes("number")
        if axis := next((name for name in _AXES if name in numeric), None):
            for name in numeric.columns.drop(list(_AXES), errors="ignore"):
                curves.setdefault((axis, name), {})[run] = numeric[[axis, name]].dropna()
    curves = {key: runs for key, runs in curves.items() if max(map(len, runs.values())) > 1}
    if not curves:
        return None
    drawn = [run for run in metrics if any(run in runs for runs in curves.values())]
    columns = min(len(curves), _COLUMNS)
    rows = math.ceil(len(curves) / columns)
    plot = figure(max(3.5 * columns, 6), 2.6 * rows + 0.25 * math.ceil(len(drawn) / 2))
    handles = {}
    for position, ((axis, name), runs) in enumerate(curves.items(), 1):
        panel = plot.add_subplot(rows, columns, position)
        for run, curve in runs.items():
            order = drawn.index(run)
            width = max(1, len(curve) // _MOST_POINTS)
            means = curve.groupby([row // width for row in range(len(curve))]).mean()
            [handles[run]] = panel.plot(
                means[axis],
                means[name],
                color=f"C{order % 10}",
                linestyle=("-", "--", ":")[order // 10 % 3],
                marker="." if len(curve) < 20 else None,
            )
        panel.set(title=literal(name), xlabel=axis)
        panel.grid(alpha=0.25)
    labels = [literal(run) for run in handles]
    plot.legend(list(handles.values()), labels, loc="outside lower center", ncols=2, frameon=False)
    return plot
