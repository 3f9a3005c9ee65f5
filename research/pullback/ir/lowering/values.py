"""What a jaxpr's variable holds while it is being lowered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node

Shape = tuple[int, ...]
Bounds = tuple[float, float]
_EXACT = 2**53  # float64 holds every integer up to here


@dataclass(frozen=True, slots=True)
class Tensor:
    """A node read as a C-ordered array. Integers and truth values are held as float64 too.

    Integers, and nothing else, have `bounds`. A rule need not set them: see `integers.py`.
    """

    node: Node
    shape: Shape
    bounds: Bounds | None = None

    @property
    def data(self) -> np.ndarray | None:
        """The array, if it depends on no parameter."""
        return None if self.node.value is None else self.node.value.reshape(self.shape)


@dataclass(frozen=True)
class Foreign:
    """A constant that float64 cannot hold, such as a random key. Only JAX computes with it."""

    array: Any


@dataclass(frozen=True)
class Deferred:
    """A result of a `fallback.Step` that float64 cannot hold. JAX computes it with its users."""

    primitive: str  # the first step that leads to it and has no rule, if any
    step: Any
    position: int


@dataclass(frozen=True)
class Opaque:
    """No value, because of `primitive`. It spreads to all its users.

    With an `error`, the model is at fault and JAX would give a wrong answer too. Without, it is
    something that a `scan` or a `cond` cannot carry, and that result of theirs is left to JAX.
    """

    primitive: str
    error: str = ""


Value = Tensor | Foreign | Deferred | Opaque


class Unsupported(Exception):
    """Raised by a rule that cannot express this use of its primitive.

    An argument is the value that it could not use.
    """


def opaque(value: Value, primitive: str) -> Opaque:
    """For a value that `primitive`, a loop or a branch, cannot hold."""
    return value if isinstance(value, Opaque) else Opaque(getattr(value, "primitive", primitive))


def tensors_only(values: Sequence[Value]) -> list[Tensor]:
    for value in values:
        if not isinstance(value, Tensor):
            raise Unsupported(value)
    return [value for value in values if isinstance(value, Tensor)]


def fits(aval: Any) -> bool:
    """Whether an array of this type can be a Tensor."""
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def from_array(f: Builder, array: Any) -> Value:
    if not fits(jax.typeof(array)):
        return Foreign(array)
    held = np.asarray(array)
    if held.dtype.kind not in "iu":
        return Tensor(f.const(held), held.shape)
    bounds = measured(held)
    if max(-bounds[0], bounds[1]) >= _EXACT:
        # The ends of the range stand for infinities, and may be rounded.
        ends = np.iinfo(held.dtype)
        if (np.abs(held[(held != ends.min) & (held != ends.max)]) > _EXACT).any():
            return Foreign(array)
    return Tensor(f.const(held), held.shape, bounds)


def to_array(value: Value, aval: Any) -> Any:
    """A constant as JAX wants it, or None for anything else."""
    if not isinstance(value, Tensor):
        return value.array if isinstance(value, Foreign) else None
    if (data := value.data) is None:
        return None
    if aval.dtype.kind not in "iu":
        return data.astype(aval.dtype)
    largest = np.array(np.iinfo(aval.dtype).max, aval.dtype)  # in float64 it may be rounded up
    below = data < largest
    return np.where(below, np.where(below, data, 0).astype(aval.dtype), largest)


def measured(array: np.ndarray) -> Bounds:
    return (float(array.min()), float(array.max())) if array.size else (0.0, 0.0)


def hull(*values: Value) -> Bounds | None:
    """Bounds that hold for all the integer tensors among `values`."""
    found = [value.bounds for value in values if isinstance(value, Tensor) and value.bounds]
    return (min(found)[0], max(high for _, high in found)) if found else None
