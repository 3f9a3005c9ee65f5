"""The residual block of He et al. (2016), "Deep residual learning for image recognition"."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from pullback.models.cnn.layer import Activation, Context, Features, Layer, Shape, Stage
from pullback.models.cnn.layers import BatchNorm, Conv

_SHORTCUT = "shortcut"
_BOTTLENECK = 4  # times narrower than the block's output


class Residual(Layer):
    """The input plus two 3 x 3 convolutions of it, each with batch norm.

    A `bottleneck` has a 1 x 1, a 3 x 3 and a 1 x 1 instead, with the stride on the 3 x 3 as in
    torchvision and timm. Where the shape changes, the input goes through a 1 x 1 convolution and
    batch norm. The branch's last scale starts at zero (Goyal et al. 2017).
    """

    kind: Literal["residual"] = "residual"
    channels: int = Field(ge=1, le=2**16)
    stride: int = Field(1, ge=1, le=64)
    bottleneck: bool = False
    activation: Activation | None = None

    def resolved(self, width: float, activation: Activation) -> Self:
        channels, activation = max(1, round(self.channels * width)), self.activation or activation
        return self.model_copy(update={"channels": channels, "activation": activation})

    def output_shape(self, name: str, shape: Shape) -> Shape:
        return _convolution(self.channels, 3, self.stride).output_shape(name, shape)

    def inner_stages(self, shape: Shape) -> tuple[Stage, ...]:
        wide, narrow = self.channels, max(1, self.channels // _BOTTLENECK)
        windows = [(wide, 3, self.stride), (wide, 3, 1)]
        if self.bottleneck:
            windows = [(narrow, 1, 1), (narrow, 3, self.stride), (wide, 1, 1)]
        stages: list[Stage] = []
        for number, window in enumerate(windows, 1):
            reaching = stages[-1].output if stages else shape
            conv = Stage.of(f"conv{number}", _convolution(*window), reaching)
            norm = BatchNorm(activation=self.activation)
            if number == len(windows):
                norm = BatchNorm(activation="none", init_scale=0)
            stages += [conv, Stage.of(f"batch_norm{number}", norm, conv.output)]
        if self.stride > 1 or shape[-1] != wide:
            conv = Stage.of(_SHORTCUT, _convolution(wide, 1, self.stride), shape)
            norm = BatchNorm(activation="none")
            stages += [conv, Stage.of(f"{_SHORTCUT}_norm", norm, conv.output)]
        return tuple(stages)

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        from pullback.models.cnn import activations

        branch = shortcut = x
        for stage in self.inner_stages(x.shape[1:]):
            if stage.name.startswith(_SHORTCUT):
                shortcut = stage.apply(params, shortcut, context)
            else:
                branch = stage.apply(params, branch, context)
        total = branch.values + shortcut.laid_out(branch.batch_last)
        return branch._replace(values=activations.BY_NAME[self.activation](total))


def _convolution(channels: int, size: int, stride: int) -> Conv:
    window = {"size": size, "stride": stride, "padding": size // 2}
    return Conv(channels=channels, **window, activation="none", bias=False)
