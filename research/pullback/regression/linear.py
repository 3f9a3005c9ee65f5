"""Draws of one parameter's linear predictor on a design's rows."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np

from pullback.regression.families.links import Linked
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.terms import GroupTerm, Predictor
from pullback.regression.layout import GroupLayout, PredictorLayout
from pullback.regression.marks import Marks
from pullback.regression.predictor import FixedColumns

Draws = Mapping[str, np.ndarray]


class LinearDraws:
    """Without `groups` their effects are zero."""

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
        """(rows, draws)."""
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
        sd = _stacked(draws, group.sd_names)
        correlation = np.tile(np.eye(len(sd)), (sd.shape[1], 1, 1))
        for (i, j), name in group.cor_names.items():
            correlation[:, i, j] = correlation[:, j, i] = draws[name].ravel()
        # Not Cholesky, which fails on correlations that round to one.
        values, vectors = np.linalg.eigh(correlation)
        self._root = sd.T[:, :, None] * vectors * np.sqrt(np.maximum(values, 0))[:, None, :]

    def on(self, rows: slice) -> np.ndarray:
        """(rows, draws)."""
        present, codes = np.unique(self._codes[rows], return_inverse=True)
        effects = np.stack([self._of(self._levels[code]) for code in present], axis=1)
        columns = self._matrix[rows].T
        return np.sum(
            [b[codes] * x[:, None] for b, x in zip(effects, columns, strict=True)], axis=0
        )

    def _of(self, level: tuple[str, ...]) -> np.ndarray:
        """(effects, draws). A new level's depend on the seed and its name, not on its place."""
        if level in self._known:
            return np.array([effect[:, self._known[level]] for effect in self._effects])
        name = json.dumps([self._seed, self._group.sd_names, level]).encode()
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(name).digest()))
        return np.einsum("dij,dj->id", self._root, rng.standard_normal(self._root.shape[:2]))


def _stacked(draws: Draws, names: Sequence[str]) -> np.ndarray:
    return np.array([draws[name].ravel() for name in names])
