"""`model.weights`: an earlier run, or PyTorch weights from Hugging Face or from disk."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from pullback.data import hub
from pullback.data.files import read_json
from pullback.data.images.framing import Framing
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.models.cnn import from_torch, network
from pullback.models.cnn.architecture import HEAD
from pullback.models.cnn.settings import CnnSettings
from pullback.settings import validated
from pullback.train import checkpoint
from pullback.vision.classifier import Classifier, spelled_out, stored_tensors

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_IMAGENET = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bilinear",
}
# timm's arguments that the tensors' shapes settle, or that only its own training uses.
_IDLE_ARGUMENTS = ("num_classes", "in_chans", "drop_rate", "drop_path_rate", "zero_init_last")
_ONLY_ARGUMENTS = {"global_pool": "avg", "output_stride": 32, "act_layer": "relu"}
# Other architectures of timm, such as resnetblur50, have these tensors and other arithmetic.
_ARCHITECTURES = re.compile(r"(tv_|ssl_|swsl_)?resnet\d+|vgg\d+(_bn)?|alexnet")


@dataclass
class Start:
    """Saved weights, and the classifier that they belonged to."""

    source: str
    classifier: Classifier
    params: dict[str, np.ndarray]

    def take(self, new: Classifier, seed: int) -> dict[str, np.ndarray]:
        """Hand the parameters over, with a new head if there is another number of classes."""
        params, self.params = self.params, {}
        net, before = new.net, self.classifier.classes
        if len(before) != net.classes:
            counts = f"has {len(before):,} classes, not {net.classes:,}"
            notify(f"Replacing the head: {self.source} {counts}.")
            params |= network.init(net, seed, head_only=True)
        elif set(before) == set(new.classes):  # each class keeps its output, in whatever order
            order = [before.index(name) for name in new.classes]
            for name in f"{HEAD}.weight", f"{HEAD}.bias":
                params[name] = params[name].take(order, axis=-1)
        else:
            notify(f"Keeping the head of {self.source}, although its classes had other names.")
        shapes = {name: value.shape for name, value in params.items()}
        wanted = net.shapes | {name: value.shape for name, value in network.init_state(net).items()}
        for name in {**wanted, **shapes}:
            if shapes.get(name) != wanted.get(name):
                raise InputError(
                    f"model.weights does not fit the model: {name} is "
                    f"{shapes.get(name, 'missing')} in {self.source}, and "
                    f"{wanted.get(name, 'missing')} in the config"
                )
        if net.stages[:-1] != self.classifier.net.stages[:-1]:
            notify(f"{self.source} had other activations, pooling or dropout than this model.")
        return params


def open_start(source: str, model: CnnSettings) -> Start:
    """Read the weights. PyTorch's do not say what layers they had, so `model` stands for those."""
    path = Path(source)
    if path.name == "weights.safetensors" and (path.parent / "checkpoint.json").exists():
        path = path.parent
    if checkpoint.saved_steps(path) or (path / "checkpoint.json").exists():
        saved = checkpoint.latest(path)
        return Start(source, Classifier.stored_in(saved), stored_tensors(saved))
    path = hub.locate(source, [_WEIGHTS, _CONFIG])
    file = path / _WEIGHTS if path.is_dir() else path
    tensors = _read_tensors(file)
    layers = from_torch.layers_of(tensors, source)
    first, head = (tensors[f"{layer}.weight"] for layer in (layers[0], layers[-1]))
    if first.ndim != 4 or first.shape[1] not in (1, 3):
        raise InputError(f"{source}: {layers[0]} is not a convolution of grey or RGB images")
    classifier = _described(file.with_name(_CONFIG), model, first.shape[1], len(head))
    return Start(source, classifier, from_torch.convert(classifier.net, tensors, source))


def _read_tensors(file: Path) -> dict[str, np.ndarray]:
    if file.suffix in (".bin", ".pt", ".pth"):
        raise InputError(f"{file} is a pickle, which is never loaded: convert it to safetensors")
    if not file.is_file():
        raise InputError(
            f"model.weights: {file.parent} has no checkpoint of a run, and no {file.name}"
        )
    try:
        return load_file(file)
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{file} is truncated or is not a safetensors file: {error}") from None


def _described(config: Path, model: CnnSettings, channels: int, classes: int) -> Classifier:
    """The preprocessing that timm's config.json gives, and ImageNet's where it gives none."""
    document: dict[str, Any] = read_json(config) if config.exists() else {}
    given = {**_IMAGENET, **document.get("pretrained_cfg", document)}  # the older form is flat
    arguments = {"global_pool": document.get("global_pool"), **(document.get("model_args") or {})}
    for key, value in arguments.items():
        if key not in _IDLE_ARGUMENTS and value not in (None, _ONLY_ARGUMENTS.get(key)):
            raise InputError(f"{config}: model_args with {key} = {value!r} is not supported")
    if model.input_size is None and (size := given.get("input_size")):
        if not (isinstance(size, list) and len(size) == 3 and size[1] == size[2]):
            raise InputError(f"{config}: input_size {size} is not a square. Set model.input_size")
        model = validated(type(model), dict(model) | {"input_size": size[1]}, str(config))
    if (name := document.get("architecture")) and not _ARCHITECTURES.fullmatch(str(name)):
        raise InputError(f"{config}: {name} is not supported, only a plain ResNet, VGG or AlexNet")
    if given["crop_mode"] != "center":
        raise InputError(f"{config}: crop_mode {given['crop_mode']!r} is not supported")
    names = document.get("label_names") or given.get("label_names") or given.get("labels") or ()
    try:
        return Classifier(
            model=spelled_out(model),
            classes=tuple(map(str, names if len(set(names)) == classes else range(classes))),
            framing=Framing(
                side=model.side(),
                channels=channels,
                crop=given["crop_pct"],
                interpolation=given["interpolation"],
                exact=True,
            ),
            mean=given["mean"][:channels],
            std=given["std"][:channels],
        )
    except (ValidationError, TypeError):
        raise InputError(
            f"{config}: its mean, std, crop_pct or interpolation is not usable"
        ) from None
