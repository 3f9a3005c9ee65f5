"""Walk a jaxpr and apply each primitive's rule. An equation that has none is left to JAX."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from jax.ref import AbstractRef

from pullback.errors import InputError
from pullback.ir.build import Builder
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Node, Origin, Stage
from pullback.ir.lowering import (  # noqa: F401 (importing a module registers its rules)
    arithmetic,
    complex_numbers,
    control,
    convolution,
    custom_rules,
    fallback,
    functions,
    high_level,
    indexing,
    integers,
    linear_algebra,
    movement,
    reductions,
    sorting,
    while_loop,
)
from pullback.ir.lowering.rules import RULES, any_value, understood
from pullback.ir.lowering.source import Traceback, at_line
from pullback.ir.lowering.values import (
    Filled,
    Opaque,
    Tensor,
    Unsupported,
    Value,
    fits,
    from_array,
    tensors_only,
    to_array,
)
from pullback.ir.operations.elementwise import IndexOutOfRange
from pullback.native.precision import in_precision

MAX_ELEMENTS = 2**27

_CALLS = {
    "jit": any_value(
        "jaxpr name inline keep_unused donated_invars in_shardings out_shardings in_layouts "
        "out_layouts ctx_mesh compiler_options_kvs"
    ),
    "remat2": any_value("jaxpr prevent_cse differentiated policy"),
    **dict.fromkeys(("closed_call", "call", "eval_jaxpr"), any_value("call_jaxpr jaxpr name")),
}
# The parameters that are understood, of the primitives that hold jaxprs.
_HIGHER_ORDER = {
    **_CALLS,
    **custom_rules.PARAMETERS,
    "cond": control.COND_PARAMETERS,
    "scan": control.SCAN_PARAMETERS,
    "while": while_loop.PARAMETERS,
}


def lower_jaxpr(
    f: Builder, closed: Any, inputs: Sequence[Tensor], wanted: dict[int, Origin]
) -> tuple[dict[int, Value], list[Node]]:
    """The outputs at the positions `wanted`, and the dead code if the passes keep it.

    An equation takes the origin of the first wanted output that needs it.
    """
    if _mutates(closed.jaxpr):
        with in_precision():
            closed = jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*closed.in_avals)
    jaxpr, origins = closed.jaxpr, list(wanted.values())
    rank: dict[Any, int] = {}
    for order, position in enumerate(wanted):
        if not isinstance(var := jaxpr.outvars[position], Literal):
            rank.setdefault(var, order)
    results, used = set(rank), {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    plan = []
    for eqn in reversed(jaxpr.eqns):
        reads = [var for var in eqn.invars if not isinstance(var, Literal)]
        dead = used.isdisjoint(eqn.outvars)
        used.update(reads)
        users = [rank[var] for var in eqn.outvars if var in rank]
        if users or (dead and not f.passes.dead_code):
            order = min(users, default=len(origins) - 1)
            plan.append((eqn, origins[order], {v for v in reads if v not in rank} - results, users))
            rank.update((var, min(order, rank.get(var, order))) for var in reads)

    walk, kept = _Walk(f), []
    with in_precision():
        scope = _Scope(f, closed, inputs)
        for eqn, origin, last_read, users in reversed(plan):
            with f.at(origin):
                values = walk.equation(eqn, scope)
            kept += [] if users else [value.node for value in values if isinstance(value, Tensor)]
            scope.forget(last_read)
        outputs = {position: scope.read(jaxpr.outvars[position]) for position in wanted}
    if walk.filled:
        size = sum(x.node.size for x in inputs)
        for position, origin in wanted.items():
            if origin.stage is Stage.FORWARD and _always_nan(outputs[position], size):
                outputs[position] = walk.filled
    return outputs, kept


def _mutates(jaxpr: Any) -> bool:
    """Whether it makes a mutable array. The order of equations then matters, so JAX runs it all."""
    return any(isinstance(var.aval, AbstractRef) for eqn in jaxpr.eqns for var in eqn.outvars)


def _always_nan(value: Value, input_size: int) -> bool:
    """Whether a model left a filled NaN in a term, so that the index was a mistake after all."""
    if not isinstance(value, Tensor) or value.data is not None:
        return False
    points = np.random.default_rng(0).uniform(-2, 2, (8, input_size))
    points[0] = np.abs(points[0])
    return all(np.isnan(evaluate([value.node], x)[value.node]).any() for x in points)


class _Scope:
    """The values of one jaxpr's variables. A constant is converted when it is first read."""

    def __init__(self, f: Builder, closed: Any, args: Sequence[Value]) -> None:
        self._f, self.jaxpr = f, getattr(closed, "jaxpr", closed)
        self._constants = dict(
            zip(self.jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
        )
        self.values: dict[Any, Value] = dict(zip(self.jaxpr.invars, args, strict=True))

    def read(self, atom: Any) -> Value:
        if isinstance(atom, Literal):
            return from_array(self._f, atom.val)
        if atom not in self.values:
            self.values[atom] = from_array(self._f, self._constants[atom])
        return self.values[atom]

    def forget(self, variables: set[Any]) -> None:
        for var in variables:
            del self.values[var]


class _Walk:
    def __init__(self, f: Builder) -> None:
        self.f = f
        self.filled: Opaque | None = None  # the first gather that put NaN for an index in the data
        self._passes = 0.0  # of the innermost native loop
        self._in_rule = False  # a derivative rule is not differentiated again
        self._live = f.const(1.0)  # false in a branch that is not taken
        self._rules = custom_rules.CustomRules(f, self._call_in_rule)

    def _call_in_rule(self, closed: Any, args: Sequence[Value]) -> list[Value]:
        outer, self._in_rule = self._in_rule, True
        try:
            return self.call(closed, args)
        finally:
            self._in_rule = outer

    def _call_if(self, closed: Any, args: Sequence[Value], needed: Node) -> list[Value]:
        outer, self._live = self._live, self.f("and", self._live, needed)
        try:
            return self.call(closed, args)
        finally:
            self._live = outer

    def call(self, closed: Any, args: Sequence[Value], passes: float = 0) -> list[Value]:
        scope, outer = _Scope(self.f, closed, args), self._passes
        if _mutates(scope.jaxpr):
            raise Unsupported
        self._passes = passes or outer
        try:
            for eqn in scope.jaxpr.eqns:
                self.equation(eqn, scope)
        finally:
            self._passes = outer
        return [scope.read(var) for var in scope.jaxpr.outvars]

    def equation(self, eqn: Any, scope: _Scope) -> list[Value]:
        name, around = eqn.primitive.name, self.f.origin
        origin = Origin(around.site, around.stage, name, Traceback(eqn, around.source))
        for var in eqn.outvars:
            if math.prod(shape := getattr(var.aval, "shape", ())) > MAX_ELEMENTS:
                raise InputError(
                    f"site {origin.site!r} needs an array of shape {shape}{at_line(origin)}, and "
                    f"the limit is {MAX_ELEMENTS:,} elements"
                )
        with self.f.at(origin):
            args = [scope.read(var) for var in eqn.invars]
            try:
                values = self._apply(eqn, name, args)
            except IndexOutOfRange as error:
                values = [Opaque(name, f"{error}{at_line(origin)}")] * len(eqn.outvars)
        scope.values.update(zip(eqn.outvars, values, strict=True))
        return values

    def _apply(self, eqn: Any, name: str, args: list[Value]) -> list[Value]:
        try:
            values = self._natively(eqn, name, args)
        except Unsupported as reason:
            values = [*filter(_is_mistake, reason.args), Opaque(name)][:1] * len(eqn.outvars)
        missing = {i: x for i, x in enumerate(values) if isinstance(x, Opaque) and not x.error}
        if not missing:
            return values
        inner = next((x.primitive for x in missing.values() if x.primitive != name), "")
        found = fallback.by_jax(self.f, eqn, args, self._live, inner)
        return [found[i] if i in missing else value for i, value in enumerate(values)]

    def _natively(self, eqn: Any, name: str, args: list[Value]) -> list[Value]:
        f = self.f
        if name == "platform_index":  # `control.cond` picks the branch without it
            return fallback.deferred(eqn, args, name)
        if name not in _HIGHER_ORDER or (name in RULES and understood(eqn, RULES[name].parameters)):
            if complex_numbers.involved(eqn):
                return complex_numbers.lower(f, eqn, args)
            if name not in RULES or not all(fits(var.aval) for var in eqn.outvars):
                raise Unsupported
            return self._by_rule(eqn, name, tensors_only(args))
        if not understood(eqn, _HIGHER_ORDER[name]):
            raise Unsupported
        if name == "cond":
            return control.cond(f, self._call_if, eqn, *args)
        if name == "scan":
            return control.scan(f, self.call, eqn, args, around=self._passes)
        if name == "while":
            if self._live.number and all(
                to_array(x, v.aval) is not None for x, v in zip(args, eqn.invars, strict=True)
            ):
                raise Unsupported  # XLA is quicker than folding in NumPy
            call = functools.partial(self.call, passes=math.inf)
            return while_loop.lower(f, call, eqn, args, self._live)
        if name == "custom_linear_solve":
            return self._rules.linear_solve(eqn, args, self.call)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if len(tensors) == len(args) and (known := functions.lower_known(f, eqn, tensors)):
            return [known, *fallback.deferred(eqn, args, name)[1:]]
        by_body = name in _CALLS or self._in_rule
        if by_body or functions.has_faithful_body(eqn) or self._rules.adds_nothing(eqn):
            return self.call(self._rules.body(eqn), args)
        return self._rules.function(eqn, args)

    def _by_rule(self, eqn: Any, name: str, tensors: list[Tensor]) -> list[Value]:
        if eqn.outvars and all(0 in var.aval.shape for var in eqn.outvars):
            return [from_array(self.f, np.empty(v.aval.shape, v.aval.dtype)) for v in eqn.outvars]
        if not understood(eqn, RULES[name].parameters):
            raise Unsupported
        result = RULES[name].lower(self.f, eqn, *tensors)
        if isinstance(result, Filled) and not self.filled:
            self.filled = Opaque(name, f"{result.error}{at_line(self.f.origin)}")
        results = result if isinstance(result, list) else [result]
        return [
            integers.as_its_type(self.f, eqn, tensors, tensor, var.aval.dtype)
            if var.aval.dtype.kind in "iu"
            else Tensor(tensor.node, tensor.shape)
            for tensor, var in zip(results, eqn.outvars, strict=True)
        ]


def _is_mistake(value: Value) -> bool:
    return isinstance(value, Opaque) and bool(value.error)
