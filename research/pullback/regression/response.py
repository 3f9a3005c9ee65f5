"""A table's response and response terms, checked against the family, for fitted or new rows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pullback.data.tables.labels import as_text
from pullback.data.tables.table import DataTable
from pullback.errors import InputError
from pullback.regression.families.family import OUTCOMES, RANKS, Family, is_count
from pullback.regression.families.observation import Observation
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Expression, Role
from pullback.regression.formulas.response_terms import ResponseTerms

MAX_CATEGORIES = 50

_LEFT, _EXACT, _RIGHT, _INTERVAL = -1, 0, 1, 2
_CENSORING = {"left": _LEFT, "none": _EXACT, "right": _RIGHT, "interval": _INTERVAL}


@dataclass(frozen=True)
class ResponseData:
    """Each row's response. One with labels has them in `categories`, and codes as `values`."""

    values: np.ndarray
    observation: Observation
    categories: list[str]
    notes: list[str]


def response_columns(terms: ResponseTerms, family: Family) -> list[tuple[str, Role]]:
    """The columns that the left of a formula reads.

    Those that must be numbers are read as such first, so that an error names the cell at fault.
    """
    fields = ["failures", "weights", "se", "trials", "lb", "ub"]
    if not family.has_categories and family.domain is not OUTCOMES:
        fields.insert(0, "value")
    numbers = [name for name, role in terms.columns(fields) if role == "any"]
    return [*((name, "numeric") for name in numbers), *terms.columns()]  # type: ignore[list-item]


def read_response(design: Design, terms: ResponseTerms, family: Family) -> ResponseData:
    if terms.joint:
        columns = [design.vector(own, strict=True) for own in terms.joint]
        return ResponseData(np.column_stack(columns), Observation(), [], [])
    categories, notes = list[str](), list[str]()
    if family.has_categories or family.domain is OUTCOMES:
        values, categories, notes = _labelled(design, terms.value, family)
    else:
        values = design.vector(terms.value, strict=True)
    side = (
        (_events if terms.surv else _censoring)(design, terms)
        if terms.cens
        else np.zeros(len(design))
    )
    # An interval may start where the family's range does.
    inside = family.domain.holds(values) | (side == _INTERVAL) & (values == family.domain.bounds[0])
    _require(design, terms.value, values, inside, _need(family))
    if family.domain.discrete:
        values = np.round(values).astype(np.int64)

    seen = replace(known_terms(design, terms, family), trials=_trials(design, terms, values))
    if terms.weights:
        seen = replace(seen, weights=read_weights(design, terms.weights))
    if seen.truncated is not None:
        lower, upper = seen.truncated.T
        within = (values >= lower + family.domain.discrete) & (values <= upper)
        _require(design, terms.value, values, within, "which is outside the bounds of trunc()")
    if side.any():
        seen = replace(seen, censored=_intervals(design, terms, values, side, seen))
        counts = [(name, np.sum(side == code)) for name, code in _CENSORING.items() if code]
        listed = ", ".join(f"{count:,} {name}" for name, count in counts if count)
        notes.append(f"Censored rows, of {len(design):,}: {listed}.")
    return ResponseData(values, seen, categories, notes)


def known_terms(design: Design, terms: ResponseTerms, family: Family) -> Observation:
    """The terms that shape a new response: `se()` and `trunc()`."""
    se = truncated = None
    if terms.se:
        se = design.vector(terms.se, strict=True)
        usable = se >= 0 if terms.with_sigma else se > 0
        _require(design, terms.se, se, usable, "and a standard error must be above 0")
    if terms.lb or terms.ub:
        lower = design.vector(terms.lb, strict=True) if terms.lb else np.full(len(design), -np.inf)
        upper = design.vector(terms.ub, strict=True) if terms.ub else np.full(len(design), np.inf)
        if terms.ub:
            _require(design, terms.ub, upper, upper > lower, "which is not above the lower bound")
        if family.domain.discrete:
            lower, upper = np.ceil(lower) - 1, np.floor(upper)
        truncated = np.column_stack([lower, upper])
    return Observation(se=se, truncated=truncated)


def read_weights(design: Design, expression: Expression) -> np.ndarray:
    weights = design.vector(expression, strict=True)
    _require(design, expression, weights, weights >= 0, "and a weight cannot be negative")
    return weights


def without_weightless(table: DataTable, weights: Expression) -> DataTable:
    """A row of weight 0 stands for no rows, so it must set no range, level, knot or prior."""
    design = Design(table, weights.columns, {})
    is_zero = np.asarray(weights.evaluate(design.column, {})) == 0
    if is_zero.all() or not is_zero.any():
        return table
    note = f"Left out {is_zero.sum():,} of {len(table):,} rows, whose weight is 0."
    return table.without(design.rows[is_zero], note)


def counted(design: Design, expression: Expression, need: str) -> np.ndarray:
    """A variable that must be a count. `need` ends the message about a row where it is not."""
    values = design.vector(expression, strict=True)
    _require(design, expression, values, is_count(values), need)
    return np.round(values).astype(np.int64)


def _require(
    design: Design, expression: Expression, values: np.ndarray, good: np.ndarray, need: str
) -> None:
    if not good.all():
        row = good.argmin()
        raise InputError(f"{design.where(row)}: {expression.text} is {values[row]:.12g}, {need}")


def _need(family: Family) -> str:
    if family.domain is OUTCOMES:
        return (
            "not 0 or 1. For counts out of a total, write y | trials(n) or "
            "cbind(successes, failures), with the binomial family."
        )
    return f"and the {family.name} family needs {family.domain.description}"


def _trials(design: Design, terms: ResponseTerms, values: np.ndarray) -> np.ndarray | None:
    need = "and a count must be a whole number from 0"
    if terms.failures:
        return values + counted(design, terms.failures, need)
    if not terms.trials:
        return None
    trials = counted(design, terms.trials, need)
    _require(design, terms.value, values, values <= trials, f"more than {terms.trials.text}")
    return trials


def _labelled(
    design: Design, response: Expression, family: Family
) -> tuple[np.ndarray, list[str], list[str]]:
    """A response with labels as codes, with the categories that they stand for, and notes."""
    labels, text = design.values(response, strict=True), response.text
    if not isinstance(labels, pd.Categorical):
        numbers = design.vector(response)
        if family.domain is OUTCOMES:
            return numbers, [], []
        need = f"and the {family.name} family needs labels or whole numbers"
        _require(design, response, numbers, numbers % 1 == 0, need)
        labels = pd.Categorical(numbers).rename_categories(as_text)
    elif family.domain is RANKS and "levels" not in (learnt := design.learnt(text)):
        learnt["levels"] = response.order_of(labels)
    labels = design.with_learnt_levels(response, labels)
    categories = list(labels.categories)
    most = 2 if family.domain is OUTCOMES else MAX_CATEGORIES
    if not 2 <= len(categories) <= most:
        raise InputError(
            f"The {family.name} family needs two{'' if most == 2 else f' to {most}'} outcomes, "
            f"and {text} has {len(categories):,}: {', '.join(map(repr, categories[:5]))}"
        )
    if family.domain is OUTCOMES:
        note = f"The model gives the probability that {text} is {categories[1]!r}."
    elif family.domain is RANKS:
        note = f"The order of {text} is {' < '.join(categories)}."
    else:
        note = f"The reference category of {text} is {categories[0]!r}."
    return labels.codes.astype(np.int64), categories, [note]


def _events(design: Design, terms: ResponseTerms) -> np.ndarray:
    """Each row's censoring, from an event as R's `Surv()` reads it."""
    assert terms.cens
    text, given = terms.cens.text, design.values(terms.cens, strict=True)
    if isinstance(given, pd.Categorical):
        raise InputError(
            f"formula: {text} holds labels, so Surv() cannot tell which is the event. Name it, as "
            f"in {text} == {given.categories[-1]!r}."
        )
    status = design.vector(terms.cens)
    if terms.surv == "interval":
        sides, first = [_RIGHT, _EXACT, _LEFT, _INTERVAL], 0
        need = "and Surv() takes 0 (right-censored), 1 (event), 2 (left-censored) or 3 (interval)"
    else:
        sides = [_LEFT if terms.surv == "left" else _RIGHT, _EXACT]
        # New rows keep the coding of the fitted ones, even if none of them has a 2.
        if "censored" not in (learnt := design.learnt(text)):
            # As in R, the rows that were dropped show the coding too.
            codes = Design(design.table, terms.cens.columns, {}).vector(terms.cens)
            learnt["censored"] = int(codes.max() == 2)
        first = learnt["censored"]
        need = (
            "and Surv() takes 0 and 1, 1 and 2, or FALSE and TRUE, the second for an event. If one "
            f"of several codes is the event, name it, as in {text} == {status.max():g}."
        )
    _require(design, terms.cens, status, np.isin(status - first, range(len(sides))), need)
    return np.array(sides)[(status - first).astype(int)]


def _censoring(design: Design, terms: ResponseTerms) -> np.ndarray:
    assert terms.cens
    text, given = terms.cens.text, design.values(terms.cens, strict=True)
    if isinstance(given, pd.Categorical):
        side = np.array([_CENSORING.get(c.lower(), np.nan) for c in given.categories])[given.codes]
    else:
        side = design.vector(terms.cens)
    if not (known := np.isin(side, list(_CENSORING.values()))).all():
        raise InputError(
            f"{design.where(known.argmin())}: {text} is {as_text(given[known.argmin()])!r}, and "
            "cens() takes left, none, right and interval, or -1, 0, 1 and 2"
        )
    column = terms.cens.columns[0][0] if terms.cens.columns else text
    advice = (
        f"If 2 marks an event, as in R's survival data, write Surv({terms.value.text}, {column})."
    )
    if text == f"1 - {column}":
        _require(design, terms.cens, side, side != _LEFT, f"which marks left censoring. {advice}")
    need = f"which marks an interval, so cens() needs its upper end as a second argument. {advice}"
    _require(design, terms.cens, side, (side != _INTERVAL) | bool(terms.cens_upper), need)
    return side


def _intervals(
    design: Design, terms: ResponseTerms, values: np.ndarray, side: np.ndarray, seen: Observation
) -> np.ndarray:
    least, most = (-np.inf, np.inf) if seen.truncated is None else seen.truncated.T
    lower, upper = np.where(side == _LEFT, least, values), np.where(side == _LEFT, values, most)
    if terms.cens_upper and (side == _INTERVAL).any():
        # Only the rows with an interval need a value.
        own = Design(design.table, terms.cens_upper.columns, {})
        ends = pd.Series(own.vector(terms.cens_upper), own.rows).reindex(design.rows).to_numpy()
        if values.dtype.kind == "i":
            ends = np.floor(ends)
        good = (side != _INTERVAL) | (ends > values)
        _require(design, terms.cens_upper, ends, good, f"which is not above {terms.value.text}")
        upper = np.where(side == _INTERVAL, np.minimum(ends, most), upper)
    need = "and its censoring leaves nothing within the bounds of trunc()"
    _require(design, terms.value, values, (side == _EXACT) | (lower < upper), need)
    return np.where((side == _EXACT)[:, None], np.nan, np.column_stack([lower, upper]))
