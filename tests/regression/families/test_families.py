"""Every family and response term, against SciPy: fit, predict, log likelihood, check and save."""

import re
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pullback as pb
from pullback.regression.families.links import Linked
from pullback.regression.families.observation import Observation, likelihood
from pullback.regression.families.table import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

ROWS = 300
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.uniform(-1, 2, ROWS), "n": RNG.integers(1, 12, ROWS)})
X, N = TABLE.x.to_numpy(), TABLE.n.to_numpy()
COUNTS = np.arange(150)


class Tabulated:
    """A law on 0, 1, ..., from its probabilities on a last axis."""

    def __init__(self, shares):
        self.shares = shares

    def logpmf(self, y):
        return np.log(self.shares[np.arange(ROWS), y.astype(int)])

    def mean(self):
        return self.shares @ np.arange(self.shares.shape[-1])

    def cdf(self, y):
        return np.sum(self.shares * (np.arange(self.shares.shape[-1]) <= y[:, None]), axis=-1)

    def rvs(self, random_state):
        return np.sum(random_state.random((ROWS, 1)) > self.shares.cumsum(axis=-1), axis=-1)


class WithZeros:
    """A law with the probability `hu` of a zero, and perhaps some of a one."""

    def __init__(self, law, hu, one=0.0):
        self.law, self.hu, self.one, self.rest = law, hu, one, 1 - hu - one

    def logpdf(self, y):
        return np.log(np.select([y == 0, y == 1], [self.hu, self.one], self.rest * self.law.pdf(y)))

    def mean(self):
        return self.one + self.rest * self.law.mean()

    def cdf(self, y):
        return (y >= 0) * self.hu + (y >= 1) * self.one + self.rest * self.law.cdf(y)

    def rvs(self, random_state):
        u, other = random_state.random(ROWS), self.law.rvs(random_state=random_state)
        return np.select([u < self.hu, u < self.hu + self.one], [0, 1], other)


def eta(v):
    return v["Intercept"] + v["x"] * X


def mu(v):
    return np.exp(eta(v))


def share(v):
    return special.expit(eta(v))


def gamma(v):
    return stats.gamma(v["shape"], 0, mu(v) / v["shape"])


def beta(v):
    return stats.beta(share(v) * v["phi"], (1 - share(v)) * v["phi"])


def poisson(v):
    return stats.poisson(mu(v))


def nbinom(v):
    return stats.nbinom(v["shape"], v["shape"] / (v["shape"] + mu(v)))


def inflated(law, zi):
    shares = (1 - zi) * law.pmf(COUNTS[:, None])
    shares[0] += zi
    return Tabulated(shares.T)


def hurdle(law, hu):
    shares = (1 - hu) * law.pmf(COUNTS[:, None]) / law.sf(0)
    shares[0] = hu
    return Tabulated(shares.T)


def ordinal(cdf):
    def law(v):
        cuts = np.array([v[f"Intercept[{k}]"] for k in (1, 2, 3)])
        return Tabulated(np.diff(cdf(cuts - v["x"] * X[:, None]), prepend=0, append=1))

    return law


def nominal(v):
    odds = [v[f"mu{k}_Intercept"] + v[f"mu{k}_x"] * X for k in (1, 2)]
    return Tabulated(special.softmax(np.column_stack([0 * X, *odds]), axis=1))


LINE = {"Intercept": 0.5, "x": 0.6}
CUTS = {"Intercept[1]": -0.7, "Intercept[2]": 0.2, "Intercept[3]": 1.1, "x": 0.6}
LAWS = {
    "gaussian": ({"sigma": 0.8}, lambda v: stats.norm(eta(v), v["sigma"])),
    "student": ({"sigma": 0.8, "nu": 4}, lambda v: stats.t(v["nu"], eta(v), v["sigma"])),
    "lognormal": ({"sigma": 0.5}, lambda v: stats.lognorm(v["sigma"], 0, mu(v))),
    "gamma": ({"shape": 3}, gamma),
    "weibull": (
        {"shape": 1.7},
        lambda v: stats.weibull_min(v["shape"], 0, mu(v) / special.gamma(1 + 1 / v["shape"])),
    ),
    "exponential": ({}, lambda v: stats.expon(0, mu(v))),
    "shifted_lognormal": (
        {"sigma": 0.7, "ndt": 1.5},
        lambda v: stats.lognorm(v["sigma"], v["ndt"], mu(v)),
    ),
    "exgaussian": (
        {"sigma": 0.4, "beta": 0.7},
        lambda v: stats.exponnorm(v["beta"] / v["sigma"], eta(v) - v["beta"], v["sigma"]),
    ),
    "beta": ({"phi": 8}, beta),
    "bernoulli": ({}, lambda v: stats.bernoulli(share(v))),
    "binomial": ({}, lambda v: stats.binom(N, share(v))),
    "beta_binomial": (
        {"phi": 4},
        lambda v: stats.betabinom(N, share(v) * v["phi"], (1 - share(v)) * v["phi"]),
    ),
    "poisson": ({}, poisson),
    "negative_binomial": ({"shape": 3}, nbinom),
    "zero_inflated_poisson": ({"zi": 0.3}, lambda v: inflated(poisson(v), v["zi"])),
    "zero_inflated_negative_binomial": (
        {"shape": 4, "zi": 0.3},
        lambda v: inflated(nbinom(v), v["zi"]),
    ),
    "hurdle_poisson": ({"hu": 0.3}, lambda v: hurdle(poisson(v), v["hu"])),
    "hurdle_negative_binomial": ({"shape": 4, "hu": 0.3}, lambda v: hurdle(nbinom(v), v["hu"])),
    "hurdle_lognormal": (
        {"sigma": 0.5, "hu": 0.3},
        lambda v: WithZeros(stats.lognorm(v["sigma"], 0, mu(v)), v["hu"]),
    ),
    "hurdle_gamma": ({"shape": 3, "hu": 0.3}, lambda v: WithZeros(gamma(v), v["hu"])),
    "zero_one_inflated_beta": (
        {"phi": 8, "zoi": 0.3, "coi": 0.7},
        lambda v: WithZeros(beta(v), v["zoi"] * (1 - v["coi"]), v["zoi"] * v["coi"]),
    ),
}


@dataclass
class Case:
    family: str
    truth: dict
    law: object
    formula: str = "y ~ x"


CASES = {
    name: Case(
        name,
        LINE | own,
        law,
        "y | trials(n) ~ x" if name in ("binomial", "beta_binomial") else "y ~ x",
    )
    for name, (own, law) in LAWS.items()
} | {
    "cumulative": Case("cumulative", CUTS, ordinal(special.expit)),
    "categorical": Case(
        "categorical",
        {"mu1_Intercept": 0.5, "mu1_x": -0.6, "mu2_Intercept": -0.4, "mu2_x": 0.8},
        nominal,
    ),
}
VARIANTS = {
    "ordinal probit": Case("cumulative(probit)", CUTS, ordinal(special.ndtr)),
    "ordinal cloglog": Case("cumulative('cloglog')", CUTS, ordinal(stats.gumbel_l.cdf)),
    "probit": Case("bernoulli(probit)", LINE, lambda v: stats.bernoulli(special.ndtr(eta(v)))),
    "cloglog": Case(
        "binomial(link = 'cloglog')",
        {"Intercept": -1, "x": 0.6},
        lambda v: stats.binom(N, stats.gumbel_l.cdf(eta(v))),
        "y | trials(n) ~ x",
    ),
    "inverse": Case(
        "Gamma(inverse)",
        {"Intercept": 0.02, "x": 0.01, "shape": 5},
        lambda v: stats.gamma(v["shape"], 0, 1 / eta(v) / v["shape"]),
    ),
    "sqrt": Case("poisson(sqrt)", {"Intercept": 3, "x": 1}, lambda v: stats.poisson(eta(v) ** 2)),
    "log": Case("gaussian(log)", LINE | {"sigma": 1}, lambda v: stats.norm(mu(v), v["sigma"])),
    "se": Case("gaussian", LINE, lambda v: stats.norm(eta(v), N / 9), "y | se(n / 9) ~ x"),
    "se and sigma": Case(
        "student",
        LINE | {"sigma": 0.8, "nu": 5},
        lambda v: stats.t(v["nu"], eta(v), np.hypot(N / 9, v["sigma"])),
        "y | se(n / 9, sigma=TRUE) ~ x",
    ),
    "sigma ~ x": Case(
        "gaussian",
        LINE | {"sigma_Intercept": 1, "sigma_x": -0.5},
        lambda v: stats.norm(eta(v), np.exp(v["sigma_Intercept"] + v["sigma_x"] * X)),
        "y ~ x; sigma ~ x",
    ),
    "ndt ~ x": Case(
        "shifted_lognormal",
        LINE | {"ndt_Intercept": 0.4, "ndt_x": 0.3, "sigma": 0.7},
        lambda v: stats.lognorm(v["sigma"], np.exp(v["ndt_Intercept"] + v["ndt_x"] * X), mu(v)),
        "y ~ x; ndt ~ x",
    ),
    "zi ~ x": Case(
        "zero_inflated_poisson",
        LINE | {"zi_Intercept": -1, "zi_x": 0.8},
        lambda v: inflated(poisson(v), special.expit(v["zi_Intercept"] + v["zi_x"] * X)),
        "y ~ x; zi ~ x",
    ),
}
QUICK = {"chains": 2, "warmup": 200, "draws": 200, "progress": False}


def log_density(law, y):
    return (law.logpmf if hasattr(law, "logpmf") else law.logpdf)(y)


def draw(fit, k):
    return {name: fit.posterior.draws[name].ravel()[k] for name in fit.summary().index}


def assert_recovers(fit, truth):
    summary = fit.summary()
    assert list(summary.index) == list(truth) and not fit.density.residual
    assert (abs(summary["mean"] - pd.Series(truth)) < 3.5 * summary.sd).all(), summary
    assert summary.r_hat.max() < 1.06


def test_every_family_has_a_case():
    assert list(CASES) == list(FAMILIES)


@pytest.fixture(
    scope="module",
    params=[*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS)],
)
def fitted(request):
    case = (CASES | VARIANTS)[request.param]
    table = TABLE.assign(y=case.law(case.truth).rvs(random_state=np.random.default_rng(1)))
    return case, table, pb.fit(case.formula, table, case.family, **QUICK)


def test_the_truth_is_recovered(fitted):
    assert_recovers(fitted[2], fitted[0].truth)


def test_the_log_likelihood_is_scipys(fitted):
    case, table, fit = fitted
    expected = log_density(case.law(draw(fit, 7)), table.y.to_numpy())
    np.testing.assert_allclose(fit.log_likelihood()[7], expected, rtol=1e-7)
    np.testing.assert_allclose(fit.log_likelihood(table[5:9])[7], expected[5:9], rtol=1e-7)


def test_a_saved_fit_predicts_scipys_mean(fitted, tmp_path):
    case, _, fit = fitted
    fit.save(tmp_path)
    stored, law = pb.load(tmp_path), case.law(draw(fit, 7))
    found = stored.predict_draws(TABLE, trials="n" if "trials" in case.formula else None)
    np.testing.assert_allclose(found[7], law.shares if fit.categories else law.mean(), rtol=1e-6)
    assert repr(stored) == repr(fit)


def test_new_observations_follow_scipys_law(fitted):
    case, _, fit = fitted
    rng, laws = np.random.default_rng(3), [case.law(draw(fit, k)) for k in range(6)]
    # Seed 0 made the predictor, and would tie the draws to it.
    replicates = fit.posterior.predict(seed=5)["y"][0]
    for new in (fit.predict_draws(TABLE, noise=True, seed=6), replicates):
        ranks = [
            rng.uniform(law.cdf(y - 1e-9), law.cdf(y + 0.0))
            for law, y in zip(laws, new, strict=False)
        ]
        assert stats.kstest(np.ravel(ranks), "uniform").pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.one_in(3)
def test_the_check_of_a_right_model_finds_no_fault_but_the_short_chains(fitted):
    verdicts = dict(re.findall(r"^([A-Z][a-z ]+): (\w+)$", repr(fitted[2].check()), re.MULTILINE))
    del verdicts["Sampler"]
    if "inverse" in fitted[0].family:  # Under that link, the prior allows negative means.
        del verdicts["Prior predictive"]
    assert "Posterior predictive" in verdicts and set(verdicts.values()) <= {"ok", "note"}, verdicts


BOUNDED = [name for name, family in FAMILIES.items() if family.cdf]


def pooled_quantiles(name, shares):
    case = CASES[name]
    y = case.law(case.truth).rvs((9, ROWS), random_state=np.random.default_rng(2))
    return case, y, np.quantile(y, shares, method="nearest")


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDED)
@pytest.mark.one_in(3)
def test_censored_rows_count_by_the_probability_of_their_intervals(name):
    case, (y, *_), (a, b, c, d) = pooled_quantiles(name, [0.15, 0.3, 0.6, 0.8])
    side = np.select([y <= a, (y > b) & (y <= c), y > d], ["left", "interval", "right"], "none")
    at = np.select([side == "left", side == "interval", side == "right"], [a, b, d], y)
    table = TABLE.assign(y=at, side=side, end=np.where(side == "interval", c, np.nan))
    fit = pb.fit("y | cens(side, end) ~ x", table, name, **QUICK)
    assert_recovers(fit, case.truth)
    law = case.law(draw(fit, 7))
    terms = [law.logcdf(a), np.log(law.cdf(c) - law.cdf(b)), law.logsf(d)]
    cases = [side == "left", side == "interval", side == "right"]
    expected = np.select(cases, terms, log_density(law, at))
    np.testing.assert_allclose(fit.log_likelihood()[7], expected, rtol=1e-6)
    np.testing.assert_allclose(fit.log_likelihood(table[:9])[7], expected[:9], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDED)
@pytest.mark.one_in(3)
def test_a_truncated_response_is_scaled_predicted_and_drawn_within_its_bounds(name):
    case, ys, (a, b) = pooled_quantiles(name, [0.2, 0.95])
    inside = (ys >= a) & (ys <= b)
    table = TABLE.assign(y=np.clip(ys[inside.argmax(axis=0), np.arange(ROWS)], a, b), most=b)
    # A lower bound hides where the distribution starts.
    priors = {"ndt": f"normal({case.truth['ndt']}, 0.05, lb=0)"} if "ndt" in case.truth else None
    options = QUICK | {"draws": 1000, "priors": priors}
    fit = pb.fit(f"y | trunc(lb={a}, ub=most) ~ x", table, name, **options)
    assert_recovers(fit, case.truth)
    law, discrete = case.law(draw(fit, 7)), FAMILIES[name].domain.discrete
    mass = law.cdf(b) - law.cdf(a - discrete)
    expected = log_density(law, table.y.to_numpy()) - np.log(mass)
    np.testing.assert_allclose(fit.log_likelihood()[7], expected, rtol=1e-6)
    grid = np.arange(a, b + 1) if discrete else a + (b - a) * (np.arange(400) + 0.5) / 400
    density = np.exp(log_density(law, grid[:, None]))
    mean = fit.predict_draws(table[:20])
    np.testing.assert_allclose(mean[7], (grid @ density / density.sum(axis=0))[:20], atol=1e-3)
    new = fit.predict_draws(table[:20], noise=True)
    assert a <= new.min() and new.max() <= b
    assert abs(np.mean(new - mean)) < 4 * np.std(new - mean) / np.sqrt(new.size)


def test_a_weight_counts_as_so_many_copies_of_its_row():
    table = TABLE.assign(y=poisson(LINE).rvs(random_state=0), w=N % 3)
    priors = {"Intercept": "normal(0, 50)", "x": "normal(0, 50)"}
    weighted = pb.fit("y | weights(w) ~ x", table, "poisson", priors=priors, progress=False)
    copied = pb.fit("y ~ x", table.loc[table.index.repeat(table.w)], "poisson", priors=priors)
    one, other = weighted.summary(), copied.summary()
    assert (abs(one["mean"] - other["mean"]) < 0.15 * one.sd).all()
    np.testing.assert_allclose(one.sd, other.sd, rtol=0.1)
    pd.testing.assert_frame_equal(
        weighted.marginal_effects(),
        weighted.marginal_effects(table=table.loc[table.index.repeat(table.w)].assign(w=1)),
    )


FAR = {  # The linear predictor, the other parameters and the bounds.
    "gaussian": (-40.0, {"sigma": 1.0}, (0, np.inf)),
    "student": (90.0, {"sigma": 1.0, "nu": 5000.0}, (0, 0.02)),
    "lognormal": (-4.0, {"sigma": 0.1}, (1, np.inf)),
    "gamma": (5.0, {"shape": 300.0}, (-np.inf, 1)),
    "weibull": (0.0, {"shape": 2.0}, (40, np.inf)),
    "exponential": (0.0, {}, (900, 902)),
    "shifted_lognormal": (4.0, {"sigma": 0.1, "ndt": 1.0}, (-np.inf, 2)),
    "exgaussian": (0.0, {"sigma": 1.0, "beta": 0.5}, (500, np.inf)),
    "beta": (-2.0, {"phi": 2000.0}, (0.7, np.inf)),
    "poisson": (4.0, {}, (700, np.inf)),
    "negative_binomial": (9.0, {"shape": 900.0}, (-np.inf, 500)),
}


@pytest.mark.slow
@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_far_out_in_a_tail_leave_the_mean_the_draws_and_the_density_right(name):
    family, (centre, others, bounds) = FAMILIES[name], FAR[name]
    p = {k: Linked(np.float64(v)) for k, v in others.items()}
    p["mu"], seen = (
        Linked(np.array([centre]), family.links[0]),
        Observation(truncated=np.array([bounds], float)),
    )
    new = seen.draw(family, p, np.random.default_rng(0), (20_000, 1))
    mean, law = seen.mean(family, p)[0], family.cdf.in_scipy(stats, p)
    reach = 30 * new.std() + 9 * family.domain.discrete
    low, high = max(bounds[0], mean - reach), min(bounds[1], mean + reach)
    step = 1 if family.domain.discrete else (high - low) / 4000
    grid = np.arange(np.floor(low), high) + 1 if step == 1 else low + step * (np.arange(4000) + 0.5)
    terms = log_density(law, grid)
    weights = special.softmax(terms)
    sd = np.sqrt(weights @ (grid - weights @ grid) ** 2)
    assert abs(mean - weights @ grid) < 0.01 * sd
    assert abs(new.mean() - mean) < 0.04 * sd and new.std() == pytest.approx(sd, rel=0.06)
    with jax.enable_x64():
        found = jax.jit(likelihood(family, p, seen).log_prob)(grid[-1:])
    assert found[0] == pytest.approx(terms[-1] - special.logsumexp(terms, b=step), abs=1e-3)


@pytest.mark.parametrize("wait", [1e-4, 1e-9])
def test_an_exgaussian_with_a_short_wait_is_a_gaussian(wait):
    y = np.linspace(-3, 3, 7)
    priors = {"Intercept": "constant(0)", "sigma": "constant(1)", "beta": f"constant({wait})"}
    table = pd.DataFrame({"y": y, "x": y % 2})
    priors["x"] = "normal(0, 1e-12)"
    drawn = pb.fit("y ~ x", table, "exgaussian", priors=priors, sample_prior="only", draws=4)
    np.testing.assert_allclose(drawn.log_likelihood(table)[0], stats.norm.logpdf(y), atol=1e-7)
