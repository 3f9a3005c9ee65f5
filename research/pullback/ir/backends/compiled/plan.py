"""How each instruction becomes machine code, and which slots need memory at all.

A short instruction is unrolled, so that its numbers stay in registers and its index maps become
shuffles. Long elementwise ones are fused into loops. The others call the interpreter's kernels.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pullback.ir.backends.compiled import unrolled
from pullback.ir.backends.compiled.cells import MOST_CELLS
from pullback.ir.backends.compiled.fusion import Fused, fuse, is_fusable
from pullback.ir.backends.compiled.shards import Sharded, with_shards
from pullback.ir.codegen.instructions import Body, Instruction, Place, Region, Slot, walk
from pullback.ir.codegen.program import Program
from pullback.ir.codegen.table import PATTERNS

_UNROLLING_BUDGET = 2500  # in LLVM's instructions, beyond those of the shortest vectors


@dataclass(frozen=True, eq=False)
class Called:
    instruction: Instruction | Region


@dataclass(frozen=True, eq=False)
class Loop:
    region: Region
    body: Sequence["Item"]


Item = Instruction | Fused | Called | Loop  # a bare instruction is unrolled


@dataclass(frozen=True)
class Plan:
    body: Sequence[Item]
    in_memory: frozenset[Slot]
    has_shards: bool


def code_size(program: Program) -> int:
    """Roughly how many of LLVM's instructions the program needs."""
    short = _choose_unrolled(program.body)
    return sum(
        unrolled.weight(i) if i in short else _looped_weight(i) for i in _usual(program.body)
    )


def make_plan(program: Program) -> Plan:
    whole = with_shards(program.body)
    body = _items(whole, _choose_unrolled(whole))
    ends = [program.output.slot] if program.output_size > MOST_CELLS else []
    users = Counter(place.slot for each, _ in walk(whole) for place in each.places)
    users.update([program.output.slot, program.value.slot, program.input.slot])
    has_shards = any(isinstance(item, Sharded) for item in whole)
    return Plan(body, frozenset([*ends, *_in_memory(body, users)]), has_shards)


def _usual(body: Body) -> Iterator[Instruction]:
    for item in body:
        if isinstance(item, Instruction):
            yield item
        elif not item.rare:
            yield from _usual(item.body)


def _looped_weight(instruction: Instruction) -> int:
    pattern = PATTERNS.get(instruction.kernel)
    return 2 * len(instruction.operands) + (
        unrolled.pattern_weight(pattern, True) if pattern else 0
    )


def _choose_unrolled(body: Body) -> set[Instruction]:
    """Longer vectors gain only where they are gathered or scattered, and cost time to compile."""
    by_length = defaultdict(list)
    for instruction in filter(unrolled.can_unroll, _usual(body)):
        by_length[instruction.length].append(instruction)
    chosen, budget = set(), _UNROLLING_BUDGET
    for length, group in sorted(by_length.items()):
        if length > unrolled.ALWAYS_UNROLLED:
            weight = sum(map(unrolled.weight, group))
            if weight > budget or not any(map(unrolled.moves_elements, group)):
                continue
            budget -= weight
        chosen.update(group)
    return chosen


def _items(body: Body, short: set[Instruction]) -> list[Item]:
    def item(part: Instruction | Region | Fused) -> Item:
        if isinstance(part, Region) and not part.rare:
            return Loop(part, _items(part.body, short))
        return part if isinstance(part, Fused) or part in short else Called(part)

    return [*map(item, fuse(body, lambda each: each not in short and is_fusable(each)))]


def _in_memory(body: Sequence[Item], users: Counter[Slot]) -> Iterator[Slot]:
    for item in body:
        if isinstance(item, Called):
            yield from (p.slot for each, _ in walk([item.instruction]) for p in each.places)
        elif isinstance(item, Instruction):
            yield from (place.slot for place in item.places if place.step)
            yield from unrolled.addressed(item)
        elif isinstance(item, Fused):
            inner = Counter(place.slot for each in item.body for place in each.places)
            for each in item.body:
                yield from (place.slot for place in each.places if place.step)
            yield from (slot for slot in item.vectors() if inner[slot] < users[slot])
        else:
            yield from _in_memory(item.body, users)
            yield from _outliving(item.region, users)


def _outliving(region: Region, users: Counter[Slot]) -> Iterator[Slot]:
    """What a loop writes and something outside it uses. A shard's function shares no register."""
    inside = [instruction for instruction, _ in walk(region.body)]
    inner = Counter(place.slot for each in inside for place in each.places)
    slots = inner if isinstance(region, Sharded) else [each.result.slot for each in inside]
    yield from (slot for slot in slots if inner[slot] < users[slot])
    if region.condition:
        yield region.condition.slot


def memory_uses(body: Sequence[Item], in_memory: frozenset[Slot]) -> Body:
    """The plan as `layout.arena` wants it. A fused loop uses all of its slots at once."""

    def use(instructions: Sequence[Instruction]) -> Instruction:
        places: list[Place] = [
            p for each in instructions for p in each.places if p.slot in in_memory
        ]
        return Instruction("", 0, tuple(places), instructions[0].origin)

    def uses(item: Item) -> Instruction | Region:
        if isinstance(item, Loop):
            region = item.region
            inner = memory_uses(item.body, in_memory)
            return Region(inner, region.origin, region.iterations, region.condition)
        if isinstance(item, Fused):
            return use(item.body)
        return item.instruction if isinstance(item, Called) else use([item])

    return [*map(uses, body)]
