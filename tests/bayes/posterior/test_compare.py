"""`compare` ranks estimates of the same events, however they are coded, and no others."""

import functools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import pullback as pb
from pullback.data.tables.table import read_table
from pullback.regression.build import Specification

RNG = np.random.default_rng(0)
RATING, TIME = RNG.integers(1, 6, 40), RNG.exponential(size=40)
TABLE = pd.DataFrame(
    {"r": RATING, "t": TIME, "c": TIME > 1, "word": np.array(list("-edcba"))[RATING]}
)
TABLE = TABLE.assign(stop=np.minimum(TIME, 1), other=RATING[::-1], spent=TIME * (RATING > 2))


def lifetimes(scale=None):
    rate = numpyro.sample("rate", dist.LogNormal())
    with numpyro.handlers.scale(scale=scale or 1.0):
        numpyro.sample(
            "t",
            dist.Exponential(rate).mask(bool(scale) | (TIME < 1)),
            obs=TIME if scale else TABLE.stop.to_numpy(),
        )
    if not scale:
        numpyro.factor("censored", -rate * (TIME > 1))


@functools.cache
def loo(model):
    if isinstance(model, str):
        left, family = model.split(": ")
        density = Specification(f"{left} ~ 1", read_table(TABLE), family, None).density
    else:
        density = pb.lower(lifetimes, model)
    return pb.laplace(density, 200).loo(refits=0, moment_match=False)


pytestmark = [pytest.mark.filterwarnings("ignore::pullback.SamplingWarning"), pytest.mark.one_in(3)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("r: poisson", "r: cumulative"),
        ("r: cumulative", "word: categorical"),
        ("r: gaussian", "r: cumulative"),
        ("r: poisson", "I(r - 0.5) | cens(2, r + 0.5): gaussian"),
        ("r | trunc(lb=1): poisson", "I(r - 0.5) | cens(2, r + 0.5) + trunc(0.5, 5.5): gaussian"),
        ("r | trials(5): binomial", "cbind(5 - r, r): binomial"),
        ("t: gamma", "t | weights(1) + trunc(ub=9): weibull"),
        ("Surv(stop, !c): weibull", "stop | cens(c) + trunc(ub=9): gamma"),
        ("Surv(stop, !c): weibull", None),
        ("t | weights(0.5): gamma", 0.5),
        ("mvbind(t, r): gaussian", "mvbind(r, t): gaussian"),
    ],
)
def test_the_same_events_are_ranked_however_they_are_coded(one, other):
    table = pb.compare({"a": loo(one), "b": loo(other)}).to_frame()
    assert table["elpd_diff"].min() == pytest.approx(-abs(loo(one).elpd - loo(other).elpd))


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        ("t: gamma", "t | weights(0.5): gamma", "weight the observations differently"),
        ("stop: weibull", "Surv(stop, !c): weibull", "differ in their censoring"),
        ("t: gamma", "log(t): gaussian", "a transformation of the other"),
        ("t: gamma", 0.5, "weight the observations differently"),
        ("stop | cens(-c): weibull", None, "differ in their censoring"),
        ("r: cumulative", "other: poisson", "different data"),
        ("r: poisson", "r | trunc(lb=1): exponential", "does not end next to the data"),
        ("c: bernoulli", "c: gaussian", "a probability and the other a density"),
        ("r: cumulative", "I(10 * r): gaussian", "a probability and the other a density"),
        ("spent: hurdle_lognormal", "spent: gaussian", "a probability and the other a density"),
    ],
)
def test_other_events_are_refused_with_the_reason(one, other, cause):
    with pytest.raises(pb.InputError, match=cause):
        pb.compare({"a": loo(one), "b": loo(other)})


def test_the_same_sites_may_be_observed_in_another_order():
    def model(order):
        mean = numpyro.sample("mean", dist.Normal())
        for name in order:
            numpyro.sample(name, dist.Normal(mean), obs={"a": TIME[:15], "b": TIME[15:]}[name])

    fits = {order: pb.laplace(pb.lower(model, order), 200) for order in ("ab", "ba")}
    np.testing.assert_allclose(pb.compare(fits).to_frame()[["elpd_diff", "se_diff"]], 0, atol=1e-3)


def test_data_that_agree_only_in_their_leading_digits_are_other_data():
    def estimate(y):
        def model():
            numpyro.sample("y", dist.Normal(1.7e9 + numpyro.sample("m", dist.Normal())), obs=y)

        return pb.laplace(pb.lower(model), 200).loo(refits=0, moment_match=False)

    with pytest.raises(pb.InputError, match="different data"):
        pb.compare({"a": estimate(1.7e9 + TIME), "b": estimate(1.7e9 + TIME / 4)})


def quick(formula, table):
    return pb.fit(formula, table, "bernoulli", chains=2, warmup=200, draws=500, progress=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_a_table_of_counts_is_compared_as_its_observations():
    table = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [140, 60, 80, 120]})
    fits = {terms: quick(f"y | weights(n) ~ {terms}", table) for terms in "x1"}
    found = pb.compare({terms: fit.loo(refits=0) for terms, fit in fits.items()}).to_frame()
    n = table["n"].to_numpy()
    # Under a flat prior on the logit, an outcome's chance is its share of the other observations.
    gaps = np.repeat(np.log((np.tile([220, 180], 2) - 1) / 399) - np.log((n - 1) / 199), n)
    assert found.loc["1", "elpd_diff"] == pytest.approx(gaps.sum(), abs=0.5)
    assert found.loc["1", "se_diff"] == pytest.approx(20 * gaps.std(), rel=0.05)
    with pytest.raises(pb.InputError, match="table of counts"):
        fits["x"].kfold()


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_other_rows_with_the_same_responses_are_not_ranked():
    table = pd.DataFrame({"y": np.repeat([0, 1], 20), "x": TIME, "z": TIME[::-1]})
    table.loc[0, "x"] = table.loc[1, "z"] = np.nan
    with pytest.raises(pb.InputError, match="dropped different rows"):
        pb.compare({name: quick(f"y ~ {name}", table).loo(refits=0) for name in "xz"})
