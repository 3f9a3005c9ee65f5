"""The models of the comparison, against XLA and against posteriordb's reference draws."""

import re

import arviz
import numpy as np
import pytest
import suite

import pullback as pb

from ...reference import assert_agrees, points

pytestmark = pytest.mark.usefixtures("reference_data")


def lowered(name):
    model, kwargs = suite.load(name)
    return pb.lower(model, **kwargs)


def moments(draws):
    """The mean and standard deviation, and their Monte Carlo standard errors."""
    squares = (draws - draws.mean()) ** 2
    errors = [np.asarray(arviz.mcse(d, method="mean")).item() for d in (draws, squares)]
    return np.array([draws.mean(), draws.std()]), errors / np.array([1, 2 * draws.std()])


@pytest.mark.parametrize("name", suite.SAMPLED)
@pytest.mark.one_in(2)
def test_agrees_with_xla(name):
    density = lowered(name)
    assert density.residual == ()
    assert_agrees(density, points(density, 4))


@pytest.mark.filterwarnings("ignore::pullback.bayes.posterior.advice.SamplingWarning")
@pytest.mark.parametrize("name", [name for name, entry in suite.POSTERIORDB.items() if entry[2]])
def test_matches_the_reference_draws(name):
    """Within 4.5 standard errors of the two runs together, for about 120 comparisons in all."""
    posterior = pb.sample(lowered(name), draws=2500, target_accept=0.9, progress=False)
    for label, reference in suite.reference_draws(name).items():
        site, index = re.fullmatch(r"(\w+)(?:\[(\d+)\])?", label).groups()
        ours = (
            posterior.draws[site] if index is None else posterior.draws[site][..., int(index) - 1]
        )
        (own, own_error), (theirs, their_error) = moments(ours), moments(reference)
        assert (abs(own - theirs) < 4.5 * np.hypot(own_error, their_error)).all(), label
