"""Weights of a plain stack of layers, as timm and torchvision name and lay them out."""

import re
from collections.abc import Mapping

import numpy as np

from pullback.errors import InputError
from pullback.models.cnn.architecture import Architecture

# In the order of the layers. timm writes VGG's first two dense layers as convolutions.
_GROUPS = ("features", "classifier", "pre_logits", "head")
_NAME = re.compile(rf"({'|'.join(_GROUPS)})\.(?:fc)?(\d*)\.(weight|bias)")


def layers_of(tensors: Mapping[str, np.ndarray], source: str) -> list[str]:
    """The names of the layers, first to last."""
    places = {}
    for name in tensors:
        match = _NAME.fullmatch(name)
        layer = name.rpartition(".")[0]
        if not match or not {f"{layer}.weight", f"{layer}.bias"} <= tensors.keys():
            raise InputError(
                f"{source}: tensor {name!r} is not part of a plain convolution or dense layer "
                "as timm and torchvision name them"
            )
        places[layer] = (_GROUPS.index(match[1]), int(match[2] or 0))
    if not places:
        raise InputError(f"{source} holds no tensors")
    return sorted(places, key=places.__getitem__)


def convert(
    net: Architecture, tensors: Mapping[str, np.ndarray], source: str
) -> dict[str, np.ndarray]:
    """Parameters for `net`. PyTorch puts outputs first, and flattens images channel by channel."""
    stages = [(stage, stage.shapes["weight"]) for stage in net.stages if stage.shapes]
    layers = layers_of(tensors, source)
    if len(layers) != len(stages):
        raise InputError(
            f"{source} has {len(layers)} layers with weights, but the model has {len(stages)}"
        )
    params = {}
    for (stage, kernel), layer in zip(stages, layers, strict=True):
        weight, bias = tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]
        reads = kernel[:-1] if len(kernel) == 4 else stage.input
        stored = (kernel[-1], reads[-1], *reads[:-1])
        fitting = [stored] if len(kernel) == 4 else [stored, kernel[::-1], (*kernel[::-1], 1, 1)]
        if weight.shape not in fitting or bias.shape != kernel[-1:]:
            raise InputError(
                f"{source}: {layer}.weight has shape {weight.shape}, but {stage.name} needs "
                f"{stored}. Check model.preset, model.width and model.input_size"
            )
        weight = np.moveaxis(weight.reshape(stored), (0, 1), (-1, -2))
        params[f"{stage.name}.weight"] = weight.astype(np.float32, order="C").reshape(kernel)
        params[f"{stage.name}.bias"] = bias.astype(np.float32)
    return params
