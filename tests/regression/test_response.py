"""What the left of a formula reads from a table, and what the fit says about the table."""

import numpy as np
import pandas as pd
import pytest

from pullback import InputError
from pullback.data.tables.table import read_table
from pullback.regression.families.table import FAMILIES
from pullback.regression.formulas.design import Design
from pullback.regression.parse import parse
from pullback.regression.response import read_response, response_columns

INF, EXACT = np.inf, [np.nan, np.nan]
TRIAL = pd.DataFrame({"t": [2.0, 3, 5], "end": [4.0, 6, 9], "dead": [1, 0, 1], "kind": [0, 2, 3]})
TRIAL = TRIAL.assign(status=TRIAL.dead + 1, flag=TRIAL.dead == 1, fate=["dead", "alive", "dead"])


def observation(left, table=TRIAL, state=None):
    terms, family = parse(f"{left} ~ 1").response, FAMILIES["weibull"]
    design = Design(
        read_table(table), response_columns(terms, family), {} if state is None else state
    )
    return read_response(design, terms, family).observation


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        *(
            (f"Surv(t, {e})", [EXACT, [3, INF], EXACT])
            for e in ("dead", "status", "flag", "fate == 'dead'")
        ),
        ("Surv(event = status, time = t) | weights(end)", [EXACT, [3, INF], EXACT]),
        ("Surv(t, dead, type = 'left')", [EXACT, [-INF, 3], EXACT]),
        ("Surv(t, end, status)", [EXACT, [6, INF], EXACT]),
        ('Surv(t, end, kind, type = "interval")', [[2, INF], [-INF, 3], [5, 9]]),
    ],
)
def test_surv_has_the_codings_of_r(left, expected):
    np.testing.assert_array_equal(observation(left).censored, expected)


def test_late_entry_truncates_and_new_rows_keep_the_coding():
    assert observation("Surv(t, end, dead)").truncated[:, 0].tolist() == [2, 3, 5]
    observation("Surv(t, status)", state=(state := {}))
    assert observation("Surv(t, status)", TRIAL[1:2], state).censored.tolist() == [[3, INF]]
    without_events = TRIAL.assign(t=[np.nan, 3, np.nan])
    assert observation("Surv(t, status)", without_events).censored.tolist() == [[3, INF]]


@pytest.mark.parametrize(
    ("left", "message"),
    [
        ("Surv(t, kind)", "row 1: kind is 2, and Surv"),
        ("Surv(t, fate)", "fate == 'dead'"),
        ("Surv(t, dead) | cens(dead)", "twice"),
        ("t | cens(1 - status)", r"left censoring.*Surv\(t, status\)"),
    ],
)
def test_a_doubtful_event_is_refused(left, message):
    with pytest.raises(InputError, match=message):
        observation(left)


def test_notes_say_what_became_of_missing_rows(tmp_path):
    (path := tmp_path / "r.csv").write_text("f,g,y\n1,a,1\n2,NA,2\nNA,a,3\nNA,b,\n1,b,5\n")
    design = Design(read_table(path), [("f", "factor"), ("g", "group"), ("y", "any")], {})
    assert design.notes() == [
        "Dropped 2 of 5 rows for a missing value: 2 in f, 1 in y.",
        "g has a group named NA; only an empty cell is missing.",
    ]


def test_a_date_is_a_predictor_in_days():
    table = read_table(pd.DataFrame({"day": ["2024-02-28", "2024-03-01", "2024-03-11"]}))
    terms = parse("y ~ 0 + day + I(day - as.Date('2024-03-01')) + I(1 * (day > '1 Mar 2024'))").mean
    design = Design(table, terms.columns(), {})
    assert design.matrix(terms.fixed)[1].T.tolist() == [
        [19781, 19783, 19793],
        [-2, 0, 10],
        [0, 0, 1],
    ]
    assert design.described()[0]["values"] == "2024-02-28 to 2024-03-11"
    assert "day is counted in days since 1970-01-01" in design.notes()[0]


@pytest.mark.parametrize(
    "day", [pd.to_datetime(["2024-03-01", "2024-03-02"]), ["1.3.24", "2.3.24"]]
)
def test_dates_are_equal_however_they_are_spelt(day):
    terms = parse("y ~ 0 + I(1 * (day == '2024-03-01')) + I(1 * (day %in% c('2024-03-02')))").mean
    design = Design(read_table(pd.DataFrame({"day": day})), terms.columns(), {})
    np.testing.assert_array_equal(design.matrix(terms.fixed)[1], np.eye(2))
