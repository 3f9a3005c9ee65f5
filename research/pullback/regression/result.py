"""A fitted formula."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from pullback.bayes.posterior import store
from pullback.bayes.posterior.draws import Draws, extremes, pooled, summary_table
from pullback.bayes.posterior.result import Posterior
from pullback.data.tables.table import DataTable, read_table
from pullback.display.blocks import Block, Fields, Heading, Table
from pullback.display.result import Result
from pullback.migrations.posteriors import FIT
from pullback.regression.effects import Averages, Names
from pullback.regression.fitted import FittedFormula
from pullback.regression.hypothesis import hypothesis
from pullback.regression.layout import Layout
from pullback.regression.legacy.layouts import OLD_LAYOUTS, OldLayout
from pullback.regression.predict import Options, Prediction, log_likelihood, predict, predict_draws
from pullback.regression.prior_choice import compact
from pullback.regression.prior_draws import PriorDraws, under_two_defaults

if TYPE_CHECKING:
    from pullback.bayes.model.density import Density
    from pullback.display.figures import Plot
    from pullback.regression.build import Specification

Source = pd.DataFrame | str | os.PathLike[str]

MANIFEST = "fit.json"
_OF_DATA = ("loo", "kfold", "check")
_POSTERIORS = ("warnings", *_OF_DATA, "to_arviz", "plot_trace", "plot_pairs", "plot_forest")


@dataclass(repr=False, eq=False)
class Fit(Result):
    """A fitted formula, from `pb.fit`.

    It also has the `warnings`, `loo`, `kfold`, `check`, `to_arviz`, `plot_trace`, `plot_pairs` and
    `plot_forest` of a `Posterior`.

    Attributes:
        posterior: Its `draws` are in the data's units, and named as the summary's rows. Among them,
            `b(g:x)` has the group-level effects of x by g, as (chains, draws, levels).
        latent: The draws of the underlying NumPyro model's sites, without the group-level effects.
    """

    posterior: Posterior
    layout: Layout
    latent: Draws = field(default_factory=dict)

    def __post_init__(self) -> None:
        posterior = self.posterior
        self.interrupted, posterior.reopen_with = posterior.interrupted, "table=table"
        posterior.labels, posterior.parameters = self.layout.labels, self.layout.parameters

    def __getattr__(self, name: str) -> Any:
        if name not in _POSTERIORS:
            raise AttributeError(f"'Fit' object has no attribute {name!r}")
        if name in _OF_DATA and isinstance(self.posterior.method, PriorDraws):
            return self.posterior.method.refuse
        return getattr(self.posterior, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_POSTERIORS]

    def with_model(self, model: Callable[[], tuple[Specification, Draws]]) -> Fit:
        """This fit, given a function that is called on first need for its model and `latent`."""
        self.posterior.model = FittedFormula(self.posterior, self.layout.formula, model)
        self.posterior.model.categories = self.categories
        return self

    def on_table(self, table: Callable[[], Source]) -> Fit:
        """A stored fit with the table that it was made from, which is examined on first use."""

        def model() -> tuple[Specification, Draws]:
            from pullback.regression.build import Specification
            from pullback.regression.legacy.draws import reopened

            layout, rows = self.layout, own_table(table())
            if isinstance(layout, OldLayout):
                return reopened(layout, rows, self.posterior, self.latent)
            return Specification.of_fit(layout, rows, layout.given_priors), self.latent

        return self.with_model(model)

    @property
    def spec(self) -> Specification:
        """The formula on its table."""
        return cast(FittedFormula, self.posterior.fitted).spec

    @property
    def density(self) -> Density:
        """The lowered NumPyro model, with standardised parameters and the response as site `y`."""
        return self.spec.density

    @property
    def priors(self) -> dict[str, str]:
        """Every prior, in the form that `fit` takes."""
        return self.layout.priors

    @property
    def categories(self) -> list[str]:
        """The labels of a response that has them, in the model's order."""
        return self.layout.categories

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """A row for each coefficient, standard deviation, correlation and other parameter.

        Args:
            level: The probability of the central interval.

        Returns:
            Each one's mean, standard deviation, quantiles and convergence diagnostics.
        """
        return self.posterior.summary(self.layout.parameters, level)

    def group_effects(self, level: float = 0.9) -> pd.DataFrame:
        """Each level's deviations from the coefficients, as lme4's `ranef` gives them.

        Args:
            level: The probability of the central interval.

        Returns:
            The columns of `summary`, indexed by group, effect and the group's level.
        """
        groups = self.layout.groups
        rows = [(g.name, e, ":".join(own)) for g in groups for e in g.effects for own in g.levels]
        table = self.posterior.summary([name for g in groups for name in g.effect_names], level)
        return table.set_axis(pd.MultiIndex.from_tuples(rows, names=("group", "effect", "level")))

    def hypothesis(
        self, claims: str | Sequence[str] | Mapping[str, str], level: float | None = None
    ) -> pd.DataFrame:
        """The evidence for claims about the rows of the summary, as brms gives it.

        Args:
            claims: One or more, such as `"x > 0"` or `"f[T.b] = 2 * f[T.c]"`. A dict labels them.
            level: The interval's probability. By default it is 0.9, and 0.95 for an equality.

        Returns:
            A row for each claim: the `mean`, `sd`, `lower` and `upper` of its left side minus its
            right, its `evidence_ratio` and its `probability`. For `<` and `>` the ratio is the
            posterior odds. For `=` it is the Savage-Dickey Bayes factor, which is NaN, with a
            warning, if it would depend on a default prior or too few draws lie near the point.

        Examples:
            >>> fit.hypothesis(["floor < 0", "exp(floor) < 0.6"])
        """

        @functools.cache
        def priors() -> tuple[Draws, Draws] | None:
            if not self.layout.given_priors:
                return None
            return under_two_defaults(self.spec, self.posterior.seed)

        return hypothesis(claims, self.layout.parameters, self.posterior.draws, level, priors)

    def predict(
        self,
        table: Source,
        *,
        level: float = 0.9,
        noise: bool = False,
        trials: int | str | None = None,
        groups: bool = True,
        seed: int = 0,
        parameter: str | None = None,
    ) -> pd.DataFrame:
        """The expected response for each row of a table.

        Args:
            table: A DataFrame or a path, with the formula's predictors.
            level: The probability of the central interval.
            noise: Let `sd`, `lower` and `upper` describe a new observation, and not its mean.
            trials: A number or a column, to get a binomial fit's counts and not probabilities.
            groups: Include the groups' effects. Those of a new group are drawn at random.
            seed: The seed of the noise and of new groups' effects.
            parameter: One to predict in place of the response, such as `"sigma"`.

        Returns:
            `mean`, `sd`, `lower` and `upper` for each row, or for each of its categories or
            responses. They are NaN where a value is missing. Rows that the fitted data do not
            determine get a warning, and 1 in a column `new_group`, `extrapolated` or
            `not_estimable`.

        Examples:
            >>> fit.predict(homes[:3], noise=True)
        """
        return predict(self._prediction(noise, trials, groups, seed, parameter), table, level)

    def predict_draws(
        self,
        table: Source,
        *,
        noise: bool = False,
        trials: int | str | None = None,
        groups: bool = True,
        seed: int = 0,
        parameter: str | None = None,
    ) -> np.ndarray:
        """The draws that `predict` summarises.

        Args:
            table: A DataFrame or a path, with the formula's predictors.
            noise: Draw new observations, and not their means.
            trials: A number or a column, to get a binomial fit's counts and not probabilities.
            groups: Include the groups' effects. Those of a new group are drawn at random.
            seed: The seed of the noise and of new groups' effects.
            parameter: One to predict in place of the response, such as `"sigma"`.

        Returns:
            An array of (draws, rows). Several responses, or the probabilities of `categories`,
            lie on a last axis. A new observation in categories is its position among them.
        """
        return predict_draws(self._prediction(noise, trials, groups, seed, parameter), table)

    def marginal_effects(
        self,
        names: Names = None,
        table: Source | None = None,
        *,
        by: Names = None,
        level: float = 0.9,
        groups: bool = True,
        parameter: str | None = None,
    ) -> pd.DataFrame:
        """How the expected response changes with each named column, averaged over the rows.

        Args:
            names: One or more predictors. The default is all of them.
            table: The rows to average over. The default is those that were fitted.
            by: One or more columns, within whose levels to average. An effect that varies between
                groups is that of their population, unless this names the groups.
            level: The probability of the central interval.
            groups: Include the groups' effects.
            parameter: One to use in place of the response, such as `"sigma"`.

        Returns:
            `mean`, `sd`, `lower` and `upper` of each numeric predictor's slope. For a factor, or a
            column that had two values in the fit, they are of each level minus the first.

        Examples:
            >>> fit.marginal_effects("log_uranium", by="floor")
        """
        averages = self._averages(table, by, groups, parameter)
        return averages.frame(averages.marginal(names), level)

    def contrasts(
        self,
        name: str,
        values: Sequence[Any] | None = None,
        table: Source | None = None,
        *,
        pairwise: bool = False,
        ratio: bool = False,
        by: Names = None,
        level: float = 0.9,
        groups: bool = True,
        parameter: str | None = None,
    ) -> pd.DataFrame:
        """The average response with a column at each of `values`, minus that at the first.

        Args:
            name: The column that is set in every row.
            values: Two or more of its values. The default is a factor's levels.
            table: The rows to average over. The default is those that were fitted.
            pairwise: Compare all pairs of values.
            ratio: Divide the averages, and do not subtract them.
            by: One or more columns, within whose levels to average.
            level: The probability of the central interval.
            groups: Include the groups' effects.
            parameter: One to use in place of the response, such as `"sigma"`.

        Returns:
            `mean`, `sd`, `lower` and `upper` of each comparison.

        Examples:
            >>> fit.contrasts("log_uranium", [-0.5, 0.5])
        """
        averages = self._averages(table, by, groups, parameter)
        return averages.frame(averages.contrasts(name, values, pairwise, ratio), level)

    def plot_effect(
        self,
        name: str,
        table: Source | None = None,
        *,
        by: Names = None,
        level: float = 0.9,
        groups: bool = True,
        parameter: str | None = None,
    ) -> Plot:
        """The average response as a column goes over its range, drawn over the data.

        Args:
            name: The column on the horizontal axis.
            table: The rows to average over. The default is those that were fitted.
            by: One or more columns, whose levels each get a curve.
            level: The probability of the band.
            groups: Include the groups' effects.
            parameter: One to draw in place of the response, such as `"sigma"`.

        Returns:
            A figure. It shows a count with an exposure as a rate, and a censored time as survival.
        """
        from pullback.regression import plots

        return plots.effect(self._averages(table, by, groups, parameter), name, level)

    def plot_groups(self, group: str | None = None, level: float = 0.9) -> Plot:
        """Each level's deviations with their intervals, sorted and labelled.

        Args:
            group: The grouping to draw. The default is all of them.
            level: The probability of the central interval.

        Returns:
            A figure, with a panel for each effect.
        """
        from pullback.regression import plots

        return plots.groups(self.layout, self.posterior.draws, group, level)

    def log_likelihood(self, table: Source | None = None, *, seed: int = 0) -> np.ndarray:
        """The log density of each row's response, times its weight.

        Args:
            table: Rows with their responses. The default is those that were fitted.
            seed: The seed of new groups' effects.

        Returns:
            An array of (draws, rows), with NaN for a row of `table` that lacks a value.
        """
        if table is None:
            (terms,) = self.posterior.log_likelihood().values()
            return pooled(terms)
        return log_likelihood(self._prediction(False, None, True, seed, None), table)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the fit, without its data, for `pullback.load`.

        Args:
            folder: Where `fit.json` and the draws go.
            overwrite: Replace a fit that is already there.
        """
        document, groups = self.posterior.to_stored()
        document = FIT.stamped(document | {"layout": dataclasses.asdict(self.layout)})
        store.save(folder, MANIFEST, document, {**groups, "latent": self.latent}, overwrite)

    def blocks(self) -> list[Block]:
        layout = self.layout
        read = layout.rows + layout.dropped
        rows = f"{layout.rows:,} of {read:,}" if layout.dropped else layout.rows
        model = {"Family": layout.family, "Link": layout.link, "Rows": rows}
        terms = {k: v for own in layout.predictors.values() for k, v in own.terms.items()}
        model |= {f"Levels of {group.name}": len(group.levels) for group in layout.groups}
        formula = layout.parsed()
        place = "the predictors' means" if formula.mean.centred and not formula.inner else "zero"
        return [
            Heading(layout.formula),
            Fields(model),
            *([Table(pd.DataFrame(layout.columns), "Columns read")] if layout.columns else []),
            summary_table(self.summary()),
            Heading(f"Priors (the intercept's applies at {place})"),
            Fields(compact(self.priors, terms)),
            Heading("Sampler"),
            *self.posterior.method_blocks(),
        ]

    def to_frame(self) -> pd.DataFrame:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        layout, table = self.layout, self.summary()
        return {
            "formula": layout.formula,
            "family": layout.family,
            "link": layout.link,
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

    def _prediction(self, *options: Any) -> Prediction:
        return Prediction(self.layout, self.posterior.draws, Options(*options))

    def _averages(
        self, table: Source | None, by: Names, groups: bool, parameter: str | None
    ) -> Averages:
        rows = self.spec.design.table if table is None else read_table(table)
        prediction = self._prediction(False, None, groups, 0, parameter)
        return Averages(prediction, rows, by, table is None)


def own_table(source: Source) -> DataTable:
    """The table as it is now, whatever the caller does to a DataFrame later."""
    return read_table(source.copy() if isinstance(source, pd.DataFrame) else source)


def load_fit(folder: str | os.PathLike[str]) -> Fit:
    """The fit that `Fit.save` wrote into `folder`, in this version or an earlier one."""
    with store.opened(folder, MANIFEST, FIT) as (document, groups):
        kind = OLD_LAYOUTS.get(document["layout"].get("made_in_format"), Layout)
        posterior = Posterior.from_stored(document, groups)
        return Fit(posterior, kind.from_json(document["layout"]), groups["latent"])
