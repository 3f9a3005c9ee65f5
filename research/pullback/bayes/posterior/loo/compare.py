"""`compare`: models of the same data, ranked by how well they predict what they have not seen."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pullback.bayes.posterior.loo.comparable import aligned, densities, hides_data, mismatch
from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.display.blocks import Block, Heading, Note, Picture, Table
from pullback.display.result import Result
from pullback.errors import InputError

if TYPE_CHECKING:
    from pullback.display.figures import Plot

SMALL_DIFFERENCE = 4.0  # below which its standard error is unreliable (arXiv 2008.10296)


def compare(models: Mapping[str, Any]) -> Comparison:
    """Rank models of the same observations by their expected log predictive density (elpd).

    Args:
        models: Two or more by name. Each is a posterior or a fit, whose `loo()` is used, or a
            result of `loo()` or `kfold()`.

    Returns:
        The ranking, with each difference from the best and its standard error.

    Raises:
        InputError: If the models differ in their data, weights, censoring or folds, or if one gives
            a probability where the other's density cannot stand for one.

    Examples:
        >>> pb.compare({"counties": fit, "one level": pb.fit("log_radon ~ floor", homes)})
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise InputError('compare takes two or more models by name: compare({"a": one, "b": two}).')
    for name, model in models.items():
        if not isinstance(model, Elpd) and not hasattr(model, "loo"):
            raise InputError(
                f"compare: {name!r} is a {type(model).__name__}, not a posterior, a fit or a "
                "result of loo() or kfold(). For a run, pass its .result."
            )
    estimates = {str(n): m if isinstance(m, Elpd) else m.loo() for n, m in models.items()}
    if any(e.counts is not None for e in estimates.values()):
        estimates = {name: e.singly or e for name, e in estimates.items()}
    estimates = {name: aligned(e, next(iter(estimates.values()))) for name, e in estimates.items()}
    for (first, one), (name, other) in itertools.combinations(estimates.items(), 2):
        if cause := mismatch(one, other):
            raise InputError(f"{first!r} and {name!r} cannot be compared: {cause}")
    return Comparison(dict(sorted(estimates.items(), key=lambda item: -item[1].elpd)))


@dataclass(repr=False, eq=False)
class Comparison(Result):
    """Models ranked by how well they predict, from `pb.compare`.

    Attributes:
        estimates: Each model's `Elpd` by name, the best first.
    """

    estimates: dict[str, Elpd]

    def to_frame(self) -> pd.DataFrame:
        """A row for each model, the best first.

        Returns:
            `elpd` and its `se`; `elpd_diff`, the difference from the best, and its `se_diff`; and
                `p`, the effective number of parameters.
        """
        best = next(iter(self.estimates.values()))
        with np.errstate(invalid="ignore"):  # an elpd may be -inf
            rows = [
                (e.elpd, e.se, e.elpd - best.elpd, e.se_of(e.pointwise - best.pointwise), e.p)
                for e in self.estimates.values()
            ]
        index = pd.Index(list(self.estimates), name="model")
        return pd.DataFrame(rows, index, ["elpd", "se", "elpd_diff", "se_diff", "p"])

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the ranking."""
        found = [f"{name}: {text}" for name, e in self.estimates.items() for text in e.warnings]
        if hidden := [name for name, e in self.estimates.items() if hides_data(e)]:
            found.append(
                f"The data of {', '.join(hidden)} are inside a factor, so nothing shows whether "
                "the models have the same data, weights and censoring. Make sure that they do."
            )
        elif len(set(map(densities, self.estimates.values()))) > 1:
            found.append(
                "Some models give the response a probability and some a density. The density is "
                "spread widely enough to stand for the probability of each whole number."
            )
        return found

    def plot(self) -> Plot:
        """Each model's difference from the best, with one and two standard errors."""
        from pullback.display.figures import figure, literal

        table = self.to_frame()
        plot, rows = figure(7, 0.9 + 0.35 * len(table)), np.arange(len(table))
        axes, difference, se = plot.subplots(), table["elpd_diff"], table["se_diff"]
        axes.axvline(0, color="0.8", linewidth=0.8)
        axes.hlines(rows, difference - 2 * se, difference + 2 * se, linewidth=1)
        axes.hlines(rows, difference - se, difference + se, linewidth=3.5)
        axes.plot(difference, rows, "o", markersize=5, markerfacecolor="white")
        axes.set_yticks(rows, list(map(literal, table.index)))
        axes.set_ylim(len(table) - 0.5, -0.5)
        axes.set_xlabel("elpd less the best model's, with 1 and 2 standard errors")
        return plot

    def blocks(self) -> list[Block]:
        table, (best, estimate) = self.to_frame(), next(iter(self.estimates.items()))
        gaps, errors = -table["elpd_diff"], table["se_diff"]
        if not np.isfinite(errors).all():
            verdict = "The differences have no standard error, so the ranking is not established."
        elif rivals := ", ".join(table.index[gaps < np.maximum(SMALL_DIFFERENCE, 2 * errors)][1:]):
            verdict = f"{best} predicts best, but the data do not tell it from {rivals}."
        else:
            verdict = f"{best} predicts best, by more than two standard errors."
        if unsure := [name for name, e in self.estimates.items() if len(e.unreliable)]:
            verdict += f" This rests on unreliable estimates for {', '.join(unsure)}."
        return [
            Heading(f"Model comparison: {estimate.method}, {estimate.size:,} observations"),
            Table(table, formats=dict.fromkeys(table.columns, ",.1f"), index=True),
            verdict,
            *map(Note, self.warnings),
        ]

    def illustrated(self) -> list[Block]:
        return [*self.blocks(), Picture(self.plot().png(), "Differences in elpd")]

    def to_dict(self) -> dict[str, Any]:
        return {"models": self.to_frame(), "warnings": self.warnings}
