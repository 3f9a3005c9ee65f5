"""Draws by site, seen as one list of labelled scalars, and their summary."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.deferred import shapes_of
from pullback.display.blocks import Table
from pullback.display.progress import progress
from pullback.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Draws = dict[str, np.ndarray]
"""By site, (chains, draws, ...). Pooled draws have the chains end to end on one axis."""
Fingerprint = dict[str, list[float]]
"""Checksums by which stored draws know their model."""
Sites = str | Sequence[str] | None

SHOWN_ROWS = 40
BATCH_CELLS = 1 << 20
SILENT_CELLS = 1 << 24  # fewer draws are summarised without a progress bar
_FORMATS = {"mcse_mean": ".2g", "ess_bulk": ",.0f", "ess_tail": ",.0f", "r_hat": ".3f"}


def pooled(draws: np.ndarray) -> np.ndarray:
    """(chains, draws, ...) as (chains × draws, ...)."""
    return draws.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])


def evenly(draws: Draws, most: int) -> Draws:
    """Up to `most` of the pooled draws, evenly spaced."""
    count = len(next(iter(draws.values())))
    if count <= most:
        return draws
    return {name: v[np.linspace(0, count - 1, most, dtype=int)] for name, v in draws.items()}


def smallest_sites(draws: Draws) -> list[str]:
    """The smallest sites that fit in a printed table, in the model's order."""
    sizes = {name: math.prod(shape) for name, shape in shapes_of(draws).items() if all(shape)}
    ranked = sorted(sizes, key=sizes.__getitem__)
    fitting = int(np.sum(np.cumsum([sizes[name] for name in ranked]) <= SHOWN_ROWS))
    chosen = set(ranked[: max(1, fitting)])
    return [name for name in sizes if name in chosen]


@dataclass
class Labels:
    """`dims` gives a site a dimension or None for each axis, and `coords` a dimension's levels."""

    dims: dict[str, list[str | None]] = field(default_factory=dict)
    coords: dict[str, list[str]] = field(default_factory=dict)

    def axes(self, site: str) -> list[Sequence[str] | None]:
        """What stands for each position in a row's name, by axis.

        Levels that could be mistaken for positions are written with their dimension: `herd=1`.
        """
        return [self._written(dim) for dim in self.dims.get(site, ())]

    def add(self, site: str, dims: Sequence[str | None]) -> None:
        """Name those of a site's axes that have no name yet."""
        own = self.dims.get(site, [None] * len(dims))
        merged = [old or (None if new in own else new) for old, new in zip(own, dims, strict=True)]
        if any(merged):
            self.dims[site] = merged

    def _written(self, dim: str | None) -> Sequence[str] | None:
        levels = self.coords.get(dim) if dim else None
        if levels and any(re.fullmatch(r"\d+", level) for level in levels):
            return [f"{dim}={level}" for level in levels]
        return levels


class Scalars:
    """Scalars in site order, then in C order. No draws are copied until they are asked for."""

    def __init__(self, draws: Mapping[str, np.ndarray], labels: Labels | None = None) -> None:
        self._axes = [labels.axes(name) if labels else [] for name in draws]
        self._names = list(draws)
        self._shapes = [array.shape[2:] for array in draws.values()]
        self._arrays = [a.reshape(*a.shape[:2], a[0, 0].size) for a in draws.values()]
        self._offsets = np.cumsum([0] + [array.shape[2] for array in self._arrays])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def labels(self, numbers: Iterable[int] | None = None) -> list[str]:
        """Names such as `sigma` and `z[3,1]`, or `z[AITKIN,1]` where the levels are known."""
        labels = []
        for site, element in map(self._locate, range(len(self)) if numbers is None else numbers):
            shape, name = self._shapes[site], self._names[site]
            index = map(int, np.unravel_index(element, shape) if shape else ())
            axes = self._axes[site] or [None] * len(shape)
            parts = (axis[i] if axis else str(i) for axis, i in zip(axes, index, strict=True))
            labels.append(f"{name}[{','.join(parts)}]" if shape else name)
        return labels

    def index(self) -> pd.Index:
        import pandas as pd

        return pd.Index(self.labels(), name="parameter")

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """(len(numbers), chains, draws), in float64."""
        located = map(self._locate, numbers)
        return np.array([self._arrays[site][:, :, element] for site, element in located], float)

    def summary(self, level: float) -> pd.DataFrame:
        """A row of `diagnostics.COLUMNS` for each, with the quantiles of this `level`."""
        import pandas as pd

        shares = interval(level)
        rows = self._map(diagnostics.describe, np.empty((0, len(diagnostics.COLUMNS))), shown=True)
        table = pd.DataFrame(rows, self.index(), list(diagnostics.COLUMNS))
        if level == 0.9:
            return table
        table[["q5", "q95"]] = self._map(
            lambda draws: np.quantile(1.0 * draws, shares, axis=(1, 2)).T, np.empty((0, 2))
        )
        return table.rename(columns={"q5": f"q{100 * shares[0]:g}", "q95": f"q{100 * shares[1]:g}"})

    def least_mixed(self, count: int) -> np.ndarray:
        """The numbers of up to `count` scalars, chosen by a cheap R-hat if there are more."""
        if len(self) <= count:
            return np.arange(len(self))
        return np.sort(np.argsort(-self._map(diagnostics.plain_r_hat, np.empty(0)))[:count])

    def _locate(self, number: int) -> tuple[int, int]:
        site = int(self._offsets.searchsorted(number, side="right")) - 1
        return site, number - int(self._offsets[site])

    def _map(
        self, function: Callable[[np.ndarray], np.ndarray], empty: np.ndarray, shown: bool = False
    ) -> np.ndarray:
        results, is_long = [empty], sum(array.size for array in self._arrays) > SILENT_CELLS
        with progress("summarising", len(self), shown and is_long) as bar:
            for array, start in zip(self._arrays, self._offsets.tolist(), strict=False):
                batch = max(1, BATCH_CELLS // (array.shape[0] * array.shape[1]))
                for first in range(0, array.shape[2], batch):
                    bar.update(start + first)
                    results.append(function(np.moveaxis(array[:, :, first : first + batch], 2, 0)))
        return np.concatenate(results)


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
