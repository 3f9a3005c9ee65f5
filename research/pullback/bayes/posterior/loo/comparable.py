"""Whether two estimates of elpd score the same events, with the same weights and measure."""

import dataclasses

import numpy as np

from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.bayes.posterior.loo.events import Events

# A normal density below this has an sd over 0.57, and sums to 1 ± 0.004 over the whole numbers.
MOST_DENSITY = 0.7
# Where a density ends, its sum is not 1: each value next to the end moves elpd by up to about 0.5.
MOST_AT_ENDS = 2
FEWEST_RECODED = 5  # fewer values could differ by a constant through chance

_COLUMNS = ("rows", "lower", "upper", "weights", "trials", "has_mass", "least", "most")


def mismatch(one: Elpd, other: Elpd) -> str | None:
    """Why they cannot be ranked, if they cannot."""
    a, b = _joined(one), _joined(other)
    sizes = [0 if each is None else len(each.rows) for each in (a, b)]
    if (counts := (len(one.names), len(other.names)))[0] != counts[1]:
        if a and b and np.array_equal(np.sort(a.values), np.sort(b.values)):
            return (
                f"they divide the same values into {counts[0]:,} and {counts[1]:,} observations, "
                "so they hold out different things. Give both the same event dimensions."
            )
        return (
            f"they were fitted to different data, of {counts[0]:,} and {counts[1]:,} observations. "
            "If one dropped rows with missing values, drop them for both."
        )
    if len(one.dropped) == len(other.dropped) and one.dropped != other.dropped:
        return "they dropped different rows of the table. Drop those with missing values for both."
    if not hides_data(one) and not hides_data(other):
        if sizes[0] != sizes[1]:
            return f"they were fitted to different data, of {sizes[0]:,} and {sizes[1]:,} values."
        assert a and b
        if cause := _other_events(one, other, *map(_as_counts, _in_one_order(a, b))):
            return cause
    if one.method != other.method or not np.array_equal(np.array(one.folds), np.array(other.folds)):
        return (
            f"they hold out different rows ({one.method} and {other.method}). Use loo() for both, "
            "or kfold() with the same folds, groups and seed."
        )
    if one.size != other.size:
        return "only one takes the weights as counts of observations. Fit a row for each of them."
    return None


def aligned(estimate: Elpd, model: Elpd) -> Elpd:
    """With its sites in the order of the `model`'s, if they have the same names and need that."""
    ours, theirs = list(estimate.events), list(model.events)
    is_reordered = ours != theirs and set(ours) == set(theirs)
    if not is_reordered or hides_data(estimate) or not mismatch(model, estimate):
        return estimate
    events = {name: estimate.events[name] for name in model.events}
    order = np.concatenate([np.unique(own.rows) for own in events.values()])
    rows = np.argsort(order)
    return dataclasses.replace(
        estimate,
        names=[estimate.names[row] for row in order],
        events={name: dataclasses.replace(e, rows=rows[e.rows]) for name, e in events.items()},
        **{name: v[order] for name, v in vars(estimate).items() if isinstance(v, np.ndarray)},
    )


def hides_data(estimate: Elpd) -> bool:
    """Whether some of its observations are terms of a factor, whose data cannot be seen."""
    events = _joined(estimate)
    return events is None or len(np.unique(events.rows)) < len(estimate.names)


def densities(estimate: Elpd) -> int:
    """How many of its values are scored by a density."""
    return sum(int(np.sum(~events.has_mass)) for events in estimate.events.values())


def _joined(estimate: Elpd) -> Events | None:
    """All the sites as one. `positions` tells them apart, but scalars made in a loop are alike."""
    if not (sites := list(estimate.events.values())):
        return None
    arrays = {name: np.concatenate([getattr(own, name) for own in sites]) for name in _COLUMNS}
    numbers = [np.full(len(own.rows), k if own.shape else -1) for k, own in enumerate(sites)]
    categorical = any(own.categorical for own in sites)
    return Events((), np.concatenate(numbers), **arrays, categorical=categorical, unlike=None)


def _in_one_order(a: Events, b: Events) -> tuple[Events, Events]:
    """Values that are held out together, as a row's several responses are, may be in any order."""
    one, other = (
        dataclasses.replace(own, **{name: getattr(own, name)[order] for name in _COLUMNS})
        for own, order in ((each, np.lexsort((each.values, each.rows))) for each in (a, b))
    )
    is_reordered = not _same(a.values, b.values).all() and _same(one.values, other.values).all()
    return (one, other) if is_reordered else (a, b)


def _as_counts(events: Events) -> Events:
    """Intervals that each surround one whole number are those numbers."""
    lower = np.where(np.isneginf(events.lower), events.least, events.lower)
    middle = np.where(np.isposinf(events.upper), events.most, events.upper) - 0.5
    if np.all(np.isfinite(middle)) and np.all((lower == middle - 0.5) & (middle % 1 == 0)):
        return dataclasses.replace(events, lower=middle, upper=middle)
    return events


def _other_events(one: Elpd, other: Elpd, a: Events, b: Events) -> str | None:
    def first(differs: np.ndarray) -> str:
        return one.names[a.rows[differs.argmax()]]

    if (differs := a.censored != b.censored).any():
        return (
            f"they differ in their censoring, first at {first(differs)}. One scores the "
            "probability of an interval where the other scores a value. Censor both alike."
        )
    sites = np.unique(np.column_stack([a.positions, b.positions]), axis=0, return_inverse=True)[1]
    parts = [sites.ravel() == number for number in range(sites.max() + 1)]
    for own in parts:
        unequal = own & ~(_same(a.lower, b.lower) & _same(a.upper, b.upper))
        if unequal.any() and not _is_recoded(a, b, own):
            return _other_data(a, b, own, first(unequal))
    if (differs := ~_same(a.weights, b.weights)).any():
        return (
            f"they weight the observations differently, first at {first(differs)}. elpd grows with "
            "the weights, whatever the model. Give both the same."
        )
    for estimate, own_events, others in ((one, a, b), (other, b, a)):
        for own in parts:
            dense = own & others.has_mass & ~own_events.has_mass
            if dense.any() and not _is_like_mass(estimate, own_events, own, dense):
                return (
                    f"one gives {first(dense)} a probability and the other a density, which can "
                    "stand for a probability only if it is spread over several whole numbers and "
                    "does not end next to the data. To round a continuous response y, write "
                    "I(y - 0.5) | cens(2, y + 0.5), and move any trunc() outwards by 0.5."
                )
    return None


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Even if one passed through float32. What is not known contradicts nothing."""
    with np.errstate(over="ignore"):
        rounded = (a.astype(np.float32) == b) | (a == b.astype(np.float32))
    return np.asarray(rounded | np.isclose(a, b, 1e-13, 0) | np.isnan(a) | np.isnan(b))


def _is_recoded(a: Events, b: Events, own: np.ndarray) -> bool:
    """Counts may be shifted or reversed, or be the failures. Categories may have any codes."""
    x, y = a.values[own], b.values[own]
    discrete = any(each.has_mass[own].all() for each in (a, b))
    if not discrete or a.censored[own].any() or len(x) < FEWEST_RECODED:
        return False
    if any(np.array_equal(x + y, each.trials[own]) for each in (a, b)):
        return True
    if not np.ptp(x - y) or not np.ptp(x + y):
        return True
    counts = {len(np.unique(each, axis=0)) for each in (x, y, np.column_stack([x, y]))}
    few = max(counts) == 2 or ((a.categorical or b.categorical) and max(counts) < len(x))
    return len(counts) == 1 and few


def _other_data(a: Events, b: Events, own: np.ndarray, place: str) -> str:
    x, y = a.values[own], b.values[own]
    if _same(x, y).all():
        return f"they differ in their censoring, first at {place}. Censor both alike."
    if _same(np.sort(x), np.sort(y)).all():
        return "they were fitted to different data: the same values, in another order of rows."
    steps = np.diff(y[np.lexsort((y, x))])
    if len(np.unique(x)) == len(np.unique(y)) > 2 and (steps.min() >= 0 or steps.max() <= 0):
        return (
            "they were fitted to different data: one response is a transformation of the other, "
            "and a density depends on the units. For a model of log(y), use the lognormal family."
        )
    return f"they were fitted to different data, first at {place}. Both need the same response."


def _is_like_mass(estimate: Elpd, events: Events, own: np.ndarray, dense: np.ndarray) -> bool:
    """Whether a density is all but the probability of the whole number at which it is taken."""
    values = events.values[own]
    steps = values - values.min()
    if np.any(values % 1) or steps.max() < 2 or np.gcd.reduce(steps.astype(np.int64)) != 1:
        return False
    dense = dense & (events.weights > 0)
    at_ends = np.minimum(events.values - events.least, events.most - events.values) <= 1
    if events.weights[dense & at_ends].sum() > MOST_AT_ENDS:
        return False
    rows, weights = events.rows[dense], events.weights[dense]
    each = estimate.in_sample[rows] / weights / np.bincount(events.rows)[rows]
    return bool(np.all(each <= np.log(MOST_DENSITY)))
