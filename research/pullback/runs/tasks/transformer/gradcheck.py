"""The losses that `pullback gradcheck` compares and probes for a decoder."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pullback.measure.gradcheck.objective import Implementations
from pullback.models.kernels.tracing import Kernel, describe, first_alike, kernels_of
from pullback.models.transformer import decoding
from pullback.models.transformer.attention import TILE
from pullback.models.transformer.fast import Fast, Native
from pullback.models.transformer.gpu import Gpu
from pullback.models.transformer.reference import Reference
from pullback.models.transformer.shape import Shape, init, tensor_shapes
from pullback.runs.tasks.transformer import setup
from pullback.runs.tasks.transformer.config import Config
from pullback.train import devices
from pullback.train.problem import Loss, Params

# Every side is a multiple of 16, as the projection kernel needs.
_SMALL = Shape(
    vocab_size=32,
    n_layer=2,
    n_head=2,
    n_kv_head=1,
    n_embd=32,
    block_size=24,
    ffn_dim=16,
    init_std=0.2,
)
_ROWS = 2
# Longer than the attention kernel's 16 queries, or than a tile; with whole vectors, or without.
_LENGTHS = (24, 19, 32, TILE + 16, TILE + 1)


def targets(config: Config | None) -> dict[str, tuple[Implementations, Params]]:
    """The config's model as it would train here, or a small one with every native kernel."""
    make: setup.MakeOperations | None
    if config is None:
        cpu = devices.default_backend().cpu_kernels
        make = functools.partial(Fast, native=Native(True, True)) if cpu else Gpu
        paths = _paths(_SMALL, make, (_ROWS, _SMALL.block_size), seed=0)
        return {"transformer": (paths, _random_weights(_SMALL, seed=0))}
    saved = setup.saved_model(config.model, config.seed)
    shape = saved.shape if saved else config.model.shape()
    train = devices.runnable_here(config.train)
    mesh = setup.choose_devices(train, shape)
    make = setup.operations(config, mesh) if config.model.fast else None
    batch = devices.rows_per_device(mesh, train), config.model.window(shape)
    params = saved.read_weights() if saved else _random_weights(shape, config.seed)
    return {"transformer": (_paths(shape, make, batch, config.seed), params)}


def _paths(
    shape: Shape, make: setup.MakeOperations | None, batch: tuple[int, int], seed: int
) -> Implementations:
    """Each path's loss on few tokens that use `batch`'s kernels; the reference's if no `make`."""
    trained = setup.loss(shape, make or Reference)
    smaller = [(min(batch[0], _ROWS), min(batch[1], length)) for length in _LENGTHS]
    (rows, length), kernels = first_alike(
        functools.partial(_kernels, trained, shape), smaller, batch
    )
    rng = np.random.default_rng(seed)

    def on(rows: int, length: int) -> dict[str, Callable[[Params], jax.Array]]:
        tokens: Any = rng.integers(shape.vocab_size, size=(rows, length + 1), dtype=np.int32)

        def decoded(params: Params) -> jax.Array:
            return decoding.token_losses(params, tokens[:, :-1], tokens[:, 1:], shape).mean()

        reference = functools.partial(_mean, setup.loss(shape, Reference), tokens=tokens)
        fast = functools.partial(_mean, trained, tokens=tokens)
        return {"reference": reference} | ({"fast": fast, "decoding": decoded} if make else {})

    coverage = {"checked_on": f"{rows} x {length} random tokens"}
    if make is None:
        coverage["kernels_of"] = "the reference path alone, since model.fast is false"
        return Implementations(on(rows, length), coverage=coverage)
    paths, whole = on(rows, length), None
    if length < batch[1]:  # an edit such as a sliding window shows only at late positions
        named = {f"{name} on {batch[1]} tokens": path for name, path in on(1, batch[1]).items()}
        whole = Implementations({}, value_only=named)
        coverage["checked_on"] += f", and in value on the whole context of {batch[1]}"
    coverage["kernels_of"] = f"the fast path, for {batch[0]} x {batch[1]} tokens per device"
    return Implementations(paths, coverage=coverage | describe(kernels), also=whole)


def _mean(loss: Loss, params: Params, tokens: Any) -> jax.Array:
    return loss(params, {"tokens": tokens}, None)["loss"].mean()


def _kernels(loss: Loss, shape: Shape, batch: tuple[int, int]) -> list[Kernel]:
    params = {k: jax.ShapeDtypeStruct(size, np.float32) for k, size in tensor_shapes(shape).items()}
    tokens = jax.ShapeDtypeStruct((batch[0], batch[1] + 1), np.int32)
    return kernels_of(functools.partial(_mean, loss), params, tokens)


def _random_weights(shape: Shape, seed: int) -> Params:
    """A run's first weights, but with random gains: gains of one would hide a missing factor."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.uniform(0.5, 1.5, value.shape).astype(np.float32) if value.ndim == 1 else value
        for name, value in init(shape, seed).items()
    }
