"""Predictions for new rows, from the draws of a fit."""

import copy
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pullback.data.tables.table import read_table
from pullback.errors import InputError
from pullback.formulas.design import Design
from pullback.formulas.families import inverse_link, simulate
from pullback.formulas.layout import GroupLayout, Layout
from pullback.formulas.marks import NOT_ESTIMABLE, Marks
from pullback.formulas.terms import GroupTerm

CHUNK_CELLS = 1 << 21  # rows × draws held at a time
COLUMNS = ("mean", "sd", "lower", "upper")

Draws = Mapping[str, np.ndarray]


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


def predict(
    layout: Layout,
    draws: Draws,
    source: Any,
    level: float,
    noise: bool,
    trials: int | str | None,
    groups: bool,
    seed: int,
) -> pd.DataFrame:
    """See `Fit.predict`."""
    if not isinstance(level, float) or not 0 < level < 1:
        raise InputError(f"level is a share between 0 and 1, such as 0.9, not {level!r}.")
    if trials is not None and layout.family != "binomial":
        raise InputError("trials applies only to a binomial fit.")
    if noise and layout.family == "binomial" and trials is None:
        raise InputError("New binomial observations need trials: a number or a column's name.")
    predictor, table = layout.predictor(), read_table(source)
    columns = predictor.columns(groups)
    if isinstance(trials, str):
        columns.append((trials, "numeric"))
    design = Design(table, columns, copy.deepcopy(layout.state))
    for guess in table.guesses:
        warnings.warn(guess, stacklevel=3)
    if missing := len(table) - len(design):
        text = f"{missing:,} of {len(table):,} rows have a missing value and are predicted as NaN."
        warnings.warn(text, stacklevel=3)

    count = draws[layout.parameters[0]].size
    names, whole = design.matrix(predictor.fixed)
    matrix = whole[:, list(layout.coefficients.values())]
    beta = _stacked(draws, list(layout.coefficients)).reshape(-1, count)
    offset, sizes = design.total(predictor.offsets), _trials(design, trials)
    pairs = list(zip(predictor.groups, layout.groups, strict=True)) if groups else []
    terms = [_GroupEffects(term, group, design, draws, seed) for term, group in pairs]
    dispersion = draws[layout.dispersion].ravel() if layout.dispersion else np.ones(count)

    marks = Marks(design)
    for term, group in pairs:
        marks.check_groups(group, term.columns)
    marks.check_values()
    marks.check_span(layout, names, whole)
    for text in dict.fromkeys(marks.warnings):
        warnings.warn(text, stacklevel=3)

    out = np.full((len(table), len(COLUMNS)), np.nan)
    rng, chunk = np.random.default_rng(seed), max(1, CHUNK_CELLS // count)
    for first in range(0, len(design), chunk):
        rows = slice(first, first + chunk)
        eta = sum((term.on(rows) for term in terms), offset[rows, None] + matrix[rows] @ beta)
        each = inverse_link(layout.family, eta)
        values = mean = each * sizes[rows, None]
        if noise:
            values = simulate(layout.family, each, dispersion, sizes[rows, None], rng)
        bounds = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=1)
        out[design.rows[rows]] = np.column_stack([mean.mean(axis=1), values.std(axis=1), *bounds])
    if NOT_ESTIMABLE in marks.rows:
        out[design.rows[marks.rows[NOT_ESTIMABLE]]] = np.nan
    frame = pd.DataFrame(out, source.index if isinstance(source, pd.DataFrame) else None, COLUMNS)
    for column, marked in marks.rows.items():
        # Numbers and not truth values, so that the frame's to_numpy() stays numeric.
        frame[column] = np.bincount(design.rows[marked], minlength=len(table))
    return frame


def _stacked(draws: Draws, names: Sequence[str]) -> np.ndarray:
    return np.array([draws[name].ravel() for name in names])


def _trials(design: Design, trials: int | str | None) -> np.ndarray:
    given = design.column(trials, "numeric") if isinstance(trials, str) else trials
    sizes = np.broadcast_to(1 if given is None else given, len(design))
    if (bad := (sizes < 0) | (sizes % 1 != 0)).any():
        place = f"{design.where(bad.argmax())}: " if isinstance(trials, str) else ""
        raise InputError(f"{place}trials must be a whole number from 0, not {sizes[bad][0]:g}")
    return sizes.astype(np.int64)
