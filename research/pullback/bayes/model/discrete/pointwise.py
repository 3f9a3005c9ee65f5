"""The log probability of each observation given all the others, with the variables summed out.

For a factor f with the posterior q over its table, that is -log sum(q / f). Where observations
share no variable it is their marginal likelihood. Leave-one-out estimates need no more.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

from pullback.bayes.model.discrete.contraction import Contraction

# An entry this far below the likely ones is raised, or q would underflow where q / f does not.
_DEPTH = 500.0


def left_out(contraction: Contraction, tables: Mapping[str, Any], site: str, size: int) -> Any:
    """For a `site` whose table is (combinations, `size`)."""

    @jax.grad
    def posterior(table: Any) -> Any:
        return contraction({**tables, site: table.ravel()})

    table = tables[site].reshape(-1, size)
    raised = jnp.maximum(table, jnp.sum(posterior(table) * table, 0) - _DEPTH)
    return -logsumexp(jnp.log(posterior(raised)) - raised, 0)
