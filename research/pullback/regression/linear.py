"""Draws of a linear predictor on new rows, and marks on the rows that a fit does not determine."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np

from pullback.errors import nearest
from pullback.regression.families.links import Linked
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.terms import GroupTerm, Predictor
from pullback.regression.layout import GroupLayout, PredictorLayout
from pullback.regression.predictor import FixedColumns

Draws = Mapping[str, np.ndarray]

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
    ) -> None:
        self._layout, self._fixed = layout, FixedColumns.of(design, terms)
        count = next(iter(draws.values())).shape[:2]
        kept = self._fixed.matrix[:, list(layout.coefficients.values())]
        self._matrix = np.hstack([kept, *(curve.basis for curve in self._fixed.curves)])
        names = [*layout.coefficients, *(f"b({name})" for name in layout.smooths)]
        columns = [draws[name].reshape(np.prod(count), -1).T for name in names]
        self._beta = np.vstack([np.empty((0, np.prod(count))), *columns])
        self._offset = design.total(terms.offsets)
        self._pairs = list(zip(terms.groups, layout.groups, strict=True)) if groups else []
        self._terms = [_GroupEffects(*pair, design, draws, seed) for pair in self._pairs]

    def on(self, rows: slice) -> Linked:
        """The parameter on these of the design's rows, as (rows, draws)."""
        fixed = self._offset[rows, None] + self._matrix[rows] @ self._beta
        return Linked(sum((term.on(rows) for term in self._terms), fixed), self._layout.link)

    def mark_groups(self, marks: Marks) -> None:
        for term, group in self._pairs:
            marks.check_groups(group, term.columns)

    def mark_span(self, marks: Marks) -> None:
        marks.check_span(self._layout, self._fixed.names, self._fixed.matrix)


class _GroupEffects:
    """One grouping term's share of the linear predictor."""

    def __init__(
        self, term: GroupTerm, group: GroupLayout, design: Design, draws: Draws, seed: int
    ) -> None:
        self._group, self._seed = group, seed
        self._matrix = design.matrix(term.effects)[1]
        self._codes, self._levels = design.groups(term.columns)
        self._known = {level: k for k, level in enumerate(group.levels)}
        self._effects = [draws[name].reshape(-1, len(group.levels)) for name in group.effect_names]
        count = len(group.effects)
        self._root = group.covariance_root(draws).reshape(-1, count, count)

    def on(self, rows: slice) -> np.ndarray:
        """The share on these of the design's rows, as (rows, draws)."""
        present, codes = np.unique(self._codes[rows], return_inverse=True)
        effects = np.stack([self._of(self._levels[code]) for code in present], axis=1)
        columns = self._matrix[rows].T
        return np.sum(
            [b[codes] * x[:, None] for b, x in zip(effects, columns, strict=True)], axis=0
        )

    def _of(self, level: tuple[str, ...]) -> np.ndarray:
        """One level's effects, as (effects, draws). A new level's are seeded by its name."""
        if level in self._known:
            return np.array([effect[:, self._known[level]] for effect in self._effects])
        name = json.dumps([self._seed, self._group.sd_names, level]).encode()
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(name).digest()))
        return np.einsum("dij,dj->id", self._root, rng.standard_normal(self._root.shape[:2]))
