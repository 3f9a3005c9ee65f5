"""The kinds of layer. Each has its config keys, shapes, initial weights and forward pass.

To add one, subclass `Layer` and list it in `AnyLayer`. JAX is imported only by forward passes, so
that a config is read without it.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from pullback.errors import InputError
from pullback.settings import Section

if TYPE_CHECKING:
    from jax import Array

Shape = tuple[int, ...]
"""One example's: (height, width, channels) or (units,)."""

Activation = Literal["relu", "leaky_relu", "tanh", "sigmoid", "none"]
Init = Literal["he", "glorot"]


class Features(NamedTuple):
    """A batch between two layers: (B, H, W, C) or (B, units), or (C, H, W, B) if `batch_last`."""

    values: "Array"
    batch_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """With the batch first, whatever the layout."""
        shape = self.values.shape
        return (shape[3], *shape[1:3], shape[0]) if self.batch_last else shape

    def laid_out(self, batch_last: bool) -> "Array":
        return self.values if batch_last == self.batch_last else self.values.transpose(3, 1, 2, 0)


class Context(NamedTuple):
    """What a forward pass is told beside its inputs.

    Attributes:
        position: The layer's place in the network, which sets its random numbers apart.
        keys: A random key per example in training, and None in evaluation.
        fast: Whether to use the methods that are written for a CPU.
    """

    position: int
    keys: "Array | None"
    fast: bool


class Layer(Section):
    """The defaults are those of a layer that has no parameters and keeps its input's shape."""

    # Fine-tuning freezes "features", and may train only the "classifier".
    part: ClassVar[Literal["features", "classifier"]] = "features"

    def resolved(self, width: float, activation: Activation) -> Self:
        """With its size scaled by the model's `width`, and every default filled in."""
        return self

    def output_shape(self, name: str, shape: Shape) -> Shape:
        """Raises an `InputError` that has `name` in it if the layer does not fit `shape`."""
        return shape

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {}

    def multiply_adds(self, shape: Shape, output: Shape) -> int:
        return 0

    def init(self, shape: Shape, rng: np.random.Generator, scheme: Init) -> dict[str, np.ndarray]:
        return {}

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        """`params` has the keys of `parameter_shapes`."""
        raise NotImplementedError


class _Affine(Layer):
    """A layer with a weight, whose output axis is last, and a bias."""

    def weight_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        weight = self.weight_shape(shape)
        return {"weight": weight, "bias": weight[-1:]}

    def multiply_adds(self, shape: Shape, output: Shape) -> int:
        return math.prod(self.weight_shape(shape)) * math.prod(output[:-1])

    def init(self, shape: Shape, rng: np.random.Generator, scheme: Init) -> dict[str, np.ndarray]:
        """A zero bias and a normal weight.

        Its variance is 2 / fan-in (He et al. 2015) or 2 / (fan-in + fan-out) (Glorot and Bengio
        2010).
        """
        *window, inputs, outputs = size = self.weight_shape(shape)
        fans = inputs + (outputs if scheme == "glorot" else 0)
        weight = rng.standard_normal(size, np.float32)
        weight *= math.sqrt(2 / (fans * math.prod(window)))
        return {"weight": weight, "bias": np.zeros(outputs, np.float32)}


class Conv(_Affine):
    """A square convolution with a bias. Without an activation it takes the model's."""

    kind: Literal["conv"] = "conv"
    channels: int = Field(ge=1, le=2**16)
    size: int = Field(3, ge=1, le=64)
    stride: int = Field(1, ge=1, le=64)
    padding: int = Field(0, ge=0, le=64)
    activation: Activation | None = None

    def resolved(self, width: float, activation: Activation) -> Self:
        channels, activation = max(1, round(self.channels * width)), self.activation or activation
        return self.model_copy(update={"channels": channels, "activation": activation})

    def output_shape(self, name: str, shape: Shape) -> Shape:
        side = _window_positions(name, shape, self.size, self.stride, self.padding)
        return (side, side, self.channels)

    def weight_shape(self, shape: Shape) -> Shape:
        return (self.size, self.size, shape[-1], self.channels)

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        from pullback.models.cnn import activations, convolution

        w, bias, window = params["weight"], params["bias"], (self.stride, self.padding)
        method = convolution.choose(x.shape, w.shape, *window) if context.fast else "plain"
        batch_last = method == "batch_last"
        y = convolution.METHODS[method](x.laid_out(batch_last), w, *window)
        y += bias[:, None, None, None] if batch_last else bias
        return Features(activations.BY_NAME[self.activation](y), batch_last)


class Pool(Layer):
    """A square window without padding. Without a stride the windows do not overlap."""

    kind: Literal["avg_pool", "max_pool"]
    size: int = Field(2, ge=1, le=4096)
    stride: int | None = Field(None, ge=1, le=4096)

    def resolved(self, width: float, activation: Activation) -> Self:
        return self.model_copy(update={"stride": self.stride or self.size})

    def output_shape(self, name: str, shape: Shape) -> Shape:
        side = _window_positions(name, shape, self.size, self.stride or self.size, padding=0)
        return (side, side, shape[2])

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        from pullback.models.cnn import pooling

        pool = pooling.pool if context.fast else pooling.plain_pool
        return x._replace(values=pool(x.values, self.kind, self.size, self.stride or self.size))


class Dense(_Affine):
    """A fully connected layer with a bias. Without an activation it takes the model's.

    It flattens its input in C order.
    """

    part = "classifier"

    kind: Literal["dense"] = "dense"
    units: int = Field(ge=1, le=2**20)
    activation: Activation | None = None

    def resolved(self, width: float, activation: Activation) -> Self:
        units, activation = max(1, round(self.units * width)), self.activation or activation
        return self.model_copy(update={"units": units, "activation": activation})

    def output_shape(self, name: str, shape: Shape) -> Shape:
        return (self.units,)

    def weight_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape), self.units)

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        from pullback.models.cnn import activations, dense

        x_BI, w_IO = x.laid_out(batch_last=False).reshape(x.shape[0], -1), params["weight"]
        y_BO = (dense.product(x_BI, w_IO) if context.fast else x_BI @ w_IO) + params["bias"]
        return Features(activations.BY_NAME[self.activation](y_BO))


class Dropout(Layer):
    """Each example has its own mask, which does not depend on how the batch is split."""

    kind: Literal["dropout"] = "dropout"
    rate: float = Field(0.5, ge=0, lt=1)

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        import jax

        if context.keys is None or not self.rate:
            return x

        def mask(key: "Array") -> "Array":
            key = jax.random.fold_in(key, context.position)
            return jax.random.uniform(key, x.shape[1:], np.float32) >= self.rate

        kept = Features(jax.vmap(mask)(context.keys)).laid_out(x.batch_last)
        return x._replace(values=jax.numpy.where(kept, x.values / (1 - self.rate), 0))


AnyLayer = Annotated[Conv | Pool | Dense | Dropout, Field(discriminator="kind")]


def _window_positions(name: str, shape: Shape, size: int, stride: int, padding: int) -> int:
    """How many windows fit along each side of a square image."""
    if len(shape) == 1:
        raise InputError(f"model.layers: {name} needs an image, but it follows a dense layer")
    room = shape[0] + 2 * padding - size
    if room < 0:
        raise InputError(
            f"model.input_size is too small: {name} has a {size} x {size} window, "
            f"but only {shape[0]} x {shape[1]} pixels reach it"
        )
    return room // stride + 1
