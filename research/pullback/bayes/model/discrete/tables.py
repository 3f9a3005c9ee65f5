"""The joint density as factors: a table for each element of a term, over the variables it reads."""

import dataclasses
import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from pullback.bayes.model.discrete import equations
from pullback.bayes.model.discrete.dependence import Dependence
from pullback.bayes.model.discrete.duplicates import distinct, originals
from pullback.bayes.model.discrete.variables import (
    MAX_CELLS,
    NONE,
    Variables,
    colour,
    tidy,
    too_large,
    widened,
)
from pullback.bayes.model.tracing.checks import check_outputs
from pullback.bayes.model.tracing.finite import own_copy
from pullback.bayes.model.tracing.traced import SUMMED, Key, Traced, trace
from pullback.errors import Unsupported
from pullback.ir.build import Builder
from pullback.ir.graph import Origin
from pullback.ir.lowering.jaxpr import lower_jaxpr
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes

# Stands for log 0. A log-sum-exp of -inf alone has a NaN gradient, even where it has no weight.
IMPOSSIBLE = -1e100
WRITTEN_OUT = 4  # up to this many combinations are traced one by one, so that each is simplified
LARGE = 1 << 14  # cells of a table, from which it pays to look for equal factors before making it
_MAX_UNMERGED = 8 * MAX_CELLS  # XLA makes the whole table


@dataclass(frozen=True)
class Factors:
    """Tables that lie in one flat array.

    Factor i, with the variables `scopes[i]` at the states s, is at `starts[i] + strides[i] @ s`.
    A variable may stand in a scope twice, and factors may share a table.
    """

    scopes: np.ndarray
    starts: np.ndarray
    strides: np.ndarray


@dataclass(frozen=True)
class _Summand:
    """An array of the jaxpr whose elements, times `weight`, are added to the log density.

    With `kept`, only those elements are tabulated, and element i has the table of `kept[kinds[i]]`.
    """

    atom: Any
    weight: float
    scopes: np.ndarray  # numbers past the variables' own stand for the sites' own copies
    colours: np.ndarray
    sizes: list[int]  # of the table's leading axes, one for each colour
    kept: np.ndarray | None = None
    kinds: np.ndarray | None = None

    @property
    def columns(self) -> int:
        return len(self.scopes if self.kept is None else self.kept)

    @property
    def cells(self) -> int:
        return math.prod(self.sizes) * self.columns


class Tables:
    """Splits the joint's outputs: `free` ones read no variable, and terms that do are `factors`."""

    def __init__(self, joint: Traced, variables: Variables) -> None:
        self._joint, self._variables = joint, variables
        jaxpr, count = joint.jaxpr.jaxpr, len(variables)
        self.continuous = dict(list(joint.shapes.items())[: -2 * len(joint.finite)])
        self._inputs = dict(zip(joint.shapes, jaxpr.invars, strict=True))
        self._spans = variables.spans | {
            own_copy(name): slice(span.start + count, span.stop + count)
            for name, span in variables.spans.items()
        }
        self._lows, self._counts = np.tile(variables.lows, 2), np.tile(variables.counts, 2)
        self._downstream = equations.Downstream(jaxpr, map(self._inputs.get, self._spans))
        self._names = jaxpr.debug_info.with_unknown_names()
        self._dependence = Dependence(joint.size - 2 * count, self._lows, self._counts)
        self._outputs = {key: jaxpr.outvars[at] for key, at in joint.positions.items()}

        terms = {key: atom for key, atom in self._outputs.items() if key[0] in SUMMED}
        split = {key: self._downstream.summands(atom) for key, atom in terms.items()}
        scopes_of = self._analyse([atom for parts in split.values() for atom, _ in parts])
        for name, span in variables.spans.items():
            read = scopes_of(self._outputs["value", name])
            if read.size and not np.array_equal(read.ravel(), np.arange(count)[span]):
                raise Unsupported(f"a handler changes the value of the discrete site {name!r}")
        self.free = [key for key, atom in self._outputs.items() if not scopes_of(atom).shape[1]]
        self.taken_apart: set[str] = set()  # the sites whose factors are not their terms
        self._summands: dict[str, list[_Summand]] = {}
        for key in [key for key in terms if key not in self.free]:
            # A sum over a plate, as `to_event` and `factor` make, is taken apart again.
            widest = max(self._log_size(scopes_of(atom)) for atom, _ in split[key])
            narrower = widest < self._log_size(scopes_of(terms[key]))
            if narrower:
                self.taken_apart.add(key[1])
            for atom, weight in split[key] if narrower else [(terms[key], 1.0)]:
                summand = self._summand(key[1], atom, weight, scopes_of(atom))
                self._summands.setdefault(key[1], []).append(summand)
        self.factors = {name: self._factors(parts) for name, parts in self._summands.items()}

    def _analyse(self, summands: list[Any]) -> Callable[[Any], np.ndarray]:
        """A function that gives the scopes of an output or a summand."""
        # Loops stay as they were written, since `Dependence` can follow those.
        f, joint = Builder(Passes(in_place=False, scaled_products=False)), self._joint
        atoms = [*self._outputs.values(), *summands]
        names = [name for _, name in self._outputs] + [""] * len(summands)
        jaxpr = joint.jaxpr.jaxpr.replace(outvars=atoms, debug_info=self._names)
        closed, wanted = ClosedJaxpr(jaxpr, joint.jaxpr.consts), dict(enumerate(map(Origin, names)))
        values = lower_jaxpr(f, closed, joint.inputs(f), wanted).outputs
        check_outputs({key: values[at] for at, key in enumerate(self._outputs)})
        lowered = {atom: values[at] for at, atom in enumerate(atoms) if atom in self._downstream}
        found = self._dependence(v.node for v in lowered.values() if isinstance(v, Tensor))

        def scopes_of(atom: Any) -> np.ndarray:
            size = math.prod(atom.aval.shape)
            if atom not in self._downstream or not size:
                return np.empty((size, 0), int)
            if isinstance(value := lowered[atom], Tensor):
                return found.get(value.node, np.empty((size, 0), int))
            inputs = self._downstream.behind(atom)[1]
            spans = [span for name, span in self._spans.items() if self._inputs[name] in inputs]
            return self._dependence.everything(np.r_[tuple(spans)], size)

        return scopes_of

    def _log_size(self, scopes: np.ndarray) -> float:
        """Of the largest table."""
        if scopes.max(initial=NONE) >= len(self._counts):
            return math.inf
        return float(np.log(np.append(self._counts, 1)[scopes]).sum(axis=1).max(initial=0))

    def _summand(self, name: str, atom: Any, weight: float, scopes: np.ndarray) -> _Summand:
        variables = self._variables
        if not scopes.shape[1]:
            return _Summand(atom, weight, scopes, np.zeros(len(self._counts), int), [])
        if math.isinf(self._log_size(scopes)):
            read = self._dependence.example(int(scopes.max())) % len(variables)
            cause = f"one term of site {name!r} depends on {len(read):,} discrete values at once"
            raise too_large(variables.names(read), cause, variables.log_combinations(read))
        summand = _Summand(atom, weight, scopes, *colour(scopes, self._counts))
        if summand.cells >= LARGE and math.prod(summand.sizes) > WRITTEN_OUT:
            summand = self._merged(summand) or summand
        if summand.cells > MAX_CELLS:
            each = math.prod(summand.sizes)
            cause = f"site {name!r} has {len(scopes):,} terms, each at {each:,} combinations"
            read = scopes[scopes != NONE] % len(variables)
            raise too_large(variables.names(read), cause, math.log(summand.cells))
        return summand

    def _merged(self, summand: _Summand) -> _Summand | None:
        """With one table for all elements that are the same function of their variables.

        A site's own copies get the last axis. It is computed whole, since a distribution reads the
        probability of its value from those of all values.
        """
        count, scopes = len(self._variables), summand.scopes
        own = scopes >= count
        if own.sum(axis=1).max() > 1:
            return None
        colours, sizes = colour(tidy(np.where(own, NONE, scopes)), self._counts)
        if not sizes[0]:
            return None
        colours[count:] = len(sizes)
        sizes.append(int(self._counts[scopes[own]].max(initial=1)))
        summand = dataclasses.replace(summand, colours=colours, sizes=sizes)
        if summand.cells > _MAX_UNMERGED or sizes[-1] * len(scopes) > MAX_CELLS:
            return None
        states = own_copy("")

        def outputs(params: Mapping[str, Any]) -> dict[Key, Any]:
            return {("table", ""): self._last_axis(summand, self._shared(params), params[states])}

        traced = trace(outputs, {**self.continuous, states: (len(sizes) - 1,)})
        (table,) = traced.lower(Builder(Passes()), [*traced.positions]).outputs.values()
        if not isinstance(table, Tensor):
            return None
        kept, kinds = distinct(next(originals([table.node])).reshape(table.shape))
        few = 4 * len(kept) <= len(kinds)
        return dataclasses.replace(summand, kept=kept, kinds=kinds) if few else None

    def spread(self, site: str) -> tuple[Factors, Callable[[Any], Any]]:
        """A table for each term of a site that is not taken apart, and how to make them."""
        (summand,) = self._summands[site]
        factors = self._factors([dataclasses.replace(summand, kept=None, kinds=None)])
        if summand.kinds is None:
            return factors, lambda table: table
        return factors, lambda table: table.reshape(-1, summand.columns)[:, summand.kinds].ravel()

    def _factors(self, summands: list[_Summand]) -> Factors:
        width = max(summand.scopes.shape[1] for summand in summands)
        parts, start = [], 0
        for summand in summands:
            scopes, sizes = widened(summand.scopes, width), summand.sizes
            steps = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes) or 1)]
            strides = np.array(steps)[summand.colours[scopes]] * summand.columns * (scopes != NONE)
            columns = np.arange(len(scopes)) if summand.kinds is None else summand.kinds
            scopes = np.where(scopes == NONE, NONE, scopes % len(self._variables))
            parts.append((scopes, start + columns, strides))
            start += summand.cells
        return Factors(*map(np.concatenate, zip(*parts, strict=True)))

    def __call__(self, params: Mapping[str, Any]) -> dict[Key, Any]:
        """The free outputs, and each site's flat table, given the continuous sites."""
        values = self._shared(params)
        outputs = {key: equations.read(values, self._outputs[key]) for key in self.free}
        for name, summands in self._summands.items():
            outputs["table", name] = jnp.concatenate([self._table(s, values) for s in summands])
        return outputs

    def _shared(self, params: Mapping[str, Any]) -> equations.Values:
        joint = self._joint
        values = dict(zip(joint.jaxpr.jaxpr.constvars, joint.jaxpr.consts, strict=True))
        for name, var in self._inputs.items():
            # A zero is clipped to a value in the site's range.
            values[var] = params[name] if name in params else np.zeros(joint.shapes[name])
        equations.run(joint.jaxpr.jaxpr.eqns, values, self._names)
        return values

    def _at(self, summand: _Summand, shared: equations.Values) -> Callable[..., Any]:
        """The summand's elements, as a function of a state for each colour."""
        eqns, inputs = self._downstream.behind(summand.atom)
        read = np.zeros(len(self._counts) + 1, bool)
        read[summand.scopes] = True

        def at(*states: Any) -> Any:
            values = ChainMap[Any, Any]({}, shared)
            for name, span in self._spans.items():
                if (var := self._inputs[name]) in inputs and read[span].any():
                    colours, shape = summand.colours[span], var.aval.shape
                    first, *others = np.unique(colours[read[span]])
                    state = jnp.broadcast_to(states[first], shape)
                    for other in others:
                        state = jnp.where(colours.reshape(shape) == other, states[other], state)
                    values[var] = state + float(self._lows[span.start])
            equations.run_with_exact_zeros(eqns, values, self._names)
            return jnp.maximum(summand.weight * jnp.ravel(values[summand.atom]), IMPOSSIBLE)

        return at

    def _last_axis(self, summand: _Summand, shared: equations.Values, states: Any) -> Any:
        """(last colour, elements), at `states` of the other colours."""
        at = functools.partial(self._at(summand, shared), *states)
        return jax.vmap(at)(np.arange(float(summand.sizes[-1])))

    def _table(self, summand: _Summand, shared: equations.Values) -> Any:
        if not summand.sizes:
            return summand.weight * jnp.ravel(equations.read(shared, summand.atom))
        if (kept := summand.kept) is not None:
            # The body of a map is cut down to what is kept before it is vectorised.
            grid = np.indices(summand.sizes[:-1], float).reshape(len(summand.sizes) - 1, -1).T
            return jax.lax.map(lambda s: self._last_axis(summand, shared, s)[:, kept], grid).ravel()
        at = self._at(summand, shared)
        if math.prod(summand.sizes) <= WRITTEN_OUT:
            combinations = itertools.product(*map(range, summand.sizes))
            return jnp.concatenate([at(*map(float, states)) for states in combinations])
        # One `vmap` for each colour: what depends on few of them is computed for those alone.
        axes = range(len(summand.sizes))
        for axis in reversed(axes):
            at = jax.vmap(at, [0 if other == axis else None for other in axes])
        return jnp.ravel(at(*(np.arange(float(size)) for size in summand.sizes)))
