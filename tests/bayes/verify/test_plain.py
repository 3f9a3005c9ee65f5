"""Every run checks its own program against the plain interpreter, and falls back to that."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pullback as pb
from pullback.bayes.reparam import choice, coordinates
from pullback.bayes.verify.plain import Evaluated, PlainCheck, WrongProgram
from pullback.ir.backends.choice import Backends
from pullback.ir.passes import PLAIN

from ...reference import free

RNG = np.random.default_rng(0)
GROUP, X = np.arange(400) // 40, RNG.normal(size=400)
Y = RNG.normal(GROUP / 3 + X)
QUICK = {"chains": 2, "warmup": 100, "draws": 100, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")


def robust():
    u = numpyro.sample("u", dist.Normal(0, 3).expand([10]))
    numpyro.sample("y", dist.Cauchy(u[GROUP] + free("b") * X), obs=Y)


def hierarchical():
    u = numpyro.sample("u", dist.Normal(0, numpyro.sample("s", dist.HalfNormal())).expand([10]))
    numpyro.sample("y", dist.Normal(u[GROUP] + free("b") * X), obs=Y)


def objection(posterior):
    return next((text for text in posterior.warnings if "is wrong" in text), None)


def assert_draws_are_the_plain_programs(model, posterior):
    plain = pb.lower(model).with_passes(**dataclasses.asdict(PLAIN))
    right = pb.sample(plain, reparameterize=False, **QUICK)
    assert not objection(right)
    np.testing.assert_array_equal(posterior.draws["u"], right.draws["u"])


@pytest.fixture
def always_compiled(monkeypatch):
    monkeypatch.setattr(Backends, "break_even", 2)


@pytest.mark.parametrize("model", [robust, hierarchical])
def test_a_right_program_is_kept(model, always_compiled):
    assert not objection(pb.sample(pb.lower(model), **QUICK))


def test_a_wrong_kernel_of_the_compiled_tier_is_caught(always_compiled, wrong_kernel):
    posterior = pb.sample(pb.lower(robust), **QUICK)
    assert "log density" in objection(posterior)
    assert_draws_are_the_plain_programs(robust, posterior)


@pytest.mark.parametrize("model", [robust, hierarchical])
def test_a_wrong_rewrite_is_caught(model, wrong_rewrite):
    posterior = pb.sample(pb.lower(model), **QUICK)
    assert objection(posterior)
    assert_draws_are_the_plain_programs(model, posterior)


def test_a_wrong_rewrite_does_not_move_the_mode(request):
    right = pb.optimize(pb.lower(robust))
    request.getfixturevalue("wrong_rewrite")
    with pytest.warns(UserWarning, match="is wrong"):
        mode, approximation = pb.optimize(pb.lower(robust)), pb.laplace(pb.lower(robust), 10)
    assert objection(approximation) and mode.log_density == pytest.approx(right.log_density, 1e-9)


def test_a_wrong_integral_is_caught_at_the_draws(monkeypatch):
    right = choice.integrate_out

    def integrate_out(joint, cost):
        target = right(joint, cost)
        f, b = target.f, target.sites["s"]
        bump = f("exp", f("mul", -20.0, f("square", f("sub", b, 0.4))))
        return dataclasses.replace(target, terms=[*target.terms, bump])

    monkeypatch.setattr(choice, "integrate_out", integrate_out)
    density, start = pb.lower(hierarchical), {"s": 0.01}
    assert "log density" in objection(pb.sample(density, init=start, **QUICK))


def test_a_wrong_gradient_in_other_coordinates_is_caught(monkeypatch):
    right = coordinates.differentiate

    def differentiate(f, terms, params):
        found = right(f, terms, params)
        factor = 1.0 if f.passes == PLAIN else 1.05
        return dataclasses.replace(found, gradient=f("mul", found.gradient, factor))

    monkeypatch.setattr(coordinates, "differentiate", differentiate)
    assert "gradient" in objection(pb.sample(pb.lower(hierarchical), **QUICK))


def test_one_wrong_entry_of_the_gradient_and_a_lost_guard_are_named():
    density = pb.lower(robust)
    x = np.linspace(-1, 1, density.size)
    value, gradient = density.value_and_grad(x)
    gradient[3] *= 1.001
    with pytest.raises(WrongProgram, match="gradient by u"):
        PlainCheck(density).at_start(Evaluated(None, x, value, gradient))

    bounded = pb.lower(lambda: numpyro.sample("y", dist.Uniform(free("x"), 9), obs=1.0))
    with pytest.raises(WrongProgram, match="and not -inf"):
        PlainCheck(bounded).at_start(Evaluated(None, np.array([2.0]), -1.9))


@pytest.mark.parametrize("x", [-6.0, -20.0, 40.0])
def test_keeping_more_digits_than_the_plain_program_is_no_fault(x):
    def model():
        mean = free("x")
        numpyro.sample("y", dist.TruncatedNormal(mean, 1.0, low=2.0, high=12.0), obs=2.1)
        numpyro.sample("n", dist.NegativeBinomial2(50.0, jnp.exp(mean)), obs=np.array([41, 60]))

    density, point = pb.lower(model), np.array([x])
    check = PlainCheck(density)
    value, gradient = density.value_and_grad(point)
    assert not np.isclose(check.plain.value_and_grad(point)[1], gradient, rtol=1e-6).all()
    check.at_draws([Evaluated(None, point, value, gradient)], 1)


def test_the_first_draws_do_not_depend_on_how_many_follow(monkeypatch):
    """The back ends round differently, and here the longer run moves on to the compiled one."""
    monkeypatch.setattr(Backends, "break_even", 64 * 400)
    density = pb.lower(robust)
    short = pb.sample(density, **QUICK).draws["u"]
    assert density.backends._compiled is None
    longer, longest = (pb.sample(density, **QUICK | {"draws": n}).draws["u"] for n in (150, 500))
    assert density.backends._compiled is not None
    np.testing.assert_array_equal(longer[:, :100], short)
    np.testing.assert_array_equal(longest[:, :150], longer)
