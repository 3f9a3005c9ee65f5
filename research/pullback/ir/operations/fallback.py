"""The JAX fallback: one instruction that calls back into Python, and another for its gradient."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.ir.callbacks import Callback
from pullback.ir.calls import Call, Whole
from pullback.ir.graph import Batch, Build, Node, Operation
from pullback.ir.traits import Trait
from pullback.native.host import cpu_device
from pullback.native.precision import in_precision


@dataclass(frozen=True, eq=False)
class JaxFunction:
    """Maps flat float64 arrays of `sizes` to one of `size`. `cause` is the primitive to blame."""

    cause: str
    function: Callable[..., Any]
    sizes: tuple[int, ...]
    size: int

    @property
    def width(self) -> int:
        """Of a row, which is a truth value and then the operands."""
        return 1 + sum(self.sizes)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """The result for each row, or zeros if it is false. XLA compiles on the first call."""
        with in_precision(), jax.default_device(self._cpu):
            return np.asarray(self._compiled(rows))

    @functools.cached_property
    def _cpu(self) -> Any:
        return cpu_device()

    @functools.cached_property
    def _compiled(self) -> Callable[[np.ndarray], Any]:
        def one(row: Any) -> Any:
            live, *operands = jnp.split(row, np.cumsum([1, *self.sizes])[:-1])
            return jax.lax.cond(
                live[0] != 0, lambda: self.function(*operands), lambda: jnp.zeros(self.size)
            )

        return jax.jit(lambda rows: jax.lax.map(one, rows.reshape(-1, self.width)).reshape(-1))

    def reversed(self, wanted: Sequence[int]) -> "JaxFunction":
        """From the operands and the result's adjoint to the adjoints of the `wanted` operands."""

        def adjoints(*operands: Any) -> Any:
            def of_wanted(*moving: Any) -> Any:
                given = dict(enumerate(operands[:-1])) | dict(zip(wanted, moving, strict=True))
                return self.function(*given.values())

            pull_back = jax.vjp(of_wanted, *(operands[i] for i in wanted))[1]
            return jnp.concatenate(pull_back(operands[-1]))

        size = sum(self.sizes[i] for i in wanted)
        return JaxFunction(self.cause, adjoints, (*self.sizes, self.size), size)


@dataclass(frozen=True, eq=False)
class Fallback(Operation):
    """`function` of the rows in the first operand, which is all that is read.

    The others are the function's operands once more, each by itself, to receive the adjoints.
    """

    name = "jax"
    traits = Trait.NONE
    function: JaxFunction

    def result_size(self, *args: Node) -> int:
        return args[0].size // self.function.width * self.function.size

    def accepts(self, *args: Node) -> bool:
        count, rest = divmod(args[0].size, self.function.width)
        sizes = [arg.size for arg in args[1:]]
        return not rest and sizes in ([], [count * size for size in self.function.sizes])

    def compute(self, *values: np.ndarray) -> Any:
        return self.function(values[0])

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        rows, chosen = node.args[0], np.flatnonzero(wanted[1:]).tolist()
        count, both = node.size // self.function.size, f.concat([rows, g])
        if not chosen:
            return
        places = [part.reshape(count, -1) for part in np.split(np.arange(both.size), [rows.size])]
        rows = f.gather(both, np.hstack(places).reshape(-1))
        adjoints = f.node(Fallback(self.function.reversed(chosen)), rows)
        ends = np.cumsum([self.function.sizes[i] for i in chosen])
        columns = np.hsplit(np.arange(adjoints.size).reshape(count, -1), ends)
        for i, index in zip(chosen, columns, strict=False):
            yield 1 + i, f.gather(adjoints, index.reshape(-1))

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.node(self, *map(batch.stack, node.args))

    def instruction(self, node: Node) -> Call[Node]:
        callback = Callback(self.function.cause, self.function, node.args[0].size, node.size)
        return Call(self.name, node.size, [Whole(node.args[0]), callback])


def call_jax(f: Build, function: JaxFunction, operands: Sequence[Node], live: Node) -> Node:
    """Zeros where the truth value `live` is false."""
    return f.node(Fallback(function), f.concat([live, *operands]), *operands)
