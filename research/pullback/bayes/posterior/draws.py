"""Draws by site and their summary, whatever method made them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pullback.bayes.posterior import diagnostics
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

    @property
    def shape(self) -> tuple[int, int]:
        """(chains, draws); less than was asked for if the run was interrupted."""
        chains, draws = next(iter(self.draws.values())).shape[:2]
        return chains, draws

    def summary(self, sites: Sites = None) -> pd.DataFrame:
        """A row per scalar. Constants, such as a Cholesky factor's zeros, get NaN diagnostics."""
        import pandas as pd

        scalars = self._scalars(sites)
        index = pd.Index(scalars.labels(), name="parameter")
        return pd.DataFrame(scalars.describe(), index, list(diagnostics.COLUMNS))

    def plot_forest(self, sites: Sites = None) -> Plot:
        """Each scalar's median with its 50% and 90% intervals."""
        from pullback.bayes.posterior import plots

        return plots.forest(self._scalars(self.leading_sites() if sites is None else sites))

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
        return Scalars({name: self.draws[name] for name in names})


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
