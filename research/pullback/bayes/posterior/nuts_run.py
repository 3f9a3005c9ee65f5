"""What a run of NUTS leaves behind: draws, and the statistics of its transitions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.causes import Clues
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.sampler_settings import SamplerSettings

# Each statistic of a transition, and ArviZ's name for it.
STATS = {
    "log_density": "lp",
    "energy": "energy",
    "accept": "acceptance_rate",
    "step_size": "step_size",
    "steps": "n_steps",
    "depth": "tree_depth",
    "diverging": "diverging",
    "saturated": "reached_max_treedepth",
}


@dataclass(repr=False, eq=False)
class NutsRun(Draws):
    """`stats` describes every transition after warm-up, thinned or not, as (chains, transitions).
    `gradients` counts warm-up too. In `seconds`, warm-up and sampling are means over the chains.
    """

    stats: dict[str, np.ndarray]
    settings: SamplerSettings
    gradients: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    interrupted: bool = False
    seed: int = 0
    notes: list[str] = field(default_factory=list)
    levels: dict[str, list[str]] = field(default_factory=dict)
    """The names behind the codes of each label column, if the data came from a table."""
    fingerprint: list[float | None] | None = None
    """What stored draws know their model and data by."""
    clues: Clues = field(default_factory=Clues)

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def e_bfmi(self) -> np.ndarray:
        """For each chain, how well momentum draws explore the energy; under 0.3 is poor."""
        return diagnostics.e_bfmi(self.stats["energy"])

    def facts(self) -> dict[str, Any]:
        """The numbers that describe the run."""
        chains, draws = self.shape
        return {
            "engine": self.settings.engine,
            "chains": chains,
            "warmup": self.settings.warmup,
            "draws": draws,
            "seconds": self.seconds.get("total"),
            "gradients": self.gradients,
            "mean_steps": float(self.stats["steps"].mean()),
            "max_depth": int(self.stats["depth"].max()),
            "divergences": self.divergences,
            "min_e_bfmi": float(self.e_bfmi.min()),
            "interrupted": self.interrupted,
        }

    def per_draw(self, name: str) -> np.ndarray:
        """A statistic for the kept draws. A flag is set if any transition since the last set it."""
        grouped = self.stats[name].reshape(*self.shape, -1)
        return np.asarray(grouped.any(axis=2)) if grouped.dtype == bool else grouped[:, :, -1]
