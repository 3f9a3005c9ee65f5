"""Random keys in a problem's state, where several batches start from one and the same state.

That is so of the devices' shares of a step, and of the batches of an evaluation. Each must draw its
own noise, as it would if the state were passed from one to the next. A key whose draws stay the
same from step to step, such as that of random features, is a part of the model and is left alone.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var, jaxprs_in_params

from pullback.train.matrices import inner_inputs
from pullback.train.problem import Params

_DRAWS = ("random_bits", "random_gamma")

_Sources = dict[Any, set[str]]  # for each variable, the tensors of the state that it is made from


def own_keys(
    jaxpr: Any, keys: Iterable[str], before: Params, after: Params, row: jax.Array
) -> Params:
    """The `keys` for the batch that starts at `row`.

    A key gives noise if the loss moves it, or if each of its draws also depends on something that
    the loss moves, as on the counter in `fold_in(key, step)`.

    Args:
        jaxpr: The loss as a function of the state, whose tensors are in the order of their names.
        keys: The names of those tensors that are random keys.
        before: The state.
        after: The state as the loss leaves it.
        row: The number of the batch's first example. The batch at 0 keeps the keys as they are.
    """

    def any_moves(names: Iterable[str]) -> jax.Array:
        return jnp.array([(after[name] != before[name]).any() for name in sorted(names)]).any()

    inputs = {x: {name} for x, name in zip(jaxpr.invars, sorted(before), strict=True)}
    draws = {tuple(sorted(sources)) for sources in _draws(jaxpr, inputs)}
    salt, found = jax.random.fold_in(jax.random.key(0), row), {}
    for name in sorted(keys):
        uses = [sources for sources in sorted(draws) if name in sources] or [(name,)]
        is_noise = jnp.array([any_moves(sources) for sources in uses]).all()
        other = before[name] ^ jax.random.bits(salt, before[name].shape, np.uint32)
        found[name] = jnp.where(is_noise & (row > 0), other, before[name])
    return found


def _draws(jaxpr: Any, sources: _Sources) -> Iterator[set[str]]:
    """What the key of each random draw is made from. `sources` gains the jaxpr's variables."""
    for equation in jaxpr.eqns:
        bodies = list(jaxprs_in_params(equation.params))
        for body in bodies:
            inside = {own: _of(sources, x) for x, own in inner_inputs(equation, body)}
            yield from _draws(body, inside)
            for y, own in zip(equation.outvars, body.outvars, strict=False):
                sources[y] = _of(sources, y) | _of(inside, own)
        if not bodies:
            sources |= dict.fromkeys(equation.outvars, _of(sources, *equation.invars))
        if equation.primitive.name in _DRAWS:
            yield _of(sources, equation.invars[0])


def _of(sources: _Sources, *variables: Any) -> set[str]:
    return {name for x in variables if isinstance(x, Var) for name in sources.get(x, ())}
