"""`check` finds planted troubles, and is quiet about right models."""

import json
import threading

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import pullback as pb
from pullback.bayes.posterior.checks import calibration, priors, statistics, workers
from pullback.bayes.posterior.checks.responses import Response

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


def test_an_outlier_and_a_prior_at_odds_with_the_data_are_named():
    y = np.where(np.arange(120) == 17, 12.0, X + NOISE)
    check = pb.sample(pb.lower(line, y, 0.02), **QUICK).check()
    assert not check.passed
    assert "predicts: y[17]. Look" in check.sections["rows"].findings[0].text
    (conflict,) = check.sections["prior sensitivity"].findings
    assert conflict.problem and "prior of slope is at odds" in conflict.text


@pytest.mark.slow
def test_overdispersion_is_found_and_a_negative_binomial_cures_it():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": X, "n": rng.poisson(np.exp(1 + X / 2) * rng.gamma(2, 0.5, 120))})
    wrong = pb.fit("n ~ x", table, "poisson", **QUICK).check()
    assert "dispersion of n" in repr(wrong) and "overdispersed" in " ".join(wrong.problems)
    assert pb.fit("n ~ x", table, "negative_binomial", **QUICK).check().passed


@pytest.mark.parametrize(
    ("kind", "data", "expected"),
    [
        ("continuous", X + NOISE, None),
        ("continuous", X + NOISE + np.cos(2 * X), "residual trend"),
        ("continuous", X + NOISE * np.exp(X), "spread trend"),
        ("count", RNG.poisson(np.exp(X + 1)), None),
        ("count", RNG.poisson(np.exp(X + 1 + NOISE)), "dispersion"),
        ("count", RNG.poisson(np.exp(X + 1)) * (NOISE > 0), "share of zeros"),
        ("binary", RNG.random(120) < 1 / (1 + np.exp(-X)), None),
        ("binary", np.abs(X) < 0.7, "residual trend"),
    ],
)
def test_each_type_of_response_has_its_statistics(kind, data, expected):
    rng = np.random.default_rng(0)
    mean, draw = {
        "continuous": (X, rng.normal),
        "count": (np.exp(X + 1), rng.poisson),
        "binary": (1 / (1 + np.exp(-X)), lambda p: rng.binomial(1, p)),
    }[kind]
    means = np.tile(mean, (1000, 1))
    response = Response("y", kind, np.arange(120), 1.0 * data, 1.0 * draw(means), means)
    found = statistics.of_values(response) + statistics.of_residuals(response)
    flagged = [each.name for each in found if each.advice]
    assert expected in flagged if expected else not flagged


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
    assert statuses(check)["posterior predictive"] == "ok"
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
def test_censored_data_are_not_set_beside_uncensored_draws():
    table = pd.DataFrame({"y": np.minimum(NOISE, 0.5), "c": 1 * (NOISE > 0.5)})
    check = pb.fit("y | cens(c) ~ 1", table, **QUICK).check()
    assert statuses(check)["posterior predictive"] == "skipped" and check.passed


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
