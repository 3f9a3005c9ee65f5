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

    For a factor f with the posterior q over its table, that is -log sum(q / f). Where observations
    share no variable it is their marginal likelihood. Leave-one-out estimates need no more. The
    site's table has the shape (combinations, `size`).
    """

    @jax.grad
    def posterior(table: Any) -> Any:
        return contraction({**tables, site: table.ravel()})

    table = tables[site].reshape(-1, size)
    raised = jnp.maximum(table, jnp.sum(posterior(table) * table, 0) - _DEPTH)
    return -logsumexp(jnp.log(posterior(raised)) - raised, 0)
