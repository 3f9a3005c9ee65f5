"""Contrasts, marginal effects and their plots, against sums made by hand from the draws."""

import json

import numpy as np
import pandas as pd
import pytest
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


def test_a_contrast_sets_the_column_in_every_row(fit):
    def average(rows=TABLE, **values):
        return fit.predict_draws(rows.assign(**values)).mean(axis=1)

    pairs = fit.contrasts("f", pairwise=True).loc["f"]
    np.testing.assert_allclose(pairs.loc["c - b"], described(average(f="c") - average(f="b")))
    ratio = fit.contrasts("x", [0, 1.5], TABLE[:7], ratio=True).loc["x", "1.5 / 0"]
    np.testing.assert_allclose(
        ratio, described(average(TABLE[:7], x=1.5) / average(TABLE[:7], x=0))
    )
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
