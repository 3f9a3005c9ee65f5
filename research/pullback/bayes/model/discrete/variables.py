"""The elements of the discrete sites as one numbered list of variables."""

import math
from collections.abc import Mapping

import numpy as np

from pullback.bayes.model.tracing.finite import Finite


class Variables:
    """In site order, then in C order. Variable i takes `counts[i]` values from `lows[i]` up."""

    def __init__(self, sites: Mapping[str, Finite]) -> None:
        self.sites = sites
        sizes = [site.size for site in sites.values()]
        bounds = np.array([site.bounds for site in sites.values()], int)
        self.owners = np.repeat(np.arange(len(sites)), sizes)
        self.lows = bounds[self.owners, 0]
        self.counts = bounds[self.owners, 1] - self.lows + 1
        ends = np.cumsum(sizes).tolist()
        self.spans = {
            name: slice(end - size, end) for name, size, end in zip(sites, sizes, ends, strict=True)
        }

    def __len__(self) -> int:
        return len(self.counts)

    def names(self, variables: np.ndarray) -> list[str]:
        """The sites that these are elements of."""
        names = list(self.sites)
        return [names[owner] for owner in np.unique(self.owners[variables])]

    def log_combinations(self, variables: np.ndarray) -> float:
        return math.fsum(np.log(self.counts[variables]))
