"""How an operation asks for a kernel: the kernel's name, its length and its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

N = TypeVar("N")  # a node of the graph


@dataclass(frozen=True)
class Rows(Generic[N]):
    """An operand that is read in step with the kernel's rows, or one number for all of them."""

    node: N


@dataclass(frozen=True)
class Whole(Generic[N]):
    """An operand that the kernel may read anywhere, from element `start` on."""

    node: N
    start: int = 0


@dataclass(frozen=True)
class Encoded:
    """Constant data. `encode` gives the kernel's form of any run of the rows of `source`."""

    source: np.ndarray
    encode: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Scratch:
    """Cells that the kernel may use as it likes while it runs."""

    cells: int


@dataclass(frozen=True)
class Call(Generic[N]):
    """The result is the kernel's operand 0, and `operands` follow it.

    A kernel that `accumulates` adds to its result. A `divisible` one can run a few rows at a time.
    """

    kernel: str
    length: int
    operands: Sequence[Rows[N] | Whole[N] | Encoded | Scratch | int]
    accumulates: bool = False
    divisible: bool = False
