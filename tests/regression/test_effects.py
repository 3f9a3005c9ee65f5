"""Contrasts, marginal effects and their plots, against sums made by hand from the draws."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pullback as pb

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=150), "f": np.resize([*"abc"], 150)})
TABLE["g"], TABLE["flag"] = np.resize(["g1", "g2", "g3", "g4", "g5"], 150), RNG.random(150) < 0.5
TABLE["y"] = 1 * (RNG.random(150) < expit(TABLE.x + (TABLE.f == "b")))
TABLE["rating"] = np.digitize(TABLE.x + RNG.logistic(size=150), [-1, 1]) + 1
QUICK = {"chains": 1, "warmup": 150, "draws": 100, "progress": False}


@pytest.fixture(scope="module")
def fit():
    return pb.fit("y ~ x + f + flag + (1 | g)", TABLE, "bernoulli", **QUICK)


def described(draws):
    return [draws.mean(), draws.std(), *np.quantile(draws, [0.05, 0.95])]


def test_a_slope_is_the_average_derivative_on_the_responses_scale(fit):
    p, beta = fit.predict_draws(TABLE), fit.posterior.draws["x"].ravel()
    found = fit.marginal_effects()
    assert [key[1] for key in found.index] == ["slope", "b - a", "c - a", "True - False"]
    np.testing.assert_allclose(found.iloc[0], described(beta * (p * (1 - p)).mean(axis=1)), 1e-6)
    within = described(beta * (p * (1 - p))[:, TABLE.g == "g2"].mean(axis=1))
    np.testing.assert_allclose(
        fit.marginal_effects("x", by="g").loc["x", "slope", "g2"], within, 1e-6
    )


def test_a_missing_group_column_points_to_the_option(fit):
    with pytest.raises(pb.InputError, match=r"no column 'g'.*groups=False"):
        fit.predict(TABLE.drop(columns="g"))


def test_late_entry_leaves_a_contrast_alone_and_weights_are_needed():
    table = TABLE.assign(start=np.exp(TABLE.x), stop=np.exp(TABLE.x) + 1, w=1 + TABLE.flag)
    fit = pb.fit("Surv(start, stop, y) | weights(w) ~ flag", table, "exponential", **QUICK)
    expected = described(np.exp(fit.posterior.draws["flag"]))
    np.testing.assert_allclose(fit.contrasts("flag", ratio=True).iloc[0], expected)
    np.testing.assert_allclose(fit.contrasts("flag", None, TABLE[:1], ratio=True).iloc[0], expected)
    with pytest.raises(pb.InputError, match=r"no column 'w'.*weights"):
        fit.contrasts("flag", table=TABLE)


def test_a_contrast_sets_the_column_in_every_row(fit):
    def average(rows=TABLE, **values):
        return fit.predict_draws(rows.assign(**values)).mean(axis=1)

    pairs = fit.contrasts("f", pairwise=True).loc["f"]
    np.testing.assert_allclose(pairs.loc["c - b"], described(average(f="c") - average(f="b")))
    ratio = fit.contrasts("x", [0, 1.5], TABLE[:7], ratio=True).loc["x", "1.5 / 0"]
    np.testing.assert_allclose(
        ratio, described(average(TABLE[:7], x=1.5) / average(TABLE[:7], x=0))
    )
    assert fit.contrasts("x", np.float32([0.1, 0.3])).equals(fit.contrasts("x", [0.1, 0.3]))
    one_level = fit.contrasts("f", table=TABLE[TABLE.f == "c"], groups=False)
    assert one_level.index.get_level_values("contrast").tolist() == ["b - a", "c - a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("xx",), "Did you mean 'x'"),
        (("x",), "give the values"),
        (("x", ["a", "b"]), "is a number"),
        (("f", ["a", "z"]), "no level 'z'"),
        (("f", ["a"]), "two different"),
    ],
)
def test_a_contrast_that_means_nothing_is_refused(fit, arguments, message):
    with pytest.raises(pb.InputError, match=message):
        fit.contrasts(*arguments)


def test_plots_show_the_average_prediction_the_data_and_the_levels_names(fit):
    curve, points, _ = fit.plot_effect("x").axes[0].lines
    ends = [fit.predict(TABLE.assign(x=x))["mean"].mean() for x in (TABLE.x.min(), TABLE.x.max())]
    np.testing.assert_allclose(curve.get_ydata()[[0, -1]], ends)
    assert sorted(zip(*points.get_data(), strict=True)) == sorted(
        zip(TABLE.x, TABLE.y, strict=True)
    )
    quarters = [text.get_text() for text in fit.plot_effect("g", by="x").legends[0].get_texts()]
    assert len(quarters) == 4 and quarters[0].startswith(f"{TABLE.x.min():.5g} to ")
    medians = np.median(fit.posterior.draws["b(g:Intercept)"], axis=(0, 1))
    ticks = fit.plot_groups().axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == [f"g{k + 1}" for k in np.argsort(medians)]


@pytest.mark.slow
def test_an_ordinal_model_from_a_config_answers_on_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("ratings.csv", index=False)
    (tmp_path / "fit.toml").write_text(
        'task = "fit"\ndata.path = "ratings.csv"\nsampler = {chains = 1, draws = 100}\n'
        'model = {formula = "rating ~ x + f", family = "cumulative", link = "probit"}\n'
        '[[effects]]\nof = "x"\nby = "f"\n'
    )
    fit = pb.run("fit.toml", out="run").result
    expected = fit.marginal_effects("x", by="f")
    assert expected["mean"].groupby("f", observed=True).sum().abs().max() < 1e-8
    np.testing.assert_allclose(pd.read_csv("run/effects-1.csv")["mean"], expected["mean"])

    def rows(*words):
        return pd.DataFrame(json.loads(cli(*words, "--json").stdout)["rows"])

    found = rows("effects", "run", "x", "--value", "0", "--value", "1", "--plot", "x.png")
    np.testing.assert_allclose(found["mean"], fit.contrasts("x", [0, 1])["mean"])
    assert (tmp_path / "x.png").exists() and (tmp_path / "run/effects-1.png").exists()
    found = rows("predict", "run", "ratings.csv", "--level", "0.5", "--noise", "--draws", "y.npy")
    assert found.category[:4].tolist() == ["1", "2", "3", "1"]
    np.testing.assert_allclose(found.upper, fit.predict(TABLE, level=0.5).upper)
    np.testing.assert_array_equal(np.load("y.npy"), fit.predict_draws("ratings.csv", noise=True))


@pytest.mark.parametrize(
    ("grouping", "by"), [("(1 | g/f)", None), ("(f | g)", None), ("(1 | g:f)", "flag")]
)
def test_an_effect_that_varies_between_groups_has_its_coefficients_uncertainty(grouping, by):
    rng = np.random.default_rng(1)
    table = TABLE.assign(y=rng.normal(rng.normal(0, 3, 15)[np.arange(150) % 15]))[7:]
    fit = pb.fit(f"y ~ f + {grouping}", table, **QUICK)
    found = fit.contrasts("f", by=by).loc["f", "b - a"]
    expected = described(fit.posterior.draws["f[T.b]"])
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape))
    rows = table[table.g == "g2"]
    own = fit.predict_draws(rows.assign(f="b")) - fit.predict_draws(rows.assign(f="a"))
    found = fit.contrasts("f", by="g").loc["f", "b - a", "g2"]
    np.testing.assert_allclose(found, described(own.mean(axis=1)))


def from_the_prior(formula, table, family="gaussian"):
    return pb.fit(formula, table, family, sample_prior="only", **QUICK)


SKEWED = TABLE.assign(w=np.exp(6 * TABLE.x), n=np.arange(150) % 7)


@pytest.mark.parametrize(
    ("term", "name", "derivative"),
    [
        ("log(w)", "w", 1 / SKEWED.w),
        ("I((x - 1) * (x > 1))", "x", SKEWED.x > 1),
        ("I(n^3)", "n", 3 * SKEWED.n**2),
        ("x:floor(n / 2)", "x", SKEWED.n // 2),
    ],
)
def test_a_slope_is_exact_where_there_is_one(term, name, derivative):
    fit = from_the_prior(f"y ~ {term}", SKEWED)
    expected = fit.posterior.draws[fit.layout.coefficients[1]] * derivative.mean()
    np.testing.assert_allclose(fit.marginal_effects(name).iloc[0], described(expected), 1e-5)


@pytest.mark.parametrize(
    ("terms", "name", "message"),
    [
        ("floor(x / 2)", "x", r"floor\(x / 2\) makes the response jump"),
        ("I(x + 0.1 * (x > n))", "x", "jump"),
        ("x + offset(x %% 1)", "x", "jump"),
        ("x:I(x > 1)", "x", "jump"),
        ("a * n^h; a + h ~ 1; nl = TRUE", "n", "no slope at some values of n"),
        ("X + I(x^2)", "x", "spells one column as X and x"),
        ("sqrt(n)", "n", r"row 0: sqrt\(n\) has no slope where n is 0"),
    ],
)
def test_a_slope_through_a_step_is_refused_by_name(terms, name, message):
    with pytest.raises(pb.InputError, match=message):
        from_the_prior(f"y ~ {terms}", SKEWED).marginal_effects(name)


def test_the_fitted_rows_decide_between_a_slope_and_a_contrast():
    table = TABLE.assign(treated=1 * TABLE.flag, g=TABLE.g.mask(TABLE.x > 1))
    fit = from_the_prior("y ~ x + treated + I(f == 'b') + (1 | g)", table, "bernoulli")
    kept = table.dropna()
    rows = kept[kept.flag & (kept.f == "a")][:2]
    found = fit.marginal_effects(table=rows)
    assert [key[1] for key in found.index] == ["slope", "1 - 0", "b - a", "c - a"]
    gain = fit.predict_draws(rows) - fit.predict_draws(rows.assign(treated=0))
    np.testing.assert_allclose(found.iloc[1], described(gain.mean(axis=1)))
    fitted, given = (fit.marginal_effects(table=own, groups=False) for own in (None, kept))
    np.testing.assert_allclose(fitted, given)


def test_a_rate_model_plots_rates_under_the_levels_own_labels():
    table = TABLE.assign(arm=np.resize(["_other", "a"], 150), years=np.resize([100, 1000], 150))
    table["deaths"] = np.random.default_rng(0).poisson(0.05 * table.years)
    fit = pb.fit("deaths ~ x + arm + offset(log(years))", table, "poisson", **QUICK)
    plot = fit.plot_effect("x", by="arm")
    assert [text.get_text() for text in plot.legends[0].get_texts()] == ["_other", "a"]
    assert plot.axes[0].get_ylabel() == "deaths per unit of years"
    heights = [np.mean(line.get_ydata()) for line in plot.axes[0].lines if len(line.get_ydata())]
    np.testing.assert_allclose(heights, 0.05, rtol=0.2)


def test_a_survival_model_plots_its_curves_over_kaplan_meiers():
    rng = np.random.default_rng(0)
    life, end = rng.exponential(1 + 2 * TABLE.flag), rng.uniform(0, 6, 150)
    table = TABLE.assign(time=np.minimum(life, end).round(1) + 0.1, alive=life > end)
    fit = pb.fit("time | cens(alive) ~ flag", table, "exponential", **QUICK)
    curve, estimate = fit.plot_effect("flag").axes[0].lines[:2]
    rates = np.exp(-fit.posterior.draws["Intercept"].ravel())
    expected = np.exp(-np.outer(curve.get_xdata(), rates)).mean(axis=1)
    np.testing.assert_allclose(curve.get_ydata(), expected)
    own = table[~table.flag]
    km = stats.ecdf(stats.CensoredData.right_censored(own.time, own.alive)).sf
    np.testing.assert_allclose(estimate.get_ydata(), km.evaluate(estimate.get_xdata()))


def test_dates_are_compared_and_plotted_as_dates():
    table = TABLE.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(150), "D"))
    fit = from_the_prior("x ~ day", table)
    found = fit.contrasts("day", ["2024-02-01", "2024-03-01"]).loc["day", "2024-03-01 - 2024-02-01"]
    np.testing.assert_allclose(found, described(29 * fit.posterior.draws["day"]))
    assert "Mar" in [tick.get_text() for tick in fit.plot_effect("day").axes[0].get_xticklabels()]
    with pytest.raises(pb.InputError, match="day must hold dates"):
        fit.predict(pd.DataFrame({"day": [45000]}))


@pytest.mark.slow
def test_the_checks_plot_has_the_responses_own_categories():
    plot = pb.fit("rating ~ x", TABLE, "cumulative", **QUICK).check(progress=False).plot()
    assert [tick.get_text() for tick in plot.axes[0].get_xticklabels()] == ["1", "2", "3"]
