"""The predictors and groups of a site's values, against which its residuals are set.

A formula names them. In a NumPyro model they are the arrays with an entry for each value from which
the site's distribution is computed, so another outcome among the arguments is never taken for one.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.posterior.checks.replicates import Replicator
from pullback.bayes.posterior.fitted import Fitted

_MOST_COLUMNS, _MATCHED_ROWS = 200, 500

Predictors = dict[str, pd.Series]
"""Groups are categorical."""


def predictors_of(fitted: Fitted, replicator: Replicator, site: str) -> Predictors:
    """With an entry for each of the site's events. An axis of a site with several is a group."""
    events, model = replicator.events[site], fitted.model
    shape, found = events.shape, Predictors()
    if (known := fitted.predictors()) is not None:
        flat = np.unravel_index(events.positions, shape)[0]
        found = {name: pd.Series(own[flat]) for name, own in known.items() if len(own) == shape[0]}
    elif shape:
        sites, outcomes = [site], [events.values]
        if site in replicator.latent:  # It may absorb the effect of any site's predictors.
            sites = list(replicator.events)
            outcomes = [
                c for data in fitted.observed.values() for _, c in _columns("", data, shape)
            ]
        arrays = (array for name in sites for array in replicator.data_read(name))
        read = [c for array in arrays for _, c in _columns("", array, shape)]
        orders = [np.argsort(values, kind="stable") for values in outcomes]
        read = [column[events.positions] for column in read[:_MOST_COLUMNS]]
        read = [c for c in read if not any(_is_monotone(c[order]) for order in orders)]
        named = (c for name, array in _arrays(model) for c in _columns(name, array, shape))
        found = _named(read, {name: column[events.positions] for name, column in named})
    if sum(size > 1 for size in shape) > 1:
        places = zip(
            model.sites[site].plates, np.unravel_index(events.positions, shape), strict=False
        )
        for axis, (plate, place) in enumerate(places):
            found.setdefault(plate or f"axis {axis}", pd.Series(place, dtype="category"))
    return found


def _is_monotone(values: np.ndarray) -> bool:
    """In the order of the response, as a constant is, or the response itself."""
    steps = np.diff(values.astype(float))
    return not (np.any(steps > 0) and np.any(steps < 0))


def _arrays(model: TracedModel) -> Iterator[tuple[str, Any]]:
    """The function's arguments, closure and globals by name, and the columns of their tables."""
    function, (args, kwargs), known = model.as_lowered, model.given, dict[str, Any]()
    with contextlib.suppress(TypeError, ValueError):
        (bound := inspect.signature(function).bind_partial(*args, **kwargs)).apply_defaults()
        known |= bound.arguments
        outside = inspect.getclosurevars(function)
        known = known | {**outside.globals, **outside.nonlocals} | known
    for name, value in known.items():
        if isinstance(value, Mapping | pd.DataFrame):
            yield from ((str(key), value[key]) for key in list(value)[:_MOST_COLUMNS])
        else:
            yield name, value


def _columns(name: str, value: Any, shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
    """An array of the site's shape, or the columns of one with the same first axis, flat."""
    if not isinstance(value, np.ndarray | jax.Array | pd.Series):
        return
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        return
    if array.ndim == 2 and array.shape[1:] == shape != array.shape[:1]:
        array = array.T
    if array.shape == shape:
        yield name, array.ravel()
    elif array.shape[:1] == shape[:1] and array.ndim <= 2:
        for k, column in enumerate(array.reshape(len(array), -1).T[:_MOST_COLUMNS]):
            own = name if array.ndim == 1 else f"{name}[:, {k}]"
            yield own, np.repeat(column, math.prod(shape[1:]))


def _named(read: list[np.ndarray], named: Mapping[str, np.ndarray]) -> Predictors:
    """NumPy may have scaled or transformed an argument, so it is known by its ranks."""
    if not read:
        return {}
    names, some = list(named), slice(None, None, 1 + len(read[0]) // _MATCHED_ROWS)
    ranks = pd.DataFrame(np.column_stack([c[some] for c in (*named.values(), *read)])).rank()
    with np.errstate(all="ignore"):
        alike = np.abs(np.atleast_2d(np.corrcoef(ranks.fillna(0).T))) > 1 - 1e-9
    found, unnamed = Predictors(), Predictors()
    for k, column in enumerate(read, len(names)):
        if (first := int(alike[k].argmax()) if alike[k, k] else k) < len(names):
            found.setdefault(names[first], _series(column))
        elif first == k:
            unnamed[f"unnamed predictor {len(unnamed) + 1}"] = _series(column)
    return found | unnamed


def _series(column: np.ndarray) -> pd.Series:
    """Integers that count from 0 or 1 without a gap are taken to number groups."""
    is_index = column.dtype.kind in "iu" and 0 <= column.min() <= 1 and column.max() <= len(column)
    is_index = is_index and np.bincount(column)[1:].all()
    return pd.Series(column, dtype="category" if is_index else float)
