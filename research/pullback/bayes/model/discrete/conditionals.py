"""What follows from the sum: exact draws of the variables, and the pointwise log likelihood.

Variables are drawn in the reverse of the order that summed them out.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp

from pullback.bayes.model.discrete.contraction import Contraction
from pullback.bayes.model.discrete.schedule import Step
from pullback.bayes.model.discrete.variables import NONE

# An entry this far below the likely ones is raised, or q would underflow where q / f does not.
_DEPTH = 500.0


def generators(xs: np.ndarray) -> list[np.random.Generator]:
    """One for each point, seeded by its bits and by how often it came before.

    So draws follow from the seed that made the points, whoever asks for them and for which sites.
    """
    seen, found = Counter[bytes](), []
    for x in np.ascontiguousarray(xs, np.float64):
        seen[bits := x.tobytes()] += 1
        found.append(np.random.default_rng(np.append(x.view(np.uint32), np.uint32(seen[bits]))))
    return found


def draw_states(
    contraction: Contraction, logits: Sequence[np.ndarray], uniforms: np.ndarray
) -> np.ndarray:
    """(points, variables), from each step's conditionals and a uniform number for each variable."""
    states = np.zeros((len(uniforms), uniforms.shape[1] + 1), int)  # the last is for `NONE`
    points, tables = np.arange(len(uniforms))[:, None], list(logits)
    for block in reversed(contraction.blocks):
        prepared = []
        for step in reversed(block):
            separators = contraction.tree.cliques[step.variables, 1 : len(step.shape)]
            separators[step.variables == NONE] = NONE
            prepared.append((step, separators, _choices(step, tables.pop(), uniforms)))
        chains = np.arange(block[0].variables.shape[1])
        for t in reversed(range(len(block[0].variables))):
            for step, separators, choices in prepared:
                given = (states[:, column] for column in separators[t].T)
                states[:, step.variables[t]] = choices[(points, t, chains, *given)]
                states[:, NONE] = 0
    return states[:, :-1]


def log_probability(contraction: Contraction, logits: Sequence[Any], states: np.ndarray) -> Any:
    """That `draw_states` gives these `states` at one point, as JAX code."""
    total = jnp.zeros(())
    for step, table in zip(contraction.steps, logits, strict=True):
        places = np.nonzero(step.variables != NONE)
        own, *given = states[contraction.tree.cliques[step.variables[places], : len(step.shape)]].T
        chances = jax.nn.log_softmax(jnp.moveaxis(table, 2, -1)[(*places, *given)])
        total += chances[np.arange(len(own)), own].sum()
    return total


def _choices(step: Step, logits: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """(points, iterations, chains, *separator): the state drawn at each state of the separator."""
    logits = np.ascontiguousarray(np.moveaxis(logits, 3, 0))
    with np.errstate(invalid="ignore"):
        sums = np.cumsum(np.exp(logits - logits.max(axis=0)), axis=0)
    own = np.expand_dims(uniforms[:, step.variables], tuple(range(3, len(step.shape) + 2)))
    return np.count_nonzero(sums[:-1] <= own * sums[-1], axis=0)


def left_out(contraction: Contraction, tables: Mapping[str, Any], site: str, size: int) -> Any:
    """The log probability of each of a site's `size` observations, given all the others.

    For a factor f with the posterior q over its table, that is -log sum(q / f), so one gradient
    gives them all. Where observations share no variable it is their marginal likelihood. It is NaN
    where the raising of unlikely entries may have changed it: see `left_out_exactly`. The site's
    table has the shape (combinations, `size`).
    """

    @jax.value_and_grad
    def posterior(table: Any) -> Any:
        return contraction({**tables, site: table.ravel()})

    def raised_to(floor: Any) -> tuple[Any, Any]:
        total, q = posterior(raised := jnp.maximum(table, floor))
        return total, -logsumexp(jnp.log(q) - raised, 0)

    whole, q = posterior(table := tables[site].reshape(-1, size))
    likely = jnp.sum(q * table, 0)
    (total, terms), (_, rougher) = raised_to(likely - _DEPTH), raised_to(likely - _DEPTH / 2)
    same = [
        jnp.abs(a - b) <= 1e-9 + 1e-13 * jnp.abs(a) for a, b in ((total, whole), (terms, rougher))
    ]
    return jnp.where(same[0] & same[1], terms, np.nan)


def left_out_exactly(
    contraction: Contraction, tables: Mapping[str, Any], site: str, is_left_out: Any
) -> Any:
    """The same for the one observation that `is_left_out`, from the sums with it and without it."""
    table = tables[site].reshape(-1, len(is_left_out))
    rest = {**tables, site: jnp.where(is_left_out, 0.0, table).ravel()}
    return contraction(tables) - contraction(rest)
