import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pullback.train import optimizer
from pullback.train.matrices import plain_matrices
from pullback.train.settings import TrainSettings


@pytest.mark.parametrize(("scale", "factor"), [(0.0, 1.0), (0.1, 1.0), (1.0, 0.4), (100.0, 0.004)])
def test_clipping_limits_the_norm_over_all_tensors(scale, factor):
    settings = TrainSettings(optimizer="sgd", momentum=0, weight_decay=0, clip=2, steps=1)
    gradient = {"a": jnp.array([3.0 * scale]), "b": jnp.array([[0.0, 4.0 * scale]])}
    rule = optimizer.build(settings, 1.0, {})
    updates, _ = rule.update(gradient, rule.init(gradient), gradient)
    for name, value in gradient.items():
        np.testing.assert_allclose(updates[name], -factor * value, rtol=1e-6)


@pytest.mark.parametrize("shape", [(16, 64), (64, 16), (3, 3, 4, 8)])
def test_muon_moves_along_the_orthogonalised_gradient_at_the_size_of_adam(shape):
    gradient = {"w": jnp.array(np.random.default_rng(0).standard_normal(shape, np.float32))}
    rule = optimizer.build(TrainSettings(optimizer="muon"), 1.0, plain_matrices(gradient))
    update = np.asarray(jax.jit(rule.update)(gradient, rule.init(gradient), gradient)[0]["w"])
    u, _, vt = np.linalg.svd(np.reshape(gradient["w"], (-1, shape[-1])), full_matrices=False)
    exact = -0.2 * (u @ vt) / np.sqrt(np.mean((u @ vt) ** 2))
    # Five Newton-Schulz steps leave each singular value between about 0.7 and 1.2.
    assert np.linalg.norm(update.reshape(exact.shape) - exact) < 0.3 * np.linalg.norm(exact)
