"""The families of a response in categories, which are numbered from 0."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from pullback.regression.families.family import CATEGORIES, RANKS, Family, Values
from pullback.regression.families.links import Linked, log1mexp
from pullback.regression.families.tails import log_between


def _cumulative(y: Any, p: Values) -> Any:
    """P(Y <= k) is the inverse link of threshold k less the linear predictor."""
    cuts, mu, rank = jnp.stack(p["thresholds"]), p["mu"], y.astype(int)
    # The outer categories get an unused but finite second threshold.
    lows, highs = jnp.append(cuts[0] - 1, cuts), jnp.append(cuts, cuts[-1] + 1)
    low, high = (Linked(ends[rank] - mu.whole, mu.link) for ends in (lows, highs))
    if mu.link == "logit":
        inner = high.log + low.log1m + log1mexp(lows - highs)[rank]
    else:
        inner = log_between((low.log, low.log1m), (high.log, high.log1m))
    return jnp.where(rank == 0, high.log, jnp.where(rank == len(cuts), low.log1m, inner))


def _cumulative_shares(p: Values) -> np.ndarray:
    below = [Linked(cut - p["mu"].whole, p["mu"].link).value for cut in p["thresholds"]]
    return np.diff(np.stack(below, axis=-1), prepend=0, append=1)


def _categorical(y: Any, p: Values) -> Any:
    """`mu` has the log odds of each category but the first against the first."""
    odds = jnp.broadcast_arrays(0.0, *(mu.whole for mu in p["mu"]))
    own = sum(jnp.where(y == k, each, 0) for k, each in enumerate(odds))
    top = jax.lax.stop_gradient(jnp.max(jnp.stack(odds), axis=0))
    return own - top - jnp.log(sum(jnp.exp(each - top) for each in odds))


def _categorical_shares(p: Values) -> np.ndarray:
    return softmax(np.stack(np.broadcast_arrays(0.0, *(mu.whole for mu in p["mu"])), -1), axis=-1)


def _drawn(shares: Callable[[Values], np.ndarray]) -> Callable[..., np.ndarray]:
    def draw(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> np.ndarray:
        return np.sum(rng.random((*size, 1)) > np.cumsum(shares(p), axis=-1)[..., :-1], axis=-1)

    return draw


CUMULATIVE = Family(
    "cumulative", RANKS, (), _cumulative, _drawn(_cumulative_shares), _cumulative_shares
)
CATEGORICAL = Family(
    "categorical", CATEGORIES, (), _categorical, _drawn(_categorical_shares), _categorical_shares
)
