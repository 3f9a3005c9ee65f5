"""Run a jaxpr one operation at a time, and follow one element of a result back to its origin."""

import bisect
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.source_info_util import extend_name_stack

from pullback.jaxprs.interpreter import (
    CALLS,
    CONTROL,
    RULES,
    Interpreter,
    Path,
    Retracer,
    bind,
    body_of,
    loop_operands,
    nested,
    with_some,
)
from pullback.jaxprs.source import is_backward, name_stack, with_own_lines

Index = tuple[int, ...]
# Says which entries of an array are of the kind that is followed, such as those that are zero.
Marks = Callable[[np.ndarray], np.ndarray]

_HARMLESS = 0.5  # finite, not zero, and inside the domain of most functions


@dataclass(frozen=True, eq=False)
class Step:
    """One run of an equation, in these iterations of the loops around it."""

    path: Path
    iterations: tuple[int, ...]
    operands: Sequence["Value"]


@dataclass(frozen=True, eq=False)
class Value:
    """The result of `step` at `position`, the input called `name`, or else a constant.

    One that enters or leaves a loop is a copy, and `original` says of which element.
    """

    array: Any
    step: Step | None = None
    position: int = 0
    name: str = ""
    original: Callable[[Index], "Element"] | None = None


class Element(NamedTuple):
    value: Value
    at: Index

    @property
    def number(self) -> Any:
        return np.asarray(self.value.array)[self.at]

    @property
    def path(self) -> Path:
        return self.value.step.path if self.value.step else ()

    def operands(self) -> list["Element"]:
        """Those that an elementwise operation read for it. Any other operation has none."""
        step = self.value.step
        if step is None or not _is_elementwise(step.path[-1]):
            return []
        shapes = (np.shape(each.array) for each in step.operands)
        places = (tuple(i % n for i, n in zip(self.at, own, strict=False)) for own in shapes)
        return [*map(Element, step.operands, places)]


class Tape(Interpreter):
    """Runs a jaxpr on `Value`s. A loop runs whole, and is opened only if a trail leads into it."""

    def __init__(self, path: Path = (), iterations: tuple[int, ...] = ()) -> None:
        self.path, self._iterations = path, iterations

    def constant(self, value: Any, aval: Any) -> Value:
        plain = isinstance(getattr(aval, "dtype", None), np.dtype)
        return Value(np.asarray(value, aval.dtype) if plain else value)

    def equation(self, eqn: Any, args: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in ("debug_callback", "debug_print"):
            return []
        if name in CALLS + RULES:
            return self.run(body_of(eqn), *args)
        if name == "cond":
            return self.run(eqn.params["branches"][int(args[0].array)], *args[1:])
        step = Step(self.path, self._iterations, args)
        results = enumerate(bind(eqn, [each.array for each in args]))
        if name in CONTROL:
            loop = _Loop(step)
            return [Value(x, original=functools.partial(loop.result, k)) for k, x in results]
        return [Value(x, step, k) for k, x in results]


class Derivative(Retracer):
    """The gradient of a jaxpr, in which each equation knows the one that it is derived from."""

    def __init__(self) -> None:
        self._written: list[Path] = []
        self._first: dict[Any, Any] = {}

    def of(self, closed: Any, loss: Callable[[list[Any]], Any], at: Sequence[int]) -> Any:
        """A jaxpr for the same results, and the gradient of their `loss` by the inputs `at`."""

        def function(*args: Any) -> tuple[Any, list[Any]]:
            results = self.run(closed, *args)
            return loss(results), results

        def gradient(*args: Any) -> list[Any]:
            both = jax.grad(with_some(function, args, at), range(len(at)), has_aux=True)
            slopes, results = both(*(args[i] for i in at))
            return [*results, *slopes]

        traced = jax.make_jaxpr(gradient)(*closed.in_avals)
        for eqn in nested(traced.eqns):
            self._first.setdefault((id(self.written((eqn,))), eqn.primitive), eqn)
        return traced

    def is_derived(self, path: Path) -> bool:
        """Whether it is part of a derivative, which may use the function's primitive again."""
        written, eqn = self.written(path), path[-1]
        first = self._first.get((id(written), written[-1].primitive))
        return is_backward(path) or (written is not path and first is not eqn)

    def written(self, path: Path) -> Path:
        """The equation of the function that gave rise to this one of the gradient."""
        numbers = re.findall(r"<(\d+)>", name_stack(path))
        return self._written[int(numbers[-1])] if numbers and self._written else path

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in CALLS + CONTROL:
            return super().equation(eqn, args)
        self._written.append(self.path)
        with extend_name_stack(f"<{len(self._written) - 1}>"):  # which differentiation keeps
            return bind(with_own_lines(eqn), args)


def not_finite(array: np.ndarray) -> np.ndarray:
    return ~np.isfinite(array)


def is_zero(array: np.ndarray) -> np.ndarray:
    return np.asarray(array == 0)


def marked(array: Any, marks: Marks) -> np.ndarray:
    """The flat positions of the marked entries. Only floating-point numbers can be marked."""
    if not jnp.issubdtype(getattr(array, "dtype", int), jnp.inexact):
        return np.empty(0, int)
    return np.flatnonzero(marks(np.asarray(array)))


def element(value: Value, position: int) -> Element:
    return Element(value, tuple(map(int, np.unravel_index(position, np.shape(value.array)))))


def trail(start: Element, marks: Marks) -> list[Element]:
    """The marked elements that `start` has its mark from, each the cause of the one before it."""
    found: list[Element] = []
    here: Element | None = start
    while here is not None and marks(here.number):
        if here.value.original:
            here = here.value.original(here.at)
            continue
        found.append(here)
        here = _cause(here, marks) if here.value.step else None
    return found


def _cause(result: Element, marks: Marks) -> Element | None:
    """A NaN is put down to an earlier NaN rather than to an infinity, which may be a mask."""
    name, number = result.path[-1].primitive.name, result.number
    if operands := result.operands():
        if name == "select_n":
            return operands[1 + int(operands[0].number)]
        suspects = [each for each in operands if marked(each.number, marks).size]
        return min(suspects, key=lambda x: (x.number == x.number, x.number != number), default=None)
    cause = _by_elimination(result, np.isnan) if np.isnan(number) else None
    return cause or _by_elimination(result, marks, marks is not_finite and name != "gather")


def _by_elimination(result: Element, marks: Marks, or_first: bool = False) -> Element | None:
    """Run the operation again with fewer marked entries, to find one that marks the result.

    If none is needed, the operation is the origin. But harmless numbers can also make a NaN, as
    in a singular matrix, so with `or_first` it is blamed only if it had no marked entry at all.
    """
    step = result.value.step
    assert step is not None
    entries = [marked(each.array, marks) for each in step.operands]
    starts = np.cumsum([0, *map(len, entries)]).tolist()

    def survives(kept: int) -> bool:
        arrays = [each.array for each in step.operands]
        for k, own in enumerate(entries):
            if len(removed := own[max(kept - starts[k], 0) :]):
                arrays[k] = np.array(arrays[k], order="C")
                arrays[k].reshape(-1)[removed] = _HARMLESS
        return bool(
            marks(np.asarray(bind(step.path[-1], arrays)[result.value.position])[result.at])
        )

    if not starts[-1] or (not or_first and survives(0)):
        return None
    # Where NaNs have spread, the first result nearly always has its own from the first entry.
    needed = 1 if survives(1) else bisect.bisect_left(range(starts[-1]), True, key=survives)
    k = bisect.bisect_left(starts, needed) - 1
    return element(step.operands[k], entries[k][needed - 1 - starts[k]])


def _is_elementwise(eqn: Any) -> bool:
    """Whether the primitive would take scalars as it stands, and give one."""
    try:
        scalars = [jax.core.ShapedArray((), var.aval.dtype) for var in eqn.invars]
        result = eqn.primitive.abstract_eval(*scalars, **eqn.params)[0]
        shape = np.broadcast_shapes(*(var.aval.shape for var in eqn.invars))
    except Exception:
        return False
    return getattr(result, "shape", None) == () and shape == eqn.outvars[0].aval.shape


class _Loop:
    """A `scan` or `while` that has run, and can be run again one pass at a time."""

    def __init__(self, step: Step) -> None:
        self._step, self._eqn = step, step.path[-1]
        self._fixed, self._starts, self._stacks = loop_operands(self._eqn, list(step.operands))

    def result(self, k: int, at: Index) -> Element:
        if k < len(self._starts):
            return self._carried(k, len(self._states) - 1, at)
        return Element(self._pass(self._row(at[0]))[k], at[1:])

    def _row(self, count: int) -> int:
        """The row that a pass reads and writes, and likewise the pass of a row."""
        params = self._eqn.params
        return int(params["length"]) - 1 - count if params.get("reverse") else count

    @functools.cached_property
    def _states(self) -> list[list[Any]]:
        """The carries before each pass, and after the last."""
        params, arrays = self._eqn.params, [each.array for each in self._step.operands]
        fixed, starts, stacks = loop_operands(self._eqn, arrays)

        @jax.jit
        def advance(arrays: list[Any], fixed: Any, stacks: Any, state: Any, row: int) -> Any:
            new = Interpreter().run(body_of(self._eqn), *fixed, *state, *(x[row] for x in stacks))
            if "cond_jaxpr" not in params:
                return True, new[: len(state)]
            [go] = Interpreter().run(params["cond_jaxpr"], *arrays, *state)
            # Under `vmap` each member of the batch stops by itself.
            masks = [jnp.expand_dims(go, range(go.ndim, x.ndim)) for x in state]
            return go.any(), [*map(jnp.where, masks, new, state)]

        states, tested = [starts], arrays[: params.get("cond_nconsts", 0)]
        while len(states) <= params.get("length", math.inf):
            goes_on, state = advance(tested, fixed, stacks, states[-1], self._row(len(states) - 1))
            if not goes_on:
                break
            states.append(state)
        return states

    def _carried(self, k: int, count: int, at: Index) -> Element:
        """An element of a carry after `count` passes, where it took the value that it has."""

        def after(passes: int) -> Any:
            return np.asarray(self._states[passes][k])[at]

        while count and np.array_equal(after(count - 1), after(count), equal_nan=True):
            count -= 1
        return Element(self._pass(count - 1)[k] if count else self._starts[k], at)

    def _pass(self, count: int) -> list[Value]:
        row = self._row(count)

        def carry(k: int, array: Any) -> Value:
            return Value(array, original=functools.partial(self._carried, k, count))

        def row_of(stack: Value) -> Value:
            return Value(stack.array[row], original=lambda at: Element(stack, (row, *at)))

        state = [carry(*each) for each in enumerate(self._states[count])]
        tape = Tape(self._step.path, (*self._step.iterations, row))
        return tape.run(body_of(self._eqn), *self._fixed, *state, *map(row_of, self._stacks))
