"""The independent answer that the interpreter is held to: NumPyro's potential under XLA."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpyro.infer.util import potential_energy

import pullback as pb
from pullback.ir.codegen.instructions import regions, walk

TOLERANCE = 1e-9

_unknown = Primitive("unknown_sine")
_unknown.def_impl(jnp.sin)
_unknown.def_abstract_eval(lambda x: x)
mlir.register_lowering(_unknown, mlir.lower_fun(jnp.sin, multiple_results=False))
ad.defjvp(_unknown, lambda tangent, x: tangent * jnp.cos(x))
batching.defvectorized(_unknown)


def unknown_sine(x):
    """The sine, as a primitive that will never have a rule. It forces a JAX fallback."""
    return _unknown.bind(x)


def points(density, count=3, radius=2.0, seed=0):
    return np.random.default_rng(seed).uniform(-radius, radius, (count, density.size))


def by_xla(density, xs):
    def log_density(x):
        ends = np.cumsum([int(np.prod(shape)) for shape in density.sites.values()])
        pieces = zip(density.sites.items(), jnp.split(x, ends[:-1]), strict=True)
        params = {name: piece.reshape(shape) for (name, shape), piece in pieces}
        return -potential_energy(density.model, density.args, density.kwargs, params)

    # Validating arguments compiles each comparison by itself, and changes no number.
    with jax.enable_x64(), mock.patch.object(dist.Distribution, "validate_args"):
        lowered = jax.jit(jax.value_and_grad(log_density)).lower(xs[0])
        compiled = lowered.compile({"xla_backend_optimization_level": 0})
        return [jax.tree.map(np.asarray, compiled(x)) for x in xs]


def assert_close(ours, theirs, tolerance=TOLERANCE):
    """The error over 1 + magnitude, with nothing infinite or NaN."""
    assert np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_matches(density, xs, expected, tolerance=TOLERANCE):
    """On both back ends."""
    for run in (density.value_and_grad, density.native().run):
        for x, (value, gradient) in zip(xs, expected, strict=True):
            ours = run(x)
            assert_close(ours[0], value, tolerance)
            assert_close(ours[1], gradient, tolerance)


def assert_agrees(density, xs=None, tolerance=TOLERANCE):
    xs = points(density) if xs is None else xs
    assert_matches(density, xs, by_xla(density, xs), tolerance)


def agreeing(model, *args, **kwargs):
    """The model's density, checked against XLA and for having no residual."""
    density = pb.lower(model, *args, **kwargs)
    assert density.residual == ()
    assert_agrees(density)
    return density


def free(name, *shape):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def as_model(function, *shapes):
    """A model whose log density weighs every element of `function(*arrays)` differently."""

    def model():
        results = function(*(free(f"x{i}", *shape) for i, shape in enumerate(shapes)))
        for i, result in enumerate(jax.tree.leaves(results)):
            weights = np.random.default_rng(i).uniform(0.5, 1.5, jnp.shape(result))
            numpyro.factor(f"f{i}", jnp.sum(weights * result))

    return model


def kernels(density):
    return [instruction.kernel for instruction in density.program.instructions]


def loops(density):
    return list(regions(density.program.body))


def cells(density):
    """The elements that one evaluation computes: a measure of work that needs no clock."""
    program = density.program
    return sum(each.length * iterations for each, iterations in walk(program.body))
