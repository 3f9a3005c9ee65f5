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
from jax.sharding import Mesh

from pullback.jaxprs.interpreter import (
    CALLS,
    CONTROL,
    RULES,
    Interpreter,
    Path,
    Retracer,
    bind,
    body_of,
    is_real,
    loop_operands,
    nested,
    opened,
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
    run: Callable[[Sequence[Any]], Sequence[Any]]

    def results(self) -> list["Value"]:
        arrays = self.run([each.array for each in self.operands])
        return [Value(x, self, k) for k, x in enumerate(arrays)]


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
        return self.operation(eqn, args)

    def operation(self, eqn: Any, args: list[Value]) -> list[Value]:
        if eqn.primitive.name == "cond":
            return self.run(eqn.params["branches"][int(args[0].array)], *args[1:])
        if mesh := _mesh_of(eqn):
            return _Shards(self.path, self._iterations, mesh).mapped(args)
        step = Step(self.path, self._iterations, args, functools.partial(bind, eqn))
        if eqn.primitive.name not in CONTROL:
            return step.results()
        loop, results = _Loop(step), enumerate(step.results())
        return [Value(x.array, original=functools.partial(loop.result, k)) for k, x in results]


class _Shards(Tape):
    """Runs the body of a `shard_map`. Each array has one more axis, the first, for the devices."""

    def __init__(self, path: Path, iterations: tuple[int, ...], mesh: Mesh) -> None:
        super().__init__(path, iterations)
        self._mesh, self._map = mesh, path[-1]
        self._stacked = jax.P(mesh.axis_names)

    def mapped(self, args: list[Value]) -> list[Value]:
        body, params = body_of(self._map), self._map.params
        shards = self._step(lambda *xs: [x[None] for x in xs], args, params["in_specs"])
        results = self.run(body, *shards)
        gathered = functools.partial(self._own, opened(body).outvars)
        return self._step(gathered, results, outs=list(params["out_specs"]))

    def constant(self, value: Any, aval: Any) -> Value:
        return Value(np.stack([super().constant(value, aval).array] * self._mesh.size))

    def operation(self, eqn: Any, args: list[Value]) -> list[Value]:
        return self._step(
            lambda *xs: [y[None] for y in bind(eqn, self._own(eqn.invars, *xs))], args
        )

    def _own(self, variables: Sequence[Any], *stacks: Any) -> list[Any]:
        """This device's rows, whose types vary over the same axes of the mesh as `variables`."""

        def row(aval: Any) -> Any:
            found = 0
            for axis, size in self._mesh.shape.items():
                varies = not self._map.params["check_vma"] or axis in aval.mat.varying
                found = found * size + (jax.lax.axis_index(axis) if varies else 0)
            return found

        return [x[row(var.aval)] for var, x in zip(variables, stacks, strict=True)]

    def _step(self, function: Any, args: list[Value], ins: Any = (), outs: Any = ()) -> list[Value]:
        """Unless there are specs, each device reads whole stacks and writes its row of others."""
        mesh, check = self._mesh, self._map.params["check_vma"]
        ins, outs = ins or (jax.P(),) * len(args), outs or self._stacked
        run = jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=check)
        )
        places = [jax.NamedSharding(mesh, spec) for spec in ins]
        step = Step(self.path, self._iterations, args, lambda x: run(*jax.device_put(x, places)))
        return step.results()


def _mesh_of(eqn: Any) -> Mesh | None:
    """That of a `shard_map` over all the axes of known devices. Any other is run whole."""
    if eqn.primitive.name != "shard_map":
        return None
    mesh = eqn.params["mesh"] if isinstance(eqn.params["mesh"], Mesh) else jax.sharding.get_mesh()
    axes = eqn.params.get("newly_manual_axes") or eqn.params.get("manual_axes")
    return mesh if axes == set(mesh.axis_names) else None


class Derivative(Retracer):
    """The gradient of a jaxpr, in which each equation knows the one that it is derived from."""

    def __init__(self) -> None:
        self.forward = False
        self._written: list[Path] = []
        self._first: dict[Any, Any] = {}

    def of(self, closed: Any, loss: Callable[[list[Any]], Any], at: Sequence[int]) -> Any:
        """A jaxpr for the same results, and the gradient of their `loss` by the inputs `at`.

        A `while_loop` has only forward mode, which gives the slope along one direction. Its entries
        all differ, so that centring or a difference does not cancel them.
        """

        def function(*args: Any) -> tuple[Any, list[Any]]:
            results = self.run(closed, *args)
            return loss(results), results

        def gradient(*args: Any) -> list[Any]:
            varied, point = with_some(function, args, at), [args[i] for i in at]
            if self.forward:
                rng = np.random.default_rng(0)
                moves = [rng.uniform(1, 2, x.shape).astype(x.dtype) for x in point]
                _, slope, results = jax.jvp(varied, point, moves, True)
                return [*results, slope]
            slopes, results = jax.grad(varied, range(len(at)), has_aux=True)(*point)
            return [*results, *slopes]

        try:
            traced = jax.make_jaxpr(gradient)(*closed.in_avals)
        except ValueError as error:
            if self.forward or "while_loop" not in str(error):
                raise
            self.forward, self.path = True, ()
            return self.of(closed, loss, at)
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
        if _mesh_of(eqn):
            options = {k: eqn.params[k] for k in ("mesh", "in_specs", "out_specs", "check_vma")}
            return [*jax.shard_map(lambda *a: tuple(self.run(body_of(eqn), *a)), **options)(*args)]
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
        if np.isnan(number) and len(suspects) > 1 and all(np.isinf(x.number) for x in suspects):
            return min(suspects, key=_likeness_to_a_mask)
        return min(suspects, key=lambda x: (x.number == x.number, x.number != number), default=None)
    cause = _by_elimination(result, np.isnan) if np.isnan(number) else None
    cause = cause or _by_elimination(result, marks)
    return cause or (_by_elimination(result, marks, alone=True) if marks is not_finite else None)


def _likeness_to_a_mask(infinity: Element) -> tuple[bool, bool, bool]:
    """A mask is given and not computed, or else is a log of zero, and is usually negative."""
    origin = (trail(infinity, not_finite) or [infinity])[-1]
    is_log = bool(origin.path) and origin.path[-1].primitive.name in ("log", "log1p")
    return not origin.path, is_log, bool(origin.number.real < 0)


def _by_elimination(result: Element, marks: Marks, alone: bool = False) -> Element | None:
    """Run the operation again with fewer marked entries, to find one that marks the result.

    The other entries may do so too, as in a singular matrix. With `alone` they are made harmless,
    which shows whether a marked one reaches the result at all.
    """
    step = result.value.step
    assert step is not None
    entries = [marked(each.array, marks) for each in step.operands]
    starts = np.cumsum([0, *map(len, entries)]).tolist()

    def survives(kept: int) -> bool:
        arrays = [each.array for each in step.operands]
        for k, (array, own) in enumerate(zip(arrays, entries, strict=True)):
            stay, removed = np.split(own, [max(kept - starts[k], 0)])
            if alone and is_real(array):
                arrays[k] = _harmless_like(array)
                arrays[k].flat[stay] = np.asarray(array).flat[stay]
            elif len(removed):
                arrays[k] = np.array(array)
                arrays[k].flat[removed] = _HARMLESS
        return bool(marks(np.asarray(step.run(arrays)[result.value.position])[result.at]))

    if not starts[-1] or survives(0) or (alone and not survives(starts[-1])):
        return None
    # Where NaNs have spread, the first result nearly always has its own from the first entry.
    needed = 1 if survives(1) else bisect.bisect_left(range(starts[-1]), True, key=survives)
    k = bisect.bisect_left(starts, needed) - 1
    return element(step.operands[k], entries[k][needed - 1 - starts[k]])


def _harmless_like(array: Any) -> np.ndarray:
    """Positive numbers which, as matrices, are positive definite."""
    rows, columns = array.shape[-2:] if array.ndim > 1 else (1, 1)
    matrix = _HARMLESS * (np.eye(rows, columns) + 1 / max(rows, columns, 1)) / 2
    return np.full(array.shape, matrix if array.ndim > 1 else _HARMLESS, array.dtype)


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
            return self._carried(k, len(self._states) - 1, (), at)
        return Element(self._pass(self._row(at[0]), ())[k], at[1:])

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

    def _carried(self, k: int, count: int, seen: tuple[Any, ...], at: Index) -> Element:
        """An element of a carry after `count` passes, for a trail that has `seen` later ones.

        One that the trail comes back to is handed on from pass to pass, and the passes that left
        it as it was are skipped. So are those after a member of a batch has stopped.
        """

        def after(passes: int) -> Any:
            return np.asarray(self._states[passes][k])[at]

        test = self._eqn.params.get("cond_jaxpr")
        skips = (k, at) in seen or (test is not None and opened(test).outvars[0].aval.shape)
        while skips and count and np.array_equal(after(count - 1), after(count), equal_nan=True):
            count -= 1
        after_pass = self._pass(count - 1, (*seen, (k, at))) if count else self._starts
        return Element(after_pass[k], at)

    def _pass(self, count: int, seen: tuple[Any, ...]) -> list[Value]:
        row = self._row(count)

        def carry(k: int, array: Any) -> Value:
            return Value(array, original=functools.partial(self._carried, k, count, seen))

        def row_of(stack: Value) -> Value:
            return Value(stack.array[row], original=lambda at: Element(stack, (row, *at)))

        state = [carry(*each) for each in enumerate(self._states[count])]
        tape = Tape(self._step.path, (*self._step.iterations, row))
        return tape.run(body_of(self._eqn), *self._fixed, *state, *map(row_of, self._stacks))
