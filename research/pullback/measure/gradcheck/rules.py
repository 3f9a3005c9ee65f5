"""Each derivative rule by itself, against central differences of the function that it belongs to.

A rule gets the operands and the cotangents that it has in the real gradient, and the operands move
as they do when the parameters move. So a rule is not blamed for a result that nothing uses, for an
argument that is data, or for assuming what is always so, such as that a matrix is symmetric.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pullback.agreement import dot, rms
from pullback.jaxprs import source
from pullback.jaxprs.interpreter import RULES, Path, bind, body_of, is_real, nested, with_some
from pullback.measure.gradcheck.differences import Line, judge
from pullback.measure.gradcheck.program import Compiled, Program, is_key
from pullback.measure.gradcheck.recording import (
    Call,
    Recording,
    Suspect,
    definitions,
    suspect,
)

_SAMPLE = 1024  # calls of a rule in a loop
_MEASURED = 3  # calls of a wrong rule, of those that look worst along one direction
_FEW_ENTRIES = 256  # are moved one at a time, which gives an error exactly
_DIRECTIONS = 8, 24  # over which an error is estimated, and more unless it is a constant factor
# A slope does not count below this part of both the whole slope and the one that the rule would
# have with a derivative of 1. Nor does it where its error would be the whole slope's rounding.
_NEGLIGIBLE, _ROUNDING = 1e-6, 1e-9

_Moves = dict[int, np.ndarray]  # by the operand's position
_Slopes = Callable[[_Moves, float], tuple[float, float]]  # the claimed and the true, at a step


@dataclass(frozen=True)
class Culprit:
    """Something that makes the gradient wrong.

    Attributes:
        name: The function that has the wrong rule, or an operation such as `stop_gradient`.
        file: The file in which the rule is defined or the operation is written.
        line: The line in that file.
        error: The size of the derivative's error over that of the true one, at the worst call.
        argument: The function's arguments whose derivative is wrong.
        text: All that was found, as sentences.
        estimated: Whether `error` comes from random directions, and is good only to about 20%.
    """

    name: str
    file: str
    line: int
    error: float
    argument: str
    text: str
    estimated: bool = False


class _Size(NamedTuple):
    """A relative error. There is a `factor` if the claim is that multiple of the truth."""

    error: float
    factor: float | None = None
    estimated: bool = False

    def __str__(self) -> str:
        if self.estimated:
            return f"about {float(f'{100 * self.error:.2g}'):g}%"
        how = "" if self.factor is None else f": it is {self.factor:.5g} times the true one"
        return f"{100 * self.error:.4g}%{how}"


class _Miss(NamedTuple):
    """A wrong call, with a rough relative error. Finding its culprits costs more."""

    error: float
    culprits: Callable[[], list[Culprit]]


@dataclass(frozen=True)
class RuleCheck:
    """`step` leads from the point to a second one, along which the whole function has `slope`."""

    program: Program
    step: float
    slope: float
    tolerance: float
    rng: np.random.Generator
    sample: bool
    _compiled: dict[Any, Compiled] = field(default_factory=dict)

    def compiled(self, program: Program) -> Compiled:
        """A network's layers use one rule many times, and it is compiled once."""
        key = program.text() or object()
        if key not in self._compiled:
            self._compiled[key] = program.compiled()
        return self._compiled[key]

    def culprits(
        self, recording: Recording, here: Sequence[Any], there: Sequence[Any], outer: Path = ()
    ) -> Iterator[Culprit]:
        """Among the sites of `recording`, whose inputs at the two points are `here` and `there`."""
        if not recording.sites:
            return
        both = recording.calls_at(*here), recording.calls_at(*there)
        misses: dict[Any, list[_Miss]] = {}
        for site, calls, moved in zip(recording.sites, *both, strict=True):
            pairs = [*zip(calls, moved, strict=False)]
            pairs = pairs[:: 1 + len(pairs) // _SAMPLE] if self.sample else pairs
            varying = {i for call, after in pairs for i in _moving(call, after)}
            places = tuple(each.func_src_info for each in definitions(site.path[-1]))
            if not varying:
                continue
            try:
                rule = _Rule(self, (*outer, *site.path), sorted(varying))
            except Exception:
                # A forward pass also shows rules that the gradient never uses, and these may
                # refuse to be differentiated, with any error.
                if recording.forward:
                    continue
                raise
            is_own = suspect(site.path[-1]) is Suspect.USER and places
            worst = misses.setdefault(places if is_own else id(site), [])
            for miss in filter(None, (rule.miss(*pair) for pair in pairs)):
                worst[:] = sorted([*worst, miss], key=lambda each: -each.error)[:_MEASURED]
        for worst in misses.values():
            for miss in worst:
                yield from miss.culprits()


def _moving(call: Call, after: Call) -> Iterator[int]:
    for i, (x, y) in enumerate(zip(call.args, after.args, strict=True)):
        if call.varies[i] and is_real(x) and not np.array_equal(x, y, equal_nan=True):
            yield i


class _Rule:
    """The equation at `path`, compiled alone, with its derivative by the operands at `varying`."""

    def __init__(self, check: RuleCheck, path: Path, varying: list[int]) -> None:
        self._check, self._path, self._varying, self._eqn = check, path, varying, path[-1]
        self._value = check.compiled(self._traced(self._bound))
        self._derivative = self._traced(self._pulled_back, seeded=True)
        self._pull_back = check.compiled(self._derivative)
        self._epsilon = float(jnp.finfo(self._value.arithmetic).eps)

    def _bound(self, *args: Any) -> list[Any]:
        return bind(source.with_own_lines(self._eqn), args)

    def _pulled_back(self, *given: Any) -> list[Any]:
        args, seeds = given[: len(self._eqn.invars)], given[len(self._eqn.invars) :]
        real = with_some(lambda *a: [*filter(is_real, self._bound(*a))], args, self._varying)
        results, pull_back = jax.vjp(real, *(args[i] for i in self._varying))
        return [*results, *pull_back(list(seeds))]

    def _traced(self, function: Callable[..., Any], seeded: bool = False) -> Program:
        """Of the operands, with keys as their bits, and if `seeded` of the cotangents too."""
        avals = [var.aval for var in self._eqn.invars]
        avals += [var.aval for var in self._eqn.outvars if seeded and is_real(var.aval)]

        def on_numbers(*args: Any) -> list[Any]:
            keyed = (
                jax.random.wrap_key_data(x, impl=jax.random.key_impl(jnp.zeros((), aval.dtype)))
                if is_key(aval)
                else x
                for x, aval in zip(args, avals, strict=True)
            )
            return [*filter(is_real, function(*keyed))]

        bits = [jax.eval_shape(jax.random.key_data, a) if is_key(a) else a for a in avals]
        return self._check.program.traced(on_numbers, bits)

    @np.errstate(invalid="ignore", over="ignore")
    def miss(self, call: Call, after: Call) -> _Miss | None:
        """None if this call is right."""
        check, centre = self._check, self._value(*call.args)
        seeds = call.seeds or [check.rng.normal(size=y.shape).astype(y.dtype) for y in centre]
        moves = {i: (after.args[i] - call.args[i]) / check.step for i in self._varying}
        moves = {i: np.where(np.isfinite(move), move, 0) for i, move in moves.items()}
        if not any(seed.any() for seed in seeds) or not all(np.isfinite(x).all() for x in seeds):
            return None
        found = self._pull_back(*call.args, *seeds)
        results, adjoints = found[: len(seeds)], dict(zip(moves, found[len(seeds) :], strict=True))
        size = math.hypot(*map(_norm, seeds, centre))
        moving = {i: np.where(move == 0, 0, call.args[i]) for i, move in moves.items()}
        noise = size + math.hypot(*(_norm(adjoints[i], moving[i]) for i in moves))
        own = math.sqrt(sum(map(dot, seeds, seeds))) * max(map(rms, moves.values()))
        floor = max(_NEGLIGIBLE * min(own, check.slope), _ROUNDING * check.slope)

        def along(moves: _Moves) -> tuple[Line, float]:
            """The function, weighted by the cotangents, and the slope that the rule claims."""

            def at(t: float) -> float:
                moved = (x + t * moves[i] if i in moves else x for i, x in enumerate(call.args))
                return sum(map(_dot, seeds, map(np.subtract, self._value(*moved), centre)))

            claimed = sum(_dot(move, adjoints[i]) for i, move in moves.items())
            return Line(at, 0.0, self._epsilon, self._epsilon * noise), claimed

        def disproof(chosen: Sequence[int]) -> tuple[float, float] | None:
            """The step that shows the derivative by these operands to be wrong, and by how much."""
            line, claimed = along({i: moves[i] for i in chosen})
            scale = math.hypot(*(_norm(moves[i], adjoints[i]) for i in chosen))
            stretch = max(self._stretch(call.args[i], moves[i]) for i in chosen)
            if not stretch or not math.isfinite(claimed):  # a NaN is `find_nan`'s to place
                return None
            powers = range(2, round(-0.6 * math.log2(self._epsilon)), 2)
            steps = [2.0**-n / stretch for n in sorted(powers, key=lambda n: abs(n - 18))]
            found = judge(line, claimed, max(scale, floor), check.tolerance, steps)
            least = abs(found.numeric - claimed) - found.uncertainty
            unit = max(abs(found.numeric), scale, floor) or 1.0
            return (found.step, least / unit) if found.status == "wrong" else None

        @np.errstate(invalid="ignore", over="ignore")
        def culprits(step: float) -> list[Culprit]:
            """The rule, or the rules inside it that it relies on."""
            if inner := self._inner_culprits(call, after):
                return inner
            wrong = {i: moves[i] for i in moves if len(moves) > 1 and disproof([i])} or moves

            def slopes(direction: _Moves, step: float) -> tuple[float, float]:
                line, claimed = along(direction)
                return claimed, (line.at(step) - line.at(-step)) / (2 * step)

            evened = {i: self._evened(call.args[i], move) for i, move in wrong.items()}
            size = _by_entry(slopes, evened, step) or self._estimated(slopes, evened, step)
            return [self._culprit(", ".join(map(self._argument, wrong)), size)]

        gap = math.hypot(*map(_norm, seeds, map(np.subtract, results, centre)))
        if gap > max(check.tolerance, 100 * self._epsilon) * size + check.tolerance * floor:
            error = gap / size if size else 1.0
            return _Miss(error, lambda: [self._culprit("", _Size(error))])
        shown = disproof([*moves])
        return _Miss(shown[1], lambda: culprits(shown[0])) if shown else None

    def _stretch(self, operand: np.ndarray, move: np.ndarray) -> float:
        """The move's size over the operand's, without entries that hardly move, as a mask's."""
        free = np.abs(move) * self._check.step > 100 * self._epsilon * np.abs(operand)
        if free.any():
            operand, move = np.asarray(operand)[free], move[free]
        return rms(move) / (rms(operand) or 1)

    def _evened(self, operand: np.ndarray, move: np.ndarray) -> np.ndarray:
        """Of one length in all entries that move, except those so small that it might harm them."""
        harmless = np.maximum(np.abs(move), 100 * self._stretch(operand, move) * np.abs(operand))
        return np.sign(move) * np.fmin(rms(move), harmless)

    def _estimated(self, slopes: _Slopes, moves: _Moves, step: float) -> _Size:
        """The moves lead uphill. Without random signs, that slope would drown a local error."""
        measured: list[tuple[float, float]] = []
        for count in _DIRECTIONS:
            both = (slopes(jax.tree.map(self._flipped, moves), step) for _ in range(count))
            measured += [each for each in both if math.isfinite(each[1])]
            size = _compared(*np.array(measured or [slopes(moves, step)]).T)
            if size.factor is not None:
                return size
        return size._replace(estimated=True)

    def _flipped(self, move: np.ndarray) -> np.ndarray:
        return np.where(self._check.rng.integers(2, size=move.shape, dtype=bool), move, -move)

    def _inner_culprits(self, call: Call, after: Call) -> list[Culprit]:
        """A solver's rule differentiates the function that it is given, with the rules in that."""
        if self._eqn.primitive.name not in RULES:
            return []
        body = self._traced(jaxpr_as_fun(body_of(self._eqn)))
        inside = Recording(body, Suspect.USER, Suspect.LIBRARY, forward=True)
        # It relies on an inner rule only if its own backward pass runs the line that calls that.
        lines = _lines(self._backward())
        inside.sites = [site for site in inside.sites if source.line_of(site.path) in lines]
        return [*self._check.culprits(inside, call.args, after.args, self._path)]

    def _backward(self) -> list[Any]:
        """The equations of the rule's backward pass."""
        return [*nested([e for e in self._derivative.closed.eqns if source.is_backward((e,))])]

    def _argument(self, position: int) -> str:
        params = self._eqn.params
        position -= params.get("num_consts", 0)
        if position < 0:
            return "a value that it closes over"
        known = [params["fwd_jaxpr_thunk"].debug_info] if "bwd" in params else []
        count = len(self._eqn.invars) - params.get("num_consts", 0)
        for info in (*definitions(self._eqn)[1:], *known):
            names = [*filter(None, info.arg_names or ())]
            if len(names) == count and source.is_users(info.func_filename or source.JAX):
                return str(names[position])
        return f"argument {position}"

    def _culprit(self, argument: str, size: _Size) -> Culprit:
        """Without an `argument`, it is the value that is wrong."""
        eqn, called = self._eqn, source.line_of(self._path)
        rule, function = definitions(eqn) or (None, None)
        forward = [*nested([eqn])][1:]
        name, defined = _users_function(function, forward) or (source.name_of(eqn), None)
        # A pullback that the forward pass saved has that pass's lines, and not the rule's.
        own = [each for each in self._backward() if not rule or called not in _lines([each])]
        rule_name, line = _users_function(rule, own) or ("", defined or called)
        what = f"a derivative with respect to {argument} that is off by {size}"
        if not argument:
            what = f"a value that differs from the function's by {size}"
            rule_name, line = "", defined or called
        names = [each for each in dict.fromkeys((name, rule_name)) if each.isidentifier()] or [name]
        place = ", ".join([*names[1:], f"at {line}"])
        text = f"The rule for {names[0]} ({place}) gives {what}."
        text += f" It is called at {called}." if called.file else ""
        return Culprit(names[0], *line, size.error, argument, text, size.estimated)


def _lines(eqns: Sequence[Any]) -> set[source.Line]:
    return {source.Line(f.file_name, f.line_num) for eqn in eqns for f in source.frames((eqn,))}


def _users_function(info: Any, eqns: Sequence[Any]) -> tuple[str, source.Line] | None:
    """The one that JAX names or, if that is a library's wrapper, the one that made `eqns`."""
    if info is not None and source.is_users(info.func_filename or source.JAX):
        return info.func_name, source.Line(info.func_filename, info.func_lineno)
    for eqn in eqns:
        for frame in reversed(source.frames((eqn,))):
            if source.is_users(frame.file_name):
                name = frame.function_name.rpartition(".")[2]
                return name, source.Line(frame.file_name, frame.function_start_line)
    return None


def _by_entry(slopes: _Slopes, moves: _Moves, step: float) -> _Size | None:
    """None if many entries move, or if a second step does not give the same differences."""
    if sum(map(np.count_nonzero, moves.values())) > _FEW_ENTRIES:
        return None
    rows = []
    for i, move in moves.items():
        for k in np.flatnonzero(move):
            alone = np.zeros_like(move)
            alone.flat[k] = move.flat[k]
            both = *slopes({i: alone}, step), slopes({i: alone}, step / 3)[1]
            rows.append(np.divide(both, move.flat[k]))
    claimed, true, again = np.reshape(rows, (-1, 3)).T
    is_steady = np.linalg.norm(true - again) < np.linalg.norm(claimed - true) / 1e4
    return _compared(claimed, true) if is_steady else None


def _compared(claimed: np.ndarray, true: np.ndarray) -> _Size:
    miss = np.linalg.norm(claimed - true)
    factor = claimed @ true / (true @ true) if true.any() else math.nan
    uniform = np.linalg.norm(claimed - factor * true) < miss / 100
    return _Size(float(miss / (np.linalg.norm(true) or miss)), factor if uniform else None)


def _dot(weights: np.ndarray, values: np.ndarray) -> float:
    """In which a weight of zero hides a value that is not finite."""
    plain = dot(weights, values)
    return plain if math.isfinite(plain) else dot(weights, np.where(weights == 0, 0, values))


def _norm(weights: np.ndarray, values: np.ndarray) -> float:
    return rms(weights * values) * math.sqrt(np.size(values))
