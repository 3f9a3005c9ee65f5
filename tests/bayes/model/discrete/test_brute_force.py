"""Sums and draws, against NumPyro's joint density at every combination of the discrete values."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.handlers import condition
from numpyro.infer.util import potential_energy
from scipy.special import logsumexp, softmax
from scipy.stats import chi2

import pullback as pb

from ....reference import assert_close, points
from .discrete_models import MODELS

QUICK = {"annotators", "impossible_states", "computed_supports", "ragged_chains", "factorial_chain"}
QUICK |= {"neighbours_in_a_ring", "mixture_of_recursions"}
STEP, DRAWS = 1e-5, 4000


def joint_densities(density, counts, xs):
    """(points, combinations), with the combinations in C order."""
    shapes = {name: v.shape[1:] for name, v in density.constrain(xs[:1], list(counts)).items()}
    sizes = [
        counts[name] for name, shape in shapes.items() for _ in range(np.prod(shape, dtype=int))
    ]
    cuts = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])[:-1]

    def joint(x, states):
        pieces = zip(shapes.items(), jnp.split(states, cuts), strict=True)
        model = condition(density.model, {name: z.reshape(shape) for (name, shape), z in pieces})
        return -potential_energy(model, (), {}, density.source.traced.split(x))

    states = np.array(list(itertools.product(*map(range, sizes))))
    with jax.enable_x64(), mock.patch.object(dist.Distribution, "validate_args"):
        lowered = jax.jit(jax.vmap(joint, (None, 0))).lower(xs[0], states)
        compiled = lowered.compile({"xla_backend_optimization_level": 0})
        return np.array([compiled(x, states) for x in xs]), sizes


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in MODELS]
)
def test_the_sum_its_gradient_and_the_draws_are_exact(name):
    model, counts = MODELS[name]
    density = pb.lower(model)
    assert set(density.source.summed) == set(counts)
    x, *directions = points(density, 3, radius=1.0)
    around = [x + sign * STEP * each for each in directions for sign in (1, -1)]
    joint, sizes = joint_densities(density, counts, np.array([x, *around]))
    exact = logsumexp(joint, axis=1)

    value, gradient = density.value_and_grad(x)
    assert_close(value, exact[0])
    assert_close(directions @ gradient, (exact[1::2] - exact[2::2]) / (2 * STEP), 1e-7)
    assert_close(density.native().run(x)[1], gradient)

    draws = density.constrain(np.tile(x, (DRAWS, 1)), list(counts))
    if name.endswith("in_reverse"):  # NumPyro conditions such a scan in the order of its steps
        draws["z"] = draws["z"][:, ::-1]
    states = np.hstack([each.reshape(DRAWS, -1) for each in draws.values()])
    seen = np.bincount(np.ravel_multi_index(states.T, sizes), minlength=joint.shape[1])
    expected = DRAWS * softmax(joint[0])
    assert not seen[expected == 0].any()
    # Combinations are pooled by their probability, so that each bin expects enough draws.
    ranked = np.argsort(expected)
    bins = np.unique((np.cumsum(expected[ranked]) // 40).clip(1), return_inverse=True)[1]
    seen, expected = (np.bincount(bins, each[ranked]) for each in (seen, expected))
    assert chi2.sf(np.sum((seen - expected) ** 2 / expected), max(1, len(seen) - 1)) > 1e-4
