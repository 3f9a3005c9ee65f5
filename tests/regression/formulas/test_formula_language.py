"""What a formula means. The expected values are those of R's `model.matrix`."""

import numpy as np
import pandas as pd
import pytest

from pullback import InputError
from pullback.data.tables.table import read_table
from pullback.regression.build import Specification
from pullback.regression.formulas.design import Design
from pullback.regression.parse import parse

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.normal(size=(48, 3)), columns=["y", "x", "w"]).assign(
    k=rng.integers(1, 8, 48), flag=rng.random(48) < 0.5, f=[*"ab"] * 24, g=[*"ppqq"] * 12
)
x, w, k, flag, f = (TABLE[name].to_numpy() for name in ("x", "w", "k", "flag", "f"))


def design(terms, source=TABLE):
    table = read_table(source)
    mean = parse(f"y ~ {terms}", table).mean
    return Design(table, mean.columns(), {}).matrix(mean.fixed)


def build(formula, source=TABLE, family="gaussian", priors=None):
    return Specification(formula, read_table(source), family, priors)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x > 0 & flag", (x > 0) & flag),
        ("x > 0 | w > 0 & flag", (x > 0) | ((w > 0) & flag)),
        ("flag & k == 2 + 1", flag & (k == 3)),
        ("!x > 0 & flag", (x <= 0) & flag),
        ("flag == FALSE", ~flag),
        ("flag == 'TRUE'", flag),
        ("'a' == f | k %in% c(1, 2)", (f == "a") | (k <= 2)),
        ("-x^2", -(x**2)),
        ("2^-k^2", 0.5 ** (k**2)),
        ("2 * k %% 3", 2 * (k % 3)),
        ("2 * k %/% 3L", 2 * (k // 3)),
        ("-k %% 3", -k % 3),
        ("2 * k % 3", 2 * k % 3),
        ("x > 0 & log(x) < 0", (x > 0) & (x < 1)),
        ("ifelse(f == 'a', log(k, 2), pi)", np.where(f == "a", np.log2(k), np.pi)),
        ("round(k / 2) + round(x, digits = 1)", np.round(k / 2) + np.round(x, 1)),
        ("stats::qlogis(as.numeric(k) / 8)", np.log(k / (8 - k))),
        ("(x - mean(x)) / sd(x)", (x - x.mean()) / x.std(ddof=1)),
    ],
)
def test_operators_have_the_precedence_of_r(expression, expected):
    np.testing.assert_allclose(design(f"I({expression})")[1][:, 1], expected)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("flag", "Intercept flag"),
        ("x * flag", "Intercept x flag x:flag"),
        ("0 + flag", "flag[False] flag[True]"),
        ("x:flag", "Intercept x:flag[False] x:flag[True]"),
        ("flag/x", "Intercept flag flag[False]:x flag[True]:x"),
        ("x:I(flag)", "Intercept x:I(flag)[False] x:I(flag)[True]"),
        ("x:abs(flag)", "Intercept x:abs(flag)"),
        ("(x - 1)", "x"),
        ("w + (0 + f)", "w f[a] f[b]"),
        ("(x + w - 1)^2", "x w x:w"),
        ("0 + x + (w + 1)", "Intercept x w"),
        ("0 + x - (w - 1)", "Intercept x"),
        ("-1 + x - 0", "Intercept x"),
        ("x %in% f", "Intercept f[a]:x f[b]:x"),
        ("(x + w)/k", "Intercept x w x:w:k"),
        ("x * w - w:x", "Intercept x w"),
        ("x:w + x:f", "Intercept x:w x:f[T.b]"),
        ("0 + x:f + x:g", "x:f[a] x:f[b] x:g[T.q]"),
        ("f:g", "Intercept g[T.q] f[T.b]:g[p] f[T.b]:g[q]"),
        ("as.factor(f)", "Intercept as.factor(f)[T.b]"),
        ("0 + Intercept + f", "Intercept f[T.b]"),
        ("relevel(f, 'b')", "Intercept relevel(f,_'b')[T.a]"),
        ("cut(k, 2)", "Intercept cut(k,_2)[T.(4,7.01]]"),
        ("0 + ordered(f)", "ordered(f)[a] ordered(f)[b]"),
        (
            "0 + interaction(f, g)",
            " ".join(f"interaction(f,_g)[{a}.{b}]" for b in "pq" for a in "ab"),
        ),
        ("0 + poly(x, 2, raw=TRUE)", "poly(x,_2,_raw=TRUE)[1] poly(x,_2,_raw=TRUE)[2]"),
        ("y + x", "Intercept x"),
        (".", "Intercept x w k flag f[T.b] g[T.q]"),
        ("(. - K - flag - f - g)^2", "Intercept x w x:w"),
    ],
)
def test_terms_expand_and_are_coded_as_in_r(terms, names):
    assert [name.replace(" ", "_") for name in design(terms)[0]] == names.split()


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(o >= 'mid')", [[0], [1], [1]]),
        ("I('mid' < o)", [[0], [0], [1]]),
        ("ifelse(o == 'mid', 'a', o)", [[0, 1], [0, 0], [1, 0]]),
        ("relevel(o, 2)", [[1, 0], [0, 0], [0, 1]]),
        ("relevel(factor(o, c('high', 'mid', 'low')), 3)", [[0, 0], [0, 1], [1, 0]]),
    ],
)
def test_new_labels_have_the_order_of_the_fitted_factor(term, expected):
    levels = ["low", "mid", "high"]
    table = TABLE.assign(o=pd.Categorical(levels * 16, levels, ordered=True))
    layout = build(f"y ~ {term}", table).layout
    mean = layout.parsed().mean
    for label, row in zip(levels, expected, strict=True):
        new = layout.design(read_table(pd.DataFrame({"o": [label]})), mean.columns())
        assert new.matrix(mean.fixed)[1].tolist() == [[1, *row]]


def test_a_cut_at_quantiles_has_groups_of_one_size():
    assert design("0 + cut(x, quantile(x))")[1].sum(axis=0).tolist() == [12] * 4
    assert design("0 + cut(x, quantile(x, c(0, 1/3, 1)))")[1].sum(axis=0).tolist() == [16, 32]
    steps = design("0 + cut(x, quantile(x, seq(0, 1, by=0.25)))")[1]
    assert steps.sum(axis=0).tolist() == [12] * 4


def test_new_dates_have_the_order_that_the_fitted_ones_showed():
    layout = build("y ~ day", TABLE.assign(day=["02/01/1970", "25/01/1970"] * 24)).layout
    new = layout.design(read_table(pd.DataFrame({"day": ["01/02/1970"]})), [("day", "any")])
    assert new.column("day", "any").tolist() == [31]


def test_a_comparison_and_a_files_true_and_false_are_logical_too(tmp_path):
    np.testing.assert_allclose(design("0 + x:I(w > 0)")[1].T, [x * (w <= 0), x * (w > 0)])
    TABLE.assign(flag=np.where(flag, "TRUE", "FALSE"), k=1 * flag).to_csv(tmp_path / "t.csv")
    np.testing.assert_allclose(design("0 + flag", tmp_path / "t.csv")[1].T, [~flag, flag])
    assert design("0 + k", tmp_path / "t.csv")[0] == ["k"]


def test_the_dot_leaves_out_what_the_response_uses_and_is_spelt_out():
    table = TABLE[["y", "k", "x", "g"]].rename(columns={"x": "body mass"})
    problem = build("I(Y / k) ~ . - g + (1 | as.factor(g))", table)
    assert problem.layout.parameters == ["Intercept", "body mass", "sigma", "sd(g:Intercept)"]
    assert problem.notes == ["The dot stands for body mass, g."]
    assert "predictor as well as a group" in build("y ~ . + (1 | g)", table).notes[1]


def test_new_rows_keep_what_the_functions_learnt_and_a_column_may_be_called_pi():
    terms, table = (
        "ns(x, 3) + cut(w, 3) + relevel(g, 'q') + I(pi * k - mean(k))",
        TABLE.assign(pi=w),
    )
    spec, expected = build(f"y ~ {terms}", table), design(terms, table)[1]
    mean = spec.layout.parsed().mean
    found = spec.layout.design(read_table(table[:2]), mean.columns()).matrix(mean.fixed)[1]
    np.testing.assert_allclose(found, expected[:2])
    np.testing.assert_allclose(expected[:, -1], w * k - k.mean())


def test_a_named_intercept_is_a_coefficient_whose_prior_applies_at_zero():
    spec = build("y ~ 0 + Intercept + k", priors={"b": "constant(2)"})
    mean = spec.model.predictors["mu"]
    beta = [prior.arguments[0] for prior in mean.coefficient_priors]
    np.testing.assert_allclose(mean.origin + mean.unit * mean.design @ beta, 2 + 2 * k)


def test_offsets_and_groups_count_once_wherever_they_are_added():
    mean = parse("y ~ (x + offset(w) + (1 | g)) + offset(w)").mean
    assert [offset.text for offset in mean.offsets] == ["w"]
    assert [term.columns for term in mean.groups] == [("g",)]


def test_a_sum_may_be_longer_than_the_stack():
    assert len(parse("y ~ " + "+".join(f"x{n}" for n in range(1900))).mean.fixed) == 1901


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ I(0 < x < 1)", "Join two comparisons"),
        ("y ~ I(flag && x > 0)", "write &"),
        ("y ~ I(flag || x > 0)", r"write \|"),
        ("y ~ I(log(x) > 0)", "not a finite number"),
        ("y ~ w + x > 0", "single term"),
        ("y ~ x:1", "no variable"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ x - offset(w)", "can only be added"),
        ("y ~ x - (1 | g)", "is added"),
        ("y ~ (1 | I(f == 'a'))", "groups must be columns"),
        ("y ~ C(k, contr.treatment(3))", "contrasts must be"),
        ("y ~ . - flagg", "Did you mean 'flag'"),
        ("y ~ bs(x, df=50):bs(w, df=50)", "fewer terms"),
        ("y ~ x; nu ~ w", "can have one for sigma"),
        ("y ~ x; sigma ~ w; sigma ~ x", "two formulas"),
        ("y ~ x; sigma = 1", "constant"),
        ("y ~ x, sigma ~ w", "unexpected ','"),
        ("y | mi() ~ x", r"response term mi\(\) is not supported"),
        ("y | weight(w) ~ x", "Did you mean 'weights'"),
        ("y | weights(w, scale=TRUE) ~ x", r"weights\(\) takes x"),
        ("y | trials(k) ~ x", "not supported for gaussian"),
        ("Surv(y, x, type='interval2') ~ x", r"Write Surv\(time, event\)"),
        ("y ~ relevel(f, 'c')", "no level 'c'"),
        ("y ~ relevel(f, 3)", "position, from 1 to 2"),
        ("y ~ I(f > 'a')", "f has no order"),
        ("y ~ cut(x, c(0, 1))", "not a finite number"),
        ("y ~ ifelse(flag, 'a', x)", "mixes labels"),
        ("y ~ I(min(x, 1))", "pmin"),
        ("y ~ s(x, k=2)", "from 3 to 100"),
        ("y ~ s(k, k=50)", "50 distinct values"),
        ("y ~ f * s(x)", "by=f"),
        ("y ~ x" + "^1" * 3000, "too many operators"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_not_understood_is_refused_by_name(formula, message):
    with pytest.raises(InputError, match=message):
        build(formula)


@pytest.mark.parametrize(
    ("formula", "options", "offer"),
    [
        ("k ~ x", {"family": "posison"}, "poisson"),
        ("k ~ x", {"family": "com_poisson"}, None),
        ("k ~ x", {"family": "hurdle_weibull"}, None),
        ("cbind(k, k) ~ x", {"family": "poison"}, None),
        ("y ~ sqr(k)", {}, "sqrt"),
        ("y ~ pspline(x, 3)", {}, None),
        ("y ~ asin(x)", {}, None),
        ("y ~ logit(x)", {}, None),
        ("y ~ log(pol(x))", {}, None),
        ("y ~ x", {"priors": {"x": "norml(0, 1)"}}, "normal"),
        ("y ~ x", {"priors": {"Intercept": "gama(1, 1)"}}, None),
        ("y ~ x", {"priors": {"x": "skew_normal(0, 1, 1)"}}, None),
        ("y ~ x", {"priors": {"sigm": "half_normal(1)"}}, "sigma"),
        ("y ~ x", {"priors": {"sigm": "lkj(1)"}}, None),
    ],
)
def test_a_suggestion_is_only_a_respelling_that_would_be_accepted(formula, options, offer):
    with pytest.raises(InputError) as caught:
        build(formula, **options)
    assert f"mean {offer!r}?" in str(caught.value) if offer else "you mean" not in str(caught.value)
