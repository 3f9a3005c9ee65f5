"""A model with its discrete sites summed out, and draws of those sites."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
from jax.extend.core import jaxpr_as_fun

from pullback.bayes.model.discrete.conditionals import (
    draw_states,
    generators,
    left_out,
    log_probability,
)
from pullback.bayes.model.discrete.contraction import Contraction
from pullback.bayes.model.discrete.duplicates import originals
from pullback.bayes.model.discrete.tables import Tables
from pullback.bayes.model.discrete.variables import Variables
from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.tracing.traced import Key, Traced, trace
from pullback.ir.build import Builder
from pullback.ir.lowering.values import Opaque, Tensor
from pullback.ir.passes import Passes
from pullback.native.precision import in_precision

_CHUNK_CELLS = 1 << 22  # of the conditionals that are held at a time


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
            self._factors, self._tables = tables.factors, trace(tables, self._shapes)
        self._joint = joint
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

        self.traced = self._trace(sums)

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

    def _trace(self, of_tables: Callable[[dict[str, Any]], dict[Key, Any]]) -> Traced:
        def outputs(params: dict[str, Any]) -> dict[Key, Any]:
            results = jaxpr_as_fun(self._tables.jaxpr)(*params.values())
            found = dict(zip(self._tables.positions, results, strict=True))
            return found | of_tables({name: found["table", name] for name in self._factors})

        with in_precision():
            return dataclasses.replace(trace(outputs, self._shapes), clamps=self._tables.clamps)

    @functools.cached_property
    def _conditionals(self) -> tuple[Outputs, list[Key]]:
        keys: list[Key] = [("table", f"step {i}") for i in range(len(self._whole.steps))]
        traced = self._trace(lambda t: dict(zip(keys, self._whole.conditionals(t), strict=True)))
        return Outputs(traced, keys), keys

    def drawn(self, x: np.ndarray) -> tuple[dict[str, np.ndarray], Callable[[Any], Any]]:
        """One draw of the sites at `x`, and its log probability as a JAX function of that point."""
        flat, variables = self.complete(x[None])[0].astype(np.int64), self._variables
        states, values = flat[-len(variables) :] - variables.lows, self._joint.split(flat)
        key: Key = ("term", "draw")
        traced = self._trace(
            lambda t: {key: log_probability(self._whole, self._whole.conditionals(t), states)}
        )
        return {name: values[name] for name in variables.sites}, traced.sum_by_jax([key])

    def terms(self, site: str) -> Traced:
        """Its output `("term", site)` is each observation's log probability given all others."""
        shape = self._joint.aval(("term", site)).shape
        # Each entry of the site's table needs a derivative of its own, so none is read for another.
        others = {name: each for name, each in self._originals.items() if name != site}
        factors, spread = self._spread(site)
        whole = Contraction(self._variables, self._factors | {site: factors}, others)

        def each(tables: dict[str, Any]) -> dict[Key, Any]:
            tables = tables | {site: spread(tables[site])}
            return {("term", site): left_out(whole, tables, site, math.prod(shape)).reshape(shape)}

        return self._trace(each)

    def complete(self, xs: np.ndarray) -> np.ndarray:
        """The joint's flat vectors: each row of `xs`, and a draw of the discrete sites given it."""
        (conditionals, keys), variables = self._conditionals, self._variables
        uniforms = np.array([rng.random(len(variables)) for rng in generators(xs)])
        cells = sum(math.prod(step.shape) * step.variables.size for step in self._whole.steps)
        states, chunk = np.zeros((len(xs), len(variables))), max(1, _CHUNK_CELLS // max(1, cells))
        for start in range(0, len(xs), chunk):
            logits = conditionals(xs[(rows := slice(start, start + chunk))])
            states[rows] = draw_states(self._whole, [logits[key] for key in keys], uniforms[rows])
        return np.hstack([xs, *[variables.lows + states] * 2])
