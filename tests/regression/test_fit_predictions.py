"""What a fit says of the table that it read, and of rows that its data do not determine."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pullback as pb
from pullback.regression.scaling import find_aliases

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

FORMAT_1 = Path(__file__).parents[1] / "fixtures/fits_format_1"
ROW = {"x": 5.0, "w": 1.0, "f": "a", "flag": False, "town": "ELY"}


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """Saved and loaded. No row has both f = b and the flag."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("fit")
    x = np.linspace(0, 10, 90)
    table = pd.DataFrame({"y": rng.normal(2 * x, 0.3), "x": x, "w": rng.integers(1, 5, 90)})
    table = table.assign(f=[*"aab"] * 30, flag=[False, True, False] * 30)
    table = table.assign(town=["ST IVES", "ELY"] * 45, y=table.y.mask(table.index == 7))
    table.to_csv(folder / "towns.csv", index=False, sep=";", decimal=",")
    formula = "y ~ . - x - w - town + f:flag + bs(x, df=4) + log(w) + (1 | town)"
    pb.fit(formula, folder / "towns.csv", chains=1, warmup=150, draws=100).save(folder)
    return pb.load(folder)


def with_second_row(fit, message, **changes):
    """Predict an ordinary row and a changed one. The first must come out as it does alone."""
    with warnings.catch_warnings(action="error"):
        alone = fit.predict(pd.DataFrame([ROW]))
    with pytest.warns(UserWarning, match=message):
        both = fit.predict(pd.DataFrame([ROW, ROW | changes]))
    assert list(alone) == ["mean", "sd", "lower", "upper"]
    pd.testing.assert_frame_equal(both.iloc[:1, :4], alone)
    return both["mean"][1], both.iloc[:, 4:].to_dict("list")


def test_a_misspelt_group_is_marked_and_its_spelling_offered(fit):
    message = "row 1: the fit has no town 'St Ives'.*Did you mean 'ST IVES'"
    mean, marks = with_second_row(fit, message, town="St Ives")
    assert marks == {"new_group": [0, 1]} and np.isfinite(mean)


def test_a_row_beyond_a_spline_is_extrapolated_and_marked(fit):
    mean, marks = with_second_row(fit, r"row 1: bs\(x, df=4\) is outside", x=10.01)
    assert marks == {"extrapolated": [0, 1]} and mean == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"f": "b", "flag": True}, r"effect of f\[T.b\]:flag"), ({"w": 0}, r"log\(w\) is not")],
)
def test_a_row_that_cannot_be_estimated_is_nan_and_marked(fit, changes, message):
    mean, marks = with_second_row(fit, message, **changes)
    assert marks == {"not_estimable": [0, 1]} and np.isnan(mean)


def test_marks_keep_their_place_beside_incomplete_rows(fit):
    with pytest.warns(UserWarning):
        found = fit.predict(pd.DataFrame([ROW | {"x": None}, ROW, ROW | {"town": "?"}], [*"abc"]))
    assert found.new_group.to_dict() == {"a": 0, "b": 0, "c": 1}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("origin", [0, 2000, 1e6])
def test_only_rows_outside_the_span_of_the_fitted_ones_break_an_alias(origin, intercept):
    a, b = np.random.default_rng(0).normal(size=(2, 80)) * np.repeat([1, 50], 40)
    a += origin
    columns = [np.ones(80), a, 1e-4 * b, a - 3 * b + 7, np.full(80, 0.1), np.zeros(80)]
    fitted, new = np.split(np.column_stack(columns), 2)
    for alias in find_aliases(fitted, [0, 1, 2], intercept):
        assert not alias.broken_by(new).any()
        assert alias.broken_by(new + np.eye(6)[alias.column] * (0.01 + 1e-5 * origin)).all()


def test_a_fit_shows_what_it_read(fit):
    columns = {row["column"]: (row["type"], row["values"]) for row in fit.to_dict()["columns"]}
    assert columns.pop("y")[0] == "number"
    assert columns == {
        "f": ("labels", "2 levels: a, b"),
        "flag": ("logical", "60 false, 29 true"),
        "x": ("number", "0 to 10"),
        "w": ("integer", "1 to 4"),
        "town": ("labels", "2 levels: ELY, ST IVES"),
    }
    assert "89 of 90" in repr(fit) and "60 false, 29 true" in repr(fit)


def test_a_guess_about_the_table_is_reported_by_the_fit_and_by_prediction(fit, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("x;w;f;flag;town\n5;1,250;a;FALSE;ELY\n6;2,500;a;FALSE;ELY\n7;3;a;TRUE;ELY\n")
    with pytest.warns(UserWarning, match="'1,250' is read as 1.25"):
        fit.predict(path)
    notes = pb.fit("x ~ w", path, chains=1, warmup=10, draws=10).to_dict()["notes"]
    assert "'1,250' is read as 1.25" in notes[0]


@pytest.mark.filterwarnings("ignore:This fit left out")
@pytest.mark.parametrize("name", ["logical", "terms", "bases"])
def test_a_fit_of_format_1_predicts_as_it_did_even_when_saved_again(name, tmp_path):
    expected = pd.DataFrame(json.loads((FORMAT_1 / "expected.json").read_text())[name])
    pb.load(FORMAT_1 / name).save(tmp_path)
    for folder in (FORMAT_1 / name, tmp_path):
        found = pb.load(folder).predict(FORMAT_1 / "new.csv")
        pd.testing.assert_frame_equal(found, expected, rtol=1e-10)


def test_a_fit_of_format_1_that_left_out_a_column_says_that_rows_go_unchecked():
    with pytest.warns(UserWarning, match=r"left out 2 \* x"):
        pb.load(FORMAT_1 / "bases").predict(FORMAT_1 / "new.csv")
