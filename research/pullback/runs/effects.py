"""A marginal effect or contrast of a fit, as `pullback effects` or `[[effects]]` specifies it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from pullback.errors import InputError
from pullback.settings import Section

if TYPE_CHECKING:
    import pandas as pd

    from pullback.display.figures import Plot
    from pullback.regression.result import Fit


class EffectConfig(Section):
    """The effect `of` a predictor, or of each. `values`, `pairwise` or `ratio` make a contrast."""

    of: str | None = None
    values: tuple[str | float | bool, ...] = ()
    pairwise: bool = False
    ratio: bool = False
    by: str | tuple[str, ...] = ()
    level: float = Field(0.9, gt=0, lt=1)
    groups: bool = True
    parameter: str | None = None

    def answer(self, fit: Fit, table: str | None = None) -> pd.DataFrame:
        if not (self.values or self.pairwise or self.ratio):
            frame = fit.marginal_effects(self.of, table, **self._shared)
        else:
            options = {"pairwise": self.pairwise, "ratio": self.ratio, **self._shared}
            frame = fit.contrasts(self._predictor, self.values or None, table, **options)
        return frame.reset_index(allow_duplicates=True)

    def plot(self, fit: Fit, table: str | None = None) -> Plot:
        return fit.plot_effect(self._predictor, table, **self._shared)

    @property
    def _shared(self) -> dict[str, Any]:
        return self.model_dump(include={"by", "level", "groups", "parameter"})

    @property
    def _predictor(self) -> str:
        if self.of is None:
            raise InputError("A contrast or a plot needs the name of one predictor.")
        return self.of
