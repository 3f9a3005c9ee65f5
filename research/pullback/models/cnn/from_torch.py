"""Weights of a plain stack of layers or of a ResNet, as timm and torchvision store them."""

import re
from collections.abc import Mapping

import numpy as np

from pullback.errors import InputError
from pullback.models.cnn.architecture import Architecture
from pullback.models.cnn.layer import Stage

# Each in the order of the layers. timm writes VGG's first two dense layers as convolutions.
_GROUPS = ("conv", "bn", "layer", "features", "classifier", "pre_logits", "head", "fc")
_IN_BLOCK = ("conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "downsample.0", "downsample.1")
_LAYER = re.compile(
    rf"({'|'.join(_GROUPS)})(?:\.fc|\.)?(\d*)(?:\.(\d+)\.({'|'.join(map(re.escape, _IN_BLOCK))}))?"
)
_TENSORS = ("weight", "bias", "running_mean", "running_var")
_UNUSED = "num_batches_tracked"
_ADVICE = "Check model.preset, model.width and model.input_size"


def layers_of(tensors: Mapping[str, np.ndarray], source: str) -> list[str]:
    """The names of the layers, first to last."""
    places = {}
    for name in tensors:
        layer, _, own = name.rpartition(".")
        match = _LAYER.fullmatch(layer)
        if not match or own not in (*_TENSORS, _UNUSED) or f"{layer}.weight" not in tensors:
            raise InputError(
                f"{source}: tensor {name!r} is not part of a plain convolution, dense layer, batch "
                "norm or ResNet block as timm and torchvision name them"
            )
        group, number, block, inner = match.groups()
        within = (int(block), _IN_BLOCK.index(inner)) if inner else ()
        places[layer] = (_GROUPS.index(group), int(number or 0), *within)
    if not places:
        raise InputError(f"{source} holds no tensors")
    return sorted(places, key=places.__getitem__)


def convert(
    net: Architecture, tensors: Mapping[str, np.ndarray], source: str
) -> dict[str, np.ndarray]:
    """The parameters and state for `net`."""
    stages = [stage for stage in net.all_stages if stage.shapes]
    layers = layers_of(tensors, source)
    if len(layers) != len(stages):
        raise InputError(
            f"{source} has {len(layers)} layers with weights, but the model has {len(stages)}. "
            + _ADVICE
        )
    converted = {}
    for stage, layer in zip(stages, layers, strict=True):
        state = stage.layer.init_state(stage.input)
        wanted = stage.shapes | {name: value.shape for name, value in state.items()}
        theirs = {own: tensors[name] for own in _TENSORS if (name := f"{layer}.{own}") in tensors}
        if theirs.keys() != wanted.keys():
            raise InputError(
                f"{source}: {layer} has {', '.join(theirs)}, but {stage.name} needs "
                f"{', '.join(wanted)}"
            )
        for own, shape in wanted.items():
            ours = _laid_out(theirs[own], shape, stage, f"{source}: {layer}.{own}")
            converted[f"{stage.name}.{own}"] = ours.astype(np.float32, order="C").reshape(shape)
    return converted


def _laid_out(tensor: np.ndarray, shape: tuple[int, ...], stage: Stage, name: str) -> np.ndarray:
    """PyTorch puts outputs first, and flattens images channel by channel."""
    reads = stage.input if len(shape) == 2 else shape[:-1]
    stored = (shape[-1], *reads[-1:], *reads[:-1])
    fitting = [stored, shape[::-1], (*shape[::-1], 1, 1)] if len(shape) == 2 else [stored]
    if tensor.shape not in fitting:
        raise InputError(
            f"{name} has shape {tensor.shape}, but {stage.name} needs {stored}. {_ADVICE}"
        )
    return np.moveaxis(tensor.reshape(stored), (0, 1), (-1, -2)) if reads else tensor
