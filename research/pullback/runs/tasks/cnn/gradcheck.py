"""The losses that `pullback gradcheck` probes for an image classifier."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pullback.models.cnn import architecture, network
from pullback.models.cnn.layers import Conv, Dense, Dropout, Pool
from pullback.models.cnn.settings import CnnSettings
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.cnn.config import Config

Target = tuple[Callable[[Any], jax.Array], dict[str, np.ndarray]]

_BATCH = 4

# Every layer kind and activation. At this batch size the convolutions take, in turn, the
# batch-last method with patches, Winograd's, the plain one and the native batch-last kernels.
EVERY_KIND = CnnSettings(
    input_size=26,
    layers=(
        Conv(channels=32, size=4, stride=2, padding=1, activation="tanh"),
        Conv(channels=32, size=3, padding=1, activation="sigmoid"),
        Pool(kind="avg_pool"),
        Conv(channels=32, size=2, activation="tanh"),
        Conv(channels=3, size=2, activation="leaky_relu"),
        Pool(kind="max_pool", size=3, stride=1),
        Dense(units=8, activation="relu"),
        Dropout(rate=0.25),
    ),
)


def targets(config: Config | None) -> dict[str, Target]:
    """Both paths of the built-in network, or the config's own network on the path it trains on."""
    on_cpu = jax.default_backend() == "cpu"  # elsewhere there is no fast path
    if config is None:
        net = architecture.build(EVERY_KIND, channels=2, classes=3)
        fast_path = {"fast": _target(net, 0, fast=True)} if on_cpu else {}
        return {"reference": _target(net, 0, fast=False), **fast_path}
    splits = setup.read_data(config)
    channels = config.data.channels or splits.channels
    net = architecture.build(config.model, channels, len(splits.classes))
    fast = config.model.fast and on_cpu
    return {"fast" if fast else "reference": _target(net, config.seed, fast)}


def _target(net: architecture.Architecture, seed: int, fast: bool) -> Target:
    # Noise, and biases off zero: blank backgrounds would put whole regions exactly on a kink.
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((_BATCH, *net.input))
    labels = rng.integers(net.classes, size=_BATCH, dtype=np.int32)
    params = network.init(net, seed)
    for name, value in params.items():
        if value.ndim == 1:
            params[name] = 0.1 * rng.standard_normal(value.shape, np.float32)

    def loss(params: Any) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), _BATCH)
        inputs = jax.numpy.asarray(x, params[f"{architecture.HEAD}.bias"].dtype)
        logits = network.apply(net, params, inputs, keys, fast)
        return network.metrics(logits, jax.numpy.asarray(labels))["loss"].mean()

    return loss, params
