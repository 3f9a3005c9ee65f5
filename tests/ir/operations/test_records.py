"""Each operation's record: its kernel, reverse rule, batching and pruning against its meaning."""

import dataclasses
import importlib
import inspect
import pkgutil

import numpy as np
import pytest

import pullback.ir
from pullback.ir.backends.choice import Backends
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.instructions import regions
from pullback.ir.codegen.program import build_program
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Operation, batch, order
from pullback.ir.operations.decompositions import Eigh, Lu, Qr
from pullback.ir.operations.fallback import JaxFunction, call_jax
from pullback.ir.operations.leaves import Leaf
from pullback.ir.operations.ordering import Argsort, PutReduce
from pullback.ir.operations.products import Matmul, Vecmat
from pullback.ir.operations.sums import Cumsum, RowMax
from pullback.ir.operations.triangular import Cholesky, Precision, Solve
from pullback.ir.operations.views import Gather
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.passes import Passes
from pullback.ir.transforms.loops import Carry, scan
from pullback.ir.transforms.reverse import vjp
from pullback.ir.transforms.rewrites.prune import prune
from pullback.ir.transforms.transposed import transposed
from pullback.ir.transforms.when import when
from pullback.ir.transforms.while_loop import while_loop

from ...graphs import MalformedGraph, verify
from ...reference import assert_close

RNG = np.random.default_rng(0)
SIZE = 18  # of each of the two operands, whose elements lie between 0.1 and 1
MATRIX, INDEX = RNG.normal(size=(11, SIZE)), RNG.integers(SIZE, size=SIZE)


def dominant(f, a):
    return f("add", a, np.resize(4 * np.eye(3), a.size))


def position(f, a):
    return f("floor", f("mul", a, SIZE - 1.0))


def summed(f, start, rows, shared, reverse=False):
    carry, row = f.placeholder(start.size), f.placeholder(start.size)
    update = f("sin", f("add", f("mul", carry, shared), row))
    return scan(f, rows.size // row.size, reverse, [Carry(carry, start, update)], {row: rows})[0]


def nested(f, a, b):
    """The inner loop reads the outer one's carry, its row, and a value from outside both."""
    carry, row = f.placeholder(2), f.placeholder(6)
    shared = f("mul", f.slice(a, 2, 2), f.slice(row, 0, 2))
    inner = summed(f, carry, f("mul", row, f.slice(carry, 0, 1)), shared, reverse=True)
    update = summed(f, inner.final(f), row, carry).final(f)
    return scan(f, 3, False, [Carry(carry, f.slice(a, 0, 2), update)], {row: b})[0].node


def linked(f, a, b):
    """Passes read what some earlier ones wrote, and zeros."""
    carry, row = f.placeholder(3), f.placeholder(3)
    links = np.array([[0, 1, 2], [4, 0, 0], [3, 8, 0], [11, 6, 5], [0, 12, 7], [17, 9, 13]])
    update = f("sin", f("add", f("mul", carry, f.slice(a, 0, 3)), row))
    return scan(f, 6, False, [Carry(carry, f.zeros(3), update, links)], {row: b})[0].node


def sometimes(f, a, b):
    """One of the two runs."""
    first = f("lt", f.slice(a, 0, 1), f.slice(b, 0, 1))
    return f.concat(
        [when(f, c, lambda: f("mul", f("sin", a), b)) for c in (first, f("not", first))]
    )


def grown(f, a, b):
    """Two carries swap places, and the number of passes depends on the operands."""
    x, y, z = (f.placeholder(3) for _ in range(3))
    carries = [
        Carry(x, f.slice(a, 0, 3), f("add", f("mul", x, 1.5), f("mul", y, f.slice(b, 0, 1)))),
        Carry(y, f.slice(a, 3, 3), z),
        Carry(z, f.slice(a, 6, 3), y),
    ]
    return f.concat(while_loop(f, carries, f("lt", f.sum(x), f("mul", f.slice(b, 1, 1), 30.0))))


def by_its_transpose(f, a, b):
    seed = f.placeholder(SIZE)
    surrogate = transposed(f, [a, b], seed, [f("mul", seed, b), f("mul", seed, a)])
    return f.apply(WithGradient(), f("mul", a, b), surrogate)


RUNNING = JaxFunction("cumsum", lambda a, s: (a * s).cumsum()[::2], (SIZE, 1), SIZE // 2)

CASES = {
    "Elementwise": lambda f, a, b: f("div", a, f("add", b, f.slice(a, 0, 1))),
    "Broadcast": lambda f, a, b: f.broadcast(f.slice(a, 1, 1), 9),
    "Slice": lambda f, a, b: f.slice(a, 2, 9),
    "Gather": lambda f, a, b: f.gather(a, INDEX),
    "Concat": lambda f, a, b: f.concat([b, f("exp", a)]),
    "Take": lambda f, a, b: f.take(a, position(f, b)),
    "Put": lambda f, a, b: f.put(a, position(f, b), SIZE),
    **{
        f"PutReduce, {kind}": lambda f, a, b, kind=kind: f.apply(
            PutReduce(kind, SIZE),
            f.concat([b, a]),
            f.concat([f.const(np.arange(SIZE)), position(f, b)]),
        )
        for kind in ("max", "min", "mul")
    },
    "Argsort": lambda f, a, b: f.take(b, f.apply(Argsort(6), a)),
    "Sum": lambda f, a, b: f.sum(a),
    "Scatter": lambda f, a, b: f.scatter(a, INDEX, SIZE),
    "Cumsum": lambda f, a, b: f.apply(Cumsum(6, reverse=True), a),
    "RowMax": lambda f, a, b: f.apply(RowMax(3), a),
    "Matvec": lambda f, a, b: f.matvec(MATRIX, a),
    "Vecmat": lambda f, a, b: f.apply(Vecmat(MATRIX.T.copy()), a),
    "Matmul": lambda f, a, b: f.apply(Matmul(6, 3, 6), a, b),
    "Matmul, of pairs": lambda f, a, b: f.apply(Matmul(2, 3, 2), a, b),
    "Cholesky": lambda f, a, b: f.apply(Cholesky(3), dominant(f, a)),
    "Solve": lambda f, a, b: f.apply(Solve(3, 6, False), dominant(f, f.slice(a, 0, 9)), b),
    "Solve, of pairs": lambda f, a, b: f.apply(Solve(3, 3, True), dominant(f, a), b),
    "Solve, unit": lambda f, a, b: f.apply(Solve(3, 3, True, unit=True), a, b),
    "Precision": lambda f, a, b: f.apply(Precision(3), dominant(f, a)),
    "Lu": lambda f, a, b: f.apply(Lu(3), a),
    "Eigh": lambda f, a, b: f.apply(Eigh(3, True), a),
    "Eigh, upper": lambda f, a, b: f.apply(Eigh(3, False), a),
    "Qr": lambda f, a, b: f.apply(Qr(3, 2), a),
    "Scan": lambda f, a, b: summed(f, f.slice(a, 0, 3), b, f.slice(a, 3, 3)).node,
    "Scan, nested": nested,
    "Scan, linked": linked,
    "When": sometimes,
    "While": grown,
    "WithGradient": lambda f, a, b: f.apply(
        WithGradient(), f("sin", a), f("mul", f("detach", f("cos", a)), a)
    ),
    "Transposed": by_its_transpose,
    "Fallback": lambda f, a, b: call_jax(f, RUNNING, [a, f.slice(b, 0, 1)], f.const(1.0)),
}


def records(base=Operation):
    for record in base.__subclasses__():
        yield from [record, *records(record)]


def built(case, passes=None):
    f = Builder(passes or Passes())
    params = [f.param(0, SIZE), f.param(SIZE, SIZE)]
    return f, params, CASES[case](f, *params), RNG.uniform(0.1, 1, 2 * SIZE)


def value(root, x):
    verify([root])
    return evaluate([root], x)[root]


def assert_runs_as_meant(f, root, x):
    program = build_program(f.const(0.0), root, len(x), f.passes)
    for executable in (Interpreter(program), Backends(program).executable()):
        assert_close(executable.run(x)[1], value(root, x), 1e-12)


def test_every_operation_has_a_case():
    for module in pkgutil.walk_packages(pullback.ir.__path__, "pullback.ir."):
        importlib.import_module(module.name)
    made = {r for r in records() if {"name", "__dataclass_fields__"} & vars(r).keys()}
    made -= {Leaf, *records(Leaf)}
    assert not [record for record in made if inspect.isabstract(record)]
    assert {record.__name__ for record in made} == {case.split(",")[0] for case in CASES}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(2)
def test_instruction(case):
    f, _, root, x = built(case)
    assert case.split(",")[0] in {type(node.operation).__name__ for node in order([root])}
    assert_runs_as_meant(f, root, x)


@pytest.mark.parametrize("case", CASES)
def test_reverse_rule(case):
    f, params, root, x = built(case)
    weights = RNG.normal(size=root.size)
    gradient = f.concat(vjp(f, [root], [f.const(weights)], params))
    for step in 1e-7 * RNG.normal(size=(3, len(x))):
        change = weights @ (value(root, x + step) - value(root, x - step)) / 2
        assert value(gradient, x) @ step == pytest.approx(change, rel=1e-6, abs=1e-14)
    assert_runs_as_meant(f, gradient, x)


@pytest.mark.parametrize("varying", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_batching(case, varying):
    f, params, root, x = built(case)
    stacks = RNG.uniform(0.1, 1, (2, 4, SIZE))
    rows = {params[i]: f.param((2 + 4 * i) * SIZE, 4 * SIZE) for i in varying}
    members = np.where(np.isin([0, 1], varying)[:, None, None], stacks, x.reshape(2, 1, SIZE))
    expected = [value(root, member.ravel()) for member in members.swapaxes(0, 1)]
    (together,), x = batch(f, [root], rows, 4), np.append(x, stacks)
    assert_close(value(together, x), np.concatenate(expected), 1e-12)
    assert_runs_as_meant(f, together, x)


@pytest.mark.parametrize("case", CASES)
def test_pruning(case):
    f, _, root, x = built(case)
    index = RNG.integers(root.size, size=2)
    (pruned,) = prune(f, [f.gather(root, index)])
    assert_close(value(pruned, x), value(root, x)[index], 1e-12)
    if root.op not in ("slice", "gather") and 0 < 2 * root.operation.granule(root) < root.size:
        assert root not in order([pruned])


@pytest.mark.parametrize("reuse_slots", [True, False])
def test_loops_nest(reuse_slots):
    f, _, root, x = built("Scan, nested", Passes(reuse_slots=reuse_slots))
    (outer,) = (
        r for r in regions(build_program(root, root, len(x), f.passes).body) if any(regions(r.body))
    )
    assert [outer.iterations, *(inner.iterations for inner in regions(outer.body))] == [3, 3, 3]
    assert_runs_as_meant(f, root, x)


def test_a_loop_whose_condition_fails_at_once_gives_its_start():
    f, _, root, x = built("While")
    x[SIZE + 1] = 0
    program = build_program(f.const(0.0), root, len(x), f.passes)
    assert "while" in str(program)
    np.testing.assert_array_equal(Interpreter(program).run(x)[1], x[:9])


@pytest.mark.parametrize(
    ("case", "fault", "message"),
    [
        ("Gather", lambda f, node: {"operation": Gather(INDEX + 9)}, "does not fit"),
        ("Matmul", lambda f, node: {"operation": Matmul(5, 3, 6)}, "does not fit"),
        ("Elementwise", lambda f, node: {"args": (node, f.param(0, 5)), "id": 10**9}, "not fit"),
        ("Elementwise", lambda f, node: {"size": 5}, "should have size 18"),
        ("Elementwise", lambda f, node: {"op": "mul"}, "holds the operation div"),
        ("Sum", lambda f, node: {"args": (f("exp", *node.args),)}, "older than an operand"),
        ("Sum", lambda f, node: {"value": np.ones(1)}, "has a value"),
        ("Sum", lambda f, node: {"args": (f.placeholder(3),), "id": 10**9}, "belongs to no loop"),
        (
            "Scan",
            lambda f, node: {
                "operation": dataclasses.replace(node.operation, updates=(f.param(0, 3),))
            },
            "read by a loop's body",
        ),
    ],
)
def test_the_verifier_finds_a_planted_fault(case, fault, message):
    f, _, root, _ = built(case)
    with pytest.raises(MalformedGraph, match=message):
        verify([dataclasses.replace(root, **fault(f, root))])
