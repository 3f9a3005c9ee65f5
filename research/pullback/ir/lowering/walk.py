"""Walk a jaxpr and apply each primitive's rule. An equation that has none is left to JAX."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.ref import AbstractRef

from pullback.errors import InputError
from pullback.ir.build import Builder
from pullback.ir.graph import Node, Origin
from pullback.ir.lowering import (  # noqa: F401 (importing a module registers its rules)
    arithmetic,
    complex_numbers,
    control,
    convolution,
    custom_rules,
    fallback,
    functions,
    guards,
    high_level,
    indexing,
    integers,
    linear_algebra,
    movement,
    reductions,
    signs,
    sorting,
    while_loop,
)
from pullback.ir.lowering.index_checks import IndexChecks, IndexOutOfRange, Plant
from pullback.ir.lowering.rules import RULES, any_value, result_shape, understood
from pullback.ir.lowering.source import Traceback, at_line
from pullback.ir.lowering.values import (
    Opaque,
    Tensor,
    Unsupported,
    Value,
    fits,
    from_array,
    tensors_only,
)
from pullback.jaxprs.interpreter import opened
from pullback.native.resources import require_memory

MAX_ELEMENTS = 2**27
_BYTES_PER_ELEMENT = 48  # of an array while it is lowered, with its index maps and temporaries
SHAPE_ADVICE = "A column of shape (N, 1) against a flat vector of shape (N,) makes N x N elements."

# For a trial: given an equation and its operands, the operands to lower it on.
Alter = Callable[[Builder, Any, list[Value]], list[Value]]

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


def mutates(jaxpr: Any) -> bool:
    """Whether it makes a mutable array. The order of equations then matters, so JAX runs it all."""
    return any(isinstance(var.aval, AbstractRef) for eqn in jaxpr.eqns for var in eqn.outvars)


def _check_size(shape: tuple[int, ...], origin: Origin) -> None:
    """Before the array is made."""
    if (size := math.prod(shape)) > 2**18:
        what = f"site {origin.site!r} needs an array of shape {shape}{at_line(origin)}"
        if size > MAX_ELEMENTS:
            raise InputError(f"{what}, and the limit is {MAX_ELEMENTS:,} elements. {SHAPE_ADVICE}")
        require_memory(size * _BYTES_PER_ELEMENT, f"{what}, which", SHAPE_ADVICE)


class Scope:
    """The values of one jaxpr's variables. A constant is converted when it is first read."""

    def __init__(self, f: Builder, closed: Any, args: Sequence[Value]) -> None:
        self._f, self.jaxpr = f, opened(closed)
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


class Walk:
    """One lowering. If it `clamps`, no index is refused. With `alter` or `plant` it is a trial."""

    def __init__(
        self, f: Builder, clamps: bool, alter: Alter | None = None, plant: Plant | None = None
    ) -> None:
        self.f, self._alter, self.plant = f, alter, plant
        self.indices = IndexChecks(f, clamps)
        self.decompositions: list[Origin] = []  # those whose signs may not be JAX's
        self._loop_length = 0.0  # of the innermost native loop
        self._in_rule = False  # a derivative rule is not differentiated again
        self._live = f.const(1.0)  # false in a branch that is not taken
        self._rules = custom_rules.CustomRules(f, self._call_in_rule)
        self._proofs = guards.Proofs()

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

    def call(self, closed: Any, args: Sequence[Value], length: float = 0) -> list[Value]:
        scope, outer = Scope(self.f, closed, args), self._loop_length
        if mutates(scope.jaxpr):
            raise Unsupported
        self._loop_length = length or outer
        try:
            for eqn in scope.jaxpr.eqns:
                self.equation(eqn, scope)
        finally:
            self._loop_length = outer
        return [scope.read(var) for var in scope.jaxpr.outvars]

    def equation(self, eqn: Any, scope: Scope) -> list[Value]:
        name, around = eqn.primitive.name, self.f.origin
        origin = Origin(around.site, around.stage, name, Traceback(eqn, around.source))
        for var in eqn.outvars:
            _check_size(getattr(var.aval, "shape", ()), origin)
        if name in signs.DECOMPOSITIONS:
            self.decompositions.append(origin)
        with self.f.at(origin):
            args = [scope.read(var) for var in eqn.invars]
            args = self._alter(self.f, eqn, args) if self._alter else args
            try:
                self.indices.equation(eqn, args, self._live, bool(self._loop_length), self._in_rule)
                values = self._apply(eqn, name, args)
            except IndexOutOfRange:
                values = [self.indices.mistakes[-1]] * len(eqn.outvars)
            values = self.plant.into(self.f, eqn, args, values) if self.plant else values
        scope.values.update(zip(eqn.outvars, values, strict=True))
        return values

    def _apply(self, eqn: Any, name: str, args: list[Value]) -> list[Value]:
        earlier = len(self.indices.mistakes)
        try:
            values = self._natively(eqn, name, args)
        except Unsupported as reason:
            values = [*filter(is_mistake, reason.args), Opaque(name)][:1] * len(eqn.outvars)
        missing = {i: x for i, x in enumerate(values) if isinstance(x, Opaque) and not x.error}
        if not missing:
            return values
        for mistake in self.indices.mistakes[earlier:]:  # JAX would run the body that holds it
            return [mistake if i in missing else value for i, value in enumerate(values)]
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
        if name == "jit" and _draws_in_float32(eqn):
            raise Unsupported  # in float64 the last digits would not be those of the script
        if name == "cond":
            return control.cond(f, self._call_if, eqn, *args)
        if name == "scan":
            return control.scan(f, self.call, eqn, args, self._loop_length, self.indices.close_loop)
        if name == "while":
            if self._live.number and fallback.as_arrays(eqn, args) is not None:
                raise Unsupported  # XLA is quicker than folding in NumPy
            call = functools.partial(self.call, length=math.inf)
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
        if name == "le" and self._proofs.always_holds(eqn, *(x.node for x in tensors)):
            shape = result_shape(eqn)
            return [Tensor(self.f.broadcast(self.f.const(1.0), math.prod(shape)), shape)]
        result = RULES[name].lower(self.f, eqn, *tensors)
        results = result if isinstance(result, list) else [result]
        return [
            integers.as_its_type(self.f, eqn, tensors, tensor, var.aval.dtype)
            if var.aval.dtype.kind in "iu"
            else Tensor(tensor.node, tensor.shape)
            for tensor, var in zip(results, eqn.outvars, strict=True)
        ]


def _type(var: Any) -> Any:
    return getattr(var.aval, "dtype", np.dtype(bool))  # a token has none


def _draws_in_float32(eqn: Any) -> bool:
    keyed = any(jax.dtypes.issubdtype(_type(var), jax.dtypes.prng_key) for var in eqn.invars)
    return keyed and any(_type(var) == np.float32 for var in eqn.outvars)


def is_mistake(value: Value) -> bool:
    return isinstance(value, Opaque) and bool(value.error)
