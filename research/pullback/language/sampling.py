"""Choosing the next token from its logits."""

import numpy as np
from pydantic import Field

from pullback.settings import Section

_FIRST_CANDIDATES = 256


class Sampling(Section):
    """A temperature of 0 is greedy. Top-k applies first, then top-p to what it leaves."""

    tokens: int = Field(200, ge=0)
    temperature: float = Field(0.8, ge=0)
    top_k: int | None = Field(None, ge=1)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0)


def choose(logits: np.ndarray, sampling: Sampling, rng: np.random.Generator) -> int:
    """One token, drawn from the candidates in proportion to their weights."""
    if sampling.temperature == 0 or sampling.top_k == 1:
        return int(logits.argmax())
    tokens, weights = candidates(logits, sampling)
    edges = np.cumsum(weights)
    return int(tokens[np.searchsorted(edges[:-1], rng.random() * edges[-1], side="right")])


def candidates(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may be drawn, and their unnormalised probabilities."""
    tokens = np.arange(len(logits))
    if sampling.top_k is not None:
        tokens = _largest(logits, sampling.top_k)
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
        weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / sampling.temperature)
    if sampling.top_p == 1:
        return tokens, weights
    wanted = sampling.top_p * weights.sum()
    order = _largest(weights, _FIRST_CANDIDATES)  # usually enough, and spares sorting them all
    if weights[order].sum() < wanted:
        order = _largest(weights, len(weights))
    kept = order[: np.searchsorted(np.cumsum(weights[order]), wanted) + 1]
    return tokens[kept], weights[kept]


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Indices of the `count` largest values, largest first."""
    count = min(count, len(values))
    found = np.argpartition(-values, count - 1)[:count]
    return found[np.argsort(-values[found], kind="stable")]
