"""Supports, arguments and shapes are guarded wherever a site stands. SciPy gives the values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from scipy import stats
from tests.reference import agreeing, free

import pullback as pb

Y = np.array([[0.5, 2.0, 1.0], [1.5, 0.2, 0.1], [0.3, 0.4, 2.5]])
X, HITS = np.array([0.1, 0.2, 0.5, 1.0]), np.array([0, 1, 1, 1])


def each_row(site, y):
    scan(lambda _, row: (None, site(row)), None, y)


def in_branch(site, y):
    cond(True, site, site, y)


def in_plate(site, y):
    with plate("columns", 3):
        return site(y)


PLACES = {
    "scan": each_row,
    "cond": in_branch,
    "scan in scan": lambda site, y: each_row(lambda row: each_row(site, row), y),
    "cond in scan": lambda site, y: each_row(lambda row: in_branch(site, row), y),
    "scan in cond": lambda site, y: in_branch(lambda rows: each_row(site, rows), y),
    "plate in scan": lambda site, y: each_row(lambda row: in_plate(site, row), y),
}


def placed(place, make, y):
    def model():
        top = free("top")

        def site(y):
            return sample("y", make(top * jnp.ones(jnp.shape(y))), obs=y)

        PLACES[place](site, y)

    return model


@pytest.mark.parametrize("place", PLACES)
def test_a_support_holds_inside_control_flow(place):
    density = pb.lower(placed(place, lambda top: dist.Uniform(0.0, top), Y))
    assert density.value_and_grad([3.0])[0] == pytest.approx(-9 * np.log(3))
    assert density.value_and_grad([2.2])[0] == -np.inf
    assert "outside the support" in density.explain([2.2])
    with pytest.raises(pb.InputError, match=r"y\[1, 2\] = -0.05 is outside the support"):
        pb.lower(placed(place, lambda top: dist.Exponential(jnp.exp(top)), Y - 0.15))


@pytest.mark.parametrize("transform", [jax.vmap, jax.jit])
def test_a_distribution_that_is_passed_to_a_transformation_keeps_its_support(transform):
    def model(**options):
        uniform = dist.Uniform(np.zeros((3, 3)), free("top", 3, 3), **options)
        factor("y", transform(lambda each, y: each.log_prob(y))(uniform, Y))

    guarded, plain = pb.lower(model), pb.lower(model, validate_args=False)
    high, low = np.full(9, 3.0), np.full(9, 2.2)
    assert guarded.value_and_grad(high)[0] == pytest.approx(plain.value_and_grad(high)[0])
    assert guarded.value_and_grad(low)[0] == -np.inf < plain.value_and_grad(low)[0]


def test_each_step_of_a_scan_keeps_its_own_ends():
    def model():
        top = free("top")

        def step(_, row):
            return None, sample("y", dist.Uniform(row.min() - 0.01, top * np.ones(3)), obs=row)

        scan(step, None, Y)

    exact = -3 * np.log(3.01 - Y.min(axis=1)).sum()
    assert pb.lower(model).value_and_grad([3.0])[0] == pytest.approx(exact)


@pytest.mark.parametrize(
    "make",
    [
        lambda top: dist.Uniform(0.0, top).mask(np.array([True, True, False])),
        lambda top: dist.Uniform(0.0, top, validate_args=False),
    ],
)
def test_masks_and_the_switch_are_obeyed_in_a_scan(make):
    assert np.isfinite(pb.lower(placed("scan", make, Y)).value_and_grad([2.2])[0])


def two(p):
    return jnp.stack([1 - p, p], -1)


# Of a probability. Each is valid while that is within [0, 1].
SITES = {
    "Bernoulli": lambda p: sample("y", dist.Bernoulli(p), obs=HITS),
    "Binomial": lambda p: sample("y", dist.Binomial(1, p).to_event(1), obs=HITS),
    "Categorical": lambda p: sample("y", dist.Categorical(two(p)), obs=HITS),
    "Multinomial": lambda p: sample("y", dist.Multinomial(1, two(p)), obs=two(HITS)),
    "factor": lambda p: factor("y", dist.Bernoulli(p).log_prob(HITS).sum()),
    "scan": lambda p: each_row(
        lambda row: sample("y", dist.Bernoulli(row[0]), obs=row[1]), (p, HITS)
    ),
    "weights": lambda p: sample(
        "y",
        dist.MixtureSameFamily(dist.Categorical(two(p)), dist.Bernoulli(np.array([0.0, 1.0]))),
        obs=HITS,
    ),
    "components": lambda p: sample(
        "y",
        dist.MixtureSameFamily(
            dist.Categorical(np.array([0.5, 0.5])), dist.Bernoulli(jnp.stack([p, p], -1))
        ),
        obs=HITS,
    ),
}


@pytest.mark.parametrize("name", SITES)
def test_a_computed_probability_that_is_invalid_rejects_the_point(name):
    density = pb.lower(lambda: SITES[name](free("b") * X))
    for b in (0.7, 1 + 2e-16):
        exact = stats.bernoulli.logpmf(HITS, np.minimum(b * X, 1)).sum()
        assert density.value_and_grad([b])[0] == pytest.approx(exact)
    for run in (density.value_and_grad, density.native().run):
        assert run(np.array([1.1]))[0] == -np.inf
    assert "site 'y'" in (why := density.explain([1.1])) and "probs of " in why


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda b: dist.Poisson(b * X), "rate of Poisson is below 0"),
        (lambda b: dist.Categorical(b * np.array([0.5, 0.5])), "probs of CategoricalProbs"),
        (lambda b: dist.Categorical(jnp.stack([0.5 * b**2, b**4 - 0.5 * b])), "sum of probs"),
        (lambda b: dist.OrderedLogistic(X, jnp.stack([0.0, b])), "not in rising order"),
    ],
)
def test_other_arguments(make, why):
    density = pb.lower(lambda: sample("y", make(free("b")), obs=0 * HITS))
    assert np.isfinite(density.value_and_grad([1.0])[0])
    assert why in density.explain([-1.0])


def test_the_arguments_of_a_latent_site_are_guarded_too():
    density = pb.lower(lambda: sample("x", dist.Gamma(free("shape"), 1.0)))
    assert "concentration of Gamma is below 0" in density.explain([-0.5, 0.0])


def test_invalid_arguments_from_the_data_alone_are_refused_unless_masked():
    def model(mask, **options):
        b = free("b")
        with handlers.mask(mask=mask):
            sample("y", dist.Bernoulli(jnp.asarray(X) * 1.5, **options), obs=HITS)
            sample("z", dist.Bernoulli(X * b, **options), obs=HITS)

    with pytest.raises(pb.InputError, match=r"'y': probs of .* above 1.*element \[3\] is 1.5"):
        pb.lower(model, True)
    exact = 2 * stats.bernoulli.logpmf(HITS[:3], 1.5 * X[:3]).sum()
    assert pb.lower(model, X < 1).value_and_grad([1.5])[0] == pytest.approx(exact)
    assert pb.lower(model, True, validate_args=False).value_and_grad([1.5])[0] == pytest.approx(
        exact
    )


def test_float32_shares_are_valid():
    table = np.random.default_rng(0).dirichlet(np.ones(50), 3).astype(np.float32)
    agreeing(
        lambda: sample(
            "y", dist.Categorical(sample("w", dist.Dirichlet(np.ones(3))) @ table), obs=HITS
        )
    )


def test_guards_that_must_hold_cost_nothing():
    def model(**options):
        b, shares = free("b") * X, sample("shares", dist.Dirichlet(np.ones(6)).expand([7]))
        valid = [
            dist.Bernoulli(jax.nn.sigmoid(b) * sample("p", dist.Beta(2, 2)), **options),
            dist.Bernoulli(1 - jnp.exp(-jnp.exp(b)), **options),
            dist.Bernoulli(1 / (1 + jnp.exp(b)), **options),
            dist.Poisson(jnp.exp(b) + jax.nn.softplus(b), **options),
            dist.Categorical(jax.nn.softmax(jnp.outer(b, np.arange(6))), **options),
            dist.Categorical(jax.nn.softmax(jnp.outer(b, np.arange(7))) @ shares, **options),
        ]
        for i, each in enumerate(valid):
            sample(f"y{i}", each, obs=HITS)

    guarded, plain = pb.lower(model).program, pb.lower(model, validate_args=False).program
    assert guarded.guards == plain.guards
    assert len(guarded.instructions) == len(plain.instructions)


@pytest.mark.parametrize("rows", [2, 60, 11_000])
@pytest.mark.parametrize("slip", ["data", "mean", "both", "plate"])
def test_a_column_against_a_flat_vector_is_refused(rows, slip):
    x = np.linspace(0, 1, rows)

    def model():
        mean = free("b") * x
        mean = {"mean": mean[:, None], "both": mean[:, None] + mean}.get(slip, mean)
        with plate("rows", rows) if slip == "plate" else handlers.scale(scale=1.0):
            sample("y", dist.Normal(mean), obs=x if slip in ("mean", "both") else x[:, None])

    message = rf"site 'y' at test_guards.py:\d+ .*\({rows}, {rows}\).*{rows:,} times"
    with pytest.raises(pb.InputError, match=message):
        pb.lower(model)


def test_deliberate_broadcasts_are_kept():
    def model():
        mean = free("mean", 4)
        sample("replicates", dist.Normal(mean), obs=np.outer(X, X))
        sample("shared", dist.Normal(mean[:3, None] * X), obs=X)
        sample("vector", dist.MultivariateNormal(jnp.outer(mean, X), np.eye(4)), obs=X)
        with plate("rows", 4, dim=-2), plate("columns", 4):
            sample("declared", dist.Normal(mean), obs=X[:, None])

    agreeing(model)
