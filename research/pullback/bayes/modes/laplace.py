"""`laplace`: a normal distribution at the mode, and how far it is from the posterior."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.mcmc.starts import Init
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density
from pullback.bayes.modes.search import FLAT, MAX_HESSIAN_SIZE, continuous_density, search
from pullback.bayes.posterior.advice import SamplingWarning
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.loo import psis
from pullback.bayes.sampler_settings import check_count
from pullback.display.blocks import Block, Fields, Heading, Note
from pullback.display.result import Result
from pullback.errors import InputError

JUDGED_DRAWS = 4000
MIN_EFFICIENCY = 0.5  # as when a mean is off by 0.8 standard deviations


@dataclass(repr=False, eq=False)
class Laplace(Draws, Result):
    """Independent `draws` by site, each (1, draws, ...), and the diagnostics of their weights."""

    pareto_k: float
    efficiency: float
    warnings: list[str]

    def blocks(self) -> list[Block]:
        facts = {"Pareto k": f"{self.pareto_k:.2f}", "Efficiency": f"{self.efficiency:.0%}"}
        title = Heading("Laplace approximation")
        return [title, *self.summary_blocks(), Fields(facts), *map(Note, self.warnings)]

    def to_frame(self) -> pd.DataFrame:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        keys = ("pareto_k", "efficiency", "warnings")
        return {"summary": self.summary(), **{key: getattr(self, key) for key in keys}}


def laplace(
    density: Density | BoundModel,
    draws: int = 1000,
    seed: int = 0,
    *,
    starts: int = 4,
    init: Init = None,
) -> Laplace:
    """Draws from the normal with the mode and curvature of the density on unconstrained space.

    It is judged as a proposal for importance sampling (Yao et al., arXiv 1802.02538), by the
    weights' Pareto k and their effective sample size per draw. A poor one is a `SamplingWarning`.
    """
    check_count("draws", draws)
    lowered = continuous_density(density, "laplace")
    if lowered.size > MAX_HESSIAN_SIZE:
        raise InputError(
            f"laplace is limited to {MAX_HESSIAN_SIZE:,} parameters and the model has "
            f"{lowered.size:,}. Use pb.sample."
        )
    peak, doubts = search(lowered, starts, init, seed)
    if not (peak.converged and peak.curvature and peak.curvature.values[0] >= FLAT):
        raise InputError(f"There is no Laplace approximation. {doubts[0]}")
    normals = np.random.default_rng(seed).normal(size=(max(draws, JUDGED_DRAWS), lowered.size))
    points = peak.x + normals @ peak.curvature.root.T
    native = lowered.native(gradients=JUDGED_DRAWS)
    heights = np.array([native.run(x)[0] for x in points[:JUDGED_DRAWS]])
    k, efficiency = _judge(heights + np.sum(normals[:JUDGED_DRAWS] ** 2, axis=1) / 2)
    if efficiency < MIN_EFFICIENCY or k > psis.k_limit(JUDGED_DRAWS):
        doubts.append(
            f"The posterior is not close to this normal distribution (Pareto k {k:.2f}, efficiency "
            f"{efficiency:.0%}), so do not trust these draws. Use pb.sample."
        )
    for doubt in doubts:
        warnings.warn(doubt, SamplingWarning, stacklevel=2)
    by_site = {name: rows[None] for name, rows in lowered.constrain(points[:draws]).items()}
    return Laplace(by_site, k, efficiency, doubts)


def _judge(log_ratios: np.ndarray) -> tuple[float, float]:
    """The Pareto k of importance ratios, and their effective sample size per draw."""
    if not np.isfinite(top := log_ratios.max()):
        return math.inf, 0.0
    weights = np.exp(log_ratios - top)
    efficiency = float(weights.mean() ** 2 / np.mean(weights**2))
    # Ratios that are level but for rounding have a tail of noise, whose shape says nothing.
    level = weights.min() > 0.99
    return 0.0 if level else float(psis.smoothed(log_ratios[None] - top)[1][0]), efficiency
