"""Handlers that rename or wrap sites leave every view of a density right."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import reparam
from scipy import stats

import pullback as pb

Y = np.array([0.3, 1.2, 2.0])


def plain(y=Y):
    sample("y", dist.Normal(0, sample("s", dist.Gamma(3, 2))), obs=y)


def with_extra():
    plain()
    sample("extra", dist.Normal(), obs=5.0)


def with_param():
    sample("y", dist.Normal(0, numpyro.param("s", 1.0)), obs=Y)


def with_location():
    s = sample("s", dist.Gamma(3, 2))
    sample("y", dist.Normal(sample("m", dist.Normal()), s), obs=Y)


def scanned():
    scan(lambda _, y: (plain(y), None), None, Y[None])


def scoped(model, prefix="a"):
    return handlers.scope(model, prefix)


# Each is `plain` in disguise: the name of its latent site, and the weight of every term.
DISGUISES = {
    "scope": (scoped(plain), "a/s", 1),
    "two scopes": (scoped(handlers.scope(plain, "b", ".")), "a/b.s", 1),
    "scale in a scope": (scoped(handlers.scale(plain, 0.3)), "a/s", 0.3),
    "scope in a mask": (handlers.mask(scoped(plain), np.array(True)), "a/s", 1),
    "hide": (scoped(handlers.block(with_extra, hide=["extra"])), "a/s", 1),
    "expose": (handlers.block(with_extra, expose=["s", "y"]), "s", 1),
    "condition": (handlers.condition(scoped(lambda: plain(None)), {"a/y": Y}), "a/s", 1),
    "substitute": (scoped(handlers.substitute(plain, {"s": 7.0})), "a/s", 1),
    "do": (scoped(handlers.block(handlers.do(with_location, {"m": 0.0}), hide=["m"])), "a/s", 1),
    "lift": (scoped(handlers.lift(with_param, dist.Gamma(3, 2))), "a/s", 1),
    "scan": (scanned, "s", 1),
    "scan in scopes": (scoped(scoped(scanned, "b")), "a/b/s", 1),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_every_view_is_exact(name):
    model, site, weight = DISGUISES[name]
    density, x = pb.lower(model), np.log([1.7])
    prior = stats.gamma.logpdf(1.7, 3, scale=0.5) + x[0]
    likelihood = stats.norm.logpdf(Y, 0, 1.7)
    assert list(density.sites) == [site] and density.facts()["observations"] == 3
    assert density.prior.value_and_grad(x)[0] == pytest.approx(weight * prior)
    assert density.value_and_grad(x)[0] == pytest.approx(weight * (prior + likelihood.sum()))
    assert density.constrain([x]) == {site: pytest.approx(1.7)}
    assert density.unconstrain({site: 1.7}, [0.0]) == pytest.approx(x)
    [terms] = density.source.evaluate([("term", site[:-1] + "y")], x[None]).values()
    assert terms.ravel() == pytest.approx(weight * likelihood)
    assert f"site {site!r}" in density.explain([800.0])
    assert "log_det" not in str(density.program)


@pytest.mark.filterwarnings("ignore:site .* uses")
def test_the_prior_of_a_reparametrised_site_is_kept():
    def model():
        sample("y", dist.Normal(sample("t", dist.VonMises(0.5, 2.0))), obs=Y)

    density = pb.lower(scoped(handlers.reparam(model, {"t": reparam.CircularReparam()})))
    assert density.prior.value_and_grad([1.0])[0] == pytest.approx(stats.vonmises.logpdf(0.5, 2))


def test_a_jacobian_that_cannot_be_recovered_is_an_error():
    hidden = handlers.block(scanned, lambda site: site.get("name", "").startswith("_"))
    with pytest.raises(pb.InputError, match="hides its log Jacobian"):
        pb.lower(hidden)


def test_a_function_without_sample_sites_is_refused():
    with pytest.raises(pb.InputError, match=r"no sample site.*gradcheck"):
        pb.lower(lambda p: jnp.tanh(p).sum(), np.ones(3))
    with pytest.raises(pb.InputError, match="no latent site"):
        pb.gradcheck(pb.lower(lambda: sample("y", dist.Normal(), obs=Y)))


def bounded():
    sample("y", dist.Uniform(0, sample("s", dist.Pareto(3.0, 4.0))), obs=Y)
    sample("nothing", dist.HalfNormal().expand([0]))


def gaps():
    x, y = np.array([1.0, np.nan, 1, 1, 1]), np.array([0.3, 1.0, 1.2, np.nan, 2.0])
    s = sample("s", dist.Gamma(3, 2))
    with handlers.mask(mask=~jnp.isnan(x + y)):
        sample("y", dist.Normal(0, s * x), obs=y)


# NumPyro itself fails on each of these, or computes another function.
BEYOND_NUMPYRO = [
    pytest.param(lambda: pb.lower(bounded), id="data under a bound"),
    pytest.param(lambda: pb.lower(gaps), id="masked NaN"),
    pytest.param(lambda: pb.lower(plain).prior, id="prior"),
    pytest.param(lambda: pb.lower(DISGUISES["expose"][0]), id="expose"),
    pytest.param(lambda: pb.lower(scoped(scanned)), id="scan in a scope"),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", BEYOND_NUMPYRO)
@pytest.mark.slow
@pytest.mark.one_in(3)
def test_what_lowers_can_be_checked_profiled_and_sampled_by_xla(make):
    density = make()
    assert pb.gradcheck(density).passed
    assert pb.profile(density, seconds=0.001).passed
    site = next(iter(density.sites))
    xla, native = (
        pb.sample(density, 1, 300, 1000, engine=engine, progress=False).summary(site).iloc[0]
        for engine in ("xla", "native")
    )
    assert abs(xla["mean"] - native["mean"]) < 5 * np.hypot(xla["mcse_mean"], native["mcse_mean"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))])
def test_a_density_is_copied_whole(clone):
    whole = pb.lower(plain, y=2 * Y)
    for density in (whole, whole.prior.with_passes(fuse=False)):
        density.explain([800.0])  # fills its caches
        other = clone(density)
        assert other.value_and_grad([0.4])[0] == density.value_and_grad([0.4])[0]
        assert other.facts()["passes_off"] == density.facts()["passes_off"]


def test_a_pickle_does_not_come_back_as_another_density(monkeypatch):
    pickled = pickle.dumps(pb.lower(with_location))
    monkeypatch.setitem(globals(), "Y", Y + 1)
    with pytest.raises(pb.InputError, match="have changed"):
        pickle.loads(pickled)
