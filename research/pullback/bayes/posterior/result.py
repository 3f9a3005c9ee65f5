"""The result of sampling: a run with its warnings, printed, plotted, exported and saved."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pullback.bayes.posterior import advice, store
from pullback.bayes.posterior.arviz_export import to_arviz
from pullback.bayes.posterior.draws import Sites, extremes
from pullback.bayes.posterior.nuts_run import STATS, NutsRun
from pullback.display.blocks import Block, Fields, Heading, Note
from pullback.display.result import Result

if TYPE_CHECKING:
    import pandas as pd

    from pullback.display.figures import Plot


class Posterior(NutsRun, Result):
    """Constrained `draws` by site, each (chains, draws, ...), and the `stats` of NUTS."""

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to distrust the draws, each with what to try. Empty if none was found."""
        return advice.review(self)

    def plot_trace(self, sites: Sites = None) -> Plot:
        """Each scalar's histogram and trace by chain, with divergences marked."""
        from pullback.bayes.posterior import plots

        chosen = self.leading_sites() if sites is None else sites
        return plots.trace(self._scalars(chosen), self._per_draw("diverging"))

    def to_arviz(self) -> Any:
        """The posterior and sample_stats groups, in the container of the installed ArviZ."""
        stats = {theirs: self._per_draw(ours) for ours, theirs in STATS.items()}
        return to_arviz(self.draws, stats)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the posterior into `folder`, for `pullback.load`."""
        store.save(self, folder, overwrite)

    def run_blocks(self) -> list[Block]:
        """How the run went, and its notes and warnings."""
        facts = self.facts()
        fields = {
            "Draws": "{chains} × {draws:,} after {warmup:,} of warm-up, {engine} engine",
            "Steps per draw": "{mean_steps:.1f} (deepest tree {max_depth})",
            "Divergences": "{divergences:,}",
            "Least E-BFMI": "{min_e_bfmi:.2f}",
            **({"Seconds": "{seconds:.3g}"} if facts["seconds"] else {}),
        }
        shown = Fields({label: text.format(**facts) for label, text in fields.items()})
        return [shown, *self.notes, *map(Note, self.warnings)]

    def blocks(self) -> list[Block]:
        return [Heading("Posterior"), *self.summary_blocks(), *self.run_blocks()]

    def to_frame(self) -> pd.DataFrame:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        table = self.summary()
        return {
            **self.facts(),
            **extremes(table),
            "summary": table,
            "levels": self.levels,
            "notes": self.notes,
            "warnings": self.warnings,
        }
