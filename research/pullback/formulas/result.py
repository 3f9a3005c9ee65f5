"""A fitted formula."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pullback.bayes.posterior import store
from pullback.bayes.posterior.draws import Sites, extremes, summary_table
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import check_seed
from pullback.display.blocks import Block, Fields, Heading, Table
from pullback.display.result import Result
from pullback.formulas.aliasing import Alias
from pullback.formulas.design import restored
from pullback.formulas.layout import GroupLayout, Layout
from pullback.formulas.predict import predict

if TYPE_CHECKING:
    from pullback.display.figures import Plot

FORMAT = 2
MANIFEST = "fit.json"


@dataclass(repr=False, eq=False)
class Fit(Result):
    """`posterior` holds the draws in the data's units, under the names of the summary's rows.

    Beside those, `b(g:x)` is each group's deviation in the effect x, as (chains, draws, levels).
    """

    posterior: Posterior
    layout: Layout

    def __post_init__(self) -> None:
        self.interrupted = self.posterior.interrupted

    @property
    def priors(self) -> dict[str, str]:
        """Every prior, in the form that `fit` takes."""
        return self.layout.priors

    @property
    def warnings(self) -> list[str]:
        return self.posterior.warnings

    def summary(self) -> pd.DataFrame:
        """A row for each coefficient, standard deviation and correlation."""
        return self.posterior.summary(self.layout.parameters)

    def group_effects(self) -> pd.DataFrame:
        """Each level's deviations from the coefficients, indexed by group, effect and level."""
        groups = self.layout.groups
        rows = [
            (g.name, e, ":".join(level)) for g in groups for e in g.effects for level in g.levels
        ]
        table = self.posterior.summary([name for group in groups for name in group.effect_names])
        return table.set_axis(pd.MultiIndex.from_tuples(rows, names=("group", "effect", "level")))

    def predict(
        self,
        table: pd.DataFrame | str | os.PathLike[str],
        *,
        level: float = 0.9,
        noise: bool = False,
        trials: int | str | None = None,
        groups: bool = True,
        seed: int = 0,
    ) -> pd.DataFrame:
        """The expected response for each row: `mean`, `sd` and the `lower` and `upper` bounds.

        With `noise`, the last three describe a new observation and not its mean. A group that the
        fit has not seen gets seeded draws from the groups' distribution, shared by its rows;
        `groups=False` sets all group effects to zero. A binomial fit gives probabilities, or
        counts out of `trials` (a number or a column). A row with a missing value gives NaN.

        Where the fitted data do not determine some row's prediction, there is a warning and a
        further column that is 1 in those rows: `new_group`, `extrapolated` or `not_estimable`.
        """
        check_seed(seed)
        draws = self.posterior.draws
        return predict(self.layout, draws, table, level, noise, trials, groups, int(seed))

    def plot_trace(self, sites: Sites = None) -> Plot:
        return self.posterior.plot_trace(self.layout.parameters if sites is None else sites)

    def plot_forest(self, sites: Sites = None) -> Plot:
        return self.posterior.plot_forest(self.layout.parameters if sites is None else sites)

    def to_arviz(self) -> Any:
        return self.posterior.to_arviz()

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the fit, without its data, into `folder` for `pullback.load`."""
        extra = {"format": FORMAT, "layout": dataclasses.asdict(self.layout)}
        store.save(self.posterior, folder, overwrite, MANIFEST, extra)

    def blocks(self) -> list[Block]:
        layout = self.layout
        read = layout.rows + layout.dropped
        rows = f"{layout.rows:,} of {read:,}" if layout.dropped else layout.rows
        model = {"Family": layout.family, "Rows": rows}
        model |= {f"Levels of {group.name}": len(group.levels) for group in layout.groups}
        return [
            Heading(layout.formula),
            Fields(model),
            *([Table(pd.DataFrame(layout.columns), "Columns read")] if layout.columns else []),
            summary_table(self.summary()),
            Heading("Priors (the intercept's applies at the predictors' means)"),
            Fields(self.priors),
            Heading("Sampler"),
            *self.posterior.run_blocks(),
        ]

    def to_frame(self) -> pd.DataFrame:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        layout, table = self.layout, self.summary()
        return {
            "formula": layout.formula,
            "family": layout.family,
            "rows": layout.rows,
            "dropped": layout.dropped,
            "columns": layout.columns,
            **self.posterior.facts(),
            **extremes(table),
            "groups": {group.name: len(group.levels) for group in layout.groups},
            "summary": table,
            "priors": self.priors,
            "notes": self.posterior.notes,
            "warnings": self.warnings,
        }


def load_fit(folder: str | os.PathLike[str]) -> Fit:
    posterior, document = store.load(Posterior, folder, MANIFEST, FORMAT)
    with store.reading(Path(folder) / MANIFEST):
        stored = document["layout"]
        groups = [
            GroupLayout(
                group["name"], group["effects"], [tuple(level) for level in group["levels"]]
            )
            for group in stored["groups"]
        ]
        stored |= {"groups": groups, "state": restored(stored["state"])}
        if document["format"] == 1:
            stored["format1"] = True
        elif stored["aliases"] is not None:
            stored["aliases"] = [Alias(**alias) for alias in stored["aliases"]]
        layout = Layout(**stored)
    return Fit(posterior, layout)
