"""Models and data with mistakes in them, or with traps for a rewrite."""

import gc
import math
import tracemalloc
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample

import pullback as pb

from ...reference import assert_close, free, points

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=60), RNG.normal(size=60), RNG.integers(3, size=60)


@pytest.mark.parametrize(
    ("distribution", "data", "message"),
    [
        (lambda r: dist.Poisson(r), [3, 0, -1, 2], r"y\[2\] = -1 is outside"),
        (lambda r: dist.Poisson(r), [3, 0.5, 1.5, 2], r"y\[1\] = 0.5 .* as are 1 more"),
        (lambda r: dist.Normal(r), [[0, 1], [np.nan, 2]], r"y\[1, 0\] = nan"),
        (lambda r: dist.Gamma(r).expand([2]).to_event(1), [[1, 1], [1, -2]], r"y\[1, 1\] = -2"),
        (lambda r: dist.Categorical(logits=r * X[:3]), [1, 2, 3], r"y\[2\] = 3"),
        (lambda r: dist.Binomial(np.array([5, 2]), logits=r), [4, 3], r"y\[1\] = 3"),
        (lambda r: dist.Dirichlet(r * np.ones(2)), [[0.5, 0.5], [0.5, 0.7]], r"y\[1\] = \[0.5 0.7"),
        (lambda r: dist.HalfNormal(r), -2.0, "y = -2"),
    ],
)
def test_data_outside_the_support(distribution, data, message):
    with pytest.raises(pb.InputError, match=f"site 'y': {message}"):
        pb.lower(
            lambda: sample("y", distribution(sample("r", dist.Gamma(2.0))), obs=np.array(data))
        )


def test_a_constant_argument_outside_its_constraint():
    with pytest.raises(pb.InputError, match=r"Normal got scale = -1\.0"):
        pb.lower(lambda: sample("x", dist.Normal(0, np.array([1.0, -1.0]))))


@pytest.mark.parametrize(
    ("read", "index"),
    [
        (lambda effects: effects[GROUP + 1], 3),
        (lambda effects: effects[jnp.asarray(GROUP) - 4], -4),
        (lambda effects: jnp.take(effects, GROUP + 1), 3),
        (lambda effects: jnp.outer(effects, X[:2])[GROUP + 1, 0], 3),
        (lambda effects: effects[GROUP] * jnp.asarray(X[:3])[GROUP + 1], 3),
        (lambda effects: effects[jnp.asarray(5)], 5),
    ],
)
def test_an_index_out_of_range(read, index):
    message = f"site 'y': index {index} is out of range for an axis of size 3 at test_awkward"
    with pytest.raises(pb.InputError, match=message):
        pb.lower(lambda: sample("y", dist.Normal(read(free("effects", 3))), obs=Y))


def test_an_array_beyond_the_limit_is_refused_before_it_is_made():
    column = np.zeros((100_000, 1))
    with pytest.raises(pb.InputError, match=r"'y'.*\(100000, 100000\)"):
        pb.lower(lambda: sample("y", dist.Normal(free("b") * column[:, 0]), obs=column))


def linear(x, y):
    design = jnp.stack([x**k for k in range(6)], 1)
    mean = design @ free("b", 6) + jnp.exp(free("c") * x)
    return dist.StudentT(4, mean, 1 + x**2), y


def counts(x, y):
    return dist.Poisson(jnp.exp(free("b") * x)), np.round(np.abs(y))


def multivariate(x, y):
    mean = jnp.stack([x**k for k in range(5)], 1) @ free("b", 5, 6) / 9
    factor = jnp.tril(free("l", 6, 6), -1) / 9 + jnp.eye(6)
    return dist.MultivariateNormal(mean, scale_tril=factor), np.outer(y, X[:6])


@pytest.mark.parametrize("build", [linear, counts, multivariate])
@pytest.mark.parametrize("optimise", [True, False])
def test_a_masked_row_with_nan_is_no_row(build, optimise):
    def model(x, y, mask):
        distribution, data = build(x, y)
        with handlers.mask(mask=mask):
            sample("y", distribution, obs=data)

    keep = np.arange(60) % 7 != 3
    masked = pb.lower(model, np.where(keep, X, np.nan), np.where(keep, Y, np.nan), keep)
    masked = masked.with_passes(fold=optimise, identities=optimise, dead_code=optimise)
    dropped = pb.lower(model, X[keep], Y[keep], True)
    for x in points(dropped, radius=1):
        for ours, expected in zip(masked.value_and_grad(x), dropped.value_and_grad(x), strict=True):
            assert_close(ours, expected)


def test_a_failed_guard_is_named():
    def model():
        sample("y", dist.Uniform(-9, free("upper")), obs=Y)

    density = pb.lower(model)
    assert density.explain([Y.max() + 0.1]) is None
    assert density.value_and_grad([Y.max() - 0.1])[0] == -np.inf
    assert "site 'y' is not finite: a guard failed" in density.explain([Y.max() - 0.1])


def test_a_value_that_is_not_finite_names_site_operation_and_line():
    def model():
        x = sample("x", dist.Normal())
        sample("y", dist.Normal(jnp.log(x - 10)), obs=Y)

    line = model.__code__.co_firstlineno + 2
    assert pb.lower(model).explain([1.0]) == (
        "The log density of site 'y' is not finite: "
        f"log(-9) is nan at test_awkward_models.py:{line}. " + pb.find_nan(jnp.log, -9.0).advice
    )


def test_a_nan_in_a_predictor_is_blamed_on_the_data():
    holed = np.where(GROUP == 1, np.nan, X)
    density = pb.lower(lambda: sample("y", dist.Normal(free("b") * holed), obs=Y))
    assert "site 'y' is not finite: the data" in density.explain([1.0])


def test_a_finite_value_with_a_nan_gradient_names_the_operation():
    def model():
        x = free("x", 5)
        numpyro.factor("root", jnp.where(x > 0, jnp.sqrt(x), 0.0))

    density, x = pb.lower(model), [1.0, 2.0, -1.0, 3.0, 4.0]
    assert math.isfinite(density.value_and_grad(x)[0])
    assert "gradient of site 'root' is not finite: sqrt(-1) is nan" in density.explain(x)
    at_zero = pb.lower(lambda: numpyro.factor("root", jnp.sqrt(free("x"))))
    assert "the derivative of sqrt is inf" in at_zero.explain([0.0])


@pytest.mark.parametrize("kind", ["cells", "collinear", "rows"])
def test_a_response_near_1e8_loses_nothing(kind):
    """Against exact rational arithmetic, since XLA itself rounds the mean at 1e-8."""
    rng = np.random.default_rng(1)
    columns = rng.integers(-4, 4, size=(600, 6)) / 4 if kind == "collinear" else np.ones((600, 6))
    columns[:, 0], columns[:, 1] = 1, columns[:, 2]
    y = 1e8 + rng.normal(size=600)
    density = pb.lower(lambda: sample("y", dist.Normal(jnp.dot(columns, free("b", 6))), obs=y))
    density = density.with_passes(sufficient_statistics=kind != "rows", merge_rows=kind != "rows")
    b = np.array([1e8, 0.5, -0.25, 0.125, 0.25, -0.5])
    residuals = [
        Fraction(v) - sum(map(Fraction, row * b)) for v, row in zip(y, columns, strict=True)
    ]
    value = -float(sum(r * r for r in residuals)) / 2 - 300 * math.log(2 * math.pi)
    slopes = [
        float(sum(r * Fraction(c) for r, c in zip(residuals, col, strict=True)))
        for col in columns.T
    ]
    assert_close(density.value_and_grad(b)[0], value, 1e-12)
    assert_close(density.value_and_grad(b)[1], slopes, 1e-10)


def test_a_sum_of_differences_from_large_data_is_not_split():
    y = 1e12 + np.abs(Y)
    density = pb.lower(lambda: numpyro.factor("gap", jnp.exp(free("shift")) - y))
    shift = math.log(1e12)
    assert_close(density.value_and_grad([shift])[0], math.fsum(math.exp(shift) - y), 1e-3)


def test_subsampling_is_refused():
    def model():
        with plate("rows", 60, subsample_size=10) as rows:
            sample("y", dist.Normal(free("mu")), obs=jnp.asarray(Y)[rows])

    with pytest.raises(pb.InputError, match="plate 'rows' subsamples"):
        pb.lower(model)


def test_a_model_that_fails_is_reported_with_its_line():
    def model():
        return 1 if free("x") > 0 else 2

    with pytest.raises(pb.InputError, match=r"at test_awkward_models.py:\d+ .*jnp.where"):
        pb.lower(model)
    assert dist.Distribution.validate_args.__module__.startswith("numpyro")


@pytest.mark.slow
def test_refits_see_new_data_and_keep_no_memory():
    y = np.zeros(2000)

    def model():
        sample("y", dist.Laplace(free("mu")), obs=y)

    first = pb.lower(model)
    held = []
    tracemalloc.start()
    for refit in range(1, 41):
        y[:] = RNG.normal(refit, size=len(y))
        value = pb.lower(model).value_and_grad([0.0])[0]
        assert_close(value, -np.abs(y).sum() - len(y) * math.log(2))
        if refit % 20 == 0:
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 5 * y.nbytes
    assert_close(first.prior.with_passes(fuse=False).value_and_grad([0.0])[0], 0.0)
    assert_close(first.with_passes(fuse=False).value_and_grad([0.0])[0], -len(y) * math.log(2))


def test_the_program_grows_in_step_with_the_number_of_sites():
    def chain(count):
        level = 0.0
        for i in range(count):
            level = sample(f"x{i}", dist.Normal(level))

    small, large = (len(pb.lower(chain, count).program.instructions) for count in (20, 200))
    assert large <= 11 * small


def test_a_program_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("pullback.ir.build.MAX_NODES", 100)
    with pytest.raises(pb.InputError, match="more than 100 operations"):
        pb.lower(lambda: [sample(f"x{i}", dist.Normal(i)) for i in range(50)])
