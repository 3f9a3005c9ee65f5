"""The metrics of several runs, drawn over each other."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from pullback.display.figures import Plot, figure, literal
from pullback.runs.report.costs import FLOPS, SECONDS

_AXES = ("step", "epoch")
_COLUMNS = 3
_MOST_POINTS = 400


def plot_curves(metrics: Mapping[str, Sequence[pd.DataFrame]]) -> Plot | None:
    """A panel for each metric logged more than once, if there is any, and a colour for each name.

    A network's loss is also drawn against time and arithmetic. Several runs
    under one name are drawn as their mean and range.
    """
    curves: dict[tuple[str, str], dict[str, pd.DataFrame]] = {}
    for run, frames in metrics.items():
        numeric = pd.concat(frames).select_dtypes("number")
        repeated = ["examples_per_second"] if "tokens_per_second" in numeric else []
        if axis := next((name for name in _AXES if name in numeric), None):
            losses = [name for name in ("validation_loss", "train_loss") if name in numeric][:1]
            names = numeric.columns.drop([*_AXES, *repeated, SECONDS, FLOPS], errors="ignore")
            costs = [
                (cost, name) for name in losses for cost in (SECONDS, FLOPS) if cost in numeric
            ]
            panels = [(axis, name) for name in losses] + costs
            for x, name in panels + [(axis, name) for name in names.drop(losses)]:
                steps = numeric.groupby(numeric[axis].to_numpy())
                curve = steps[name].agg(["mean", "min", "max"]).assign(**{x: steps[x].mean()})
                curves.setdefault((x, name), {})[run] = curve.dropna().reset_index(drop=True)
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
                means["mean"],
                color=f"C{order % 10}",
                linestyle=("-", "--", ":")[order // 10 % 3],
                marker="." if len(curve) < 20 else None,
            )
            band = means[axis], means["min"], means["max"]
            panel.fill_between(*band, color=f"C{order % 10}", alpha=0.2, linewidth=0)
        values = pd.concat(runs.values())
        if name != "lr" and 0 < 5 * values["min"].min() < values["max"].max():
            panel.set_yscale("log")
        panel.set(title=literal(name), xlabel=axis)
        panel.grid(alpha=0.25)
    labels = [literal(run) for run in handles]
    plot.legend(list(handles.values()), labels, loc="outside lower center", ncols=2, frameon=False)
    return plot
