"""The observed sites as responses, and their replicates a block of draws at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from pullback.bayes.model.outputs import count_of
from pullback.bayes.posterior.checks.predictors import Predictors, predictors_of
from pullback.bayes.posterior.checks.replicates import Block, Replicator
from pullback.bayes.posterior.counts import settings_of
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.loo.events import events_of
from pullback.bayes.posterior.loo.observations import Observations
from pullback.display.progress import progress as progress_bar
from pullback.native.pool import in_threads

Kind = Literal["binary", "categorical", "count", "continuous"]
T = TypeVar("T")

MOST_DRAWS, FEWEST_DRAWS, MOST_CELLS = 1000, 200, 1 << 22
BLOCK_DRAWS, BLOCK_CELLS = 100, 1 << 18
MOST_REPEATED = 4000  # values, once the rows of a table of counts are repeated
SAMPLE_VALUES = 3000


@dataclass(eq=False)
class Response:
    """The values of some `sites`, with the fields of their `Events` and their `predictors`.

    A row of a table of counts is repeated, and each repeat has a replicate of its own. `picks`
    gives each value's copy of the sites and its place in them. `weights` is None if all are equal,
    and `units` is the number of observations that a value's term stands for. `settings` numbers
    the settings of a table that has more observations than are replicated. The `data` of a latent
    site are one of its draws, and its `rows` are no observations.
    """

    name: str
    kind: Kind
    sites: list[str]
    picks: tuple[np.ndarray, np.ndarray]
    rows: np.ndarray
    data: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray | None
    units: np.ndarray | None
    settings: np.ndarray | None
    predictors: Predictors
    is_multivariate: bool
    categories: list[str]
    is_latent: bool

    def block(self, blocks: dict[str, Block], copies: int) -> Block:
        """From its sites' blocks, in which each draw stands `copies` times in a row."""

        def joined(parts: tuple[Any, ...]) -> Any:
            if any(part is None for part in parts):
                return None
            count = max(map(len, parts))
            values = parts[0]
            if len(parts) > 1:
                values = np.hstack([np.broadcast_to(p, (count, p.shape[1])) for p in parts])
            if self.units is None and values.shape[1] == len(self.data):
                return values[::copies]
            if count == 1:
                return values[:, self.picks[1]]
            return values.reshape(-1, copies, values.shape[1])[:, self.picks[0], self.picks[1]]

        return Block(*map(joined, zip(*(blocks[name] for name in self.sites), strict=True)))

    @functools.cached_property
    def sample(self) -> np.ndarray:
        """The places of some values, in proportion to their weights, for what needs no more."""
        count = min(len(self.data), SAMPLE_VALUES)
        ends = np.cumsum(np.ones(len(self.data)) if self.weights is None else self.weights)
        return ends.searchsorted((np.arange(count) + 0.5) * ends[-1] / count)


class Responses(list[Response]):
    """Scalar sites of one distribution, as a loop over rows makes, count as one response.

    The latent responses come after the `observed` ones.
    """

    def __init__(self, observations: Observations) -> None:
        self._fitted = observations.fitted
        self._replicator = Replicator(observations, events_of(observations))
        self.unlike = self._replicator.unlike
        groups: dict[Any, list[str]] = {}
        for name in self._replicator.events:
            site = self._fitted.model.sites[name]
            groups.setdefault(name if site.shape else (site.distribution,), []).append(name)
        known = self._fitted.responses()
        for names in groups.values():
            own = [" to ".join(dict.fromkeys([names[0], names[-1]]))]
            own = known if known and names[0] not in self._replicator.latent else own
            self.extend(self._response(names, name, k, len(own)) for k, name in enumerate(own))
        self.observed = [response for response in self if not response.is_latent]
        self._copies = 1 + max(int(response.picks[0].max()) for response in self)
        self.draw_count = draw_count(self._copies * self._replicator.cells)

    def over_draws(
        self,
        draws: Draws,
        count: int,
        work: Callable[[int, Block], T],
        rng: np.random.Generator,
        label: str | None,
        complete: bool = True,
    ) -> Iterator[list[T]]:
        """`work(k, block)` for each response k, on blocks of about `count` of the draws in all.

        The blocks are of one size, and are shared among the cores. `label` is the progress bar's.
        """
        size = int(np.clip(BLOCK_CELLS // (self._copies * self._replicator.cells), 1, BLOCK_DRAWS))
        blocks = math.ceil(count / size)
        # Each block spans the chains, so that the first can stand for all.
        chosen = np.linspace(0, count_of(draws) - 1, size * blocks, dtype=int).reshape(size, -1).T

        def job(numbers: np.ndarray, stream: np.random.Generator) -> list[T]:
            given = {name: v[np.repeat(numbers, self._copies)] for name, v in draws.items()}
            found = self._replicator(given, stream, complete)
            with np.errstate(all="ignore"):
                return [work(k, own.block(found, self._copies)) for k, own in enumerate(self)]

        jobs = (
            functools.partial(job, *each) for each in zip(chosen, rng.spawn(blocks), strict=True)
        )
        with progress_bar(label or "", size * blocks, label is not None) as bar:
            for done, results in enumerate(in_threads(jobs), 1):
                yield results
                bar.update(size * done)

    def _response(self, names: list[str], name: str, column: int, columns: int) -> Response:
        """Of these sites, or of one of so many columns of theirs."""
        fitted, events = self._fitted, [self._replicator.events[name] for name in names]
        rows, data, lower, upper, weights, trials = (
            np.concatenate([getattr(own, field) for own in events])
            for field in ("rows", "values", "lower", "upper", "weights", "trials")
        )
        site, is_latent = fitted.model.sites[names[0]], names[0] in self._replicator.latent
        kind: Kind = "count" if site.discrete else "continuous"
        if site.categorical:
            # Only codes taken as numbers have a mean at each draw, as a latent chain needs.
            kind = "binary" if is_latent or data.max() <= 1 else "categorical"
        elif names[0] in self._replicator.binary or np.all(trials == 1):
            kind = "binary"
        predictors = predictors_of(fitted, self._replicator, names[0]) if site.shape else {}
        repeats, units = 1 * ((weights > 0) & (np.arange(len(data)) % columns == column)), None
        known = predictors | {"(trials)": trials}
        if (settings := settings_of(known, data, weights) if site.discrete else None) is not None:
            repeats = np.minimum(weights, max(1, MOST_REPEATED // len(data))).astype(int)
            units, weights = weights, weights / np.maximum(repeats, 1)
        place = np.repeat(np.arange(len(data)), repeats)
        copy = np.arange(len(place)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
        return Response(
            name,
            kind,
            names,
            (copy, place),
            rows[place],
            data[place],
            lower[place],
            upper[place],
            weights[place] / weights[place].mean() if np.ptp(weights[place]) else None,
            None if units is None else units[place],
            settings[place] if settings is not None and weights.max() > 1 else None,
            {name: own.take(place) for name, own in predictors.items()},
            bool(np.any(rows[1:] == rows[:-1])),
            list(fitted.categories),
            is_latent,
        )


def draw_count(cells: int) -> int:
    """How many draws to make of so many numbers. Long data need fewer to show a misfit."""
    return int(np.clip(MOST_CELLS // max(cells, 1), FEWEST_DRAWS, MOST_DRAWS))
