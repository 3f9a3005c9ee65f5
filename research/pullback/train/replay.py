"""Why training met a NaN: the step is run again, on the weights that it started from."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pullback.jaxprs.nan import find_nan
from pullback.jaxprs.nan_report import NanReport
from pullback.train.batches import Request, has_rows
from pullback.train.devices import rows_per_device
from pullback.train.model import Model, as_one_device
from pullback.train.problem import Params
from pullback.train.step import Stepper

_MOST_ROWS = 6
# Evidence of divergence: the loss's rise over its first value, and the largest weight's growth.
_RISE, _GROWTH, _GROWTH_WITH_OVERFLOW = 3, 1000, 10


def explain(
    stepper: Stepper,
    seed: int,
    split: str,
    requests: Iterable[Request],
    training: bool,
    losses: Sequence[float],
) -> tuple[str, bool]:
    """What went wrong in one of these batches, and whether the evidence is that it diverged.

    `losses` are the first of the run and the last that was finite, as far as there are any.
    """
    first = Model(stepper.model.problem, seed).tensors
    first = {name: first[name] for name in stepper.trained}
    replay = _Replay(stepper, split, training)
    report, rows, growth = NanReport(False), "", _GROWTH
    try:
        parts = replay.micro_batches(requests)
        if part := next((each for each in parts if replay.fails(replay.params, each)), None):
            report, rows = replay.located(part)
            if report.cause == "overflow" and not replay.fails(first, part):
                growth = _GROWTH_WITH_OVERFLOW
        why = f"{rows}{report.sentence()}" or "It did not happen again on one device."
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        why = f"It could not be replayed: {error}"
    evidence, before, now = [], _largest(first), _largest(replay.params)
    if losses and losses[-1] - losses[0] > _RISE * abs(losses[0]):
        evidence.append(f"The loss had risen from {losses[0]:.3g} to {losses[-1]:.3g}.")
    if not now < growth * max(before, 0.1):
        evidence.append(f"The largest weight has grown from {before:.3g} to {now:.3g}.")
    if not evidence or report.input.startswith("data"):
        return why, False
    return " ".join([dataclasses.replace(report, advice="").sentence(), *evidence]).strip(), True


class _Part(NamedTuple):
    """Examples that the loss sees together: their rows of the data, and places in the step."""

    indices: np.ndarray
    places: np.ndarray
    seed: int | None


class _Replay:
    """Runs one micro-batch at a time on one device, with the stepper's weights and random key.

    Only with `training` is the gradient searched too.
    """

    def __init__(self, stepper: Stepper, split: str, training: bool) -> None:
        self._stepper, self._split, self._training = stepper, split, training
        self._state = {name: np.asarray(x) for name, x in stepper.weights().items()}
        self.params = {name: self._state.pop(name) for name in stepper.trained}
        self._key: Any = np.asarray(stepper.optimizer_state()["key"])
        self._compiled = jax.jit(jax.value_and_grad(self._loss) if training else self._loss)

    def _loss(self, params: Params, state: Params, data: Any, places: Any) -> jax.Array:
        key = jax.random.wrap_key_data(self._key, impl="threefry2x32") if self._training else None
        given = jax.tree.map(jnp.asarray, (state | params, data, places))
        return as_one_device(self._stepper.model.metrics, *given, key)[0]["loss"].mean()

    def _loaded(self, part: _Part) -> Any:
        return self._stepper.model.problem.splits[self._split].load(part.indices, part.seed)

    def micro_batches(self, requests: Iterable[Request]) -> Iterator[_Part]:
        stepper, size = self._stepper, self._stepper.settings.batch_size
        if stepper.model.problem.separable:
            size = rows_per_device(stepper.mesh, stepper.settings)
        for indices, seed in requests:
            places = np.arange(len(indices), dtype=np.int32)
            for own in np.split(places, range(size, len(places), size)):
                yield _Part(indices[own], own, seed)

    def fails(self, params: Params, part: _Part) -> bool:
        results = self._compiled(params, self._state, self._loaded(part), part.places)
        return not all(np.isfinite(each).all() for each in jax.tree.leaves(results))

    def located(self, part: _Part) -> tuple[NanReport, str]:
        """The operation, and a sentence on the rows that each spoil a batch of sound ones."""
        data, every = self._loaded(part), np.arange(len(part.indices))
        by_rows, varying = has_rows(data, len(every)), 0 if self._training else ()
        report = find_nan(self._loss, self.params, self._state, data, part.places, argnums=varying)
        if by_rows and report.input.startswith("data"):  # its index is in the batch, so far
            index = [int(part.indices[report.index[0]]), *report.index[1:]]
            report.summary = report.summary.replace(str(list(report.index)), str(index), 1)

        def fails(chosen: np.ndarray) -> bool:
            if by_rows:  # a copy stands in for the others, so that nothing compiles again
                chosen = np.where(np.isin(every, chosen), every, chosen[0])
            return self.fails(
                self.params, _Part(part.indices[chosen], part.places[chosen], part.seed)
            )

        # Beside sound rows, since a row alone can fail for being alone, as in batch statistics.
        sound = next((piece for piece in _pieces(every) if not fails(piece)), None)
        if sound is None:
            return report, ""
        spoiling = _singled_out(np.setdiff1d(every, sound), lambda own: fails(np.r_[sound, own]))
        if not (found := [*itertools.islice(spoiling, _MOST_ROWS + 1)]):
            return report, ""
        rows = ", ".join(map(str, sorted(part.indices[found[:_MOST_ROWS]])))
        rows += " and more" * (len(found) > _MOST_ROWS)
        return (
            report,
            f"It comes from row{'s' * (len(found) > 1)} {rows} of the {self._split} data. ",
        )


def _pieces(places: np.ndarray) -> Iterator[np.ndarray]:
    """The halves, the quarters and so on down to single places, and only a few of each size."""
    for level in range(1, (len(places) - 1).bit_length() + 1):
        yield from np.array_split(places, min(2**level, len(places)))[: _MOST_ROWS + 2]


def _singled_out(places: np.ndarray, fails: Callable[[np.ndarray], bool]) -> Iterator[int]:
    if fails(places):
        if len(places) == 1:
            yield int(places[0])
        for half in np.array_split(places, 2) if len(places) > 1 else ():
            yield from _singled_out(half, fails)


def _largest(tensors: Params) -> float:
    return float(np.max([np.abs(x).max(initial=0) for x in tensors.values()]))
