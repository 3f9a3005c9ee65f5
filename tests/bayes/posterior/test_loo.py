"""Cross-validation against exact predictive densities, and against ArviZ."""

import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import pullback as pb
from pullback.bayes.model import outputs
from pullback.bayes.posterior.loo import directions, estimate, psis
from pullback.bayes.posterior.loo.groups import group_codes
from pullback.bayes.posterior.loo.log_sums import log_sum_exp
from pullback.bayes.posterior.loo.observations import Observations

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

RNG = np.random.default_rng(0)
GROUP = np.arange(24) // 4
Y = RNG.normal(size=6)[GROUP] + RNG.normal(size=24)
QUICK = {"chains": 2, "warmup": 200, "draws": 1000, "progress": False}


def grouped(y, group=GROUP, sd=1.0, seen=True):
    mu = numpyro.sample("mu", dist.Normal(0, 3))
    b = numpyro.sample("b", dist.Normal(0, sd).expand([group.max() + 1]))
    numpyro.sample("y", dist.Normal(mu + b[group], 1).mask(seen), obs=y)


def exact(y, folds, group=GROUP, sd=1.0):
    """Each row's log density given the other folds, from the joint normal distribution."""
    joint, found = 9 + sd**2 * (group[:, None] == group) + np.eye(len(y)), []
    for row, fold in enumerate(folds):
        rest = folds != fold
        gain = np.linalg.solve(joint[np.ix_(rest, rest)], joint[rest, row])
        variance = joint[row, row] - gain @ joint[rest, row]
        found.append(stats.norm.logpdf(y[row], gain @ y[rest], variance**0.5))
    return np.array(found)


@pytest.fixture(scope="module")
def posterior():
    return pb.sample(pb.lower(grouped, Y, group=GROUP), **QUICK)


def test_loo_is_the_exact_predictive_density_and_agrees_with_arviz(posterior):
    az = pytest.importorskip("arviz")
    ours, theirs = posterior.loo(), az.loo(posterior.to_arviz(), pointwise=True, reff=1.0)
    np.testing.assert_allclose(ours.pointwise, exact(Y, np.arange(24)), atol=0.15)
    elpd = theirs.elpd_loo if az.__version__.startswith("0.") else theirs.elpd
    assert ours.elpd == pytest.approx(elpd, rel=1e-3)
    assert ours.se == pytest.approx(theirs.se, rel=0.03)  # 0.x divides by n, and not by n - 1
    np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=0.05)
    assert 3 < ours.p < 7 and not ours.warnings


def test_pieces_give_the_same_as_the_whole(posterior, monkeypatch):
    whole = posterior.loo()
    posterior.fitted.memo.clear()
    monkeypatch.setattr(outputs, "CHUNK_CELLS", 10_000)
    np.testing.assert_allclose(posterior.loo().pointwise, whole.pointwise)


def test_rows_with_a_high_k_are_refitted_within_the_budget():
    group = np.r_[GROUP[:-2], 6, 6]  # the last two rows pull their group's effect apart
    y = np.r_[Y[:-2], -3.5, 3.5]
    alone = pb.sample(pb.lower(grouped, y, group, 4.0), **QUICK)
    rough, one, all_ = (alone.loo(refits=count, moment_match=False) for count in (0, 1, None))
    rows = rough.unreliable
    assert len(rows) and set(rows) <= {22, 23} and "loo(refits=" in rough.warnings[0]
    assert list(np.flatnonzero(one.refitted)) == [rough.pareto_k.argmax()]
    expected = exact(y, np.arange(24), group, 4.0)[rows]
    assert (rough.pointwise[rows] - expected).sum() > 0.3 and not all_.warnings
    np.testing.assert_allclose(all_.pointwise[rows], expected, atol=0.6)


def test_moment_matching_mends_an_outlier_without_a_refit():
    def model(y):
        variance = numpyro.sample("variance", dist.InverseGamma(2, 2))
        mu = numpyro.sample("mu", dist.Normal(0, 3 * variance**0.5))
        numpyro.sample("y", dist.Normal(mu, variance**0.5), obs=y)

    rest, outlier = np.random.default_rng(3).normal(size=29), 14.0
    weight = 1 / 9 + len(rest)
    shape, centre = 2 + len(rest) / 2, rest.sum() / weight
    rate = 2 + (rest @ rest - weight * centre**2) / 2
    expected = stats.t.logpdf(outlier, 2 * shape, centre, np.sqrt(rate / shape * (1 + 1 / weight)))
    posterior = pb.sample(pb.lower(model, np.r_[rest, outlier]), **QUICK)
    plain, matched = posterior.loo(refits=0, moment_match=False), posterior.loo()
    assert list(plain.unreliable) == [29] and plain.pointwise[29] > expected + 3
    assert list(np.flatnonzero(matched.matched)) == [29] and not matched.refitted.any()
    assert matched.pointwise[29] == pytest.approx(expected, abs=0.3) and not matched.warnings
    assert pickle.loads(pickle.dumps(matched)).names == matched.names


def test_a_row_of_high_leverage_is_not_trusted_for_a_k_that_is_low_by_chance(posterior):
    rng = np.random.default_rng(0)
    leverage, residual = rng.uniform(0.8, 0.99, (500, 1)), rng.normal(0, 2, (500, 1))
    errors = leverage**0.5 * rng.normal(size=(500, 4000)) + residual * (1 - leverage) ** 0.5
    elpd, in_sample, k = psis.left_out(-(errors**2) / 2, np.zeros(4000))
    too_high = elpd - (np.log1p(-leverage) - residual**2)[:, 0] / 2 > 0.5
    flags = dict.fromkeys(["matched", "refitted", "doubtful"], np.zeros(500, bool))
    result = replace(posterior.loo(), pointwise=elpd, in_sample=in_sample, pareto_k=k, **flags)
    missed = np.setdiff1d(np.flatnonzero(too_high), result.unreliable)
    assert 4 * len(missed) < np.sum(k[too_high] < result.k_limit)


@pytest.mark.parametrize("draws", [100, 227, 4001])
def test_psis_gives_the_numbers_of_arviz(draws):
    theirs = pytest.importorskip("arviz_stats.base").array_stats
    rng = np.random.default_rng(draws)
    terms = -(rng.normal(size=(12, draws)) ** 2) * np.geomspace(1e-4, 30, 12)[:, None] - 50
    terms[5] = terms[5].round(2)  # ties, as a chain that stays makes them
    for log_weights in (np.zeros(draws), rng.normal(size=draws)):
        weights, k = theirs.psislw(terms - log_weights)
        found = psis.left_out(terms.copy(), log_weights)
        np.testing.assert_allclose(found.k, k, atol=1e-8)
        np.testing.assert_allclose(found.elpd, logsumexp(weights + terms, axis=1), rtol=1e-10)
        shares = np.exp(log_weights) / np.exp(log_weights).sum()
        np.testing.assert_allclose(found.in_sample, logsumexp(terms, 1, shares), rtol=1e-12)
        ours = psis.smoothed(log_weights - terms)[0]
        np.testing.assert_allclose(np.sort(ours), np.sort(weights), atol=1e-8)


def test_the_native_sum_keeps_infinities_and_nan():
    for width in (1, 7, 8, 19):
        rows = np.tile(RNG.normal(size=width + 1) * 500, (5, 1))[:, :width]
        rows[1], rows[2, -1], rows[3, 0], rows[4, width // 2] = -np.inf, np.inf, np.nan, -np.inf
        np.testing.assert_allclose(log_sum_exp(rows), logsumexp(rows, axis=1))


def test_kfold_by_rows_and_by_groups(posterior):
    by_rows, by_groups = posterior.kfold(2), posterior.kfold(3, groups="group")
    assert np.bincount(by_rows.folds).tolist() == [12, 12]
    assert (by_groups.folds.reshape(6, 4) == by_groups.folds[::4, None]).all()
    for result in (by_rows, by_groups):
        np.testing.assert_allclose(result.pointwise, exact(Y, result.folds), atol=0.25)
    totals = by_groups.pointwise.reshape(6, 4).sum(axis=1)
    assert by_groups.se == pytest.approx(totals.std(ddof=1) * 6**0.5)
    with pytest.raises(pb.InputError, match="hold out different rows"):
        pb.compare({"a": by_rows, "b": by_groups})
    for groups, cause in ((GROUP[1:], "has shape"), ("grop", "group"), (0 * GROUP, "two groups")):
        with pytest.raises(pb.InputError, match=cause):
            posterior.kfold(groups=groups)


def test_compare_ranks_and_refuses_other_data(posterior):
    pooled = pb.sample(pb.lower(grouped, Y.astype(np.float32), sd=0.01), **QUICK)
    table = pb.compare({"pooled": pooled, "grouped": posterior}).to_frame()
    gaps = exact(Y, np.arange(24), sd=0.01) - exact(Y, np.arange(24))
    assert list(table.index) == (["grouped", "pooled"] if gaps.sum() < 0 else ["pooled", "grouped"])
    expected = [-abs(gaps.sum()), gaps.std(ddof=1) * 24**0.5]
    np.testing.assert_allclose(table.iloc[1][["elpd_diff", "se_diff"]], expected, atol=0.4)
    seen = np.arange(24) != 5
    masked = pb.sample(pb.lower(grouped, np.where(seen, Y, np.nan), seen=seen), **QUICK)
    assert "y[5]" not in masked.loo().names and np.isfinite(masked.loo().elpd)
    for other in (masked, pb.sample(pb.lower(grouped, Y[::-1]), **QUICK)):
        with pytest.raises(pb.InputError, match="different data"):
            pb.compare({"a": posterior, "b": other})


def test_a_fit_holds_out_the_groups_of_any_column():
    table = pd.DataFrame({"y": np.where(np.arange(24) == 2, np.nan, Y), "g": GROUP})
    result = pb.fit("y ~ 1", table, **QUICK).kfold(2, groups="g")
    assert (pd.Series(result.folds).groupby(np.delete(GROUP, 2)).nunique() == 1).all()


def test_level_ratios_have_no_tail():
    weights, k = psis.smoothed(np.stack([np.zeros(400), RNG.exponential(1.2, 400)]))
    np.testing.assert_allclose(np.exp(weights[0]), 1 / 400)
    assert k[0] == 0 and k[1] > 0.7


def test_a_tail_that_underflows_has_an_infinite_k():
    found = psis.left_out(-1e4 * RNG.exponential(size=(1, 400)), np.zeros(400))
    assert found.k[0] == np.inf and np.isfinite(found.elpd[0])


@pytest.mark.slow
@pytest.mark.parametrize("stay", [None, 0.8])
def test_discrete_sites_are_summed_out_of_each_term(stay):
    y = np.array([-4.2, -3.5, 4.1, 3.3, 0.2, 4.9, -4.4])
    moves = np.array([[stay or 0.5, 1 - (stay or 0.5)], [1 - (stay or 0.5), stay or 0.5]])

    def model():
        mu = numpyro.sample("mu", dist.Normal(4, 1))

        def step(last, obs):
            z = numpyro.sample(
                "z", dist.Bernoulli(moves[0, 1] + last * (moves[1, 1] - moves[0, 1]))
            )
            numpyro.sample("y", dist.Normal(mu * (2 * z - 1), 1), obs=obs)
            return z, None

        if stay:
            scan(step, 0, y)
        else:
            with numpyro.plate("rows", len(y)):
                step(0, y)

    def log_z(terms):
        state = np.array([0, -np.inf])
        for term in terms:
            state = logsumexp(state[:, None] + np.log(moves), axis=0) + term
        return logsumexp(state)

    posterior = pb.sample(pb.lower(model), **QUICK | {"draws": 100})
    terms = stats.norm.logpdf(y[:, None], posterior.draws["mu"][0, 0] * np.array([-1, 1]))
    expected = [log_z(terms) - log_z(terms * (np.arange(7) != i)[:, None]) for i in range(7)]
    np.testing.assert_allclose(posterior.log_likelihood()["y"][0, 0], expected)
    assert posterior.loo(refits=0).pointwise[0] < np.log(
        stats.norm.pdf(0) * (0.95 if stay else 0.5)
    )
    assert np.isfinite(posterior.kfold(2).elpd)


def test_the_observations_are_those_that_the_model_does_not_mask():
    def model(x, seen):
        slope = numpyro.sample("slope", dist.LogNormal(0, 0.1))
        numpyro.sample("sure", dist.Bernoulli(logits=slope * x), obs=x > 0)
        numpyro.sample("pairs", dist.Normal(slope).expand([3, 2]).mask(seen).to_event(1), obs=seen)

        def step(_, own):
            numpyro.sample("steps", dist.Normal(slope).mask(own), obs=1.0)
            return None, None

        scan(step, None, seen.ravel())

    seen = np.array([[True, False], [False, False], [True, True]])
    result = pb.laplace(pb.lower(model, np.array([1.0, 1e4]), seen)).loo(refits=0)
    assert " ".join(result.names) == "sure[0] sure[1] pairs[0] pairs[2] steps[0] steps[4] steps[5]"
    assert result.pointwise[1] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("largest", [1.1, pytest.param(9.0, marks=pytest.mark.slow)])
def test_a_row_that_bounds_a_parameter_is_refitted(largest):
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Pareto(0.1, 1))), obs=y)

    result = pb.sample(pb.lower(model, np.r_[np.linspace(0.1, 1, 9), largest]), **QUICK).loo(
        refits=1
    )
    assert list(np.flatnonzero(result.refitted)) == [9]
    if largest < 2:
        assert result.pointwise[9] == pytest.approx(np.log(10 / 11 / largest**11), abs=0.3)
    else:
        assert result.elpd == -np.inf and "y[9], no draw of the refit" in result.warnings[0]
        assert list(result.unreliable) == [9]
        page = " ".join(repr(pb.compare({"a": result, "b": result})).split())
        assert "ranking is not established. This rests on unreliable estimates for a, b" in page


def test_censored_rows_in_a_factor_are_observations():
    def model(time, ended, site):
        rate = numpyro.sample("rate", dist.Exponential())
        numpyro.sample("time", dist.Exponential(rate).mask(ended), obs=time)
        numpyro.factor("censored", -rate * time * ~ended)
        numpyro.factor("penalty", -rate)

    time = np.minimum(np.random.default_rng(1).exponential(size=30), 1)
    ended = time < 1
    posterior = pb.sample(pb.lower(model, time, ended, np.arange(30)), **QUICK)
    shape, rest = 1 + ended.sum() - ended, 2 + time.sum() - time
    expected = shape * np.log(rest / (rest + time)) + ended * np.log(shape / (rest + time))
    result = posterior.loo()
    np.testing.assert_allclose(result.pointwise, expected, atol=0.06)
    assert "leaves out the factors 'penalty'," in result.warnings[0]
    assert len(posterior.kfold(2, groups="site").names) == 30
    assert not posterior.check().sections["rows"].skipped
    az = pytest.importorskip("arviz")
    assert az.loo(posterior.to_arviz(), pointwise=True).pareto_k.size == 30


def test_a_prior_in_a_factor_is_no_part_of_the_rows_and_masked_rows_are_not_exported():
    def model(seen):
        b = numpyro.sample("b", dist.Normal().expand([24]))
        numpyro.sample("y", dist.Normal(b, 3), obs=Y)
        numpyro.sample("first", dist.Normal(b[:3], 3).mask(seen), obs=Y[:3])
        numpyro.factor("prior", -(b**2))

    posterior = pb.laplace(pb.lower(model, np.array([True, False, True])), 200)
    assert "'prior'" in posterior.loo(refits=0).warnings[0]
    pytest.importorskip("arviz")
    exported = posterior.to_arviz().log_likelihood
    np.testing.assert_allclose(exported["y"], posterior.log_likelihood()["y"])
    assert exported["first_unmasked"].shape == (1, 200, 2)


def own_effects(group, y, sort=False):
    order = np.argsort(group) if sort else slice(None)
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    effect = numpyro.sample("effect", dist.Normal(0, 2).expand([len(y), 3]))
    numpyro.sample("y", dist.Normal(mean + effect[group[order]], 0.02).to_event(1), obs=y[order])


SE = np.linspace(0.05, 0.6, 24)


def left_out_of(covariance, y=Y):
    """Each element's log density given the others, under a normal distribution of mean zero."""
    precision = np.linalg.inv(covariance)
    return stats.norm.logpdf(precision @ y / np.diag(precision), 0, np.diag(precision) ** -0.5)


def studies():
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    with numpyro.plate("study", 24):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal(mean)), SE), obs=Y)


def two_levels():
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    with numpyro.plate("study", 24):
        near = numpyro.sample("near", dist.Normal(numpyro.sample("far", dist.Normal(mean)), 0.3))
        numpyro.sample("y", dist.Normal(near, SE), obs=Y)


def indicators():
    effects = numpyro.sample("effects", dist.Normal().expand([25]).to_event(1))
    numpyro.sample("y", dist.Normal(np.c_[np.full(24, 3.0), np.eye(24)] @ effects, SE), obs=Y)


def walk():
    def step(last, row):
        level = numpyro.sample("level", dist.Normal(last))
        numpyro.sample("y", dist.Normal(level, row[1]), obs=row[0])
        return level, None

    scan(step, 0.0, (Y, SE))


@pytest.mark.parametrize(
    ("model", "covariance"),
    [
        (studies, 9 + np.eye(24)),
        (two_levels, 9 + 1.09 * np.eye(24)),
        (indicators, 9 + np.eye(24)),
        (walk, 1 + np.minimum.outer(np.arange(24), np.arange(24))),
    ],
)
def test_a_latent_variable_of_one_row_is_integrated_out(model, covariance):
    result = pb.sample(pb.lower(model), **QUICK).loo(refits=0)
    np.testing.assert_allclose(result.pointwise, left_out_of(covariance + np.diag(SE**2)), atol=0.2)
    assert not result.warnings and result.p < 6


def test_a_poisson_with_a_gamma_rate_for_each_row_scores_as_the_negative_binomial():
    counts = np.random.default_rng(0).negative_binomial(0.7, 0.05, 30)

    def model():
        shape = numpyro.sample("shape", dist.LogNormal())
        rates = numpyro.sample("rates", dist.Gamma(shape, 0.05).expand([30]))
        numpyro.sample("y", dist.Poisson(rates), obs=counts)

    posterior = pb.sample(pb.lower(model), **QUICK)
    terms = stats.nbinom.logpmf(counts[:, None], posterior.draws["shape"].ravel(), 0.05 / 1.05)
    result, marginal = posterior.loo(), psis.left_out(terms, np.zeros(2000))
    np.testing.assert_allclose([result.pointwise, result.in_sample], marginal[:2], atol=0.01)


def test_a_formula_with_an_effect_for_each_row_scores_as_its_marginal_form():
    table = pd.DataFrame({"y": Y, "se": SE, "row": np.arange(24)})
    priors = {"Intercept": "normal(0, 3)", "sd": "exponential(1)"}
    fit = pb.fit("y | se(se) ~ 1 + (1 | row)", table, priors=priors, **QUICK)
    mean, sd = (fit.posterior.draws[name].ravel() for name in ("Intercept", "sd(row:Intercept)"))
    terms = stats.norm.logpdf(Y[:, None], mean, np.hypot(sd, SE[:, None]))
    expected = psis.left_out(terms, np.zeros(2000)).elpd
    np.testing.assert_allclose(fit.loo().pointwise, expected, atol=0.01)


def test_rows_whose_own_latent_variables_cannot_be_integrated_out_are_unreliable_at_any_k():
    def model(y):
        effects = numpyro.sample("effects", dist.Normal().expand([4, 8]))
        numpyro.sample("y", dist.Normal(effects.sum(axis=1), 1.5), obs=y)

    result = pb.sample(pb.lower(model, np.zeros(4)), **QUICK).loo(refits=1)
    assert result.refitted.sum() == 1 and len(result.unreliable) == 3 and result.warnings
    exact = stats.norm.logpdf(0, 0, 10.25**0.5)
    assert result.pointwise[result.refitted] == pytest.approx(exact, abs=0.1)


def test_own_directions_are_flagged_where_they_are_too_many_to_integrate(monkeypatch):
    root = np.linalg.cholesky(0.7 ** np.abs(np.subtract.outer(np.arange(18), np.arange(18))))
    level = np.arange(24) % 18  # the first six levels have two rows

    def model():
        effects = root @ numpyro.sample("z", dist.Normal().expand([18]))
        numpyro.sample("y", dist.Normal(effects[level], 0.6), obs=Y)

    monkeypatch.setattr(directions, "MOST_JACOBIAN", 100)
    result = pb.sample(pb.lower(model), **QUICK).loo(refits=0, moment_match=False)
    is_pinned = result.in_sample - result.pointwise > estimate.MOST_OWN_PARAMETERS
    is_alone = np.bincount(level)[level] == 1
    assert (is_pinned & is_alone).any() and (is_pinned & ~is_alone).any()
    np.testing.assert_array_equal(np.isinf(result.pareto_k), is_pinned & is_alone)


@pytest.mark.parametrize(
    "link", [abs, pytest.param(lambda z: 7 * jnp.cos(4 * z), marks=pytest.mark.slow)]
)
def test_each_peak_of_a_rows_own_latent_variable_counts_or_the_row_is_unreliable(link):
    y, grid = 1 + np.abs(Y[:6, None]), np.linspace(-12, 12, 24_001)

    def model():
        z = numpyro.sample("z", dist.Normal(0.3, 2).expand([6, 1]))
        numpyro.sample("y", dist.Normal(link(z), 0.02), obs=y)

    result = pb.sample(pb.lower(model), **QUICK | {"draws": 100}).loo(refits=0)
    joint = stats.norm.pdf(y, link(grid), 0.02) * stats.norm.pdf(grid, 0.3, 2)
    if link is abs:
        np.testing.assert_allclose(result.pointwise, np.log(joint.sum(axis=1) / 1000), atol=0.02)
    else:
        assert len(result.unreliable) == 6


@pytest.mark.parametrize("nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_row_that_alone_rules_out_a_mode_is_unreliable_even_after_a_refit(nested):
    squares = 4 + Y[:10] / 2

    def model():
        mu = numpyro.sample("mu", dist.Normal(-1, 1))
        numpyro.sample("sign", dist.Normal(mu, 0.25), obs=2.0)
        numpyro.sample("squares", dist.Normal(mu**2), obs=squares)
        if nested:
            b = numpyro.sample("b", dist.Normal().expand([6]))
            tau = numpyro.sample("tau", dist.HalfNormal())
            numpyro.sample("y", dist.Normal(tau * b[GROUP]), obs=Y)

    grid = np.linspace(-4, 4, 2001)
    rest = stats.norm.logpdf(squares[:, None], grid**2).sum(axis=0) + stats.norm.logpdf(grid, -1)
    expected = logsumexp(rest + stats.norm.logpdf(2, grid, 0.25)) - logsumexp(rest)
    posterior = pb.sample(pb.lower(model), init={"mu": 2.0}, **QUICK)
    rough = posterior.loo(refits=0)
    assert list(np.flatnonzero(np.isinf(rough.pareto_k))) == [0] and 0 in rough.unreliable
    result = posterior.loo(refits=len(rough.unreliable))
    assert result.refitted[0] and list(result.unreliable) == [0]
    roughly = float(result.warnings[0].partition("by roughly ")[2].split()[0])
    assert roughly == pytest.approx(result.pointwise[0] - expected, abs=0.5)
    assert not nested or 0 in posterior.kfold(2).unreliable


def test_a_held_out_row_has_several_latent_variables_integrated_out():
    y = np.random.default_rng(0).normal(0, 2, (2, 3))
    posterior = pb.sample(pb.lower(own_effects, np.arange(2), y), chains=2, progress=False)
    both, one = (stats.multivariate_normal(cov=9 + 4.0004 * np.eye(n)) for n in (6, 3))
    exact = both.logpdf(y.ravel()) - one.logpdf(y[::-1])
    np.testing.assert_allclose(posterior.kfold(2).pointwise, exact, atol=0.15)


@pytest.mark.slow
def test_an_outlier_that_moves_a_mixture_is_scored_by_stepping_stones(monkeypatch):
    y = np.array([0.3, -1.1, 0.5, 0.2, -0.4, 1.0, -0.7, 0.1, 3.2, 2.5, 3.4, 17.0])

    def model():
        mean = numpyro.sample("mean", dist.Normal(2, 2))
        with numpyro.plate("row", 12):
            numpyro.sample("y", dist.Normal(mean * numpyro.sample("z", dist.Bernoulli(0.3))), obs=y)

    grid = np.linspace(-25, 25, 2001)[:, None]
    terms = np.logaddexp(
        np.log(0.7) + stats.norm.logpdf(y), np.log(0.3) + stats.norm.logpdf(y, grid)
    )
    rest = terms[:, :-1].sum(axis=1) + stats.norm.logpdf(grid[:, 0], 2, 2)
    posterior = pb.sample(pb.lower(model), progress=False)
    monkeypatch.setattr(estimate, "affordable", lambda *_: 20)
    result = posterior.loo(moment_match=False)
    expected = logsumexp(rest + terms[:, -1]) - logsumexp(rest)
    assert result.pointwise[-1] == pytest.approx(expected, abs=0.75)
    monkeypatch.setattr(estimate, "affordable", lambda *_: 0)
    assert "Monte Carlo error" in " ".join(posterior.loo(refits=1, moment_match=False).warnings)
    assert "probably too low" in " ".join(posterior.kfold(2).warnings)


@pytest.mark.slow
def test_groups_follow_the_terms_or_are_refused():
    def table(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)

    def codes(groups, *model):
        return group_codes(Observations(pb.laplace(pb.lower(*model), 200).fitted), groups)

    y = np.random.default_rng(0).normal(size=(3, 3))
    assert codes([0, 0, 1], table, y[:2]).tolist() == [0, 0, 1, 0, 0, 1]
    with pytest.raises(pb.InputError, match="either axis"):
        codes([0, 0, 1], table, y)
    with pytest.raises(pb.InputError, match="another order"):
        codes("group", own_effects, np.array([2, 0, 1]), y, True)

    def transformed(group, y, sort):
        table(np.cos(y[np.argsort(group)] if sort else y))

    group = np.arange(9) % 3
    assert codes("group", transformed, group, y.ravel(), False).tolist() == group.tolist()
    with pytest.raises(pb.InputError, match="another order"):
        codes("group", transformed, group, y.ravel(), True)
