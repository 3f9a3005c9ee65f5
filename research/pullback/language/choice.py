"""Choosing each row's next token from its logits, on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pullback.language.sampling import Sampling

NOT_FINITE = -1
"""The token of a row whose logits are not finite."""

_FIRST_CANDIDATES = 256


class Rule(NamedTuple):
    """What of a `Sampling` shapes the compiled program. Ids are below `vocabulary`."""

    vocabulary: int
    top_k: int | None
    nucleus: bool


def rule_of(sampling: Sampling, vocabulary: int) -> tuple[Rule, np.ndarray]:
    """And the numbers that are the program's inputs: the temperature and `top_p`."""
    top_k = 1 if sampling.temperature == 0 else sampling.top_k
    numbers = np.array([np.clip(sampling.temperature, 1e-30, 1e30), sampling.top_p], np.float32)
    return Rule(vocabulary, top_k and min(top_k, vocabulary), sampling.top_p < 1), numbers


def choose(logits_BV: jax.Array, uniform_B: jax.Array, rule: Rule, numbers: Any) -> jax.Array:
    """The token at each row's quantile, in [0, 1), of its candidates' distribution."""
    logits_BV, (temperature, top_p) = logits_BV[:, : rule.vocabulary], numbers
    peak_B1 = logits_BV.max(-1, keepdims=True)

    def weights(logits: jax.Array) -> jax.Array:
        return jnp.exp((logits - peak_B1) / temperature)

    def among_likeliest(count: int, total_B1: jax.Array | None = None) -> jax.Array:
        largest, tokens = jax.lax.top_k(logits_BV, count)
        own = weights(largest)
        if rule.nucleus:
            total_B1 = own.sum(-1, keepdims=True) if total_B1 is None else total_B1
            kept = (jnp.cumsum(own, -1) - own < top_p * total_B1).at[:, 0].set(True)
            own = jnp.where(kept, own, 0)
        return jnp.take_along_axis(tokens, _quantile(own, uniform_B)[:, None], -1)[:, 0]

    if rule.top_k == 1:
        chosen = logits_BV.argmax(-1)
    elif rule.top_k:
        chosen = among_likeliest(rule.top_k)
    elif rule.nucleus:  # a few candidates are usually enough, which spares sorting them all
        few, total = min(_FIRST_CANDIDATES, rule.vocabulary), weights(logits_BV).sum(-1)[:, None]
        mass = weights(jax.lax.top_k(logits_BV, few)[0]).sum(-1, keepdims=True)
        chosen = jax.lax.cond(
            (mass >= top_p * total).all(),
            lambda: among_likeliest(few, total),
            lambda: among_likeliest(rule.vocabulary, total),
        )
    else:
        chosen = _quantile(weights(logits_BV), uniform_B)
    usable = (logits_BV < jnp.inf).all(-1) & (peak_B1[:, 0] > -jnp.inf)
    return jnp.where(usable, chosen, NOT_FINITE).astype(jnp.int32)


def _quantile(weights_BC: jax.Array, uniform_B: jax.Array) -> jax.Array:
    """Each row's index at a uniform draw. It never has zero weight, however the sums round."""
    edges = jnp.where(weights_BC > 0, jnp.cumsum(weights_BC, -1), 0)
    total = edges.max(-1, keepdims=True)
    return ((edges > uniform_B[:, None] * total) | (edges == total)).argmax(-1)
