"""Tells a site that an argument indexes from one for each row, when both grow with the rows.

With every row given twice, an index from the arguments names the same elements twice, and nothing
reads those that were added. A position, or an index that counts the rows, reaches them too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import Statement, at_values
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.predictive.rows import Growth
from pullback.errors import InputError


def is_indexed(name: str, growth: Growth, draws: Values) -> bool:
    """Whether some site reads it, but not its added elements, directly or through latent sites.

    A site of a fixed size, such as a factor, counts only if no other reads the added elements. The
    fitted `draws` give the sites plausible values.
    """
    sites, rng = growth.doubled.sites, np.random.default_rng(0)
    latent = with_role(sites, "latent")
    try:
        view = at_values(growth.doubled, _output_digest)
        digests = Outputs(view, [key for key in view.positions if key[0] == "digest"])
    except InputError:  # the model does not allow a row twice
        return False

    def level(site: str) -> float:
        """One for all its elements, so that the two copies of a row are alike."""
        return draws[site].flat[0] if site in draws and draws[site].size else 1.0

    @functools.cache
    def check(site: str) -> bool:
        if site not in latent or not growth.axes(site):
            return False
        values = {n: np.full((3, *sites[n].shape), level(n), float) for n in latent}
        own, old = values[site], tuple(map(slice, growth.model.sites[site].shape))
        moved = own[0] == 0 if sites[site].discrete else own[0] + rng.random(own[0].shape)
        own[1][old], own[2] = moved[old], moved
        own[2][old] = own[0][old]
        found = {n: v for (_, n), v in digests.at(values, 3).items() if n != site}
        first, added = ([n for n, v in found.items() if np.any(v[k] != v[0])] for k in (1, 2))
        by_index = [n for n in first if n not in added or check(n)]
        return any(map(growth.grows, by_index)) or (bool(first) and all(map(check, added)))

    return check(name)


def _output_digest(statement: Statement) -> None:
    """A number that moves with any element of its value or of its distribution's arguments."""
    parts = (*statement.arguments, statement.value)
    numbers = (x.real for x in parts if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    statement.output("digest", sum(jnp.nansum(jnp.sin(x.astype(float))) for x in numbers))
