"""Predictions for new arguments: local latent variables, forecasts, and the guards on the data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import expit

import pullback as pb

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::pullback.SamplingWarning")
slow = pytest.mark.slow

RNG = np.random.default_rng(0)
X = np.linspace(-3, 3, 12)
Y = X + 3 * RNG.normal(size=12)


def assert_standard_normal(values):
    assert stats.kstest(np.ravel(values), "norm").pvalue > 1e-3


def with_row_effects(data, y=None):
    x = np.asarray(data["x"])
    slope = numpyro.sample("slope", dist.Normal())
    effect = numpyro.sample("effect", dist.Normal(0, 3).expand([len(x)]).to_event(1))
    numpyro.sample("y", dist.Normal(slope * x + effect, 0.01).to_event(1), obs=y)


@pytest.fixture(scope="module")
def rows():
    return pb.laplace(pb.lower(with_row_effects, {"x": X}, Y), 400)


@pytest.mark.parametrize(
    "data",
    [
        {"x": X + 1},
        {"x": X[:5]},
        pytest.param({"x": np.r_[X, 0]}, marks=slow),
        pytest.param({"x": (X + 1).tolist()}, marks=slow),
        pytest.param(pd.DataFrame({"x": X + 1}), marks=slow),
    ],
)
def test_new_rows_get_new_effects_however_many_they_are(rows, data):
    mean = rows.draws["slope"][..., None] * np.asarray(data["x"])
    new = rows.predict(data)
    assert_standard_normal(new["effect"] / 3)
    assert abs(new["y"] - mean - new["effect"]).max() < 0.1 and new["y"].std(axis=1).min() > 2


def test_the_fitted_rows_keep_their_effects(rows):
    assert abs(rows.predict({"x": X.copy()})["y"] - Y).max() < 0.1


def test_new_rows_get_new_classes():
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 3))
        with numpyro.plate("row", len(x)):
            z = numpyro.sample("z", dist.Bernoulli(logits=slope * x))
            numpyro.sample("y", dist.Normal(10.0 * z, 1), obs=y)

    posterior = pb.laplace(pb.lower(model, X, 10.0 * (X > 0)))
    expected = expit(posterior.draws["slope"]).mean()
    np.testing.assert_allclose(posterior.predict(np.ones(12))["z"].mean((0, 1)), expected, 0, 0.06)


def test_the_likelihood_of_new_rows_averages_over_their_effects():
    def model(y):
        effect = numpyro.sample("effect", dist.Normal().expand([len(y)]))
        numpyro.sample("y", dist.Normal(effect, 1), obs=y)

    terms = pb.laplace(pb.lower(model, X), 4000).log_likelihood(-X)["y"]
    np.testing.assert_allclose(np.exp(terms).mean((0, 1)), stats.norm.pdf(X, 0, 2**0.5), 0.15)


def test_effects_that_are_indexed_stay_with_their_groups_even_if_each_has_one_row():
    def model(person, dose, y=None):
        level = numpyro.sample("level", dist.Normal(0, 5).expand([person.max() + 1]))
        numpyro.sample("y", dist.Normal(level[person] + dose, 0.01), obs=y)

    posterior = pb.laplace(pb.lower(model, np.arange(12), 0 * X, Y), 50)
    assert abs(posterior.predict(np.arange(12), X)["y"] - Y - X).max() < 0.1


@slow
def test_a_process_over_the_rows_is_never_taken_for_one_at_other_rows():
    def process(x, y=None):
        kernel = np.exp(-np.abs(x[:, None] - x))
        f = numpyro.sample("f", dist.MultivariateNormal(0 * x, kernel))
        numpyro.sample("y", dist.Normal(f), obs=y)

    def walk(x, y=None):
        steps = numpyro.sample("steps", dist.Normal().expand([len(x)]))
        numpyro.sample("y", dist.Normal(jnp.cumsum(steps) + x, 0.01), obs=y)

    at_places, in_time = (pb.laplace(pb.lower(model, X, Y), 50) for model in (process, walk))
    for posterior, site in ((at_places, "f"), (in_time, "steps")):
        for x in (2 * X, np.arange(15.0)):
            with pytest.raises(pb.InputError, match=rf"keep_sites=\['{site}'\]"):
                posterior.predict(x)
    with pytest.raises(pb.InputError, match="cannot be continued"):
        at_places.predict(np.r_[X, 4], keep_sites="f")
    assert abs(in_time.predict(X + 1, keep_sites="steps")["y"] - Y - 1).max() < 0.1
    longer = in_time.predict(np.r_[X, 0, 0])
    assert abs(longer["y"][..., :12] - Y).max() < 0.1
    assert_standard_normal(longer["steps"][..., 12:])


def random_walk(drift, y=None):
    def step(level, own):
        level = numpyro.sample("level", dist.Normal(level + own, 2))
        return level, level

    numpyro.sample("y", dist.Normal(scan(step, 0.0, drift)[1], 0.5), obs=y)


@pytest.fixture(scope="module")
def walk():
    return pb.laplace(pb.lower(random_walk, X, Y), 400)


def test_a_latent_scan_goes_on_from_its_fitted_steps(walk):
    new = walk.predict(drift := np.r_[X, 5.0, -1.0, 0.0])
    np.testing.assert_array_equal(new["level"][..., :12], walk.draws["level"])
    assert_standard_normal((np.diff(new["level"])[..., 11:] - drift[12:]) / 2)
    assert_standard_normal((new["y"] - new["level"]) / 0.5)


@slow
def test_a_scan_over_other_data_is_a_new_series_and_a_shorter_one_its_beginning(walk):
    assert_standard_normal((walk.predict(X[:5])["y"] - walk.draws["level"][..., :5]) / 0.5)
    with pytest.raises(pb.InputError, match="'level' has its size from the argument drift"):
        walk.predict(-X)
    new = walk.predict(-X, redraw_sites="level")
    assert_standard_normal((np.diff(new["level"], prepend=0) + X) / 2)


@slow
def test_a_scan_that_is_conditioned_on_its_past_is_forecast():
    def model(y, future=0):
        phi = numpyro.sample("phi", dist.Normal())

        def step(last, _):
            return numpyro.sample("y", dist.Normal(phi * last, 1)), None

        with numpyro.handlers.condition(data={"y": jnp.asarray(y)}):
            scan(step, jnp.zeros(()), None, length=len(y) + future)

    posterior = pb.laplace(pb.lower(model, Y), 400)
    y, phi = posterior.predict(Y, future=3)["y"], posterior.draws["phi"][..., None]
    assert (y[..., :12] == Y).all()
    assert_standard_normal(y[..., 12:] - phi * y[..., 11:-1])


def lags_in_a_loop(y, future=0):
    phi, last = numpyro.sample("phi", dist.Normal()), 0.0
    for t in range(len(y) + future):
        name, seen = (f"y{t}", y[t]) if t < len(y) else ("next", None)
        last = numpyro.sample(name, dist.Normal(phi * last), obs=seen)


def lags_in_a_scan(y, future=0):
    phi = numpyro.sample("phi", dist.Normal())

    def step(last, seen):
        return numpyro.sample("y", dist.Normal(phi * last), obs=seen), None

    last, _ = scan(step, 0.0, y)
    if future:
        numpyro.sample("next", dist.Normal(phi * last))


@pytest.mark.parametrize("model", [lags_in_a_loop, pytest.param(lags_in_a_scan, marks=slow)])
def test_a_forecast_starts_from_the_data_and_not_from_their_replicates(model):
    posterior = pb.laplace(pb.lower(model, Y[:3]), 400)
    ahead = posterior.predict(np.r_[Y[:2], 30], future=1)["next"]
    assert_standard_normal(ahead - 30 * posterior.draws["phi"])


@pytest.mark.parametrize("is_padded", [False, pytest.param(True, marks=slow)])
def test_a_forecast_is_refused_if_its_latent_state_would_ignore_new_data(is_padded):
    def model(y, future=0):
        level = jnp.cumsum(numpyro.sample("steps", dist.Normal().expand([len(y)])))
        seen = ~np.isnan(y)
        numpyro.sample("y", dist.Normal(level, 0.01), obs=y, obs_mask=seen if is_padded else None)
        if future:
            numpyro.sample("next", dist.Normal(level[-1]))

    def forecast(y):
        if is_padded:
            return posterior.predict(np.r_[y, np.nan])["y"][..., -1]
        return posterior.predict(y, future=1)["next"]

    posterior = pb.laplace(pb.lower(model, Y), 400)
    assert_standard_normal(forecast(Y) - Y[-1])
    with pytest.raises(pb.InputError, match="without regard to the new data of 'y"):
        forecast(np.r_[Y, 9])


def test_effects_that_blocks_of_rows_share_are_not_taken_for_those_of_rows():
    def model(x, y=None):
        week = numpyro.sample("week", dist.Normal(0, 3).expand([len(x) // 4]))
        numpyro.sample("y", dist.Normal(jnp.repeat(week, 4) + x), obs=y)

    posterior = pb.laplace(pb.lower(model, X, Y), 400)
    longer = posterior.predict(np.r_[X, X[:4]])["week"]
    np.testing.assert_array_equal(longer[..., :3], posterior.draws["week"])
    assert_standard_normal(longer[..., 3] / 3)
    with pytest.raises(pb.InputError, match="several rows share"):
        posterior.predict(X + 1)


NOISES = {
    "bernoulli": lambda eta: dist.Bernoulli(logits=eta),
    "poisson": lambda eta: dist.Poisson(jnp.exp(eta)),
    "categorical": lambda eta: dist.Categorical(logits=jnp.stack([0 * eta, eta], -1)),
    "by xla": lambda eta: dist.ZeroInflatedPoisson(0.2, jnp.exp(eta)),
    "scaled": lambda eta: dist.Normal(0, eta + 20),
    "scaled by xla": lambda eta: dist.Gumbel(0, eta + 20),
}


def grouped(kind, group, x, y=None):
    effect = numpyro.sample("effect", dist.Normal().expand([3]))
    numpyro.sample("y", NOISES[kind](effect[group] + x), obs=y)


def fitted(kind):
    return pb.laplace(pb.lower(grouped, kind, np.arange(12) % 3, X, 1 * (X > 0)), 20)


@pytest.mark.parametrize(
    "kind", ["poisson", *(pytest.param(k, marks=slow) for k in NOISES if k != "poisson")]
)
def test_a_missing_predictor_gives_nan_in_its_row_alone(kind):
    with pytest.warns(UserWarning, match=r"y\[1\] has draws that are NaN"):
        y = fitted(kind).predict(kind, np.arange(3), np.array([0, np.nan, 1]))["y"]
    assert np.isnan(y[..., 1]).all() and np.isfinite(y[..., ::2]).all()


@pytest.mark.parametrize("kind", [pytest.param("scaled", marks=slow), "scaled by xla"])
def test_indices_and_parameters_are_guarded_whoever_draws(kind):
    posterior = fitted(kind)
    for group, x, cause in ((7, 0, "index 7 is out"), (-1, 0, "missing cat"), (0, -50, "below 0")):
        with pytest.raises(pb.InputError, match=cause):
            posterior.predict(kind, np.array([0, group]), np.array([0.0, x]))


@slow
def test_a_missing_class_is_not_passed_on_and_new_data_must_be_in_the_support():
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal())
        with numpyro.plate("row", len(x)):
            z = numpyro.sample("z", dist.Bernoulli(logits=slope * x))
            numpyro.sample("y", dist.Poisson(1.0 + z), obs=y)

    posterior = pb.laplace(pb.lower(model, X, np.arange(12) % 3), 20)
    with pytest.raises(pb.InputError, match=r"z\[1\] cannot be drawn.*NaN"):
        posterior.predict(np.array([0, np.nan]))
    with pytest.raises(pb.InputError, match="outside the support"):
        posterior.log_likelihood(np.zeros(2), np.array([1, -1]))


def effects_of(x, y):
    effect = numpyro.sample("effect", dist.Normal(0, 3).expand([len(x)]))
    numpyro.sample("y", dist.Normal(x + effect, 0.01), obs=y)


@pytest.mark.parametrize(
    ("rows_of", "count"),
    [
        (np.diff, 11),
        pytest.param(lambda x: x.reshape(-1, 2).mean(1), 6, marks=slow),
        pytest.param(lambda x: x[x > 0], 6, marks=slow),
    ],
)
def test_rows_that_are_derived_from_an_argument_get_new_effects(rows_of, count):
    posterior = pb.laplace(pb.lower(lambda x, y=None: effects_of(rows_of(x), y), X, Y[:count]), 400)
    assert_standard_normal((posterior.predict(2 * X)["y"] - rows_of(2 * X)) / 3)
    terms = posterior.log_likelihood(2 * X, Y[:count])["y"]
    assert terms.std(axis=1).min() > 1e4  # the fitted effects hardly vary


@slow
def test_a_stated_number_of_rows_is_doubled_with_them():
    def model(count, x, y=None):
        effects_of(np.diff(x).reshape(count - 1), y)

    posterior = pb.laplace(pb.lower(model, 12, X, Y[1:]), 400)
    assert_standard_normal(posterior.predict(12, 2 * X)["effect"] / 3)


@pytest.mark.parametrize("count", [2, *(pytest.param(n, marks=slow) for n in (0, 1, 3))])
def test_missing_predictors_of_new_rows_are_imputed_anew(count):
    def model(x, y=None):
        missing = np.flatnonzero(np.isnan(x))
        filled = numpyro.sample("filled", dist.Normal().expand([len(missing)]))
        numpyro.sample("y", dist.Normal(jnp.asarray(x).at[missing].set(filled), 0.01), obs=y)

    posterior = pb.laplace(pb.lower(model, np.r_[np.nan, X[1:-1], np.nan], X), 400)
    y = posterior.predict(np.r_[5.0, [np.nan] * count])["y"]
    assert_standard_normal(np.dstack([(y[..., :1] - 5) / 0.01, y[..., 1:]]))


def test_sites_that_a_loop_makes_for_each_row_are_drawn_anew():
    def model(x, y=(None,) * 9):
        level = numpyro.sample("level", dist.Normal(5, 0.01))
        for row in range(len(x)):
            effect = numpyro.sample(f"effect{row}", dist.Normal())
            numpyro.sample(f"y{row}", dist.Normal(level + x[row] + effect, 0.01), obs=y[row])

    new = pb.laplace(pb.lower(model, np.arange(2.0), np.full(2, 9.0)), 400).predict(np.zeros(3))
    assert "level" not in new
    assert_standard_normal([new[f"y{row}"] - 5 for row in range(3)])


def test_rows_keep_their_effects_when_other_data_change():
    def model(x, w, y=None, v=None):
        effects_of(x, y)
        numpyro.sample("v", dist.Normal(w), obs=v)

    posterior = pb.laplace(pb.lower(model, X, X, Y, Y), 50)
    assert abs(posterior.predict(X, X + 1)["y"] - Y).max() < 0.1


@slow
def test_coefficients_stay_even_if_each_bears_on_one_row():
    def model(design, y=None):
        b = numpyro.sample("b", dist.Normal(0, 9).expand([design.shape[1]]))
        numpyro.sample("y", dist.Normal(design @ b, 0.01), obs=y)

    posterior = pb.laplace(pb.lower(model, np.eye(12), Y), 50)
    assert abs(posterior.predict(2 * np.eye(12))["y"] - 2 * Y).max() < 0.2


def test_counts_do_not_saturate():
    y = fitted("poisson").predict("poisson", np.zeros(2, int), np.array([50.0, 60.0]))["y"]
    np.testing.assert_allclose(y[..., 1] / y[..., 0], np.exp(10))


def people(read, person, x, y=None):
    with numpyro.plate("people", len(person)):
        u = numpyro.sample("u", dist.Normal(0, 5))
        v = numpyro.sample("v", dist.Normal(u, 1))
    index = np.arange(len(person))[::-1] if read == "counted" else person
    if read == "also whole":
        numpyro.factor("centred", -(u.mean() ** 2))
    numpyro.sample("y", dist.Normal((u + v)[index] + x, 0.01), obs=y)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("read", ["by argument", "also whole"])
def test_effects_that_an_argument_indexes_stay_even_if_the_rows_give_their_number(read):
    person = np.arange(12)
    posterior = pb.laplace(pb.lower(people, read, person, X, Y), 50)
    assert abs(posterior.predict(read, person, X + 1)["y"] - Y - 1).max() < 0.1
    assert abs(posterior.predict(read, person[::-1], X[::-1])["y"] - Y[::-1]).max() < 0.1
    with pytest.raises(pb.InputError, match=r"keep_sites=\['u', 'v'\]"):
        posterior.predict(read, person[:5], X[:5])


@slow
def test_effects_under_an_index_that_counts_the_rows_are_drawn_anew():
    posterior = pb.laplace(pb.lower(people, "counted", np.arange(12), X, Y), 400)
    assert_standard_normal(posterior.predict("counted", np.arange(12), X + 1)["u"] / 5)


def test_a_missing_predictor_that_a_comparison_hides_is_warned_of():
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(jnp.where(x > 0, b[0], b[1])), obs=y)

    posterior, x = pb.laplace(pb.lower(model, X, Y), 20), np.array([np.nan, 1])
    with pytest.warns(UserWarning, match="argument x has NaN"):
        posterior.predict(x)
    with pytest.warns(UserWarning, match="argument x has NaN"):
        posterior.log_likelihood(x, np.ones(2))


@pytest.mark.parametrize(
    "kind", ["bernoulli", *(pytest.param(k, marks=slow) for k in NOISES if k != "bernoulli")]
)
def test_a_missing_predictor_gives_a_likelihood_of_nan_in_its_row_alone(kind):
    x = np.array([0, np.nan, 1])
    with pytest.warns(UserWarning, match=r"y\[1\] has draws that are NaN"):
        terms = fitted(kind).log_likelihood(kind, np.arange(3), x, np.ones(3, int))["y"]
    assert np.isnan(terms[..., 1]).all() and np.isfinite(terms[..., ::2]).all()


@slow
def test_rows_along_a_later_axis_get_new_effects():
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal().expand([len(x)]))
        e = numpyro.sample("e", dist.Normal().expand([x.shape[1]]))
        numpyro.sample("y", dist.Normal(b @ x + numpyro.deterministic("own", e), 0.01), obs=y)

    x = np.stack([X, X**2])
    assert_standard_normal(pb.laplace(pb.lower(model, x, Y), 400).predict(0 * x)["own"])


@slow
def test_new_rows_of_a_fitted_group_are_scored_with_its_discrete_effect():
    def model(group, y=None):
        shift = numpyro.sample("shift", dist.Normal(0, 1e-3))
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([3]))
        numpyro.sample("y", dist.Normal(shift + 4 * z[group]), obs=y)

    group = np.arange(12) % 3
    posterior = pb.laplace(pb.lower(model, group, 4.0 * (group == 2)), 50)
    terms = posterior.log_likelihood(np.array([0, 2]), np.array([4.0, 4.0]))["y"]
    np.testing.assert_allclose(terms.mean((0, 1)), [-8.919, -0.919], atol=0.01)


@pytest.mark.parametrize("count", [12, pytest.param(5, marks=slow)])
def test_rows_whose_number_is_stated_get_new_effects_in_the_likelihood(count):
    def model(n, y):
        with numpyro.plate("rows", n):
            numpyro.sample("y", dist.Normal(numpyro.sample("e", dist.Normal()), 1), obs=y)

    terms = pb.laplace(pb.lower(model, 12, 3 + X), 400).log_likelihood(count, np.zeros(count))
    assert np.exp(terms["y"]).mean() == pytest.approx(stats.norm.pdf(0, 0, 2**0.5), rel=0.04)


@slow
def test_coefficients_stay_under_a_square_design_with_a_table_of_prior_scales():
    def model(x, scales, y=None):
        numpyro.sample("y", dist.Normal(x @ numpyro.sample("b", dist.Normal(0, scales))), obs=y)

    posterior = pb.laplace(pb.lower(model, np.eye(12), np.full(12, 5.0), Y), 100)
    new = posterior.predict(2 * np.eye(12), np.full(12, 5.0))
    assert_standard_normal(new["y"] - 2 * posterior.draws["b"])


@slow
def test_either_axis_may_hold_the_rows_while_the_first_keeps_its_length():
    def model(y):
        gene = numpyro.sample("gene", dist.Normal(0, 5).expand([len(y), 1]))
        sample = numpyro.sample("sample", dist.Normal().expand(y.shape[1:]))
        numpyro.sample("y", dist.Normal(gene + sample, 0.01), obs=y)

    y = np.add.outer([5, -5, 2], X)
    posterior = pb.laplace(pb.lower(model, y), 200)
    for other in (y[:, :5] + 1, y + 1):
        with pytest.raises(pb.InputError, match=r"either of its axes.*keep_sites=\['gene'\]"):
            posterior.predict(other)
    new = posterior.predict(y[:, :5] + 1, keep_sites="gene")
    assert_standard_normal((new["y"] - posterior.draws["gene"])[:, :, 0])
    assert_standard_normal(posterior.predict(y[:2] + 1)["gene"] / 5)


@slow
def test_a_latent_state_is_not_forecast_from_data_that_it_has_not_seen():
    def model(y, future=0):
        def step(level, _):
            level = numpyro.sample("level", dist.Normal(level, 2))
            return level, numpyro.sample("y", dist.Normal(level, 0.5))

        with numpyro.handlers.condition(data={"y": jnp.asarray(y)}):
            scan(step, 0.0, None, length=len(y) + future)

    posterior = pb.laplace(pb.lower(model, Y), 400)
    ahead = posterior.predict(Y, future=1)["y"][..., -1] - posterior.draws["level"][..., -1]
    assert_standard_normal(ahead / np.hypot(2, 0.5))
    for other in (np.r_[Y, 1.0], Y[:6], Y + 3):
        with pytest.raises(pb.InputError, match="fit the model to them"):
            posterior.predict(other, future=1)


@pytest.mark.parametrize("hidden", ["by obs_mask", pytest.param("by mask", marks=slow)])
def test_rows_that_were_masked_are_drawn_from_the_model_once_they_are_not(hidden):
    def model(shown):
        mean = numpyro.sample("mean", dist.Normal(100, 0.01))
        with numpyro.plate("rows", 12):
            if hidden == "by obs_mask":
                return numpyro.sample("y", dist.Normal(mean), obs=100 + X, obs_mask=~shown)
            with numpyro.handlers.mask(mask=shown):
                z = numpyro.sample("z", dist.Bernoulli(1e-6))
                return numpyro.sample("y", dist.Normal(mean + 10 * z), obs=100 + X)

    posterior = pb.laplace(pb.lower(model, X > 0), 100)
    assert_standard_normal(posterior.predict(np.ones(12, bool))["y"][..., X < 0] - 100)


@slow
def test_steps_that_no_data_saw_follow_new_covariates_and_other_data_make_a_new_series():
    def model(drift, y):
        def step(level, own):
            return (numpyro.sample("level", dist.Normal(level + own, 2)),) * 2

        numpyro.sample("y", dist.Normal(scan(step, 0.0, drift)[1][:12], 0.5), obs=y)

    posterior = pb.laplace(pb.lower(model, np.zeros(14), Y), 400)
    level = posterior.predict(np.r_[np.zeros(12), 10, 0], Y)["level"]
    np.testing.assert_array_equal(level[..., :12], posterior.draws["level"][..., :12])
    assert_standard_normal((np.diff(level)[..., 11:] - [10, 0]) / 2)
    for arguments in [(np.ones(14), Y), (np.zeros(14), -Y)]:
        with pytest.raises(pb.InputError, match="redraw_sites"):
            posterior.predict(*arguments)
        level = posterior.predict(*arguments, redraw_sites="level")["level"]
        assert_standard_normal((np.diff(level, prepend=0) - arguments[0]) / 2)


@slow
def test_the_latent_variables_of_test_rows_follow_their_predictors():
    def model(tested):
        u = numpyro.sample("u", dist.Normal(np.r_[X, tested]))
        numpyro.sample("next", dist.Normal(u[12:], 0.1))
        numpyro.sample("y", dist.Normal(u[:12], 0.1), obs=Y)

    posterior = pb.laplace(pb.lower(model, np.zeros(2)), 200)
    new = posterior.predict(np.array([0.0, 20.0]))
    np.testing.assert_array_equal(new["u"][..., :13], posterior.draws["u"][..., :13])
    assert_standard_normal(new["u"][..., 13] - 20)
    assert_standard_normal((new["next"] - new["u"][..., 12:]) / 0.1)


@slow
def test_a_mask_changes_neither_the_other_rows_of_a_mixture_nor_its_own_predictions():
    def model(shown):
        mean = numpyro.sample("mean", dist.Normal(0, 1e-4))
        with numpyro.plate("rows", len(shown)), numpyro.handlers.mask(mask=shown):
            z = numpyro.sample("z", dist.Bernoulli(0.1))
            numpyro.sample("y", dist.Normal(mean + 4 * z), obs=2 + X[: len(shown)])

    posterior = pb.laplace(pb.lower(model, X > 0), 400)
    assert posterior.predict()["y"][..., X < 0].mean() == pytest.approx(0.4, abs=0.1)
    exact = np.log(0.9 * stats.norm.pdf(2 + X) + 0.1 * stats.norm.pdf(X - 2))
    terms = posterior.log_likelihood(np.ones(12, bool))["y"]
    np.testing.assert_allclose(terms[0, 0], exact, atol=0.01)


@slow
def test_large_counts_have_their_spread_when_xla_draws_them():
    def model():
        rate = 1e9 + numpyro.sample("shift", dist.Normal())
        numpyro.sample("y", dist.ZeroInflatedPoisson(1e-9, rate), obs=np.full(20, 10**9))

    assert_standard_normal((pb.laplace(pb.lower(model), 100).predict()["y"] - 1e9) / 1e9**0.5)


def level_by_length(times, y=None):
    def step(level, _):
        return (numpyro.sample("level", dist.Normal(level, 2)),) * 2

    numpyro.sample("y", dist.Normal(scan(step, 0.0, None, len(times))[1], 0.5), obs=y)


def by_label(labels, y=None):
    effects_of(np.zeros(len(labels)), y)


def fixed_size(x, y=None):
    with numpyro.plate("rows", 12):
        numpyro.sample("y", dist.Normal(x + numpyro.sample("effect", dist.Normal()), 1), obs=y)


def described_groups(z, y=None):
    raw = numpyro.sample("raw", dist.Normal().expand([len(z)]))
    numpyro.sample("y", dist.Normal((z + raw)[np.arange(len(Y)) % 3]), obs=y)


def surveyed_groups(w, y=None):
    level = numpyro.sample("level", dist.Normal().expand([len(w)]))
    numpyro.sample("w", dist.Normal(level), obs=w)
    numpyro.sample("y", dist.Normal(level[np.arange(len(Y)) % 3]), obs=Y)


def coded_inside(labels, y=None):
    names, codes = np.unique(labels, return_inverse=True)
    level = numpyro.sample("level", dist.Normal().expand([len(names)]))
    numpyro.sample("y", dist.Normal(level[codes]), obs=y)


def measured(w, y=None):
    true = numpyro.sample("true", dist.Normal().expand([len(w)]))
    numpyro.sample("w", dist.Normal(true), obs=w)
    numpyro.sample("y", dist.Normal(true), obs=y)


def shifted_groups(shift, y=None):
    mean = numpyro.sample("mean", dist.Normal())
    level = numpyro.sample("level", dist.Normal(mean + shift).expand([3]))
    numpyro.sample("y", dist.Normal(level[np.arange(len(Y)) % 3]), obs=y)


@pytest.mark.parametrize(
    ("model", "old", "new", "site"),
    [
        (level_by_length, np.arange(12), np.arange(12, 24), "level"),
        (fixed_size, X, X + 1, "effect"),
        pytest.param(described_groups, np.zeros(3), np.ones(3), "raw", marks=slow),
        pytest.param(coded_inside, list("abc") * 4, list("abz"), "level", marks=slow),
        pytest.param(surveyed_groups, np.zeros(3), np.ones(3), "level", marks=slow),
        pytest.param(measured, X, X[:5] + 1, "true", marks=slow),
        pytest.param(shifted_groups, 0.0, 1.0, "level", marks=slow),
    ],
)
def test_what_the_arguments_leave_open_is_refused_until_the_caller_says(model, old, new, site):
    posterior = pb.laplace(pb.lower(model, old, Y), 100)
    with pytest.raises(pb.InputError, match=rf"keep_sites=\['{site}'\].*redraw_sites"):
        posterior.predict(new)
    assert site in posterior.predict(new, redraw_sites=site)
    assert site not in posterior.predict(new, keep_sites=site)


@slow
def test_rows_with_other_labels_are_new_though_the_model_only_counts_them():
    posterior = pb.laplace(pb.lower(by_label, list("abcdefghijkl"), Y), 100)
    assert abs(posterior.predict(list("abcdefghijkl"))["y"] - Y).max() < 0.1
    assert_standard_normal(posterior.predict(list("mnopqrstuvwx"))["y"] / 3)


CODINGS = {
    "by appearance": (lambda g: np.eye(3)[pd.factorize(g)[0]], [2, 1, 0]),
    "sorted": (lambda g: np.eye(3)[np.unique(g, return_inverse=True)[1]], [2, 1]),
    "dummies": (lambda g: pd.get_dummies(g).to_numpy(float), [1, 2, 3]),
    "standardised": (lambda g: np.vander((g - g.mean()) / g.std(ddof=1), 3), [0, 1]),
    "by the largest": (lambda g: np.vander(g / g.max(), 3), [0, 4]),
}


@pytest.mark.parametrize(
    "kind", [k if k == "sorted" else pytest.param(k, marks=slow) for k in CODINGS]
)
def test_rows_that_the_model_would_code_otherwise_than_the_fitted_ones_are_refused(kind):
    def model(group, y=None):
        b = numpyro.sample("b", dist.Normal(0, 99).expand([3]))
        numpyro.sample("y", dist.Normal(coded(group) @ b, 0.01), obs=y)

    (coded, other), group = CODINGS[kind], np.arange(12) % 3
    posterior = pb.laplace(pb.lower(model, group, 5.0 * group), 20)
    assert abs(posterior.predict(np.sort(group))["y"] - 5 * np.sort(group)).max() < 0.1
    with pytest.raises(pb.InputError, match=r"which other rows.*keep_sites=\['b'\]"):
        posterior.predict(np.array(other))
    anew = posterior.predict(np.array(other), keep_sites="b")["y"]
    assert abs(anew - posterior.draws["b"] @ coded(np.array(other)).T).max() < 0.1


def test_columns_are_taken_by_name_and_a_column_is_not_paired_with_a_vector():
    def model(table, offset, y=None):
        b = numpyro.sample("b", dist.Normal(0, 9).expand([2]))
        numpyro.sample("y", dist.Normal(table.to_numpy() @ b + offset, 0.01), obs=y)

    table = pd.DataFrame({"u": X, "v": Y})
    posterior = pb.laplace(pb.lower(model, table, X, 3 * X), 20)
    assert abs(posterior.predict(table[["v", "u"]], X)["y"] - 3 * X).max() < 0.1
    with pytest.raises(pb.InputError, match=r"offset has shape \(12, 1\).*every pair"):
        posterior.predict(table, X[:, None])
    assert posterior.predict(table[:1], X[:, None])["y"].shape == (1, 20, 12, 1)


def test_a_setting_that_changes_the_likelihood_cannot_be_left_out():
    def model(x, y=None, noisy=False, width=1.0):
        slope = numpyro.sample("slope", dist.Normal(0, width))
        sd = numpyro.sample("sd", dist.LogNormal()) if noisy else 1.0
        numpyro.sample("y", dist.Normal(slope * x, sd), obs=y)

    posterior = pb.laplace(pb.lower(model, X, Y, True, width=9.0), 20)
    with pytest.raises(pb.InputError, match=r"noisy=True.*default, False.*'y'"):
        posterior.predict(X[:2])
    slope, sd = posterior.draws["slope"], posterior.draws["sd"]
    for noisy, scale in (True, sd), (False, 1.0):  # the prior's width may be left out
        found = posterior.log_likelihood(X[:1], Y[:1], noisy)["y"][..., 0]
        np.testing.assert_allclose(found, stats.norm.logpdf(Y[0], slope * X[0], scale))


def test_a_site_can_be_drawn_anew_for_the_fitted_data(rows):
    assert_standard_normal(rows.predict(redraw_sites="effect")["effect"] / 3)
