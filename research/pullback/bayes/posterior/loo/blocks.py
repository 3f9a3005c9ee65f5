"""The log likelihood a block of rows at a time, on every core. It is never held whole."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from pullback.bayes.model.outputs import Outputs, chunks, count_of
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.loo.observations import Observations
from pullback.display.progress import progress as progress_bar
from pullback.errors import InputError
from pullback.native.pool import in_threads

T = TypeVar("T")
_Block = tuple[int, Callable[[], np.ndarray]]  # so many rows, and what computes their terms

_TURNS = 16  # a block is filled in so many parts, each of which is transposed while it is in cache


def over_rows(
    observations: Observations,
    rows: np.ndarray,
    work: Callable[[slice, np.ndarray], T],
    draws: Draws | None = None,
    summed: bool = True,
) -> Iterator[tuple[slice, T]]:
    """`span, work(span, terms)` for each block of ascending `rows`, in order.

    `terms` is the log likelihood of `rows[span]` as (rows, draws), at other `draws` or the fitted
    ones. `work` may change it, and runs on several threads at once. Discrete sites are `summed`
    out, which gives a row's term given all the others, or else are held at their draws.
    """

    def job(span: slice, terms: Callable[[], np.ndarray]) -> tuple[slice, T]:
        return span, work(span, terms())

    def jobs() -> Iterator[Callable[[], tuple[slice, T]]]:
        done, given = 0, draws or observations.fitted.latent
        for count, terms in _blocks(observations, rows, given, summed):
            yield functools.partial(job, slice(done, done := done + count), terms)

    return in_threads(jobs())


def terms_at(observations: Observations, rows: np.ndarray, draws: Draws) -> np.ndarray:
    """All the blocks as one, for few rows or few draws."""
    return np.vstack([terms for _, terms in over_rows(observations, rows, lambda _, t: t, draws)])


def left_out(observations: Observations, rows: np.ndarray, progress: bool = False) -> psis.LeftOut:
    """PSIS for ascending `rows`."""

    def work(span: slice, terms: np.ndarray) -> psis.LeftOut:
        if not (finite := np.isfinite(terms).all(axis=1)).all():
            name = observations.name(rows[span][finite.argmin()])
            raise InputError(f"The log likelihood of {name} is not finite at every draw.")
        return psis.left_out(terms, observations.fitted.method.log_weights)

    found = np.empty((3, len(rows)))
    with progress_bar("LOO", len(rows), progress) as bar:
        for span, block in over_rows(observations, rows, work):
            found[:, span] = block
            bar.update(span.stop)
    return psis.LeftOut(*found)


def _blocks(
    observations: Observations, rows: np.ndarray, draws: Draws, summed: bool
) -> Iterator[_Block]:
    model, wanted, count = observations.fitted.model, observations.by_site(rows), count_of(draws)
    largest = max(math.prod(model.sites[name].batch_shape) for name in wanted)
    if len(wanted) > 1 and len(list(chunks(largest, count))) == 1:
        # A model with a site for each row would otherwise be lowered once for each.
        for span in chunks(len(wanted), count * largest):
            found = observations.terms(list(wanted)[span], draws, summed=summed)
            yield _ready(np.vstack([v.reshape(count, -1).T[wanted[n]] for n, v in found.items()]))
        return
    for name, elements in wanted.items():
        parts, spans = observations.parts[name], chunks(len(elements), count)
        if summed and any(map(model.is_summed_in, parts)):
            for span in spans:
                yield _ready(observations.terms([name], draws, elements[span])[name].T)
            continue
        whole = model.outputs("term", parts)
        points = whole.points(draws, count)
        lost = ~np.isfinite(points).all(axis=1)
        for own in (elements[span] for span in spans):
            yield len(own), functools.partial(_terms, whole.only(own), len(own), points, lost)


def _ready(terms: np.ndarray) -> _Block:
    return len(terms), lambda: np.ascontiguousarray(terms)


def _terms(parts: Outputs, count: int, points: np.ndarray, lost: np.ndarray) -> np.ndarray:
    terms = np.empty((count, len(points)))
    for some in chunks(len(points), _TURNS * parts.cells):
        terms[:, some] = functools.reduce(np.add, parts(points[some]).values()).T
    terms[:, lost] = np.nan  # the interpreter skips a point that is not finite
    return terms
