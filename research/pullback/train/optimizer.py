"""Optax optimisers from settings, and the choice of tensors that they may change."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import optax

from pullback.errors import InputError
from pullback.train.problem import Params
from pullback.train.settings import TrainSettings

_MUON_UPDATE_RMS = 0.2  # AdamW's typical update size, so that one rate serves both


def split_frozen(params: Params, patterns: tuple[str, ...]) -> tuple[Params, Params]:
    """The trainable tensors and the frozen ones."""
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in params):
            raise InputError(
                f"train.freeze: {pattern!r} matches no tensor; the names are like "
                + ", ".join(list(params)[:8])
            )
    frozen = {name: value for name, value in params.items() if _matches(name, patterns)}
    if len(frozen) == len(params):
        raise InputError("train.freeze leaves nothing to train")
    return {name: value for name, value in params.items() if name not in frozen}, frozen


def build(
    settings: TrainSettings, lr: jax.Array | float, muon_excluded: tuple[str, ...] = ()
) -> optax.GradientTransformation:
    """The optimiser at rate `lr`, which may be traced: its state does not depend on the rate.

    Weight decay leaves out biases and gains. Muon takes the matrices and kernels whose names do
    not match `muon_excluded`, and gives the rest to AdamW.
    """

    def decayed(params: Params) -> Params:
        return jax.tree.map(lambda value: value.ndim > 1, params)

    parts = [_clip(settings.clip)] if settings.clip else []
    if settings.optimizer == "sgd":
        if settings.weight_decay:
            parts.append(optax.add_decayed_weights(settings.weight_decay, decayed))
        return optax.chain(*parts, optax.sgd(lr, settings.momentum or None))

    adamw = optax.adamw(
        lr, settings.momentum, settings.beta2, weight_decay=settings.weight_decay, mask=decayed
    )
    if settings.optimizer == "adamw":
        return optax.chain(*parts, adamw)

    def labels(params: Params) -> dict[str, str]:
        return {
            name: "muon" if value.ndim > 1 and not _matches(name, muon_excluded) else "adamw"
            for name, value in params.items()
        }

    def matrix_axes(params: Params) -> Params:
        return jax.tree.map(
            lambda value: optax.contrib.MuonDimensionNumbers(
                tuple(range(value.ndim - 1)), value.ndim - 1
            ),
            params,
        )

    muon = optax.chain(
        optax.contrib.scale_by_muon(beta=settings.momentum, weight_dimension_numbers=matrix_axes),
        optax.stateless_with_tree_map(_to_adam_size),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(lr),
    )
    return optax.chain(*parts, optax.partition({"muon": muon, "adamw": adamw}, labels))


def _clip(most: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one factor, which XLA fuses into the update that follows."""

    def clipped(gradient: Any, _: object) -> Any:
        factor = most / jnp.maximum(optax.tree.norm(gradient), most)
        return optax.tree.scale(factor, gradient)

    return optax.stateless(clipped)


def _to_adam_size(update: jax.Array, _: object) -> jax.Array:
    """A semi-orthogonal matrix has an RMS of one over the root of its longer side."""
    outputs = update.shape[-1]
    return update * (_MUON_UPDATE_RMS * max(update.size // outputs, outputs) ** 0.5)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a shell-style pattern matches the name or one of its dotted prefixes."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, p + ".*") for p in patterns)
