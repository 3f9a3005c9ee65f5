"""The pictures of the checks. Data are black, and what the model draws is blue."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import kolmogi

from pullback.bayes.posterior.checks.samples import CURVES, Sample
from pullback.display.figures import Plot, figure, literal

SITES, BARS, BINS, MOST_TICKS = 4, 40, 10, 8


def prior(samples: list[Sample]) -> Plot:
    plot, grid = _panels(samples, 1, 6)
    for (axes,), sample in zip(grid, samples, strict=False):
        _distribution(axes, sample, "prior draws")
    return plot


def fit(samples: list[Sample]) -> Plot:
    def with_the_mean(axes: Any, sample: Sample) -> None:
        (_reliability if sample.kind == "binary" else _residuals)(axes, sample)

    panels: dict[str, Any] = {
        "data": lambda axes, sample: _distribution(axes, sample, "replicates"),
        "at_one_draw": with_the_mean,
        "along": lambda axes, sample: _along(axes, sample.along),
        "pit": lambda axes, sample: _uniformity(axes, pd.DataFrame({"": sample.pit}), "LOO-PIT"),
    }
    fields = [f for f in panels if any(getattr(s, f) is not None for s in samples[:SITES])]
    plot, grid = _panels(samples, len(fields), 1 + 2.8 * len(fields))
    for row, sample in zip(grid, samples, strict=False):
        for axes, field in zip(row, fields, strict=True):
            if getattr(sample, field) is None:
                axes.remove()
            else:
                panels[field](axes, sample)
    return plot


def rows(elpd: np.ndarray, k: np.ndarray, k_limit: float, is_high: np.ndarray) -> Plot:
    axes = (plot := figure(6, 2.8)).subplots()
    axes.plot(elpd, np.minimum(k, 3), "k.", markersize=4, alpha=0.6)
    axes.plot(elpd[is_high], np.minimum(k[is_high], 3), "C3.")
    axes.axhline(k_limit, color="C3", linewidth=0.8)
    axes.set(xlabel="elpd of each observation (lower: fitted worse)", ylabel="Pareto k (influence)")
    return plot


def ranks(places: pd.DataFrame) -> Plot:
    axes = (plot := figure(7, 3)).subplots()
    _uniformity(axes, places, "rank of the true value")
    plot.legend(loc="outside right upper", fontsize=8, frameon=False)
    return plot


def _panels(samples: list[Sample], columns: int, width: float) -> tuple[Plot, Any]:
    count = min(len(samples), SITES)
    plot = figure(width, 2.8 * count)
    return plot, plot.subplots(count, columns, squeeze=False)


def _distribution(axes: Any, sample: Sample, label: str) -> None:
    data, drawn = sample.data, sample.drawn
    axes.set_xlabel(literal(sample.name))
    labels = list(map(literal, sample.categories))
    if labels or (sample.kind != "continuous" and data.min() >= 0 and data.max() < BARS):
        values = np.arange(len(labels) or data.max() + (2 if sample.kind == "count" else 1))
        shares = np.array([np.mean(drawn[:200] == value, axis=1) for value in values])
        low, high = np.quantile(shares, [0.05, 0.95], axis=1)
        axes.bar(values, high - low, 0.7, low, alpha=0.5, label=f"90% of {label}")
        axes.plot(values, [np.mean(data == value) for value in values], "k.", label="data")
        axes.set(ylabel="share", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        if labels:
            axes.set_xticks(values, labels, rotation=90 * (sum(map(len, labels)) > 24))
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


def _residuals(axes: Any, sample: Sample) -> None:
    """At one draw, where a right model leaves no trend. The largest are always shown."""
    assert sample.at_one_draw
    means, own, drawn = sample.at_one_draw
    axes.plot(means, drawn, "C0.", markersize=3, alpha=0.35)
    axes.plot(means, own, "k.", markersize=3, alpha=0.6)
    axes.set(xlabel="expected value, at one draw", ylabel="standardised residual")


def _reliability(axes: Any, sample: Sample) -> None:
    assert sample.at_one_draw
    chance = sample.at_one_draw[0]
    bins = np.array_split(np.argsort(chance, kind="stable"), min(BINS, len(chance)))
    expected = np.array([chance[own].mean() for own in bins])
    error = 2 * np.sqrt(expected * (1 - expected) / [len(own) for own in bins])
    axes.fill_between(expected, expected - error, expected + error, alpha=0.3)
    axes.plot(expected, [sample.data[own].mean() for own in bins], "k.")
    axes.set(xlabel="predicted probability, at one draw", ylabel="observed share")


def _along(axes: Any, bins: pd.DataFrame) -> None:
    labelled = bins.index.dtype.kind != "f"
    places = np.arange(len(bins)) if labelled else bins.index
    axes.fill_between(places, -2 * bins["error"], 2 * bins["error"], alpha=0.3)
    axes.plot(places, bins["mean"], "k.")
    if labelled:
        step = 1 + (len(bins) - 1) // MOST_TICKS
        axes.set_xticks(places[::step], [literal(n[:10]) for n in bins.index[::step]], rotation=45)
    axes.set(xlabel=literal(bins.index.name), ylabel="mean residual")


def _uniformity(axes: Any, places: pd.DataFrame, label: str) -> None:
    """Each column's ECDF less the uniform one, in Kolmogorov's 99% band."""
    grid, band = np.linspace(0, 1, 101), kolmogi(0.01) / np.sqrt(len(places))
    axes.axhspan(-band, band, alpha=0.12)
    for name, column in places.items():
        gaps = np.sort(column).searchsorted(grid, "right") / len(column) - grid
        axes.plot(grid, gaps, color=None if name else "k", linewidth=1, label=literal(name))
    axes.set(xlabel=label, ylabel="ECDF − uniform", xlim=(0, 1))
