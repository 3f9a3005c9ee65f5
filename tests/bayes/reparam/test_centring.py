"""Learned centring is a change of variables: invertible, and with its Jacobian counted."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample

import pullback as pb
from pullback.bayes.reparam import centring, fixed_basis
from pullback.bayes.reparam.choice import Geometry
from pullback.bayes.reparam.coordinates import Transformed, program_of, run_rows
from pullback.bayes.reparam.marginal import integrate_out
from pullback.bayes.reparam.target import as_written

RNG = np.random.default_rng(0)
FINE, OTHER = RNG.integers(9, size=200), RNG.integers(4, size=200)
X, COUNTS = RNG.normal(size=200), RNG.poisson(3, 200)


def counts(eta):
    sample("y", dist.Poisson(jnp.exp(sample("beta", dist.Normal()) * X + eta)), obs=COUNTS)


def scale(name="tau", *shape):
    return sample(name, dist.HalfNormal(1).expand(shape))


def family(make):
    return lambda: counts(sample("u", make(sample("mu", dist.Normal()), scale()).expand([9]))[FINE])


def correlated():
    root = scale("tau", 2)[:, None] * sample("L", dist.LKJCholesky(2))
    u = (sample("u", dist.Normal().expand([9, 2])) @ root.T)[FINE]
    counts(u[:, 0] + u[:, 1] * X)


def crossed():
    v = scale("other") * sample("v", dist.Normal().expand([4]))[OTHER]
    counts(sample("u", dist.Normal(0, scale()).expand([9]))[FINE] + v)


def flat(support=dist.constraints.real):
    return sample("u", dist.ImproperUniform(support, (), (9,)))


def bounded_walk(support):
    def model():
        u = flat(support)
        numpyro.factor("walk", dist.Normal(0, scale()).log_prob(jnp.diff(u)).sum())
        counts(u[FINE])

    return model


def spatial():
    u = flat()
    numpyro.factor("icar", -jnp.sum((u[FINE[:30]] - u[FINE[30:60]]) ** 2) / 2)
    numpyro.factor("sum", dist.Normal(0, 0.1).log_prob(u.sum()))
    counts((scale() * u + scale("other") * sample("v", dist.Normal().expand([9])))[FINE])


def ordered_scales():
    support = dist.constraints.positive_ordered_vector
    scales = sample("scales", dist.ImproperUniform(support, (), (3,)))
    numpyro.factor("prior", -scales / 5)
    counts(sample("u", dist.Normal(0, scales[0]).expand([9]))[FINE] + X / scales[1])


def skewed_coefficient():
    """Its prior's precision depends on its own sign."""
    intercept = sample("b", dist.AsymmetricLaplace(0, 1, 2.0))
    counts(intercept + sample("u", dist.Normal(0, scale()).expand([9]))[FINE])


MODELS = {
    "skewed_coefficient": skewed_coefficient,
    "ordered_scales": ordered_scales,
    "spatial": spatial,
    "positive_walk": bounded_walk(dist.constraints.positive),
    "interval_walk": bounded_walk(dist.constraints.interval(-1, 2)),
    "normal": family(dist.Normal),
    "student": family(lambda mu, tau: dist.StudentT(4, mu, tau)),
    "cauchy": family(dist.Cauchy),
    "laplace": family(dist.Laplace),
    "log_normal": family(dist.LogNormal),
    "correlated": correlated,
    "crossed": crossed,
    "random_walk": lambda: counts(sample("u", dist.GaussianRandomWalk(scale(), 9))[FINE]),
}


def centred(density, budget=(np.inf, np.inf), integrate=False):
    joint = Geometry(density, True)._joint if "scales" in density.sites else as_written(density)
    assert list(joint.ordered) == [name for name in density.sites if name == "scales"]
    target = integrate_out(joint, 1e3) if integrate else joint
    points = np.random.default_rng(1).normal(0, 0.2, (12, density.size))
    sites = centring.location_scale_sites(joint, list(target.sites))
    assert "u" in sites
    new, inverse, _ = centring.centre(joint, target, sites, points, centring.Budget(*budget))
    return Transformed(new), program_of(target, list(target.sites.values()), [inverse])


FORMS = [(name, "exact") for name in MODELS] + [("crossed", "partial"), ("crossed", "dense")]
FORMS += [("spatial", "dense"), ("spatial", "sparse"), ("random_walk", "sparse")]
BUDGETS = {"exact": (np.inf, np.inf), "partial": (220, 220)}


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_it_is_a_change_of_variables(name, form, monkeypatch):
    if form == "sparse":
        for constant, value in {"_ALL_DENSE": 2, "_DENSE": 20.0, "_WIDE": 8}.items():
            monkeypatch.setattr(fixed_basis, constant, value)
    if form == "partial":
        monkeypatch.setattr(fixed_basis, "_MOST_SYMBOLS", 0)
    density = pb.lower(MODELS[name])
    coordinates, way_in = centred(density, BUDGETS.get(form, (0, np.inf)))
    x = RNG.normal(0, 0.3, density.size)
    (inside,) = run_rows(way_in, x[None])
    steps = 1e-5 * np.eye(density.size)
    points, gaps = coordinates.restore(inside + np.vstack([steps, -steps, 0 * x]), RNG)
    np.testing.assert_allclose(points[-1], x, atol=1e-8)
    jacobian = np.subtract(*np.split(points[:-1], 2)) / 2e-5
    run = coordinates.native(gradients=1).run
    (value, gradient), written = run(inside), density.value_and_grad(x)[0]
    assert value == pytest.approx(written + np.linalg.slogdet(jacobian)[1], abs=1e-6)
    assert value + gaps[-1] == pytest.approx(written)
    slopes = [(run(inside + step)[0] - run(inside - step)[0]) / 2e-5 for step in steps]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-5)


def test_it_combines_with_integration():
    def model():
        u = sample("u", dist.StudentT(4, 0, scale()).expand([9]))
        v = sample("v", dist.Normal(0, scale("other")).expand([4]))
        sample("y", dist.Normal(u[FINE] + v[OTHER]), obs=X)

    density = pb.lower(model)
    coordinates, way_in = centred(density, integrate=True)
    plain, x = Geometry(density, True).coordinates, RNG.normal(0, 0.3, (1, 11))
    (point,), (gap,) = coordinates.restore(inside := run_rows(way_in, x), np.random.default_rng(0))
    np.testing.assert_allclose(point, plain.restore(x, np.random.default_rng(0))[0][0])
    value = coordinates.native(gradients=1).run(inside[0])[0]
    assert value + gap == pytest.approx(density.value_and_grad(point)[0])


@pytest.mark.parametrize("written_centred", [True, False])
def test_much_data_centres_and_little_does_not(written_centred):
    def model():
        tau = scale()
        u = sample("u", dist.Normal(0, tau if written_centred else 1.0).expand([2]))
        effects, trials = u if written_centred else tau * u, np.array([1_000_000, 1])
        sample("y", dist.Binomial(trials, logits=effects), obs=trials // 2)

    coordinates, _ = centred(pb.lower(model))
    log_tau = np.array([-3.0, -2])
    points = coordinates.restore(np.array([[t, e, e] for e in (0, 1) for t in log_tau]), RNG)[0]
    widths = (points[2:] - points[:2])[:, 1:] * (1 if written_centred else np.exp(log_tau)[:, None])
    np.testing.assert_allclose(np.log(widths[1] / widths[0]), [0, 1], atol=0.01)


def test_a_fixed_basis_with_one_unknown_scale_whitens_exactly():
    def model():
        u = flat()
        numpyro.factor("walk", dist.Normal(0, scale()).log_prob(jnp.diff(u)).sum())
        sample("y", dist.Normal(u[FINE]), obs=X)

    run = centred(pb.lower(model), (0, np.inf))[0].native(gradients=1).run
    for log_tau in (-4.0, 2.0):
        e = RNG.normal(size=9)
        np.testing.assert_allclose(run(np.append(e, log_tau))[1][:9], -e, atol=1e-4)
