"""A tree of regions and instructions. Their operands are places in slots that have no address."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Origin
from pullback.ir.kernels.encoding import WIDTH


@dataclass(eq=False)
class Slot:
    """Cells of 8 bytes: in the arena, or with `data` in the pool of constants.

    The last `padding` of them hold no number, so a kernel may fill them with anything.
    """

    cells: int
    data: np.ndarray | None = None
    padding: int = 0

    @classmethod
    def for_vector(cls, size: int, room: int = 0) -> "Slot":
        """For kernels that write whole vectors, from any element on. It has at least `room`."""
        cells = max(size, room)
        cells += -cells % WIDTH + WIDTH
        return cls(cells, padding=cells - size)


@dataclass(frozen=True, slots=True)
class Place:
    """A cell of a slot, which moves by `step` cells in each iteration of the innermost loop."""

    slot: Slot
    cell: int = 0
    step: int = 0
    scalar: bool = False

    def moved(self, cells: int, step: int = 0) -> "Place":
        return Place(self.slot, self.cell + cells, self.step + step, self.scalar)


@dataclass(frozen=True, slots=True, eq=False)
class Instruction:
    """The result's place comes first. `index` is what a table of indices encodes, if it is one."""

    kernel: str
    length: int
    operands: tuple[Place | int, ...]
    origin: Origin
    index: np.ndarray | None = None

    @property
    def result(self) -> Place:
        return self.places[0]

    @property
    def places(self) -> list[Place]:
        return [operand for operand in self.operands if isinstance(operand, Place)]


@dataclass(frozen=True, eq=False)
class Region:
    """A loop. `body` runs `iterations` times or, with a `condition`, while that is not zero.

    `carries` are what each iteration of a scan reads from the one before. A loop over blocks of
    rows has `sums` instead: its iterations add to these places, and are otherwise independent. A
    `rare` region seldom runs, and is not worth compiling. One with a condition either `repeats`,
    or is a branch.
    """

    body: Sequence["Instruction | Region"]
    origin: Origin
    iterations: int = 1
    condition: Place | None = None
    carries: Sequence[tuple[Place, int]] = ()  # each with its size
    sums: Sequence[tuple[Place, int]] | None = None
    rare: bool = False
    repeats: bool = False


Body = Sequence[Instruction | Region]


def walk(body: Body, iterations: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction, and how often it runs. A loop on a condition counts as one iteration."""
    for item in body:
        if isinstance(item, Region):
            yield from walk(item.body, iterations * item.iterations)
        else:
            yield item, iterations


def regions(body: Body) -> Iterator[Region]:
    for item in body:
        if isinstance(item, Region):
            yield item
            yield from regions(item.body)
