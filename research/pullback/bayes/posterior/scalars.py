"""Draws by site, seen as one numbered list of labelled scalars."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.labels import Labels, RowName

BATCH_CELLS = 1 << 20


class Scalars:
    """Scalars in site order, then in C order. No draws are copied until they are asked for."""

    def __init__(self, draws: Mapping[str, np.ndarray], labels: Labels | None = None) -> None:
        self._axes = [labels.axes(name) if labels else () for name in draws]
        self._names = list(draws)
        self._shapes = [array.shape[2:] for array in draws.values()]
        self._arrays = [a.reshape(*a.shape[:2], a[0, 0].size) for a in draws.values()]
        self._offsets = np.cumsum([0] + [array.shape[2] for array in self._arrays])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def labels(self, numbers: Iterable[int] | None = None) -> list[str]:
        """Names such as `sigma` and `z[3,1]`, or `z[AITKIN,1]` where the levels are known."""
        labels: list[str] = []
        for site, element in map(self._locate, range(len(self)) if numbers is None else numbers):
            shape, name = self._shapes[site], self._names[site]
            index = [*map(int, np.unravel_index(element, shape))] if shape else []
            plain = f"{name}[{','.join(map(str, index))}]" if shape else name
            if any(axes := self._axes[site]):
                parts = (axis[i] if axis else str(i) for axis, i in zip(axes, index, strict=True))
                labels.append(RowName(f"{name}[{','.join(parts)}]", plain))
            else:
                labels.append(plain)
        return labels

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """(len(numbers), chains, draws), in float64."""
        located = map(self._locate, numbers)
        return np.array([self._arrays[site][:, :, element] for site, element in located], float)

    def describe(self) -> np.ndarray:
        """A row of `diagnostics.COLUMNS` for every scalar."""
        return self._map(diagnostics.describe, np.empty((0, len(diagnostics.COLUMNS))))

    def quantiles(self, shares: Sequence[float]) -> np.ndarray:
        """(scalars, len(shares))."""
        empty = np.empty((0, len(shares)))
        return self._map(lambda draws: np.quantile(1.0 * draws, shares, axis=(1, 2)).T, empty)

    def least_mixed(self, count: int) -> np.ndarray:
        """The numbers of up to `count` scalars, chosen by a cheap R-hat if there are more."""
        if len(self) <= count:
            return np.arange(len(self))
        return np.sort(np.argsort(-self._map(diagnostics.plain_r_hat, np.empty(0)))[:count])

    def _locate(self, number: int) -> tuple[int, int]:
        site = int(self._offsets.searchsorted(number, side="right")) - 1
        return site, number - int(self._offsets[site])

    def _map(self, function: Callable[[np.ndarray], np.ndarray], empty: np.ndarray) -> np.ndarray:
        results = [empty]
        for array in self._arrays:
            batch = max(1, BATCH_CELLS // (array.shape[0] * array.shape[1]))
            for first in range(0, array.shape[2], batch):
                results.append(function(np.moveaxis(array[:, :, first : first + batch], 2, 0)))
        return np.concatenate(results)
