"""Straight-line code for a short instruction. Its index maps are known, and become shuffles."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from pullback.ir.backends.compiled.cells import MOST_CELLS, MOST_SOURCES, Cells, chunks, windows
from pullback.ir.codegen.instructions import Instruction, Place, Slot
from pullback.ir.codegen.patterns import Pattern
from pullback.ir.codegen.table import PATTERNS, SCALAR
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.values import DOUBLE, LANES, Value, when, where
from pullback.ir.operations.functions import OPERATIONS

ALWAYS_UNROLLED = 2 * WIDTH
_MOST_PRODUCTS = 64  # vector multiplications in a matrix product
_MOST_STEPS = 2 * WIDTH  # of what goes one number at a time
_GATHERS = ("gather", "repeat_runs", "copy_ranges", "tile")
_SCATTERS = ("scatter", "sum_runs", "sum_short_runs", "sum_ranges", "sum_groups", "sum_tiles")


def write(cells: Cells, instruction: Instruction) -> None:
    if pattern := PATTERNS.get(instruction.kernel):
        _pattern(cells, instruction, pattern)
    else:
        _WRITERS[instruction.kernel.removesuffix(SCALAR)](cells, instruction, *instruction.operands)


def can_unroll(instruction: Instruction) -> bool:
    kernel, length = instruction.kernel.removesuffix(SCALAR), instruction.length
    if length > MOST_CELLS or (kernel not in PATTERNS and kernel not in _WRITERS):
        return False
    if moves_elements(instruction) and _index(instruction) is None:
        return False  # a block's index changes in each iteration
    if kernel in _SCATTERS:
        return _shuffles(instruction) <= max(_MOST_STEPS, length // 2)
    if kernel in ("matvec", "vecmat", "matmul", "row_max"):
        return _products(instruction) <= _MOST_PRODUCTS
    return length <= _MOST_STEPS or kernel not in ("take", "put", "cumsum")


def moves_elements(instruction: Instruction) -> bool:
    pattern = PATTERNS.get(instruction.kernel)
    return instruction.kernel in _GATHERS + _SCATTERS or bool(pattern and pattern.gathers)


def addressed(instruction: Instruction) -> Iterator[Slot]:
    """The slots that the instruction needs in memory."""
    source = instruction.places[1].slot
    if instruction.kernel == "take":
        yield source
    elif instruction.kernel == "put":
        yield instruction.result.slot
    elif moves_elements(instruction) and instruction.kernel not in _SCATTERS:
        scattered = _shuffles(instruction) > MOST_SOURCES * len(chunks(instruction.length))
        yield from [source] if scattered else []


def weight(instruction: Instruction) -> int:
    """Roughly how many of LLVM's instructions `write` gives."""
    vectors, pattern = len(chunks(instruction.length)), PATTERNS.get(instruction.kernel)
    if not can_unroll(instruction):
        return 2
    moving = 2 * _shuffles(instruction) if moves_elements(instruction) else 0
    if pattern:
        return moving + vectors * (1 + pattern_weight(pattern, instruction.length > 1))
    if instruction.kernel in ("matvec", "vecmat", "matmul", "row_max"):
        return 4 * _products(instruction)
    return moving + (6 * instruction.length if instruction.kernel in ("take", "put") else vectors)


def pattern_weight(pattern: Pattern, is_vector: bool) -> int:
    return sum(_weight_of(op, is_vector) for op in pattern.operations if op in OPERATIONS)


@functools.cache
def _weight_of(op: str, is_vector: bool) -> int:
    arity = len(PATTERNS[op].expression[1])
    kind = ir.FunctionType(ir.VoidType(), [LANES if is_vector else DOUBLE] * arity)
    function = ir.Function(ir.Module(), kind, "counted")
    builder = ir.IRBuilder(function.append_basic_block())
    OPERATIONS[op].code(*(Value(builder, arg) for arg in function.args))
    return sum(len(block.instructions) for block in function.blocks)


def _index(instruction: Instruction) -> np.ndarray | None:
    """For each row, the element that a gather reads or a scatter adds to."""
    if isinstance(period := instruction.operands[-1], int):
        return np.arange(instruction.length) % period
    return instruction.index


def _rounds(index: np.ndarray) -> dict[int, list[list[int | None]]]:
    """A scatter as gathers: for each vector of targets, the rows that each addition reads."""
    rows: dict[int, list[int]] = {}
    for row, target in enumerate(index.tolist()):
        rows.setdefault(target, []).append(row)
    return {
        start: [*map(list, itertools.zip_longest(*(rows.get(start + i, ()) for i in range(WIDTH))))]
        for start in sorted({target - target % WIDTH for target in rows})
    }


def _shuffles(instruction: Instruction) -> int:
    index = _index(instruction)
    assert index is not None
    reads: Sequence[Sequence[int | None]]
    if instruction.kernel in _SCATTERS:
        reads = [rows for rounds in _rounds(index).values() for rows in rounds]
    else:
        reads = [index[start : start + count].tolist() for start, count in chunks(len(index))]
    return sum(len(windows(at for at in read if at is not None)) for read in reads)


def _products(instruction: Instruction) -> int:
    sizes = [operand for operand in instruction.operands if isinstance(operand, int)]
    if instruction.kernel == "matmul":
        m, k, n, _ = sizes
        return k * len(chunks(instruction.length * m * n))
    return sizes[0] * len(chunks(instruction.length))


def _pattern(cells: Cells, instruction: Instruction, pattern: Pattern) -> None:
    out, *operands = instruction.places
    length, index = instruction.length, instruction.index
    leaves = pattern.leaves(operands)

    def scalar(row: int) -> Value:
        return pattern.compute(
            cells.scalar(
                place, int(index[row]) if table and index is not None else row * (not place.scalar)
            )
            for place, table in leaves
        )

    def vector(start: int, count: int) -> Value:
        rows = range(start, start + count)
        return pattern.compute(
            cells.lanes(place, index[rows].tolist() if table and index is not None else rows)
            for place, table in leaves
        )

    if length <= 2:
        results = [(row, scalar(row), 1) for row in range(length)]
    else:
        results = [(start, vector(start, count), count) for start, count in chunks(length)]
    if pattern.sums:
        total = _add_up([_first(value, count) for _, value, count in results])
        finish_sum(cells, instruction, total.total() if total.is_vector else total)
    else:
        for start, value, count in results:
            cells.write(out, start, value, count)


def finish_sum(cells: Cells, instruction: Instruction, total: Value) -> None:
    out, *_, scale, addend = instruction.places
    cells.write(out, 0, _plus(cells.scalar(addend), total * cells.scalar(scale)))


def _plus(start: Value, more: Value) -> Value:
    return more if start.is_zero else start + more


def _add_up(values: list[Value]) -> Value:
    """In pairs, so that the additions overlap."""
    while len(values) > 1:
        pairs = [a + b for a, b in zip(values[::2], values[1::2], strict=False)]
        values = pairs + values[2 * len(pairs) :]
    return values[0]


def _first(value: Value, count: int) -> Value:
    """Zeros after the first `count` lanes."""
    if count == WIDTH or not value.is_vector:
        return value
    return value.shuffle([i + WIDTH * (i >= count) for i in range(WIDTH)], value.constant(0.0))


def _copy(cells: Cells, instruction: Instruction, out: Place, source: Place) -> None:
    cells.move(out, source, instruction.length)


def _gather(cells: Cells, instruction: Instruction, out: Place, source: Place, *_: object) -> None:
    index = _index(instruction)
    assert index is not None
    for start, count in chunks(instruction.length):
        cells.write(out, start, cells.lanes(source, index[start:][:count].tolist()), count)


def _scatter(cells: Cells, instruction: Instruction, out: Place, source: Place, *_: object) -> None:
    index, zeros = _index(instruction), cells.zero.splat()
    assert index is not None
    for start, rounds in _rounds(index).items():
        count = min(WIDTH, int(index.max()) + 1 - start)
        more = _add_up([cells.lanes(source, rows, zeros) for rows in rounds])
        cells.write(out, start, _plus(cells.chunk(out, start, count), more), count)


def _matvec(cells: Cells, each: Instruction, out: Place, x: Place, panels: Place, k: int) -> None:
    matrix, weights = cells.address(panels), [cells.scalar(x, j).splat() for j in range(k)]
    for start, count in chunks(each.length):
        terms = [matrix.lanes(start * k + j * WIDTH) * weights[j] for j in range(k)]
        cells.write(out, start, _in_four_chains(terms), count)


def _vecmat(cells: Cells, each: Instruction, out: Place, x: Place, panels: Place, k: int) -> None:
    matrix = cells.address(panels)
    rows = [(start, _first(cells.chunk(x, start, n), n)) for start, n in chunks(each.length)]
    for j in range(k):
        total = _in_four_chains([matrix.lanes(start * k + j * WIDTH) * row for start, row in rows])
        cells.write(out, j, _plus(cells.scalar(out, j), total.total()))


def _in_four_chains(products: list[Value]) -> Value:
    """A sum in which nearly every addition fuses with a multiplication."""
    return _add_up([sum(products[i + 4 :: 4], products[i]) for i in range(min(4, len(products)))])


def _matmul(cells: Cells, each: Instruction, out: Place, a: Place, b: Place, *sizes: int) -> None:
    m, k, n, by_columns = sizes
    down, across = (1, m) if by_columns else (k, 1)
    for start, count in chunks(each.length * m * n):
        pair, i, j = np.unravel_index(np.arange(start, start + count), (each.length, m, n))
        lefts = ((pair * m * k + i * down + inner * across).tolist() for inner in range(k))
        rights = (((pair * k + inner) * n + j).tolist() for inner in range(k))
        terms = [cells.lanes(a, p) * cells.lanes(b, q) for p, q in zip(lefts, rights, strict=True)]
        cells.write(out, start, _in_four_chains(terms), count)


def _row_max(cells: Cells, each: Instruction, out: Place, source: Place, width: int) -> None:
    for start, count in chunks(each.length):
        rows = range(start * width, (start + count) * width, width)
        columns = [cells.lanes(source, [row + j for row in rows]) for j in range(width)]
        while len(columns) > 1:
            columns = [*columns[2:], OPERATIONS["max"].code(*columns[:2])]
        cells.write(out, start, columns[0], count)


def _cumsum(
    cells: Cells, each: Instruction, out: Place, source: Place, width: int, reverse: int
) -> None:
    for row in np.arange(each.length).reshape(-1, width)[:, :: -1 if reverse else 1].tolist():
        totals = itertools.accumulate(cells.scalar(source, at) for at in row)
        for at, total in zip(row, list(totals), strict=True):
            cells.write(out, at, total)


def _position(index: Value, size: int) -> tuple[Value, Value]:
    inside = (index >= 0.0) & (index < float(size))
    return inside, where(inside, index, 0.0).to_integer()


def _take(cells: Cells, each: Instruction, out: Place, x: Place, index: Place, size: int) -> None:
    for row in range(each.length):
        inside, at = _position(cells.scalar(index, row), size)
        cells.write(out, row, where(inside, cells.address(x)[at], float("nan")))


def _put(cells: Cells, each: Instruction, out: Place, x: Place, index: Place, size: int) -> None:
    target = cells.address(out)
    for row in range(each.length):
        (inside, at), more = _position(cells.scalar(index, row), size), cells.scalar(x, row)
        with when(inside, likely=True):
            target[at] = target[at] + more
    cells.forget(out.slot)


_WRITERS: dict[str, Callable[..., None]] = {
    "copy": _copy,
    "fill": _copy,
    **dict.fromkeys(_GATHERS, _gather),
    **dict.fromkeys(_SCATTERS, _scatter),
    "matvec": _matvec,
    "vecmat": _vecmat,
    "matmul": _matmul,
    "row_max": _row_max,
    "cumsum": _cumsum,
    "take": _take,
    "put": _put,
}
