"""Smooths against their definition, and priors against the distributions that they name."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pullback as pb
from pullback.data.tables.table import read_table
from pullback.regression.build import Specification
from pullback.regression.prior_choice import compact

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.uniform(100, 106, 240), "w": RNG.normal(5, 3, 240)})
TABLE["f"], TABLE["g"] = np.resize([*"ab"], 240), np.resize([*"pqrstuv"], 240)
TABLE["mean"] = np.where(TABLE.f == "a", 30 * np.sin(TABLE.x), 5 * (TABLE.x - 100))
TABLE["y"] = RNG.normal(TABLE["mean"], 4)
TABLE["k"] = RNG.poisson(2, 240)
QUICK = {"chains": 2, "warmup": 300, "draws": 300, "progress": False}


def build(formula, priors=None, family="gaussian"):
    return Specification(formula, read_table(TABLE), family, priors)


def prior_draws(*args):
    problem = build(*args)
    draws = pb.sample_prior(pb.lower(problem.model), draws=3000)
    return {
        k: v[0] for k, v in problem.in_user_units({k: v[None] for k, v in draws.items()}).items()
    }


def test_each_level_learns_its_own_smoothness_and_a_saved_fit_keeps_the_curves(tmp_path):
    pb.fit("y ~ f + s(x, by=f)", TABLE, **QUICK).save(tmp_path)
    fit = pb.load(tmp_path)
    summary, found = fit.summary(), fit.predict(TABLE[::3], level=0.99)
    assert summary["mean"]["sds(s(x):f[a])"] > 5 * summary["mean"]["sds(s(x):f[b])"]
    assert summary["mean"]["s(x):f[b]"] == pytest.approx(5, abs=0.7)
    assert TABLE["mean"][::3].between(found.lower, found.upper).mean() > 0.9
    assert found.sd.median() < 1.1
    with pytest.warns(UserWarning, match=r"s\(x\):f is outside"):
        beyond = fit.predict(pd.DataFrame({"x": [107, 108, 109], "f": "a"}))
    assert beyond.extrapolated.all() and np.diff(beyond["mean"], 2) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("basis", ["tp", "cr"])
def test_the_weights_prior_penalises_the_squared_second_derivative(basis):
    x = np.linspace(0, 1, 3000) ** 1.5
    table = read_table(pd.DataFrame({"x": x, "y": np.sin(x)}))
    problem = Specification(f"y ~ s(x, k=7, bs='{basis}')", table, "gaussian", None)
    columns = problem.model.predictors["mu"].effects[0].basis
    np.testing.assert_allclose([columns.sum(axis=0), x @ columns], 0, atol=1e-7)
    curvature = np.gradient(np.gradient(columns, x, axis=0), x, axis=0)
    penalty = curvature.T * np.gradient(x) @ curvature
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(5), atol=0.02)


def test_priors_are_the_named_distributions_in_the_units_of_the_data():
    priors = {
        "x": "uniform(-2, 7)",
        "w": "normal(1, 2, ub=0.5)",
        "f": "constant(3)",
        "g": "laplace(1, 4)",
        "g[T.q]": "exponential(rate=3)",
        "sigma": "student_t(3, 2, 2.5)",
        "nu": "gamma(2, 1)",
        "sd(k)": "uniform(-5, 9)",
    }
    draws = prior_draws("y ~ x + w + f + g + (1 | k)", priors, "student")
    cut = lambda law, at: lambda v: 1 - law.sf(v) / law.sf(at)  # noqa: E731
    expected = {
        "x": stats.uniform(-2, 9).cdf,
        "w": stats.truncnorm(-np.inf, -0.25, 1, 2).cdf,
        "g[T.v]": stats.laplace(1, 4).cdf,
        "g[T.q]": stats.expon(0, 1 / 3).cdf,
        "sigma": cut(stats.t(3, 2, 2.5), 0),
        "nu": cut(stats.gamma(2), 1),
        "sd(k:Intercept)": stats.uniform(0, 9).cdf,
    }
    for name, cdf in expected.items():
        assert stats.kstest(draws[name], cdf).pvalue > 1e-3, name
    np.testing.assert_allclose(draws["f[T.b]"], 3)


def test_the_sampler_follows_a_cut_prior_where_the_data_say_nothing():
    table = TABLE[:4].assign(nothing=0)
    priors = {"sigma": "normal(1, 2)", "Intercept": "constant(0)"}
    fit = pb.fit("y | weights(nothing) ~ 1", table, priors=priors, target_accept=0.99)
    assert fit.priors["sigma"] == "normal(1, 2, lb=0)" and not fit.warnings
    law = stats.truncnorm(-0.5, np.inf, 1, 2)
    assert stats.kstest(fit.posterior.draws["sigma"].ravel()[::8], law.cdf).pvalue > 1e-3


def test_a_horseshoe_shrinks_the_null_coefficients_and_keeps_the_real_one():
    x = np.random.default_rng(0).normal(size=(50, 21))
    table = pd.DataFrame(x[:, :20]).add_prefix("x").assign(y=3 * x[:, 0] + x[:, 20])
    fit = pb.fit("y ~ .", table, priors={"coefficients": "horseshoe(par_ratio=0.1)"}, **QUICK)
    means = fit.summary()["mean"][1:21].to_numpy()
    plain = np.linalg.lstsq(x[:, :20], table.y)[0]
    assert means[0] == pytest.approx(3, abs=0.5)
    assert np.linalg.norm(means[1:]) < np.linalg.norm(plain[1:]) / 3


def test_another_parameter_has_its_own_names_and_classes_of_prior():
    priors = {"sd": "half_normal(7)", "sigma_sd": "half_normal(2)", "sigma_f": "normal(0, 3)"}
    layout = build("y ~ f + (1 | g); sigma ~ f + s(x) + (w | g)", priors).layout
    assert layout.parameters == [
        *(
            "Intercept",
            "f[T.b]",
            "sigma_Intercept",
            "sigma_f[T.b]",
            "sigma_s(x)",
            "sds(sigma_s(x))",
        ),
        *("sd(g:Intercept)", "sd(g:sigma_Intercept)", "sd(g:sigma_w)"),
        "cor(g:sigma_Intercept,sigma_w)",
    ]
    found = [layout.priors[k] for k in ("sd(g:Intercept)", "sd(g:sigma_w)", "sigma_f[T.b]")]
    assert found == list(priors.values())
    assert build(layout.formula, layout.priors).layout.priors == layout.priors


def test_a_factor_named_as_a_parameter_does_not_take_its_prior():
    priors = {"shape": "gamma(2, 1)", "`shape`": "normal(0, 3)"}
    table = read_table(TABLE.assign(shape=TABLE.f))
    found = Specification("k ~ shape", table, "negative_binomial", priors).layout.priors
    assert [found["shape"], found["shape[T.b]"]] == list(priors.values())


def test_the_columns_of_a_long_term_print_their_priors_on_one_line():
    layout = build("y ~ f + g", {"g": "normal(0, 2)", "g[T.q]": "cauchy(0, 1)"}).layout
    lines = compact(layout.priors, layout.predictors["mu"].terms)
    assert list(lines) == ["Intercept", "f[T.b]", "g[T.q]", "g, 5 columns", "sigma"]
    assert lines["g, 5 columns"] == "normal(0, 2)"
    spread = {f"g{k}": f"normal(0, {k})" for k in range(1, 6)}
    assert compact(spread, dict.fromkeys(spread, "g")) == {"g, 5 columns": "normal(0, 1 to 5)"}


@pytest.mark.parametrize(
    ("formula", "family", "priors", "message"),
    [
        (
            "y ~ x",
            "gamma",
            None,
            r"row \d+: y is -[\d.]+, and the gamma family needs a number above",
        ),
        ("k ~ x", "beta", None, "strictly between 0 and 1"),
        ("y ~ x", "hurdle_lognormal", None, "a number from 0"),
        ("x ~ w", "cumulative", None, "labels or whole numbers"),
        ("g ~ w", "cumulative", None, r"factor\(g, levels=c\('p', 'q'"),
        ("k ~ 0 + w", "cumulative", None, "thresholds"),
        ("k ~ x", "beta_binomial", None, "needs the trials"),
        ("k | trials(3) ~ x", "binomial", None, r"row \d+: k is \d, more than 3"),
        ("k ~ x", "poisson(probit)", None, "Its links are log"),
        ("y | weights(y) ~ x", "gaussian", None, "cannot be negative"),
        ("y | se(k) ~ x", "gaussian", None, "k is 0, and a standard error"),
        ("y | se(x) ~ w; sigma ~ w", "gaussian", None, "sigma=TRUE"),
        ("y | cens(f) ~ x", "gaussian", None, "row 0: f is 'a', and cens"),
        ("y | cens(1 + (k > 1)) ~ x", "gaussian", None, "R's survival data"),
        ("y | cens(2, w) ~ x", "gaussian", None, "not above y"),
        ("k | cens(k > 1) ~ x", "hurdle_poisson", None, "not supported for hurdle_poisson"),
        ("k | trunc(lb=1) ~ x", "poisson", None, "k is 0, which is outside"),
        ("y ~ x", "gaussian", {"sigma": "uniform(-2, -1)"}, "no mass"),
        ("y ~ x", "gaussian", {"sigma": "constant(0)"}, "no mass"),
        ("y ~ x", "gaussian", {"x": "uniform(2, 1)"}, "below the upper"),
        ("y ~ x", "gaussian", {"sigma": "horseshoe()"}, "cannot be horseshoe"),
        ("y ~ x; sigma ~ x", "gaussian", {"sigma": "exponential(1)"}, "no parameter 'sigma'"),
    ],
)
def test_what_does_not_suit_is_refused_with_its_row_and_value(formula, family, priors, message):
    with pytest.raises(pb.InputError, match=message):
        build(formula, priors, family)
