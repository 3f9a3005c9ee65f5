"""No kernel writes outside its result, or lets what lies outside an operand reach it."""

import ctypes
import dataclasses
import mmap
from contextlib import nullcontext

import numpy as np
import pytest

from pullback.ir.backends import dispatch
from pullback.ir.backends.compiled import cells, fusion, plan, shards, tiles, unrolled
from pullback.ir.backends.compiled.executable import Compiled, CompiledProgram
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen import blocks
from pullback.ir.codegen.instructions import Instruction, Place, Slot, walk
from pullback.ir.codegen.patterns import FUSED, PLAIN
from pullback.ir.codegen.program import build_program
from pullback.ir.codegen.table import KERNELS, SCALAR
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Origin
from pullback.ir.kernels import indexing, ordering
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.values import first_lanes, loop
from pullback.ir.operations.decompositions import Eigh, Lu, Qr
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.fallback import JaxFunction, call_jax
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.ordering import Argsort, PutReduce
from pullback.ir.operations.products import Matmul, Vecmat
from pullback.ir.operations.sums import Cumsum, RowMax, Scatter, Sum
from pullback.ir.operations.triangular import Cholesky, Precision, Solve
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.passes import Passes
from pullback.ir.transforms.loops import Carry, scan
from pullback.native.machine_code import MachineCode, object_file

from ...poison import POISONS, check_padding, poisoned, without_registers
from ...reference import assert_close


def around(*limits):
    return sorted({limit + step for limit in limits for step in (-1, 0, 1)})


SHARDED = 2 * shards._LEAST_ROWS
SHORT = [*range(1, 2 * WIDTH), *around(unrolled.ALWAYS_UNROLLED, 3 * WIDTH, tiles._TILE)[1:]]
MIDDLING = around(tiles._LEAST_ROWS, ordering._COUNTED, cells.MOST_CELLS, blocks.BLOCK)
LONG = around(blocks.MIN_ROWS, SHARDED, SHARDED + blocks.BLOCK, shards._MOST_SHARDS * SHARDED // 2)
SIZES = SHORT + MIDDLING + LONG
FEW = [1, 3, WIDTH + 5, unrolled.ALWAYS_UNROLLED + 1, tiles._LEAST_ROWS + 1, SHARDED + 1]


class Graph(Builder):
    """Builds what it is told to, on operands that lie in slots of their own."""

    def __init__(self):
        super().__init__(Passes(identities=False))
        self.rng, self.x = np.random.default_rng(0), np.zeros(0)

    def given(self, values):
        param = self.param(len(self.x), np.size(values))
        self.x = np.append(self.x, values)
        return self.node(WithGradient(), param, param)  # a copy, which leaves the padding alone

    def operand(self, size):
        """A long one comes from a kernel that can share a loop over blocks with its reader."""
        x = self.given(self.rng.uniform(0.1, 0.9, size))
        return self("abs", x) if size >= blocks.MIN_ROWS else x

    def positions(self, count, size):
        return self.given(self.rng.integers(size, size=count))

    def positive_definite(self, n, count=2):
        noise = self.rng.uniform(size=(count, n, n))
        return self.given(noise + noise.swapaxes(1, 2) + 2 * n * np.eye(n))


def gathered(f, index):
    return f.gather(f.operand(int(index.max()) + 1), index)


def scattered(f, index):
    return f.node(Scatter(index, int(index.max()) + 1), f.operand(len(index)))


def runs(n):
    """Of seven rows, which end in every lane, but the last has one."""
    return np.append(np.arange(n - 1) // 7, n // 7 + 1)


def periods(n):
    return np.tile(np.arange(n), 3)


def reduced(f, kind, n):
    index = f.given(np.append(np.arange(n), f.rng.integers(n, size=n)))
    return f.node(PutReduce(kind, n), f.operand(2 * n), index)


def scanned(f, size, passes, reverse, update):
    carry, row = f.placeholder(size), f.placeholder(size)
    carries = [Carry(carry, f.operand(size), update(carry, row))]
    return scan(f, passes, reverse, carries, {row: f.operand(passes * size)})[0].node


def solved(f, n, m, transpose=False):
    return f.node(Solve(n, m, transpose), f.positive_definite(n), f.operand(2 * n * m))


def multiplied(f, m, k, n):
    return f.node(Matmul(m, k, n), f.operand(2 * m * k), f.operand(2 * k * n))


def both_products(f, n):
    matrix = f.rng.normal(size=(n, 3))
    return f.node(Vecmat(matrix), f("square", f.matvec(matrix, f.operand(3))))


def views(f, n):
    """The last part is computed in place, from operands that start in the middle of a vector."""
    a, b = f.slice(f.operand(n + 5), 3, n), f.slice(f.operand(n + 1), 1, n)
    return f.concat([f("sub", a, b), f.sum(a), f.operand(2), f("mul", b, f.operand(1))])


def by_jax(f, n):
    return call_jax(f, JaxFunction("neg", lambda a: -a, (n,), n), [f.operand(n)], f.const(1.0))


# By the kernel that it must reach: a graph for each size, and the sizes.
CASES = {
    "copy": (lambda f, n: f.operand(n), SIZES),
    "copy, of views": (views, SIZES),
    "copy, to a loop's rows": (
        lambda f, n: scanned(f, n, 3, True, lambda h, row: f("div", row, h)),
        SHORT + MIDDLING,
    ),
    "fill, for a broadcast": (lambda f, n: f.broadcast(f.operand(1), n), SIZES),
    "fill": (lambda f, n: f.node(Vecmat(np.eye(2, n)), f.operand(2)), SHORT),
    "gather": (lambda f, n: gathered(f, f.rng.integers(11, size=n)), SIZES),
    "repeat_runs": (lambda f, n: gathered(f, runs(n)), SIZES),
    "repeat_runs, long": (lambda f, n: gathered(f, (np.arange(n) + 9) // 100), SIZES),
    "tile": (lambda f, n: gathered(f, periods(n)), SHORT + MIDDLING),
    "tile, short": (lambda f, n: gathered(f, np.arange(3 * n) % 3), SHORT + MIDDLING),
    "scatter": (lambda f, n: scattered(f, f.rng.integers(min(n, 99), size=n)), SIZES),
    "sum_runs": (lambda f, n: scattered(f, 2 * runs(n) % 99), SIZES),
    "sum_short_runs": (lambda f, n: scattered(f, np.arange(n) * 3 // 11), SIZES),
    "copy_ranges": (lambda f, n: gathered(f, (np.arange(n) + 3) % 29), SIZES),
    "sum_ranges": (lambda f, n: scattered(f, (np.arange(n) + 3) % 29), SIZES),
    "sum_groups": (lambda f, n: scattered(f, f.rng.permutation(n) % 2), SIZES),
    "sum_tiles": (lambda f, n: scattered(f, periods(n)), SHORT + MIDDLING),
    "matvec": (lambda f, n: f.matvec(f.rng.normal(size=(n, 3)), f.operand(3)), SIZES),
    "matvec, wide": (lambda f, n: f.matvec(f.rng.normal(size=(65, n)), f.operand(n)), SHORT),
    "vecmat": (lambda f, n: f.node(Vecmat(f.rng.normal(size=(n, 3))), f.operand(n)), SIZES),
    "vecmat, wide": (lambda f, n: f.node(Vecmat(f.rng.normal(size=(65, n))), f.operand(65)), SHORT),
    "vecmat, after matvec": (both_products, SIZES),
    "matmul": (lambda f, n: multiplied(f, 11, 3, n), SHORT),
    "matmul, tall": (lambda f, n: multiplied(f, n, 2, 3), SHORT),
    "recurrence": (
        lambda f, n: scanned(f, 1, n, n % 2 == 0, lambda h, row: f("add", f("mul", h, 0.5), row)),
        SHORT,
    ),
    "take": (lambda f, n: f.take(f.operand(n + 1), f.positions(n, n + 1)), SHORT),
    "put": (lambda f, n: f.put(f.operand(n), f.positions(n, n + 1), n + 1), SHORT),
    "put_extreme": (lambda f, n: reduced(f, "max", n), SHORT),
    "put_product": (lambda f, n: reduced(f, "mul", n), SHORT),
    "argsort": (lambda f, n: f.node(Argsort(n), f.operand(2 * n)), SHORT + MIDDLING),
    "cumsum": (lambda f, n: f.node(Cumsum(n, n % 2 == 0), f.operand(2 * n)), SHORT),
    "row_max": (lambda f, n: f.node(RowMax(3), f.operand(3 * n)), SHORT + MIDDLING),
    "cholesky": (lambda f, n: f.node(Cholesky(n), f.positive_definite(n)), SHORT),
    "lu": (lambda f, n: f.node(Lu(n), f.positive_definite(n)), SHORT),
    "solve": (lambda f, n: solved(f, n, 1, n % 2 == 0), SHORT),
    "solve, many": (lambda f, n: solved(f, 3, n, n % 2 == 0), SHORT + MIDDLING),
    "routines, solve": (lambda f, n: solved(f, 129, n, n % 2 == 0), [1, 3, 9]),
    "routines, product": (lambda f, n: multiplied(f, n, 257, 131), [1, 3, 9]),
    "routines, precision": (lambda f, n: f.node(Precision(n), f.positive_definite(n)), SHORT),
    "routines, eigh": (lambda f, n: f("abs", f.node(Eigh(n, True), f.positive_definite(n))), SHORT),
    "routines, qr": (lambda f, n: f.node(Qr(n + 1, n), f.operand(2 * n * (n + 1))), SHORT),
    "jax": (by_jax, [1, 3, 9]),
}
PATTERNS = {pattern.name: pattern for pattern in PLAIN + FUSED}
ENGINES = ["interpreted", "compiled", "compiled without registers"]


def expressed(f, expression, n):
    if isinstance(expression, str):
        return f.operand(n)
    op, parts = expression
    if op == "gather":
        return gathered(f, (np.arange(n) + 3) ** 2 % 11)
    args = [expressed(f, part, n) for part in parts]
    if op == "acosh":
        args = [f.given(f.rng.uniform(1, 2, n))]
    return f.node(Sum() if op == "sum" else Elementwise(op), *args)


def run_poisoned(f, root, engine):
    """The program and its output, which is the same to the bit whatever the poison."""
    registers = without_registers() if engine == ENGINES[2] else nullcontext()
    with poisoned() as memory, registers:
        program = build_program(f.const(0.0), root, len(f.x), f.passes)
        ready = Interpreter(program) if engine == ENGINES[0] else Compiled(CompiledProgram(program))
        outputs = []
        for poison in POISONS:
            memory.poison(poison)
            outputs.append(ready.run(f.x)[1])
            memory.check()
    for output in outputs[1:]:
        np.testing.assert_array_equal(output, outputs[0], "a stray read")
    return program, outputs[0]


def kernels_of(body):
    return {each.kernel for each, _ in walk(body)}


def run_case(case, n, engine):
    f = Graph()
    root = CASES[case][0](f, n)
    if root.size >= blocks.MIN_ROWS:  # a second reader, to share a loop over blocks with
        root = f.concat([root, f.sum(f("square", root))])
    program, output = run_poisoned(f, root, engine)
    assert_close(output, evaluate([root], f.x)[root])
    return program


def run_pattern(name, sizes, engine):
    f = Graph()
    root = f.concat([expressed(f, PATTERNS[name].expression, n) for n in sizes])
    program, output = run_poisoned(f, root, engine)
    forms = {name, name + SCALAR} & KERNELS.keys()
    assert forms <= kernels_of(program.body)
    assert np.isfinite(output).any()
    return output


def test_every_kernel_has_a_case():
    covered = {case.split(",")[0] for case in CASES} | PATTERNS.keys()
    assert {kernel.removesuffix(SCALAR) for kernel in KERNELS} == covered


@pytest.mark.parametrize("case", CASES)
def test_an_interpreted_kernel_at_every_size(case):
    reached = set()
    for n in CASES[case][1]:
        reached |= kernels_of(run_case(case, n, ENGINES[0]).body)
    kernel, _, variant = case.partition(",")
    assert ({kernel} if variant else {kernel, kernel + SCALAR} & KERNELS.keys()) <= reached


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(3)
def test_a_compiled_kernel_at_every_size(case, engine):
    for n in CASES[case][1]:
        run_case(case, n, engine)


@pytest.mark.parametrize("case", CASES)
def test_a_compiled_kernel_at_a_few_sizes(case):
    for n in set(FEW).intersection(CASES[case][1]):
        run_case(case, n, ENGINES[2])


@pytest.mark.parametrize("name", PATTERNS)
def test_an_interpreted_pattern(name):
    run_pattern(name, [*SHORT, SHARDED + 1], ENGINES[0])


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.one_in(8)
def test_a_compiled_pattern(name):
    expected = run_pattern(name, FEW, ENGINES[0])
    np.testing.assert_allclose(run_pattern(name, FEW, ENGINES[2]), expected, 1e-9, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mul_add", "gather_add", "dot", "sum_softplus"])
@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.one_in(3)
def test_each_form_of_pattern_at_every_size(name, engine):
    for n in SIZES:
        f = Graph()
        root = expressed(f, PATTERNS[name].expression, n)
        assert_close(run_poisoned(f, root, engine)[1], run_poisoned(f, root, ENGINES[0])[1])


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_lane_depends_on_another(name):
    """Else the lanes past an operand's end would, as by keeping a series going for longer."""
    f, n, arity = Graph(), 2000, len(PATTERNS[name].expression[1])
    root = f.node(Elementwise(name), *(f.param(i * n, n) for i in range(arity)))
    ready = Interpreter(build_program(f.const(0.0), root, arity * n, f.passes))
    x, order = f.rng.uniform(0.1, 0.9, (arity, n)), f.rng.permutation(n)
    x[:2] *= f.rng.choice([1, 10, 40], x[:2].shape)  # a beta function's shapes, but not its x
    np.testing.assert_array_equal(ready.run(x[:, order].ravel())[1], ready.run(x.ravel())[1][order])


@pytest.mark.parametrize(
    "kernel", ["gather", "repeat_runs", "scatter", "sum_runs", "sum_groups", "matvec", "vecmat"]
)
def test_the_long_cases_reach_the_shards(kernel):
    body = plan.with_shards(run_case(kernel, LONG[-1], ENGINES[0]).body)
    assert kernel in kernels_of([each for each in body if isinstance(each, shards.Sharded)])


def before_a_closed_page(size):
    """Cells after which any load or store ends the process, and the poison that precedes them."""
    opened = -(-8 * (size + WIDTH) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, opened + mmap.PAGESIZE))
    closed = ctypes.c_void_p(pages.ctypes.data + opened)
    assert ctypes.CDLL(None).mprotect(closed, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    before, inside = np.split(pages[: opened // 8], [-size])
    before[:] = np.nan
    return before, inside


@pytest.mark.parametrize("n", [1, 2, *around(WIDTH, 2 * WIDTH, cells.MOST_CELLS)])
def test_the_callers_arrays_need_no_padding(n):
    f = Graph()
    root = f("mul", f.param(0, n), f.gather(f.param(0, n), np.arange(n)[::-1]))
    program = build_program(f.const(0.0), root, n, f.passes)
    signature = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 3)
    for ready in Interpreter(program), Compiled(CompiledProgram(program)):
        (_, x), (before, out) = before_a_closed_page(n), before_a_closed_page(n)
        x[:] = np.arange(n) + 1.0
        signature(ready.address)(ready.context, x.ctypes.data, out.ctypes.data)
        np.testing.assert_array_equal(out, x * x[::-1])
        assert np.isnan(before).all()


def test_a_part_that_reads_no_input_leaves_it_alone():
    f = Graph()
    whole = Interpreter(build_program(f.const(0.0), f("neg", f.param(0, 3)), 3, f.passes))
    whole.run(np.ones(3))
    assert whole.part([0], writes_output=True).run(np.zeros(3))[1].tolist() == [-1, -1, -1]


def spilling_runs(operands):
    out, source = operands.doubles(0), operands.doubles(1)
    runs = indexing._runs(operands.indices(2))
    with runs as (position, row, length), loop(row, row + length, WIDTH) as offset:
        out[offset] = source[position].splat()


def rewriting_scatter(operands):
    """It adds nothing to the cell before its result, which another thread may own."""
    indexing.scatter(operands)
    operands.doubles(0)[-1] += 0.0


def overreaching_sum_runs(operands):
    out, source = operands.doubles(0), operands.doubles(1)
    with indexing._runs(operands.indices(2)) as (position, row, length):
        with loop(row, row + length) as i:
            out[position] += source[i]
        out[position] += 0.0 * source[row + length]


FAULTY = {
    "repeat_runs": spilling_runs,
    "scatter": rewriting_scatter,
    "sum_runs": overreaching_sum_runs,
}


@pytest.fixture(scope="module")
def faulty_interpreter():
    """With only the kernels that the cases need, so that it compiles quickly."""
    needed = ("copy", "copy.scalar", "fill", "abs", "sum_square")
    kernels = dict.fromkeys(KERNELS, lambda _: None) | {k: KERNELS[k] for k in needed} | FAULTY
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "KERNELS", kernels)
        return MachineCode(object_file(str(dispatch.write_interpreter())))


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize(
    ("case", "n", "message"),
    [
        ("repeat_runs", 512, "stray write"),
        ("repeat_runs", SHARDED, "stray write"),
        ("scatter", 513, "stray write"),
        ("sum_runs", 513, "stray read"),
    ],
)
def test_a_planted_kernel_is_caught(case, n, message, engine, faulty_interpreter, monkeypatch):
    run_case(case, n, engine)
    monkeypatch.setattr(
        dispatch, "interpret_address", lambda: faulty_interpreter.address("interpret")
    )
    with pytest.raises(AssertionError, match=message):
        run_case(case, n, engine)


@pytest.mark.parametrize(
    ("module", "name", "fault", "n", "message"),
    [
        (cells, "store", lambda to, at, x, _: to.__setitem__(at, x.splat()), 3, "stray write"),
        (unrolled, "_first", lambda value, count: value, 13, "stray read"),
        (fusion, "first_lanes", lambda count: first_lanes(count + 1), 17, "stray read"),
    ],
)
def test_a_fault_planted_in_the_compiler_is_caught(module, name, fault, n, message, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(AssertionError, match=message):
        run_pattern("dot", [n], ENGINES[2])


@pytest.mark.parametrize(
    "change", [{"cell": 0}, {"step": 3}, {"slot": Slot(6)}], ids=["part", "row", "unpadded"]
)
def test_a_result_that_does_not_end_at_padding_is_caught(change):
    def negation(place):
        return [Instruction("neg", 3, (place, place), Origin())]

    last_half = Place(Slot.for_vector(6), 3)
    check_padding(negation(last_half))
    with pytest.raises(AssertionError, match="not padding"):
        check_padding(negation(dataclasses.replace(last_half, **change)))
