"""Every NumPyro distribution is native, fallback, summed out or refused by name, and never wrong.

The exceptions that docs/numpyro.md lists are what this walk finds.
"""

import re
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import pullback as pb

from ...reference import TOLERANCE, assert_agrees, assert_close, points
from .distribution_cases import CLASSES, ROWS, fixed_data, instance

PAGE = Path(__file__).parents[3] / "docs/numpyro.md"
# NumPyro subtracts two probabilities near 1. test_tails.py holds the engine to mpmath there.
LOSES_DIGITS = {"IntervalCensoredDistribution": 1e-7}


def status(density, site):
    return "fallback" if site in density.residual else "native"


def documented(name):
    """What the manual says of a class as a prior. It leaves out the suffix of a parametrisation."""
    stem = re.sub("(Logits|Probs|2)$", "", name)
    table = PAGE.read_text("utf-8").partition("| As a prior |")[2].partition("\n\n")[0]
    rows = zip(("summed out", "refused", "data only"), table.splitlines()[2:], strict=True)
    return next((fate for fate, row in rows if f"`{stem}`" in row), "native")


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
    assert found == ("native", documented(name))
