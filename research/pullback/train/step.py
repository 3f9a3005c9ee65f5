"""The compiled training and evaluation steps, and the state that lives on the devices."""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pullback.errors import InputError
from pullback.migrations.runs import optimizer_state
from pullback.train import optimizer
from pullback.train.allocator import keep_freed_memory
from pullback.train.batches import Batch, Request, Share, Unpadded, evaluation_order, load_ahead
from pullback.train.datasets import Dataset
from pullback.train.devices import backend, rows_per_device
from pullback.train.layout import SPLIT, WHOLE, Fetched, Layout
from pullback.train.model import Model
from pullback.train.position import Tally
from pullback.train.problem import Params
from pullback.train.settings import TrainSettings
from pullback.train.tree import Structure
from pullback.train.update import Backward, Inputs, State, Update


class Reading(NamedTuple):
    """Each metric's sum over the real rows, and whether any process has requested a stop."""

    sums: dict[str, float]
    stop: bool
    grad_norm: float
    halted: bool  # whether this step or an earlier one was not finite


class Stepper:
    """Takes over the model's tensors, and updates them in place a batch at a time.

    Each device takes an equal share of the rows, and holds all parameters or a shard of each.
    Frozen tensors are not differentiated and have no optimiser state.

    Attributes:
        share: How to load a training batch; `evaluation_share` likewise.
        steps_ahead: How many steps to start before reading the result of the oldest.
    """

    def __init__(self, model: Model, settings: TrainSettings, mesh: Mesh, seed: int = 0) -> None:
        self.model, self.settings, self.mesh = model, settings, mesh
        self._whole, self._split = NamedSharding(mesh, WHOLE), NamedSharding(mesh, SPLIT)
        self._local_devices = len(mesh.local_devices)
        self.layout, suited = Layout(mesh, settings.shard), backend(mesh, settings.lean)
        self.steps_ahead, self._prefetches = suited.steps_ahead, not suited.cpu_kernels

        rows = rows_per_device(mesh, settings) * mesh.size
        place = (jax.process_index(), jax.process_count())
        self.share: Share | Unpadded = Share(rows * settings.accumulate, *place)
        self.evaluation_share: Share | Unpadded = Share(rows, *place)
        if not model.problem.separable:
            cut = rows == settings.batch_size and model.is_per_device(rows, mesh.size)
            self.share, self.evaluation_share = (
                Unpadded(settings.batch_size, mesh.size, share if cut else None)
                for share in (self.share, self.evaluation_share)
            )

        model.widen_state(settings.batch_size)
        self.trained = optimizer.trained_names(model, settings.freeze)
        self._update = update = Update(model, settings, self.layout)
        tensors, model.tensors, whole = model.tensors, {}, Layout(mesh)
        trainable = {name: self.layout.place(tensors.pop(name)) for name in self.trained}
        untrained = {name: whole.place(tensors.pop(name)) for name in model.state.names}
        self._frozen = {name: self.layout.place(tensors.pop(name)) for name in list(tensors)}
        moments = jax.tree.map(
            self.layout.sharding, jax.eval_shape(update.optimizer.init, trainable)
        )
        first = jax.jit(update.optimizer.init, out_shardings=moments)(trainable)
        key = whole.place(np.random.SeedSequence(seed).generate_state(2))
        self._state = State(trainable, untrained, first, key, whole.place(np.array(False)))

        state, frozen = jax.tree.map(lambda x: x.sharding, (self._state, self._frozen))
        given = (state, Inputs(frozen, self._split, self._split, self._whole))
        found, stepped = Backward(state.trainable, *[self._whole] * 4), (state, self._whole)  # type: ignore[arg-type]
        jit: Any = functools.partial(
            jax.jit, in_shardings=given, compiler_options=suited.compiler_options
        )
        self._step = jit(update.whole_step, out_shardings=stepped, donate_argnums=0)
        self._forward = jit(update.forward, out_shardings=self._whole)
        self._backward = jit(update.backward, out_shardings=found)
        self._apply = jit(
            update.apply, in_shardings=(*given, found), out_shardings=stepped, donate_argnums=0
        )
        self._evaluate = jit(update.evaluate, out_shardings=self._whole)

    def first_batch(self, evaluation: bool = False) -> Batch:
        """The first training examples, unshuffled: something to compile for, or to time."""
        data, settings = self.model.problem.splits["train"], self.settings
        count = settings.batch_size if evaluation else settings.examples_per_step
        share = self.evaluation_share if evaluation else self.share
        return share.load(data, Request(np.arange(count) % len(data), None))

    def lowered_step(self, batch: Batch) -> jax.stages.Lowered:
        return self._step.lower(self._state, self._feed(next(self.prefetched([batch]))))

    def lowered_evaluation(self) -> jax.stages.Lowered:
        return self._evaluate.lower(self._state, self._feed(self.first_batch(evaluation=True)))

    def compile(self, steps: int, offset: int = 0) -> None:
        """Compile evaluation, and `steps` from `offset` in an epoch, before anything is timed."""
        splits, size = self.model.problem.splits, self.settings.examples_per_step
        data, padded = splits["train"], self.model.problem.separable
        left = len(data) - offset
        counts = {min(size, left), min(size, len(data)) if steps * size > left else 0}
        counts |= {len(data) % size} if steps * size >= left else set()
        for count in sorted(counts - {0}, reverse=True)[: 1 if padded else None] if steps else ():
            batch = self.share.load(data, Request(np.arange(count), None))
            if self.settings.time_phases:
                inputs = (self._state, self._feed(batch))
                self._forward.lower(*inputs).compile()
                self._apply.lower(*inputs, self._backward(*inputs)).compile()
            else:
                self.lowered_step(batch).compile()
        size = self.settings.batch_size
        examples = {min(size, len(data)): data}
        for each in () if padded else (each for name, each in splits.items() if name != "train"):
            examples |= {min(size, len(each)): each, len(each) % size or size: each}
        for count, each in examples.items():
            batch = self.evaluation_share.load(each, Request(np.arange(count), None))
            self._evaluate.lower(self._state, self._feed(batch)).compile()

    def prefetched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, each copied to a GPU before the step on the previous one starts."""
        if not self._prefetches:
            return iter(batches)
        placed = (self._scatter(batch) for batch in batches)
        return (batch for batch, _ in itertools.pairwise(itertools.chain(placed, [None])))  # type: ignore[misc]

    def step(self, batch: Batch, lr: float, stop: bool = False) -> jax.Array:
        """Start one update and return at once; `read` waits for the result.

        Keep within `steps_ahead`. `stop` is a request to stop, which the result carries to every
        process.
        """
        self._state, result = self._step(self._state, self._feed(batch, lr, stop))
        result.copy_to_host_async()
        return result

    def timed_step(
        self, batch: Batch, lr: float, stop: bool = False
    ) -> tuple[jax.Array, dict[str, float]]:
        """`step` in parts, with the seconds of each. It runs the forward pass twice."""
        inputs = (self._state, self._feed(batch, lr, stop))
        start = time.perf_counter()
        jax.block_until_ready(self._forward(*inputs))
        forward = time.perf_counter()
        found = jax.block_until_ready(self._backward(*inputs))
        both = time.perf_counter()
        self._state, result = jax.block_until_ready(self._apply(*inputs, found))
        return result, {
            "forward": forward - start,
            "backward": max((both - forward) - (forward - start), 0.0),
            "update": time.perf_counter() - both,
        }

    def evaluate(self, batch: Batch, start: int = 0, stop: bool = False) -> Reading:
        """The summed metrics of a batch from `evaluation_share`, at `start` in its split."""
        result = self._evaluate(self._state, self._feed(batch, start, stop))
        return self.read(result, "evaluation")

    def read(self, result: jax.Array, kind: str = "training") -> Reading:
        *sums, stop, norm, halted = _host(result).tolist()
        named = dict(zip(self._update.names[kind], sums, strict=True))
        return Reading(named, stop > 0, norm, halted > 0)

    def contenders(self, batch: Batch) -> dict[str, Callable[[int], None]]:
        """Functions for the timer, each of which repeats a part of the step as the loop would."""

        def queued(start: Callable[[Batch], jax.Array]) -> Callable[[int], None]:
            @keep_freed_memory()
            def contender(repeats: int) -> None:
                running: deque[jax.Array] = deque()
                for each in self.prefetched(itertools.repeat(batch, repeats)):
                    running.append(start(each))
                    if len(running) > self.steps_ahead:
                        _host(running.popleft())
                _host(running[-1])

            return contender

        return {
            "forward": queued(lambda b: self._forward(self._state, self._feed(b))),
            "forward_backward": queued(lambda b: self._backward(self._state, self._feed(b)).result),
            "step": queued(lambda b: self.step(b, self.settings.lr)),
        }

    def weights(self) -> dict[str, Fetched]:
        """The model's tensors, until the next step."""
        tensors = self._frozen | self._state.trainable | self._state.untrained
        return {name: Fetched(value) for name, value in tensors.items()}

    def optimizer_state(self) -> dict[str, Fetched]:
        """The optimiser's tensors and the random key, by name."""
        return {name: Fetched(value) for name, value in self._named_state().items()}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Continue from what `optimizer_state` gave, with the optimiser's present settings."""
        given = optimizer.hyperparameters(self._state.optimizer)
        wanted = {name: value.shape for name, value in self._named_state().items()}
        saved = optimizer_state(saved, wanted)
        if wanted != {name: value.shape for name, value in saved.items()}:
            raise InputError(
                "the checkpoint's optimiser state does not fit: a resumed run must keep its "
                "optimiser and frozen parts"
            )
        structure = Structure(self._state.optimizer)
        self._state = self._state._replace(optimizer=None)  # freed before its replacement is made
        *leaves, key = (self.layout.place(saved[name]) for name in wanted)
        restored = structure.tree(dict(zip(structure.names, leaves, strict=True)))
        restored = optimizer.with_hyperparameters(restored, given)
        self._state = self._state._replace(optimizer=restored, key=key)

    def _named_state(self) -> Params:
        state = self._state.optimizer
        named = Structure(state, "optimizer.").tensors(state)
        if self.model.problem.optimizer is None:
            # Field and tensor names only, not places in Optax's chains, which are its own affair.
            named = {_fields(path): value for path, value in jax.tree.leaves_with_path(state)}
        return {**named, "key": self._state.key}

    def _feed(self, batch: Batch, lr: float = 0.0, stop: bool = False) -> Inputs:
        controls = np.array([(lr, batch.count, stop)] * self._local_devices, np.float32)
        if jax.process_count() > 1:
            batch, controls = self._scatter(batch), _on_devices(controls, self._split)
        return Inputs(self._frozen, batch.arrays, controls, batch.parts)

    def _scatter(self, batch: Batch) -> Batch:
        arrays = _on_devices(batch.arrays, self._split)
        return Batch(arrays, batch.count, _on_devices(batch.parts, self._whole))


def _on_devices(tree: Any, sharding: NamedSharding) -> Any:
    """This process's arrays, as its part of arrays that span all devices."""

    def place(x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and x.sharding == sharding:
            return x
        return jax.make_array_from_process_local_data(sharding, np.asarray(x))

    return jax.tree.map(place, tree)


def _fields(path: tuple[Any, ...]) -> str:
    parts = (part for part in path if not isinstance(part, jax.tree_util.SequenceKey))
    return "/".join(str(part.name if hasattr(part, "name") else part.key) for part in parts)


def _host(replicated: jax.Array) -> np.ndarray:
    return np.asarray(replicated.addressable_data(0))


def measure(
    stepper: Stepper, data: Dataset, size: int, stop_requested: threading.Event
) -> tuple[Tally, bool]:
    """The metrics of the first `size` examples, or of fewer and True if the processes must stop."""
    tally, order = Tally(), evaluation_order(size, stepper.settings.batch_size)
    prefetch = stepper.model.problem.prefetch
    with closing(load_ahead(data, order, stepper.evaluation_share, prefetch)) as batches:
        for batch in batches:
            reading = stepper.evaluate(batch, tally.count, stop_requested.is_set())
            tally.add(reading.sums, batch.count)
            if reading.stop:
                return tally, True
    return tally, False
