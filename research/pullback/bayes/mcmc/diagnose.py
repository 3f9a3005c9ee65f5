"""Probing a model at a run's draws, for what the warnings need to know of it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pullback.bayes.model.density import Density
    from pullback.bayes.reparam.coordinates import Coordinates

PROBED = 4  # draws of each kind from a chain
STEPS, MIN_BLOCKED = 48, 0.1


@dataclass(frozen=True)
class ModelDiagnostics:
    """What the model showed while it was at hand, and the draws cannot.

    `size` counts what the sampler moved. `flat` names the sites with entries on which the density
    did not depend at the draws, and `effects` those of unknown scale that were sampled as written.
    `boundary` says why the density is zero next to the divergences, if it is.
    """

    size: int = 0
    flat: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    boundary: str | None = None


def probes(positions: np.ndarray, diverging: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few of a chain's unconstrained draws, and a few of those that diverged."""
    typical = positions[:: max(1, len(positions) // PROBED)][:PROBED]
    return typical.copy(), positions[np.flatnonzero(diverging)[:PROBED]]


def diagnose(
    density: Density, coordinates: Coordinates, by_chain: Sequence[tuple[np.ndarray, np.ndarray]]
) -> ModelDiagnostics:
    typical, divergent = (
        np.concatenate(each)[: 4 * PROBED] for each in zip(*by_chain, strict=True)
    )
    flat = np.zeros(density.size, bool)
    flat[coordinates.positions] = True
    for x in typical:
        if flat.any():
            flat &= density.value_and_grad(x)[1] == 0
    return ModelDiagnostics(
        size=len(coordinates.positions),
        flat=[name for name, own in density.source.traced.split(flat).items() if own.any()],
        effects=list(coordinates.effects),
        boundary=_boundary(density, typical, divergent),
    )


def _boundary(density: Density, typical: np.ndarray, divergent: np.ndarray) -> str | None:
    """Steps as long as the posterior is wide, from where transitions diverged."""
    moves = (a - b for a, b in itertools.permutations(typical, 2))
    steps = zip(itertools.cycle(divergent), itertools.islice(moves, STEPS))
    trials = [x + move for x, move in steps]
    blocked = [x for x in trials if density.value_and_grad(x)[0] == -np.inf]
    return density.explain(blocked[0]) if len(blocked) > MIN_BLOCKED * len(trials) else None
