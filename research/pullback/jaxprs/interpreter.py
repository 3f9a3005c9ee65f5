"""An interpreter of jaxprs with two hooks, and one that traces a jaxpr again with changes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.extend.source_info_util import current_name_stack, user_context

CALLS = ("jit", "remat2", "closed_call", "call", "eval_jaxpr")
CONTROL = ("scan", "while", "cond")
RULES = ("custom_jvp_call", "custom_vjp_call")

# An equation, after the calls, loops and branches that hold it.
Path = tuple[Any, ...]


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def opened(closed: Any) -> Any:
    """A jaxpr without its constants. Before JAX 0.12 there is a class for each."""
    return getattr(closed, "jaxpr", closed)


def body_of(eqn: Any) -> Any:
    """The jaxpr of a call, a loop, or a function with a derivative rule."""
    return next(eqn.params[k] for k in ("jaxpr", "call_jaxpr", "body_jaxpr") if k in eqn.params)


def scan_operands(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are the same in every iteration, and how many are carried."""
    if "ft_in" not in eqn.params:  # before JAX 0.12
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried = eqn.params["ft_in"].unpack()[:2]
    return len(fixed), len(carried)


def loop_operands(eqn: Any, args: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """What the body of a `scan` or `while` reads unchanged, carries, and takes a row of."""
    if eqn.primitive.name == "scan":
        first, (fixed, carried) = 0, scan_operands(eqn)
    else:
        first, fixed, carried = eqn.params["cond_nconsts"], eqn.params["body_nconsts"], len(args)
    rest = args[first + fixed :]
    return args[first : first + fixed], rest[:carried], rest[carried:]


def nested(eqns: Sequence[Any]) -> Iterator[Any]:
    """The equations, and all those inside them."""
    for eqn in eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from nested(inner.eqns)


def leading_to(jaxpr: Any, outputs: Sequence[Any]) -> Any:
    """The jaxpr with these outputs, the same inputs, and no equation that they do not need."""
    needed, kept = {var for var in outputs if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(var for var in eqn.invars if not isinstance(var, Literal))
            kept.append(eqn)
    names = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(eqns=kept[::-1], outvars=list(outputs), debug_info=names)


def is_real(array: Any) -> bool:
    """Whether an array, or an abstract value, holds floating-point numbers."""
    return bool(jnp.issubdtype(getattr(array, "dtype", int), jnp.floating))


class Interpreter:
    """Runs a jaxpr on values of any kind. Whatever it traces keeps its line and named scope.

    Attributes:
        path: The equation that is being run.
    """

    path: Path = ()

    def constant(self, value: Any, aval: Any) -> Any:
        return value

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        return bind(eqn, args)

    def run(self, closed: Any, *args: Any) -> list[Any]:
        jaxpr, outer = opened(closed), self.path
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self.constant(value, var.aval)

        def read(atom: Any) -> Any:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            self.path, source = (*outer, eqn), eqn.source_info
            scopes = current_name_stack() + source.name_stack
            with user_context(source.traceback, name_stack=scopes):
                results = self.equation(eqn, [*map(read, eqn.invars)])
            values.update(zip(eqn.outvars, results, strict=True))
        self.path = outer
        return [*map(read, jaxpr.outvars)]


class Retracer(Interpreter):
    """Traces a jaxpr again, and opens the calls, loops and branches that hold what it `changes`.

    A subclass rewrites those equations in `equation`, and passes the others on.
    """

    def changes(self, eqn: Any) -> bool:
        return True

    def dtype(self, dtype: Any) -> Any:
        """The type that takes the place of `dtype`."""
        return dtype

    def retraced(self, closed: Any) -> Any:
        def shape(aval: Any) -> Any:
            if not isinstance(aval, jax.core.ShapedArray):
                return aval
            return aval.update(dtype=self.dtype(aval.dtype), weak_type=False)

        shapes = [shape(var.aval) for var in opened(closed).invars]
        return jax.make_jaxpr(functools.partial(self.run, closed))(*shapes)

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if eqn.primitive.name not in CALLS + CONTROL or not self.opens(eqn):
            return bind(eqn, args)
        if eqn.primitive.name in CALLS:
            return self.run(body_of(eqn), *args)
        return self.rebound(eqn, args)

    def opens(self, eqn: Any) -> bool:
        return any(map(self.changes, nested([eqn])))

    def rebound(self, eqn: Any, args: list[Any]) -> list[Any]:
        """The same primitive, with the jaxprs and types among its parameters made over."""
        params = {key: self._parameter(value) for key, value in eqn.params.items()}
        return bind(eqn.replace(params=params), args)

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return self.retraced(value)
        if isinstance(value, Jaxpr):
            return self.retraced(value).jaxpr
        if isinstance(value, tuple) and any(isinstance(x, ClosedJaxpr) for x in value):
            parts = [self._parameter(part) for part in value]
            return value._make(parts) if hasattr(value, "_make") else tuple(parts)
        return self.dtype(value) if isinstance(value, np.dtype) else value


def with_some(function: Callable[..., Any], args: Sequence[Any], at: Sequence[int]) -> Any:
    """`function` of the arguments at the positions `at` alone, with the others as in `args`."""
    return lambda *given: function(
        *(dict(enumerate(args)) | dict(zip(at, given, strict=True))).values()
    )
