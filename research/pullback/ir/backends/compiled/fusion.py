"""Elementwise instructions of one length as one loop, whose temporaries never reach memory."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from pullback.ir.backends.compiled import tiles
from pullback.ir.backends.compiled.cells import Cells
from pullback.ir.backends.compiled.unrolled import finish_sum, pattern_weight
from pullback.ir.codegen.instructions import Body, Instruction, Place, Region, Slot, walk
from pullback.ir.codegen.table import PATTERNS
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.running_sums import RunningSum, SoftplusSum
from pullback.ir.kernels.values import INDEX, Pointer, Value, first_lanes, pack

# A longer body than this, in LLVM's instructions, runs out of registers.
_MOST_WEIGHT = 400


@dataclass(eq=False)
class Fused:
    body: list[Instruction] = field(default_factory=list)

    def vectors(self) -> Iterator[Slot]:
        """The slots that the loop reads or writes row by row, or gathers from."""
        for each in self.body:
            for place, table in _operands(each):
                if table or not place.scalar:
                    yield place.slot
            if not _sums(each):
                yield each.result.slot


def is_fusable(instruction: Instruction) -> bool:
    if tiles.is_product(instruction):
        return tiles.fit([instruction])
    return instruction.kernel in PATTERNS or instruction.kernel in ("gather", "fill")


def _sums(instruction: Instruction) -> bool:
    return instruction.kernel in PATTERNS and PATTERNS[instruction.kernel].sums


def _operands(instruction: Instruction) -> list[tuple[Place, Place | None]]:
    """What each row reads, each with its table of indices if it is gathered."""
    places = instruction.places[1:]
    if pattern := PATTERNS.get(instruction.kernel):
        return pattern.leaves(places)
    return [(places[0], places[1] if instruction.kernel in ("gather", "matvec") else None)]


class _Effects:
    """The slots that some instructions read and write."""

    def __init__(self, item: Instruction | Region | None = None) -> None:
        instructions = [each for each, _ in walk([item] if item else [])]
        self.writes = {each.result.slot for each in instructions}
        self.uses = {place.slot for each in instructions for place in each.places}

    def add(self, other: "_Effects") -> None:
        self.writes |= other.writes
        self.uses |= other.uses

    def conflicts(self, other: "_Effects") -> bool:
        return not self.writes.isdisjoint(other.uses) or not self.uses.isdisjoint(other.writes)


def fuse(body: Body, looped: Callable[[Instruction], bool]) -> list[Instruction | Region | Fused]:
    """The body, reordered so that as many `looped` instructions as possible share a loop."""
    effects = {item: _Effects(item) for item in body}

    def arranged(items: Body) -> Iterator[Instruction | Region | Fused]:
        while items:
            before: list[Instruction | Region] = []
            after: list[Instruction | Region] = []
            group, inside, later = Fused(), _Effects(), _Effects()
            for item in items:
                if effects[item].conflicts(later):
                    place = after
                elif isinstance(item, Instruction) and looped(item) and _joins(group, inside, item):
                    group.body.append(item)
                    inside.add(effects[item])
                    continue
                else:
                    place = after if effects[item].conflicts(inside) else before
                place.append(item)
                if place is after:
                    later.add(effects[item])
            yield from [*arranged(before), group] if group.body else before
            items = after

    return list(arranged(body))


def _joins(group: Fused, effects: _Effects, new: Instruction) -> bool:
    if not group.body:
        return True
    if new.length != group.body[0].length or _weight([*group.body, new]) > _MOST_WEIGHT:
        return False
    if not tiles.fit([*group.body, new]):
        return False
    rows = {each.result for each in group.body if not _sums(each) and each.kernel != "vecmat"}
    totals = {each.result.slot for each in group.body if _sums(each)}
    for place, table in _operands(new):
        if place.slot in effects.writes and (table or place not in rows):
            return False
    if not _sums(new):
        return new.result.slot not in effects.uses
    # A sum is scaled and written after the loop, so it may use the sums before it.
    return all(p.slot in totals or p.slot not in effects.writes for p in new.places[-2:])


def _weight(body: list[Instruction]) -> int:
    return sum(pattern_weight(PATTERNS[i.kernel], True) for i in body if i.kernel in PATTERNS)


def write(cells: Cells, group: Fused, in_memory: Container[Slot]) -> None:
    length, zero = group.body[0].length, cells.zero
    reads = dict.fromkeys(read for each in group.body for read in _operands(each))
    values = {p: cells.scalar(p).splat() for p, table in reads if p.scalar and not table}
    cells.forget_memory()
    sums: dict[Instruction, RunningSum | SoftplusSum] = {}
    for each in filter(_sums, group.body):
        special = each.kernel == "sum_softplus" and length <= SoftplusSum.MOST_ROWS
        sums[each] = SoftplusSum(zero) if special else RunningSum(zero)

    products = tiles.Tiles(cells, group.body)
    with products.offsets() as offset:
        inside = first_lanes(length - offset) if length % WIDTH and sums else None

        def read(place: Place, table: Place | None) -> Value:
            if table:
                source, index = cells.address(place), Pointer(cells.address(table).address, INDEX)
                index += offset
                return pack([source[index[lane]] for lane in range(WIDTH)])
            if place not in values:
                values[place] = cells.address(place).lanes(offset)
            return values[place]

        for each in group.body:
            if each.kernel == "matvec":
                operands = [products.result(each, offset)]
            else:
                operands = [read(*operand) for operand in _operands(each)]
            if each.kernel == "vecmat":
                products.add(each, offset, operands[0])
                continue
            if isinstance(total := sums.get(each), SoftplusSum):
                total.add(operands[0], operands[1], inside)
                continue
            pattern = PATTERNS.get(each.kernel)
            value = pattern.compute(operands) if pattern else operands[0]
            if total:
                total.add(value, inside)
                continue
            values[each.result] = value
            if each.result.slot in in_memory:
                cells.address(each.result)[offset] = value
    for each, total in sums.items():
        finish_sum(cells, each, total.lanes().total())
