"""The pictures of the checks. Data are black, and what the model draws is blue."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import kolmogi

from pullback.bayes.posterior.checks.responses import Response
from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.display.figures import Plot, figure, literal

SITES, CURVES, POINTS, BARS, BINS = 4, 40, 3000, 40, 10


def prior(responses: list[Response]) -> Plot:
    plot, grid = _panels(responses, 1, 6)
    for (axes,), response in zip(grid, responses, strict=False):
        _distribution(axes, response, "prior draws")
    return plot


def fit(responses: list[Response], pits: dict[str, np.ndarray]) -> Plot:
    plot, grid = _panels(responses, 3, 10)
    for (left, middle, right), response in zip(grid, responses, strict=False):
        _distribution(left, response, "replicates")
        if response.kind == "categorical":
            middle.remove()
        else:
            (_reliability if response.kind == "binary" else _residuals)(middle, response)
        if response.name in pits:
            _uniformity(right, pd.DataFrame({"": pits[response.name]}), "LOO-PIT")
        else:
            right.remove()
    return plot


def rows(elpd: Elpd) -> Plot:
    axes = (plot := figure(6, 2.8)).subplots()
    axes.plot(elpd.pointwise, np.minimum(elpd.pareto_k, 3), "k.", markersize=4, alpha=0.6)
    axes.axhline(elpd.k_limit, color="C3", linewidth=0.8)
    axes.set(xlabel="elpd of each observation (lower: fitted worse)", ylabel="Pareto k (influence)")
    return plot


def ranks(places: pd.DataFrame) -> Plot:
    axes = (plot := figure(7, 3)).subplots()
    _uniformity(axes, places, "rank of the true value")
    plot.legend(loc="outside right upper", fontsize=8, frameon=False)
    return plot


def _panels(responses: list[Response], columns: int, width: float) -> tuple[Plot, Any]:
    count = min(len(responses), SITES)
    plot = figure(width, 2.8 * count)
    return plot, plot.subplots(count, columns, squeeze=False)


def _distribution(axes: Any, response: Response, label: str) -> None:
    data, drawn = response.data, response.drawn
    axes.set_xlabel(literal(response.name))
    if response.kind != "continuous" and data.min() >= 0 and data.max() < BARS:
        values = np.arange(data.max() + (2 if response.kind == "count" else 1))
        shares = np.array([np.mean(drawn[:200] == value, axis=1) for value in values])
        low, high = np.quantile(shares, [0.05, 0.95], axis=1)
        axes.bar(values, high - low, 0.7, low, alpha=0.5, label=f"90% of {label}")
        axes.plot(values, [np.mean(data == value) for value in values], "k.", label="data")
        axes.set(ylabel="share", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
    else:
        shares = np.linspace(0, 1, min(len(data), 200))
        finite = np.clip(np.nan_to_num(drawn[:CURVES]), -1e100, 1e100)
        curves = np.quantile(finite, shares, axis=1)
        axes.plot(curves, shares, "C0", linewidth=0.6, alpha=0.3)[0].set_label(label)
        axes.plot(np.quantile(data, shares), shares, "k", label="data")
        low, high = min(data.min(), np.median(curves[0])), max(data.max(), np.median(curves[-1]))
        margin = 0.15 * (high - low) or 1.0
        axes.set(ylabel="cumulative share", xlim=(low - margin, high + margin))
    axes.legend(fontsize=8, frameon=False)


def _residuals(axes: Any, response: Response) -> None:
    """At one draw, where a right model leaves no trend. The largest are always shown."""
    means, own = response.centres[0], response.residuals(response.data[None])[0]
    shown = np.union1d(np.arange(0, len(own), 1 + len(own) // POINTS), np.argsort(-abs(own))[:50])
    drawn = (response.drawn[0] - means) / response.scales
    axes.plot(means[shown], drawn[shown], "C0.", markersize=3, alpha=0.35)
    axes.plot(means[shown], own[shown], "k.", markersize=3, alpha=0.6)
    axes.set(xlabel="expected value, at one draw", ylabel="standardised residual")


def _reliability(axes: Any, response: Response) -> None:
    chance = response.drawn.mean(axis=0) if response.means is None else response.means[0]
    bins = np.array_split(np.argsort(chance), min(BINS, len(chance)))
    expected = np.array([chance[own].mean() for own in bins])
    error = 2 * np.sqrt(expected * (1 - expected) / [len(own) for own in bins])
    axes.fill_between(expected, expected - error, expected + error, alpha=0.3)
    axes.plot(expected, [response.data[own].mean() for own in bins], "k.")
    axes.set(xlabel="predicted probability, at one draw", ylabel="observed share")


def _uniformity(axes: Any, places: pd.DataFrame, label: str) -> None:
    """Each column's ECDF less the uniform one, in Kolmogorov's 99% band."""
    grid, band = np.linspace(0, 1, 101), kolmogi(0.01) / np.sqrt(len(places))
    axes.axhspan(-band, band, alpha=0.12)
    for name, column in places.items():
        gaps = np.sort(column).searchsorted(grid, "right") / len(column) - grid
        axes.plot(grid, gaps, color=None if name else "k", linewidth=1, label=literal(name))
    axes.set(xlabel=label, ylabel="ECDF − uniform", xlim=(0, 1))
