"""A jaxpr made over in float64, with the decisions on data that the caller's precision gives.

A decision turns real numbers into truth values or whole numbers: `y >= 0.7`, `floor(t / 0.1)`. At
a tie it depends on rounding, so each value that one reads is computed a second time, as in the
caller's script: by XLA in float32 or, inside a loop, rounded after every operation. Only decisions
see that twin, so the arithmetic keeps its digits.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.extend.source_info_util import user_context

from pullback.bayes.model.tracing.authors import Author, author_of
from pullback.bayes.model.tracing.constants import Ties
from pullback.jaxprs.interpreter import (
    CALLS,
    CONTROL,
    RULES,
    bind,
    loop_operands,
    nested,
    opened,
    with_some,
)
from pullback.jaxprs.widen import Widening, in_float32, wide
from pullback.native.precision import in_precision

_ROUNDINGS = ("floor", "ceil", "round", "sign", "rem")
# A loop might never end in float32, and a replay puts other values where a site's are named.
_NOT_BEFOREHAND = ("while", "call_hi_primitive", "name")
_NOISE = 1e-3  # a float64 number this much smaller than its twin is zero, up to rounding
_SAME = ()  # as a twin: the value depends on the data alone, and is its own


class _Value(NamedTuple):
    """`twin` is None for a real that depends on a real parameter, or on data too fine for float32.

    A whole number, such as a discrete site's value, is exact in any precision, and so like data.
    """

    wide: Any
    twin: Any = None

    @property
    def rounded(self) -> Any:
        return self.wide if isinstance(self.twin, tuple) else self.twin


@dataclass(eq=False)
class ModelWidening(Widening):
    """`x64` says whether the caller's JAX is 64-bit. Functions keep their derivative rules.

    With `everywhere`, as for float32 data, a distribution's test of its support is a decision too.
    `digits` gives a constant of the jaxpr in float64. `author` is that of the jaxpr being run.
    """

    x64: bool
    everywhere: bool = False
    digits: Callable[[Any], Any] = lambda constant: constant
    ties: Ties | None = None
    author: Author = Author.USER

    def __call__(self, closed: Any) -> Any:
        """Call it in float64. A jaxpr that would not change is returned as it is."""
        narrow = any(each.dtype != wide(each.dtype) for each in closed.out_avals)
        narrow = narrow or bool(self.ties) or any(map(self.opens, closed.jaxpr.eqns))
        if not narrow and not self.decides(closed.jaxpr, [False] * len(closed.in_avals)):
            return closed
        return self.retraced(closed)

    def decides(
        self,
        jaxpr: Any,
        is_data: Sequence[bool],
        outer: Author = Author.USER,
        by_user: bool = False,
    ) -> bool:
        """Whether it may hold a decision on data, given which of its inputs are data.

        With `by_user`, a decision counts only in the user's code or in what that calls.
        """
        flags = is_data if len(is_data) == len(jaxpr.invars) else [any(is_data)] * len(jaxpr.invars)
        varying = {var for var, flag in zip(jaxpr.invars, flags, strict=True) if not flag}
        varying = set(_inexact(varying))
        for eqn in jaxpr.eqns:
            reads = [isinstance(var, Literal) or var not in varying for var in eqn.invars]
            if self._decides(eqn, reads, outer, by_user):
                return True
            varying.update(() if all(reads) else _inexact(eqn.outvars))
        return False

    def _decides(
        self, eqn: Any, is_data: Sequence[bool], outer: Author, by_user: bool = False
    ) -> bool:
        name = eqn.primitive.name
        if name in CALLS + CONTROL:
            author, flags = author_of(eqn, outer), is_data[name == "cond" :]
            by_user = by_user and author is not Author.USER
            inner = jaxprs_in_params(eqn.params)
            return any(self.decides(each, flags, author, by_user) for each in inner)
        if bodies := _solver_bodies(eqn):
            # A solver's or a special function's own tests only keep it accurate.
            return any(self.decides(each, is_data, Author.ARRAYS, True) for each in bodies)
        whole = name in _ROUNDINGS or any(_kind(var) in "biu" for var in eqn.outvars)
        if not whole or not all(is_data) or name == "is_finite":
            return False
        if by_user and author_of(eqn, outer) is not Author.USER:
            return False
        if not any(_kind(var) == "f" and self._type(var) != np.float64 for var in eqn.invars):
            return False
        narrow = any(_kind(var) == "f" and var.aval.dtype != np.float64 for var in eqn.invars)
        return self.everywhere or narrow or author_of(eqn, outer) is not Author.NUMERICS

    def _type(self, var: Any) -> Any:
        """The type that a real variable has in the caller's script."""
        return np.float32 if var.aval.dtype == np.float64 and not self.x64 else var.aval.dtype

    def run(self, closed: Any, *args: Any) -> list[Any]:
        """With none of the inputs taken for data."""
        return self._wide(closed, self.author, [*map(_Value, args)])

    def _wide(self, closed: Any, author: Author, args: Sequence[_Value]) -> list[Any]:
        return [value.wide for value in self._run(closed, args, author, False)]

    def _run(self, closed: Any, args: Sequence[_Value], outer: Author, twins: bool) -> list[_Value]:
        """With `twins`, the results have theirs."""
        jaxpr = opened(closed)
        args = [*map(_whole_as_data, args, jaxpr.invars)]
        values = dict(zip(jaxpr.invars, args, strict=True))
        constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        wanted = self._wanted(jaxpr, args, outer, twins)

        def read(atom: Any, twin: bool) -> _Value:
            if isinstance(atom, Literal):
                return self._constant(atom.val, atom, twin)
            if atom not in values:
                values[atom] = self._constant(constants[atom], atom, atom in wanted)
            return values[atom]

        for eqn in jaxpr.eqns:
            reads, gives = eqn in wanted, not wanted.isdisjoint(eqn.outvars)
            operands = [read(atom, reads) for atom in eqn.invars]
            with user_context(eqn.source_info.traceback, name_stack=eqn.source_info.name_stack):
                results = self._equation(eqn, operands, outer, gives)
            values.update(zip(eqn.outvars, map(_whole_as_data, results, eqn.outvars), strict=True))
        return [read(atom, twins) for atom in jaxpr.outvars]

    def _wanted(self, jaxpr: Any, args: Sequence[_Value], outer: Author, twins: bool) -> set[Any]:
        """The variables whose twins are read, and the equations that read them."""
        varying = {var for var, arg in zip(jaxpr.invars, args, strict=True) if arg.twin is None}
        wanted = {var for var in jaxpr.outvars if twins and not isinstance(var, Literal)}
        for eqn in jaxpr.eqns:
            reads = [isinstance(var, Literal) or var not in varying for var in eqn.invars]
            varying.update(
                () if all(reads) or eqn.primitive.name in CALLS + CONTROL else _inexact(eqn.outvars)
            )
            wanted.update([eqn] if self._decides(eqn, reads, outer) else ())
        for eqn in reversed(jaxpr.eqns):
            if eqn in wanted or not wanted.isdisjoint(set(eqn.outvars) - varying):
                wanted |= {eqn, *(var for var in eqn.invars if not isinstance(var, Literal))}
        return wanted

    def _constant(self, constant: Any, var: Any, twin: bool) -> _Value:
        if _kind(var) not in "fc":
            plain = isinstance(constant, int)  # which would lose its type
            return _Value(np.asarray(constant, var.aval.dtype) if plain else constant, _SAME)
        known = constant if var.aval.dtype == wide(var.aval.dtype) else self.digits(constant)
        exact = np.asarray(known, wide(var.aval.dtype))
        if self.ties and _kind(var) == "f":
            exact = self.ties(exact)
        if not twin or _kind(var) == "c":
            return _Value(exact, _SAME)
        with np.errstate(over="ignore"):
            rounded = exact.astype(self._type(var)).astype(np.float64)
        return _Value(exact, rounded if resolves(rounded, exact) else None)

    def _equation(self, eqn: Any, args: list[_Value], outer: Author, twins: bool) -> list[_Value]:
        name, is_data = eqn.primitive.name, [arg.twin is not None for arg in args]
        decides, draws = self._decides(eqn, is_data, outer), all(is_data) and _reads_key(eqn)
        if decides and _solver_bodies(eqn):
            return self._solved(eqn, args, author_of(eqn, outer))
        opens = name in CALLS + CONTROL and not draws and (decides or twins or self.opens(eqn))
        known = self._by_xla(eqn, args) if twins or (decides and opens) else None
        if opens and (rebuilt := self._rebuilt(eqn, args, author_of(eqn, outer), twins)):
            return [*map(_with_known_twin, rebuilt, known)] if known else rebuilt
        apply = functools.partial(self._apply, eqn, outer)
        if not all(is_data):
            return [*map(_Value, apply([arg.wide for arg in args]))]
        if not decides and not twins:
            return [_Value(x, _SAME) for x in self._cast(eqn, apply([arg.wide for arg in args]))]
        exacts = self._cast(eqn, apply([arg.wide for arg in args]))
        narrow = known or self._emulated(eqn, outer, [arg.rounded for arg in args])
        results = []
        for var, exact, twin in zip(eqn.outvars, exacts, narrow, strict=True):
            if _kind(var) != "f":
                results.append(_Value(twin if decides or known else exact, _SAME))
            elif decides and name == "rem":
                results.append(_Value(_on_the_side_of(twin, exact, args), twin))
            else:
                twin = _rounded(twin, self._type(var))
                value = _Value(twin if decides and name in _ROUNDINGS else exact, twin)
                results.append(_with_known_twin(value, twin) if known else value)
        return results

    def _by_xla(self, eqn: Any, args: list[_Value]) -> list[np.ndarray] | None:
        """The results in a float32 script, if the operands are known before the model runs."""
        operands = [arg.rounded for arg in args]
        if self.x64 or any(x is None or isinstance(x, jax.core.Tracer) for x in operands):
            return None
        if any(_kind(var) not in "fiub" for var in (*eqn.invars, *eqn.outvars)):
            return None
        if any(each.primitive.name in _NOT_BEFOREHAND for each in nested([eqn])):
            return None
        results = zip(in_float32(eqn, operands), eqn.outvars, strict=True)
        return [np.asarray(x).astype(wide(var.aval.dtype)) for x, var in results]

    def _emulated(self, eqn: Any, outer: Author, args: list[Any]) -> list[Any]:
        """In a compiled body, XLA multiplies by the reciprocal of a constant divisor."""
        divisor = eqn.invars[-1] if eqn.primitive.name == "div" else None
        if isinstance(divisor, Literal) and _kind(divisor) == "f":
            return [args[0] * _rounded(1 / args[1], self._type(divisor))]
        return self._apply(eqn, outer, args)

    def _cast(self, eqn: Any, results: list[Any]) -> list[Any]:
        """Data that the model itself casts to a shorter type are rounded."""
        if eqn.primitive.name != "convert_element_type":
            return results
        (source,), (target,) = eqn.invars, eqn.outvars
        shorter = target.aval.dtype.itemsize < source.aval.dtype.itemsize
        if _kind(source) == _kind(target) == "f" and shorter and not source.aval.weak_type:
            return [_rounded(results[0], target.aval.dtype)]
        return results

    def keeps_its_types(self, eqn: Any) -> bool:
        return _reads_key(eqn) or super().keeps_its_types(eqn)

    def _apply(self, eqn: Any, outer: Author, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in RULES and self.opens(eqn):
            return self._with_rule(eqn, author_of(eqn, outer), False)(*map(_Value, args))
        return replace(self, author=outer).equation(eqn, args)

    def _rebuilt(self, eqn: Any, args: list[_Value], author: Author, twins: bool) -> Any:
        """A call or control flow through which twins pass, or None if JAX cannot write it."""
        name, params = eqn.primitive.name, eqn.params

        def runs(closed: Any, twins: bool = True) -> Callable[..., list[_Value]]:
            return lambda *values: self._run(closed, values, author, twins)

        if name in CALLS:
            function = runs(params.get("jaxpr") or params["call_jaxpr"], twins)
            function.__name__ = function.__qualname__ = params.get("name") or name
            return jax.jit(function)(*args)
        if name == "cond" and not params.get("branches_platforms"):
            return _cond([*map(runs, params["branches"])], args[0], args[1:])
        if name == "scan":
            return _scan(eqn, runs(params["jaxpr"]), args)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return _while(eqn, runs(params["cond_jaxpr"]), runs(params["body_jaxpr"]), args)
        return None

    def _solved(self, eqn: Any, args: list[_Value], author: Author) -> list[_Value]:
        """The results of a solver, whose body is given the twins of its operands."""
        if eqn.primitive.name != "custom_linear_solve":
            results = self._with_rule(eqn, author, True)(*args)
        else:
            results = _linear_solve(eqn, lambda closed, *a: self._wide(closed, author, a), args)
        is_data = all(arg.twin is not None for arg in args)
        return [
            _Value(x, _rounded(x, self._type(var)) if is_data and _kind(var) == "f" else None)
            for x, var in zip(results, eqn.outvars, strict=True)
        ]

    def _with_rule(self, eqn: Any, author: Author, twins: bool) -> Callable[..., list[Any]]:
        """The function and its derivative rule, each traced as it was written and then widened.

        It takes a `_Value` for each operand. With `twins`, the backward pass is given them too.
        """
        avals = [var.aval for var in eqn.invars]
        real = [i for i, var in enumerate(eqn.invars) if _kind(var) in "fc"]
        real = [i for i in real if i >= eqn.params.get("num_consts", 0)]

        def traced(narrow: Callable[..., Any], *shapes: Any) -> tuple[Any, Any]:
            with in_precision(self.traced_x64):
                return jax.make_jaxpr(narrow, return_shape=True)(*shapes)

        if (body := eqn.params.get("call_jaxpr")) is None:
            body = traced(lambda *a: eqn.primitive.to_lojax(*a, **eqn.params), *avals)[0]

        def function(*args: _Value) -> list[Any]:
            return self._wide(body, author, args)

        def of_real(args: Sequence[Any]) -> tuple[Callable[..., list[Any]], list[Any]]:
            return with_some(lambda *a: bind(eqn, a), args, real), [args[i] for i in real]

        function.__name__ = function.__qualname__ = opened(body).debug_info.func_name
        if eqn.primitive.name != "custom_vjp_call":

            def jvp(args: Sequence[_Value], tangents: Sequence[_Value]) -> Any:
                closed, _ = traced(
                    lambda a, t: jax.jvp(*of_real(a), t), avals, [avals[i] for i in real]
                )
                found = self._wide(closed, author, [*args, *(_Value(tangents[i][0]) for i in real)])
                return found[: len(eqn.outvars)], found[len(eqn.outvars) :]

            forward = jax.custom_jvp(function)
            forward.defjvp(jvp)
            return forward

        @functools.cache
        def halves() -> tuple[Any, Any]:
            first, (results, rest) = traced(
                lambda *a: jax.vjp(of_real(a)[0], *of_real(a)[1]), *avals
            )
            seeds = [jax.typeof(each).to_tangent_aval() for each in results]
            return first, traced(lambda pull_back, seeds: pull_back(seeds), rest, seeds)[0]

        def with_residuals(*args: _Value) -> tuple[list[Any], list[_Value]]:
            found, count = self._run(halves()[0], args, author, twins), len(eqn.outvars)
            rest = [value if twins else _Value(value.wide) for value in found[count:]]
            return [value.wide for value in found[:count]], rest

        def backward(rest: list[_Value], seeds: list[Any]) -> tuple[Any, ...]:
            found = self._wide(halves()[1], author, [*rest, *map(_Value, seeds)])
            adjoints = dict(zip(real, map(_Value, found), strict=True))
            return tuple(map(adjoints.get, range(len(avals))))

        reverse = jax.custom_vjp(function)
        reverse.defvjp(with_residuals, backward)
        return reverse


def _solver_bodies(eqn: Any) -> list[Any]:
    """The jaxprs of a solver, or of any other function that has a derivative rule."""
    if eqn.primitive.name == "call_hi_primitive":  # as `custom_root` is from JAX 0.12
        return [*jaxprs_in_params(eqn.params["_prim"].params)]
    is_solver = eqn.primitive.name in (*RULES, "custom_linear_solve")
    return [*jaxprs_in_params(eqn.params)] if is_solver else []


def _inexact(variables: Iterable[Any]) -> list[Any]:
    return [var for var in variables if _kind(var) not in "biu"]


def _whole_as_data(value: _Value, var: Any) -> _Value:
    return _Value(value.wide, _SAME) if _kind(var) in "biu" else value


def _with_known_twin(value: _Value, twin: np.ndarray) -> _Value:
    """A number that is only rounding noise in the script keeps that noise.

    Otherwise `where(w > 1e-8, 1 / w, 0)` would let a zero through, having judged it by its twin.
    """
    if twin.dtype.kind != "f":
        return _Value(twin, _SAME)
    is_noise = np.isfinite(twin) & (jnp.abs(value.wide) < _NOISE * np.abs(twin))
    return _Value(jnp.where(is_noise, twin, value.wide), twin)


def _cond(branches: Sequence[Callable[..., Any]], which: _Value, args: Sequence[_Value]) -> Any:
    """A result keeps its twin if the data choose the branch, and each branch gives one."""
    shapes = [jax.eval_shape(branch, *args) for branch in branches]
    kept = [all(x.twin is not None for x in (which, *each)) for each in zip(*shapes, strict=True)]
    alike = [functools.partial(lambda b, *a: _with_twins(b(*a), kept), b) for b in branches]
    return jax.lax.switch(which.wide, alike, *args)


def _scan(eqn: Any, body: Callable[..., list[_Value]], args: list[_Value]) -> list[_Value]:
    fixed, starts, stacks = loop_operands(eqn, args)
    carried = len(starts)
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stacks)
    kept = _staying_data(lambda state, rows: body(*fixed, *state, *rows)[:carried], starts, rows)

    def step(state: list[_Value], rows: list[_Value]) -> tuple[list[_Value], list[_Value]]:
        results = body(*fixed, *state, *rows)
        return _with_twins(results[:carried], kept), results[carried:]

    length, reverse = eqn.params["length"], eqn.params["reverse"]
    finals, stacked = jax.lax.scan(step, _with_twins(starts, kept), stacks, length, reverse)
    return finals + stacked


def _while(
    eqn: Any, test_of: Callable[..., Any], body: Callable[..., Any], args: list[_Value]
) -> list[_Value]:
    first = eqn.params["cond_nconsts"]
    last = first + eqn.params["body_nconsts"]
    test = functools.partial(test_of, *args[:first])
    body = functools.partial(body, *args[first:last])
    kept = _staying_data(lambda state: body(*state), args[last:])
    starts = _with_twins(args[last:], kept)

    def exactly(state: list[_Value]) -> Any:
        return test_of(*(_Value(x.wide) for x in (*args[:first], *state)))[0].wide

    # A tie moves the end by one iteration. Beyond that, the loop waits for a tolerance that float32
    # cannot meet, so it ends as in float64.
    finals, _ = jax.lax.while_loop(
        lambda carry: test(*carry[0])[0].wide & carry[1],
        lambda carry: (_with_twins(body(*carry[0]), kept), exactly(carry[0])),
        (starts, np.True_),
    )
    ends_on_data = jax.eval_shape(test, *starts)[0].twin is not None
    return _with_twins(finals, [ends_on_data and each for each in kept])


def _linear_solve(eqn: Any, run: Callable[..., list[Any]], args: list[_Value]) -> list[Any]:
    """The operands are the constants of each of four jaxprs, and then the right-hand side."""
    jaxprs, rest, parts = eqn.params["jaxprs"], iter(args), {}
    for name, count in eqn.params["const_lengths"]._asdict().items():
        parts[name] = getattr(jaxprs, name), *itertools.islice(rest, count)
    right = [value.wide for value in rest]

    def solver(name: str) -> Callable[[Any, list[Any]], Any]:
        def solve(_: Any, vector: list[Any]) -> tuple[list[Any], list[Any]]:
            found = run(*parts[name], *map(_Value, vector))
            return found[: len(right)], found[len(right) :]

        return solve

    transposed = solver("transpose_solve") if jaxprs.transpose_solve else None
    solution, others = jax.lax.custom_linear_solve(
        lambda x: solver("matvec")(None, x)[0], right, solver("solve"), transposed, has_aux=True
    )
    return [*solution, *others]


def _staying_data(update: Callable[..., Any], starts: Sequence[_Value], *more: Any) -> list[bool]:
    """Which carries depend on the data alone in every pass."""
    kept = [start.twin is not None for start in starts]
    while any(kept):
        updated = jax.eval_shape(update, _with_twins(starts, kept), *more)
        still = [was and new.twin is not None for was, new in zip(kept, updated, strict=True)]
        if still == kept:
            break
        kept = still
    return kept


def _with_twins(values: Sequence[_Value], kept: Sequence[bool]) -> list[_Value]:
    """In one form, as a carry or the results of several branches must be."""

    def twin(value: _Value) -> Any:
        return value.rounded if jnp.issubdtype(value.wide.dtype, jnp.floating) else _SAME

    return [_Value(x.wide, twin(x) if keep else None) for x, keep in zip(values, kept, strict=True)]


def _on_the_side_of(twin: Any, remainder: Any, args: Sequence[_Value]) -> Any:
    """The float64 remainder of the caller's quotient, which at a tie may be one more or less."""
    divisor = args[1].wide
    turns = jnp.round((twin - remainder) / divisor)
    return jnp.where(jnp.abs(turns) == 1, remainder + turns * divisor, remainder)


def resolves(rounded: np.ndarray, exact: np.ndarray) -> bool:
    """Whether rounding leaves data apart, as it does not times since 1970 or tiny probabilities."""
    ordinary = np.abs(exact) < 2.0**53
    rounded, exact = rounded[ordinary], exact[ordinary]
    if not exact.size:
        return True
    error, spread = np.abs(rounded - exact).max(), np.ptp(exact) or np.inf
    return bool(error < min(0.5, 1e-4 * spread) and np.array_equal(rounded == 0, exact == 0))


def _rounded(x: Any, dtype: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(dtype).astype(np.float64)
    kind = jnp.finfo(dtype)
    return x if dtype == np.float64 else jax.lax.reduce_precision(x, kind.nexp, kind.nmant)


def _kind(var: Any) -> str:
    """NumPy's letter for the type, with bfloat16 as "f", and "?" for a key or a token."""
    dtype = getattr(var.aval, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return "?"
    return "f" if dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating) else dtype.kind


def _reads_key(eqn: Any) -> bool:
    types = (getattr(var.aval, "dtype", bool) for var in eqn.invars)
    return any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in types)
