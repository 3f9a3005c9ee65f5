"""Integrated effects, against dense linear algebra on the model's own gradient.

Where the density is quadratic in u, differences of its gradient give Q and b exactly, and so the
integral and the conditional, with none of the code under test.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan

import pullback as pb
from pullback.bayes.reparam.choice import Geometry
from pullback.bayes.reparam.coordinates import Transformed

RNG = np.random.default_rng(0)
ROWS = 60
X, Y = RNG.normal(size=(ROWS, 6)), RNG.normal(size=ROWS)
FINE, OTHER = RNG.integers(18, size=ROWS), RNG.integers(4, size=ROWS)


def scale(name="tau", *shape):
    return sample(name, dist.HalfNormal(1).expand(shape))


def normal(name, *shape, loc=0.0, sd=1.0):
    return sample(name, dist.Normal(loc, sd).expand(shape))


def observe(mean, sd=None):
    sample("y", dist.Normal(mean, scale("sigma") if sd is None else sd), obs=Y)


def centred():
    observe(normal("u", 20, loc=normal("mu"), sd=scale())[FINE], np.exp(X[:, 0]))


def scaled_after_indexing():
    observe(X[:, :2] @ normal("beta", 2) + normal("u", 20)[FINE] * scale())


def unequal_errors():
    observe((scale() * normal("u", 20))[FINE], scale("sigma", 4)[OTHER] * np.exp(X[:, 0]))


def correlated(count, centre):
    def model():
        root = scale("tau", count)[:, None] * sample("L", dist.LKJCholesky(count))
        if centre:
            u = sample(
                "u", dist.MultivariateNormal(scale("m", count), scale_tril=root).expand([18])
            )
        else:
            u = normal("u", 18, count) @ root.T
        observe((u[FINE] * X[:, :count]).sum(1))

    return model


def nested():
    top = normal("top", 6, sd=scale("between"))
    observe(normal("u", 18, loc=top[np.arange(18) // 3], sd=scale())[FINE])


def crossed():
    observe(scale() * normal("u", 18)[FINE] + scale("other") * normal("v", 4)[OTHER])


def random_walk():
    observe(sample("u", dist.GaussianRandomWalk(scale(), ROWS)))


def summed_steps():
    observe(jnp.cumsum(normal("u", 18))[FINE] * scale())


def autoregression():
    rho, tau = sample("rho", dist.Uniform(-1, 1)), scale()

    def step(state, y):
        state = sample("u", dist.Normal(rho * state, tau))
        sample("y", dist.Normal(state, 0.5), obs=y)
        return state, None

    scan(step, 0.0, jnp.asarray(Y))


def horseshoe():
    observe(X @ (normal("u", 6) * scale("local", 6) * scale()))


def log_normal_effects():
    observe(jnp.log(sample("u", dist.LogNormal(0.3, scale()).expand([18])))[FINE])


def latent_process():
    cov = jnp.exp(-((X[:18, :1] - X[:18, 0]) ** 2) / scale()) + 0.1 * np.eye(18)
    observe(sample("u", dist.MultivariateNormal(0.0, cov))[FINE])


def masked_and_scaled():
    with handlers.scale(scale=0.4):
        u = normal("u", 18, sd=scale())
    with handlers.mask(mask=OTHER > 0), handlers.scale(scale=np.exp(X[:, 0])):
        sample("y", dist.Normal(u[FINE], scale("sigma")), obs=np.where(OTHER > 0, Y, np.nan))


def two_normal_likelihoods():
    u = scale() * normal("u", 18)
    observe(u[FINE])
    sample("again", dist.Normal(u[:4].sum() * X[:, 1], 2), obs=X[:, 2])
    numpyro.factor("tilt", 0.3 * u)


def product_of_effects():
    observe(normal("u", 18, sd=scale())[FINE] * normal("v", 4, sd=scale("other"))[OTHER])


def far_from_zero():
    u = normal("u", 18, loc=1e7 + scale("mu"), sd=scale())
    sample("y", dist.Normal(u[FINE], scale("sigma")), obs=1e7 + Y)


def walk(prior):
    def model():
        u = sample("u", dist.ImproperUniform(dist.constraints.real, (), (18,)))
        prior(u, scale())
        observe(u[FINE])

    return model


STEPS = np.diff(np.eye(18), axis=0)
WALKS = {
    "as_a_factor": lambda u, s: numpyro.factor(
        "walk", dist.Normal(u[:-1], s).log_prob(u[1:]).sum()
    ),
    "as_observed_steps": lambda u, s: sample("walk", dist.Normal(0, s), obs=jnp.diff(u, 2)),
    "as_a_quadratic_form": lambda u, s: numpyro.factor("walk", -u @ (STEPS.T @ STEPS) @ u / s),
    "as_seasonal_sums": lambda u, s: numpyro.factor(
        "walk", -jnp.sum(jnp.convolve(u, jnp.ones(4), "valid") ** 2) / s - jnp.sum(u[:3] - Y[:3])
    ),
}

EXACT = {
    **{name: (walk(prior), "u") for name, prior in WALKS.items()},
    "centred": (centred, "u"),
    "scaled_after_indexing": (scaled_after_indexing, "beta u"),
    "unequal_errors": (unequal_errors, "u"),
    "correlated_centred": (correlated(2, True), "u"),
    "correlated_wide": (correlated(5, False), "u"),
    "correlated_wide_centred": (correlated(5, True), "u"),
    "nested": (nested, "top u"),
    "crossed": (crossed, "u v"),
    "random_walk": (random_walk, "u"),
    "summed_steps": (summed_steps, "u"),
    "autoregression": (autoregression, "u"),
    "horseshoe": (horseshoe, "u"),
    "log_normal_effects": (log_normal_effects, "u"),
    "latent_process": (latent_process, "u"),
    "masked_and_scaled": (masked_and_scaled, "u"),
    "two_normal_likelihoods": (two_normal_likelihoods, "u"),
    "product_of_effects": (product_of_effects, "u"),
    "far_from_zero": (far_from_zero, "u"),
}


class Given:
    """Stands in for a generator."""

    def __init__(self, noise):
        self.standard_normal = lambda shape: noise.reshape(shape)


def integral(density, x, hidden):
    """The log integral over the `hidden` entries, up to a constant; their mean and covariance."""
    steps = np.eye(density.size)[hidden]
    slope = density.value_and_grad(x)[1][hidden]
    precision = slope - np.array([density.value_and_grad(x + e)[1][hidden] for e in steps])
    mean = x + np.linalg.solve(precision, slope) @ steps
    value = density.value_and_grad(mean)[0] - np.linalg.slogdet(precision)[1] / 2
    return value, mean, np.linalg.inv(precision)


@pytest.mark.parametrize("name", EXACT)
def test_the_integral_and_the_conditional_are_exact(name):
    model, sites = EXACT[name]
    density = pb.lower(model)
    coordinates = Geometry(density, True).coordinates
    free = coordinates.positions
    places = density.source.traced.split(np.arange(density.size))
    hidden = np.sort(np.concatenate([places[site].ravel() for site in sites.split()]))
    assert sorted([*free, *hidden]) == list(range(density.size))

    rng, run = np.random.default_rng(1), coordinates.native(gradients=1).run
    x, direction = rng.uniform(-0.7, 0.7, density.size), rng.normal(size=len(free))
    x[hidden] += 1e7 * (model is far_from_zero)
    value, mean, covariance = integral(density, x, hidden)
    ours, gradient = run(x[free])
    assert ours == pytest.approx(value, abs=1e-6)
    ahead, behind = (run(x[free] + step * direction)[0] for step in (1e-4, -1e-4))
    assert gradient @ direction == pytest.approx((ahead - behind) / 2e-4, rel=1e-4, abs=1e-3)

    noise = np.eye(len(hidden) + 1, len(hidden), -1)
    points, gaps = coordinates.restore(np.tile(x[free], (len(noise), 1)), Given(noise))
    np.testing.assert_allclose(points[0] - mean, 0, atol=1e-6)
    root = (points[1:] - points[0])[:, hidden]
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-6)
    assert ours + gaps[-1] == pytest.approx(density.value_and_grad(points[-1])[0], abs=1e-5)


LOOKALIKES = {
    "feeds_a_scale": lambda u: observe(u[FINE], jnp.exp(u[OTHER])),
    "feeds_another_prior": lambda u: (observe(u[FINE]), sample("w", dist.Gamma(jnp.exp(u[0]), 1))),
    "non_linear": lambda u: observe(u[FINE] + 0.01 * jnp.tanh(u[OTHER])),
    "squared": lambda u: observe(u[FINE] ** 2),
    "times_itself": lambda u: observe(u[FINE] * u[OTHER]),
    "cubed_in_a_factor": lambda u: (observe(u[FINE]), numpyro.factor("f", -(u**2) * u[::-1] / 99)),
    "divides": lambda u: observe(scale("top") / u[FINE]),
    "clipped": lambda u: observe(jnp.maximum(u[FINE], -50)),
    "second_likelihood": lambda u: (
        observe(u[FINE]),
        sample("hit", dist.Bernoulli(logits=u[0]), obs=1),
    ),
    "truncated": lambda u: sample("y", dist.TruncatedNormal(u[FINE], 1, low=-9.0), obs=Y),
    "heavy_tailed": lambda u: sample("y", dist.StudentT(30, u[FINE]), obs=Y),
    "masks_by_itself": lambda u: sample("y", dist.Normal(u[FINE]).mask(u[OTHER] > 0), obs=Y),
    "weighs_by_itself": lambda u: handlers.scale(observe, jnp.exp(u[0]))(u[FINE], 1.0),
    "bounded_by_a_factor": lambda u: (
        observe(u[FINE]),
        numpyro.factor("wall", jnp.where(u < 3, 0, -np.inf)),
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_conjugate_is_left_alone(name):
    density = pb.lower(lambda: LOOKALIKES[name](normal("u", 18, sd=scale())))
    assert len(Geometry(density, True).coordinates.positions) == density.size


def truncated_effects():
    observe(sample("u", dist.TruncatedNormal(0, scale(), low=-9.0).expand([18]))[FINE])


@pytest.mark.parametrize("model", [truncated_effects, lambda: observe(X @ normal("beta", 6))])
def test_truncated_effects_and_plain_regressions_are_left_alone(model):
    assert not Geometry(pb.lower(model), True).coordinates.notes


@pytest.mark.parametrize("offset", [0.0, 1e7])
def test_of_large_crossed_factors_the_largest_goes_and_no_digits_are_lost(offset):
    rng = np.random.default_rng(0)
    first, second = rng.integers(1500, size=(2, 20_000)) // [[1], [2]]
    y = offset + rng.normal(size=20_000)

    def model():
        u, v = normal("u", 1500, loc=offset, sd=scale()), normal("v", 750) * scale("other")
        sample("y", dist.Normal(u[first] + v[second]), obs=y)

    density = pb.lower(model)
    geometry = Geometry(density, True)
    assert geometry.coordinates.notes[0].startswith("Integrated out u (1,500 ")
    x = rng.normal(0, 0.1, (1, 752))
    cheapest = Transformed(geometry._cheapest_at(x))
    expanded = str(cheapest.program) != str(geometry.coordinates.program)
    assert expanded == (offset == 0)
    ours, stable = (c.native(gradients=1).run(x[0]) for c in (cheapest, geometry.coordinates))
    assert ours[0] == pytest.approx(stable[0], abs=1e-6)
    np.testing.assert_allclose(ours[1], stable[1], atol=1e-6)
