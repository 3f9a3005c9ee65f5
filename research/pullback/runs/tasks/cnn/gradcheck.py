"""The losses that `pullback gradcheck` compares and probes for an image classifier."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from pullback.measure.gradcheck.objective import Implementations
from pullback.models.cnn import architecture, network
from pullback.models.cnn.layer import Training
from pullback.models.cnn.layers import BatchNorm, Conv, Dense, Dropout, GlobalPool, Pool
from pullback.models.cnn.residual import Residual
from pullback.models.cnn.settings import CnnSettings
from pullback.models.kernels.tracing import Kernel, describe, first_alike, kernels_of
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.cnn.config import Config
from pullback.train import devices
from pullback.train.problem import Params

_BATCH = 4
_SMALL_BATCHES = (2, 4, 5, 8, 16, 32)

# Every layer kind and activation. At this batch size the convolutions take, in turn, the
# batch-last method with patches, Winograd's, the plain one and the native batch-last kernels.
EVERY_KIND = CnnSettings(
    input_size=26,
    layers=(
        Conv(channels=32, size=4, stride=2, padding=1, activation="tanh"),
        Conv(channels=32, size=3, padding=1, activation="sigmoid"),
        Pool(kind="avg_pool"),
        Conv(channels=32, size=2, activation="tanh"),
        Conv(channels=3, size=2),
        BatchNorm(activation="leaky_relu"),
        Pool(kind="max_pool", size=3, stride=1, padding=1),
        Residual(channels=3, activation="tanh"),
        GlobalPool(),
        Dense(units=8, activation="relu"),
        Dropout(rate=0.25),
    ),
)


def targets(config: Config | None) -> dict[str, tuple[Implementations, Params]]:
    """The config's network as it would train here, or the built-in one."""
    if config is None:
        net = architecture.build(EVERY_KIND, channels=2, classes=3)
        return {"cnn": _paths(net, devices.default_backend().cpu_kernels, _BATCH, seed=0)}
    train = devices.runnable_here(config.train)
    mesh = setup.choose_devices(train, config.model)
    splits = setup.read_data(config)
    channels = config.data.channels or splits.channels
    net = architecture.build(config.model, channels, len(splits.classes))
    fast, batch = setup.uses_fast_path(config, mesh), devices.rows_per_device(mesh, train)
    frozen, smoothing = setup.frozen_parameters(config, net), config.train.label_smoothing
    return {"cnn": _paths(net, fast, batch, config.seed, frozen, smoothing)}


def _paths(
    net: architecture.Architecture,
    fast: bool,
    batch: int,
    seed: int,
    frozen: Collection[str] = (),
    smoothing: float = 0.0,
) -> tuple[Implementations, Params]:
    """Each path's loss and their parameters, on the fewest images that use `batch`'s kernels."""
    # Noise, and biases off zero: blank backgrounds would put whole regions exactly on a kink.
    rng = np.random.default_rng(seed)
    params = network.init(net, seed)
    for name, value in params.items():
        if value.ndim == 1:
            params[name] = value + 0.1 * rng.standard_normal(value.shape, np.float32)

    threads = devices.default_backend().threads

    def loss(params: Params, x: Any, labels: Any, fast: bool) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), len(x))
        inputs = jax.numpy.asarray(x, params[f"{architecture.HEAD}.bias"].dtype)
        state = {k: v.astype(inputs.dtype) for k, v in network.init_state(net).items()}
        training = Training(keys, frozen=frozen)
        logits = network.apply(net, params | state, inputs, training, fast, threads)
        return network.metrics(logits, jax.numpy.asarray(labels), smoothing)["loss"].mean()

    def kernels_at(rows: int) -> list[Kernel]:
        x = jax.ShapeDtypeStruct((rows, *net.input), np.float32)
        labels = jax.ShapeDtypeStruct((rows,), np.int32)
        return kernels_of(functools.partial(loss, fast=fast), params, x, labels)

    rows, kernels = first_alike(kernels_at, [min(n, batch) for n in _SMALL_BATCHES], batch)
    x = rng.standard_normal((rows, *net.input))
    labels = rng.integers(net.classes, size=rows, dtype=np.int32)
    paths = {"reference": functools.partial(loss, x=x, labels=labels, fast=False)}
    if fast:
        paths["fast"] = functools.partial(loss, x=x, labels=labels, fast=True)
    coverage = {
        "checked_on": f"{rows} random images",
        "kernels_of": f"the {'fast' if fast else 'reference'} path, for {batch} images per device",
        **describe(kernels),
    }
    return Implementations(paths, coverage=coverage), params
