"""Where a model's tensors lie: whole on every device, or each cut into one shard per device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pullback.train.devices import AXIS

WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_LONGEST_WHOLE_VECTOR = 2**16


@dataclass(frozen=True)
class Layout:
    """A tensor's place follows from its shape, so Adam's moments lie as their weights do."""

    mesh: Mesh
    shard: bool = False

    def axis(self, shape: tuple[int, ...]) -> int | None:
        """The longest that the devices divide. Biases and gains are not worth an exchange."""
        short = len(shape) == 1 and shape[0] <= _LONGEST_WHOLE_VECTOR
        if not self.shard or self.mesh.size == 1 or short:
            return None
        even = [axis for axis, size in enumerate(shape) if size and size % self.mesh.size == 0]
        return max(even, key=shape.__getitem__, default=None)

    def spec(self, tensor: Any) -> PartitionSpec:
        axis = self.axis(tensor.shape)
        return WHOLE if axis is None else PartitionSpec(*[None] * axis, AXIS)

    def sharding(self, tensor: Any) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(tensor))

    def place(self, tensor: np.ndarray) -> jax.Array:
        """A process reads only its own shards, so `tensor` may be a memory map."""
        return jax.make_array_from_callback(
            tensor.shape, self.sharding(tensor), lambda index: np.array(tensor[index])
        )

    def describe(self, tensors: Mapping[str, "Fetched"]) -> str:
        """How much of the weights each device holds."""
        if self.mesh.size == 1:
            return "train.shard has no effect on one device."
        whole = sum(tensor.array.nbytes for tensor in tensors.values())
        own = sum(tensor.array.addressable_data(0).nbytes for tensor in tensors.values())
        text = f"Each of {self.mesh.size} devices holds {own / whole:.0%} of the weights."
        if own * self.mesh.size > 1.1 * whole:
            text += f" A tensor stays whole unless a side of it is a multiple of {self.mesh.size}."
        return text


@dataclass(frozen=True)
class Fetched:
    """A tensor on the devices, which comes to the host only when NumPy asks for it.

    If it is sharded over processes, all of them must ask, and in the same order.
    """

    array: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        array: Any = self.array
        if not array.is_fully_replicated:
            array = jax.jit(_same, out_shardings=NamedSharding(array.sharding.mesh, WHOLE))(array)
        return np.asarray(array.addressable_data(0), dtype)

    def join(self) -> None:
        """What a process does in place of asking, if it has no use for the values."""
        if not self.array.is_fully_replicated:
            np.asarray(self)

    def finite_here(self) -> bool:
        """Whether this process's shards of the tensor are finite."""
        shards = (shard for shard in self.array.addressable_shards if shard.replica_id == 0)
        return all(np.isfinite(np.asarray(shard.data)).all() for shard in shards)


def _same(array: jax.Array) -> jax.Array:
    return array
