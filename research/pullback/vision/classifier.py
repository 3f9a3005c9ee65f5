"""An image classifier's architecture, preprocessing and class names, as checkpoints store them."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import ValidationError

from pullback.data.images.framing import Framing
from pullback.errors import InputError
from pullback.migrations.runs import CLASSIFIER
from pullback.models.cnn import architecture, network
from pullback.models.cnn.layer import Training
from pullback.models.cnn.settings import CnnSettings
from pullback.models.code import family_hash, warn_if_changed
from pullback.settings import Section
from pullback.train.checkpoint import Checkpoint
from pullback.train.problem import Loss, Params
from pullback.train.tree import STATE


class Classifier(Section):
    """Layers, preprocessing and class names. `model` lists its layers, and depends on no preset.

    `mean` and `std` standardise each channel of pixels on a 0-1 scale.
    """

    model: CnnSettings
    classes: tuple[str, ...]
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def stored_in(cls, saved: Checkpoint) -> "Classifier":
        if "classifier" not in saved.metadata:
            raise InputError(f"{saved.path} is not a checkpoint of an image classifier")
        metadata = CLASSIFIER.migrated(saved.metadata, saved.path)
        try:
            return cls.model_validate(metadata["classifier"])
        except ValidationError as error:
            raise InputError(f"{saved.path} is damaged: {error.errors()[0]['msg']}") from None

    def metadata(self) -> dict[str, Any]:
        own = {"classifier": self.model_dump(mode="json"), "code": family_hash("cnn")}
        return CLASSIFIER.stamped(own)

    @cached_property
    def net(self) -> architecture.Architecture:
        return architecture.build(self.model, self.framing.channels, len(self.classes))

    def logits(
        self,
        tensors: Params,
        pixels_BHWC: jax.Array,
        training: Training | None,
        fast: bool,
        threads: int = 1,
        dtype: Any = None,
    ) -> jax.Array:
        """The logits of pixels on a 0-255 scale, in `dtype` or else in that of the weights."""
        dtype = dtype or tensors[f"{architecture.HEAD}.weight"].dtype
        wide = jnp.promote_types(dtype, np.float32)
        mean, std = (255 * np.array(values, wide) for values in (self.mean, self.std))
        x_BHWC = ((pixels_BHWC.astype(wide) - mean) / std).astype(dtype)
        return network.apply(self.net, tensors, x_BHWC, training, fast, threads)

    def loss(
        self,
        fast: bool,
        threads: int = 1,
        axis: str | None = None,
        frozen: Collection[str] = (),
        smoothing: float = 0.0,
        dtype: Any = None,
    ) -> Loss:
        """The loss of a stateful `Problem`. Label `smoothing` applies in training alone."""

        def loss(
            params: Params, state: Params, batch: Any, keys: jax.Array | None
        ) -> tuple[Mapping[str, jax.Array], Params]:
            training = None if keys is None else Training(keys, axis, frozen)
            logits = self.logits(params | state, batch["image"], training, fast, threads, dtype)
            metrics = network.metrics(logits, batch["label"], smoothing if training else 0.0)
            return metrics, state | (training.state if training else {})

        return loss


def stored_tensors(saved: Checkpoint) -> Params:
    """A checkpoint's parameters and state, under the network's names for them."""
    warn_if_changed(saved.metadata.get("code"), family_hash("cnn"), saved.path)
    return {name.removeprefix(STATE): value for name, value in saved.weights().items()}


def spelled_out(model: CnnSettings) -> CnnSettings:
    return CnnSettings(layers=model.resolved_layers(), input_size=model.side(), init=model.init)
