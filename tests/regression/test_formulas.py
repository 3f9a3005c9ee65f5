"""From a formula and a table to a model, without sampling it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from pullback import InputError
from pullback.data.tables.table import read_table
from pullback.regression.build import Specification
from pullback.regression.parse import parse


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(50, 4, 48),
            "x": rng.uniform(1, 3, 48),
            "w": rng.normal(size=48),
            "k": rng.integers(0, 6, 48),
            "n": np.full(48, 6),
            "f": np.tile(["lo", "mid", "hi"], 16),
            "a": np.repeat(["north", "south"], 24),
            "b": np.tile([1, 2], 24),
            "g": rng.permutation(np.arange(48) % 8),
        }
    )


def build(formula, table, family="gaussian", priors=None):
    return Specification(formula, read_table(table), family, priors)


CORRELATED = ["sd(g:Intercept)", "sd(g:x)", "cor(g:Intercept,x)"]


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("(1 + x | g)", CORRELATED),
        ("(x | g)", CORRELATED),
        ("(x | g) + (1 + x|g)", CORRELATED),
        ("(1 + x || g)", CORRELATED[:2]),
        ("(1 | g) + (0 + x | g)", CORRELATED[:2]),
        ("(f | gr(g, cor=FALSE))", ["sd(g:Intercept)", "sd(g:f[T.lo])", "sd(g:f[T.mid])"]),
        ("(x - 1 | g)", ["sd(g:x)"]),
        ("(1 | g) + (1 | a)", ["sd(g:Intercept)", "sd(a:Intercept)"]),
        ("(1 | a/b)", ["sd(a:Intercept)", "sd(a:b:Intercept)"]),
        ("(1 | a:b)", ["sd(a:b:Intercept)"]),
        ("(1 | a/b/f)", ["sd(a:Intercept)", "sd(a:b:Intercept)", "sd(a:b:f:Intercept)"]),
    ],
)
def test_grouping_terms_mean_what_they_mean_in_lme4(table, terms, names):
    layout = build(f"y ~ x + {terms}", table).layout
    assert layout.parameters == ["Intercept", "x", "sigma", *names]


def test_two_classes_in_each_of_two_schools_are_four(table):
    schools, classes = build("y ~ (1 | a/b)", table).model.predictors["mu"].groupings
    assert (schools.levels, classes.levels) == (2, 4)
    np.testing.assert_array_equal(classes.codes, table.groupby(["a", "b"]).ngroup())


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("f", ["Intercept", "f[T.lo]", "f[T.mid]"]),
        ("0 + f", ["f[hi]", "f[lo]", "f[mid]"]),
        (
            "C(f, Treatment('lo'))",
            ["Intercept", *(f"C(f, Treatment('lo'))[T.{v}]" for v in ("hi", "mid"))],
        ),
        ("C(b)", ["Intercept", "C(b)[T.2]"]),
        ("x * a", ["Intercept", "x", "a[T.south]", "x:a[T.south]"]),
        ("(x + w)^2 - w", ["Intercept", "x", "x:w"]),
        ("log(x) + offset(w)", ["Intercept", "log(x)"]),
        ("poly(x, 2)", ["Intercept", "poly(x, 2)[1]", "poly(x, 2)[2]"]),
    ],
)
def test_fixed_terms_are_coded_and_named(table, terms, names):
    assert list(build(f"y ~ {terms}", table).layout.coefficients) == names


def test_a_caret_is_a_power_and_predictors_are_standardised(table):
    column = build("y ~ I(2 + x^2)", table).model.predictors["mu"].design[:, 1]
    squares = table.x**2
    np.testing.assert_allclose(column, (squares - squares.mean()) / squares.std(ddof=0))


def test_a_redundant_column_is_left_out_and_named(table):
    problem = build("y ~ x + I(2 * x) + w", table)
    assert list(problem.layout.coefficients) == ["Intercept", "x", "w"]
    assert "I(2 * x)" in problem.notes[0]


def test_the_model_does_not_depend_on_the_units_of_the_data(table):
    formula = "y ~ x + (x | g)"
    moved = table.assign(y=1e6 * table.y + 1e9, x=table.x / 1e3)
    plain, other = (build(formula, own).model.predictors["mu"] for own in (table, moved))
    np.testing.assert_allclose(
        (moved.y - other.origin) / other.unit, (table.y - plain.origin) / plain.unit, atol=1e-9
    )
    np.testing.assert_allclose(other.groupings[0].design, plain.groupings[0].design)
    for one, two in zip(
        *([*m.coefficient_priors, *m.groupings[0].scale_priors] for m in (plain, other)),
        strict=True,
    ):
        assert two.arguments == pytest.approx(one.arguments)


def test_printed_priors_can_be_passed_back(table):
    first = build("y ~ x + (x | g)", table)
    again = build("y ~ x + (x | g)", table, priors=first.layout.priors)
    assert again.layout.priors == first.layout.priors
    assert list(first.layout.priors)[-1] == "cor(g)"


def test_rows_with_a_missing_value_in_a_used_column_are_dropped_and_counted(table):
    holed = table.assign(x=table.x.mask(table.index < 3), w=np.nan)
    problem = build("y ~ x + (1 | g)", holed)
    assert (problem.layout.rows, problem.layout.dropped) == (45, 3)
    assert "3 of 48" in problem.notes[0]


@pytest.mark.parametrize("terms", ["f", "(1 | f)", "f + (1 | f:g)"])
def test_labels_that_look_alike_are_pointed_out_once(table, terms):
    (note,) = build(f"y ~ {terms}", table.assign(f=table.f.mask(table.index == 0, "LO"))).notes
    assert "'LO' and 'lo'" in note


def test_group_ids_are_labels(tmp_path):
    path = tmp_path / "ids.csv"
    path.write_text("y,g\n1,NA\n2,007\n3,7\n5,NA\n4,007\n")
    assert build("y ~ (1 | g)", path).layout.groups[0].levels == [("007",), ("7",), ("NA",)]


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ log(x)", "x ~ y", "y ~ (x | g)"])
def test_text_in_a_numeric_column_is_named_with_its_line(tmp_path, formula):
    path = tmp_path / "typo.csv"
    path.write_text("y,x,g\n1,1,a\n2,2..5,b\n3,4,a\n")
    with pytest.raises(InputError, match=r"line 3: '2\.\.5' in column 'x'"):
        build(formula, path)


def test_twenty_thousand_groups_never_become_a_dense_matrix():
    rng, groups = np.random.default_rng(0), np.arange(60_000) % 20_000
    table = pd.DataFrame({"y": rng.normal(size=60_000), "x": rng.normal(size=60_000), "g": groups})
    tracemalloc.start()
    problem = build("y ~ x + (x | g)", table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert problem.model.predictors["mu"].groupings[0].levels == 20_000
    assert peak < 100e6
    with pytest.raises(InputError, match=r"as a grouping term"):
        build("y ~ C(g)", table)


@pytest.mark.parametrize(
    "code",
    [
        "open('ran', 'w')",
        "I(open('ran', 'w'))",
        "{open('ran', 'w')}",
        "__import__('pathlib').Path('ran').touch()",
        "np.save('ran', x)",
        "x.to_csv('ran')",
        "I(x.__class__)",
        "I([open('ran', 'w') for _ in x])",
        "I((lambda: open('ran', 'w'))())",
        "poly(x, degree=open('ran', 'w'))",
        "C(f, levels=open('ran', 'w'))",
        "C(f, open('ran', 'w'))",
        "offset(open('ran', 'w'))",
        "(open('ran', 'w') | g)",
        "(1 | open('ran', 'w'))",
    ],
)
def test_a_formula_cannot_run_python(table, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for formula in (f"y ~ {code}", f"{code} ~ x"):
        with pytest.raises(InputError):
            build(formula, table)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y x", {}, "response ~ terms"),
        ("y ~ (1 | g", {}, "brackets"),
        ("y ~ x | g", {}, "stands in parentheses"),
        ("y ~ x * (1 | g)", {}, "stands in parentheses"),
        ("y ~ 0", {"family": "poisson"}, "whole number"),
        ("y ~ xx", {}, "Did you mean 'x'"),
        ("y ~ logg(x)", {}, "Did you mean 'log'"),
        ("y ~ log(w)", {}, r"row \d+: log\(w\) is not a finite"),
        ("y ~ (1 | n)", {}, "one level"),
        ("y ~ C(n)", {}, "only the level"),
        ("n ~ x", {}, "same in every row"),
        ("y ~ " + "*".join(f"I(x + {k})" for k in range(30)), {}, "too many terms"),
        ("y ~ x", {"family": "poison"}, "Did you mean 'poisson'"),
        ("k ~ x", {"family": "bernoulli"}, "not 0 or 1"),
        ("f ~ x", {"family": "bernoulli"}, "two outcomes"),
        ("cbind(k, n - k) ~ x", {}, "binomial family"),
        ("cbind(k, 2 - k) ~ x", {"family": "binomial"}, r"row \d+: 2 - k is -"),
        ("y ~ x", {"priors": {"xx": "normal(0, 1)"}}, "Did you mean 'x'"),
        ("y ~ x", {"priors": {"x": "normal(0)"}}, r"normal\(loc, scale\)"),
        ("y ~ x", {"priors": {"x": "normal(0, -1)"}}, "positive"),
        ("y ~ x", {"priors": {"sigma": "lkj(1)"}}, "half_normal"),
    ],
)
def test_mistakes_are_named(table, formula, options, message):
    with pytest.raises(InputError, match=message):
        build(formula, table, **options)


def test_any_text_is_parsed_or_refused():
    pieces = [*"xg10+-*/:|()^,~ `'.", "||", "**", "log(", "C(", "offset(", "cbind(", "(1|g)"]
    rng, parsed = np.random.default_rng(0), 0
    for _ in range(1500):
        try:
            parse("y ~ " + "".join(rng.choice(pieces, rng.integers(1, 8))))
            parsed += 1
        except InputError:
            pass
    assert 20 < parsed < 1400
