"""`fit` and `predict`, against least squares, simulated truth and lme4."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pullback as pb

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

FORMULA = "y ~ x + f + scale(w) + (1 + x | g)"
SD, CORRELATION, NOISE = np.array([3.0, 0.5]), 0.6, 2.0


@pytest.fixture(scope="module")
def truth():
    covariance = np.outer(SD, SD) * [[1, CORRELATION], [CORRELATION, 1]]
    return np.random.default_rng(1).multivariate_normal([0, 0], covariance, 40)


@pytest.fixture(scope="module")
def table(truth):
    rng, g = np.random.default_rng(0), np.arange(800) % 40
    x, w, f = rng.uniform(0, 10, 800), rng.normal(7, 3, 800), rng.choice(["a", "b", "c"], 800)
    mean = 100 + truth[g, 0] + (2 + truth[g, 1]) * x + 4 * (f == "c") + (w - w.mean()) / w.std()
    return pd.DataFrame(
        {"y": rng.normal(mean, NOISE), "x": x, "w": w, "f": f, "g": g, "mean": mean}
    )


@pytest.fixture(scope="module")
def fit(table):
    return pb.fit(FORMULA, table)


def assert_covers(summary, expected):
    assert list(summary.index) == list(expected)
    assert (abs(summary["mean"] - pd.Series(expected)) < 3.5 * summary.sd).all(), summary
    assert summary.r_hat.max() < 1.01


def test_parameters_are_recovered_in_the_units_of_the_data(fit, truth):
    expected = {"Intercept": 100, "x": 2, "f[T.b]": 0, "f[T.c]": 4, "scale(w)": 1, "sigma": NOISE}
    expected |= {"sd(g:Intercept)": SD[0], "sd(g:x)": SD[1], "cor(g:Intercept,x)": CORRELATION}
    assert_covers(fit.summary(), expected)
    effects = fit.group_effects()
    assert effects.index[41] == ("g", "x", "1")
    assert 0.6 < np.std((effects["mean"] - truth.T.ravel()) / effects.sd) < 1.3
    assert not fit.warnings


def test_a_regression_far_from_zero_equals_least_squares():
    rng = np.random.default_rng(0)
    year, offset = rng.uniform(1990, 2020, 300), rng.normal(size=300)
    table = pd.DataFrame({"y": rng.normal(1e8 + 0.3 * year + offset), "year": year, "o": offset})
    summary = pb.fit("y ~ year + offset(o)", table).summary()
    line = stats.linregress(year, table.y - offset - 1e8)
    errors = np.array([line.intercept_stderr, line.stderr])
    assert (abs(summary["mean"][:2] - [1e8 + line.intercept, line.slope]) < 0.1 * errors).all()
    np.testing.assert_allclose(summary.sd[:2], errors, rtol=0.06)


def test_slopes_on_a_year_are_reported_at_year_zero_and_predict_the_same(table, fit):
    moved = table.assign(x=table.x + 2000)
    far = pb.fit(FORMULA, moved)
    assert far.summary()["mean"]["cor(g:Intercept,x)"] < -0.999
    ours, theirs = far.predict(moved), fit.predict(table)
    assert (abs(ours["mean"] - theirs["mean"]) < 0.35 * theirs.sd).all()


@pytest.mark.parametrize(
    ("family", "response", "simulate"),
    [
        ("bernoulli", "y", lambda rng, eta: rng.random(len(eta)) < special.expit(eta)),
        ("binomial", "cbind(y, 9 - y)", lambda rng, eta: rng.binomial(9, special.expit(eta))),
        ("poisson", "y", lambda rng, eta: rng.poisson(np.exp(eta))),
        ("negative_binomial", "y", lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta) / 2))),
    ],
)
def test_every_family_recovers_its_parameters(family, response, simulate):
    rng, g = np.random.default_rng(0), np.arange(400) % 20
    x, o = rng.normal(5, 2, 400), rng.normal(size=400)
    y = simulate(rng, -1 + 0.3 * x + o + rng.normal(0, 0.7, 20)[g])
    table = pd.DataFrame({"y": y, "x": x, "o": o, "g": g})
    fit = pb.fit(f"{response} ~ x + offset(o) + (1 | g)", table, family, chains=2)
    shape = {"shape": 2} if family == "negative_binomial" else {}
    assert_covers(fit.summary(), {"Intercept": -1, "x": 0.3, **shape, "sd(g:Intercept)": 0.7})
    new = fit.predict(table, noise=True, trials=9 if family == "binomial" else None)
    assert new["mean"].mean() == pytest.approx(y.mean(), rel=0.1)
    assert np.mean((y - new["mean"]) ** 2 / new.sd**2) == pytest.approx(1, abs=0.3)


def test_priors_are_given_in_the_units_of_the_data(table):
    priors = {
        "x": "normal(1.9, 0.0001)",
        "sigma": "lognormal(1.5, 0.0001)",
        "sd": "gamma(1e6, 2e5)",
    }
    fit = pb.fit("y ~ x + (1 | g)", table, priors=priors, chains=2)
    np.testing.assert_allclose(fit.summary()["mean"][1:], [1.9, np.exp(1.5), 5], rtol=1e-3)
    assert "normal(1.9, 0.0001)" in repr(fit)


def test_intervals_cover_the_mean_and_with_noise_the_observations(fit, table):
    for column, noise in (("mean", False), ("y", True)):
        found = fit.predict(table, level=0.8, noise=noise)
        assert 0.7 < table[column].between(found.lower, found.upper).mean() < 0.9


def test_prediction_reuses_the_centres_scales_and_levels_of_the_fit(fit, table):
    few = table[table.f == "c"].iloc[[7, 3]]
    pd.testing.assert_frame_equal(
        fit.predict(few.drop(columns="y")), fit.predict(table).loc[few.index]
    )


@pytest.mark.filterwarnings("ignore:.*marked new_group")
def test_a_new_group_gets_one_seeded_draw_shared_by_its_rows(fit):
    new = pd.DataFrame({"x": 0, "w": 7, "f": "a", "g": ["p", "q", "p", "3"]})
    found = fit.predict(new).to_numpy()
    assert found[:, 4].tolist() == [1, 1, 1, 0]
    np.testing.assert_array_equal(found[0], found[2])
    np.testing.assert_allclose(fit.predict(new[1:2]).iloc[0], found[1], rtol=1e-12)
    assert found[0, 0] != found[1, 0] and fit.predict(new, seed=1)["mean"][0] != found[0, 0]
    draws = fit.posterior.draws
    spread = np.sqrt(np.mean(draws["sd(g:Intercept)"] ** 2) + draws["Intercept"].var())
    assert found[0, 1] == pytest.approx(spread, rel=0.06)
    assert fit.predict(new.drop(columns="g"), groups=False).sd[0] < found[3, 1] < spread / 2


def test_prediction_names_an_unknown_level_and_keeps_the_place_of_an_incomplete_row(fit, table):
    with pytest.raises(pb.InputError, match="row 0: 'd' is not a level of f"):
        fit.predict(table.assign(f="d"))
    with pytest.warns(UserWarning, match="1 of 3 rows"):
        found = fit.predict(table[:3].assign(x=[1, None, 2]))
    assert found["mean"].isna().tolist() == [False, True, False]


@pytest.mark.filterwarnings("ignore:.*marked new_group")
def test_a_saved_fit_predicts_as_before(table, tmp_path):
    formula = "y ~ poly(x, 2) + bs(w, df=4) + C(f, Sum) + (center(x) || g) + (1 | f:g)"
    fit = pb.fit(formula, table, chains=1, warmup=50, draws=50)
    fit.save(tmp_path)
    new = table[:9].assign(g=np.arange(35, 44))
    pd.testing.assert_frame_equal(pb.load(tmp_path).predict(new), fit.predict(new))
    assert repr(pb.load(tmp_path)) == repr(fit)


def test_a_spreadsheet_export_gives_the_draws_of_the_clean_table(table, tmp_path):
    table, path = table.round(4), tmp_path / "export.csv"
    table.rename(columns=str.upper).to_csv(path, sep=";", decimal=",", encoding="utf-16")
    fits = [pb.fit(FORMULA, source, chains=1, warmup=50, draws=50) for source in (table, path)]
    pd.testing.assert_frame_equal(*(fit.summary() for fit in fits))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "formula", "family", "estimates", "errors"),
    [
        (
            "sleepstudy",
            "Reaction ~ Days + (Days | Subject)",
            "gaussian",
            [251.41, 10.467],
            [6.82, 1.546],
        ),
        (
            "cbpp",
            "cbind(incidence, size - incidence) ~ C(period) + (1 | herd)",
            "binomial",
            [-1.398, -0.992, -1.128, -1.580],
            [0.231, 0.303, 0.323, 0.422],
        ),
        ("Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)", "gaussian", [22.972], [0.809]),
    ],
)
def test_fixed_effects_agree_with_lme4(
    reference_data, name, formula, family, estimates, errors, seed
):
    fit = pb.fit(formula, reference_data / f"mixed/{name}.csv", family, seed)
    assert (abs(fit.summary()["mean"][: len(errors)] - estimates) < np.multiply(errors, 0.5)).all()
    assert fit.posterior.summary().r_hat.max() < 1.01


def test_nested_effects_mix_well_when_the_inner_ones_dominate():
    rng, rooms = np.random.default_rng(0), np.arange(2000) % 80
    y = rng.normal(rng.normal(0, 0.3, 20)[rooms // 4] + rng.normal(0, 2, 80)[rooms])
    table = pd.DataFrame({"y": y, "school": rooms // 4, "room": rooms})
    summary = pb.fit("y ~ (1 | room) + (1 | school)", table).summary()
    expected = {"Intercept": 0, "sigma": 1, "sd(room:Intercept)": 2, "sd(school:Intercept)": 0.3}
    assert_covers(summary, expected)
    assert summary.ess_bulk.min() > 800
