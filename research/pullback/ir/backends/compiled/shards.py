"""A long loop over blocks of rows, cut into shards that threads can take in any order.

Each shard has sums and temporaries of its own, and the sums are added in the shards' order. Their
number depends on the program alone, so the result does not depend on the number of threads.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pullback.ir.codegen.instructions import Body, Instruction, Place, Region, Slot, walk
from pullback.ir.codegen.table import SCALAR

_MOST_SHARDS = 16
_LEAST_ROWS = 2048  # of a shard, which must be worth handing to another core
_ROWS_PER_SUM = 4  # so that clearing and adding up the shards' sums stays a small part
_ZERO = Place(Slot(1, np.zeros(1)), scalar=True)  # in no pool: it is written into the code


@dataclass(frozen=True, eq=False)
class Sharded(Region):
    """Each iteration is a shard, and runs its share of the loop that ends the body.

    A `private` slot has a copy for each shard, so many cells after the one before, and each
    copy has the padding.
    """

    private: Mapping[Slot, int] = field(default_factory=dict)


def with_shards(body: Body) -> Body:
    users = Counter(place.slot for each, _ in walk(body) for place in each.places)
    items: list[Instruction | Region] = []
    for item in body:
        if isinstance(item, Region) and (count := _shard_count(item)) > 1:
            items += _sharded(item, count, users)
        else:
            items.append(item)
    return items


def _shard_count(region: Region) -> int:
    if region.sums is None:
        return 1
    rows = region.iterations * max(each.length for each, _ in walk(region.body))
    share = max(_LEAST_ROWS, _ROWS_PER_SUM * sum(size for _, size in region.sums))
    return 2 ** int(np.log2(np.clip(min(rows // share, region.iterations), 1, _MOST_SHARDS)))


def _sharded(region: Region, count: int, users: Counter[Slot]) -> Iterator[Region]:
    assert region.sums is not None
    instructions, origin, private = [each for each, _ in walk(region.body)], region.origin, {}

    def copies(cells: int) -> Slot:
        one = Slot.for_vector(cells)  # whole cache lines, so that no two threads share one
        private[slot := Slot(count * one.cells, padding=one.padding)] = one.cells
        return slot

    inner = Counter(place.slot for each in instructions for place in each.places)
    sums = {(place.slot, place.cell): Place(copies(size)) for place, size in region.sums}
    written = dict.fromkeys(each.result.slot for each in instructions if not each.result.step)
    temporaries = {slot: copies(slot.cells) for slot in written if inner[slot] == users[slot]}

    def moved(operand: Place | int) -> Place | int:
        if isinstance(operand, int):
            return operand
        own = sums.get((operand.slot, operand.cell))
        return own or replace(operand, slot=temporaries.get(operand.slot, operand.slot))

    clear, collect = [], []
    for place, size in region.sums:
        own, form = sums[place.slot, place.cell], SCALAR * (size == 1)
        clear.append(Instruction("fill" + form, size, (own, _ZERO), origin))
        each = own.moved(0, private[own.slot])
        collect.append(Instruction("add" + form, size, (place, place, each), origin))
    body = [replace(each, operands=tuple(map(moved, each.operands))) for each in instructions]
    yield Sharded([*clear, Region(body, origin, region.iterations)], origin, count, private=private)
    if collect:
        yield Region(collect, origin, count)
