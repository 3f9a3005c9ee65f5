"""A fit's predictive draws, log likelihood and labels, and its way back to its table."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pullback as pb

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"herd": 1 + np.arange(60) % 6, "x": RNG.normal(size=60)})
TABLE["y"] = 500 + 20 * TABLE.herd + 30 * TABLE.x + 10 * RNG.normal(size=60)
TABLE["ill"] = np.where(RNG.random(60) < expit(TABLE.x), "yes", "no")
QUICK = {"chains": 2, "warmup": 200, "draws": 300, "progress": False}


@pytest.fixture(scope="module")
def fit():
    return pb.fit("y ~ x + (1 | herd)", TABLE, priors={"x": "normal(0.123456, 50)"}, **QUICK)


def test_the_model_speaks_in_the_units_of_the_table(fit):
    mean, sigma = fit.predict_draws(TABLE), fit.posterior.draws["sigma"].reshape(-1, 1)
    np.testing.assert_allclose(mean.mean(axis=0), fit.predict(TABLE)["mean"])
    expected = stats.norm.logpdf(TABLE.y.to_numpy(), mean, sigma)
    np.testing.assert_allclose(fit.log_likelihood(), expected)
    np.testing.assert_allclose(fit.log_likelihood(TABLE[7:8]), expected[:, 7:8])
    for new in (
        fit.posterior.predict()["y"].reshape(600, 60),
        fit.predict_draws(TABLE, noise=True),
    ):
        assert stats.kstest(((new - mean) / sigma).ravel(), "norm").pvalue > 1e-3
    assert abs(np.median(pb.sample_prior(fit.density)["y"]) - TABLE.y.mean()) < 20


def test_new_outcomes_are_coded_as_the_fitted_ones():
    fit = pb.fit("ill ~ x", TABLE, "bernoulli", **QUICK)
    ill = TABLE.ill == "yes"
    np.testing.assert_allclose(fit.log_likelihood(TABLE[ill]), fit.log_likelihood()[:, ill])


def test_effects_go_by_their_levels(fit):
    name = "b(herd:Intercept)"
    summary, first = fit.posterior.summary(name), fit.posterior.draws[name][..., 0]
    assert list(summary.index) == [f"{name}[herd={herd}]" for herd in range(1, 7)]
    assert summary.loc[f"{name}[herd=1]", "mean"] == pytest.approx(first.mean())
    assert fit.posterior.to_dict()["summary"].loc[f"{name}[0]", "label"] == summary.index[0]
    ticks = fit.plot_forest(name).axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == list(summary.index)
    data = fit.to_arviz()
    assert list(data.prior[name]["herd"].values) == list("123456")
    assert abs(float(data.prior["x"].std()) - 50) < 5


def test_intervals_take_a_level(fit):
    bounds = fit.summary(level=0.95).loc["x", ["q2.5", "q97.5"]]
    np.testing.assert_allclose(bounds, np.quantile(fit.posterior.draws["x"], [0.025, 0.975]))
    assert "q25" in fit.group_effects(level=0.5)
    with pytest.raises(pb.InputError, match="level is a share"):
        fit.summary(level=95)


def test_a_saved_fit_asks_for_its_table_and_knows_it(fit, tmp_path):
    fit.save(tmp_path)
    with pytest.raises(pb.InputError, match=r"pb\.load\(folder, table="):
        pb.load(tmp_path).log_likelihood()
    np.testing.assert_allclose(
        pb.load(tmp_path, table=TABLE).log_likelihood(), fit.log_likelihood()
    )
    same = TABLE.assign(x=TABLE.x.map("{:.15g}".format), unused=0)
    assert pb.load(tmp_path, table=same).marginal_effects().shape == (1, 4)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (TABLE.assign(x=TABLE.x + 1), "values of x"),  # The model is the same in standard units.
        (TABLE.assign(x=2 * TABLE.x), "values of x"),
        (TABLE.assign(y=TABLE.y + 1e-5 * (TABLE.index == 22)), "values of y"),
        (TABLE.assign(herd=TABLE.herd + 1), "values of herd"),
        (TABLE.assign(herd=pd.Categorical(TABLE.herd, range(6, 0, -1), True)), "levels"),
        (TABLE[::-1], "their order"),
        (TABLE[1:], "used 60 rows, and these are 59"),
        (TABLE.drop(columns="x"), "no column 'x'"),
    ],
)
def test_a_saved_fit_refuses_another_table_and_says_why(fit, tmp_path, other, cause):
    fit.save(tmp_path)
    with pytest.raises(pb.InputError, match=f"other data.*{cause}"):
        pb.load(tmp_path, table=other)


def test_the_upper_ends_of_censored_intervals_are_data_too(tmp_path):
    table = TABLE.assign(how=2 * (TABLE.index < 5), top=TABLE.y + 9)
    pb.fit("y | cens(how, top) ~ x", table, chains=1, warmup=9, draws=9).save(tmp_path)
    assert pb.load(tmp_path, table=table).log_likelihood().shape == (9, 60)
    with pytest.raises(pb.InputError, match=r"values of cens\(\)"):
        pb.load(tmp_path, table=table.assign(top=table.top + 1))


def test_a_fit_keeps_its_own_copy_of_the_table():
    cells = TABLE[["y", "x", "herd"]].to_numpy(copy=True)
    table = pd.DataFrame(cells, columns=["y", "x", "herd"], copy=False)
    fit = pb.fit("y ~ x + I(x^2)", table, chains=1, warmup=50, draws=50, progress=False)
    expected = fit.marginal_effects("x", TABLE), fit.log_likelihood(TABLE)
    cells[:] = 1
    pd.testing.assert_frame_equal(fit.marginal_effects("x"), expected[0])
    np.testing.assert_allclose(fit.log_likelihood(), expected[1])


def test_the_effects_are_kept_once_and_standardised_again_when_the_model_needs_them():
    formula, priors = "y ~ s(x, k=4) + (I(x + 100) | herd)", {"s(x)": "laplace(0, 1)"}
    fit = pb.fit(formula, TABLE, priors=priors, **QUICK)
    assert "z0" in fit.density.sites and "z0" not in fit.latent
    np.testing.assert_allclose(fit.log_likelihood(), fit.log_likelihood(TABLE))


def test_a_fit_is_float64_whatever_the_callers_jax_is_set_to():
    table, found = TABLE.assign(y=1e7 + TABLE.y / 3, w=1 + TABLE.herd / 7), []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            fit = pb.fit("y | weights(w) ~ x", table, "student", **QUICK | {"chains": 1})
            held_out = fit.kfold(2, progress=False).pointwise
            found.append([fit.posterior.draws["x"], fit.log_likelihood(), held_out])
            assert fit.density.source.precision.is_float64
    for one, other in zip(*found, strict=True):
        np.testing.assert_array_equal(one, other)
    draws = {name: values.reshape(-1, 1) for name, values in fit.posterior.draws.items()}
    mean = draws["Intercept"] + draws["x"] * table.x.to_numpy()
    exact = table.w.to_numpy() * stats.t.logpdf(table.y, draws["nu"], mean, draws["sigma"])
    np.testing.assert_allclose(found[0][1], exact, rtol=1e-8)


def test_a_new_response_or_weight_that_is_no_number_is_refused():
    fit = pb.fit("log(y) | weights(sqrt(herd)) ~ x", TABLE, chains=1, warmup=9, draws=9)
    with pytest.raises(pb.InputError, match=r"row 0: log\(y\) is not a finite number"):
        fit.log_likelihood(TABLE.assign(y=-1))
    with pytest.raises(pb.InputError, match=r"row 0: sqrt\(herd\) is not a finite number"):
        fit.marginal_effects("x", TABLE.assign(herd=TABLE.herd - 2))


def test_a_new_label_in_a_comparison_is_marked(tmp_path):
    pb.fit("y ~ I(ill == 'yes')", TABLE, chains=1, warmup=9, draws=9).save(tmp_path)
    with pytest.warns(UserWarning, match="row 1: no fitted row has 'Yes' as ill"):
        found = pb.load(tmp_path).predict(pd.DataFrame({"ill": ["no", "Yes"]}))
    assert list(found["extrapolated"]) == [0, 1] and found["mean"][0] == found["mean"][1]


def test_an_average_says_when_by_drops_fitted_rows():
    table = TABLE.assign(side=np.where(TABLE.index < 5, None, "left"))
    fit = pb.fit("y ~ x", table, chains=1, warmup=9, draws=9)
    with pytest.warns(UserWarning, match="Dropped 5 of 60 rows"):
        fit.marginal_effects(by="side")


def test_the_samplers_notes_name_terms_and_not_sites(fit):
    assert "the effects of herd" in fit.posterior.notes[-1] and "z0" not in str(fit)
