"""From a jaxpr to the nodes of the outputs that are wanted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxpr_as_fun

from pullback.ir.build import Builder
from pullback.ir.graph import Node, Origin, Stage
from pullback.ir.lowering import fallback, signs, trials
from pullback.ir.lowering.index_checks import Plant, Wrap
from pullback.ir.lowering.values import Tensor, Value
from pullback.ir.lowering.walk import Alter, Scope, Walk, is_mistake, mutates
from pullback.native.precision import in_precision

# In place of a read: both truth values, and numbers on either side of a model's thresholds.
_PLANTED = (0, 1, -(10**6), 10**6)


class Lowering(NamedTuple):
    outputs: dict[int, Value]
    dead_code: list[Node]  # if the passes keep it
    wraps: list[Wrap]


def lower_jaxpr(
    f: Builder,
    closed: Any,
    inputs: Sequence[Tensor],
    wanted: dict[int, Origin],
    clamps: bool = False,
    alter: Alter | None = None,
) -> Lowering:
    """The outputs at the positions `wanted`. If it `clamps`, no index is out of range.

    An equation takes the origin of the first wanted output that needs it.
    """
    if mutates(closed.jaxpr):
        with in_precision():
            closed = jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*closed.in_avals)
    size, remarks = sum(x.node.size for x in inputs), len(f.remarks)
    walk = Walk(f, clamps, alter)
    found = _lower(walk, closed, inputs, wanted)
    if walk.decompositions and not alter:
        trial = Walk(Builder(f.passes), clamps, signs.rounded_otherwise)
        others = _lower(trial, closed, inputs, wanted).outputs
        if trials.differing(found.outputs, others, size, signs.SHOWS):
            del f.remarks[remarks:]
            found = _lower(Walk(f, clamps), closed, inputs, wanted, jaxs_signs=True)
    for line, mistake in {} if alter else walk.indices.reads.items():
        # A read out of range is harmless if no output changes with the number that it gives.
        for number in _PLANTED:
            trial = Walk(Builder(f.passes), True, plant=Plant(line, number))
            others = _lower(trial, closed, inputs, wanted).outputs
            if reached := trials.differing(found.outputs, others, size, 1e-9, strict=True):
                found.outputs.update(dict.fromkeys(reached, mistake))
                return found
    if filled := walk.indices.filled:
        # A NaN that the model left in a term shows that the index was a mistake after all.
        for position, origin in wanted.items():
            if origin.stage is Stage.FORWARD and trials.always_nan(found.outputs[position], size):
                found.outputs[position] = filled
    return found


class _Planned(NamedTuple):
    eqn: Any
    origin: Origin
    last_read: set[Any]  # the variables that no later equation reads
    is_dead: bool


def _plan(jaxpr: Any, wanted: dict[int, Origin], keeps_dead_code: bool) -> list[_Planned]:
    origins, rank = list(wanted.values()), dict[Any, int]()
    for order, position in enumerate(wanted):
        if not isinstance(var := jaxpr.outvars[position], Literal):
            rank.setdefault(var, order)
    used, plan = {var for var in jaxpr.outvars if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        reads = [var for var in eqn.invars if not isinstance(var, Literal)]
        dead = used.isdisjoint(eqn.outvars)
        used.update(reads)
        users = [rank[var] for var in eqn.outvars if var in rank]
        if users or (dead and keeps_dead_code):
            order = min(users, default=len(origins) - 1)
            last_read = {var for var in reads if var not in rank}
            plan.append(_Planned(eqn, origins[order], last_read, not users))
            rank.update((var, min(order, rank.get(var, order))) for var in reads)
    return plan[::-1]


def _lower(
    walk: Walk,
    closed: Any,
    inputs: Sequence[Tensor],
    wanted: dict[int, Origin],
    jaxs_signs: bool = False,
) -> Lowering:
    """A decomposition of the data always has JAX's signs, and any other with `jaxs_signs`."""
    f, jaxpr, dead_code = walk.f, closed.jaxpr, []
    with in_precision():
        scope = Scope(f, closed, inputs)
        for eqn, origin, last_read, is_dead in _plan(jaxpr, wanted, not f.passes.dead_code):
            earlier = len(walk.decompositions)
            with f.at(origin):
                values = walk.equation(eqn, scope)
            if walk.decompositions[earlier:] and not (walk.plant or any(map(is_mistake, values))):
                args = [scope.read(var) for var in eqn.invars]
                if jaxs_signs or fallback.as_arrays(eqn, args) is not None:
                    read, inner = Scope(f, closed, inputs).read, walk.decompositions[earlier]
                    with f.at(inner):
                        values = signs.from_the_start_by_jax(f, jaxpr, eqn, read, inner.primitive)
                    scope.values.update(zip(eqn.outvars, values, strict=True))
                    del walk.decompositions[earlier:]
            dead_code += [x.node for x in values if is_dead and isinstance(x, Tensor)]
            scope.forget(last_read)
        outputs = {position: scope.read(jaxpr.outvars[position]) for position in wanted}
    return Lowering(outputs, dead_code, walk.indices.wraps)
