"""Plots of a fit: a predictor's effect over the data, and the groups' effects."""

import copy
import functools
import itertools
import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D

from pullback.bayes.posterior.draws import Draws, interval
from pullback.bayes.streams import stream
from pullback.data.tables.dates import as_date
from pullback.display.figures import Plot, figure, literal
from pullback.errors import InputError, nearest
from pullback.regression.effects import Averages
from pullback.regression.layout import Layout
from pullback.regression.predict import CHUNK_CELLS, Prediction, described
from pullback.regression.response import ResponseData, read_response, response_columns
from pullback.regression.survival import is_survival, kaplan_meier, lifetimes, surviving

GRID = 60
AVERAGED_ROWS, DRAWS = 300, 1000  # for each curve
SURVIVING_ROWS, SURVIVAL_DRAWS, TIMES = 100, 250, 40
SHOWN_POINTS = 3000
MOST_CURVES, MOST_PANELS = 10, 12
LABELLED_LEVELS = 100

Observed = tuple[np.ndarray, ResponseData]  # some of the averaged rows, and their responses


def effect(averages: Averages, name: str, level: float) -> Plot:
    """The average prediction over a column's range, with a curve for each `by` group.

    For a response in categories, each category gets a curve and each group a panel. A count with an
    exposure is drawn as a rate, and a censored time as survival curves.
    """
    name, prediction = averages.named(name), averages.prediction
    if (several := prediction.layout.responses) and not prediction.options.parameter:
        raise InputError(f"A plot shows one response. Name it, as in parameter={several[0]!r}.")
    averages = _in_quarters(averages)
    levels, seen = averages.levels(name), _observed(averages)
    if is_survival(prediction, seen and seen[1]) and len(levels or ()) <= MOST_CURVES:
        return _survival(averages, name, level, seen)
    categories, cells = prediction.categories, [", ".join(cell) for cell in averages.cells]
    if not categories and len(cells) > MOST_CURVES:
        raise InputError(f"by gives {len(cells):,} groups, and a plot takes at most {MOST_CURVES}.")
    values, (exposure, quantity) = averages.design.either(name), _quantity(averages, name)
    grid = levels or np.linspace(values.min(), values.max(), GRID).tolist()
    summary = _curves(averages, name, grid, level, AVERAGED_ROWS, DRAWS, factors=1 / exposure)
    xs = np.arange(len(grid)) if levels else np.array(grid)

    plot, panels = _panels(averages, bool(categories))
    labels = categories or cells
    dodge = (np.arange(len(labels)) - (len(labels) - 1) / 2) * 0.6 / len(labels) * bool(levels)
    points = _points(averages, name, seen, exposure)
    for cell in range(len(cells)):
        axes = panels[cell if categories else 0]
        for k in range(len(categories)) if categories else [cell]:
            own = summary[:, cell, k] if categories else summary[:, cell]
            _draw_curve(axes, xs + dodge[k], own, bool(levels), color := f"C{k % 10}")
            if points is not None:
                mine = points[points.cell == cell]
                _draw_data(axes, mine, k if categories else None, dodge[k], bool(levels), color)
        if levels:
            ticks = [literal(averages.label(name, value)) for value in levels]
            axes.set_xticks(xs, ticks, rotation=90 * (sum(map(len, ticks)) > 50))
        elif averages.is_date(name):
            axes.xaxis.set_major_locator(locator := AutoDateLocator())
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        axes.set_xlabel(literal(name))
    panels[0].set_ylabel(literal(quantity))
    if len(labels) > 1:
        _legend(plot, labels, _response_name(prediction) if categories else ", ".join(averages.by))
    plot.suptitle(f"Average prediction, with its {100 * level:g}% interval", fontsize=10)
    return plot


def _in_quarters(averages: Averages) -> Averages:
    """If `by` is a predictor with too many values for a curve each, its rows make four groups."""
    if len(averages.cells) <= MOST_CURVES or len(averages.by) > 1:
        return averages
    name = averages.by[0]
    if name not in averages.predictors or averages.levels(name):
        return averages
    values, other = averages.design.either(name), copy.copy(averages)
    edges = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
    other.codes = np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
    ranges = pd.Series(values).groupby(other.codes).agg(["min", "max"]).to_numpy()
    spelt = as_date if averages.is_date(name) else "{:.5g}".format
    other.cells = [(" to ".join(dict.fromkeys(map(spelt, ends))),) for ends in ranges]
    return other


def _survival(averages: Averages, name: str, level: float, seen: Observed | None) -> Plot:
    """A curve for each level, or for the middle of each third of a number's values."""
    prediction, levels = averages.prediction, averages.levels(name)
    values = averages.design.either(name)
    thirds = [1 / 6, 1 / 2, 5 / 6]
    grid = levels or np.unique(np.quantile(values, thirds, method="nearest")).tolist()
    if seen:
        end = seen[1].values.max()
    else:
        end = 2 * np.median(averages.at(name, grid[len(grid) // 2], warn=False))
    times = end * np.linspace(0, 1, TIMES) ** 1.5  # The curves bend most at first.
    quantity = functools.partial(surviving, times=times)
    summary = _curves(
        averages, name, grid, level, SURVIVING_ROWS, SURVIVAL_DRAWS, quantity=quantity
    )
    plot, panels = _panels(averages, True)
    if (rows := lifetimes(seen[1]) if seen else None) is not None:
        points = _points(averages, name, seen, np.ones(len(values)))
        assert points is not None
        middles = np.convolve(grid, [0.5, 0.5], "valid") if not levels else None
        rows["curve"] = points.x if middles is None else np.searchsorted(middles, points.x)
        rows["cell"] = points.cell
    for (cell, axes), k in itertools.product(enumerate(panels), range(len(grid))):
        _draw_curve(axes, times, summary[k, cell], False, f"C{k}")
        if rows is not None and len(own := rows[(rows.cell == cell) & (rows.curve == k)]):
            axes.step(*kaplan_meier(own), where="post", color=f"C{k}", linewidth=0.8, alpha=0.7)
        axes.set(xlabel=literal(_response_name(prediction)), xlim=(0, end))
    panels[0].set_ylabel("probability of survival")
    short = (v if levels or averages.is_date(name) else float(f"{v:.4g}") for v in grid)
    _legend(plot, [averages.label(name, value) for value in short], name)
    over = "" if rows is None else ", over Kaplan-Meier estimates"
    plot.suptitle(f"Average survival, with its {100 * level:g}% interval{over}", fontsize=10)
    return plot


def _panels(averages: Averages, for_each_group: bool) -> tuple[Plot, Any]:
    count = len(averages.cells) if for_each_group else 1
    if count > MOST_PANELS:
        raise InputError(f"by gives {count:,} groups, and a plot takes at most {MOST_PANELS}.")
    columns, rows = min(3, count), -(-count // 3)
    plot = figure(4 + 3 * columns, 1.2 + 3 * rows)
    panels = plot.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes in panels[count:]:
        axes.remove()
    titled = averages.cells if for_each_group and averages.by else ()
    for axes, cell in zip(panels, titled, strict=False):
        axes.set_title(literal(f"{', '.join(averages.by)} = {', '.join(cell)}"), fontsize=9)
    return plot, panels[:count]


def _legend(plot: Plot, labels: list[str], title: str) -> None:
    """The texts are set afterwards, since Matplotlib hides a label that starts with `_`."""
    lines = [Line2D([], [], color=f"C{k % 10}") for k in range(len(labels))]
    legend = plot.legend(
        lines, ["?"] * len(lines), title=literal(title), loc="outside right center"
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(literal(label))


def _curves(
    averages: Averages, name: str, grid: list[Any], level: float, rows: int, draws: int, **what: Any
) -> np.ndarray:
    """The summaries as (grid, cells, ..., 4), from so many of each cell's rows and of the draws."""
    cells = (np.flatnonzero(averages.codes == k) for k in range(len(averages.cells)))
    rng = np.random.default_rng(0)
    chosen = np.sort(np.concatenate([rng.permutation(own)[:rows] for own in cells]))
    fewer = copy.copy(averages)
    fewer.prediction = averages.prediction.thinned(draws)
    means = (fewer.at(name, value, chosen, warn=False, **what) for value in grid)
    return np.array([described(mean, mean, level) for mean in means])


def _response_name(prediction: Prediction) -> str:
    response = prediction.response.value
    return response.columns[0][0] if response.is_label else response.text


def _quantity(averages: Averages, name: str) -> tuple[np.ndarray, str]:
    """Each row's exposure, by which its prediction is divided, and a label for the result."""
    prediction, ones = averages.prediction, np.ones(len(averages.design))
    parameter, label = prediction.options.parameter, _response_name(prediction)
    if prediction.categories:
        label = "probability"
    elif prediction.layout.categories:
        label = f"P({label} = {prediction.layout.categories[1]})"
    elif prediction.response.trials or prediction.response.failures:
        label = f"{label} per trial"
    own, label = parameter or "mu", parameter or label
    offsets = prediction.terms[own].offsets if own in prediction.terms else ()
    if not offsets or any(name in dict(offset.columns) for offset in offsets):
        return ones, label
    text = " + ".join(offset.text for offset in offsets)
    if prediction.layout.predictors[own].link != "log":
        return ones, f"{label}, with each row's own offset({text})"
    logged = re.fullmatch(r"log\(([^()]*)\)", text)
    unit = f"per unit of {logged[1]}" if logged else f"/ exp({text})"
    return np.exp(averages.design.total(offsets)), f"{label} {unit}"


def _observed(averages: Averages) -> Observed | None:
    """The rows that have a response, if the table has that and it is what is predicted."""
    prediction, table = averages.prediction, averages.design.table
    columns = response_columns(prediction.response, prediction.family)
    if prediction.options.parameter or not all(column in table for column, _ in columns):
        return None
    design = prediction.design(table, [*columns, *averages.more])
    rows = np.searchsorted(averages.design.rows, design.rows)
    return rows, read_response(design, prediction.response, prediction.family)


def _points(
    averages: Averages, name: str, observed: Observed | None, exposure: np.ndarray
) -> pd.DataFrame | None:
    if observed is None:
        return None
    rows, response = observed
    seen, x = response.observation, averages.design.either(name)[rows]
    if levels := averages.levels(name):
        numbers = not isinstance(x, pd.Categorical)
        known = pd.Index([float(v) for v in levels] if numbers else levels)
        x = known.get_indexer(pd.Index(np.asarray(x)))
    with np.errstate(invalid="ignore"):
        y = response.values / (exposure[rows] if seen.trials is None else seen.trials)
    points = pd.DataFrame({"x": x, "y": y, "weight": 1.0 if seen.weights is None else seen.weights})
    points["censored"] = False if seen.censored is None else ~np.isnan(seen.censored[:, 0])
    return points.assign(cell=averages.codes[rows])


def _draw_curve(axes: Any, xs: np.ndarray, summary: np.ndarray, discrete: bool, color: str) -> None:
    mean, _, lower, upper = summary.T
    if discrete:
        axes.vlines(xs, lower, upper, color=color, linewidth=2, zorder=3)
        axes.plot(xs, mean, "o", markeredgecolor="black", zorder=4, color=color)
    else:
        axes.fill_between(xs, lower, upper, color=color, alpha=0.25, linewidth=0)
        axes.plot(xs, mean, zorder=3, color=color)


def _draw_data(
    axes: Any, points: pd.DataFrame, category: int | None, dodge: float, discrete: bool, color: str
) -> None:
    """Each row, with censored ones as crosses; or a category's share in each tenth of the rows."""
    look = {"color": color, "markersize": 3.5, "alpha": 0.35}
    if category is not None:
        bins = points.x if discrete else np.ceil(10 * points.x.rank(pct=True))
        parts = {"x": points.x, "y": points.y == category, "all": 1}
        sums = pd.DataFrame(parts).mul(points.weight, axis=0).groupby(bins).sum()
        axes.plot(sums.x / sums["all"] + dodge, sums.y / sums["all"], "x", **look | {"alpha": 0.9})
        return
    points = points.sample(min(len(points), SHOWN_POINTS), random_state=0)
    x = points.x + dodge + discrete * stream("jitter", 0).uniform(-0.08, 0.08, len(points))
    axes.plot(x[~points.censored], points.y[~points.censored], "o", markeredgewidth=0, **look)
    axes.plot(x[points.censored], points.y[points.censored], "+", **look | {"alpha": 0.8})


def groups(layout: Layout, draws: Draws, name: str | None, level: float) -> Plot:
    """A panel for each effect. Levels are in the order of their grouping's first effect."""
    names = list(dict.fromkeys(group.name for group in layout.groups))
    if not names:
        raise InputError("The formula has no grouping term, such as (1 | g).")
    if name is not None and name not in names:
        hint = nearest(str(name), names) or f" It has {', '.join(names)}."
        raise InputError(f"The fit has no grouping {name!r}.{hint}")
    chosen = [[g for g in layout.groups if g.name == own] for own in ([name] if name else names)]
    heights = [1 + 0.16 * min(len(terms[0].levels), LABELLED_LEVELS) for terms in chosen]
    widest = max(sum(len(term.effects) for term in terms) for terms in chosen)
    plot = figure(2.5 + 3 * min(widest, 4), sum(heights) + 0.4)
    parts = plot.subfigures(len(chosen), 1, squeeze=False, height_ratios=heights)[:, 0]
    low, high = interval(level)
    for part, terms in zip(parts, chosen, strict=True):
        effects = {e: n for t in terms for e, n in zip(t.effects, t.effect_names, strict=True)}
        bounds = [_quantiles(draws[n], (low, 0.5, high)) for n in effects.values()]
        order = np.argsort(bounds[0][1])
        rows = np.arange(len(order))
        panels = part.subplots(1, len(effects), sharey=True, squeeze=False)[0]
        for axes, label, (lower, median, upper) in zip(panels, effects, bounds, strict=True):
            axes.axvline(0, color="0.7", linewidth=0.8)
            axes.hlines(rows, lower[order], upper[order], linewidth=1)
            axes.plot(median[order], rows, "o", markersize=3)
            axes.set_xlabel(literal(label))
        ticks = np.unique(np.linspace(0, len(order) - 1, LABELLED_LEVELS).round().astype(int))
        labels = [literal(":".join(terms[0].levels[k])) for k in order[ticks]]
        panels[0].set_yticks(ticks, labels, fontsize=8)
        panels[0].set(ylabel=literal(terms[0].name), ylim=(-0.7, len(order) - 0.3))
    plot.suptitle(f"Deviations: median and {100 * level:g}% interval", fontsize=10)
    return plot


def _quantiles(effects: np.ndarray, shares: tuple[float, ...]) -> np.ndarray:
    """Each level's quantiles, a few levels at a time, since sorting copies the draws."""
    parts = np.array_split(effects, 1 + effects.size // CHUNK_CELLS, axis=-1)
    return np.hstack([np.quantile(part, shares, axis=(0, 1)) for part in parts if part.size])
