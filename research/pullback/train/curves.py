"""The loss plot of a training run."""

from pathlib import Path
from typing import TYPE_CHECKING

from pullback.display.figures import figure

if TYPE_CHECKING:
    import pandas as pd


def plot_loss(metrics: "pd.DataFrame", held_out: list[str], path: Path) -> None:
    """Draw the losses of each evaluation, over the logged training loss where that is finer."""
    picture = figure(6.4, 3.6)
    axes = picture.subplots()
    curves = [("train_loss", "training"), *((f"{name}_loss", name) for name in held_out)]
    counts = metrics.count()
    if counts.get("loss", 0) > counts.get("train_loss", 0):
        rows = metrics[["step", "loss"]].dropna()
        style = ".C0" if len(rows) == 1 else "-C0"
        axes.plot(rows["step"], rows["loss"], style, alpha=0.4, label="training, as logged")
    for number, (column, label) in enumerate(curves):
        if column in metrics:
            rows = metrics[["step", column]].dropna()
            axes.plot(rows["step"], rows[column], f"o-C{number}", markersize=4, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    picture.write(path)
