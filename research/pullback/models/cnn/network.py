"""The parameters, logits and loss of an `Architecture`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pullback.models.cnn.architecture import HEAD, Architecture
from pullback.models.cnn.layers import Context, Features


def init(net: Architecture, seed: int, head_only: bool = False) -> dict[str, np.ndarray]:
    """Each layer's initial weights, drawn in NumPy because each JAX draw would compile."""
    params: dict[str, np.ndarray] = {}
    for index, stage in enumerate(net.stages):
        if stage.name == HEAD or not head_only:
            own = stage.layer.init(stage.input, np.random.default_rng([seed, index]), net.init)
            params |= {f"{stage.name}.{name}": value for name, value in own.items()}
    return params


def apply(
    net: Architecture,
    params: Mapping[str, Any],
    x_BHWC: Array,
    keys: Array | None = None,
    fast: bool = True,
) -> Array:
    """Logits (batch, classes), in the dtype of the inputs.

    Args:
        keys: A random key per example turns dropout on.
        fast: Choose each convolution's method by its shapes, which needs a CPU. Otherwise use
            XLA's own convolution and pooling. The two agree to rounding.
    """
    x = Features(x_BHWC)
    for index, stage in enumerate(net.stages):
        own = {name: params[f"{stage.name}.{name}"] for name in stage.shapes}
        with jax.named_scope(stage.name):
            x = stage.layer.apply(own, x, Context(index, keys, fast))
    return x.values


def metrics(logits_BK: Array, labels_B: Array) -> dict[str, Array]:
    """Each example's cross-entropy, and whether its top class is right."""
    is_label = labels_B[:, None] == np.arange(logits_BK.shape[1], dtype=np.int32)
    return {
        "loss": -jnp.where(is_label, jax.nn.log_softmax(logits_BK), 0).sum(axis=1),
        "accuracy": (logits_BK.argmax(axis=1) == labels_B).astype(logits_BK.dtype),
    }
