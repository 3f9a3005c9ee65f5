"""The part of a jaxpr that some of its variables need."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal


def leading_to(jaxpr: Any, outputs: Sequence[Any]) -> Any:
    """The jaxpr with these outputs, the same inputs, and no equation that they do not need."""
    needed, kept = {var for var in outputs if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(var for var in eqn.invars if not isinstance(var, Literal))
            kept.append(eqn)
    names = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(eqns=kept[::-1], outvars=list(outputs), debug_info=names)
