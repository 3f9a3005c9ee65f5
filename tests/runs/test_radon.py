"""What `pb.radon()` returns stands wherever a model or a density is asked for."""

import numpy as np
import pytest

import pullback as pb


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_lower_and_sample_take_it():
    radon = pb.radon(rows=60, groups=4)
    density = pb.lower(radon.function, **radon.kwargs)
    x = np.linspace(-1, 1, density.size)
    assert pb.lower(radon).value_and_grad(x)[0] == density.value_and_grad(x)[0]
    direct, lowered = (pb.sample(model, 1, 20, 10) for model in (radon, density))
    np.testing.assert_array_equal(direct.draws["sigma"], lowered.draws["sigma"])
    assert direct.levels == radon.levels


@pytest.mark.slow
def test_profile_takes_it():
    assert pb.profile(pb.radon(rows=60, groups=4), seconds=0.01).to_dict()["speedup"] > 0
