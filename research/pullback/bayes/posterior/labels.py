"""Names for the axes of sites, and for the positions along them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Axes = Sequence[Sequence[str] | None]


@dataclass
class Labels:
    """`dims` gives a site a dimension or None for each axis, and `coords` a dimension's levels."""

    dims: dict[str, list[str | None]] = field(default_factory=dict)
    coords: dict[str, list[str]] = field(default_factory=dict)

    def axes(self, site: str) -> Axes:
        """What stands for each position in a row's name, by axis.

        Levels that could be mistaken for positions are written with their dimension: `herd=1`.
        """
        return [self._written(dim) for dim in self.dims.get(site, ())]

    def add(self, dims: Mapping[str, Sequence[str | None]]) -> None:
        """Name the axes that have no name yet."""
        for site, names in dims.items():
            own = self.dims.get(site, [None] * len(names))
            merged = [
                old or (None if new in own else new) for old, new in zip(own, names, strict=True)
            ]
            if any(merged):
                self.dims[site] = merged

    def _written(self, dim: str | None) -> Sequence[str] | None:
        levels = self.coords.get(dim) if dim else None
        if levels and any(re.fullmatch(r"\d+", level) for level in levels):
            return [f"{dim}={level}" for level in levels]
        return levels


class RowName(str):
    """A scalar's name with levels, such as `z[AITKIN,1]`, that knows its name by position."""

    by_position: str

    def __new__(cls, text: str, by_position: str = "") -> "RowName":
        name = super().__new__(cls, text)
        name.by_position = by_position
        return name
