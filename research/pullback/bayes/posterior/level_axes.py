"""Which axes of a model's sites run over its plates, or over the levels of a table's columns.

Equal length proves nothing: three coefficients are not three regions. So an axis is a column's if
its plate is named after the column, or if moving its elements moves just those levels' rows.
"""

import copy
from collections.abc import Mapping

import numpy as np

from pullback.bayes.posterior.deferred import shapes_of
from pullback.bayes.posterior.draws import Labels
from pullback.bayes.posterior.fitted import Fitted


def with_plates(labels: Labels, fitted: Fitted) -> Labels:
    """A copy in which an axis that has no name takes its plate's, or that of the plate's column."""
    labels, sites = copy.deepcopy(labels), fitted.model.sites
    columns = {
        plate: dim
        for name in labels.dims.keys() & sites.keys()
        for plate, dim in zip(sites[name].plates, labels.dims[name], strict=True)
        if plate and dim
    }
    for name, site in sites.items():
        labels.add(name, [columns.get(plate or "", plate) for plate in site.plates])
    return labels


def level_labels(fitted: Fitted, levels: Mapping[str, list[str]]) -> Labels:
    labels = Labels()
    sizes = {len(names) for names in levels.values()}
    if not any(map(sizes.intersection, shapes_of(fitted.draws).values())):
        return labels
    plates = {}
    for name, axis, column in _indexed(fitted, levels):
        site = fitted.model.sites[name]
        labels.add(name, [column if k == axis else None for k in range(len(site.shape))])
        plates[site.plates[axis]] = column
    for name, site in fitted.model.sites.items():
        columns = [
            next((c for c in levels if len(levels[c]) == size and _is_of(plate, c, plates)), None)
            for plate, size in zip(site.plates, site.shape, strict=True)
        ]
        labels.add(name, columns)
    used = {dim for dims in labels.dims.values() for dim in dims}
    labels.coords = {column: list(names) for column, names in levels.items() if column in used}
    return labels


def _is_of(plate: str | None, column: str, known: Mapping[str | None, str]) -> bool:
    spellings = (column, f"{column}s", f"{column[:-1]}ies")
    return plate is not None and (known.get(plate) == column or str(plate) in spellings)


def _indexed(fitted: Fitted, levels: Mapping[str, list[str]]) -> list[tuple[str, int, str]]:
    """(site, axis, column), by changing every other level's elements to those of another draw."""
    model, codes = fitted.model, fitted.density.kwargs
    latent = model.names("latent")
    if not set(latent) <= fitted.draws.keys():
        return []
    trials = [
        (name, axis, column)
        for name in latent
        for axis, size in enumerate(model.sites[name].shape)
        for column in levels
        if size == len(levels[column]) > 1 and column in codes
    ]
    points = {n: np.repeat(draws[:1], 1 + len(trials), 0) for n, draws in fitted.latent.items()}
    for row, (name, axis, _) in enumerate(trials, 1):
        odd = (slice(None),) * axis + (slice(1, None, 2),)
        points[name][row][odd] = fitted.latent[name][-1][odd]
    terms = model.at("term", model.names("observed"), points).values()
    values = model.at("value", model.names("deterministic"), points).items()
    found = []
    for row, (name, axis, column) in enumerate(trials, 1):
        rows, odd_levels = np.asarray(codes[column]) % 2, np.arange(len(levels[column])) % 2
        if any(_axes_where_only(v[row] != v[0], rows == 1) == [0] for v in terms):
            found.append((name, axis, column))
            for other, v in values:
                axes = _axes_where_only(v[row] != v[0], odd_levels == 1)
                found += [(other, k, column) for k in axes[:1]]
    return found


def _axes_where_only(moved: np.ndarray, expected: np.ndarray) -> list[int]:
    """The axes along which something moved, and nothing but what was `expected` to."""
    return [
        axis
        for axis, size in enumerate(moved.shape)
        if size == len(expected) and moved.any() and not moved.compress(~expected, axis).any()
    ]
