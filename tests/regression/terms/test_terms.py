"""Each kind of term against its definition, and through the whole workflow."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from scipy import special, stats
from scipy.spatial.distance import cdist

import pullback as pb
from pullback.data.tables.table import read_table
from pullback.regression.build import Specification
from pullback.regression.predict import Options, Prediction, log_likelihood, predict_draws
from pullback.regression.resolution import coarse_smooths

RNG, ROWS = np.random.default_rng(0), 96
TABLE = pd.DataFrame({"x": RNG.uniform(0, 6, ROWS), "w": RNG.normal(20, 3, ROWS)}).assign(
    t=np.arange(ROWS) // 8, g=[*"pqrstuvw"] * 12, f=[*"aab"] * 32, k=RNG.integers(2, 6, ROWS)
)
TABLE["o"] = pd.Categorical.from_codes(TABLE.k - 2, ["none", "low", "mid", "high"], ordered=True)
TABLE["y"] = 50 + 4 * np.sin(TABLE.x) + np.tile(RNG.normal(0, 2, 8), 12) + RNG.normal(0, 2, ROWS)
TABLE["v"] = 9 * TABLE.x / (1 + TABLE.x) + RNG.normal(0, 0.5, ROWS)
TABLE = TABLE.sample(frac=1, random_state=0, ignore_index=True)
LEVELS = [*"zwvutsrqp"]
KIN = pd.DataFrame(9 * 0.6 ** np.abs(np.arange(9)[:, None] - np.arange(9)), LEVELS, LEVELS)
# R's yearly counts of great inventions
DISCOVERIES = """5 3 0 2 0 3 2 3 6 1 2 1 2 1 3 3 3 5 2 4 4 0 2 3 7 12 3 10 9 2 3 7 7 2 3 3 6 2 4
3 5 2 2 4 0 4 2 5 2 3 3 6 5 8 3 6 6 0 5 2 2 2 6 3 4 4 2 2 4 7 5 3 3 0 2 2 2 1 3
4 2 2 1 1 1 2 1 4 4 3 2 1 4 1 1 1 0 0 2 0"""

FORMULAS = [
    "y ~ f + s(x, w, by=f, k=9)",
    "y ~ t2(x, w, k=c(5, 3), bs=c('cc', 'tp')) + (1 | g)",
    "y ~ gp(x, k=20) + gp(t, by=w, k=20) + (1 | g)",
    "y ~ mo(o) * f; sigma ~ mo(k)",
    "y ~ s(x, bs='cc', knots=c(0, 2 * pi)) + (1 | g) + ar(t, g, p=2)",
    "y ~ 0 + Intercept + ns(x, 3) + (1 | p | g); sigma ~ (1 | p | g)",
    "y ~ sin(x) + (1 + scale(w) | gr(g, cov=A))",
    "y ~ s(x) + (f | gr(g, cor=FALSE))",
    "mvbind(y, v) ~ s(x, k=6) + (1 | p | g); v ~ log(x) + (1 | p | g); sigma_v ~ w",
    "v ~ top * x / (half + x); top ~ f + (1 | g); half ~ 1; nl = TRUE",
]


def build(formula, priors=None, table=TABLE, family="gaussian", data2=None):
    data2 = data2 or ({"A": KIN} if "cov=A" in formula else None)
    return Specification(formula, read_table(table), family, priors, data2=data2)


def prior_draws(spec, count):
    """Under the summary's names, as (1, draws, ...)."""
    draws = pb.sample_prior(pb.lower(spec.model), draws=count)
    return spec.in_user_units({name: values[None] for name, values in draws.items()})


def predicted(spec, draws, table=TABLE, **options):
    return predict_draws(Prediction(spec.layout, draws, Options(**options)), table)


@pytest.mark.parametrize("formula", [*FORMULAS, "mvbind(y, v) ~ (1 + I(t + 2000) | p | g)"])
@pytest.mark.one_in(2)
def test_the_reported_draws_predict_the_mean_that_the_model_has(formula):
    spec = build(formula)
    sites = {k: v[0] for k, v in pb.sample_prior(spec.density, draws=1).items() if k != "y"}
    with jax.enable_x64():
        law = jax.jit(
            lambda: handlers.trace(handlers.substitute(spec.model, sites)).get_trace()["y"]["fn"]
        )()
        means = law.transforms[0](law.base_dist.mean) if hasattr(law, "transforms") else law.mean
    draws = spec.in_user_units({k: v[None, None] for k, v in sites.items()})
    np.testing.assert_allclose(predicted(spec, draws)[0], means, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.one_in(4)
def test_a_term_samples_without_a_warning_and_serves_the_whole_workflow(formula, tmp_path):
    fit = pb.fit(formula, TABLE, data2={"A": KIN} if "cov=A" in formula else None, progress=False)
    assert not fit.warnings
    fit.save(tmp_path)
    stored = pb.load(tmp_path, table=TABLE)
    np.testing.assert_allclose(stored.log_likelihood(), fit.log_likelihood(TABLE), atol=1e-8)
    assert np.isfinite(stored.marginal_effects()).all(axis=None)
    assert np.isfinite(stored.loo(refits=1, progress=False).elpd)
    assert "Density: ok" in repr(stored.check(progress=False))


def test_a_monotonic_effect_takes_its_shares_of_the_whole_range():
    spec = build("y ~ mo(o) * x", {"simo(mo(o))": "dirichlet(c(6, 1, 1))"})
    draws = prior_draws(spec, 400)
    new = pd.DataFrame({"o": ["none", "low", "mid", "high"], "x": 2})
    expected = (draws["Intercept"] + 2 * draws["x"]).T
    for name, factor in (("mo(o)", 1), ("mo(o):x", 2)):
        shares = np.vstack([0 * draws[name], *(draws[f"simo({name})[{k}]"] for k in (1, 2, 3))])
        expected = expected + (factor * 3 * draws[name] * shares.cumsum(axis=0)).T
    np.testing.assert_allclose(predicted(spec, draws, new), expected)
    assert stats.kstest(draws["simo(mo(o))[1]"][0], stats.beta(6, 2).cdf).pvalue > 1e-3
    with pytest.raises(pb.InputError, match="top is not one of"):
        predicted(spec, draws, new.assign(o="top"))


def test_an_intercepts_prior_applies_at_the_mean_of_a_monotonic_effect():
    spec = build("y ~ mo(o) * x", {"Intercept": "constant(7)"})
    np.testing.assert_allclose(predicted(spec, prior_draws(spec, 5)).mean(axis=1), 7)
    spec = build("k ~ mo(t)", {"Intercept": "normal(0, 1e-9)"}, family="cumulative")
    lowest = predicted(spec, prior_draws(spec, 5))[..., 0]
    np.testing.assert_allclose(special.logit(lowest).mean(axis=1), 0, atol=1e-5)


def test_a_monotonic_product_is_no_margin_of_a_plain_term():
    assert {"x:f[a]", "x:f[b]"} <= {*build("y ~ mo(o):x + x:f").layout.parameters}


def test_prior_draws_warn_of_a_length_scale_that_the_basis_cannot_resolve():
    with pytest.warns(pb.SamplingWarning, match="Double its k"):
        pb.fit("y ~ gp(x)", TABLE, priors={"lscale": "constant(0.01)"}, sample_prior="only")


def test_a_monotonic_effect_of_numbers_has_a_step_for_each_that_occurs():
    spec = build("y ~ mo(k)", table=TABLE.assign(k=TABLE.k**4))
    values = dict(zip(spec.layout.parameters, [0, 10, 1, 0.7, 0.2, 0.1], strict=True))
    draws = {name: np.full((1, 1), value) for name, value in values.items()}
    found = predicted(spec, draws, pd.DataFrame({"k": [16, 29, 81, 256, 625]}))
    np.testing.assert_allclose(found[0], [0, 4.2, 21, 27, 30])


@pytest.mark.parametrize("term", ["gp(x)", "s(x, w)"])
def test_a_pattern_that_a_smooth_leaves_in_the_residuals_is_reported(term):
    x, w, noise = np.random.default_rng(0).uniform(0, 9, (3, 400))
    for size in (0, 9):
        y = noise + size * np.sin(3 * x if "w" in term else 20 * x)
        spec = build(f"y ~ {term}", table=pd.DataFrame({"x": x, "w": w, "y": y}))
        flat = dict.fromkeys(spec.layout.parameters, np.zeros((1, 1)))
        flat[f"b({term})"] = np.zeros((1, 1, 27 if "w" in term else 50))
        assert len(coarse_smooths(spec, flat)) == bool(size)


def test_a_row_of_weight_zero_changes_nothing():
    table = TABLE.assign(n=1.0)
    more = pd.concat([table, table[:1].assign(n=0.0, x=999.0, y=0.1, g="other")])
    formula = "y | weights(n) ~ scale(w) + gp(x) + (1 | g)"
    one, other = (build(formula, table=own, family="shifted_lognormal") for own in (table, more))
    assert (one.layout.priors, one.layout.state) == (other.layout.priors, other.layout.state)
    assert other.notes == ["Left out 1 of 97 rows, whose weight is 0."]
    assert len(Specification.of_fit(other.layout, read_table(more), None).design) == ROWS
    assert "whatever its weight" in build("y | weights(k) ~ scale(x)").notes[0]


@pytest.mark.parametrize("inputs", [["x"], ["x", "w"]])
@pytest.mark.parametrize("kernel", ["exp_quad", "matern52"])
@pytest.mark.parametrize(("length", "error"), [(0.25, 2e-3), (1.0, 0.03)])
def test_a_gaussian_process_has_the_covariance_of_its_kernel(inputs, kernel, length, error):
    spec = build(f"y ~ gp({', '.join(inputs)}, k=40, cov='{kernel}')", table=TABLE[:30])
    sines, gaps = spec.model.predictors["mu"].effects[0].sines, cdist(*[TABLE[inputs][:30]] * 2)
    r = gaps / gaps.max() / length
    exact = np.exp(-(r**2) / 2)
    if kernel == "matern52":
        exact = (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)
    root = sines.basis * sines.root_density(length, np)
    np.testing.assert_allclose(root @ root.T, exact, atol=error)


def test_a_length_scale_is_a_share_of_its_own_levels_span():
    table = TABLE.assign(x=np.where(TABLE.f == "b", TABLE.x / 3, TABLE.x))
    spec = build("y ~ 0 + gp(x, by=f)", {"sdgp": "constant(1)", "lscale": "constant(0.3)"}, table)
    draws = prior_draws(spec, 4000)
    for level, x in table.groupby("f").x:
        rows = pd.DataFrame({"x": x.min() + np.array([0, 0.3]) * np.ptp(x), "f": level})
        found = np.corrcoef(predicted(spec, draws, rows).T)[0, 1]
        assert found == pytest.approx(np.exp(-0.5), abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 4])
def test_a_gaussian_process_of_counts_mixes_well(seed):
    table = pd.DataFrame({"time": np.arange(100), "count": list(map(int, DISCOVERIES.split()))})
    fit = pb.fit("count ~ gp(time)", table, "poisson", seed, progress=False)
    assert fit.summary().ess_bulk.min() > 1000


@pytest.mark.slow
def test_a_gaussian_process_samples_without_a_warning():
    x, noise = np.random.default_rng(0).uniform(0, 10, (2, 150))
    table = pd.DataFrame({"x": x, "y": np.sin(x) + noise / 10})
    assert pb.fit("y ~ gp(x)", table, progress=False).warnings == []


def test_a_gaussian_process_says_where_its_basis_fails():
    spec = build("y ~ gp(x, k=5, scale=FALSE)", {"lscale": "constant(0.5)"})
    draws = prior_draws(spec, 5)
    assert "about 0.5" in spec.doubts(draws)[0]
    assert "Double its c" in spec.doubts({"lscale(gp(x))": np.array(30.0)})[0]
    with pytest.warns(UserWarning, match="marked"):
        found = predicted(spec, draws, pd.DataFrame({"x": [3, 7, 30]}))
    assert np.isnan(found).all(axis=0).tolist() == [False, False, True]


def test_a_cyclic_smooth_repeats_and_penalises_the_squared_second_derivative():
    x = np.linspace(0, 24, 2000, endpoint=False)
    spec = build("y ~ s(x, bs='cc', k=7, knots=c(0, 24))", table=pd.DataFrame({"x": x, "y": x}))
    columns = spec.model.predictors["mu"].effects[0].basis
    curvature = np.roll(columns, 1, axis=0) - 2 * columns + np.roll(columns, -1, axis=0)
    penalty = curvature.T @ curvature
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(5), atol=1e-3)
    found = predicted(spec, prior_draws(spec, 3), pd.DataFrame({"x": [5, 29, -19]}))
    np.testing.assert_allclose(found, found[:, :1].repeat(3, axis=1))


@pytest.mark.slow
def test_a_thin_plate_penalises_bending_in_every_direction_alike():
    spec = build("y ~ s(x, w, k=8)", table=TABLE.assign(w=TABLE.k + TABLE.t / 12)[:20])
    radii, angles = np.geomspace(1e-2, 300, 300), np.linspace(0, 2 * np.pi, 120, endpoint=False)
    r, angle = (grid.ravel() for grid in np.meshgrid(radii, angles))
    draws = {"b(s(x, w))": np.eye(5)[None]} | dict.fromkeys(
        spec.layout.parameters, np.zeros((1, 5))
    )

    def at(dx, dw):
        new = pd.DataFrame({"x": 3 + r * np.cos(angle) + dx, "w": 4 + r * np.sin(angle) + dw})
        with pytest.warns(UserWarning, match="outside the range"):
            return predicted(spec, draws, new)

    # Over the whole plane, the bending energy is the integral of the squared Laplacian.
    laplacian = (at(0.02, 0) + at(-0.02, 0) + at(0, 0.02) + at(0, -0.02) - 4 * at(0, 0)) * r
    penalty = laplacian @ laplacian.T
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(5), atol=0.03)


def test_autoregression_forecasts_from_the_rows_that_have_a_response():
    spec, count = build("y ~ x + ar(t, g)"), 4000
    values = {"Intercept": 10.0, "x": 2.0, "sigma": 3.0, "ar[1]": 0.5}
    draws = {name: np.full((1, count), value) for name, value in values.items()}
    new = pd.DataFrame({"t": [3, 1, 2, 1, 4], "g": [*"aaaba"], "x": 1, "y": np.nan})
    np.testing.assert_allclose(predicted(spec, draws, new)[0], 12)
    new.loc[1, "y"] = 20
    np.testing.assert_allclose(predicted(spec, draws, new)[0], [14, 12, 16, 12, 13])
    carried = np.tril(0.5 ** (np.arange(3)[:, None] - np.arange(3)))
    paths = predicted(spec, draws, new, noise=True)[:, [2, 0, 4]]
    np.testing.assert_allclose(np.cov(paths.T), 9 * carried @ carried.T, atol=1.1)


def test_a_row_of_weight_zero_is_no_other_rows_past():
    table = pd.DataFrame({"t": [1, 2, 3, 3], "y": [4, -99, -99, 1], "n": [1, 0, 0, 1]})
    spec = build("y | weights(n) ~ ar(t)", table=table)
    assert spec.model.response.tolist() == [4, 1]
    values = {"Intercept": 0.0, "sigma": 1.0, "ar[1]": 0.5}
    draws = {name: np.full((1, 1), value) for name, value in values.items()}
    np.testing.assert_allclose(predicted(spec, draws, table)[0], [0, 2, 2, 2])


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_an_effect_leaves_the_residuals_of_an_autoregression_alone():
    fit = pb.fit("y ~ t + ar(t, g)", TABLE, chains=1, warmup=50, draws=50, progress=False)
    assert fit.marginal_effects()["mean"].item() == pytest.approx(fit.posterior.draws["t"].mean())


def test_tied_effects_have_their_correlation_in_old_levels_and_new():
    priors = {"sd": "constant(3)", "sigma_sd": "constant(0.5)", "cor": "lkj(1)"}
    priors |= {"Intercept": "constant(0)", "sigma_Intercept": "constant(0)"}
    spec = build("y ~ (1 | p | g); sigma ~ (1 | p | g)", priors)
    draws, new = prior_draws(spec, 3000), pd.DataFrame({"g": ["p", "other"]})
    with pytest.warns(UserWarning, match="new_group"):
        mu, sigma = (predicted(spec, draws, new, parameter=name) for name in ("mu", "sigma"))
    cor = draws["cor(g:Intercept,sigma_Intercept)"].T
    np.testing.assert_allclose(np.mean(mu * np.log(sigma) * cor, axis=0), 1.5 / 3, atol=0.08)


def test_tied_slopes_of_a_year_have_the_priors_that_they_have_around_zero():
    specs = [build(f"mvbind(y, v) ~ (1 + I(t + {shift}) | p | g)") for shift in (2000, -5.5)]
    sites = {k: v[None] for k, v in pb.sample_prior(specs[0].density, draws=3).items()}
    far, near = (spec.in_user_units(dict(sites)) for spec in specs)
    np.testing.assert_allclose(predicted(specs[0], far), predicted(specs[1], near))
    again = specs[0].with_effects(specs[0].without_effects(sites), far)
    np.testing.assert_allclose(again["z0"], sites["z0"], atol=1e-6)


@pytest.mark.slow
def test_slopes_of_a_year_that_cannot_be_centred_are_pointed_out():
    table = TABLE.assign(year=TABLE.t + 2000, rise=special.expit(TABLE.t - 5) + TABLE.w / 100)
    for terms in ("(1 | p | g) + (0 + year | p | g)", "(year || g)", "(year | gr(g, cor=FALSE))"):
        for formula in (f"y ~ {terms}", f"y ~ a; a ~ {terms}; nl = TRUE"):
            with pytest.raises(pb.InputError, match=r"center\(year\)"):
                build(formula, table=table)
        assert "center(year)" in build(f"y ~ {terms}", {"sd": "cauchy(0, 9)"}, table).notes[0]
    assert not build("y ~ (0 + year | g)", table=table).notes
    groups = "a + b ~ (1 | p | g); nl = TRUE"
    with pytest.raises(pb.InputError, match=r"center\(year\)"):
        build(f"y ~ a + b * year; {groups}", table=table)
    assert not build(f"y ~ a + b * year; {groups}", {"sd": "cauchy(0, 99)"}, table).notes
    assert not build(f"rise ~ a * inv_logit(year - b); {groups}", table=table).notes


def test_labels_that_are_numbers_or_periods_are_in_the_order_of_their_values():
    months = pd.period_range("2001-08", periods=12, freq="M")
    table = TABLE.assign(month=months[TABLE.t], text=TABLE.t.astype(str).astype("category"))
    table["stage"] = pd.Categorical.from_codes(TABLE.t, [*"zyxwvutsrqpo"], ordered=True)
    for formula in ("y ~ mo({})", "y ~ ar({}, g)"):
        draws = prior_draws(spec := build(formula.format("t")), 2)
        for time in ("month", "text", "stage"):
            own = {name.replace("(t)", f"({time})"): v for name, v in draws.items()}
            found = predicted(build(formula.format(time), table=table), own, table)
            np.testing.assert_allclose(found, predicted(spec, draws))
    ranks = build("text ~ 1", table=table, family="cumulative").model.response
    np.testing.assert_array_equal(ranks, TABLE.t)
    assert build("cut(x, 3) ~ 1", family="cumulative").model.response[TABLE.x.argmax()] == 2


@pytest.mark.parametrize("step", ["M", "Q", "W"])
def test_a_gap_between_periods_is_noted(step):
    periods = pd.period_range("2001-08", periods=13, freq=step)
    assert build("y ~ ar(p, g)", table=TABLE.assign(p=periods[TABLE.t])).notes == []
    (note,) = build("y ~ ar(p, g)", table=TABLE.assign(p=periods.delete(4)[TABLE.t])).notes
    assert "each of 8 gaps" in note


def test_each_formulas_cycle_has_its_own_ends():
    spec = build("y ~ s(x, bs='cc', knots=c(0, 7)); sigma ~ s(x, bs='cc', knots=c(0, 9))")
    found = predicted(spec, prior_draws(spec, 2), pd.DataFrame({"x": [1, 10]}), parameter="sigma")
    np.testing.assert_allclose(found[:, 0], found[:, 1])


def test_levels_have_the_known_covariance_even_with_no_rows(tmp_path):
    KIN.to_csv(tmp_path / "kin.csv")
    priors = {"sd": "constant(2)", "Intercept": "constant(0)"}
    spec = build("y ~ (1 | gr(g, cov=A))", priors, data2={"A": tmp_path / "kin.csv"})
    with pytest.warns(UserWarning, match="1 of 10 rows are marked new_group"):
        found = predicted(spec, prior_draws(spec, 4000), pd.DataFrame({"g": [*LEVELS, "other"]}))
    np.testing.assert_allclose(np.cov(found[:, :9].T), 4 * KIN, atol=3.5)
    assert found[:, 9].var() == pytest.approx(36, abs=3.5)


def test_several_responses_are_jointly_normal():
    spec, names = build("mvbind(y, v, w) ~ 0 + x"), ["y", "v", "w"]
    values = {"y_x": 9.0, "v_x": 2.0, "w_x": 4.0, "sigma_y": 20.0, "sigma_v": 3.0, "sigma_w": 7.0}
    values |= {"rescor(y,v)": 0.5, "rescor(y,w)": -0.4, "rescor(v,w)": 0.3}
    assert spec.layout.parameters == list(values)
    sd = np.array([20, 3, 7])
    cov = np.array([[1, 0.5, -0.4], [0.5, 1, 0.3], [-0.4, 0.3, 1]]) * np.outer(sd, sd)
    draws, means = (
        {k: np.full((1, 100), v) for k, v in values.items()},
        np.outer(TABLE.x, [9, 2, 4]),
    )
    found = log_likelihood(Prediction(spec.layout, draws, Options()), TABLE)[0]
    np.testing.assert_allclose(
        found, stats.multivariate_normal(cov=cov).logpdf(TABLE[names] - means)
    )
    noise = (predicted(spec, draws, noise=True) - means).reshape(-1, 3) / sd
    np.testing.assert_allclose(np.cov(noise.T), cov / np.outer(sd, sd), atol=0.06)
    assert "rescor(y,v)" not in build("mvbind(y, v) ~ x; rescor = FALSE").layout.parameters


@pytest.mark.parametrize(
    ("curve", "truth", "family"),
    [
        ("a * exp(-b * x)", {"a": 4000, "b": 0.003}, "gaussian"),
        ("a * inv_logit((x - b) / c)", {"a": -0.02, "b": 600, "c": 90}, "gaussian"),
        ("log(a) + b * log(x)", {"a": 30, "b": 0.5}, "poisson"),
    ],
)
def test_a_non_linear_formula_starts_at_the_curve_in_any_units(curve, truth, family):
    x = np.linspace(1, 1000, 60)
    mean = {
        "a * exp(-b * x)": 4000 * np.exp(-0.003 * x),
        "a * inv_logit((x - b) / c)": -0.02 * special.expit((x - 600) / 90),
        "log(a) + b * log(x)": np.round(30 * x**0.5),
    }[curve]
    formula = f"y ~ {curve}; {' + '.join(truth)} ~ 1; nl = TRUE"
    spec = build(formula, table=pd.DataFrame({"x": x, "y": mean}), family=family)
    for name, value in truth.items():
        start = spec.start[f"beta_{name}"] * spec.model.predictors[name].unit
        assert start == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize("seed", [3, 4])
def test_a_non_linear_formula_starts_at_both_of_two_peaks(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 100, 80)
    y = 3 * np.exp(-((x - 20) ** 2) / 50) + 2 * np.exp(-((x - 70) ** 2) / 32)
    y += rng.normal(0, 0.3, 80)
    curve = "a * exp(-(x - m)^2 / (2 * s^2)) + b * exp(-(x - n)^2 / (2 * u^2))"
    table = pd.DataFrame({"x": x, "y": y})
    spec = build(f"y ~ {curve}; a + m + s + b + n + u ~ 1; nl = TRUE", table=table)
    places = [spec.start[f"beta_{k}"].item() * spec.model.predictors[k].unit for k in "mn"]
    assert sorted(places) == pytest.approx([20, 70], abs=2)


@pytest.mark.parametrize(("varying", "fixed"), ["ab", "ba"])
def test_of_two_curves_that_fit_alike_the_one_whose_groups_differ_is_taken(varying, fixed):
    rng, x, g = np.random.default_rng(0), np.tile(np.geomspace(0.1, 20, 8), 8), np.arange(64) // 8
    y = np.exp(-0.1 * x) + np.exp(-rng.lognormal(0.7, 0.5, 8)[g] * x) + rng.normal(0, 0.02, 64)
    formula = f"y ~ exp(-a * x) + exp(-b * x); {varying} ~ (1 | g); {fixed} ~ 1; nl = TRUE"
    spec = build(formula, table=pd.DataFrame({"x": x, "y": y, "g": g}))
    start = spec.start[f"beta_{fixed}"] * spec.model.predictors[fixed].unit
    assert start == pytest.approx(0.1, rel=0.1)


def test_priors_choose_between_non_linear_curves_that_fit_alike():
    spec = build("v ~ a * x / (b^2 + x); a + b ~ 1; nl = TRUE", {"b": "normal(0, 2, ub=0)"})
    assert spec.layout.priors["b_Intercept"] == "normal(0, 2, ub=0)"
    assert spec.start["beta_b"] * spec.model.predictors["b"].unit == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ me(x, w)", {}, r"me\(\) of brms"),
        ("y ~ (1 | mm(g, f))", {}, r"mm\(\) of brms"),
        ("y ~ te(x, w)", {}, r"write t2\(\)"),
        ("y ~ s(x, w, t)", {}, "one or two variables"),
        ("y ~ s(x, I(2 * x))", {}, "lie on a line"),
        ("y ~ s(x, bs='re')", {}, r"as \(1 \| x\)"),
        ("y ~ s(x, bs='ad')", {}, "bs is 'tp', 'cr' or 'cc'"),
        ("y ~ s(x, bs='cc', knots=c(0, 1))", {}, "beyond the knots"),
        ("y ~ gp(x, iso=FALSE)", {}, r"gp\(\) takes k"),
        ("y ~ mo(g)", {}, r"levels=c\('p', 'q'"),
        ("y ~ mo(ifelse(x > 4, 'high', ifelse(x > 2, 'mid', 'low')))", {}, "have no order"),
        ("y ~ gp(x) + gp(x, cov='matern32')", {}, "repeats another term"),
        ("y ~ ar(t, g) + ar(x)", {}, "repeats another term"),
        ("y ~ ar(g)", {}, "have no order"),
        ("y ~ ifelse((x > 1) == T, w, 0)", {}, "TRUE or FALSE in full"),
        ("y ~ (1 | p | f:g); sigma ~ (1 | p | g:f)", {}, "order of columns"),
        ("y ~ mo(x)", {}, "whole numbers"),
        ("y ~ mo(o):mo(t)", {}, "another mo"),
        ("y ~ k + mo(o)", {}, "determine it"),
        ("y ~ (mo(o) | g)", {}, "cannot hold"),
        ("y ~ mo(o)", {"priors": {"simo": "dirichlet(1, 1)"}}, "or 3, one a step"),
        ("y ~ ar(t)", {}, "same time"),
        ("y ~ x; sigma ~ ar(t, g)", {}, "only the mean"),
        ("y ~ ar(t, g, cov=TRUE)", {}, "cov is not supported"),
        ("k ~ ar(t, g)", {"family": "poisson"}, "gaussian and student"),
        ("y ~ (1 | gr(g, cov=B))", {}, "needs its matrix"),
        ("y ~ (1 | gr(g, by=f))", {}, r"gr\(\) takes"),
        ("y ~ (1 | gr(f, cov=A))", {}, "has no f '[ab]'"),
        ("y ~ (1 | g)", {"data2": {"A": KIN}}, "has no gr"),
        ("y ~ (1 | gr(g, cov=A))", {"data2": {"A": KIN - 8}}, "positive definite"),
        ("y ~ (1 | gr(g, cov=A))", {"data2": {"A": KIN.cumsum()}}, "not symmetric"),
        ("y ~ (1 | gr(g, cov=A))", {"data2": {"A": np.eye(8)}}, "needs labels"),
        ("mvbind(y, y) ~ x", {}, "different responses"),
        ("mvbind(k, t) ~ x", {"family": "poisson"}, "takes the gaussian"),
        ("mvbind(y, v) ~ x; sigma ~ x", {}, "sigma_y"),
        ("mvbind(y, v) ~ ar(t, g)", {}, "single response"),
        ("y ~ x; rescor = TRUE", {}, "needs mvbind"),
        ("y ~ a * x; a ~ 1", {}, "nl = TRUE"),
        ("y ~ x; nl = TRUE", {}, "no name has a formula"),
        ("y ~ open(a); a ~ 1; nl = TRUE", {}, r"open\(a\) is not supported"),
        ("y ~ ifelse(x > a, 1, 2); a ~ 1; nl = TRUE", {}, "cannot hold a parameter"),
        ("y ~ sigma * x; sigma ~ 1; nl = TRUE", {}, "the family's"),
        ("y ~ log(-1 - a^2); a ~ 1; nl = TRUE", {}, "not finite at any"),
    ],
)
def test_what_a_term_cannot_do_is_refused_by_name(formula, options, message):
    with pytest.raises(pb.InputError, match=message):
        build(formula, **options)


def test_the_listed_priors_are_those_of_the_model_far_from_zero():
    table = TABLE.assign(y=1700012345 + TABLE.y)
    listed = build("y ~ x", {"x": "normal(1234.5678, 0.001)"}, table).layout.priors
    centre = float(listed["Intercept"].removeprefix("normal(").split(",")[0])
    assert centre == pytest.approx(table.y.mean(), abs=0.2)
    assert listed["x"] == "normal(1234.5678, 0.001)"


def test_a_process_has_the_same_prior_in_any_units_of_its_by():
    found = []
    for unit in (1, 1e-4):
        spec = build("y ~ gp(x, by=w, k=5)", table=TABLE.assign(w=TABLE.w * unit))
        (process,) = spec.effects
        sites = {"beta": [0.0], "sigma": 1.0, "sdgp0": 1.0, "lscale0": 0.3, "zgp0": np.ones(15)}
        draws = spec.in_user_units({n: np.array(v)[None, None] for n, v in sites.items()})
        curve = draws["Intercept"][0] + process.sines.basis @ draws["b(gp(x):w)"][0, 0]
        found.append([*process.sd_prior.arguments, unit * draws["sdgp(gp(x):w)"].item(), *curve])
    np.testing.assert_allclose(*found)


@pytest.mark.parametrize("terms", ["(1 | g)", "g"])
def test_a_curve_is_found_when_its_groups_cancel_out(terms):
    table = TABLE.assign(a=20 * (pd.factorize(TABLE.g)[0] - 3.5), x=TABLE.t + 0.5)
    table["y"] = table.a * np.exp(-0.3 * table.x) + np.random.default_rng(0).normal(size=ROWS)
    spec = build(f"y ~ a * exp(-b * x); a ~ {terms}; b ~ 1; nl = TRUE", table=table)
    own = spec.model.predictors["b"]
    assert own.unit * spec.start["beta_b"][0] == pytest.approx(0.3, abs=0.05) and own.unit < 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_a_growing_series_is_estimated_as_by_least_squares():
    y = np.zeros(100)
    for k, noise in enumerate(np.random.default_rng(1).normal(size=99)):
        y[k + 1] = 1.06 * y[k] + noise
    fit = pb.fit("y ~ 0 + ar()", pd.DataFrame({"y": y}), draws=200, progress=False)
    expected = y[1:] @ y[:-1] / (y[:-1] @ y[:-1])
    assert fit.summary()["mean"]["ar[1]"] == pytest.approx(expected, abs=0.002)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
@pytest.mark.parametrize("rescor", ["TRUE", "FALSE"])
def test_the_check_sees_a_correlation_that_the_model_lacks(rescor):
    a, noise = np.random.default_rng(0).normal(size=(2, 100))
    table = pd.DataFrame({"a": a, "b": a + noise})
    fit = pb.fit(f"mvbind(a, b) ~ 1; rescor = {rescor}", table, draws=200, progress=False)
    problems = fit.check(progress=False).problems
    assert any("residual correlation with a" in p for p in problems) == (rescor == "FALSE")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
@pytest.mark.parametrize("noise", ["", " + (1 | g)"])
def test_loo_is_exact_for_rows_with_related_levels_of_their_own(noise):
    table = pd.DataFrame({"g": LEVELS, "y": TABLE.y[:9] - 50})
    priors = {"sd": "constant(1)", "sigma": "constant(0.3)"}
    formula = f"y ~ 0 + (1 | gr(g, cov=A)){noise}"
    fit = pb.fit(formula, table, priors=priors, data2={"A": KIN}, progress=False)
    loo = fit.loo(refits=0, moment_match=False, progress=False)
    precision = np.linalg.inv(KIN + (0.09 + bool(noise)) * np.eye(9))
    sd = np.diag(precision) ** -0.5
    exact = stats.norm.logpdf(precision @ table.y * sd**2, 0, sd)
    np.testing.assert_allclose(loo.pointwise, exact, atol=0.08)
    assert not loo.warnings
