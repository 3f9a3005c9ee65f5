"""The sum over all variables of the product of factors, in logarithms, as plain JAX code."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp

from pullback.bayes.model.discrete.duplicates import distinct
from pullback.bayes.model.discrete.elimination import eliminate
from pullback.bayes.model.discrete.schedule import Block, Step, schedule
from pullback.bayes.model.discrete.tables import IMPOSSIBLE, WRITTEN_OUT, Factors
from pullback.bayes.model.discrete.variables import NONE, Variables, tidy

# What a factor is to a step of a loop: it reads more than the carried variables, it reads those
# alone, or it is a message that the loop starts from. Outside loops, all are transitions.
_TRANSITION, _EMISSION, _START = range(3)
_PRODUCTS_PER_SCATTER = 16  # a matrix product adds so many numbers in the time of one scattered

Reduce = Callable[[Any, int], Any]  # removes an axis of a table


@dataclass(frozen=True)
class _Lookup:
    """Entries of a flat array: the axes of a table, and then one for factors.

    Factor i is added at place `slots[i]` of a step's grid. With no `slots`, the last two axes
    broadcast against the grid, or else it is added `counts[i]` times at each place.
    """

    source: Hashable
    index: np.ndarray
    slots: np.ndarray | None
    counts: np.ndarray | None = None

    def __call__(self, arrays: Mapping[Hashable, Any], grid: tuple[int, ...]) -> Any:
        entries = arrays[self.source][self.index]
        if self.slots is None:
            return entries if self.counts is None else jnp.tensordot(entries, self.counts, 1)
        table = self.index.shape[:-1]
        places = np.arange(math.prod(table))[:, None] * math.prod(grid) + self.slots
        sums = jnp.zeros(math.prod(table + grid)).at[places.ravel()].add(entries.ravel())
        return sums.reshape(table + grid)


class Contraction:
    """Sums out `variables` from the `factors` of some sites.

    `originals` has, for each entry of a site's table, the first entry that is known to equal it.
    """

    def __init__(
        self,
        variables: Variables,
        factors: Mapping[str, Factors],
        originals: Mapping[Hashable, np.ndarray],
    ) -> None:
        self._sites, self._originals = list(factors), originals
        # The engine merges the rows of a table that is written out. Others are read at originals.
        self._merged = {
            name
            for name, each in factors.items()
            if name in originals
            and len(originals[name]) > WRITTEN_OUT * len(each.starts)
            and len(originals[name]) > 2 * len(np.unique(originals[name]))
        }
        self.tree = eliminate(variables, [tidy(each.scopes) for each in factors.values()])
        self.blocks = schedule(variables, self.tree)
        self.steps = [step for block in self.blocks for step in block]
        self._openers = {id(block[0]) for block in self.blocks}
        self._step_of, self._slot_of = np.zeros((2, len(variables)), int)
        for number, step in enumerate(self.steps):
            slots = np.flatnonzero(step.variables != NONE)
            members = step.variables.ravel()[slots]
            self._step_of[members], self._slot_of[members] = number, slots
        self._lookups = defaultdict[tuple[int, int], list[_Lookup]](list)
        self._constants: dict[Hashable, np.ndarray] = {}  # the factors that have no variable
        for name, each in factors.items():
            self._assign(name, each)
        for number, block in enumerate(self.blocks):
            self._assign((number,), self._messages(block[-1]))

    def _messages(self, step: Step) -> Factors:
        """Those of each chain's last variable, as an array of (chains, *separator)."""
        last = step.variables[_iterations(step) - 1, np.arange(chains := step.variables.shape[1])]
        scopes = self.tree.cliques[last, 1 : len(step.shape)]
        strides = [math.prod(step.shape[axis + 1 :]) for axis in range(1, len(step.shape))]
        starts = np.arange(chains) * math.prod(step.shape[1:])
        return Factors(scopes, starts, np.tile(np.array(strides, int), (chains, 1)))

    def _assign(self, source: Hashable, factors: Factors) -> None:
        """Each factor goes to the first of its variables to be summed out."""
        varies = (factors.scopes != NONE).any(axis=1)
        if not varies.all():
            self._constants[source] = factors.starts[~varies]
        if not varies.any():
            return
        scopes, starts, own = (
            factors.scopes[varies],
            factors.starts[varies],
            factors.strides[varies],
        )
        ranks = np.where(scopes == NONE, len(self.tree.ranks), self.tree.ranks[scopes])
        first = scopes[np.arange(len(scopes)), ranks.argmin(axis=1)]
        cliques, numbers = self.tree.cliques[first], self._step_of[first]
        strides = np.column_stack([(own * (scopes == v[:, None])).sum(axis=1) for v in cliques.T])
        ranked = np.lexsort((self._slot_of[first], numbers))
        for rows in np.split(ranked, np.flatnonzero(np.diff(numbers[ranked])) + 1):
            step, slots = self.steps[number := int(numbers[rows[0]])], self._slot_of[first[rows]]
            roles = np.where(
                np.delete(strides[rows], step.carried, 1).any(1), _TRANSITION, _EMISSION
            )
            last_slot = slots[roles == _EMISSION].max(initial=0)
            if id(step) in self._openers and last_slot < step.variables.shape[1]:
                roles[roles == _EMISSION] = _START
            for role in np.unique(roles).tolist():
                chosen = rows[roles == role]
                axes = range(len(step.shape)) if role == _TRANSITION else step.carried
                kept, kinds = distinct([starts[chosen], *strides[chosen].T])
                index = _entries(starts[chosen[kept]], strides[chosen[kept]], step.shape, axes)
                grid = step.variables[:1] if role == _START else step.variables
                lookup = self._lookup(source, index, kinds, slots[roles == role], grid, role)
                self._lookups[number, role].append(lookup)

    def _lookup(
        self,
        source: Hashable,
        index: np.ndarray,
        kinds: np.ndarray,
        slots: np.ndarray,
        grid: np.ndarray,
        role: int,
    ) -> _Lookup:
        """Factor i has the entries `index[..., kinds[i]]`."""
        if source in self._merged:
            index = self._originals[source][index]
        if not np.array_equal(slots, np.flatnonzero(grid != NONE)):
            count = index.shape[-1]
            if 4 * count > len(slots) or count * grid.size > _PRODUCTS_PER_SCATTER * len(slots):
                return _Lookup(source, index[..., kinds], slots)
            counts = np.bincount(kinds * grid.size + slots, minlength=count * grid.size)
            return _Lookup(source, index, None, counts.reshape(count, *grid.shape).astype(float))
        chains = grid.shape[1]
        if role == _TRANSITION and len(grid) > 1 and source in self._originals:
            found = self._originals[source][index]
            if (found == found[..., :1]).all():
                return _Lookup(source, index[..., None, :1], None)
            if (found[..., kinds] == found[..., kinds[slots % chains]]).all():
                return _Lookup(source, index[..., kinds[None, :chains]], None)
        # Past the end of a chain, any factor will do.
        nearest = np.searchsorted(slots, np.arange(grid.size)).clip(max=len(slots) - 1)
        return _Lookup(source, index[..., kinds[nearest].reshape(grid.shape)], None)

    def __call__(self, tables: Mapping[str, Any]) -> Any:
        """The log of the sum, from each site's flat table."""
        arrays = self._run(tables, None)
        total = sum(jnp.sum(arrays[source][index]) for source, index in self._constants.items())
        return jnp.where(total <= IMPOSSIBLE / 2, -np.inf, total)

    def conditionals(self, tables: Mapping[str, Any], reduce: Reduce = logsumexp) -> list[Any]:
        """For each step, (iterations, chains, *shape): the logits given the separators.

        With `jnp.max` to `reduce`, the variables before it take their best values, as in Viterbi's
        algorithm.
        """
        self._run(tables, logits := list[Any](), reduce)
        return logits

    def _run(
        self, tables: Mapping[str, Any], logits: list[Any] | None, reduce: Reduce = logsumexp
    ) -> dict[Hashable, Any]:
        arrays: dict[Hashable, Any] = {name: tables[name] for name in self._sites}

        def gathered(step: Step, role: int) -> Any:
            grid = step.variables[:1].shape if role == _START else step.variables.shape
            rank = len(step.shape if role == _TRANSITION else step.carried)
            lookups = self._lookups[int(self._step_of[step.variables[0, 0]]), role]
            parts = [jnp.moveaxis(lookup(arrays, grid), (-2, -1), (0, 1)) for lookup in lookups]
            return functools.reduce(jnp.add, parts) if parts else jnp.zeros((1,) * (rank + 2))

        for number, block in enumerate(self.blocks):
            if block[0].carried:
                messages = _loop(block, gathered, logits, reduce)
            else:
                (step,) = block
                table = jnp.broadcast_to(gathered(step, _TRANSITION), _full(step))
                messages = reduce(table, 2)
                if logits is not None:
                    logits.append(table)
            arrays[(number,)] = messages.ravel()
        return arrays


def _iterations(step: Step) -> np.ndarray:
    return np.count_nonzero(step.variables != NONE, axis=0)


def _full(step: Step) -> tuple[int, ...]:
    return step.variables.shape + step.shape


def _entries(starts: np.ndarray, strides: np.ndarray, shape: Any, axes: Any) -> np.ndarray:
    """(*axes, factors). An axis that no factor reads has length 1."""
    states = np.ix_(*(np.arange(shape[axis] if strides[:, axis].any() else 1) for axis in axes))
    moves = (state[..., None] * strides[:, axis] for state, axis in zip(states, axes, strict=True))
    return sum(moves, starts)


def _loop(
    block: Block, gathered: Callable[[Step, int], Any], logits: list[Any] | None, reduce: Reduce
) -> Any:
    """The forward algorithm. A step's incoming message plus its emissions is the usual `alpha`."""
    (iterations, chains), ends = block[0].variables.shape, _iterations(block[0]) - 1
    ragged = bool((ends < iterations - 1).any())
    terms = [[gathered(step, role) for role in (_EMISSION, _TRANSITION)] for step in block]
    rows = jax.tree.map(lambda each: each if len(each) > 1 else None, terms)

    def iteration(message: Any, row: Any) -> tuple[Any, Any]:
        tables, now = [], jax.tree.map(lambda a, b: a[0] if b is None else b, terms, row)
        for step, (log_emit, log_trans) in zip(block, now, strict=True):
            others = [1 + axis for axis in range(len(step.shape)) if axis not in step.carried]
            table = jnp.expand_dims(message + log_emit, others) + log_trans
            tables.append(jnp.broadcast_to(table, (chains, *step.shape)))
            message = reduce(tables[-1], 1)
        return message, (message if ragged else None, [] if logits is None else tables)

    start = jnp.broadcast_to(gathered(block[0], _START)[0], (chains, *block[-1].shape[1:]))
    last, (history, tables) = jax.lax.scan(iteration, start, rows, iterations)
    if logits is not None:
        logits += tables
    return history[ends, np.arange(chains)] if ragged else last
