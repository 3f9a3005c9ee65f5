"""`cond` and `scan`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering import integers
from pullback.ir.lowering.rules import any_value
from pullback.ir.lowering.tensors import SHORT, columns, elementwise, from_columns
from pullback.ir.lowering.values import Bounds, Opaque, Tensor, Value, fits, from_array, hull
from pullback.ir.transforms import loops
from pullback.ir.transforms.recurrences.buffers import OuterPositions
from pullback.ir.transforms.recurrences.solve import solve
from pullback.ir.transforms.rewrites.prune import prune
from pullback.jaxprs.interpreter import scan_operands

# Lowers a closed jaxpr on the given operands. The number is 0, or the passes of its native loop.
Call = Callable[[Any, Sequence[Value], float], list[Value]]

COND_PARAMETERS = any_value("branches branches_platforms")
SCAN_PARAMETERS = any_value("jaxpr length reverse unroll num_consts num_carry ft_in ft_out")
_UNROLLED, _UNROLLED_INSIDE = 2, 8  # the most passes of a scan that is written out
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
        return [_opaque(which, "cond")] * len(eqn.outvars)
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
        return _opaque(no if isinstance(yes, Tensor) else yes, "cond")

    results: list[Value] = []
    for number, branch in enumerate(branches):
        taken = Tensor(f("eq", which.node, number), ())
        values = call_if(branch, [gate(taken, arg) for arg in args], taken.node)
        results = [choose(taken, *pair) for pair in zip(values, results or values, strict=True)]
    return results


def _opaque(value: Value, primitive: str) -> Opaque:
    return value if isinstance(value, Opaque) else Opaque(getattr(value, "primitive", primitive))


def scan(f: Builder, call: Call, eqn: Any, args: Sequence[Value], around: float) -> list[Value]:
    """`around` is the number of passes of the native loop that holds it, or 0."""
    fixed, carried = scan_operands(eqn)
    body, length, reverse = eqn.params["jaxpr"], eqn.params["length"], eqn.params["reverse"]
    starts, stacks = list(args[fixed : fixed + carried]), args[fixed + carried :]

    def step(
        passes: int, state: Sequence[Value], rows: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        results = call(body, [*args[:fixed], *state, *rows], passes)
        return results[:carried], results[carried:]

    found = None
    if length > (_UNROLLED_INSIDE if around else _UNROLLED):
        dtypes = [var.aval.dtype for var in eqn.outvars[:carried]]
        may_unroll = 0 < min(length, around) <= _UNROLLED_FOR_BUFFER
        try:
            one_pass = partial(step, length)
            found = _as_loop(f, one_pass, starts, dtypes, stacks, length, reverse, may_unroll)
        except OuterPositions:
            if around < length:
                raise _UnrollOuter from None
        except _UnrollOuter:
            pass
    finals, outputs = found or _unrolled(f, partial(step, 0), starts, stacks, length, reverse)
    stacked: list[Value] = (
        [
            dataclasses.replace(output, shape=var.aval.shape)
            if isinstance(output, Tensor)
            else output
            for output, var in zip(outputs, eqn.outvars[carried:], strict=True)
        ]
        if length
        else [_nothing(f, var.aval) for var in eqn.outvars[carried:]]
    )
    return finals + stacked


def _nothing(f: Builder, aval: Any) -> Value:
    return from_array(f, np.empty(aval.shape, aval.dtype)) if fits(aval) else Opaque("scan")


_Step = Callable[[Sequence[Value], Sequence[Value]], tuple[list[Value], list[Value]]]
_Results = tuple[list[Value], list[Value]]  # the outputs are flat


def _unrolled(
    f: Builder, step: _Step, state: list[Value], stacks: Sequence[Value], length: int, reverse: bool
) -> _Results:
    def row(stack: Value, t: int) -> Value:
        if not isinstance(stack, Tensor):
            return _opaque(stack, "scan")
        width = stack.node.size // length
        node = f.slice(stack.node, t * width, width) if width else stack.node
        return Tensor(node, stack.shape[1:], stack.bounds)

    def join(values: Sequence[Value]) -> Value:
        missing = [_opaque(value, "scan") for value in values if not isinstance(value, Tensor)]
        nodes = [value.node for value in values if isinstance(value, Tensor)]
        return missing[0] if missing else Tensor(f.concat(nodes), (), hull(*values))

    passes, direction = [], -1 if reverse else 1
    for t in range(length)[::direction]:
        state, outputs = step(state, [row(stack, t) for stack in stacks])
        passes.append(outputs)
    return state, [join(values) for values in zip(*passes[::direction], strict=True)]


def _as_loop(
    f: Builder,
    step: _Step,
    starts: list[Value],
    dtypes: Sequence[Any],
    stacks: Sequence[Value],
    length: int,
    reverse: bool,
    may_unroll: bool,
) -> _Results:
    def pieces(stacked: Node, size: int) -> list[Node]:
        """A tiny array is held as scalars, a longer one whole."""
        return columns(f, stacked, size) if size <= SHORT else [stacked]

    def stand_in(value: Value, passes: int, skip: int) -> tuple[Value, dict[Node, Node]]:
        if not isinstance(value, Tensor):
            return _opaque(value, "scan"), {}
        shape = value.shape[skip:]
        parts = {f.placeholder(p.size // passes): p for p in pieces(value.node, math.prod(shape))}
        return Tensor(f.concat(list(parts)), shape, value.bounds), parts

    slices = [stand_in(stack, length, 1) for stack in stacks]
    rows = {placeholder: stack for _, parts in slices for placeholder, stack in parts.items()}
    state = [stand_in(start, 1, 0) for start in starts]
    guesses: dict[int, list[Bounds]] = {
        i: integers.carry_bounds(start.bounds, length, dtypes[i])
        for i, start in enumerate(starts)
        if isinstance(start, Tensor) and start.bounds
    }

    def guessed(i: int, value: Value) -> Value:
        if i in guesses and isinstance(value, Tensor):
            return dataclasses.replace(value, bounds=guesses[i][0])
        return value

    while True:  # until no carry turns opaque, and none outgrows the guess at its bounds
        current = [guessed(i, value) for i, (value, _) in enumerate(state)]
        updates, outputs = step(current, [value for value, _ in slices])
        lost = [i for i, u in enumerate(updates) if state[i][1] and not isinstance(u, Tensor)]
        outgrown = [
            i
            for i, (guess, *_) in guesses.items()
            if not integers.carry_stays_within(starts[i], guess, updates[i], length)
        ]
        if not lost and not outgrown:
            break
        for i in lost:
            state[i] = _opaque(updates[i], "scan"), {}
        for i in outgrown:
            del guesses[i][0]

    carries = [
        loops.Carry(placeholder, parts[placeholder], piece)
        for (_, parts), update in zip(state, updates, strict=True)
        if parts and isinstance(update, Tensor)
        for placeholder, piece in zip(parts, pieces(update.node, update.node.size), strict=True)
    ]
    emitted = [pieces(y.node, y.node.size) if isinstance(y, Tensor) else [] for y in outputs]
    if not carries:  # a map: what its results leave out would be multiplied by its length
        pruned = iter(prune(f, [piece for parts in emitted for piece in parts], rows))
        emitted = [[next(pruned) for _ in parts] for parts in emitted]
    recurrence = loops.Recurrence(f, length, reverse, carries, rows)
    last, stacked = solve(recurrence, [piece for parts in emitted for piece in parts], may_unroll)
    finals = [
        Tensor(f.concat([last[part] for part in parts]), value.shape, hull(update))
        if isinstance(value, Tensor)
        else value
        for (value, parts), update in zip(state, updates, strict=True)
    ]

    def stack(output: Value, parts: Sequence[Node]) -> Value:
        if not isinstance(output, Tensor):
            return _opaque(output, "scan")
        parts = [stacked[part] for part in parts]
        return Tensor(from_columns(f, parts) if parts else output.node, (), output.bounds)

    return finals, [*map(stack, outputs, emitted)]
