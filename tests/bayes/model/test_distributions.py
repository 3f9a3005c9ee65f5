"""Every NumPyro distribution is native, fallback, summed out or refused by name, and never wrong.

The table in docs/distributions.md is what this walk finds: a row that differs fails the test,
with the row to put in its place.
"""

import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import pullback as pb

from ...reference import TOLERANCE, assert_agrees, assert_close, points
from .distribution_cases import CLASSES, ROWS, fixed_data, instance

PAGE = Path(__file__).parents[3] / "docs/distributions.md"
# NumPyro subtracts two probabilities near 1. test_tails.py holds the engine to mpmath there.
LOSES_DIGITS = {"IntervalCensoredDistribution": 1e-7}


def status(density, site):
    return "fallback" if site in density.residual else "native"


def documented(cell):
    """A cell reads "native", or "native; fallback on JAX 0.12"."""
    usual, _, exception = cell.partition("; ")
    other, _, version = exception.partition(" on JAX ")
    return other if version and jax.__version__.startswith(f"{version}.") else usual


def walk(name):
    """How the distribution fares as a likelihood and as a prior."""
    found = {}

    def prior():
        distribution = instance(name)
        found["data"] = fixed_data(name, distribution)
        rows = () if distribution.batch_shape else (ROWS,)
        if found["data"] is None or distribution.support.is_discrete or name == "ProjectedNormal":
            numpyro.sample("v", distribution.expand_by(rows))

    def both(data, latent):
        distribution = instance(name)
        numpyro.sample("y", distribution, obs=jnp.asarray(data))
        if latent:
            numpyro.sample("v", distribution)

    try:
        alone = pb.lower(prior)
    except pb.InputError as error:
        assert "site 'v'" in str(error)
        data, latent, as_prior = found["data"], False, "refused"
    else:
        data, latent, as_prior = found["data"], "v" in alone.sites, "data only"
        if alone.source.summed:  # its probabilities add up to one
            as_prior, x = "summed out", points(alone, 1, radius=0.7)[0]
            assert_close(alone.value_and_grad(x)[0], alone.prior.value_and_grad(x)[0])
    if latent:  # a support may move with the parameters, so the data are drawn where those are
        centre = points(alone, 1, radius=0.7)[0]
        data = alone.constrain(centre[None], ["v"])["v"][0]
    density = pb.lower(both, data, latent)
    xs = points(density, 2, radius=0.7)
    if latent:
        shared = density.size - int(np.prod(density.sites["v"]))
        xs[:, :shared] = centre[:shared] + 0.02 * xs[:, :shared]
    if density.size:
        assert_agrees(density, xs, LOSES_DIGITS.get(name, TOLERANCE))
    return status(density, "y"), status(density, "v") if latent else as_prior


@pytest.mark.parametrize("name", sorted(CLASSES))
@pytest.mark.one_in(4)
def test_distribution(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = walk(name)
    row = re.search(rf"^\| {name} \| (.+) \| (.+) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
    assert row and found == tuple(map(documented, row.groups())), (
        f"| {name} | {' | '.join(found)} |"
    )
