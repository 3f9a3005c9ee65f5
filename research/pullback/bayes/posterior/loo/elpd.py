"""The result of cross-validation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.loo.events import Events
from pullback.display.blocks import Block, Fields, Heading, Note
from pullback.display.result import Result


class Names(Sequence[str]):
    """A list whose entries are made when they are read. All of them would take as long as PSIS."""

    def __init__(self, name: Callable[[int], str], count: int) -> None:
        self._name, self._rows = name, range(count)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(self._name, rows)) if isinstance(index, slice) else self._name(rows)

    def __eq__(self, other: object) -> bool:
        return other == self[:]

    def __repr__(self) -> str:
        return repr(self[:])

    def __deepcopy__(self, memo: dict[int, Any]) -> Names:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


@dataclass(repr=False, eq=False)
class Elpd(Result):
    """The expected log predictive density of new data, and its part from each observation.

    Attributes:
        elpd (float): The total, which is higher for a model that predicts better.
        se (float): Its standard error.
        p (float): The effective number of parameters.
        warnings (list): Reasons to doubt the estimate.
        names: The observations. Each array has an entry for each of them.
        pointwise: The log predictive density without the observation, or without its fold.
        in_sample: The log predictive density given all the data.
        pareto_k: The importance weights' diagnostic, before any moment matching or refit. It
            is infinite where they are known to fail, and NaN for K-fold.
        refitted: Whether the estimate comes from a refit.
        matched: Whether it comes from moment matching.
        doubtful: Whether it is unreliable even after a refit. The warnings say why.
        k_limit: The highest k at which so many draws give a reliable estimate. It is at most 0.5
            for an observation that adds over 0.5 to `p`.
        events: What was observed at each site, so that `compare` can refuse different data.
        folds: For K-fold, the observation's fold.
        groups: The number of its group, if groups were held out whole.
        notes: The warnings other than that of a high k.
        counts: In a table of counts, how many observations the row stands for. They are left out
            one at a time, and the other arrays hold their sums.
        singly: The estimate that treats the weights as such counts, if it is unclear whether they
            are.
        dropped: The positions of the rows of a formula's table that were not fitted.
    """

    names: Sequence[str]
    pointwise: np.ndarray
    in_sample: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    matched: np.ndarray
    doubtful: np.ndarray
    k_limit: float
    events: dict[str, Events]
    folds: np.ndarray | None = None
    groups: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    counts: np.ndarray | None = None
    singly: Elpd | None = None
    dropped: tuple[int, ...] = ()

    @property
    def elpd(self) -> float:
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        return self.se_of(self.pointwise)

    @property
    def p(self) -> float:
        """The effective number of parameters."""
        return float(self.in_sample.sum()) - self.elpd

    @property
    def size(self) -> int:
        """The number of observations."""
        return len(self.names) if self.counts is None else int(self.counts.sum())

    @property
    def unreliable(self) -> np.ndarray:
        """The positions of the observations whose estimate is not established."""
        return np.flatnonzero(self._is_unmended | self.doubtful)

    @property
    def row_limits(self) -> np.ndarray:
        """The highest k that each observation may have."""
        return psis.row_limits(self.k_limit, self.in_sample - self.pointwise)

    @property
    def _is_unmended(self) -> np.ndarray:
        return np.asarray((self.pareto_k > self.row_limits) & ~self.matched & ~self.refitted)

    @property
    def method(self) -> str:
        if self.folds is None:
            return "PSIS-LOO"
        return f"{self.folds.max() + 1}-fold" + ("" if self.groups is None else " by groups")

    @property
    def warnings(self) -> list[str]:
        if not len(rows := np.flatnonzero(self._is_unmended)):
            return self.notes
        worst, needed = rows[self.pareto_k[rows].argmax()], len(rows) + self.refitted.sum()
        limit = self.row_limits[rows].min()
        return [
            f"Pareto k is over {limit:.2f} for {len(rows):,} observations that were not "
            f"refitted ({self.pareto_k[worst]:.2f} for {self.names[worst]}), so elpd is probably "
            f"too high. Use loo(refits={needed}) or kfold().",
            *self.notes,
        ]

    def se_of(self, values: np.ndarray) -> float:
        """The standard error of a sum over the observations. Groups are its independent units."""
        if not np.isfinite(values).all():
            return math.nan
        counts = np.ones(len(values)) if self.counts is None else self.counts
        deviations = (values - counts * values.sum() / self.size) / np.sqrt(np.maximum(counts, 1))
        if self.groups is not None:
            deviations = np.bincount(self.groups, deviations)
        count = self.size if self.groups is None else len(deviations)
        return math.sqrt(deviations @ deviations * count / (count - 1)) if count > 1 else math.nan

    def blocks(self) -> list[Block]:
        fields = {
            "elpd": f"{self.elpd:,.1f} ± {self.se:,.1f}",
            "Effective parameters": f"{self.p:,.1f}",
            "Observations": f"{self.size:,}",
        }
        if self.folds is None:
            high = np.sum(self._is_unmended | self.matched | self.refitted)
            fields["Largest Pareto k"] = f"{self.pareto_k.max():.2f}"
            if high:
                mended = f"{self.matched.sum()} moment matched, {self.refitted.sum()} refitted"
                fields["k too high"] = f"{high:,}; {mended}"
        title = Heading(f"Cross-validation: {self.method}")
        return [title, Fields(fields), *map(Note, self.warnings)]

    def to_frame(self) -> pd.DataFrame:
        """A row for each observation."""
        columns = {"elpd": self.pointwise, "p": self.in_sample - self.pointwise}
        if self.folds is None:
            columns |= {name: getattr(self, name) for name in ("pareto_k", "refitted", "matched")}
        else:
            columns["fold"] = self.folds
        columns["unreliable"] = self._is_unmended | self.doubtful
        return pd.DataFrame(columns, pd.Index(self.names[:], name="observation"))

    def to_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "elpd": self.elpd,
            "se": self.se,
            "p": self.p,
            "observations": self.size,
            "refitted": int(self.refitted.sum()),
            "matched": int(self.matched.sum()),
            "unreliable": len(self.unreliable),
            "warnings": self.warnings,
        }
