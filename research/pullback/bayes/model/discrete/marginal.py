"""A model with its discrete sites summed out, and draws of those sites."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pullback.bayes.model.discrete.conditionals import (
    draw_states,
    generators,
    left_out,
    left_out_exactly,
    log_probability,
)
from pullback.bayes.model.discrete.contraction import Contraction
from pullback.bayes.model.discrete.duplicates import originals
from pullback.bayes.model.discrete.tables import Tables
from pullback.bayes.model.discrete.variables import Variables
from pullback.bayes.model.outputs import Outputs, Values, chunks
from pullback.bayes.model.replay import Inputs, Statement, inputs_read, replay, set_to_input
from pullback.bayes.model.tracing.traced import Key, Traced, trace
from pullback.errors import InputError
from pullback.ir.build import Builder
from pullback.ir.lowering.values import Opaque, Tensor
from pullback.ir.passes import Passes
from pullback.native.precision import in_precision

_LEFT_OUT = "left out:"  # an input that is no site: the number of an observation


class Marginal:
    """`traced` takes the continuous sites alone.

    It has those outputs of `joint` that depend on no discrete site, and one term for the rest.
    `pointwise` names the observed sites and factors in that term for which `terms` works.
    """

    def __init__(self, joint: Traced) -> None:
        self._variables = Variables(joint.finite)
        with in_precision():
            tables = Tables(joint, self._variables)
            self._shapes, self._spread = tables.continuous, tables.spread
            self._factors = tables.factors
            self._tables = dataclasses.replace(trace(tables, self._shapes), clamps=joint.clamps)
        self._joint, self._programs = joint, dict[tuple[str, bool], Outputs]()
        self.pointwise = [n for n in self._factors if n not in (*joint.shapes, *tables.taken_apart)]
        self._originals = self._find_originals()
        self._whole = self._contraction(self._factors)
        latent = [name for name in self._factors if name in joint.shapes]
        # A prior needs the sum only if it has a continuous site in it.
        prior = self._contraction(latent) if self._shapes.keys() & latent else None
        first, *others = joint.finite
        name = f"sum over {first}" + (f" and {len(others)} more" if others else "")

        def sums(tables: dict[str, Any]) -> dict[Key, Any]:
            found: dict[Key, Any] = {("term", name): self._whole(tables)}
            return found | ({("prior", name): prior(tables)} if prior else {})

        self.traced, self._sum = self._trace(sums), ("term", name)

    def of_values(self) -> "Marginal":
        """The same of constrained values, since one on a bound has no unconstrained value."""
        return Marginal(dataclasses.replace(_of_values(self._joint), clamps=self._tables.clamps))

    def points(self, values: Values, count: int) -> np.ndarray:
        """The flat vectors of `count` values of each input."""
        xs = np.empty((count, self.traced.size))
        for name, piece in self.traced.split(xs).items():
            piece[...] = values[name]
        return xs

    def draws(self, values: Values, count: int, rng: np.random.Generator | None = None) -> Values:
        """The discrete sites, drawn given each of `count` values of the inputs."""
        xs, sites = self.points(values, count), self._variables.sites
        sums = Outputs(self.traced, [self._sum]).at(values, count)[self._sum]
        for row in np.flatnonzero(~np.isfinite(sums)):
            raise InputError(
                f"The discrete sites {', '.join(map(repr, sites))} cannot be drawn given sample "
                f"{row}: summed over their values, the log density is {sums[row]}. Is an "
                "observation impossible there, or a sample outside its support?"
            )
        found = self._joint.split(self.complete(xs, rng))
        return {name: found[name].astype(int) for name in sites}

    def _contraction(self, sites: Collection[str]) -> Contraction:
        factors = {name: self._factors[name] for name in sites}
        return Contraction(self._variables, factors, self._originals)

    def _find_originals(self) -> dict[Hashable, np.ndarray]:
        keys: list[Key] = [("table", name) for name in self._factors]
        tables = self._tables.lower(Builder(Passes()), keys).outputs
        errors = [each.error for each in tables.values() if isinstance(each, Opaque) and each.error]
        if errors and not self._tables.clamps:
            # The data's own indices were checked in the joint density, so this one is computed.
            warnings.warn(
                f"at some values of the discrete sites, {errors[0]}. The nearest element is used, "
                "as in NumPyro, whose gradient then leaves that element out.",
                stacklevel=1,
            )
            self._tables = dataclasses.replace(self._tables, clamps=True)
            return self._find_originals()
        native = {
            name: table.node for (_, name), table in tables.items() if isinstance(table, Tensor)
        }
        return dict(zip(native, originals(list(native.values())), strict=True))

    def _trace(self, of_tables: Callable[..., dict[Key, Any]], *more: str) -> Traced:
        """`of_tables` is given the tables, and any `more` inputs, which are scalars."""

        def outputs(params: dict[str, Any]) -> dict[Key, Any]:
            results = jaxpr_as_fun(self._tables.jaxpr)(*(params[name] for name in self._shapes))
            found = dict(zip(self._tables.positions, results, strict=True))
            tables = {name: found["table", name] for name in self._factors}
            return found | of_tables(tables, *(params[name] for name in more))

        with in_precision():
            traced = trace(outputs, {**self._shapes, **dict.fromkeys(more, ())})
        return dataclasses.replace(traced, clamps=self._tables.clamps)

    def _logits(self, of_tables: Callable[..., list[Any]]) -> tuple[Outputs, list[Key]]:
        keys: list[Key] = [("table", f"step {i}") for i in range(len(self._whole.steps))]
        return Outputs(
            self._trace(lambda t: dict(zip(keys, of_tables(t), strict=True))), keys
        ), keys

    @functools.cached_property
    def _conditionals(self) -> tuple[Outputs, list[Key]]:
        return self._logits(self._whole.conditionals)

    def most_probable(self, xs: np.ndarray) -> np.ndarray:
        """As `complete`, with the discrete values that are together the most probable."""
        outputs, keys = self._logits(functools.partial(self._whole.conditionals, reduce=jnp.max))
        logits = map(outputs(xs).__getitem__, keys)
        best = [np.where(each == each.max(3, keepdims=True), 0.0, -np.inf) for each in logits]
        states = draw_states(self._whole, best, np.zeros((len(xs), len(self._variables))))
        return np.hstack([xs, *[self._variables.lows + states] * 2])

    def drawn(self, x: np.ndarray) -> tuple[dict[str, np.ndarray], Callable[[Any], Any]]:
        """One draw of the sites at `x`, and its log probability as a JAX function of that point."""
        flat, variables = self.complete(x[None])[0].astype(np.int64), self._variables
        states, values = flat[-len(variables) :] - variables.lows, self._joint.split(flat)
        key: Key = ("term", "draw")
        traced = self._trace(
            lambda t: {key: log_probability(self._whole, self._whole.conditionals(t), states)}
        )
        return {name: values[name] for name in variables.sites}, traced.sum_by_jax([key])

    def terms(self, site: str, xs: np.ndarray, elements: np.ndarray | None = None) -> np.ndarray:
        """At each row of `xs`, each observation's log probability given all the others.

        With `elements`, only those at these flat positions.
        """
        shape, key = self._joint.aval(("term", site)).shape, ("term", site)
        chosen = np.arange(math.prod(shape)) if elements is None else elements
        quick, terms = self._left_out(site, exactly=False), np.empty((len(xs), len(chosen)))
        for rows in chunks(len(xs), quick.cells):
            terms[rows] = quick(xs[rows])[key][:, chosen]
        doubtful = np.argwhere(np.isnan(terms))
        for span in chunks(len(doubtful), quick.cells):
            rows, columns = doubtful[span].T
            points = np.column_stack([xs[rows], chosen[columns]])
            terms[rows, columns] = self._left_out(site, exactly=True)(points)[key]
        terms[~np.isfinite(xs).all(axis=1)] = np.nan  # the interpreter skips such a point
        return terms.reshape(len(xs), *shape) if elements is None else terms

    def _left_out(self, site: str, exactly: bool) -> Outputs:
        """The program for all of a site's observations or, `exactly`, for the one it is given."""
        if (site, exactly) in self._programs:
            return self._programs[site, exactly]
        key, size = ("term", site), math.prod(self._joint.aval(("term", site)).shape)
        # Each entry of the site's table needs a derivative of its own, so none is read for another.
        others = {name: each for name, each in self._originals.items() if name != site}
        factors, spread = self._spread(site)
        whole = Contraction(self._variables, self._factors | {site: factors}, others)

        def terms(tables: dict[str, Any], number: Any = None) -> dict[Key, Any]:
            tables = tables | {site: spread(tables[site])}
            if number is None:
                return {key: left_out(whole, tables, site, size)}
            return {key: left_out_exactly(whole, tables, site, np.arange(float(size)) == number)}

        traced = self._trace(terms, _LEFT_OUT) if exactly else self._trace(terms)
        return self._programs.setdefault((site, exactly), Outputs(traced, [key]))

    def complete(self, xs: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """The joint's flat vectors: each row of `xs`, and a draw of the discrete sites given it.

        Without `rng`, the rows themselves seed the draws.
        """
        (conditionals, keys), variables = self._conditionals, self._variables
        rngs = [rng] * len(xs) if rng else generators(xs)
        uniforms = np.array([each.random(len(variables)) for each in rngs])
        cells = sum(math.prod(step.shape) * step.variables.size for step in self._whole.steps)
        states = np.zeros((len(xs), len(variables)))
        for rows in chunks(len(xs), cells):
            logits = conditionals(xs[rows])
            states[rows] = draw_states(self._whole, [logits[key] for key in keys], uniforms[rows])
        return np.hstack([xs, *[variables.lows + states] * 2])


def _of_values(joint: Traced) -> Traced:
    """The joint density of constrained values. They rule out states whose support lacks them."""
    reads = inputs_read(joint)
    continuous = [name for name in joint.shapes if name in joint.sites and name not in joint.finite]

    def visit(statement: Statement, inputs: Inputs) -> None:
        set_to_input(statement, joint, inputs)
        if statement.site in continuous and reads["value", statement.site] & joint.finite.keys():
            support = statement.distribution.support
            if any(isinstance(end, jax.core.Tracer) for end in jax.tree.leaves(support)):
                statement.output("inside", support(statement.value))

    def finish(outputs: dict[Key, Any]) -> dict[Key, Any]:
        for name in continuous:
            if (inside := outputs.pop(("inside", name), None)) is not None:
                term = outputs["term", name]
                outputs["term", name] = jnp.where(inside.reshape(term.shape), term, -np.inf)
        return {key: value for key, value in outputs.items() if key[0] != "jacobian"}

    shapes = {**joint.shapes, **{name: joint.sites[name].shape for name in continuous}}
    return dataclasses.replace(replay(joint, shapes, visit, finish), finite=joint.finite)
