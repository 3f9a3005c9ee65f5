"""The kinds of layer. To add one, subclass `Layer` and list it in `settings.AnyLayer`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from pullback.errors import InputError
from pullback.models.cnn.layer import Activation, Context, Features, Init, Layer, Shape

if TYPE_CHECKING:
    from jax import Array


class _Affine(Layer):
    """A layer with a weight, whose output axis is last, and a bias unless `bias` is false."""

    bias: bool | None = None

    def weight_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        weight = self.weight_shape(shape)
        return {"weight": weight} | ({} if self.bias is False else {"bias": weight[-1:]})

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
        bias = {} if self.bias is False else {"bias": np.zeros(outputs, np.float32)}
        return {"weight": weight} | bias


class Conv(_Affine):
    """A square convolution. Without an activation it takes the model's."""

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

        w, window = params["weight"].astype(x.values.dtype), (self.stride, self.padding)
        fast = context.fast and w.dtype.itemsize >= 4  # Winograd's method would amplify rounding
        method = convolution.choose(x.shape, w.shape, *window) if fast else "plain"
        batch_last = method == "batch_last"
        y = convolution.convolve(method, x.laid_out(batch_last), w, *window, context.threads)
        if "bias" in params:
            bias = params["bias"].astype(y.dtype)
            y += bias[:, None, None, None] if batch_last else bias
        return Features(activations.BY_NAME[self.activation](y), batch_last)


class Pool(Layer):
    """A square window. Without a stride the windows do not overlap.

    Padding counts as zeros in an average, as in PyTorch, and is never a maximum.
    """

    kind: Literal["avg_pool", "max_pool"]
    size: int = Field(2, ge=1, le=4096)
    stride: int | None = Field(None, ge=1, le=4096)
    padding: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _windows_hold_pixels(self) -> Self:
        if 2 * self.padding > self.size:
            raise ValueError("padding may be at most half of size")
        return self

    def resolved(self, width: float, activation: Activation) -> Self:
        return self.model_copy(update={"stride": self.stride or self.size})

    def output_shape(self, name: str, shape: Shape) -> Shape:
        side = _window_positions(name, shape, self.size, self.stride or self.size, self.padding)
        return (side, side, shape[2])

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        from pullback.models.cnn import pooling

        pool = pooling.pool if context.fast else pooling.plain_pool
        window = self.size, self.stride or self.size, self.padding
        if self.kind == "max_pool" and context.native(x):
            from pullback.models.cnn import wide_channels  # imports Numba

            return Features(wide_channels.max_pool(x.values, window, context.threads))
        return x._replace(values=pool(x.values, self.kind, *window))


class GlobalPool(Layer):
    """Each channel's mean over the whole image."""

    kind: Literal["global_avg_pool"] = "global_avg_pool"

    def output_shape(self, name: str, shape: Shape) -> Shape:
        _window_positions(name, shape, 1, 1, 0)
        return (1, 1, shape[2])

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        return x._replace(values=x.values.mean((1, 2), keepdims=True))


class BatchNorm(Layer):
    """As PyTorch's: by the batch's statistics in training, and else by their moving averages.

    Without an activation it takes the model's.
    """

    kind: Literal["batch_norm"] = "batch_norm"
    momentum: float = Field(0.1, gt=0, le=1)
    eps: float = Field(1e-5, gt=0)
    init_scale: float = 1.0
    activation: Activation | None = None

    def resolved(self, width: float, activation: Activation) -> Self:
        return self.model_copy(update={"activation": self.activation or activation})

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": shape[-1:], "bias": shape[-1:]}

    def init(self, shape: Shape, rng: np.random.Generator, scheme: Init) -> dict[str, np.ndarray]:
        zeros = np.zeros(shape[-1:], np.float32)
        return {"weight": zeros + self.init_scale, "bias": zeros}

    def init_state(self, shape: Shape) -> dict[str, np.ndarray]:
        zeros = np.zeros(shape[-1:], np.float32)
        return {"running_mean": zeros, "running_var": zeros + 1}

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        from jax import lax

        from pullback.models.cnn import activations, batch_norm

        channel, training = 0 if x.batch_last else x.values.ndim - 1, context.training
        count = math.prod(x.shape[:-1])
        if training and training.axis:
            count *= lax.axis_size(training.axis)
        # One value has no variance. An epoch's last batch may have no more.
        learning = training and f"{context.name}.weight" not in training.frozen and count > 1
        if native := learning and context.native(x):
            from pullback.models.cnn import wide_channels as kernels  # imports Numba

        mean, variance = params["running_mean"], params["running_var"]
        if training and learning:
            mean, variance = (
                kernels.moments(x.values, context.threads)
                if native
                else batch_norm.moments(x.values, channel)
            )
            if training.axis:
                mean, variance = batch_norm.pooled(mean, variance, training.axis)
            found = {"running_mean": mean, "running_var": variance * (count / (count - 1))}
            for name, value in found.items():
                after = params[name] + self.momentum * (value - params[name])
                training.state[f"{context.name}.{name}"] = after
        terms = mean, params["weight"] * lax.rsqrt(variance + self.eps), params["bias"]
        if native:
            y = kernels.normalise(x.values, *terms, self.activation == "relu", context.threads)
            if self.activation == "relu":
                return Features(y)
        else:
            y = batch_norm.normalise(x.values, channel, *terms)
        return x._replace(values=activations.BY_NAME[self.activation](y))


class Dense(_Affine):
    """A fully connected layer. Without an activation it takes the model's.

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

        x_BI = x.laid_out(batch_last=False).reshape(x.shape[0], -1)
        w_IO = params["weight"].astype(x_BI.dtype)
        y_BO = dense.product(x_BI, w_IO) if context.fast else x_BI @ w_IO
        if "bias" in params:
            y_BO += params["bias"].astype(y_BO.dtype)
        return Features(activations.BY_NAME[self.activation](y_BO))


class Dropout(Layer):
    """Each example has its own mask, which does not depend on how the batch is split."""

    kind: Literal["dropout"] = "dropout"
    rate: float = Field(0.5, ge=0, lt=1)

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        import jax

        if context.training is None or not self.rate:
            return x

        def mask(key: "Array") -> "Array":
            key = jax.random.fold_in(key, context.position)
            return jax.random.uniform(key, x.shape[1:], np.float32) >= self.rate

        kept = Features(jax.vmap(mask)(context.training.keys)).laid_out(x.batch_last)
        return x._replace(values=jax.numpy.where(kept, x.values / (1 - self.rate), 0))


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
