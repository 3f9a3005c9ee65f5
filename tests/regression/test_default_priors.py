"""With ample data the default priors leave maximum likelihood's answer; without, they bound it."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pullback as pb
from pullback.data.tables.table import read_table
from pullback.regression.build import Specification

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

QUICK = {"chains": 2, "warmup": 300, "draws": 500, "progress": False}
ROWS = 1500


def logistic(x, a, b):
    def case(rng):
        own = x(rng)
        y = rng.random(len(own)) < special.expit(a + b * own)
        signs = np.where(y, 1, -1)
        terms = lambda p: special.log_expit(signs * (p[0] + p[1] * own))  # noqa: E731
        return "y ~ x", "bernoulli", {"x": own, "y": y}, terms, [a, b]

    return case


def censored(family, law, truth, share):
    def case(rng):
        x = rng.normal(size=4 * ROWS)
        time = law(truth, x).rvs(random_state=rng)
        end = np.quantile(time, 1 - share)
        y, alive = np.minimum(time, end), time > end
        terms = lambda p: np.where(alive, law(p, x).logsf(y), law(p, x).logpdf(y))  # noqa: E731
        return "y | cens(alive) ~ x", family, {"x": x, "y": y, "alive": alive}, terms, truth

    return case


def lognormal(p, x):
    return stats.lognorm(p[2], 0, np.exp(p[0] + p[1] * x))


def weibull(p, x):
    return stats.weibull_min(p[2], 0, np.exp(p[0] + p[1] * x) / special.gamma(1 + 1 / p[2]))


def truncated(rng):
    x = rng.normal(size=40 * ROWS)
    y = rng.normal(-2e6 + 8e5 * x, 1e6)
    x, y = x[y > 0], y[y > 0]
    laws = lambda p: stats.norm(p[0] + p[1] * x, p[2])  # noqa: E731
    terms = lambda p: laws(p).logpdf(y) - laws(p).logsf(0)  # noqa: E731
    return "y | trunc(lb=0) ~ x", "gaussian", {"x": x, "y": y}, terms, [-2e6, 8e5, 1e6]


def agreeing_studies(rng):
    x, s = rng.normal(size=6), rng.uniform(2e-4, 3e-4, 6)
    y = 1e-4 + 1e-6 * rng.normal(size=6)
    terms = lambda p: stats.norm.logpdf(y, p[0] + p[1] * x, s)  # noqa: E731
    return "y | se(s) ~ x", "gaussian", {"x": x, "y": y, "s": s}, terms, [1e-4, 1e-4]


def weighted(rng):
    """The rows that set the column's spread have no weight."""
    x, w = rng.normal(size=ROWS) * np.resize([1, 1e3], ROWS), np.resize([2, 0], ROWS)
    y = rng.poisson(np.exp(np.where(w, 1.5 * x - 2, 0)))
    terms = lambda p: w * stats.poisson.logpmf(y, np.exp(p[0] + p[1] * x * (w > 0)))  # noqa: E731
    return "y | weights(w) ~ x", "poisson", {"x": x, "y": y, "w": w}, terms, [-2, 1.5]


def rare_rates(rng):
    x, years = rng.normal(size=ROWS), rng.lognormal(8, 2, ROWS)
    y = rng.poisson(years * np.exp(-20 + 4 * x))
    terms = lambda p: stats.poisson.logpmf(y, years * np.exp(p[0] + p[1] * x))  # noqa: E731
    return (
        "y ~ x + offset(log(years))",
        "poisson",
        {"x": x, "y": y, "years": years},
        terms,
        [-20, 4],
    )


def precise_gamma(rng):
    x = rng.normal(size=200)
    law = lambda p: stats.gamma(p[2], 0, np.exp(p[0] + p[1] * x) / p[2])  # noqa: E731
    y = law([3, 9, 1e7]).rvs(random_state=rng)
    return "y ~ x", "gamma", {"x": x, "y": y}, lambda p: law(p).logpdf(y), [3, 9, 1e7]


def non_linear_in_a_year(rng):
    """The slope is estimated as 0, and its error is a thousand times that at a fixed level."""
    year, y = np.repeat([2000, 2005], 50), np.tile(rng.normal(5, 1, 50), 2)
    terms = lambda p: stats.norm.logpdf(y, p[0] + p[1] * year, p[2])  # noqa: E731
    return "y ~ a + b * year; a + b ~ 1; nl = TRUE", "gaussian", {"year": year, "y": y}, terms, []


CASES = {
    "studies that agree": agreeing_studies,
    "a skewed predictor": logistic(lambda rng: rng.lognormal(0, 2, ROWS), -2, 1),
    "heavy censoring": censored("lognormal", lognormal, [9, -0.6, 1.5], 0.97),
}
MORE = {
    "a very skewed one": logistic(lambda rng: 1e-6 * rng.lognormal(0, 4, ROWS), -2, 1e6),
    "a steep curve": logistic(lambda rng: rng.normal(2000, 10, 4 * ROWS), -3990, 2),
    "rare events": logistic(lambda rng: rng.normal(size=8 * ROWS), -11, 4),
    "a censored Weibull": censored("weibull", weibull, [14, -2, 0.5], 0.95),
    "truncation": truncated,
    "weights": weighted,
    "rare rates": rare_rates,
    "a precise gamma": precise_gamma,
    "a non-linear formula in a year": non_linear_in_a_year,
}


def maximum_likelihood(terms, start, root):
    """By Newton's method on central differences, in coordinates that `root` makes about round."""
    steps, point = 0.05 * root.T, np.array(start, float)
    for _ in range(6):
        at = lambda step: terms(point + step).sum()  # noqa: B023, E731
        slope = np.array([at(a) - at(-a) for a in steps]) / 2
        bend = [[at(a + b) + at(-a - b) - at(a - b) - at(b - a) for a in steps] for b in steps]
        inverse = np.linalg.inv(-np.array(bend) / 4)
        point = point + inverse @ slope @ steps
    return point, np.sqrt(np.diag(steps.T @ inverse @ steps))


@pytest.mark.parametrize(
    "name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)]
)
def test_estimates_and_their_uncertainty_are_those_of_maximum_likelihood(name):
    formula, family, columns, terms, _ = (CASES | MORE)[name](np.random.default_rng(0))
    fit = pb.fit(formula, pd.DataFrame(columns), family, **QUICK)
    summary = fit.summary()
    draws = np.array([fit.posterior.draws[row].ravel() for row in summary.index])
    estimate, error = maximum_likelihood(terms, summary["mean"], np.linalg.cholesky(np.cov(draws)))
    # Monte Carlo error is about 0.05 and 4%. The rest allows for the posterior's skew.
    assert (abs(summary["mean"] - estimate) < 0.45 * error).all(), (summary, estimate, error)
    np.testing.assert_allclose(summary.sd, error, rtol=0.2)


@pytest.fixture(scope="module")
def steep():
    return pd.DataFrame(
        logistic(lambda rng: rng.normal(size=600), 4, 15)(np.random.default_rng(0))[2]
    )


def test_a_widened_prior_is_noted_and_stored(steep, tmp_path):
    fit = pb.fit("y ~ x", steep, "bernoulli", **QUICK)
    assert any("x held back" in note for note in fit.posterior.notes)
    assert (
        fit.priors["x"]
        != Specification("y ~ x", read_table(steep), "bernoulli", None).layout.priors["x"]
    )
    fit.save(tmp_path)
    stored, point = pb.load(tmp_path, table=steep), np.array([3.0, 12.0])
    assert stored.spec.layout.priors == fit.priors
    assert stored.density.value_and_grad(point)[0] == fit.density.value_and_grad(point)[0]


def test_a_prior_that_the_user_gave_stays_however_hard_it_pulls(steep):
    fit = pb.fit("y ~ x", steep, "bernoulli", priors={"b": "normal(0, 0.5)"}, **QUICK)
    assert fit.priors["x"] == "normal(0, 0.5)" and fit.summary()["mean"]["x"] < 5


@pytest.mark.parametrize(
    ("formula", "family", "name"),
    [("I(x > 0.5) ~ x", "bernoulli", "x"), ("I(y * (x < 1)) ~ I(x > 1)", "poisson", "I(x > 1)")],
)
def test_separation_stays_regularised(steep, formula, family, name):
    fit = pb.fit(formula, steep, family, **QUICK)
    assert fit.priors == Specification(formula, read_table(steep), family, None).layout.priors
    assert any(f"no bound on {name}," in note for note in fit.posterior.notes)
    assert abs(fit.summary()["mean"][name]) < 20


@pytest.mark.slow
def test_a_large_spread_between_groups_is_not_held_back():
    rng, g = np.random.default_rng(0), np.arange(400) % 40
    effects = rng.normal(0, 6, 40)
    table = pd.DataFrame({"g": g, "y": rng.gamma(50, np.exp(effects[g]) / 50)})
    row = pb.fit("y ~ (1 | g)", table, "gamma", **QUICK).summary().loc["sd(g:Intercept)"]
    # The effects are as good as known, so under a flat prior their variance is inverse gamma.
    exact = stats.invgamma(19, scale=20 * effects.var()).expect(np.sqrt)
    assert abs(row["mean"] - exact) < 0.3 * row.sd


@pytest.mark.slow
def test_the_groups_slopes_and_the_smooth_of_a_long_tailed_predictor_are_not_held_back():
    rng, g = np.random.default_rng(1), np.arange(1200) % 30
    x, slopes = rng.lognormal(0, 2.5, 1200), rng.normal(size=30)
    table = pd.DataFrame({"x": x, "g": g, "y": rng.random(1200) < special.expit(slopes[g] * x)})
    row = pb.fit("y ~ (0 + x | g)", table, "bernoulli", **QUICK).summary().loc["sd(g:x)"]
    assert abs(row["mean"] - slopes.std()) < 3 * row.sd
    table["y"] = rng.normal(2 * np.sin(np.minimum(x, 6)), 2)
    found = pb.fit("y ~ s(x, bs='cr')", table[:500], **QUICK).predict(pd.DataFrame({"x": [1.5]}))
    assert abs(found["mean"][0] - 2 * np.sin(1.5)) < 3 * found.sd[0]


def test_the_class_b_means_every_coefficient_unless_a_column_has_that_name(steep):
    def priors(formula, **given):
        table = read_table(steep.assign(b=steep.x**2))
        return Specification(formula, table, "gaussian", given).layout.priors

    found = priors("y ~ x; sigma ~ x", b="normal(0, 7)", sigma_b="normal(0, 3)")
    assert [found["x"], found["sigma_x"]] == ["normal(0, 7)", "normal(0, 3)"]
    found = priors("y ~ x + b", b="normal(0, 7)")
    assert found["b"] == "normal(0, 7)" != found["x"]


def test_large_counts_without_overdispersion_get_about_the_poisson_standard_error():
    x = np.linspace(-1, 1, 20)
    table = pd.DataFrame({"x": x, "y": 20_000 + np.tile([130, -130], 10)})
    fit = pb.fit("y ~ x", table, "negative_binomial", **QUICK)
    assert fit.summary().loc["x", "sd"] == pytest.approx((20_000 * x @ x) ** -0.5, rel=0.25)
