"""A fit's predictive draws, log likelihood and labels, and its way back to its table."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pullback as pb
from pullback.regression import fit as fitting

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


def test_effects_go_by_their_levels_and_still_by_position(fit):
    name = "b(herd:Intercept)"
    summary, first = fit.posterior.summary(name), fit.posterior.draws[name][..., 0]
    assert list(summary.index) == [f"{name}[herd={herd}]" for herd in range(1, 7)]
    assert f"{name}[0]" in summary.index and f"{name}[6]" not in summary.index
    for key in (f"{name}[herd=1]", f"{name}[0]"):
        found = summary.loc[key, "mean"], summary["mean"][key], summary.loc[[key], "mean"].iloc[0]
        np.testing.assert_allclose([*found, summary.head(2).at[key, "mean"]], first.mean())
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
    with pytest.raises(pb.InputError, match="other data"):
        pb.load(tmp_path, table=TABLE.assign(x=TABLE.x[::-1].to_numpy()))


def test_a_fit_too_large_to_keep_its_latent_draws_makes_them_again(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_LATENT_CELLS", 0)
    fit = pb.fit("y ~ x + (1 | herd)", TABLE, **QUICK)
    assert not fit.latent
    np.testing.assert_allclose(fit.log_likelihood(), fit.log_likelihood(TABLE))


def test_the_samplers_notes_name_terms_and_not_sites(fit):
    assert "the effects of herd" in fit.posterior.notes[-1] and "z0" not in str(fit)
