"""Operations that the gradient does not pass: `stop_gradient`, rounding and casts to integers."""

import collections
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.jaxprs import source
from pullback.jaxprs.interpreter import (
    CALLS,
    CONTROL,
    Interpreter,
    Path,
    body_of,
    is_real,
    loop_operands,
)
from pullback.jaxprs.tape import Derivative, Tape, Value, element, is_zero, trail
from pullback.measure.gradcheck.program import Compiling, Program, on_host
from pullback.native.precision import in_precision

_LAX = inspect.getfile(jax.lax.stop_gradient)
_ROUNDINGS = ("floor", "ceil", "round", "sign")
_MOST_GROUPS = 100_000


def cut_name(eqn: Any) -> str:
    """What users call this equation if it is a cut, and else nothing."""
    name = str(eqn.primitive.name)
    if not any(is_real(var.aval) for var in eqn.invars):
        return ""
    if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.integer):
        return f"integer cast to {eqn.params['new_dtype']}"
    if name == "stop_gradient":  # JAX's own, as in softmax and solve, never change a derivative
        callers = source.traced_frames(eqn.source_info.traceback)
        lines = (source.Line(f.file_name, f.line_num) for f in callers if f.file_name != _LAX)
        return name if source.frames((eqn,)) or not any(name in x.code for x in lines) else ""
    return name if name in _ROUNDINGS else ""


def is_users_cut(path: Path) -> bool:
    """A library's `stop_gradient` is one that its own line names, not one that it is handed."""
    line = source.innermost_line(path)
    handed = cut_name(path[-1]) == "stop_gradient" and "stop_gradient" not in line.code
    return handed or source.is_users(line.file or source.JAX)


class Holding(Compiling):
    """A scalar program in which any of the `cuts` can be held at the value that it has at a point.

    With all of them held, it is the function that the gradient belongs to.
    """

    def __init__(self, program: Program, chosen: Callable[[Any], bool]):
        super().__init__(program.traced_x64, program.x64, program.numbers)
        self.cuts: list[Path] = []
        self._chosen = chosen
        self._passed: Callable[[int, Any], Any] = lambda k, array: array
        self._compiled = program.compiled(self)

    def around(self, *point: Any) -> Callable[..., float]:
        """The value, as a function of the cuts that are held as at `point`, and of the inputs."""
        kept = collections.defaultdict(list)

        def keep(k: int, array: Any) -> Any:
            kept[k].append(np.array(array))
            return array

        def value(held: Collection[int], *arrays: Any) -> float:
            replays = {k: iter(kept[k]) for k in held}
            self._passed = lambda k, array: next(replays[k], array) if k in replays else array
            return float(self._compiled(*arrays)[0])

        self._passed = keep
        self._compiled(*point)
        return value

    def changes(self, eqn: Any) -> bool:
        return self._chosen(eqn) or super().changes(eqn)

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        results = super().equation(eqn, args)
        if not self._chosen(eqn):
            return results
        k = len(self.cuts)
        self.cuts.append(self.path)
        return on_host(lambda x: [self._passed(k, x)], results, [jnp.asarray(results[0]).aval])

    def explaining(
        self, slope: Callable[[list[int]], float], claimed: float, allowed: float, alone: bool
    ) -> list[int]:
        """The cuts that set the true slope apart from `claimed`.

        `slope` is that of the program with some cuts held. A derivative rule may well supply what
        a cut hides, so if nothing else is wrong, the cuts must explain the difference `alone`.
        """
        free = slope([])
        parts = {k: free - slope([k]) for k in range(len(self.cuts))}
        held = [k for k, part in parts.items() if abs(part) > allowed]
        suspects = [k for k in held if _is_plainly_users(self.cuts[k])]
        miss = abs(slope(held) - claimed)
        for k in list(held):
            others = [each for each in held if each != k]
            if (without := abs(slope(others) - claimed)) < miss - allowed:
                held, miss = others, without
        if miss > abs(free - claimed) / 10:
            held = [] if alone or abs(slope(suspects) - free) <= allowed else suspects
        return _without_harmless(held, parts, slope, allowed)


def _without_harmless(
    held: list[int], parts: Mapping[int, float], slope: Callable[[list[int]], float], allowed: float
) -> list[int]:
    """Drop the cuts that lie behind others, and each group that together hides nothing.

    A maximum that is taken off and put back is such a group.
    """
    size, whole = 2, slope(held)
    needed = [k for k in held if abs(slope([j for j in held if j != k]) - whole) > allowed]
    held = needed if abs(slope(needed) - whole) <= allowed else held
    while size < len(held) and math.comb(len(held), size) <= _MOST_GROUPS:
        for group in itertools.combinations(held, size):
            if abs(sum(parts[k] for k in group)) <= allowed and set(group) <= set(held):
                others = [k for k in held if k not in group]
                held = others if abs(slope(others) - whole) <= allowed else held
        size += 1
    return held


def _is_plainly_users(path: Path) -> bool:
    in_rule = any(eqn.primitive.name not in CALLS + CONTROL for eqn in path[:-1])
    return not in_rule and is_users_cut(path)


def why_zero(
    program: Program, point: Mapping[str, np.ndarray], names: Collection[str], run: bool
) -> dict[str, str]:
    """For each of these tensors, whose gradient is all zero, a clause that says why.

    Only with `run` is a zero followed that depends on the numbers, as behind a dead ReLU.
    """
    starts = ({name: None} if name in names else {} for name in point)
    [reach] = _Reach().run(program.closed, *starts)
    reasons = {name: "the value does not depend on it" for name in names if name not in reach}
    for name, path in reach.items():
        if path:
            operation = cut_name(path[-1]) or path[-1].primitive.name
            reasons[name] = f"the {operation} at {source.line_of(path)} cuts it off"
    if not run or not (rest := [name for name in names if name not in reasons]):
        return reasons
    derivative, closed = Derivative(), program.closed
    with in_precision(program.traced_x64):
        gradient = derivative.of(closed, sum, [[*point].index(name) for name in rest])
        arrays = (x.astype(a.dtype) for x, a in zip(point.values(), closed.in_avals, strict=True))
        for name, result in zip(rest, Tape().run(gradient, *map(Value, arrays))[1:], strict=True):
            steps = [
                x.path for x in trail(element(result, 0), is_zero) if source.is_backward(x.path)
            ]
            if steps:
                line = source.line_of(derivative.written(steps[-1]))
                reasons[name] = f"the derivative of line {line} is zero at this point"
    return reasons


# The tensors that a value depends on, each with the cut that is in the way, if every way has one.
_Sources = dict[str, Path | None]


class _Reach(Interpreter):
    def constant(self, value: Any, aval: Any) -> _Sources:
        return {}

    def equation(self, eqn: Any, args: list[_Sources]) -> list[_Sources]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.run(body_of(eqn), *args)
        if name == "cond":
            branches = [self.run(branch, *args[1:]) for branch in eqn.params["branches"]]
            return [_joined([args[0], *each]) for each in zip(*branches, strict=True)]
        if name == "scan":
            fixed, state, stacks = loop_operands(eqn, args)
            while True:
                results = self.run(body_of(eqn), *fixed, *state, *stacks)
                if (after := [*map(_joined, zip(state, results, strict=False))]) == state:
                    return state + results[len(state) :]
                state = after
        sources = _joined(args)
        cut: _Sources = {tensor: path or self.path for tensor, path in sources.items()}
        types = (getattr(var.aval, "dtype", float) for var in eqn.outvars)
        return [
            cut if cut_name(eqn) or not jnp.issubdtype(t, jnp.inexact) else sources for t in types
        ]


def _joined(parts: Iterable[_Sources]) -> _Sources:
    joined: _Sources = {}
    for part in parts:
        joined |= {name: path and joined.get(name, path) for name, path in part.items()}
    return joined
