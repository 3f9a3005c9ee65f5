"""Patterns in draws that point to why a run went badly."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.scalars import Scalars

FALSE_BLAME = 0.01  # the chance to name any scalar that has nothing to do with the divergences
EPISODE = 5  # draws, within which divergences count as one
TAIL = 0.25  # of the draws, beyond the median divergence
MIN_CORRELATION = 0.98
SETTLED, APART = 1.2, 3.0  # a chain's own split R-hat; standard deviations between chains


@dataclass(frozen=True)
class Clues:
    """What the model showed while it was at hand, and the draws cannot.

    `flat` names the sites with entries on which the density did not depend at the draws, and
    `effects` those of unknown scale that were sampled as written. `wall` says why the density is
    zero next to the divergences. `size` counts what the sampler moved.
    """

    size: int = 0
    flat: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)
    wall: str | None = None


class Gathering(NamedTuple):
    """Half of the divergences lie beyond `value`, where only a `share` of the draws do."""

    number: int
    low: bool
    value: float
    share: float


def gatherings(scalars: Scalars, numbers: np.ndarray, diverging: np.ndarray) -> list[Gathering]:
    """The scalars in whose tails divergences gather, most clearly first."""
    if not len(numbers) or not diverging.any():
        return []
    draws = scalars.take(numbers)
    middle = np.median(draws[:, diverging], axis=1)[:, None, None]
    below, above = (side.mean(axis=(1, 2)) for side in (draws <= middle, draws >= middle))
    share = np.minimum(below, above)
    # A stuck chain diverges many times at one draw, which is one piece of evidence.
    times = np.flatnonzero(diverging)
    onsets = times[np.diff(times, prepend=-EPISODE) >= EPISODE]
    rows = draws.reshape(len(draws), -1)
    onsets = onsets[np.unique(rows[:, onsets], axis=1, return_index=True)[1]]
    ranks = np.array([np.sort(row).searchsorted(row[onsets]).mean() for row in rows])
    lead = np.where(below < above, 1, -1) * (0.5 - ranks / rows.shape[1])
    clear = lead * np.sqrt(12 * len(onsets)) > -ndtri(FALSE_BLAME / (2 * len(rows)))
    return [
        Gathering(numbers[i], below[i] < above[i], middle[i].item(), share[i])
        for i in np.argsort(share)
        if share[i] < TAIL and clear[i]
    ]


def modes(chains: np.ndarray) -> list[np.ndarray]:
    """The chains that keep to each mode of one scalar. Empty unless they have settled apart."""
    own = diagnostics.plain_r_hat(chains[:, None])
    means, order = chains.mean(axis=1), np.argsort(chains.mean(axis=1))
    spread = chains.std(axis=1)[order]
    gaps = np.diff(means[order]) > APART * np.maximum(spread[1:], spread[:-1])
    if not gaps.any() or not (own < SETTLED).all():
        return []
    return [np.sort(group) for group in np.split(order, np.flatnonzero(gaps) + 1)]


def partner(draws: np.ndarray, others: np.ndarray) -> tuple[int, float] | None:
    """Which of `others` moves in lockstep with one scalar's `draws`, and their correlation.

    Products show in the logarithms. Chains are centred, so that modes do not count, and pairs that
    a constraint ties exactly, as in a simplex or a correlation's factor, are left out.
    """
    best = None
    with np.errstate(all="ignore"):
        tied = np.ptp(draws + others, axis=(1, 2)) < 1e-12
        tied |= np.ptp(draws**2 + others**2, axis=(1, 2)) < 1e-12
        tied |= np.ptp(draws - others, axis=(1, 2)) == 0
        for scale in (np.positive, lambda x: np.log(np.abs(x))):
            a, b = (x - x.mean(axis=-1, keepdims=True) for x in (scale(draws), scale(others)))
            r = np.sum(a * b, axis=(1, 2)) / np.sqrt(np.sum(a**2) * np.sum(b**2, axis=(1, 2)))
            r = np.where(tied | ~np.isfinite(r), 0, r)
            i = int(np.abs(r).argmax())
            if abs(r[i]) > (abs(best[1]) if best else MIN_CORRELATION):
                best = i, float(r[i])
    return best
