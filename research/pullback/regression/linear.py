"""Draws of a linear predictor on new rows, and marks on the rows that a fit does not determine."""

from collections.abc import Mapping, Sequence

import numpy as np

from pullback.errors import nearest
from pullback.regression.families.links import Linked
from pullback.regression.formulas.design import Design
from pullback.regression.layout import GroupLayout, PredictorLayout
from pullback.regression.predictor import FixedColumns
from pullback.regression.terms.expansion import Predictor
from pullback.regression.terms.groups import GroupDraws
from pullback.regression.terms.term import Draws, Estimates, OnRows

NEW_GROUP, EXTRAPOLATED, NOT_ESTIMABLE = "new_group", "extrapolated", "not_estimable"

_NAMED_LEVELS = 3


class Marks:
    """The rows that have a new group, lie beyond a spline's range, or cannot be estimated.

    `rows` has a mask for each mark that some row bears, and `warnings` a sentence for each cause.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self.rows: dict[str, np.ndarray] = {}
        self.warnings: list[str] = []

    def check_groups(self, group: GroupLayout, columns: Sequence[str]) -> None:
        codes, levels = self._design.groups(columns)
        known = set(group.levels)
        is_new = np.array([level not in known for level in levels])
        labels = [":".join(level) for level in levels if level not in known]
        if not labels:
            return
        shown, rest = labels[:_NAMED_LEVELS], len(labels) - _NAMED_LEVELS
        listed = ", ".join(map(repr, shown)) + (f" and {rest:,} more" if rest > 0 else "")
        # A new number is no misspelling of a number with similar digits.
        words = (label for label in shown if any(map(str.isalpha, label)))
        hint = nearest(next(words, ""), map(":".join, group.levels))
        effect = "The effects of a new group are drawn from the groups' distribution."
        cause = f"the fit has no {':'.join(columns)} {listed}"
        self._mark(NEW_GROUP, is_new[codes], cause, effect + hint)

    def check_values(self) -> None:
        """Mark by what the design has met, so call it once every variable has been evaluated."""
        for text, rows in self._design.beyond_knots.items():
            cause = f"{text} is outside the range that it was fitted on"
            self._mark(EXTRAPOLATED, rows, cause, "The curve there does not rest on data.")
        for name, rows in self._design.new_labels.items():
            cause = f"no fitted row has {self._design.column(name, 'factor')[rows][0]!r} as {name}"
            self._mark(EXTRAPOLATED, rows, cause, "It counts as any other label that is not named.")
        for text, rows in self._design.undefined.items():
            self._mark(NOT_ESTIMABLE, rows, f"{text} is not a finite number", "They get NaN.")

    def check_span(self, layout: PredictorLayout, names: list[str], matrix: np.ndarray) -> None:
        if layout.aliases is None:
            kept = set(layout.coefficients.values())
            if left_out := [name for k, name in enumerate(names) if k not in kept]:
                self.warnings.append(
                    f"This fit left out {', '.join(left_out)}, and its file does not tell "
                    "which rows can be estimated without them. Fit again to have that checked."
                )
            return
        defined = ~self.rows.get(NOT_ESTIMABLE, np.zeros(len(matrix), bool))
        broken = {names[a.column]: a.broken_by(matrix) & defined for a in layout.aliases}
        if needed := [name for name, rows in broken.items() if rows.any()]:
            listed = ", ".join(needed[:_NAMED_LEVELS]) + (", ..." if needed[_NAMED_LEVELS:] else "")
            cause = f"the fitted rows say nothing of the effect of {listed}"
            self._mark(NOT_ESTIMABLE, np.any([*broken.values()], axis=0), cause, "They get NaN.")

    def _mark(self, column: str, rows: np.ndarray, cause: str, effect: str) -> None:
        self.rows[column] = self.rows.get(column, False) | rows
        self.warnings.append(
            f"{rows.sum():,} of {len(self._design.table):,} rows are marked {column}. The first is "
            f"{self._design.where(rows.argmax())}: {cause}. {effect}"
        )


class LinearDraws:
    """One parameter's linear predictor at each draw. Without `groups`, group effects are zero."""

    def __init__(
        self,
        terms: Predictor,
        layout: PredictorLayout,
        design: Design,
        draws: Draws,
        groups: bool,
        seed: int,
        earlier: Mapping[str, "LinearDraws"],
    ) -> None:
        self._layout, self._fixed = layout, FixedColumns.of(design, terms)
        count = np.prod(next(iter(draws.values())).shape[:2])
        matrix = self._fixed.matrix[:, list(layout.coefficients.values())]
        beta = np.array([draws[name] for name in layout.coefficients]).reshape(-1, count)
        offset = design.total(terms.offsets)
        self._eta: OnRows = lambda rows: offset[rows, None] + matrix[rows] @ beta
        self._pairs = list(zip(terms.groups, layout.groups, strict=True)) if groups else []
        for pair in self._pairs:
            self._eta = GroupDraws(*pair, design, draws, seed).added_to(self._eta)
        self._parts = [
            (part, Estimates(name, own, draws, {k: v._eta for k, v in earlier.items()}))
            for part, (name, own) in zip(self._fixed.parts, layout.parts.items(), strict=True)
        ]
        for part, estimates in self._parts:
            self._eta = part.added_to(self._eta, estimates)
        self.is_serial = any(term.serial for term in terms.specials)

    def carried(self, noise: np.ndarray) -> np.ndarray:
        """The noise of all the rows, with what a serial term carries over from earlier ones."""
        for part, estimates in self._parts:
            noise = part.carried(noise, estimates)
        return noise

    def on(self, rows: slice) -> Linked:
        """The parameter on these of the design's rows, as (rows, draws)."""
        return Linked(self._eta(rows), self._layout.link)

    def mark_groups(self, marks: Marks) -> None:
        for term, group in self._pairs:
            marks.check_groups(group, term.columns)

    def mark_span(self, marks: Marks) -> None:
        marks.check_span(self._layout, self._fixed.names, self._fixed.matrix)
