"""A function of named unconstrained parameters as a jaxpr, which either engine can evaluate."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from pullback.bayes.model.tracing.finite import Finite
from pullback.bayes.model.tracing.handlers import Marks
from pullback.bayes.model.tracing.sites import SiteInfo
from pullback.ir.build import Builder
from pullback.ir.graph import Node, Origin, Stage
from pullback.ir.lowering.hooks import guarding
from pullback.ir.lowering.index_checks import Wrap
from pullback.ir.lowering.jaxpr import lower_jaxpr
from pullback.ir.lowering.values import Shape, Tensor, Value
from pullback.ir.lowering.walk import Alter
from pullback.ir.passes import Passes

# value: a site's constrained value. jacobian, term: its parts of the log density.
# observed, inside: an observed site's data, and whether each event of them is in the support.
# mask: which terms of an observed site or a factor count, if it has a mask.
# invalid: named by a message. The arguments of a distribution that it is about, and NaN for others.
# departs: marks a latent site that NumPyro's own potential energy gets wrong.
# low, high: the ends of a discrete site's support, where the model computes them.
# table: a site's terms at each combination of the discrete values that they depend on.
# prior: the sum over the discrete sites of the latent sites' terms alone.
Kind = Literal[
    "value", "jacobian", "term", "observed", "inside", "mask", "invalid", "departs", "low", "high",
    "table", "prior",
]  # fmt: skip
Key = tuple[str, str]  # a `Kind`, or one that a replay has added, and a site
SUMMED = ("jacobian", "term", "prior")


@dataclass(frozen=True)
class Lowered:
    params: list[Node]
    outputs: dict[Key, Value]
    dead_code: list[Node]
    wraps: list[Wrap]


@dataclass(frozen=True, eq=False)
class Traced:
    """The inputs, of `shapes`, lie end to end in the flat vector, each in C order.

    With `finite` sites it is a joint density. The continuous inputs are then followed by those
    sites' values, and then by their own copies. If it `clamps`, no index is out of range.
    That of a model describes its `sites`, and `marks` says which a replay can give other values.
    """

    jaxpr: Any
    shapes: Mapping[str, Shape]
    positions: Mapping[Key, int]
    finite: Mapping[str, Finite] = field(default_factory=dict)
    clamps: bool = False
    sites: Mapping[str, SiteInfo] = field(default_factory=dict)
    marks: Marks = "none"

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def aval(self, key: Key) -> Any:
        return self.jaxpr.out_avals[self.positions[key]]

    def names(self, kind: Kind) -> list[str]:
        """The sites that have an output of this kind, in the model's order."""
        return [name for own, name in self.positions if own == kind]

    def split(self, x: Any) -> dict[str, Any]:
        """Flat vectors, along the last axis of a NumPy or JAX array, by site."""
        return {
            name: x[..., span].reshape(x.shape[:-1] + tuple(self.shapes[name]))
            for name, span in self._spans().items()
        }

    def join(self, pieces: Mapping[str, Any]) -> np.ndarray:
        """One flat vector from every site's piece."""
        return np.concatenate([np.ravel(pieces[name]) for name in self.shapes], dtype=np.float64)

    def _spans(self) -> dict[str, slice]:
        spans, start = {}, 0
        for name, shape in self.shapes.items():
            spans[name] = slice(start, start := start + math.prod(shape))
        return spans

    def inputs(self, f: Builder) -> list[Tensor]:
        inputs = []
        for name, span in self._spans().items():
            with f.at(Origin(name)):
                inputs.append(
                    Tensor(f.param(span.start, span.stop - span.start), self.shapes[name])
                )
        return inputs

    def lower(self, f: Builder, keys: Sequence[Key], alter: Alter | None = None) -> Lowered:
        inputs = self.inputs(f)
        wanted = {
            self.positions[kind, name]: Origin(
                name, Stage.CONSTRAIN if kind in ("value", "jacobian") else Stage.FORWARD
            )
            for kind, name in keys
        }
        found = lower_jaxpr(f, self.jaxpr, inputs, wanted, self.clamps, alter)
        outputs = {key: found.outputs[self.positions[key]] for key in keys}
        params = [tensor.node for tensor in inputs if tensor.node.size]
        return Lowered(params, outputs, found.dead_code, found.wraps)

    def is_constant(self, key: Key) -> bool:
        """Whether an output depends on the data alone."""
        (output,) = self.lower(Builder(Passes()), [key]).outputs.values()
        return isinstance(output, Tensor) and output.data is not None

    def by_jax(self, keys: Sequence[Key]) -> Callable[[Any], list[Any]]:
        """These outputs as a JAX function of the flat vector. Call it under `in_precision`."""

        def outputs(x: Any) -> list[Any]:
            with guarding():
                results = jaxpr_as_fun(self.jaxpr)(*self.split(x).values())
            return [results[self.positions[key]] for key in keys]

        return outputs

    def sum_by_jax(self, keys: Sequence[Key]) -> Callable[[Any], Any]:
        """The sum of the parts of the log density among `keys`, as `by_jax` gives them."""
        terms = self.by_jax([key for key in keys if key[0] in SUMMED])
        return lambda x: sum(map(jnp.sum, terms(x)), 0.0)


def trace(
    function: Callable[[dict[str, Any]], dict[Key, Any]], shapes: Mapping[str, Shape]
) -> Traced:
    """In JAX's present precision. The result owns its data: later changes do not reach it."""
    keys: list[Key] = []

    def flat(*params: Any) -> list[Any]:
        outputs = function(dict(zip(shapes, params, strict=True)))
        keys.extend(outputs)
        return list(outputs.values())

    real = jax.dtypes.canonicalize_dtype(float)
    closed = jax.make_jaxpr(flat)(*(jax.ShapeDtypeStruct(s, real) for s in shapes.values()))
    consts = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return Traced(ClosedJaxpr(closed.jaxpr, consts), shapes, {key: i for i, key in enumerate(keys)})
