"""The parameters, logits and loss of an `Architecture`."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pullback.models.cnn.architecture import HEAD, Architecture
from pullback.models.cnn.layer import Context, Features, Training


def init(net: Architecture, seed: int, head_only: bool = False) -> dict[str, np.ndarray]:
    """Each layer's initial weights, drawn in NumPy because each JAX draw would compile.

    A layer's draws depend on the seed and its name alone, so networks share the common ones.
    """
    params: dict[str, np.ndarray] = {}
    for stage in net.stages:
        if stage.name == HEAD or not head_only:
            for inner in stage.walk():
                rng = np.random.default_rng([seed, zlib.crc32(inner.name.encode())])
                own = inner.layer.init(inner.input, rng, net.init)
                params |= {f"{inner.name}.{name}": value for name, value in own.items()}
    return params


def init_state(net: Architecture) -> dict[str, np.ndarray]:
    """The tensors that are not parameters, such as batch norm's moving averages."""
    return {
        f"{stage.name}.{name}": value
        for stage in net.all_stages
        for name, value in stage.layer.init_state(stage.input).items()
    }


def apply(
    net: Architecture,
    tensors: Mapping[str, Any],
    x_BHWC: Array,
    training: Training | None = None,
    fast: bool = True,
    threads: int = 1,
) -> Array:
    """Logits (batch, classes), in the dtype of the inputs.

    Args:
        tensors: The parameters and the state.
        training: Turns dropout and batch statistics on, and receives the next state.
        fast: Choose each convolution's method by its shapes, which needs a CPU. Otherwise use
            XLA's own convolution and pooling. The two agree to rounding.
        threads: The most that a native kernel may use.
    """
    x = Features(x_BHWC)
    for index, stage in enumerate(net.stages):
        x = stage.apply(tensors, x, Context("", index, training, fast, threads))
    return x.values


def metrics(logits_BK: Array, labels_B: Array, smoothing: float = 0.0) -> dict[str, Array]:
    """Each example's cross-entropy, and whether its top class is right.

    Label `smoothing` spreads that share of the target evenly over all the classes.
    """
    logits_BK = logits_BK.astype(jnp.promote_types(logits_BK.dtype, jnp.float32))
    is_label = labels_B[:, None] == np.arange(logits_BK.shape[1], dtype=np.int32)
    log_p_BK = jax.nn.log_softmax(logits_BK)
    loss_B = -jnp.where(is_label, log_p_BK, 0).sum(axis=1)
    return {
        "loss": (1 - smoothing) * loss_B - smoothing * log_p_BK.mean(1) if smoothing else loss_B,
        "accuracy": (logits_BK.argmax(axis=1) == labels_B).astype(logits_BK.dtype),
    }
