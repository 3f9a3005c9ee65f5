"""Predictions for new rows, from the draws of a fit."""

import copy
import functools
import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.posterior.draws import interval
from pullback.bayes.sampler_settings import check_seed
from pullback.data.tables.table import read_table
from pullback.errors import InputError
from pullback.formulas.design import Design
from pullback.formulas.families import inverse_link, observations, simulate
from pullback.formulas.layout import GroupLayout, Layout
from pullback.formulas.marks import NOT_ESTIMABLE, Marks
from pullback.formulas.terms import GroupTerm
from pullback.models.mixed import likelihood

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


class Rows:
    """A table's rows under a fit, with the options of `Fit.predict`. Making it issues warnings."""

    def __init__(
        self,
        layout: Layout,
        draws: Draws,
        source: Any,
        groups: bool,
        seed: int,
        trials: int | str | None = None,
        noise: bool = False,
        with_response: bool = False,
    ) -> None:
        check_seed(seed)
        if trials is not None and layout.family != "binomial":
            raise InputError("trials applies only to a binomial fit.")
        if noise and layout.family == "binomial" and trials is None:
            raise InputError("New binomial observations need trials: a number or a column's name.")
        self.layout, self.noise, self.seed = layout, noise, int(seed)
        self.index = source.index if isinstance(source, pd.DataFrame) else None
        predictor, table = layout.predictor(), read_table(source)
        columns = predictor.columns(groups)
        if isinstance(trials, str):
            columns.append((trials, "numeric"))
        if with_response:
            columns += [column for part in layout.response() for column in part.columns]
        self.design = design = Design(table, columns, copy.deepcopy(layout.state))
        texts = list(table.guesses)
        if missing := len(table) - len(design):
            texts.append(
                f"{missing:,} of {len(table):,} rows have a missing value and are predicted as NaN."
            )

        self.count = count = draws[layout.parameters[0]].size
        names, whole = design.matrix(predictor.fixed)
        self._matrix = whole[:, list(layout.coefficients.values())]
        self._beta = _stacked(draws, list(layout.coefficients)).reshape(-1, count)
        self._offset, self.sizes = design.total(predictor.offsets), _trials(design, trials)
        pairs = list(zip(predictor.groups, layout.groups, strict=True)) if groups else []
        self._terms = [_GroupEffects(*pair, design, draws, self.seed) for pair in pairs]
        self.dispersion = draws[layout.dispersion].ravel() if layout.dispersion else np.ones(count)

        self.marks = marks = Marks(design)
        for term, group in pairs:
            marks.check_groups(group, term.columns)
        marks.check_values()
        marks.check_span(layout, names, whole)
        for text in dict.fromkeys(texts + marks.warnings):
            warnings.warn(text, stacklevel=3)

    def linear_predictor(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Some of the design's rows at a time, and their (rows, draws)."""
        chunk = max(1, CHUNK_CELLS // self.count)
        for first in range(0, len(self.design), chunk):
            rows = slice(first, first + chunk)
            fixed = self._offset[rows, None] + self._matrix[rows] @ self._beta
            yield rows, sum((term.on(rows) for term in self._terms), fixed)

    def responses(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """The same with the expected response, and with that or else a new observation."""
        family, rng = self.layout.family, np.random.default_rng(self.seed)
        for rows, eta in self.linear_predictor():
            each, sizes = inverse_link(family, eta), self.sizes[rows, None]
            mean = each * sizes
            new = simulate(family, each, self.dispersion, sizes, rng) if self.noise else mean
            yield rows, mean, new

    def gathered(self, pieces: Iterable[tuple[slice, np.ndarray]], width: int) -> np.ndarray:
        """A row for each of the table's, with NaN where there is no prediction."""
        out = np.full((len(self.design.table), width), np.nan)
        for rows, values in pieces:
            out[self.design.rows[rows]] = values
        if NOT_ESTIMABLE in self.marks.rows:
            out[self.design.rows[self.marks.rows[NOT_ESTIMABLE]]] = np.nan
        return out


def predict(rows: Rows, level: float) -> pd.DataFrame:
    """See `Fit.predict`."""
    shares = interval(level)
    pieces = (
        (span, np.column_stack([mean.mean(axis=1), new.std(axis=1), *np.quantile(new, shares, 1)]))
        for span, mean, new in rows.responses()
    )
    frame = pd.DataFrame(rows.gathered(pieces, len(COLUMNS)), rows.index, COLUMNS)
    for column, marked in rows.marks.rows.items():
        # Numbers and not truth values, so that the frame's to_numpy() stays numeric.
        frame[column] = np.bincount(rows.design.rows[marked], minlength=len(frame))
    return frame


def predict_draws(rows: Rows) -> np.ndarray:
    return rows.gathered(((span, new) for span, _, new in rows.responses()), rows.count).T


def log_likelihood(rows: Rows) -> np.ndarray:
    """(draws, rows), from the model's own distribution of the response."""
    from pullback.bayes.predictive.conditioned import log_density

    family = rows.layout.family
    response, trials = observations(rows.design, rows.layout.response(), family)[:2]

    def terms(span: slice, eta: np.ndarray) -> np.ndarray:
        own = functools.partial(likelihood, family, trials=None if trials is None else trials[span])
        return log_density(own, {"eta": eta.T, "dispersion": rows.dispersion}, response[span]).T

    pieces = ((span, terms(span, eta)) for span, eta in rows.linear_predictor())
    return rows.gathered(pieces, rows.count).T


def _stacked(draws: Draws, names: Sequence[str]) -> np.ndarray:
    return np.array([draws[name].ravel() for name in names])


def _trials(design: Design, trials: int | str | None) -> np.ndarray:
    given = design.column(trials, "numeric") if isinstance(trials, str) else trials
    sizes = np.broadcast_to(1 if given is None else given, len(design))
    if (bad := (sizes < 0) | (sizes % 1 != 0)).any():
        place = f"{design.where(bad.argmax())}: " if isinstance(trials, str) else ""
        raise InputError(f"{place}trials must be a whole number from 0, not {sizes[bad][0]:g}")
    return sizes.astype(np.int64)
