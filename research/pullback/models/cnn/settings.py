"""The `[model]` table of a CNN config: a list of layers, or a preset that stands for one."""

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pullback.models.cnn.layer import Activation, Init
from pullback.models.cnn.layers import BatchNorm, Conv, Dense, Dropout, GlobalPool, Pool
from pullback.models.cnn.residual import Residual
from pullback.settings import Section

AnyLayer = Annotated[
    Conv | Pool | GlobalPool | Dense | Dropout | BatchNorm | Residual, Field(discriminator="kind")
]

_HALVE = Pool(kind="max_pool")
_OVERLAPPING = Pool(kind="max_pool", size=3, stride=2)


def _vgg_block(channels: int, depth: int) -> tuple[AnyLayer, ...]:
    return (*[Conv(channels=channels, padding=1)] * depth, _HALVE)


def _resnet(depths: tuple[int, ...], channels: int, bottleneck: bool) -> dict[str, Any]:
    stem = Conv(channels=64, size=7, stride=2, padding=3), BatchNorm()
    blocks = (
        Residual(channels=channels << at, stride=2 if at and not i else 1, bottleneck=bottleneck)
        for at, depth in enumerate(depths)
        for i in range(depth)
    )
    pool = Pool(kind="max_pool", size=3, stride=2, padding=1)
    return {"input_size": 224, "layers": (*stem, pool, *blocks, GlobalPool())}


_PRESETS: dict[str, dict[str, Any]] = {
    # LeCun et al. (1998), with every map of the second convolution connected.
    "lenet5": {
        "input_size": 32,
        "activation": "leaky_relu",
        "layers": (
            *(Conv(channels=6, size=5), Pool(kind="avg_pool")),
            *(Conv(channels=16, size=5), Pool(kind="avg_pool")),
            *(Dense(units=120), Dense(units=84)),
        ),
    },
    "dense": {"input_size": 32, "activation": "leaky_relu", "layers": (Dense(units=128),)},
    # The single-tower form of Krizhevsky (2014).
    "alexnet": {
        "input_size": 224,
        "layers": (
            *(Conv(channels=64, size=11, stride=4, padding=2), _OVERLAPPING),
            *(Conv(channels=192, size=5, padding=2), _OVERLAPPING),
            *(Conv(channels=channels, padding=1) for channels in (384, 256, 256)),
            _OVERLAPPING,
            *(Dropout(), Dense(units=4096)) * 2,
        ),
    },
    # Configuration D of Simonyan and Zisserman (2015).
    "vgg16": {
        "input_size": 224,
        "layers": (
            *_vgg_block(64, 2),
            *_vgg_block(128, 2),
            *_vgg_block(256, 3),
            *_vgg_block(512, 3) * 2,
            *(Dense(units=4096), Dropout()) * 2,
        ),
    },
    # He et al. (2016).
    "resnet18": _resnet((2, 2, 2, 2), 64, bottleneck=False),
    "resnet50": _resnet((3, 4, 6, 3), 256, bottleneck=True),
}


class CnnSettings(Section):
    """A network up to its head, a last dense layer whose size comes from the data.

    A key that is left out comes from the preset. `width` scales every channel and unit count.
    """

    preset: Literal["lenet5", "dense", "alexnet", "vgg16", "resnet18", "resnet50"] | None = None
    layers: tuple[AnyLayer, ...] | None = Field(None, max_length=256)
    input_size: int | None = Field(None, ge=1, le=4096)
    width: float = Field(1.0, gt=0, le=64)
    activation: Activation | None = None
    init: Init = "he"

    @model_validator(mode="after")
    def _names_a_network(self) -> Self:
        if self.preset is None and self.layers is None:
            raise ValueError(f"give layers, or a preset: {', '.join(_PRESETS)}")
        return self

    def side(self) -> int:
        """The height and width of the input."""
        return int(self._chosen("input_size", 32))

    def resolved_layers(self) -> tuple[AnyLayer, ...]:
        """The layers with their widths scaled and every default filled in.

        A layer straight before batch norm leaves the activation and the bias to it.
        """
        activation, layers = self._chosen("activation", "relu"), list(self._chosen("layers", ()))
        for at, (layer, following) in enumerate(itertools.pairwise(layers)):
            linear = isinstance(layer, Conv | Dense) and layer.activation in (None, "none")
            if linear and isinstance(following, BatchNorm):
                bias = bool(layer.bias)
                layers[at] = layer.model_copy(update={"activation": "none", "bias": bias})
        return tuple(layer.resolved(self.width, activation) for layer in layers)

    def _chosen(self, key: str, default: Any) -> Any:
        given = getattr(self, key)
        return _PRESETS.get(self.preset or "", {}).get(key, default) if given is None else given
