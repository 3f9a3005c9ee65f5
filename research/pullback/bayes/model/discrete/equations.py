"""Parts of the joint density's jaxpr, run again with other values of the discrete sites."""

import functools
import math
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

Values = MutableMapping[Any, Any]
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type")


class Downstream:
    """The equations of a jaxpr that depend on some of its `inputs`."""

    def __init__(self, jaxpr: Any, inputs: Iterable[Any]) -> None:
        self._eqns, self._inputs = jaxpr.eqns, set(inputs)
        self._maker: dict[Any, int] = {}
        for position, eqn in enumerate(jaxpr.eqns):
            if any(map(self.__contains__, eqn.invars)):
                self._maker |= dict.fromkeys(eqn.outvars, position)

    def __contains__(self, atom: Any) -> bool:
        return not isinstance(atom, Literal) and (atom in self._maker or atom in self._inputs)

    def behind(self, var: Any) -> tuple[list[Any], set[Any]]:
        """The equations that lead from the inputs to `var`, and the inputs that they start at."""
        seen, waiting = {var}, [var]
        while waiting:
            if (position := self._maker.get(waiting.pop())) is not None:
                new = set(filter(self.__contains__, self._eqns[position].invars)) - seen
                seen |= new
                waiting += new
        positions = sorted({self._maker[each] for each in seen - self._inputs})
        return [self._eqns[position] for position in positions], seen & self._inputs

    def summands(self, atom: Any) -> list[tuple[Any, float]]:
        """Arrays and weights, with the sum of `atom` as their weighted sum."""
        found, waiting = [], [(atom, 1.0)]
        while waiting:
            atom, weight = waiting.pop()
            made = atom in self and atom in self._maker
            if made and (parts := list(_linear_parts(self._eqns[self._maker[atom]]))):
                waiting += [(part, weight * factor) for part, factor in parts]
            else:
                found.append((atom, weight))
        return found


def _linear_parts(eqn: Any) -> Iterator[tuple[Any, float]]:
    name, operands = eqn.primitive.name, eqn.invars
    if any(getattr(atom.aval, "dtype", None) != np.float64 for atom in (*operands, *eqn.outvars)):
        return
    size = math.prod(eqn.outvars[0].aval.shape) if eqn.outvars else 0
    repeats = [size / max(1, math.prod(atom.aval.shape)) for atom in operands]
    if name == "reduce_sum":
        yield operands[0], 1.0
    elif name in (*_MOVES, "add"):
        yield from zip(operands, repeats, strict=True)
    elif name in ("sub", "neg"):
        yield from zip(operands, [*repeats[:-1], -repeats[-1]], strict=True)
    elif name == "mul":
        for own, other in ((0, 1), (1, 0)):
            if isinstance(operands[other], Literal) and not operands[other].aval.shape:
                yield operands[own], repeats[own] * float(operands[other].val)
                return


def read(values: Values, atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def run(eqns: Sequence[Any], values: Values, names: Any) -> None:
    """Add the results of `eqns` to `values`. `names` is a jaxpr's debug information."""
    for eqn in eqns:
        values.update(zip(eqn.outvars, _apply(eqn, values, names), strict=True))


def _apply(eqn: Any, values: Values, names: Any) -> list[Any]:
    inputs = list(dict.fromkeys(atom for atom in eqn.invars if not isinstance(atom, Literal)))
    alone = Jaxpr([], inputs, eqn.outvars, [eqn], eqn.effects, names)
    return list(jaxpr_as_fun(ClosedJaxpr(alone, []))(*(values[var] for var in inputs)))


def run_with_exact_zeros(eqns: Sequence[Any], values: Values, names: Any) -> None:
    """As `run`, but a product with an integer that is 0 passes no gradient back.

    In `Poisson(z * rate)` at z = 0 the derivative by the product is infinite or NaN, and the chain
    rule would multiply that by 0.
    """
    whole: set[Any] = set()  # computed from integers and literals alone
    zeros: Values = {}  # 1.0 where a product has such a factor of zero

    for eqn in eqns:
        name, reads = eqn.primitive.name, [a for a in eqn.invars if not isinstance(a, Literal)]
        if name == "scan":
            eqn = eqn.replace(
                params={**eqn.params, "jaxpr": _with_exact_zeros(eqn.params["jaxpr"])}
            )
        run([eqn], values, names)
        if all(var in whole or _is_integral(var) for var in reads):
            whole.update(eqn.outvars)
        elif name in _MOVES and reads[0] in zeros:
            zeros[eqn.outvars[0]] = _apply(eqn, zeros, names)[0]
        elif name in ("mul", "div") and not _is_integral(result := eqn.outvars[0]):
            factors = [var for var in reads if name == "mul" or var is eqn.invars[0]]
            found = [values[var] == 0 for var in factors if var in whole]
            found += [zeros[var] != 0 for var in factors if var in zeros]
            if found:
                zero = jnp.broadcast_to(functools.reduce(jnp.logical_or, found), result.aval.shape)
                zeros[result] = zero.astype(result.aval.dtype)
                values[result] = jnp.where(zero, 0, values[result])


def _is_integral(var: Any) -> bool:
    return not jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _with_exact_zeros(closed: Any) -> Any:
    jaxpr = closed.jaxpr

    def body(*args: Any) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
        run_with_exact_zeros(jaxpr.eqns, values, jaxpr.debug_info.with_unknown_names())
        return [read(values, atom) for atom in jaxpr.outvars]

    return jax.make_jaxpr(body)(*closed.in_avals)
