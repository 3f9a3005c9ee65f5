"""`hypothesis` and draws from the priors, against a model whose posterior is known exactly."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pullback as pb
from pullback.regression.bayes_factor import NotEstimable, linear_form, savage_dickey

TABLE = pd.DataFrame({"y": [0.1, -0.3, 0.9, 0.5], "f": [*"aabb"], "x": [1, -1, 1, -1]})
FORMULA, PRIORS = "y | se(0.5) ~ f + I(2 * x)", {"f": "normal(0, 1)"}


@pytest.fixture(scope="module")
def fit():
    return pb.fit(FORMULA, TABLE, priors=PRIORS, draws=2000, progress=False)


def test_the_evidence_is_that_of_the_exact_posterior(fit):
    # The difference of the means is 0.8 ± 0.5, and its column is orthogonal to the others.
    exact = stats.norm(0.8 * 4 / 5, 5**-0.5)
    found = fit.hypothesis(
        {"sign": "f[T.b] > 0", "size": "exp(f[T.b]) < 2 * sin(pi / 2)", "none": "f[T.b] = 0"}
    )
    np.testing.assert_allclose(
        found.probability[:2], [exact.sf(0), exact.cdf(np.log(2))], atol=0.03
    )
    chance = found.probability["sign"]
    assert found.evidence_ratio["sign"] == pytest.approx(chance / (1 - chance))
    factor = exact.pdf(0) / stats.norm.pdf(0)
    assert found.evidence_ratio["none"] == pytest.approx(factor, rel=0.2)
    np.testing.assert_allclose(
        found.loc["none", ["lower", "upper"]], exact.interval(0.95), atol=0.08
    )


def test_a_bayes_factor_is_the_same_on_any_scale_and_only_bounded_in_a_far_tail(fit):
    ratios = fit.hypothesis(["f[T.b] = 0", "exp(5 * f[T.b]) = 1"]).evidence_ratio
    assert ratios.iloc[0] == pytest.approx(ratios.iloc[1], rel=1e-4)
    with pytest.warns(UserWarning, match="is below about 0.0"):
        assert fit.hypothesis("f[T.b] = -1.5").evidence_ratio.isna().all()


def test_a_ratio_of_parameters_is_judged_as_their_difference_and_a_product_not_at_all():
    points = np.random.default_rng(0).normal(size=(2000, 2))
    linear = linear_form(lambda p: p[:, 0] / p[:, 1] - 2, points)
    assert abs(np.corrcoef(linear(points), points @ [1, -2])[0, 1]) == pytest.approx(1)
    assert linear_form(lambda p: p[:, 0], points**8)(points) == pytest.approx(points[:, 0])
    with pytest.raises(NotEstimable, match="linear"):
        linear_form(lambda p: p[:, 0] * p[:, 1], points)
    for steps in (np.round, np.sign, lambda x: x - np.clip(x, -0.5, 0.5)):
        with pytest.raises(NotEstimable):
            linear_form(lambda p, f=steps: f(p[:, 0] - np.median(points[:, 0])), points)


@pytest.mark.parametrize(
    "prior", [stats.expon(), stats.halfnorm(0, 500), stats.laplace(), stats.norm(0, 1000)]
)
def test_the_bayes_factor_is_exact_where_a_prior_ends_peaks_or_is_flat(prior):
    rng, grid, likelihood = np.random.default_rng(0), np.linspace(-3, 3, 6000), stats.norm(0.3, 0.3)
    mass = np.cumsum(prior.pdf(grid) * likelihood.pdf(grid)) / 1000
    posterior = np.interp(rng.uniform(0, mass[-1], 4000), mass, grid)
    found = savage_dickey(posterior, prior.rvs(100_000, random_state=rng))
    assert found == pytest.approx(likelihood.pdf(0) / mass[-1], rel=0.2)


def test_no_bayes_factor_rests_on_a_default_prior(fit):
    with pytest.warns(UserWarning, match="width of a default prior"):
        row = fit.hypothesis("I(2 * x) = 1 - `f[T.b]`").iloc[0]
    draws = fit.posterior.draws
    assert row["mean"] == pytest.approx(np.mean(draws["I(2 * x)"] - 1 + draws["f[T.b]"]))
    assert np.isnan(row.evidence_ratio)


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ("f[T.c] > 0", r"Did you mean 'f\[T.b\]'"),
        ("Intercept", "needs one of"),
        ("0 < Intercept < 1", "needs one of"),
        ("1 > 0", "not about the rows"),
        ("sd(Intercept) > 0", "not about the rows"),
        ("I(Intercept^2) > 0", "not about the rows"),
        ("open(Intercept) > 0", "cannot read"),
        ("log(Intercept) > 0", "not a finite number"),
    ],
)
def test_a_claim_that_means_nothing_is_refused(fit, claim, message):
    with pytest.raises(pb.InputError, match=message):
        fit.hypothesis(claim)


def test_a_row_may_be_spelt_as_in_the_formula():
    drawn = pb.fit("y ~ x + I(x^2) + log(x+1)", TABLE.assign(x=range(4)), sample_prior="only")
    found = drawn.hypothesis(["I(x^2) > 0", "log(x+1) > x"])["mean"]
    means = drawn.summary()["mean"]
    np.testing.assert_allclose(found, [means["I(x ** 2)"], means["log(x + 1)"] - means["x"]])


@pytest.mark.slow
def test_a_stored_fit_has_the_bayes_factor_of_its_raw_polynomial(tmp_path):
    table, term = TABLE.assign(x=[-2, -1, 1, 2]), "poly(x, 2, raw=TRUE)"
    made = pb.fit(f"y | se(0.5) ~ {term}", table, priors={term: "normal(0, 1)"}, progress=False)
    made.save(tmp_path)
    found = pb.load(tmp_path, table=table).hypothesis(f"{term}[1] = 0").evidence_ratio.item()
    precision = 1 + table.x @ table.x / 0.25  # The line is orthogonal to the other columns.
    exact = stats.norm(table.x @ table.y / 0.25 / precision, precision**-0.5)
    assert found == pytest.approx(exact.pdf(0) / stats.norm.pdf(0), rel=0.25)


def test_draws_from_the_priors_alone_predict_and_are_saved_but_not_scored(tmp_path):
    priors = {"Intercept": "normal(50, 2)", "x": "normal(3, 1)", "sd": "half_normal(4)"}
    drawn = pb.fit("y ~ x + (1 | f)", TABLE, priors=priors, sample_prior="only")
    drawn.save(tmp_path)
    stored = pb.load(tmp_path)
    assert repr(stored) == repr(drawn) and "from the priors alone" in repr(stored)
    assert stats.kstest(stored.posterior.draws["x"].ravel(), stats.norm(3, 1).cdf).pvalue > 1e-3
    row = stored.predict(TABLE[:1]).iloc[0]
    np.testing.assert_allclose(row[["mean", "sd"]], [53, np.sqrt(4 + 1 + 16)], atol=0.4)
    for method in (drawn.loo, drawn.kfold, drawn.check):
        with pytest.raises(pb.InputError, match="have not been fitted"):
            method()
