"""Independent draws from a distribution that stands in for the posterior, and how well it does.

It is judged as a proposal for importance sampling (Yao et al., arXiv 1802.02538), by the weights'
Pareto k and their effective sample size per draw.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.method import Method
from pullback.bayes.posterior.result import Posterior

JUDGED_DRAWS = 4000
MIN_EFFICIENCY = 0.5  # as when a mean is off by 0.8 standard deviations


@dataclass(kw_only=True, eq=False)
class Approximation(Method):
    """`efficiency` is the effective sample size of the importance weights, per draw."""

    title: ClassVar[str] = "Approximation"

    pareto_k: float
    efficiency: float

    @classmethod
    def posterior(
        cls, density: Density, points: np.ndarray, log_q: np.ndarray, draws: int, **fields: Any
    ) -> Posterior:
        """The first so many `draws` among unconstrained `points`, with a record of these `fields`.

        `log_q` is the approximation's own log density at each point, up to a constant. All the
        points judge it, so pass at least `JUDGED_DRAWS`.
        """
        native = density.native(gradients=len(points))
        log_p = np.array([native.run(x)[0] for x in points])
        k, efficiency = judge(log_p - log_q)
        stats = {"log_density": log_p[None, :draws], "log_weight": (log_p - log_q)[None, :draws]}
        method = cls(stats=stats, pareto_k=k, efficiency=efficiency, **fields)
        if efficiency < MIN_EFFICIENCY or k > psis.k_limit(len(points)):
            method.distrust()
        by_site = {name: rows[None] for name, rows in density.constrain(points[:draws]).items()}
        return Posterior.of(density, by_site, method)

    def distrust(self) -> None:
        self.warnings.append(
            f"The posterior is not close to this approximation (Pareto k {self.pareto_k:.2f}, "
            f"efficiency {self.efficiency:.0%}), so do not trust these draws. Use pb.sample."
        )

    def description(self) -> str:
        return (
            f"{self.title}: {self.shape[1]:,} independent draws, whose importance weights have a "
            f"Pareto k of {self.pareto_k:.2f} and an efficiency of {self.efficiency:.0%}."
        )

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"pareto_k": self.pareto_k, "efficiency": self.efficiency}

    def fields(self) -> dict[str, str]:
        return {
            "Draws": f"{self.shape[1]:,} from the approximation, and not from the posterior",
            "Pareto k": f"{self.pareto_k:.2f}",
            "Efficiency": f"{self.efficiency:.0%}",
        }


def judge(log_ratios: np.ndarray) -> tuple[float, float]:
    """The Pareto k of importance ratios, and their effective sample size per draw."""
    if not np.isfinite(top := log_ratios.max()):
        return math.inf, 0.0
    weights = np.exp(log_ratios - top)
    efficiency = float(weights.mean() ** 2 / np.mean(weights**2))
    # Ratios that are level but for rounding have a tail of noise, whose shape says nothing.
    level = weights.min() > 0.99
    return 0.0 if level else float(psis.smoothed(log_ratios[None] - top)[1][0]), efficiency
