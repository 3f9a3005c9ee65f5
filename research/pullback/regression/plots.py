"""Plots of a fit: a predictor's effect over the data, and the groups' effects."""

import copy
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.posterior.draws import interval
from pullback.data.tables.labels import as_text
from pullback.display.figures import Plot, figure, literal
from pullback.errors import InputError, nearest
from pullback.regression.effects import Averages
from pullback.regression.layout import Layout
from pullback.regression.linear import Draws
from pullback.regression.predict import CHUNK_CELLS, described
from pullback.regression.response import read_response, response_columns

GRID = 60
AVERAGED_ROWS, DRAWS = 300, 1000  # for each curve
SHOWN_POINTS = 3000
MOST_CURVES, MOST_PANELS = 10, 12
LABELLED_LEVELS = 100


def effect(averages: Averages, name: str, level: float) -> Plot:
    """The average prediction over a column's range, with a curve for each `by` group.

    For a response in categories, each category gets a curve and each group a panel.
    """
    name, prediction = averages.named(name), averages.prediction
    if (several := prediction.layout.responses) and not prediction.options.parameter:
        raise InputError(f"A plot shows one response. Name it, as in parameter={several[0]!r}.")
    categories, cells = prediction.categories, [", ".join(cell) for cell in averages.cells]
    if len(cells) > (most := MOST_PANELS if categories else MOST_CURVES):
        raise InputError(f"by gives {len(cells):,} groups, and a plot takes at most {most}.")
    levels, values = averages.levels(name), averages.design.either(name)
    grid = levels or np.linspace(values.min(), values.max(), GRID).tolist()
    summary = _curves(averages, name, grid, level)
    xs = np.arange(len(grid)) if levels else np.array(grid)

    columns = min(3, len(cells)) if categories else 1
    rows = -(-len(cells) // columns) if categories else 1
    plot = figure(4 + 3 * columns, 1.2 + 3 * rows)
    panels = plot.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    labels = categories or cells
    dodge = (np.arange(len(labels)) - (len(labels) - 1) / 2) * 0.6 / len(labels) * bool(levels)
    points = _points(averages, name, levels)
    for cell in range(len(cells)):
        axes = panels[cell if categories else 0]
        for k in range(len(categories)) if categories else [cell]:
            own = summary[:, cell, k] if categories else summary[:, cell]
            style = {"color": f"C{k % 10}", "label": literal(labels[k])}
            _draw_curve(axes, xs + dodge[k], own, bool(levels), style)
            if points is not None:
                mine = points[points.cell == cell]
                _draw_data(axes, mine, k if categories else None, dodge[k], bool(levels), style)
        if levels:
            long = sum(len(as_text(value)) for value in levels) > 50
            axes.set_xticks(xs, [literal(as_text(v)) for v in levels], rotation=90 * long)
        axes.set_xlabel(literal(name))
        if categories and averages.by:
            axes.set_title(literal(f"{', '.join(averages.by)} = {cells[cell]}"), fontsize=9)
    for axes in panels[len(cells) :]:
        axes.remove()
    response = prediction.response.value
    response_name = response.columns[0][0] if response.is_label else response.text
    panels[0].set_ylabel(literal(_quantity(averages, response_name)))
    if len(labels) > 1:
        title = literal(response_name if categories else ", ".join(averages.by))
        plot.legend(*panels[0].get_legend_handles_labels(), title=title, loc="outside right center")
    plot.suptitle(f"Average prediction, with its {100 * level:g}% interval", fontsize=10)
    return plot


def _curves(averages: Averages, name: str, grid: list[Any], level: float) -> np.ndarray:
    """The curves' summaries as (grid, cells, ..., 4), from a sample of the rows and draws."""
    cells = (np.flatnonzero(averages.codes == k) for k in range(len(averages.cells)))
    rng = np.random.default_rng(0)
    rows = np.sort(np.concatenate([rng.permutation(own)[:AVERAGED_ROWS] for own in cells]))
    fewer = copy.copy(averages)
    fewer.prediction = averages.prediction.thinned(DRAWS)
    means = (fewer.at(name, value, rows, warn=False) for value in grid)
    return np.array([described(mean, mean, level) for mean in means])


def _quantity(averages: Averages, response: str) -> str:
    prediction = averages.prediction
    if prediction.categories:
        return "probability"
    if prediction.layout.categories:
        response = f"P({response} = {prediction.layout.categories[1]})"
    elif prediction.response.trials or prediction.response.failures:
        response = f"{response} per trial"
    return prediction.options.parameter or response


def _points(averages: Averages, name: str, levels: list[Any] | None) -> pd.DataFrame | None:
    """The rows' responses, if the table has them and they are what is predicted."""
    prediction, table = averages.prediction, averages.design.table
    columns = response_columns(prediction.response, prediction.family)
    if prediction.options.parameter or not all(column in table for column, _ in columns):
        return None
    design = prediction.design(table, [*columns, *((by, "group") for by in averages.by)])
    response = read_response(design, prediction.response, prediction.family)
    seen, x = response.observation, design.either(name)
    if levels:
        numbers = not isinstance(x, pd.Categorical)
        known = pd.Index([float(v) for v in levels] if numbers else levels)
        x = known.get_indexer(pd.Index(np.asarray(x)))
    with np.errstate(invalid="ignore"):
        y = response.values if seen.trials is None else response.values / seen.trials
    points = pd.DataFrame({"x": x, "y": y, "weight": 1.0 if seen.weights is None else seen.weights})
    points["censored"] = False if seen.censored is None else ~np.isnan(seen.censored[:, 0])
    return points.assign(cell=averages.codes[np.searchsorted(averages.design.rows, design.rows)])


def _draw_curve(axes: Any, xs: np.ndarray, summary: np.ndarray, discrete: bool, style: Any) -> None:
    mean, _, lower, upper = summary.T
    if discrete:
        axes.vlines(xs, lower, upper, color=style["color"], linewidth=2, zorder=3)
        axes.plot(xs, mean, "o", markeredgecolor="black", zorder=4, **style)
    else:
        axes.fill_between(xs, lower, upper, color=style["color"], alpha=0.25, linewidth=0)
        axes.plot(xs, mean, zorder=3, **style)


def _draw_data(
    axes: Any, points: pd.DataFrame, category: int | None, dodge: float, discrete: bool, style: Any
) -> None:
    """Each row, with censored ones as crosses; or a category's share in each tenth of the rows."""
    look = {"color": style["color"], "markersize": 3.5, "alpha": 0.35}
    if category is not None:
        bins = points.x if discrete else np.ceil(10 * points.x.rank(pct=True))
        parts = {"x": points.x, "y": points.y == category, "all": 1}
        sums = pd.DataFrame(parts).mul(points.weight, axis=0).groupby(bins).sum()
        axes.plot(sums.x / sums["all"] + dodge, sums.y / sums["all"], "x", **look | {"alpha": 0.9})
        return
    points = points.sample(min(len(points), SHOWN_POINTS), random_state=0)
    x = points.x + dodge + discrete * np.random.default_rng(0).uniform(-0.08, 0.08, len(points))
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
        rows, panels = (
            np.arange(len(order)),
            part.subplots(1, len(effects), sharey=True, squeeze=False)[0],
        )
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
