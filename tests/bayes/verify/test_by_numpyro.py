"""A density is compared with NumPyro's own, in the caller's precision, and the site is named."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import suite
from numpyro.infer.reparam import CircularReparam

import pullback as pb
from pullback.bayes.model.tracing.precision import Precision
from pullback.bayes.verify import by_numpyro
from pullback.bayes.verify.by_numpyro import compare_with_numpyro, objections
from pullback.ir.lowering.rules import RULES

from ...reference import free, points
from .test_plain import QUICK, robust

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")


def objection(density, xs=None):
    xs = points(density, 2, 1.0) if xs is None else np.array(xs, float)
    return "".join(objections(compare_with_numpyro(density, xs, density.native())))


def test_a_wrong_kernel_is_laid_on_its_site(wrong_kernel):
    assert "site 'y'" in objection(pb.lower(robust))


def test_a_wrong_rewrite_is_laid_on_its_site(wrong_rewrite):
    assert "site 'y'" in objection(pb.lower(robust))


def test_a_wrong_lowering_is_laid_on_its_row(monkeypatch):
    def model():
        mean = jnp.sin(free("b") * np.array([0.0, 0.0, 2.0]))
        numpyro.sample("y", dist.Normal(mean), obs=np.full(3, 3.0))

    monkeypatch.setitem(RULES, "sin", RULES["tanh"])
    assert "site 'y' at [2]" in objection(pb.lower(model), [[1.0]])


def threshold():
    y = jnp.asarray(np.r_[np.linspace(0, 0.6, 5000), 0.7 - 1e-9])  # 0.7 in float32
    numpyro.sample("y", dist.Normal(free("b") * (y >= 0.7)), obs=y)


def features():
    numpyro.sample("y", dist.Normal(free("b") * jax.random.normal(jax.random.key(0), 5)), obs=1.0)


@pytest.mark.parametrize(("model", "place"), [(threshold, "'y' at [5000]"), (features, "'y'")])
def test_tracing_in_another_precision_is_caught(model, place, monkeypatch):
    assert not objection(pb.lower(model))
    monkeypatch.setattr(Precision, "changes_meaning", lambda *_: False)
    monkeypatch.setattr(Precision, "widened", lambda self, traced, digits=None: traced)
    assert place in objection(pb.lower(model))


@pytest.mark.slow
@pytest.mark.parametrize("model", [threshold, features])
def test_the_profile_times_the_callers_model_too(model):
    assert pb.profile(pb.lower(model), seconds=1e-3).passed


def test_a_run_is_compared_if_it_is_long_enough(monkeypatch):
    def model():
        numpyro.sample("y", dist.Normal(jnp.sin(numpyro.sample("b", dist.Normal()))), obs=3.0)

    monkeypatch.setitem(RULES, "sin", RULES["tanh"])
    density = pb.lower(model)
    assert "NumPyro" not in str(pb.sample(density, **QUICK))
    monkeypatch.setattr(by_numpyro, "_AFFORDABLE", 1e6)
    assert "site 'y'" in " ".join(pb.sample(density, **QUICK).warnings)


def large_counts():
    trials = np.array([900_000, 2_000_000])
    numpyro.sample("y", dist.Binomial(trials, logits=free("x")), obs=trials // 3)


def uncentred():
    year = np.linspace(1990, 2020, 50)
    numpyro.sample("y", dist.Normal(free("a") + free("b") * year, 0.01), obs=year - 2000)


def at_the_edge():
    p = numpyro.sample("p", dist.Beta(0.1, 0.1))
    numpyro.sample("y", dist.Bernoulli(p), obs=np.array([1, 0]))


def censored():
    numpyro.factor("y", jnp.log1p(-dist.Normal(free("x")).cdf(np.array([1.0, 4.5, 5.2, 7.0]))))


def angle():
    with numpyro.handlers.scope(prefix="in"):
        numpyro.sample("s", dist.HalfNormal())
    with numpyro.handlers.reparam(config={"a": CircularReparam()}):
        numpyro.sample("a", dist.VonMises(0.5, 2.0))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (large_counts, [-0.693]),
        (uncentred, [-2000.01, 1.0]),
        (at_the_edge, [20.0]),
        (censored, [0.0]),
        (angle, [0.3, -0.4]),
    ],
)
def test_rounding_in_float32_is_no_fault(model, x):
    assert not objection(pb.lower(model), [x])


@pytest.mark.parametrize(("tolerance", "precision"), [(1e-4, "float32"), (1e-12, "float64")])
def test_a_loop_that_float32_never_ends_is_compared_in_float64(tolerance, precision):
    def root(square):
        def step(x):
            return (x + square / x) / 2

        return jax.lax.while_loop(lambda x: abs(x * x - square) > tolerance, step, square)

    def model():
        roots = jax.vmap(root)(jnp.exp(free("b")) * np.arange(2.0, 12.0))
        numpyro.sample("y", dist.Normal(roots), obs=np.ones(10))

    worst = compare_with_numpyro(pb.lower(model), np.array([[0.3]]))[0]
    assert worst.tensor == "y" and worst.difference < 1e-5 and worst.precision == precision


@pytest.mark.slow
@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", suite.SIMULATED)
def test_the_suite_raises_no_alarm(name):
    model, kwargs = suite.load(name)
    density = pb.lower(model, **kwargs)
    posterior = pb.sample(density, chains=1, warmup=60, draws=4, max_depth=5, progress=False)
    draws = ({site: posterior.draws[site][0, i] for site in density.sites} for i in range(4))
    assert not any("Pullback's" in text for text in posterior.warnings)
    assert not objection(density, [density.unconstrain(d, np.zeros(density.size)) for d in draws])
