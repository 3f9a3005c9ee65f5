"""Predictions for new rows, from the draws of a fit."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from pullback.bayes.posterior.draws import interval
from pullback.bayes.sampler_settings import check_seed
from pullback.bayes.streams import stream
from pullback.data.tables.table import read_table
from pullback.errors import InputError, nearest
from pullback.regression.families.family import SUCCESSES, Values
from pullback.regression.families.links import Linked
from pullback.regression.families.observation import likelihood
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Role
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.layout import Layout
from pullback.regression.linear import NOT_ESTIMABLE, LinearDraws, Marks
from pullback.regression.model import arranged
from pullback.regression.response import counted, known_terms, read_response, response_columns
from pullback.regression.terms.term import Draws

CHUNK_CELLS = 1 << 21  # rows × draws held at a time
COLUMNS = ("mean", "sd", "lower", "upper")


@dataclass(frozen=True)
class Options:
    """The keywords of `Fit.predict`, which say what is predicted."""

    noise: bool = False
    trials: int | str | None = None
    groups: bool = True
    seed: int = 0
    parameter: str | None = None


class Prediction:
    """What a fit predicts with these `options`, for whichever rows."""

    def __init__(self, layout: Layout, draws: Draws, options: Options) -> None:
        self.layout, self.draws, self.options = layout, draws, options
        self.family, formula = layout.kind, layout.parsed()
        self.terms = {name: formula.predictor(name) for name in layout.predictors}
        self.response = formula.response
        self._check()
        left = self.response if options.parameter is None else ResponseTerms(self.response.value)
        self.known = replace(
            left,
            se=left.se if options.noise or left.lb or left.ub else None,
            trials=left.trials if options.noise and options.trials is None else None,
        )
        """The response terms that this prediction depends on."""

    @property
    def count(self) -> int:
        return self.draws[self.layout.parameters[0]].size

    @property
    def categories(self) -> list[str]:
        """Those whose probabilities are predicted, or the several responses, on a last axis."""
        if self.options.parameter is not None:
            return []
        return self.layout.categories if self.family.has_categories else self.layout.responses

    @property
    def axis(self) -> str:
        """What one of the `categories` is called."""
        return "response" if self.layout.responses else "category"

    def thinned(self, count: int) -> "Prediction":
        """The same from about so many of the draws."""
        step = max(1, self.count // count)
        return self.with_draws({name: values[:, ::step] for name, values in self.draws.items()})

    def with_draws(self, draws: Draws) -> "Prediction":
        other = copy.copy(self)
        other.draws = draws
        return other

    def design(self, source: Any, more: Iterable[tuple[str, Role]] = ()) -> Design:
        """A table's rows that have all the columns needed, and `more`."""
        table = read_table(source)
        columns = [c for terms in self.terms.values() for c in terms.columns(self.options.groups)]
        fixed = {name for terms in self.terms.values() for name, _ in terms.columns(False)}
        for name in (name for name, _ in columns if name not in fixed):
            table.find(name, " A prediction with groups=False or --no-groups does without it.")
        columns += self.known.columns(["se", "trials", "lb", "ub"])
        if isinstance(self.options.trials, str):
            columns.append((self.options.trials, "numeric"))
        return self.layout.design(table, [*columns, *more])

    def _check(self) -> None:
        options, family = self.options, self.family
        check_seed(options.seed)
        if options.trials is not None and family.domain is not SUCCESSES:
            raise InputError("trials applies only to a binomial fit.")
        lacks_trials = options.trials is None and not self.response.trials
        if options.noise and family.domain is SUCCESSES and lacks_trials:
            raise InputError("New binomial observations need trials: a number or a column's name.")
        if options.parameter is None:
            return
        names = [*self.layout.predictors, *self.layout.scalars]
        if options.parameter not in names:
            hint = nearest(str(options.parameter), names) or f" It has {', '.join(names)}."
            raise InputError(f"The fit has no parameter {options.parameter!r}.{hint}")
        if options.noise or options.trials is not None:
            raise InputError("noise and trials apply to the response, and not to a parameter.")


class PredictedRows:
    """A prediction on the rows of a design. `marks` tells which the fit does not determine."""

    def __init__(self, prediction: Prediction, design: Design) -> None:
        self.prediction, self.design = prediction, design
        layout, options = prediction.layout, prediction.options
        self._predictors: dict[str, LinearDraws] = {}
        for name, own in layout.predictors.items():
            given = design, prediction.draws, options.groups, options.seed, self._predictors
            self._predictors[name] = LinearDraws(prediction.terms[name], own, *given)
        self._serial = [own for own in self._predictors.values() if own.is_serial and options.noise]
        seen = known_terms(design, prediction.known, prediction.family)
        self._seen = replace(seen, trials=self._trials())
        self.marks = Marks(design)
        for predictor in self._predictors.values():
            predictor.mark_groups(self.marks)
        self.marks.check_values()
        for predictor in self._predictors.values():
            predictor.mark_span(self.marks)

    @classmethod
    def read(
        cls, prediction: Prediction, source: Any, more: Iterable[tuple[str, Role]] = ()
    ) -> "PredictedRows":
        """A table's rows, with a warning of whatever is amiss in them."""
        rows = cls(prediction, design := prediction.design(source, more))
        texts, total = list(design.table.guesses), len(design.table)
        if missing := total - len(design):
            texts.append(
                f"{missing:,} of {total:,} rows have a missing value and are predicted as NaN."
            )
        for text in dict.fromkeys(texts + rows.marks.warnings):
            warnings.warn(text, stacklevel=4)
        return rows

    def parameters(self) -> Iterator[tuple[slice, Values]]:
        """Some of the design's rows at a time, and each parameter as (rows, draws) or (draws,)."""
        layout, draws = self.prediction.layout, self.prediction.draws
        shared: dict[str, Any] = {name: Linked(draws[name].ravel()) for name in layout.scalars}
        if layout.thresholds:
            shared["thresholds"] = tuple(draws[name].ravel() for name in layout.thresholds)
        width = max(1, len(layout.categories) - 1, len(layout.responses))
        chunk = max(1, CHUNK_CELLS // (self.prediction.count * width))
        chunk = len(self.design) if self._serial else chunk
        for first in range(0, len(self.design), chunk):
            rows = slice(first, min(first + chunk, len(self.design)))
            yield rows, shared | {name: own.on(rows) for name, own in self._predictors.items()}

    def responses(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """The same with the expected response, and with that or else a new observation."""
        family, options = self.prediction.family, self.prediction.options
        rng = stream("predict", options.seed)
        for rows, values in self.parameters():
            size = (rows.stop - rows.start, self.prediction.count)
            if options.parameter is not None:
                own = values[options.parameter]
                value = np.broadcast_to(own.whole if family.has_categories else own.value, size)
                yield rows, value, value
                continue
            seen, p = self._seen[rows, None], arranged(family, values)
            mean = seen.mean(family, p)
            try:
                new = seen.draw(family, p, rng, size) if options.noise else mean
            except ValueError:
                raise InputError(
                    f"New observations cannot be drawn: the {self.prediction.layout.link} link "
                    f"gives some rows a mean that the {family.name} family does not allow."
                ) from None
            for predictor in self._serial:
                new = mean + predictor.carried(new - mean)
            yield rows, mean, new

    def gathered(self, pieces: Iterable[tuple[slice, np.ndarray]], *shape: int) -> np.ndarray:
        """A row for each of the table's, with NaN where there is no prediction."""
        out = np.full((len(self.design.table), *shape), np.nan)
        for rows, values in pieces:
            out[self.design.rows[rows]] = values
        if NOT_ESTIMABLE in self.marks.rows:
            out[self.design.rows[self.marks.rows[NOT_ESTIMABLE]]] = np.nan
        return out

    def _trials(self) -> np.ndarray | None:
        design, trials = self.design, self.prediction.options.trials
        if self.prediction.family.domain is not SUCCESSES:
            return None
        if own := self.prediction.known.trials:
            return counted(design, own, "and trials must be a whole number from 0")
        given = design.column(trials, "numeric") if isinstance(trials, str) else trials
        sizes = np.broadcast_to(1 if given is None else given, len(design))
        if (bad := (sizes < 0) | (sizes % 1 != 0)).any():
            place = f"{design.where(bad.argmax())}: " if isinstance(trials, str) else ""
            raise InputError(f"{place}trials must be a whole number from 0, not {sizes[bad][0]:g}")
        return sizes.astype(np.int64)


def described(mean: np.ndarray, new: np.ndarray, level: float) -> np.ndarray:
    """The `COLUMNS`, on a last axis, of draws that lie along axis 1."""
    bounds = np.quantile(new, interval(level), axis=1)
    return np.stack([mean.mean(axis=1), new.std(axis=1), *bounds], axis=-1)


def predict(prediction: Prediction, source: Any, level: float) -> pd.DataFrame:
    """See `Fit.predict`."""
    categories = prediction.categories
    if prediction.family.has_categories and prediction.options.noise:
        raise InputError(
            "Categories have no mean or interval. Leave out noise for their probabilities, or use "
            "predict_draws(noise=True) for new observations."
        )
    rows, width = PredictedRows.read(prediction, source), max(1, len(categories))
    pieces = (
        (span, described(mean, new, level).reshape(-1, width, len(COLUMNS)))
        for span, mean, new in rows.responses()
    )
    cells = rows.gathered(pieces, width, len(COLUMNS))
    index = source.index if isinstance(source, pd.DataFrame) else pd.RangeIndex(len(cells))
    frame = pd.DataFrame(cells.reshape(-1, len(COLUMNS)), index.repeat(width), COLUMNS)
    for column, marked in rows.marks.rows.items():
        # Numbers and not truth values, so that the frame's to_numpy() stays numeric.
        frame[column] = np.bincount(rows.design.rows[marked], minlength=len(cells)).repeat(width)
    if not categories:
        return frame.set_axis(index)
    labels = pd.CategoricalIndex(categories * len(cells), categories, name=prediction.axis)
    return frame.set_index(labels, append=True)


def predict_draws(prediction: Prediction, source: Any) -> np.ndarray:
    rows, categories = PredictedRows.read(prediction, source), prediction.categories
    codes = prediction.options.noise and prediction.family.has_categories
    last = [len(categories)] if categories and not codes else []
    pieces = ((span, new) for span, _, new in rows.responses())
    return rows.gathered(pieces, prediction.count, *last).swapaxes(0, 1)


def log_likelihood(prediction: Prediction, source: Any) -> np.ndarray:
    """(draws, rows), from the model's own distribution of the response."""
    from pullback.bayes.model.outputs import Outputs
    from pullback.bayes.model.tracing.precision import Precision

    family, left = prediction.family, prediction.response
    rows = PredictedRows.read(prediction, source, response_columns(left, family))
    response = read_response(rows.design, left, family)

    def terms(span: slice, values: Values) -> np.ndarray:
        leaves, tree = jax.tree.flatten(arranged(family, values))
        given = {str(k): (np.zeros(prediction.count) + leaf).T for k, leaf in enumerate(leaves)}

        def log_prob(inputs: dict[str, Any]) -> dict[Any, Any]:
            parameters = jax.tree.unflatten(tree, inputs.values())
            own = likelihood(family, parameters, response.observation[span])
            return {("term", "y"): own.log_prob(response.values[span])}

        traced = Precision(x64=True).trace(log_prob, {k: v.shape[1:] for k, v in given.items()})
        return Outputs(traced, [("term", "y")]).at(given, prediction.count)["term", "y"].T

    pieces = ((span, terms(span, values)) for span, values in rows.parameters())
    return rows.gathered(pieces, prediction.count).T
