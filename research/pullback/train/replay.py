"""Why training met a NaN: the step is run again, on the weights that it started from."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pullback.jaxprs.nan import find_nan
from pullback.jaxprs.nan_report import NanReport
from pullback.train.batches import Request, Unpadded, has_rows
from pullback.train.devices import AXIS, rows_per_device
from pullback.train.model import Model, as_one_device
from pullback.train.problem import Params
from pullback.train.step import Stepper
from pullback.train.tree import STATE

_MOST_ROWS = 6
# Evidence of divergence: the loss's rise over its first value, and the largest weight's growth.
_RISE, _GROWTH, _GROWTH_WITH_OVERFLOW = 3, 1000, 10
_NORM_OVERFLOWS = "the gradient's entries are finite, but so large that its norm overflows"
_NOT_AGAIN = "It did not happen again in the replay, which is on one device and without bfloat16."
_IN_THE_STATE = (
    "That state comes from init or from an earlier step. To find its origin, give pb.find_nan a "
    "function that returns the loss's new state."
)
_BY_THE_OPTIMIZER = (
    "The optimizer's update made {} not finite, though the loss was finite. "
    "Look for a division by zero in it, as with eps=0 and a gradient of zero."
)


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
    # A step whose loss or gradient is not finite changes no weight, so these are an update's doing.
    spoiled = [n for n, x in replay.params.items() if _is_finite(first[n]) and not _is_finite(x)]
    try:
        if spoiled:
            rows = _BY_THE_OPTIMIZER.format(spoiled[0] + " and more" * (len(spoiled) > 1))
        elif part := replay.first_failure(requests):
            report, rows = replay.located(part)
            if report.cause == "overflow" and not replay.fails(first, part):
                growth = _GROWTH_WITH_OVERFLOW
        why = f"{rows}{report.sentence()}" or _NOT_AGAIN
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
    """Examples that the loss sees together: their rows of the data, and places in the step.

    `state` is the untrained tensors as the micro-batch before left them.
    """

    indices: np.ndarray
    places: np.ndarray
    seed: int | None
    state: Params


class _Replay:
    """Runs one micro-batch at a time on one device, with the stepper's weights and random key.

    Only with `training` is the gradient searched too.
    """

    def __init__(self, stepper: Stepper, split: str, training: bool) -> None:
        self._stepper, self._split, self._training = stepper, split, training
        self._state = {name: np.asarray(x) for name, x in stepper.weights().items()}
        self.params = {name: self._state.pop(name) for name in stepper.trained}
        self._key: Any = np.asarray(stepper.optimizer_state()["key"])
        with_gradient = jax.value_and_grad(self._loss_and_state, has_aux=True)
        self._compiled = jax.jit(with_gradient if training else self._loss_and_state)
        share = stepper.share
        self._shares = stepper.mesh.size if isinstance(share, Unpadded) and share.share else 1

    def _loss_and_state(
        self, params: Params, state: Params, data: Any, places: Any
    ) -> tuple[jax.Array, Params]:
        """A loss that is written for one device gets each share. The state is the first one's."""
        key = jax.random.wrap_key_data(self._key, impl="threefry2x32") if self._training else None
        tensors, *batch = jax.tree.map(jnp.asarray, (state | params, data, places))
        metrics = functools.partial(self._stepper.model.metrics, tensors, key=key)
        if self._shares == 1 or len(places) % self._shares:
            found, after = as_one_device(metrics, *batch)
        else:
            shares = jax.tree.map(lambda x: x.reshape(self._shares, -1, *x.shape[1:]), batch)
            found, after = jax.vmap(metrics, axis_name=AXIS)(*shares)
            after = jax.tree.map(lambda x: x[0], after)
        return found["loss"].mean(), after

    def _loaded(self, part: _Part) -> Any:
        return self._stepper.model.problem.splits[self._split].load(part.indices, part.seed)

    def first_failure(self, requests: Iterable[Request]) -> _Part | None:
        stepper, size = self._stepper, self._stepper.settings.batch_size
        if stepper.model.problem.separable:
            size = rows_per_device(stepper.mesh, stepper.settings)
        for indices, seed in requests:
            places = np.arange(len(indices), dtype=np.int32)
            after: Params = {}
            for k, own in enumerate(np.split(places, range(size, len(places), size))):
                # Each device passes its state through its own micro-batches, in training only.
                follows = self._training and k % stepper.settings.accumulate
                part = _Part(indices[own], own, seed, self._state | (after if follows else {}))
                finite, after = self._run(self.params, part)
                if not finite:
                    return part
        return None

    def fails(self, params: Params, part: _Part) -> bool:
        return not self._run(params, part)[0]

    def _run(self, params: Params, part: _Part) -> tuple[bool, Params]:
        """Whether the loss and any gradient's norm are finite, and the next state."""
        results = self._compiled(params, part.state, self._loaded(part), part.places)
        (loss, after), gradient = results if self._training else (results, {})
        return _is_finite([loss, optax.tree.norm(gradient)]), after

    def located(self, part: _Part) -> tuple[NanReport, str]:
        """The operation, and a sentence on the rows that each spoil a batch of sound ones."""
        data, every = self._loaded(part), np.arange(len(part.indices))
        by_rows, varying = has_rows(data, len(every)), 0 if self._training else ()
        state = {n.removeprefix(STATE): x for n, x in part.state.items() if n.startswith(STATE)}
        frozen = {n: x for n, x in part.state.items() if not n.startswith(STATE)}

        def loss(params: Params, frozen: Params, state: Params, data: Any) -> jax.Array:
            """The report calls the tensors by these names."""
            fixed = frozen | {STATE + name: x for name, x in state.items()}
            return self._loss_and_state(params, fixed, data, part.places)[0]

        report = find_nan(loss, self.params, frozen, state, data, argnums=varying)
        if report.input.startswith("state"):
            report.advice = _IN_THE_STATE
        if not report.found:
            report = NanReport(True, reaches=_NORM_OVERFLOWS, cause="overflow")
        if by_rows and report.input.startswith("data"):  # its index is in the batch, so far
            index = [int(part.indices[report.index[0]]), *report.index[1:]]
            report.summary = report.summary.replace(str(list(report.index)), str(index), 1)

        def fails(chosen: np.ndarray) -> bool:
            if by_rows:  # a copy stands in for the others, so that nothing compiles again
                chosen = np.where(np.isin(every, chosen), every, chosen[0])
            # The places decide the noise. It stays as it was, so that no row is blamed for it.
            fewer = part._replace(indices=part.indices[chosen], places=part.places[: len(chosen)])
            return self.fails(self.params, fewer)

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


def _is_finite(array: Any) -> bool:
    return bool(np.isfinite(array).all())


def _largest(tensors: Params) -> float:
    """Of the finite entries."""
    return float(max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in tensors.values()))
