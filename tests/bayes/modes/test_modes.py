import itertools
import warnings

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, sample
from scipy import special

import pullback as pb

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
# Predictors in wild units, two of them nearly collinear.
BASE = RNG.normal(size=(200, 3))
X = np.column_stack([np.ones(200), 1e6 * BASE[:, 0], 1e-4 * (BASE[:, 0] + 0.01 * BASE[:, 1])])
Y = 3 + BASE[:, 0] + BASE[:, 2]


def flat(name, *shape):
    return sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def regression():
    sample("y", dist.Normal(X @ flat("b", 3), 1.0), obs=Y)


def rate():
    deterministic("wait", 1 / (value := sample("rate", dist.Gamma(2, 1))))
    sample("y", dist.Poisson(value), obs=np.array([3, 1, 4]))


def test_discrete_sites_take_the_values_that_are_together_the_most_probable():
    y = np.array([0.9, 0.1, 0.6, 0.4, -1.5, 0.3, 0.8, 0.55])

    def chain():
        shift = sample("shift", dist.Normal(0, 1e-6))
        z = sample("z", dist.Bernoulli(0.5).expand([8]))
        factor("sticky", 0.3 * (z[1:] == z[:-1]))
        sample("y", dist.Normal(shift + z), obs=y)
        deterministic("count", z.sum())

    paths = np.array(list(itertools.product([0, 1], repeat=8)))
    best = paths[np.argmax(0.3 * (np.diff(paths) == 0).sum(1) - ((y - paths) ** 2).sum(1) / 2)]
    values = pb.optimize(pb.lower(chain)).values
    assert values["z"].tolist() == best.tolist() and values["count"] == best.sum()


def test_the_mode_is_that_of_the_constrained_posterior():
    """The posterior is Gamma(10, 4), and the log's Jacobian adds one to the shape."""
    mode = pb.optimize(pb.lower(rate))
    assert mode.values == pytest.approx({"rate": 9 / 4, "wait": 4 / 9})
    assert mode.to_frame()["mode"]["rate"] == pytest.approx(9 / 4)
    assert "2.25" in repr(mode) and '"converged": true' in mode.to_json()
    assert pb.optimize(pb.lower(rate), jacobian=True).values["rate"] == pytest.approx(10 / 4)


def test_a_normal_posterior_is_found_exactly_in_any_units():
    units = np.linalg.norm(X, axis=0)
    mean = np.linalg.lstsq(X / units, Y)[0] / units
    root = np.linalg.qr(X)[1]
    density = pb.lower(regression)
    assert np.abs(root @ (pb.optimize(density).values["b"] - mean)).max() < 1e-3
    found = pb.laplace(density, draws=20_000)
    whitened = (found.draws["b"][0] - mean) @ root.T
    np.testing.assert_allclose(whitened.T @ whitened / 20_000, np.eye(3), atol=0.04)
    assert found.pareto_k == 0 and found.efficiency > 0.999
    assert list(found.summary().index) == ["b[0]", "b[1]", "b[2]"]


def test_a_logistic_regression_is_trusted_and_close_to_nuts():
    y = np.random.default_rng(1).random(200) < special.expit(BASE @ [1, -0.5, 0])
    density = pb.lower(lambda: sample("y", dist.Bernoulli(logits=BASE @ flat("b", 3)), obs=y))
    quick, exact = pb.laplace(density, 4000).summary(), pb.sample(density, progress=False).summary()
    assert (abs(quick["mean"] - exact["mean"]) < 0.3 * exact["sd"]).all()
    np.testing.assert_allclose(quick["sd"], exact["sd"], rtol=0.1)


def schools():
    effects = sample("theta", dist.Normal(0, sample("tau", dist.HalfCauchy(5))).expand([8]))
    sample("y", dist.Normal(effects, 12), obs=np.array([28.0, 8, -3, 7, -1, 1, 18, 12]))


def test_a_funnel_is_not_trusted():
    def funnel():
        sample("x", dist.Normal(0, sample("scale", dist.LogNormal(0, 1))).expand([4]))

    with pytest.warns(pb.SamplingWarning, match="do not trust"):
        assert pb.laplace(pb.lower(funnel)).efficiency < 0.2


def test_a_density_without_a_peak_is_reported():
    with pytest.warns(UserWarning, match="did not settle"):
        assert not pb.optimize(pb.lower(schools)).converged
    with pytest.raises(pb.InputError, match="no Laplace approximation"):
        pb.laplace(pb.lower(schools))


def test_a_flat_direction_is_named():
    def model():
        sample("y", dist.Normal(flat("a") + flat("b") + flat("c") * BASE[:, 0]), obs=Y)

    with pytest.warns(UserWarning, match="flat in a direction of a, b,  ?so"):
        assert pb.optimize(pb.lower(model)).converged


def test_the_higher_of_two_modes_is_chosen_and_the_other_reported():
    def model():
        x = flat("x")
        factor("wells", 0.1 * x - 4 * (x**2 - 1) ** 2)

    with pytest.warns(UserWarning, match="several modes"):
        assert pb.optimize(pb.lower(model), starts=12).values["x"] == pytest.approx(1.003, abs=1e-3)


def test_a_mode_on_the_boundary():
    mode = pb.optimize(pb.lower(lambda: sample("sd", dist.Exponential())))
    assert mode.converged and mode.values["sd"] < 1e-6


@pytest.mark.parametrize("start", [None, 50 - 1e-13])
def test_a_bound_is_not_taken_for_the_peak(start):
    length = 160 + 8 * BASE[:, 2]

    def model():
        sample("y", dist.Normal(flat("mean"), sample("sd", dist.Uniform(0, 50))), obs=length)

    mode = pb.optimize(pb.lower(model), init=start and {"sd": start})
    assert mode.converged and mode.values["sd"] == pytest.approx(length.std(), rel=1e-4)


def test_a_corner_of_a_simplex_is_not_taken_for_the_peak():
    def model():
        shares = sample("shares", dist.Dirichlet(np.ones(3)))
        sample("y", dist.Normal(shares, 0.1), obs=np.array([0.2, 0.3, 0.5]))

    mode = pb.optimize(pb.lower(model), starts=1, init=np.array([[60.0, 60.0]]))
    np.testing.assert_allclose(mode.values["shares"], [0.2, 0.3, 0.5], atol=1e-4)


def test_entries_that_obs_mask_leaves_unused_are_not_searched():
    seen = np.arange(200) >= 4

    def model():
        sample("y", dist.Normal(flat("mean")).expand([200]), obs=Y, obs_mask=seen)

    density = pb.lower(model)
    assert pb.optimize(density).values["mean"] == pytest.approx(Y[seen].mean())
    draws = pb.laplace(density, 4000).draws
    assert draws["mean"].std() == pytest.approx(196**-0.5, rel=0.05)
    assert draws["y"][..., :4].std() == pytest.approx(1, rel=0.05)


def separated():
    sample("y", dist.Bernoulli(logits=flat("b") * BASE[:, 0]), obs=BASE[:, 0] > 0)


def one_group_without_events():
    group = np.arange(200) % 3
    logits = (group[:, None] >= np.arange(3)) @ flat("b", 3)
    sample("y", dist.Bernoulli(logits=logits), obs=(BASE[:, 0] > 0) & (group > 0))


def levels_off_beside_a_peak():
    factor("rise", -1 / sample("size", dist.ImproperUniform(dist.constraints.positive, (), ())))
    sample("y", dist.Normal(flat("mean")), obs=Y)


@pytest.mark.parametrize("model", [separated, one_group_without_events, levels_off_beside_a_peak])
def test_a_plateau_is_no_peak(model):
    with pytest.warns(UserWarning, match="level off"):
        assert not pb.optimize(pb.lower(model)).converged


def test_separated_data_have_a_peak_under_a_vague_prior():
    def model():
        slope = sample("b", dist.Normal(0, 1000))
        sample("y", dist.Bernoulli(logits=slope * np.array([-1, 1])), obs=np.array([0, 1]))

    mode = pb.optimize(pb.lower(model))
    assert mode.converged
    assert 2 * special.expit(-mode.values["b"]) == pytest.approx(mode.values["b"] / 1e6, rel=0.05)


@pytest.mark.parametrize("counts", [[0, 3, 4], pytest.param([30, 40, 0], marks=pytest.mark.slow)])
@pytest.mark.parametrize("prior", [0.9, 1.0])
def test_a_pole_on_a_bound_is_no_mode(counts, prior):
    def model(counts):
        shares = sample("shares", dist.Dirichlet(np.full(3, prior)))
        sample("counts", dist.Multinomial(counts.sum(), shares), obs=counts)

    with warnings.catch_warnings(action="ignore"):
        mode = pb.optimize(pb.lower(model, np.array(counts)))
    assert mode.converged == (prior == 1)


@pytest.mark.parametrize(("rows", "columns", "penalty"), [(40, 100, 3.0), (30, 2100, 15.0)])
def test_a_lasso_meets_its_conditions_of_optimality(rows, columns, penalty):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) * 10 ** rng.uniform(-2, 0.3, columns)
    y = 3 * x[:, :5].sum(axis=1) + rng.normal(size=rows)

    def model():
        b = sample("b", dist.Laplace(0, 1 / penalty).expand([columns]))
        sample("y", dist.Normal(x @ b), obs=y)

    mode = pb.optimize(density := pb.lower(model), starts=2)
    b = mode.values["b"]
    slopes = x.T @ (y - x @ b)
    assert mode.converged and 0 < np.count_nonzero(b) < rows
    np.testing.assert_allclose(slopes[b != 0], penalty * np.sign(b[b != 0]), atol=1e-3)
    assert np.abs(slopes[b == 0]).max() < penalty
    with pytest.raises(pb.InputError, match=r"on a kink|limited to"):
        pb.laplace(density, starts=1)


def test_a_large_model_is_climbed_in_any_units_and_its_plateau_is_no_peak():
    rng = np.random.default_rng(0)
    units, means = 10 ** rng.uniform(-5, 5, 2100), rng.normal(size=2100)

    def model(plateau):
        z = sample("z", dist.Normal(means * units, units))
        sample("total", dist.Normal((z / units).sum(), 10), obs=220.0)
        if plateau:
            separated()

    mode = pb.optimize(pb.lower(model, False), starts=1)
    assert mode.converged
    exact = means + (220 - means.sum()) / 2200
    np.testing.assert_allclose(mode.values["z"] / units, exact, atol=1e-4)
    with pytest.warns(UserWarning, match="level off"):
        assert not pb.optimize(pb.lower(model, True), starts=1).converged
