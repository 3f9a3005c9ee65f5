"""Draws by site and their summary, whatever method made them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.labels import Labels
from pullback.bayes.posterior.scalars import Scalars
from pullback.display.blocks import Block, Table
from pullback.errors import InputError, nearest

if TYPE_CHECKING:
    import pandas as pd

    from pullback.display.figures import Plot

Sites = str | Sequence[str] | None

SHOWN_ROWS = 40
_FORMATS = {"mcse_mean": ".2g", "ess_bulk": ",.0f", "ess_tail": ",.0f", "r_hat": ".3f"}


@dataclass(repr=False, eq=False)
class Draws:
    """Constrained `draws` by site, each (chains, draws, ...)."""

    draws: dict[str, np.ndarray]
    labels: Labels = field(default_factory=Labels, kw_only=True)

    @property
    def shape(self) -> tuple[int, int]:
        """(chains, draws); less than was asked for if the run was interrupted."""
        chains, draws = next(iter(self.draws.values())).shape[:2]
        return chains, draws

    def summary(self, sites: Sites = None, level: float = 0.9) -> pd.DataFrame:
        """A row per scalar, with the quantiles that bound the central interval of this `level`.

        Constants, such as a Cholesky factor's zeros, get NaN diagnostics.
        """
        import pandas as pd

        from pullback.bayes.posterior.row_index import row_index

        shares, scalars = interval(level), self._scalars(sites)
        index = row_index(scalars.labels())
        table = pd.DataFrame(scalars.describe(), index, list(diagnostics.COLUMNS))
        if level == 0.9:
            return table
        table[["q5", "q95"]] = scalars.quantiles(shares)
        return table.rename(columns={"q5": f"q{100 * shares[0]:g}", "q95": f"q{100 * shares[1]:g}"})

    def probabilities(self, site: str) -> pd.DataFrame:
        """A row per element of a discrete site, with the share of its draws at each value."""
        import pandas as pd

        from pullback.bayes.posterior.row_index import row_index

        index, draws = row_index(self._scalars(site).labels()), self.draws[site]
        if draws.dtype.kind not in "biu":
            raise InputError(f"{site!r} is not discrete. `summary` describes it.")
        rows = draws.reshape(math.prod(self.shape), len(index))
        return pd.DataFrame({v: (rows == v).mean(axis=0) for v in np.unique(rows).tolist()}, index)

    def plot_forest(self, sites: Sites = None, level: float = 0.9) -> Plot:
        """Each scalar's median with its 50% interval, and that of this `level`."""
        from pullback.bayes.posterior import plots

        scalars = self._scalars(self.leading_sites() if sites is None else sites)
        return plots.forest(scalars, interval(level))

    def leading_sites(self) -> list[str]:
        """The sites that are printed and plotted by default: the smallest, in model order."""
        sizes = {name: array[0, 0].size for name, array in self.draws.items() if array.size}
        ranked = sorted(sizes, key=sizes.__getitem__)
        fitting = int(np.sum(np.cumsum([sizes[name] for name in ranked]) <= SHOWN_ROWS))
        chosen = set(ranked[: max(1, fitting)])
        return [name for name in sizes if name in chosen]

    def summary_blocks(self) -> list[Block]:
        """The summary of the leading sites, and a count of the rows left out."""
        table = self.summary(self.leading_sites()).head(SHOWN_ROWS)
        blocks: list[Block] = [summary_table(table)]
        if hidden := len(Scalars(self.draws)) - len(table):
            blocks.append(f"{hidden:,} more rows are in the full summary.")
        return blocks

    def _scalars(self, sites: Sites) -> Scalars:
        names = self.draws if sites is None else [sites] if isinstance(sites, str) else sites
        for name in names:
            if name not in self.draws:
                raise InputError(f"There are no draws of {name!r}.{nearest(str(name), self.draws)}")
        return Scalars({name: self.draws[name] for name in names}, self.labels)


def interval(level: object) -> tuple[float, float]:
    """The shares at which a central interval begins and ends."""
    if not isinstance(level, float) or not 0 < level < 1:
        raise InputError(f"level is a share between 0 and 1, such as 0.9, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def summary_table(summary: pd.DataFrame) -> Table:
    """A summary as it is printed, with enough digits to tell each row's quantiles apart."""
    shown = summary.drop(columns="mcse_mean")
    with np.errstate(all="ignore"):
        spread = np.log10(shown["mean"].abs() / shown["sd"]).to_numpy()
    digits = int(np.clip(np.max(spread, initial=0, where=np.isfinite(spread)) + 3, 4, 14))
    located = dict.fromkeys(("mean", "q5", "q50", "q95"), f".{digits}g")
    return Table(shown, formats=_FORMATS | located | {"sd": ".3g"}, index=True)


def extremes(summary: pd.DataFrame) -> dict[str, float]:
    return {
        "max_r_hat": summary["r_hat"].max(),
        "min_ess_bulk": summary["ess_bulk"].min(),
        "min_ess_tail": summary["ess_tail"].min(),
    }
