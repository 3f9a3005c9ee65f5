"""Trace, pair and forest plots."""

import itertools
from collections.abc import Sequence

import numpy as np

from pullback.bayes.posterior.draws import Scalars
from pullback.display.figures import Plot, figure, literal
from pullback.errors import InputError

TRACE_ROWS = 12
FOREST_ROWS = 200
PAIRED, PAIRED_DRAWS = 5, 4000
BINS = 40


def trace(scalars: Scalars, diverging: np.ndarray) -> Plot:
    """A histogram and a trace per scalar. `diverging` is (chains, draws)."""
    if not len(scalars):
        return _empty()
    labels, draws, title = _varying(scalars, TRACE_ROWS)
    plot = figure(9, 0.6 + 1.1 * len(labels))
    grid = plot.subplots(len(labels), 2, width_ratios=(1, 3), squeeze=False)
    for (left, right), label, chains in zip(grid, labels, draws, strict=True):
        finite = chains[np.isfinite(chains)]
        edges = np.histogram_bin_edges(finite, BINS)
        whole = finite.size and (finite == np.rint(finite)).all() and np.ptp(finite) <= BINS
        if whole:
            edges = np.arange(finite.min() - 0.5, finite.max() + 1)
            left.locator_params("x", integer=True)
            right.locator_params("y", integer=True)
        for number, chain in enumerate(chains):
            colour = f"C{number % 10}"
            left.stairs(np.histogram(chain, edges)[0], edges, color=colour)
            right.plot(chain, color=colour, linewidth=0.4, alpha=0.7)
        right.plot(np.nonzero(diverging)[1], chains[diverging], "kx", markersize=4)
        left.set_title(literal(label), fontsize=9, loc="left")
        left.set_yticks([])
        right.margins(x=0)
        for axes in (left, right):
            axes.tick_params(labelsize=8)
    grid[-1, 1].set_xlabel("draw (× marks a divergence)" if diverging.any() else "draw")
    if title:
        plot.suptitle(title, fontsize=10)
    return plot


def pairs(scalars: Scalars, numbers: Sequence[int], diverging: np.ndarray) -> Plot:
    """The first of `numbers` that vary. A scale is drawn on a log axis, which opens a funnel."""
    varying = (number for number in numbers if np.ptp(scalars.take([number])) > 0)
    if len(chosen := list(itertools.islice(varying, PAIRED))) < 2:
        raise InputError("A pair plot needs two scalars that vary.")
    labels, draws = scalars.labels(chosen), scalars.take(chosen).reshape(len(chosen), -1)
    shown, count = draws[:, :: 1 + draws.shape[1] // PAIRED_DRAWS], len(chosen) - 1
    wide = (draws.min(axis=1) > 0) & (draws.max(axis=1) > 30 * draws.min(axis=1))
    plot = figure(2.5 + 1.7 * count, 2 + 1.7 * count)
    grid = plot.subplots(count, count, sharex="col", sharey="row", squeeze=False)
    for (row, x), axes in np.ndenumerate(grid):
        if x >= (y := row + 1):
            axes.set_visible(False)
            continue
        axes.plot(shown[x], shown[y], ".", markersize=2, alpha=0.3, rasterized=True)
        axes.plot(*draws[[x, y]][:, diverging.ravel()], "x", color="C3", markersize=4)
        axes.set(xlabel=literal(labels[x]), xscale="log" if wide[x] else "linear")
        axes.set(ylabel=literal(labels[y]), yscale="log" if wide[y] else "linear")
        axes.tick_params(labelsize=8)
        axes.label_outer()
    if diverging.any():
        plot.suptitle("× marks a divergence", fontsize=10)
    return plot


def forest(scalars: Scalars, outer: tuple[float, float]) -> Plot:
    """Medians with 50% intervals and those between the `outer` shares, over all chains."""
    if not len(scalars):
        return _empty()
    labels, draws, title = _varying(scalars, FOREST_ROWS)
    shares = (outer[0], 0.25, 0.5, 0.75, outer[1])
    low, lower, median, upper, high = np.quantile(draws, shares, axis=(1, 2))
    plot = figure(7, 0.9 + 0.22 * len(labels))
    axes, rows = plot.subplots(), np.arange(len(labels))
    if low.min() < 0 < high.max():
        axes.axvline(0, color="0.8", linewidth=0.8)
    axes.hlines(rows, low, high, linewidth=1)
    axes.hlines(rows, lower, upper, linewidth=3.5)
    axes.plot(median, rows, "o", markersize=4, markerfacecolor="white")
    axes.set_yticks(rows, [literal(label) for label in labels], fontsize=8)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(f"median, with 50% and {100 * (outer[1] - outer[0]):g}% intervals")
    axes.set_title(title, fontsize=10)
    return plot


def _empty() -> Plot:
    plot = figure(7, 1)
    plot.text(0.5, 0.5, "These sites have no elements.", ha="center", va="center")
    return plot


def _varying(scalars: Scalars, limit: int) -> tuple[list[str], np.ndarray, str]:
    """Up to `limit` scalars, without constants unless all are, and a title if some are left."""
    numbers: list[int] = []
    for number in range(len(scalars)):
        if np.ptp(scalars.take([number])) > 0:
            numbers.append(number)
        if len(numbers) > limit:
            break
    title = f"The first {limit} of {len(scalars):,} scalars" * (len(numbers) > limit)
    numbers = numbers[:limit] or list(range(min(limit, len(scalars))))
    return scalars.labels(numbers), scalars.take(numbers), title
