"""`Posterior`: draws with their labels, their model and a record of the method that made them."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.bayes.posterior import advice, store
from pullback.bayes.posterior.arviz_export import model_groups, sample_stats, to_arviz
from pullback.bayes.posterior.deferred import at_hand, shapes_of
from pullback.bayes.posterior.draws import (
    SHOWN_ROWS,
    Draws,
    Fingerprint,
    Labels,
    Scalars,
    Sites,
    extremes,
    interval,
    smallest_sites,
    summary_table,
)
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.level_axes import level_labels, with_plates
from pullback.bayes.posterior.method import Method, method_from_json
from pullback.display.blocks import Block, Fields, Heading, Note
from pullback.display.records import write_csv
from pullback.display.result import Result
from pullback.errors import InputError, nearest
from pullback.migrations.format import Document
from pullback.migrations.posteriors import POSTERIOR

if TYPE_CHECKING:
    import pandas as pd

    from pullback.bayes.model.bound import BoundModel
    from pullback.bayes.model.density import Density
    from pullback.bayes.posterior.checks.report import Check
    from pullback.bayes.posterior.loo.elpd import Elpd
    from pullback.display.figures import Plot


@dataclass(repr=False, eq=False)
class Posterior(Result):
    """The draws of a model's sites, from `sample`, `laplace` or `pathfinder`.

    After `sample` it also has `divergences` and `stats` (NUTS's statistics, by transition), and
    after an approximation `pareto_k`.

    Attributes:
        draws: A dict with each site's draws, of shape (chains, draws, ...), as NumPyro's
            `get_samples(group_by_chain=True)` gives them.
        method: The settings and diagnostics of the algorithm that made them.
        labels: The names of the sites' axes, and of the positions along them.
        levels: The names behind the codes of each label column, if the data came from a table.
        fingerprint: Checksums by which stored draws recognise their model and data.
        model: The model with its data, or None. It is not saved or pickled.
        reopen_with: The argument of `load` that supplies a missing model, for error messages.
        parameters: The sites that are plotted and checked by default.
    """

    draws: Draws
    method: Method
    labels: Labels = field(default_factory=Labels)
    levels: dict[str, list[str]] = field(default_factory=dict)
    fingerprint: Fingerprint = field(default_factory=dict)
    model: Fitted | None = None
    reopen_with: str = "model=pb.lower(model, *args)"
    parameters: list[str] | None = None

    @classmethod
    def of(cls, density: Density, draws: Draws, method: Method) -> Posterior:
        """What a method returns: its `draws` of the sites of `density`, and its record."""
        method.derived = [n for n in density.source.joint.names("value") if n not in density.sites]
        return cls(draws, method, model=Fitted(method, lambda: density, draws.copy()))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Posterior:
        """What `save` wrote into `folder`, in this version or an earlier one."""
        with store.opened(folder, store.MANIFEST, POSTERIOR) as stored:
            return cls.from_stored(*stored)

    @classmethod
    def from_stored(cls, document: Document, groups: store.Groups) -> Posterior:
        """The inverse of `to_stored`."""
        method = method_from_json(document["method"], document["record"], groups["stats"])
        method.facts()  # which fails if a statistic is missing
        draws = {name: groups["draws"][str(name)] for name in document["sites"]}
        labels = Labels(**document["labels"])
        return cls(draws, method, labels, document["levels"], document["fingerprint"])

    def to_stored(self) -> tuple[Document, store.Groups]:
        """Everything but the model, as the entries of a manifest and as arrays."""
        document = {
            "sites": list(self.draws),
            "interrupted": self.interrupted,
            "method": self.method.name,
            "record": self.method.to_json(),
            "labels": dataclasses.asdict(self.labels),
            "levels": self.levels,
            "fingerprint": self.fingerprint,
        }
        return document, {"draws": self.draws, "stats": self.method.stats}

    def attach(self, model: Callable[[], Density | BoundModel]) -> None:
        """Give stored draws their `model`, which is made and examined when it is first needed."""
        self.model = Fitted(self.method, model, self.draws.copy(), self.fingerprint)

    def describe_table(self, bound: BoundModel) -> None:
        """Add the notes on the model's table, and label axes with the table's levels."""
        self.method.notes[:0], self.levels = bound.notes, bound.levels
        if self.model:
            self.labels = level_labels(self.model, bound.levels)

    def announce(self, renamed: dict[str, str] | None = None) -> None:
        """Issue the warnings of a quick review, as coming from the caller of the method.

        `renamed` has that caller's own words for the options that they advise.
        """
        for text in self.method.review(at_hand(self.draws), self.labels, quick=True):
            for ours, theirs in (renamed or {}).items():
                text = text.replace(ours, theirs)
            warnings.warn(text, advice.SamplingWarning, stacklevel=3)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "method" or not hasattr(self.method, name):
            raise AttributeError(f"'Posterior' object has no attribute {name!r}")
        return getattr(self.method, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in dir(self.method) if name[0] != "_")]

    @property
    def fitted(self) -> Fitted:
        """`model`, for whatever cannot do without."""
        if self.model is None:
            raise InputError(
                "This needs the model and its data, which are not saved or pickled with the "
                f"draws. Open the saved folder with pb.load(folder, {self.reopen_with})."
            )
        return self.model

    @property
    def shape(self) -> tuple[int, int]:
        """(chains, draws); less than was asked for if the run was interrupted."""
        return self.method.shape

    @property
    def interrupted(self) -> bool:  # type: ignore[override]
        return self.method.interrupted

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to distrust the draws, each with what to try. Empty if none was found."""
        return self.method.review(at_hand(self.draws), self.labels, quick=False)

    def summary(self, sites: Sites = None, level: float = 0.9) -> pd.DataFrame:
        """Summarise the draws, with their convergence diagnostics.

        Args:
            sites: The sites to summarise. By default, all of them.
            level: The probability of the central interval whose ends are given.

        Returns:
            A row for each scalar, with its mean, sd, quantiles, Monte Carlo error, effective sample
                sizes and R-hat. A constant, such as a Cholesky factor's zero, has NaN diagnostics.
        """
        return self._scalars(list(self.draws) if sites is None else sites).summary(level)

    def probabilities(self, site: str) -> pd.DataFrame:
        """Give the posterior probability of each value of a discrete site.

        Args:
            site: The site's name.

        Returns:
            A row for each element and a column for each value, with the share of the draws.
        """
        import pandas as pd

        index, draws = self._scalars(site).index(), self.draws[site]
        if draws.dtype.kind not in "biu":
            raise InputError(f"{site!r} is not discrete. `summary` describes it.")
        rows = draws.reshape(math.prod(self.shape), len(index))
        return pd.DataFrame({v: (rows == v).mean(axis=0) for v in np.unique(rows).tolist()}, index)

    def predict(
        self,
        *args: Any,
        seed: int = 0,
        keep_sites: Sites = None,
        redraw_sites: Sites = None,
        **kwargs: Any,
    ) -> Draws:
        """Draw from the posterior predictive distribution.

        A latent site keeps its draws, unless it has an element for each row of an argument that has
        changed. Where the arguments leave that open, the error names the sites to choose for.

        Args:
            *args: The model's arguments. With none, the fitted data are replicated. If they leave
                some data out, or ask for a forecast that reads the data, those given are held
                fixed; if not, all are drawn anew.
            seed: The random seed.
            keep_sites: Latent sites whose elements are the fitted ones, by position. Any further
                elements, such as new groups, are drawn from the prior.
            redraw_sites: Latent sites to draw from the prior, given the other sites. So are the
                sites that depend on them, unless they are in `keep_sites`.
            **kwargs: The model's keyword arguments.

        Returns:
            An array of shape (chains, draws, ...) for each drawn or deterministic site.

        Examples:
            >>> posterior.predict(np.array([0.0, 2.0]))["y"].shape
            (4, 1000, 2)
        """
        return self.fitted.predict((args, kwargs), keep_sites, redraw_sites, seed)

    def log_likelihood(
        self, *args: Any, keep_sites: Sites = None, redraw_sites: Sites = None, **kwargs: Any
    ) -> Draws:
        """Compute each observation's term of the log density, at each draw.

        Args:
            *args: The model's arguments, with the data to score. With none, the fitted data.
            keep_sites: Latent sites whose elements are the fitted ones, as for `predict`.
            redraw_sites: Latent sites to draw from the prior, as for `predict`.
            **kwargs: The model's keyword arguments.

        Returns:
            An array of shape (chains, draws, ...) for each observed site and factor.
        """
        return self.fitted.log_likelihood((args, kwargs), keep_sites, redraw_sites)

    def loo(
        self,
        *,
        refits: int | None = None,
        moment_match: bool = True,
        sites: Sites = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Elpd:
        """Estimate leave-one-out cross-validation by Pareto-smoothed importance sampling.

        Args:
            refits: How many observations with too high a Pareto k may be left out of a new fit. By
                default it is 10, or fewer if they would take over 30 s.
            moment_match: Before a refit, try moving the draws towards the posterior without that
                observation.
            sites: The observed sites and factors whose terms count as observations.
            seed: The random seed of the refits.
            progress: Whether to show a progress bar.

        Returns:
            The expected log predictive density, in total and by observation, which `compare` takes.
        """
        from pullback.bayes.posterior.loo.estimate import loo

        return loo(self.fitted, sites, refits, seed, progress, moment_match)

    def kfold(
        self,
        folds: int = 10,
        *,
        groups: Any = None,
        sites: Sites = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Elpd:
        """Run K-fold cross-validation, with a refit for each fold.

        Args:
            folds: How many folds to make.
            groups: A label for each observation, or the name of a model's argument or a fit's
                column that has them. Groups are held out whole, to see how a new one is predicted.
            sites: The observed sites and factors whose terms count as observations.
            seed: Chooses the folds, and seeds the refits.
            progress: Whether to show a progress bar.

        Returns:
            The expected log predictive density, in total and by observation, which `compare` takes.
        """
        from pullback.bayes.posterior.loo.estimate import kfold

        return kfold(self.fitted, folds, groups, sites, seed, progress)

    def check(
        self,
        *,
        calibrate: int = 0,
        parameters: Sites = None,
        sites: Sites = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Check:
        """Check the draws, the model's fit to the data, and the influence of rows and priors.

        Args:
            calibrate: Add simulation-based calibration with so many refits, or 200 if True.
            parameters: The sites for which calibration and the priors' influence are shown. By
                default they are the top-level sites, or the rows of a fit's summary.
            sites: The observed sites to check. By default, all of them.
            seed: The random seed of the replicates and refits.
            progress: Whether to show a progress bar.

        Returns:
            The findings, each with what to do about it.
        """
        from pullback.bayes.posterior.checks.check import Checks

        checks = Checks(self.fitted, self.labels, sites, seed, progress)
        return checks.run(self.warnings, calibrate, parameters or self.parameters)

    def plot_forest(self, sites: Sites = None, level: float = 0.9) -> Plot:
        """Plot each scalar's median, with its 50% interval and a wider one.

        Args:
            sites: The sites to plot. By default, those of the printed summary.
            level: The probability of the wider interval.

        Returns:
            A Matplotlib figure of up to 200 scalars.
        """
        from pullback.bayes.posterior import plots

        return plots.forest(self._scalars(sites), interval(level))

    def plot_trace(self, sites: Sites = None) -> Plot:
        """Plot each scalar's histogram and trace by chain, with divergences marked.

        Args:
            sites: The sites to plot. By default, those of the printed summary.

        Returns:
            A Matplotlib figure of up to 12 scalars.
        """
        from pullback.bayes.posterior import plots

        return plots.trace(self._scalars(sites), self.method.diverging)

    def plot_pairs(self, sites: Sites = None) -> Plot:
        """Plot up to five scalars against each other, with divergences marked.

        Args:
            sites: The sites to choose from. Scalars in whose tails divergences gather come first.

        Returns:
            A Matplotlib figure.
        """
        from pullback.bayes.posterior import plots

        scalars, numbers = advice.suspects(at_hand(self.draws), self.labels, self.method)
        if sites is not None or self.parameters:
            scalars = self._scalars(sites)
            numbers = np.arange(min(len(scalars), advice.REVIEWED))
        diverging = self.method.diverging
        first = [each.number for each in advice.gatherings(scalars, numbers, diverging)]
        return plots.pairs(scalars, list(dict.fromkeys([*first, *numbers])), diverging)

    def to_arviz(
        self,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        *,
        predictive: bool = True,
        seed: int = 0,
    ) -> Any:
        """Convert the draws for ArviZ, with plates as dimensions.

        Args:
            coords: The labels along some dimensions, in place of those that Pullback found.
            dims: The names of some sites' dimensions, likewise.
            predictive: If the model is at hand, add the data, the log likelihood, the prior and the
                predictive draws.
            seed: The random seed of those draws.

        Returns:
            An `InferenceData` for ArviZ 0.x, and a `DataTree` from 1.0.
        """
        groups = {"posterior": self.draws, "sample_stats": sample_stats(self.method)}
        if predictive and self.model:
            groups |= model_groups(self.model, seed)
        is_open = self.model and self.model.is_open
        labels = with_plates(self.labels, self.fitted) if is_open else self.labels
        return to_arviz(groups, labels, coords, dims, self.method.name)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the posterior, without its model and data, for `pullback.load`.

        Args:
            folder: Where to write it. The folder is made if it does not exist.
            overwrite: Whether to replace a posterior or fit that the folder already holds.
        """
        document, groups = self.to_stored()
        if self.model and self.model.is_open:
            document["labels"] = dataclasses.asdict(with_plates(self.labels, self.model))
            document["fingerprint"] = self.model.fingerprint()
        store.save(folder, store.MANIFEST, POSTERIOR.stamped(document), groups, overwrite)

    def method_blocks(self) -> list[Block]:
        """How the run went, and its notes and warnings."""
        return [Fields(self.method.fields()), *self.method.notes, *map(Note, self.warnings)]

    def blocks(self) -> list[Block]:
        table = self._scalars(None).summary(0.9).head(SHOWN_ROWS)
        blocks: list[Block] = [Heading(self.method.title), summary_table(table)]
        if hidden := sum(map(math.prod, shapes_of(self.draws).values())) - len(table):
            blocks.append(f"{hidden:,} more rows are in the full summary.")
        return blocks + self.method_blocks()

    def to_frame(self) -> pd.DataFrame:
        return self.summary()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(self._summary_by_position(), path, index=True)

    def to_dict(self) -> dict[str, Any]:
        table = self._summary_by_position()
        return {
            **self.method.facts(),
            **extremes(table),
            "summary": table,
            "levels": self.levels,
            "notes": self.method.notes,
            "warnings": self.warnings,
        }

    def _summary_by_position(self) -> pd.DataFrame:
        """For programs to read: rows are named by position, with any levels under `label`."""
        table, index = self.summary(), Scalars(self.draws).index()
        if table.index.equals(index):
            return table
        return table.assign(label=table.index).set_axis(index)

    def _scalars(self, sites: Sites) -> Scalars:
        """Those of `sites`, or else of the ones that are shown by default."""
        if sites is None:
            sites = self.parameters or smallest_sites(self.draws)
        names = [sites] if isinstance(sites, str) else sites
        for name in names:
            if name not in self.draws:
                some = ", ".join([*self.draws][:12]) + ", ..." * (len(self.draws) > 12)
                hint = nearest(str(name), self.draws) or f" The sites are {some}."
                raise InputError(f"There are no draws of {name!r}.{hint}")
        return Scalars({name: self.draws[name] for name in names}, self.labels)
