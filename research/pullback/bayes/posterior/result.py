"""The result of sampling: a run with its warnings, printed, plotted, exported and saved."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.bayes.posterior import advice, causes, store
from pullback.bayes.posterior.arviz_export import model_groups, to_arviz
from pullback.bayes.posterior.draws import Sites, extremes
from pullback.bayes.posterior.fitted import Drawn, ModelLink, fingerprint
from pullback.bayes.posterior.nuts_run import STATS, NutsRun
from pullback.display.blocks import Block, Fields, Heading, Note
from pullback.display.records import write_csv
from pullback.display.result import Result

if TYPE_CHECKING:
    import pandas as pd

    from pullback.bayes.posterior.checks.report import Check
    from pullback.bayes.posterior.loo.elpd import Elpd
    from pullback.display.figures import Plot


@dataclass(repr=False, eq=False)
class Posterior(NutsRun, Result):
    """Constrained `draws` by site, each (chains, draws, ...), and the `stats` of NUTS."""

    link: ModelLink = field(default_factory=ModelLink, kw_only=True)

    def predict(self, *args: Any, seed: int = 0, **kwargs: Any) -> Drawn:
        """Posterior predictive draws for the model's arguments, as {site: (chains, draws, ...)}.

        With no arguments, they are replicates of the fitted data. Deterministic sites are included.
        If the arguments leave some data out, the rest are held fixed; if not, all are drawn anew.
        """
        return self.link.get().predict(args, kwargs, seed)

    def log_likelihood(self, *args: Any, **kwargs: Any) -> Drawn:
        """Each observation's term of the log density, as {site: (chains, draws, ...)}.

        It is that of the fitted data, unless the model's arguments are given.
        """
        return self.link.get().log_likelihood(args, kwargs)

    def loo(
        self,
        *,
        refits: int | None = None,
        sites: Sites = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Elpd:
        """Leave-one-out cross-validation of the observed `sites`, by PSIS.

        Where Pareto k is too high, the model is fitted again without that observation, up to
        `refits` times: by default 10, or fewer if they would take over 30 s.
        """
        from pullback.bayes.posterior.loo.estimate import loo
        from pullback.bayes.posterior.refit import affordable

        budget = affordable(self) if refits is None else refits
        return loo(self.link.get(), sites, budget, seed, progress)

    def kfold(
        self,
        folds: int = 10,
        *,
        groups: Any = None,
        sites: Sites = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Elpd:
        """K-fold cross-validation, with a refit for each fold.

        `groups` labels each observation, or names a keyword argument of the model that does. Groups
        are then held out whole, which measures how well a new group is predicted.
        """
        from pullback.bayes.posterior.loo.estimate import kfold

        return kfold(self.link.get(), folds, groups, sites, seed, progress)

    def check(
        self,
        *,
        calibrate: int = 0,
        parameters: Sites = None,
        sites: Sites = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Check:
        """Check the sampler, the model's fit to the data, and the influence of rows and priors.

        `calibrate` asks for simulation-based calibration with so many refits, or 200 if True. It
        and the priors' influence are shown for `parameters`: by default the top-level sites.
        `sites` are the observed ones to check.
        """
        from pullback.bayes.posterior.checks.check import check

        fitted = self.link.get()
        return check(self, fitted, self.warnings, calibrate, parameters, sites, seed, progress)

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to distrust the draws, each with what to try. Empty if none was found."""
        return advice.review(self)

    def plot_trace(self, sites: Sites = None) -> Plot:
        """Each scalar's histogram and trace by chain, with divergences marked."""
        from pullback.bayes.posterior import plots

        chosen = self.leading_sites() if sites is None else sites
        return plots.trace(self._scalars(chosen), self.per_draw("diverging"))

    def plot_pairs(self, sites: Sites = None) -> Plot:
        """Up to five scalars against each other: first those in whose tails divergences gather."""
        from pullback.bayes.posterior import plots

        scalars, numbers = advice.suspects(self)
        if sites is not None:
            scalars = self._scalars(sites)
            numbers = np.arange(min(len(scalars), advice.REVIEWED))
        diverging = self.per_draw("diverging")
        first = [each.number for each in causes.gatherings(scalars, numbers, diverging)]
        return plots.pairs(scalars, list(dict.fromkeys([*first, *numbers])), diverging)

    def to_arviz(
        self,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        *,
        predictive: bool = True,
        seed: int = 0,
    ) -> Any:
        """The draws in the container of the installed ArviZ, with plates as dimensions.

        If the model is at hand, `predictive` adds the data, the log likelihood, the prior and the
        predictive draws. `coords` and `dims` are ArviZ's, and replace those found here.
        """
        stats = {theirs: self.per_draw(ours) for ours, theirs in STATS.items()}
        groups: dict[str, Any] = {"posterior": self.draws, "sample_stats": stats}
        if predictive and self.link.exists:
            groups |= model_groups(self.link.get(), seed)
        return to_arviz(groups, self.with_model_facts().labels, coords, dims)

    def with_model_facts(self) -> Posterior:
        """A shallow copy that has what outlives the model: its plates and its fingerprint."""
        if not self.link.is_open:
            return self
        fitted, own = self.link.get(), copy.copy(self)
        own.fingerprint, own.labels = fingerprint(fitted.density), copy.deepcopy(self.labels)
        sites = fitted.model.sites
        # A plate whose levels are known already goes by their column's name.
        known = {
            plate: dim
            for name, dims in self.labels.dims.items()
            if name in sites
            for plate, dim in zip(sites[name].plates, dims, strict=True)
            if plate and dim
        }
        for name in fitted.model.names("observed") if fitted.reported else sites:
            own.labels.add({name: [known.get(plate or "", plate) for plate in sites[name].plates]})
        return own

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the posterior into `folder`, for `pullback.load`."""
        store.save(self.with_model_facts(), folder, overwrite)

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

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        from pullback.bayes.posterior.row_index import by_position

        write_csv(by_position(self.summary()), path, index=True)

    def to_dict(self) -> dict[str, Any]:
        from pullback.bayes.posterior.row_index import by_position

        table = by_position(self.summary())
        return {
            **self.facts(),
            **extremes(table),
            "summary": table,
            "levels": self.levels,
            "notes": self.notes,
            "warnings": self.warnings,
        }
