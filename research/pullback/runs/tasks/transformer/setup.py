"""From a config to a decoder's loss and to the devices that train it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pullback.display.progress import notify_once
from pullback.errors import InputError
from pullback.language.model import LanguageModel
from pullback.language.sources import language_model
from pullback.language.variant import suits_fast_layout
from pullback.models.transformer import fast, gpu
from pullback.models.transformer import model as decoder
from pullback.models.transformer.operations import Operations
from pullback.models.transformer.reference import Reference
from pullback.models.transformer.shape import Shape, init, tensor_shapes
from pullback.runs.tasks.transformer.config import Config, ModelConfig
from pullback.train import devices
from pullback.train.problem import Loss, Params, Problem
from pullback.train.settings import TrainSettings

# Above this, copying and summing the weights on each core costs more than splitting a batch saves.
_MOST_SPLIT_PARAMETERS = 30_000_000

MakeOperations = Callable[[Shape, Any, Any], Operations]
"""From a shape, the tokens and their random keys."""


def saved_model(model: ModelConfig, seed: int) -> LanguageModel | None:
    """What `model.weights` names, if anything. Tensors that `model.source` adds start afresh."""
    if model.weights is None:
        return None
    saved = language_model(model.weights)
    theirs = dict(saved.shape) | {"n_kv_head": saved.shape.kv_heads}
    theirs["head_dim"] = saved.shape.head_size
    for key in sorted(model.chosen_keys()):
        if getattr(model, key) not in (None, theirs[key]):
            raise InputError(
                f"model.{key} is {getattr(model, key)}, but {model.weights} has {theirs[key]}. "
                "Leave the key out: model.weights brings its own architecture"
            )
    if model.source is None:
        shape = saved.shape.model_copy(update={"dropout": model.dropout})
        return dataclasses.replace(saved, shape=shape)
    shape = model.shape({key: value for key, value in saved.shape if key != "dropout"})

    def weights() -> Params:
        stored, sizes = saved.read_weights(), tensor_shapes(shape)
        for name in stored.keys() & sizes.keys():
            if stored[name].shape != sizes[name]:
                raise InputError(f"{name} has another size in model.source than in model.weights")
        return {name: stored.get(name, first) for name, first in init(shape, seed).items()}

    return dataclasses.replace(saved, shape=shape, read_weights=weights)


def choose_devices(train: TrainSettings, shape: Shape) -> Mesh:
    return devices.connect(train, split_cpu=shape.parameter_count <= _MOST_SPLIT_PARAMETERS)


def connect(config: Config, shape: Shape, window: int) -> Mesh:
    """Choose the devices, and refuse a model and batch that cannot fit in memory."""
    count, batch = shape.parameter_count, config.train.batch_size
    mesh = choose_devices(config.train, shape)
    per_layer = 6 * shape.n_embd + 2 * shape.ffn_dim
    if not config.model.fast:
        per_layer += shape.n_head * window
    tokens = batch * window / jax.process_count()
    copies = len(mesh.local_devices) * (2 if config.train.optimizer == "sgd" else 3)
    held = count / mesh.size if config.train.shard else count
    layers = 1 if config.train.remat else shape.n_layer
    devices.require_memory(
        mesh,
        4 * (copies * held + tokens * (layers * per_layer + shape.vocab_size)),
        f"{count:,} parameters at batch {batch:,} x {window:,}",
        "Lower train.batch_size (train.accumulate makes up for it), model.block_size or the model",
    )
    return mesh


def problem(
    config: Config, shape: Shape, mesh: Mesh, weights: Callable[[], Params], data: Any, window: int
) -> Problem:
    """The decoder's problem on `data`, whose "tokens" has rows of `window` + 1."""
    return Problem(
        lambda key: weights(),
        loss(shape, _in_precision(config, shape, mesh, window)),
        data,
        key_per_example=True,
        separable=True,
        plain_kernels=not shape.variant,
        muon_excluded=tuple(n for n in tensor_shapes(shape) if not n.startswith("layers.")),
        unit="windows",
        tokens_per_example=window,
    )


def operations(config: Config, mesh: Mesh) -> functools.partial[Any]:
    """The implementation that suits the config and these devices, in the weights' precision."""
    backend, train, remat = devices.backend(mesh), config.train, config.train.remat
    if not config.model.fast:
        return functools.partial(Reference, remat=remat)
    if not backend.cpu_kernels:
        return functools.partial(gpu.Gpu, remat=remat)
    # The projection kernel cannot skip a frozen gradient, and has no bfloat16.
    projections = backend.native_matmul and not train.freeze and train.precision == "float32"
    native = fast.Native(backend.native_attention, projections)
    return functools.partial(fast.Fast, remat=remat, native=native)


def _in_precision(config: Config, shape: Shape, mesh: Mesh, window: int) -> MakeOperations:
    """`operations` in bfloat16 on a GPU. Elsewhere the trainer rounds the products itself."""
    make = operations(config, mesh)
    if make.func is fast.Fast and not suits_fast_layout(shape):
        return functools.partial(Reference, remat=config.train.remat)
    if make.func is not gpu.Gpu:
        return make
    refusal: str | None = 'It needs train.precision = "bfloat16".'
    if config.train.precision == "bfloat16":
        refusal = gpu.cudnn_refusal(shape, (devices.rows_per_device(mesh, config.train), window))
        make = functools.partial(make, dtype=jnp.bfloat16, cudnn=not refusal)
    if refusal:
        notify_once(
            f"Attention falls back from cuDNN's fused kernel to XLA's slower one. {refusal}"
        )
    return make


def loss(shape: Shape, make: MakeOperations) -> Loss:
    """Each window's mean cross-entropy in nats per token, with the batch's "weights" if any.

    A variant's auxiliary losses count in training alone, so validation losses stay comparable.
    """

    def window_losses(params: Params, batch: Any, keys: Any) -> Mapping[str, jax.Array]:
        tokens, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        ops = make(shape, tokens, keys)
        if "weights" in batch:  # whatever follows the last target is padding
            ops.real = jax.lax.cummax(jnp.asarray(batch["weights"]), 1, reverse=True) > 0
        losses = (shape.variant or decoder).token_losses(ops, params, tokens, targets, shape)
        metrics = {"loss": (losses * batch.get("weights", 1)).mean(1)}
        for name, calls in ops.recorded.items():
            if name == "loss":
                raise InputError('ops.record needs another name than "loss"')
            metrics[name], weighted = jnp.array(calls).mean(0)
            metrics["loss"] += 0 if keys is None else weighted
        return metrics

    return window_losses
