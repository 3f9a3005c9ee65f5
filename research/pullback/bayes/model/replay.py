"""A traced model run again from its jaxpr, with other values at its sample statements.

The user's function is not called, so nothing that it reads can have changed since it was traced.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from numpyro.distributions import Distribution

from pullback.bayes.model.tracing.finite import own_copy
from pullback.bayes.model.tracing.marks import ARGUMENT, Mark
from pullback.bayes.model.tracing.model import failures_explained
from pullback.bayes.model.tracing.precision import Precision
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.ir.lowering.values import Shape
from pullback.jaxprs.interpreter import Interpreter, bind, loop_operands, nested

Inputs = Mapping[str, Any]
Found = dict[Key, Any]


@dataclasses.dataclass
class Statement:
    """One sample statement, as a replay meets it. Set `value` to go on with another.

    `arguments` are the traced parts of its distribution. `steps` has its position in each scan
    around it. What is put into `outputs` comes out of the replay, stacked over those scans.
    """

    site: str
    distribution: Distribution
    arguments: Sequence[Any]
    value: Any
    steps: tuple[Any, ...]
    outputs: Found

    @property
    def shape(self) -> Shape:
        """Data may have more axes than their distribution, or fewer."""
        return np.broadcast_shapes(self.value.shape, tuple(self.distribution.shape()))

    def part(self, array: Any) -> Any:
        """What belongs to this step, of an array that has the shape of the whole site."""
        return jnp.asarray(array)[self.steps] if self.steps else array

    def output(self, kind: str, value: Any) -> None:
        self.outputs[kind, self.site] = value


def replay(
    model: Traced,
    shapes: Mapping[str, Shape],
    visit: Callable[[Statement, Inputs], None],
    finish: Callable[[Found], Found] = dict,
) -> Traced:
    """The model as a function of inputs of these `shapes`, with each statement shown to `visit`.

    An input of the model's own is the one of its name, or else zero. The outputs are what `finish`
    makes of the model's own and those of the statements.
    """

    def function(inputs: dict[str, Any]) -> Found:
        given = {own_copy(name): inputs[name] for name in model.finite if name in inputs} | inputs
        # `at_values` gives a continuous site's name to its value, and then sets it at its mark.
        fitting = {name: x for name, x in given.items() if x.shape == model.shapes.get(name)}
        own = [fitting.get(name, np.zeros(shape)) for name, shape in model.shapes.items()]
        interpreter = _Replay(lambda statement: visit(statement, inputs))
        results = interpreter.run(model.jaxpr, *own)
        return finish(dict(zip(model.positions, results, strict=True)) | interpreter.outputs)

    with failures_explained():
        traced = Precision(x64=True).as_it_is(function, shapes)
    return dataclasses.replace(traced, sites=model.sites, marks=model.marks)


def at_values(
    model: Traced,
    look: Callable[[Statement], None] = lambda statement: None,
    observed: Sequence[str] = (),
) -> Traced:
    """The model as a function of the constrained values of its latent sites, and of some data.

    `look` is shown each statement with its new value, and may add outputs.
    """

    def visit(statement: Statement, inputs: Inputs) -> None:
        set_to_input(statement, model, inputs)
        look(statement)

    names = [*with_role(model.sites, "latent"), *observed]
    return replay(model, {name: model.sites[name].shape for name in names}, visit)


def set_to_input(statement: Statement, model: Traced, inputs: Inputs) -> None:
    """Give a statement the input of its name, if any. A summed-out site has taken it already."""
    if statement.site in inputs and statement.site not in model.finite:
        value = statement.part(inputs[statement.site])
        statement.value = value.astype(statement.value.dtype)


def inputs_read(traced: Traced) -> dict[Key, set[str]]:
    """For each output, the inputs that it is computed from. A scan's outputs read all of its."""
    jaxpr = traced.jaxpr.jaxpr
    reads = {var: {name} for var, name in zip(jaxpr.invars, traced.shapes, strict=True)}

    def of(variables: Sequence[Any]) -> set[str]:
        return set().union(*(reads.get(v, ()) for v in variables if isinstance(v, Var)))

    for equation in jaxpr.eqns:
        reads |= dict.fromkeys(equation.outvars, of(equation.invars))
    return {key: of([jaxpr.outvars[position]]) for key, position in traced.positions.items()}


class _Replay(Interpreter):
    """Runs one jaxpr. The body of a scan or a branch gets an interpreter of its own."""

    def __init__(self, visit: Callable[[Statement], None], steps: tuple[Any, ...] = ()) -> None:
        self._visit, self._steps = visit, steps
        self._arguments: list[Any] = []
        self._changed: dict[Mark, Any] = {}
        self.outputs: Found = {}

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in ("scan", "cond") and any(map(mark_of, nested([eqn]))):
            inside = self._scan if eqn.primitive.name == "scan" else self._cond
            results, outputs = inside(eqn, args)
            self.outputs |= outputs
            return list(results)
        if mark := mark_of(eqn):
            args = [self._value(mark, jnp.asarray(args[0]))]
        elif eqn.primitive.name == "name" and eqn.params["name"] == ARGUMENT:
            self._arguments.append(jnp.asarray(args[0]))
        return bind(eqn, args)

    def _value(self, mark: Mark, old: Any) -> Any:
        """Data that the model compares with something are marked twice, the second time rounded."""
        if mark not in self._changed:
            arguments, self._arguments = self._arguments, []
            statement = Statement(
                mark.site, mark(arguments), arguments, old, self._steps, self.outputs
            )
            self._visit(statement)
            # One datum that stands for many cannot give way to their replicates.
            changed = statement.value is not old and statement.value.size == old.size
            self._changed[mark] = statement.value if changed else None
        new = self._changed[mark]
        return old if new is None else new.reshape(old.shape).astype(old.dtype)

    def _inside(self, closed: Any, steps: tuple[Any, ...], *args: Any) -> tuple[list[Any], Found]:
        inner = _Replay(self._visit, steps)
        return inner.run(closed, *args), inner.outputs

    def _cond(self, eqn: Any, args: list[Any]) -> Any:
        branches = [functools.partial(self._inside, b, self._steps) for b in eqn.params["branches"]]
        return jax.lax.switch(args[0], branches, *args[1:])

    def _scan(self, eqn: Any, args: list[Any]) -> Any:
        fixed, starts, stacks = loop_operands(eqn, args)

        def step(state: list[Any], row: tuple[Any, list[Any]]) -> Any:
            steps = (*self._steps, row[0])
            results, outputs = self._inside(eqn.params["jaxpr"], steps, *fixed, *state, *row[1])
            return results[: len(state)], (results[len(state) :], outputs)

        length, reverse = eqn.params["length"], eqn.params["reverse"]
        finals, (stacked, outputs) = jax.lax.scan(
            step, starts, (np.arange(length), stacks), length, reverse
        )
        return finals + stacked, outputs


def mark_of(eqn: Any) -> Mark | None:
    name = eqn.params["name"] if eqn.primitive.name == "name" else None
    return name if isinstance(name, Mark) else None
