"""What every layer is: config keys, shapes, initial tensors and a forward pass.

JAX is imported only by forward passes, so that a config is read without it.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from pullback.settings import Section

if TYPE_CHECKING:
    from jax import Array

Shape = tuple[int, ...]
"""One example's: (height, width, channels) or (units,)."""

Activation = Literal["relu", "leaky_relu", "tanh", "sigmoid", "none"]
Init = Literal["he", "glorot"]

NATIVE_CHANNELS = 64
"""The native channels-last kernels are for multiples of this many channels."""


class Features(NamedTuple):
    """A batch between two layers: (B, H, W, C) or (B, units), or (C, H, W, B) if `batch_last`."""

    values: "Array"
    batch_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape with the batch first, whatever the layout."""
        shape = self.values.shape
        return (shape[3], *shape[1:3], shape[0]) if self.batch_last else shape

    def laid_out(self, batch_last: bool) -> "Array":
        return self.values if batch_last == self.batch_last else self.values.transpose(3, 1, 2, 0)


@dataclass(frozen=True)
class Training:
    """One forward pass of training.

    Attributes:
        keys: A random key per example.
        axis: The named axis of the devices that share the batch, if several do.
        frozen: The parameters that are not trained. Their layers keep their state too.
        state: The pass writes each tensor of state that it changes here, by its full name.
    """

    keys: "Array"
    axis: str | None = None
    frozen: Collection[str] = ()
    state: dict[str, Any] = field(default_factory=dict)


class Context(NamedTuple):
    """What a forward pass is told beside its inputs.

    Attributes:
        name: The layer's in full.
        position: The layer's place in the network, which sets its random numbers apart.
        training: None in evaluation.
        fast: Whether to use the methods that are written for a CPU.
        threads: The most that one of those may use.
    """

    name: str
    position: int
    training: Training | None
    fast: bool
    threads: int = 1

    def native(self, x: Features) -> bool:
        """Whether the native channels-last kernels take these features."""
        wide = not x.batch_last and x.shape[-1] % NATIVE_CHANNELS == 0
        return self.fast and wide and x.values.dtype.itemsize >= 4


class Layer(Section):
    """The defaults are those of a layer that has no tensors and keeps its input's shape."""

    # Fine-tuning may freeze all that comes before a layer of the "classifier".
    part: ClassVar[Literal["features", "classifier"]] = "features"

    def resolved(self, width: float, activation: Activation) -> Self:
        """This layer with its size scaled by the model's `width` and its defaults filled in."""
        return self

    def output_shape(self, name: str, shape: Shape) -> Shape:
        """Raises an `InputError` that has `name` in it if the layer does not fit `shape`."""
        return shape

    def inner_stages(self, shape: Shape) -> tuple["Stage", ...]:
        """The layers that a block is made of, which own its tensors."""
        return ()

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {}

    def multiply_adds(self, shape: Shape, output: Shape) -> int:
        return 0

    def init(self, shape: Shape, rng: np.random.Generator, scheme: Init) -> dict[str, np.ndarray]:
        return {}

    def init_state(self, shape: Shape) -> dict[str, np.ndarray]:
        """Tensors that training changes by other means than their gradient."""
        return {}

    def apply(self, params: Mapping[str, Any], x: Features, context: Context) -> Features:
        """`params` has the layer's parameters and state. It computes in the dtype of `x`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Stage:
    """A layer with its name and the shape of its input."""

    name: str
    layer: Layer
    input: Shape
    output: Shape

    @classmethod
    def of(cls, name: str, layer: Layer, shape: Shape) -> Self:
        return cls(name, layer, shape, layer.output_shape(name, shape))

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shapes of the layer's own parameters, by their names within it."""
        return self.layer.parameter_shapes(self.input)

    def walk(self) -> Iterator["Stage"]:
        """This stage, and then those within it under their full names."""
        yield self
        for inner in self.layer.inner_stages(self.input):
            yield from replace(inner, name=f"{self.name}.{inner.name}").walk()

    def apply(self, tensors: Mapping[str, Any], x: Features, outer: Context) -> Features:
        """`tensors` and `outer` are those of the enclosing block or network."""
        import jax

        prefix = f"{self.name}."
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        name = f"{outer.name}.{self.name}" if outer.name else self.name
        with jax.named_scope(self.name):
            return self.layer.apply(own, x, outer._replace(name=name))
