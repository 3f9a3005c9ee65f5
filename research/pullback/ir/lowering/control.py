"""`cond` and `scan`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.carries import Carried, carries_of, one_row, pieces, revised
from pullback.ir.lowering.rules import any_value, counts, flags
from pullback.ir.lowering.tensors import elementwise, from_columns
from pullback.ir.lowering.values import Opaque, Tensor, Value, fits, from_array, hull, opaque
from pullback.ir.transforms.loops import Recurrence
from pullback.ir.transforms.recurrences.buffers import OuterPositions
from pullback.ir.transforms.recurrences.solve import solve
from pullback.ir.transforms.rewrites.prune import prune
from pullback.jaxprs.interpreter import scan_operands

# Lowers a closed jaxpr on the given operands. The number is 0, or the length of its native loop.
Call = Callable[[Any, Sequence[Value], float], list[Value]]
Solved = Callable[[Recurrence], None]  # is shown a native loop once its carries are solved
_Results = tuple[list[Value], list[Value]]  # the carries, and the outputs, which are flat

COND_PARAMETERS = any_value("branches branches_platforms")
SCAN_PARAMETERS = {
    **flags("reverse"),
    **counts("length num_consts num_carry"),
    **any_value("jaxpr unroll ft_in ft_out"),
}
_UNROLLED, _UNROLLED_INSIDE = 2, 8  # the most iterations of a scan that is written out
_UNROLLED_FOR_BUFFER = 500  # where that lets two nested loops update an array in place


class _UnrollOuter(Exception):
    """From a scan to the shorter one around it."""


def cond(
    f: Builder, call_if: Callable[..., list[Value]], eqn: Any, which: Value, *args: Value
) -> list[Value]:
    """Every branch is computed. One that is not taken passes no gradient back, not even NaN.

    `call_if` lowers a jaxpr on operands, and takes a truth value that says whether it is needed.
    """
    branches = eqn.params["branches"]
    if platforms := eqn.params.get("branches_platforms"):
        cpu = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
        return call_if(branches[cpu], args, f.const(1.0))
    if not isinstance(which, Tensor):
        return [opaque(which, "cond")] * len(eqn.outvars)
    if which.node.number is not None:
        return call_if(branches[int(which.node.number)], args, f.const(1.0))

    def gate(taken: Tensor, arg: Value) -> Value:
        if not isinstance(arg, Tensor) or arg.data is not None or arg.bounds:
            return arg
        return elementwise(f, lambda on, x: f("select", on, x, f("detach", x)), taken, arg)

    def choose(taken: Tensor, yes: Value, no: Value) -> Value:
        if isinstance(yes, Tensor) and isinstance(no, Tensor):
            chosen = elementwise(f, lambda *nodes: f("select", *nodes), taken, yes, no)
            return dataclasses.replace(chosen, bounds=hull(yes, no))
        return opaque(no if isinstance(yes, Tensor) else yes, "cond")

    results: list[Value] = []
    for number, branch in enumerate(branches):
        taken = Tensor(f("eq", which.node, number), ())
        values = call_if(branch, [gate(taken, arg) for arg in args], taken.node)
        results = [choose(taken, *pair) for pair in zip(values, results or values, strict=True)]
    return results


def scan(
    f: Builder, call: Call, eqn: Any, args: Sequence[Value], around: float, solved: Solved
) -> list[Value]:
    """`around` is the length of the native loop that holds it, or 0."""
    loop, results = _Scan(f, call, eqn, args), None
    if loop.length > (_UNROLLED_INSIDE if around else _UNROLLED):
        try:
            results = loop.native(0 < min(loop.length, around) <= _UNROLLED_FOR_BUFFER, solved)
        except OuterPositions:
            if around < loop.length:
                raise _UnrollOuter from None
        except _UnrollOuter:
            pass
    finals, outputs = results or loop.unrolled()
    avals = [var.aval for var in eqn.outvars[len(finals) :]]
    if not loop.length:
        return finals + [_nothing(f, aval) for aval in avals]
    return finals + [
        dataclasses.replace(output, shape=aval.shape) if isinstance(output, Tensor) else output
        for output, aval in zip(outputs, avals, strict=True)
    ]


def _nothing(f: Builder, aval: Any) -> Value:
    return from_array(f, np.empty(aval.shape, aval.dtype)) if fits(aval) else Opaque("scan")


class _Scan:
    """One equation and its operands, which is lowered as a native loop or written out."""

    def __init__(self, f: Builder, call: Call, eqn: Any, args: Sequence[Value]) -> None:
        fixed, carried = scan_operands(eqn)
        self._f, self._call, self._body = f, call, eqn.params["jaxpr"]
        self.length, self._reverse = eqn.params["length"], eqn.params["reverse"]
        self._fixed, self._stacks = args[:fixed], args[fixed + carried :]
        self._starts = list(args[fixed : fixed + carried])
        self._dtypes = [var.aval.dtype for var in eqn.outvars[:carried]]

    def _iteration(self, state: Sequence[Value], rows: Sequence[Value], length: int) -> _Results:
        results = self._call(self._body, [*self._fixed, *state, *rows], length)
        return results[: len(state)], results[len(state) :]

    def unrolled(self) -> _Results:
        state, emitted, direction = self._starts, [], -1 if self._reverse else 1
        for t in range(self.length)[::direction]:
            state, outputs = self._iteration(state, [self._row(x, t) for x in self._stacks], 0)
            emitted.append(outputs)
        return state, [self._joined(each) for each in zip(*emitted[::direction], strict=True)]

    def _row(self, stack: Value, t: int) -> Value:
        if not isinstance(stack, Tensor):
            return opaque(stack, "scan")
        width = stack.node.size // self.length
        node = self._f.slice(stack.node, t * width, width) if width else stack.node
        return Tensor(node, stack.shape[1:], stack.bounds)

    def _joined(self, values: Sequence[Value]) -> Value:
        missing = [opaque(value, "scan") for value in values if not isinstance(value, Tensor)]
        nodes = [value.node for value in values if isinstance(value, Tensor)]
        return missing[0] if missing else Tensor(self._f.concat(nodes), (), hull(*values))

    def native(self, may_unroll: bool, solved: Solved) -> _Results:
        """Lower the body on placeholders, then solve the recurrence that it defines."""
        f = self._f
        rows = [one_row(f, stack, self.length) for stack in self._stacks]
        pairs = zip(self._starts, self._dtypes, strict=True)
        state = [Carried(f, start, dtype, self.length) for start, dtype in pairs]
        while True:
            current = [each.value for each in state]
            updates, outputs = self._iteration(current, [row for row, _ in rows], self.length)
            if not revised(state, updates):
                break
        stacks = {placeholder: stack for _, parts in rows for placeholder, stack in parts.items()}
        recurrence = Recurrence(f, self.length, self._reverse, carries_of(state, updates), stacks)
        last, outputs = _solve(f, recurrence, outputs, may_unroll)
        solved(recurrence)
        return [each.final(last, new) for each, new in zip(state, updates, strict=True)], outputs


def _solve(
    f: Builder, recurrence: Recurrence, outputs: Sequence[Value], may_unroll: bool
) -> tuple[dict[Node, Node], list[Value]]:
    """The last value of each carry's placeholder, and the outputs of all iterations."""
    parts = [pieces(f, y.node, y.node.size) if isinstance(y, Tensor) else [] for y in outputs]
    emitted = [piece for own in parts for piece in own]
    if not recurrence.waiting:  # a map: what its results leave out would be computed in each row
        emitted = prune(f, emitted, recurrence.rows)
    last, stacks = solve(recurrence, emitted, may_unroll)
    found = (stacks[piece] for piece in emitted)

    def stacked(output: Value, count: int) -> Value:
        if not isinstance(output, Tensor):
            return opaque(output, "scan")
        columns = [next(found) for _ in range(count)]
        return Tensor(from_columns(f, columns) if columns else output.node, (), output.bounds)

    return last, [stacked(y, len(own)) for y, own in zip(outputs, parts, strict=True)]
