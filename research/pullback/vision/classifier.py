"""Everything beside the weights that turns pictures into class names. Checkpoints store it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from pydantic import ValidationError

from pullback.data.files import check_format
from pullback.data.images.framing import Framing
from pullback.errors import InputError
from pullback.models.cnn import architecture, network
from pullback.models.cnn.settings import CnnSettings
from pullback.settings import Section
from pullback.train.checkpoint import Checkpoint
from pullback.train.problem import Loss, Params

FORMAT = 2  # 1 has no framing.range_16_bit


class Classifier(Section):
    """`model` lists its layers in full, so a stored one does not depend on any preset.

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
        check_format(saved.path, saved.metadata.get("format", FORMAT), FORMAT)
        try:
            return cls.model_validate(saved.metadata["classifier"])
        except ValidationError as error:
            raise InputError(f"{saved.path} is damaged: {error.errors()[0]['msg']}") from None

    def metadata(self) -> dict[str, Any]:
        return {"format": FORMAT, "classifier": self.model_dump(mode="json")}

    @cached_property
    def net(self) -> architecture.Architecture:
        return architecture.build(self.model, self.framing.channels, len(self.classes))

    def logits(
        self, params: Params, pixels_BHWC: jax.Array, keys: jax.Array | None, fast: bool
    ) -> jax.Array:
        """From pixels on a 0-255 scale, in the dtype of the parameters."""
        dtype = params[f"{architecture.HEAD}.bias"].dtype
        mean, std = (255 * np.array(values, dtype) for values in (self.mean, self.std))
        return network.apply(self.net, params, (pixels_BHWC.astype(dtype) - mean) / std, keys, fast)

    def loss(self, fast: bool) -> Loss:
        def loss(params: Params, batch: Any, keys: jax.Array | None) -> Mapping[str, jax.Array]:
            return network.metrics(self.logits(params, batch["image"], keys, fast), batch["label"])

        return loss


def spelled_out(model: CnnSettings) -> CnnSettings:
    return CnnSettings(layers=model.resolved_layers(), input_size=model.side(), init=model.init)
