"""Which axes of a model's sites run over the levels of a table's label columns.

Equal length proves nothing: three coefficients are not three regions. So an axis counts if its
plate is named after the column, or if moving its elements moves just those levels' rows.
"""

from collections.abc import Mapping

import numpy as np

from pullback.bayes.model.tracing.traced import Key
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.labels import Labels


def level_labels(fitted: Fitted, levels: Mapping[str, list[str]]) -> Labels:
    labels = Labels()
    sizes = {len(names) for names in levels.values()}
    if not any(sizes.intersection(draws.shape[2:]) for draws in fitted.draws.values()):
        return labels
    plates = {}
    for name, axis, column in _indexed(fitted, levels):
        site = fitted.model.sites[name]
        labels.add({name: [column if k == axis else None for k in range(len(site.shape))]})
        plates[site.plates[axis]] = column
    for name, site in fitted.model.sites.items():
        columns = [
            next((c for c in levels if len(levels[c]) == size and _is_of(plate, c, plates)), None)
            for plate, size in zip(site.plates, site.shape, strict=True)
        ]
        labels.add({name: columns})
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
    keys: list[Key] = [("term", name) for name in model.names("observed")]
    keys += [("value", name) for name in model.names("deterministic")]
    values, found = model.at(keys, points), []
    for row, (name, axis, column) in enumerate(trials, 1):
        moved = {key: v[row] != v[0] for key, v in values.items()}
        rows = np.asarray(codes[column]) % 2 == 1
        if any(kind == "term" and _only(m, rows) == [0] for (kind, _), m in moved.items()):
            odd_levels = np.arange(len(levels[column])) % 2 == 1
            found.append((name, axis, column))
            for (kind, other), changed in moved.items():
                if kind == "value":
                    found += [(other, k, column) for k in _only(changed, odd_levels)[:1]]
    return found


def _only(moved: np.ndarray, expected: np.ndarray) -> list[int]:
    """The axes along which something moved, and nothing but what was `expected` to."""
    return [
        axis
        for axis, size in enumerate(moved.shape)
        if size == len(expected) and moved.any() and not moved.compress(~expected, axis).any()
    ]
