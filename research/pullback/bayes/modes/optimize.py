"""`optimize`: the most probable values of a model's parameters."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.mcmc.starts import Init
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density
from pullback.bayes.modes.search import continuous_density, search
from pullback.bayes.posterior.draws import SHOWN_ROWS, Draws, Scalars, smallest_sites
from pullback.display.blocks import Block, Fields, Heading, Note, Table
from pullback.display.result import Result


@dataclass(repr=False, eq=False)
class Mode(Result):
    """A maximum a posteriori estimate.

    Attributes:
        values: The constrained value of each latent and deterministic site. Discrete sites are
            summed out in the search, and then take the values that are together the most probable.
        x: The same point as an unconstrained flat vector.
        log_density: The value that was maximised.
        converged: Whether the search ended at a peak.
        warnings: Reasons to doubt the estimate.
    """

    values: dict[str, np.ndarray]
    x: np.ndarray
    log_density: float
    converged: bool
    warnings: list[str]

    def blocks(self) -> list[Block]:
        leading = self._frame(smallest_sites(self._one_draw())).head(SHOWN_ROWS)
        blocks: list[Block] = [Heading("Mode"), Table(leading, index=True)]
        if hidden := sum(value.size for value in self.values.values()) - len(leading):
            blocks.append(f"{hidden:,} more rows are in to_frame().")
        return [*blocks, Fields({"Log density": self.log_density}), *map(Note, self.warnings)]

    def to_frame(self) -> pd.DataFrame:
        return self._frame(list(self.values))

    def to_dict(self) -> dict[str, Any]:
        keys = ("values", "log_density", "converged", "warnings")
        return {key: getattr(self, key) for key in keys}

    def _one_draw(self) -> Draws:
        return {name: value[None, None] for name, value in self.values.items()}

    def _frame(self, sites: list[str]) -> pd.DataFrame:
        draws = self._one_draw()
        column = np.concatenate([draws[name].ravel() for name in sites])
        return pd.DataFrame({"mode": column}, Scalars({n: draws[n] for n in sites}).labels())


def optimize(
    density: Density | BoundModel,
    *,
    jacobian: bool = False,
    starts: int = 4,
    init: Init = None,
    seed: int = 0,
) -> Mode:
    """Find the maximum a posteriori (MAP) estimate.

    Reasons to doubt the result, such as an estimate on a bound, are issued as warnings.

    Args:
        density: A lowered model.
        jacobian: Find the peak of the density on unconstrained space instead, as `laplace` does.
        starts: How many starting points to try. The highest peak is kept.
        init: Initial values for some or all latent sites, as for `sample`.
        seed: Chooses the starting points.

    Returns:
        The estimate, with each site's constrained value in `values`.

    Examples:
        >>> slope = pb.optimize(density).values["slope"]
    """
    lowered = continuous_density(density, "optimize")
    peak, doubts = search(lowered if jacobian else lowered.without_jacobian, starts, init, seed)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    values = lowered.source.most_probable(peak.x)
    return Mode(values, peak.x, peak.log_density, peak.converged and peak.is_highest, doubts)
