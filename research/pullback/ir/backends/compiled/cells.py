"""Where each number is while code is being written: in a lane of a register, or in memory."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from pullback.ir.codegen.instructions import Place, Slot
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.values import DOUBLE, Pointer, Value

MOST_CELLS = 32 * WIDTH  # of a vector that is unrolled
MOST_SOURCES = 3  # of a vector that is shuffled together, where it could be loaded lane by lane
# Numbers that are written into the code. Any other may change with the data, and is loaded.
_LITERALS = frozenset({0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, float("inf"), -float("inf")})

Positions = Sequence[int | None]  # for each lane, a cell counted from a place. None is any number.


class _Held(NamedTuple):
    value: Value
    lane: int  # 0 for a scalar


class Cells:
    """Reads and writes places. A write reaches memory only if its slot is `in_memory`.

    `address` gives a place's address in the current iteration. The slot `bounded` has no padding.
    """

    def __init__(
        self,
        zero: Value,
        address: Callable[[Place], Pointer],
        in_memory: Container[Slot],
        bounded: tuple[Slot, int] | None,
    ) -> None:
        self.zero = zero.constant(0.0, DOUBLE)
        self.address, self._in_memory, self._bounded = address, in_memory, bounded
        self._registers: dict[tuple[Slot, int, int], _Held] = {}  # by slot, step and cell
        self._copies: dict[tuple[Slot, int, int], _Held] = {}  # of what memory holds too

    def forget_memory(self) -> None:
        """Before and after code that uses memory behind this object's back."""
        self._copies.clear()

    def forget(self, slot: Slot) -> None:
        self._copies = {key: held for key, held in self._copies.items() if key[0] is not slot}

    def scalar(self, place: Place, position: int = 0) -> Value:
        if held := self._find(place, position):
            return _scalar(held)
        data = place.slot.data
        if data is not None and place.slot.cells == 1 and float(data[0]) in _LITERALS:
            return self.zero.constant(float(data[0]))
        if not self._has_memory(place.slot):
            return self.zero  # padding, which no instruction has written
        return self.address(place)[position]

    def lanes(self, place: Place, positions: Positions, others: Value | None = None) -> Value:
        """The numbers at `positions`. Where that is None: the lane of `others`, if it is given."""
        if place.scalar:
            held = dict.fromkeys(_named(positions), _Held(self.scalar(place), 0))
        else:
            held = self._locate(place, _named(positions))
        if others is not None:
            spare = [lane for lane in range(WIDTH) if lane not in held]
            held |= {lane: _Held(others, lane) for lane in spare}
        return _assemble(held)

    def chunk(self, place: Place, start: int, count: int) -> Value:
        return self.lanes(place, range(start, start + count))

    def read(self, place: Place, start: int, count: int) -> Value:
        """A scalar for one number, else a vector."""
        return self.chunk(place, start, count) if count > 1 else self.scalar(place, start)

    def hold(self, place: Place, start: int, value: Value, count: int = 1) -> None:
        """Remember where `count` numbers are, without storing them."""
        known = self._copies if place.slot in self._in_memory else self._registers
        for lane in range(count):
            known[place.slot, place.step, place.cell + start + lane] = _Held(value, lane)

    def write(self, place: Place, start: int, value: Value, count: int = 1) -> None:
        self.hold(place, start, value, count)
        if place.slot in self._in_memory:
            store(self.address(place), start, value, count)

    def move(self, target: Place, source: Place, count: int) -> None:
        """A copy. Between registers it takes no code."""
        for start, n in chunks(count):
            if source.scalar or count == 1:
                held = dict.fromkeys(range(n), _Held(self.scalar(source), 0))
            else:
                held = self._locate(source, dict(enumerate(range(start, start + n))))
            if target.slot in self._in_memory:
                self.write(target, start, _assemble(held) if n > 1 else _scalar(held[0]), n)
                continue
            for lane, each in held.items():
                self._registers[target.slot, target.step, target.cell + start + lane] = each

    def _has_memory(self, slot: Slot) -> bool:
        bounded = self._bounded is not None and slot is self._bounded[0]
        return bounded or slot.data is not None or slot in self._in_memory

    def _find(self, place: Place, position: int) -> _Held | None:
        key = place.slot, place.step, place.cell + position
        return self._registers.get(key) or self._copies.get(key)

    def _locate(self, place: Place, positions: dict[int, int]) -> dict[int, _Held]:
        held = {lane: found for lane, at in positions.items() if (found := self._find(place, at))}
        if not self._has_memory(place.slot):
            return dict.fromkeys(positions, _Held(self.zero, 0)) | held
        if len({id(each.value) for each in held.values() if each.value.is_vector}) > MOST_SOURCES:
            held = {}
        missing = {lane: at for lane, at in positions.items() if lane not in held}
        return held | self._load(place, missing) if missing else held

    def _load(self, place: Place, positions: dict[int, int]) -> dict[int, _Held]:
        address, last = self.address(place), None
        if self._bounded and place.slot is self._bounded[0]:
            last = self._bounded[1] - WIDTH - place.cell
        starts = [at if last is None else min(at, last) for at in windows(positions.values())]
        too_short = last is not None and last < -place.cell
        if too_short or len(positions) == 1 or len(starts) > MOST_SOURCES:
            scalars = {at: address[at] for at in dict.fromkeys(positions.values())}
            return {lane: _Held(scalars[at], 0) for lane, at in positions.items()}
        vectors = {start: address.lanes(start) for start in starts}
        homes = {at: next(s for s in starts if s <= at < s + WIDTH) for at in positions.values()}
        return {lane: _Held(vectors[homes[at]], at - homes[at]) for lane, at in positions.items()}


def chunks(count: int) -> list[tuple[int, int]]:
    """The first position and the number of lanes of each vector."""
    return [(start, min(WIDTH, count - start)) for start in range(0, count, WIDTH)]


def windows(positions: Iterable[int]) -> list[int]:
    """The starts of the fewest vectors that cover the positions."""
    starts: list[int] = []
    for position in sorted(positions):
        if not starts or position >= starts[-1] + WIDTH:
            starts.append(position)
    return starts


def store(address: Pointer, start: int, value: Value, count: int) -> None:
    """Exactly `count` lanes, in pieces: a masked store is slow on some processors."""
    if count == WIDTH or not value.is_vector:
        address[start] = value
        return
    lane = 0
    for size in (4, 2, 1):
        if count & size:
            piece = value.shuffle([*range(lane, lane + size)]) if size > 1 else value.lane(lane)
            address[start + lane] = piece
            lane += size


def _scalar(held: _Held) -> Value:
    return held.value.lane(held.lane) if held.value.is_vector else held.value


def _named(positions: Positions) -> dict[int, int]:
    return {lane: at for lane, at in enumerate(positions) if at is not None}


def _assemble(held: dict[int, _Held]) -> Value:
    sources: dict[int, dict[int, _Held]] = {}
    for lane, each in held.items():
        sources.setdefault(id(each.value.raw), {})[lane] = each
    alone: dict[int, _Held] = {}
    result, order = None, {}
    for lanes in sources.values():
        value = next(iter(lanes.values())).value
        if not value.is_vector and len(lanes) == 1:
            alone |= lanes
            continue
        picked = {lane: each.lane if value.is_vector else lane for lane, each in lanes.items()}
        if result is None:
            result, order = value.splat(), picked
        else:
            both = order | {lane: WIDTH + at for lane, at in picked.items()}
            result = result.shuffle([both.get(lane, lane) for lane in range(WIDTH)], value.splat())
            order = {lane: lane for lane in both}
    if result is None:
        result = alone.pop(next(iter(alone))).value.splat()
    elif any(lane != at for lane, at in order.items()):
        result = result.shuffle([order.get(lane, lane) for lane in range(WIDTH)])
    for lane, each in alone.items():
        result = result.with_lane(lane, each.value)
    return result
