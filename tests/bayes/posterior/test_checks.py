"""`check` finds planted troubles, and is quiet about right models."""

import json
import re
import threading

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy.signal import lfilter

import pullback as pb
from pullback.bayes.posterior.checks import calibration, priors, responses, rows, workers

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

RNG = np.random.default_rng(1)
X, NOISE = RNG.normal(size=(2, 120))
QUICK = {"chains": 2, "warmup": 200, "draws": 500, "progress": False}


def line(y, width=2.0, noise=dist.Normal):
    slope = numpyro.sample("slope", dist.Normal(0, width))
    numpyro.sample("y", noise(slope * X, numpyro.sample("sigma", dist.Exponential(1))), obs=y)


def statuses(check):
    return check.to_frame()["status"].to_dict()


def test_a_right_model_passes_and_is_illustrated():
    check = pb.sample(pb.lower(line, X + NOISE), **QUICK).check()
    assert check.passed and set(statuses(check).values()) == {"ok"}
    assert check._repr_html_().count("<img") == 3 and json.loads(check.to_json())["passed"]


def test_an_outlier_and_a_prior_at_odds_with_the_data_are_named_with_enough_digits():
    def far_from_zero(y):
        slope = numpyro.sample("slope", dist.Normal(0, 0.02))
        sigma = numpyro.sample("sigma", dist.Exponential(1))
        numpyro.sample("y", dist.Normal(1e6 + slope * X, sigma), obs=y)

    y = 1e6 + np.where(np.arange(120) == 17, 12.0, X + NOISE)
    check = pb.sample(pb.lower(far_from_zero, y), **QUICK).check()
    assert not check.passed
    assert "predicts: y[17]. Look" in check.sections["rows"].findings[0].text
    (conflict,) = check.sections["prior sensitivity"].findings
    assert conflict.problem and "prior of slope is at odds" in conflict.text
    (printed,) = re.findall(r"^mean +(\S+) +(\S+) +(\S+)", repr(check), re.MULTILINE)
    mean, low, high = (float(text.replace(",", "")) for text in printed)
    assert mean == pytest.approx(y.mean(), abs=0.006) and 0.3 < high - low < 1


@pytest.mark.slow
def test_overdispersion_is_found_and_a_negative_binomial_cures_it():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": X, "n": rng.poisson(np.exp(1 + X / 2) * rng.gamma(2, 0.5, 120))})
    wrong = pb.fit("n ~ x", table, "poisson", **QUICK).check()
    assert "dispersion of n" in repr(wrong) and "overdispersed" in " ".join(wrong.problems)
    assert pb.fit("n ~ x", table, "negative_binomial", **QUICK).check().passed


TABLE = pd.DataFrame({"x": X, "z": RNG.normal(size=120), "g": np.arange(120) % 4, "w": 1 + (X > 0)})
LIFE, STOP = np.exp(X / 2) * RNG.weibull(2, 120), RNG.uniform(0.3, 3, 120)
SERIES = lfilter([1], [1, -0.8], NOISE)


def checked(formula, y, family="gaussian", rows=slice(None), **columns):
    return pb.fit(formula, TABLE.assign(y=y, **columns).iloc[rows], family, **QUICK).check()


def said(check):
    sections = (check.sections[name] for name in ("posterior predictive", "rows"))
    return " ".join(f.text for section in sections for f in section.findings if f.problem)


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("formula", "y", "family", "expected"),
    [
        ("y ~ x + z", 3 * X + TABLE.z**2 + NOISE / 2, "gaussian", "effect of z is misshapen"),
        ("y ~ x", np.digitize(3 * X**2 + NOISE, [0, 1.5, 3]), "cumulative", "effect of x is"),
        ("y ~ x", np.abs(X) < 0.7, "bernoulli", "The mean is misshapen"),
        ("y ~ x + z", X * TABLE.z + NOISE / 3, "gaussian", "x and z interact"),
        ("y ~ factor(g)", NOISE * (1 + 4 * (TABLE.g == 2)), "gaussian", "spread changes with g"),
        ("y ~ x", X + SERIES, "gaussian", "rows are not independent"),
        ("y | weights(w) ~ x", RNG.poisson(np.exp(X + 1 + NOISE)), "poisson", "overdispersed"),
        ("y | trunc(lb=0) ~ x", 1 + X**2 + NOISE / 4, "gaussian", "effect of x is"),
    ],
    ids=["U", "ordinal", "binary", "interaction", "spread", "series", "weighted", "truncated"],
)
def test_a_pattern_in_the_residuals_is_named(formula, y, family, expected):
    assert expected in said(checked(formula, y, family))


def test_sorted_rows_are_no_autocorrelation_and_the_headline_says_so():
    check = checked("y ~ x", X + NOISE, rows=np.argsort(X + NOISE))
    assert not said(check) and repr(check).startswith("Model check: could not judge autocorr")


@pytest.mark.parametrize("lag", [0, pytest.param(0.6, marks=pytest.mark.slow)])
def test_weights_that_depend_on_the_response_neither_make_nor_hide_autocorrelation(lag):
    rng = np.random.default_rng(0)
    y = lfilter([1], [1, -lag], rng.normal(size=1000))
    chance = np.where(y > 0, 1, 0.2)
    survey = pd.DataFrame({"y": y, "w": 0.6 / chance})[rng.random(1000) < chance]
    check = pb.fit("y | weights(w) ~ 1", survey, **QUICK).check()
    assert ("rows are not independent" in said(check)) == bool(lag)


@pytest.mark.parametrize("wrong", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_censored_values_are_drawn_within_their_intervals(wrong):
    life = LIFE * np.exp(wrong * X**2)
    check = checked("Surv(y, dead) ~ x", np.minimum(life, STOP), "weibull", dead=life <= STOP)
    assert not check.unjudged and ("effect of x" in said(check) if wrong else not said(check))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["factor", "distribution", "interval", "own rows"])
def test_a_models_own_censoring_is_understood_or_not_judged(style):
    y, ended = np.minimum(X + NOISE, 0.5), X + NOISE < 0.5

    def model(x, y):
        law = dist.Normal(numpyro.sample("slope", dist.Normal()) * x, 1)
        if style == "distribution":
            numpyro.sample("y", dist.RightCensoredDistribution(law, ~ended), obs=y)
        elif style == "interval":
            rounded = dist.IntervalCensoredDistribution(law, ended & False, ~ended)
            numpyro.sample("y", rounded, obs=np.c_[y - 0.01 * ended, y + 0.01])
        else:
            numpyro.sample("y", law.mask(ended), obs=y)
            tails = jnp.log1p(-law.cdf(y))
            numpyro.factor("rest", tails[~ended] if style == "own rows" else tails * ~ended)

    check = pb.sample(pb.lower(model, X, y), **QUICK).check()
    assert not said(check) and check.passed == (style != "own rows")
    assert ("the fit to the data" in check.unjudged) == (style == "own rows")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [1e9, 2])
def test_a_table_of_counts_is_checked_as_its_observations(shape):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.poisson(4 * rng.gamma(shape, 1 / shape, 5000))}).value_counts()
    check = pb.fit("y | weights(count) ~ 1", table.reset_index(), "poisson", **QUICK).check()
    assert "overdispersed" in said(check) if shape == 2 else not said(check)


@pytest.mark.slow
@pytest.mark.parametrize("terms", ["a + b", "a * b"])
def test_every_observation_of_a_large_table_counts(terms):
    events = np.array([1000, 1000, 1000, 2000])
    table = pd.DataFrame({"a": [0, 0, 1, 1] * 2, "b": [0, 1] * 4, "y": np.repeat([1, 0], 4)})
    table["n"] = [*events, *(100_000 - events)]
    check = pb.fit(f"y | weights(n) ~ {terms}", table, "bernoulli", **QUICK).check()
    assert "deviance" in said(check) if terms == "a + b" else not said(check)


@pytest.mark.slow
@pytest.mark.parametrize("sd", [0, 0.7])
def test_slopes_that_vary_between_small_groups_are_found(sd):
    rng, g = np.random.default_rng(0), np.tile(np.arange(300), 4)
    x, noise = rng.normal(size=(2, 1200))
    y = rng.normal(size=300)[g] + sd * rng.normal(size=300)[g] * x + noise
    check = pb.fit("y ~ x + (1 | g)", pd.DataFrame({"y": y, "x": x, "g": g}), **QUICK).check()
    assert ("x and g interact" in said(check)) == bool(sd)


@pytest.mark.slow
def test_another_outcome_is_no_predictor_and_any_distribution_is_drawn():
    def model(x, y, later):
        a, b = numpyro.sample("ab", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(a * (x - x.mean()), 1), obs=y)
        numpyro.sample("later", dist.Gumbel(b * y + a * x, 1), obs=later)

    y = X + NOISE
    later = y + X + 2 * X**2 + np.random.default_rng(0).gumbel(size=120)
    found = said(pb.sample(pb.lower(model, X, y, later), **QUICK).check())
    assert "For later, the residual trend with x" in found
    assert "For y" not in found and " of y " not in found


def test_long_data_go_in_blocks_and_keep_their_outlier(monkeypatch):
    monkeypatch.setattr(responses, "BLOCK_CELLS", 2000)
    monkeypatch.setattr(responses, "MOST_CELLS", 1)
    monkeypatch.setattr(rows, "MOST_ROWS", 20)
    y = np.where(np.arange(120) == 17, 12.0, X + NOISE)
    posterior = pb.sample(pb.lower(line, y), **QUICK)
    found = posterior.check().sections["rows"]
    assert "predicts: y[17]. Look" in found.findings[0].text
    expected = posterior.loo(refits=0, moment_match=False).to_frame()["pareto_k"]
    shown = found.table.frame["pareto_k"]
    np.testing.assert_allclose(shown, expected[shown.index])
    assert shown.max() == expected.max()


def test_the_influential_rows_are_those_that_loo_does_not_trust():
    def pairs(y):
        means = numpyro.sample("means", dist.Normal(0, 5).expand([60]))
        numpyro.sample("y", dist.Normal(means[np.arange(120) // 2]), obs=y)

    posterior = pb.sample(pb.lower(pairs, NOISE), **QUICK)
    loo = posterior.loo(refits=0, moment_match=False)
    assert len(loo.unreliable) > np.sum(loo.pareto_k > loo.k_limit)
    note = posterior.check().sections["rows"].findings[-1].text
    assert f"and {len(loo.unreliable) - rows.SHOWN} more (Pareto k over 0.50)" in note


@pytest.mark.slow
def test_priors_that_only_fix_a_scale_are_at_odds_with_nothing():
    def model():
        size = numpyro.sample("size", dist.Normal(1, 0.01))
        slope = numpyro.sample("slope", dist.Normal())
        ability = numpyro.sample("ability", dist.Normal().expand([30]))
        numpyro.sample(
            "y", dist.Normal(size * slope * X + ability[np.arange(120) % 30]), obs=X + NOISE
        )

    posterior = pb.sample(pb.lower(model), **QUICK)
    assert priors.top_level(posterior.fitted) == ["size", "slope"]
    assert statuses(posterior.check())["prior sensitivity"] == "note"


def test_the_effects_of_groups_are_no_top_level_priors():
    def model():
        beta = numpyro.sample("beta", dist.Normal().expand([2]))
        tau, z = numpyro.sample("tau", dist.HalfNormal()), numpyro.sample("z", dist.Normal(X * 0))
        centred = numpyro.sample("centred", dist.Normal(0, tau))
        numpyro.sample("y", dist.Normal(beta[0] + beta[1] * X + tau * z + centred), obs=NOISE)

    assert priors.top_level(pb.sample(pb.lower(model), **QUICK).fitted) == ["beta", "tau"]


@pytest.mark.slow
def test_what_does_not_apply_is_skipped_with_its_reason():
    def model():
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(mu), obs=NOISE)

    posterior = pb.sample(pb.lower(model), **QUICK)
    check = posterior.check()
    assert statuses(check)["prior predictive"] == "skipped" and "cannot be drawn" in repr(check)
    assert statuses(check)["posterior predictive"] == "ok" and check.passed
    assert repr(check).startswith("Model check: could not judge the prior predictive; no problem")
    for options in ({"calibrate": 3}, {"calibrate": 20}, {"parameters": "nu"}):
        with pytest.raises(pb.InputError):
            posterior.check(**options)


@pytest.mark.slow
def test_a_loop_of_sites_is_one_response_and_discrete_sites_are_no_fault():
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        on = numpyro.sample("on", dist.Bernoulli(0.5))
        for row, value in enumerate([*NOISE[:5], 15.0]):
            numpyro.sample(f"y{row}", dist.Normal(mu * on), obs=value)

    check = pb.sample(pb.lower(model), **QUICK).check()
    assert statuses(check)["density"] == "ok"
    assert "of y0 to y5" in check.sections["posterior predictive"].findings[0].text
    assert "predicts: y5" in check.sections["rows"].findings[0].text


@pytest.mark.slow
@pytest.mark.parametrize("markov", [False, True])
def test_discrete_draws_do_not_hide_that_classes_persist(markov):
    def model(y):
        stay = numpyro.sample("stay", dist.Beta(1, 1)) if markov else 0.5
        gap = numpyro.sample("gap", dist.Normal(6, 1))

        def step(last, value):
            z = numpyro.sample(
                "z", dist.Categorical(jnp.where(last == np.r_[0, 1], stay, 1 - stay))
            )
            numpyro.sample("y", dist.Normal(gap * z), obs=value)
            return z, None

        scan(step, 0, y)

    rng = np.random.default_rng(0)
    y = 6 * (np.cumsum(rng.random(200) < 0.1) % 2) + rng.normal(size=200)
    check = pb.sample(pb.lower(model, y), **QUICK).check()
    assert check.passed == markov == ("autocorrelation of z" not in " ".join(check.problems))
    assert not re.search(r"trend( +0){3} ", str(check))


def test_ranks_are_judged_by_bias_and_by_width():
    rng = np.random.default_rng(0)
    shapes = {"right": (1, 1), "biased": (1, 1.6), "narrow": (0.55, 0.55), "wide": (2, 2)}
    places = pd.DataFrame({name: rng.beta(*shape, 200) for name, shape in shapes.items()})
    named = {finding.text.split()[3] for finding in calibration.judged(places).findings}
    assert named == {"biased", "narrow", "wide"}


class Overconfident(dist.Normal):
    def log_prob(self, value):
        return dist.Normal(self.loc, self.scale / 2).log_prob(value)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "status"), [(dist.Normal, "ok"), (Overconfident, "problem")])
def test_calibration_finds_a_density_that_disagrees_with_its_sampler(noise, status):
    posterior = pb.sample(pb.lower(line, X + NOISE, noise=noise), **QUICK)
    found = calibration.calibration(posterior.fitted, 16, ["sigma"], posterior.labels, 0, False)
    assert found.status == status and found.plot().axes


@pytest.mark.slow
def test_workers_change_no_rank_and_a_model_that_cannot_travel_stays_here(monkeypatch, capsys):
    def ranks(cores, held):
        def model():
            sigma = numpyro.sample("sigma", dist.Exponential(1 + len(held)))
            numpyro.sample("y", dist.Normal(0, sigma).expand([120]), obs=NOISE)

        monkeypatch.setattr(workers, "usable_cores", lambda: cores)
        fit = pb.sample(pb.lower(model), **QUICK)
        found = calibration.calibration(fit.fitted, 10, ["sigma"], fit.labels, 0, False)
        return found.plot.args[0], "one core" in capsys.readouterr().err

    monkeypatch.setattr(workers, "TASKS_PER_WORKER", 5)
    (alone, _), (shared, stayed) = ranks(1, [0]), ranks(2, [0])
    local, told = ranks(2, [threading.Lock()])
    assert alone.equals(shared) and alone.equals(local) and told and not stayed


@pytest.mark.slow
def test_the_command_and_the_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": X, "y": X + NOISE, "z": np.r_[20, NOISE[1:]]}).to_csv("t.csv")
    for out, formula in {"flat": "y ~ 1", "sloped": "y ~ x", "other": "z ~ 1"}.items():
        assert cli("fit", formula, "t.csv", "sampler.chains=2", "--out", out).exit_code == 0
    assert cli("check", "sloped").exit_code == 0
    failed = cli("check", "other", "--json")
    assert failed.exit_code == 1 and "line 2." in " ".join(json.loads(failed.stdout)["problems"])
    page = pb.report("flat", "sloped", "other").read_text()
    assert "sloped predicts best, by more" in page and "differ: flat, sloped; other" in page
    assert page.count("Model check: ") == 3
    (tmp_path / "t.csv").rename("moved.csv")
    assert cli("check", "sloped").exit_code == 2
    assert cli("check", "sloped", "--data", "moved.csv").exit_code == 0
    assert "The model is not checked" in pb.report("sloped").read_text()
