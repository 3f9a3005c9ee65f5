"""The compiled training and evaluation steps, and the state that lives on the devices."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pullback.errors import InputError
from pullback.train import optimizer
from pullback.train.allocator import keep_freed_memory
from pullback.train.batches import Batch, Request, Share
from pullback.train.devices import AXIS, backend, rows_per_device
from pullback.train.model import Model
from pullback.train.problem import Params
from pullback.train.settings import TrainSettings
from pullback.train.tree import Structure
from pullback.train.update import Inputs, State, Update

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class Reading(NamedTuple):
    """Each metric's sum over the real rows, and whether any process has requested a stop."""

    sums: dict[str, float]
    stop: bool
    grad_norm: float


class Stepper:
    """Takes over the model's tensors, and updates them in place a batch at a time.

    Each device holds all parameters and takes an equal share of the rows. Frozen tensors are not
    differentiated and have no optimiser state.

    Attributes:
        share: How to pad and cut a training batch; `evaluation_share` likewise.
    """

    def __init__(self, model: Model, settings: TrainSettings, mesh: Mesh, seed: int = 0) -> None:
        self.model, self.settings, self.mesh = model, settings, mesh
        self._whole, self._split = NamedSharding(mesh, _WHOLE), NamedSharding(mesh, _SPLIT)
        self._local_devices = len(mesh.local_devices)
        self._options = backend(mesh).compiler_options

        rows = rows_per_device(mesh, settings) * mesh.size
        place = (jax.process_index(), jax.process_count())
        self.share = Share(rows * settings.accumulate, *place)
        self.evaluation_share = Share(rows, *place)

        self.trained = optimizer.trained_names(model, settings.freeze)
        tensors, model.tensors = self._replicate(model.tensors), {}
        trainable = {name: tensors.pop(name) for name in self.trained}
        untrained = {name: tensors.pop(name) for name in model.state.names}
        self._frozen = tensors
        rule = optimizer.Optimizer(model, settings)
        first = jax.jit(rule.init, out_shardings=self._whole)(trainable)
        key = self._replicate(np.random.SeedSequence(seed).generate_state(2))
        self._state = State(trainable, untrained, first, key)

        self._update = update = Update(model, rule, settings.accumulate, mesh.size)
        self._step = self._jit(update.whole_step, donate=True)
        self._forward, self._backward = self._jit(update.forward), self._jit(update.backward)
        self._apply = self._jit(update.apply, _WHOLE, donate=True)
        self._evaluate = self._jit(update.evaluate)

    def first_batch(self, evaluation: bool = False) -> Batch:
        """The first training examples, unshuffled: something to compile for, or to time."""
        data, settings = self.model.problem.splits["train"], self.settings
        count = settings.batch_size if evaluation else settings.examples_per_step
        share = self.evaluation_share if evaluation else self.share
        return share.load(data, Request(np.arange(count) % len(data), None))

    def lowered_step(self, batch: Batch) -> jax.stages.Lowered:
        return self._step.lower(self._state, self._feed(batch))

    def lowered_evaluation(self) -> jax.stages.Lowered:
        return self._evaluate.lower(self._state, self._feed(self.first_batch(evaluation=True)))

    def compile(self, steps: bool = True) -> None:
        """Compile evaluation, and with `steps` training, so that no later time includes it."""
        if steps and self.settings.time_phases:
            inputs = (self._state, self._feed(self.first_batch()))
            self._forward.lower(*inputs).compile()
            self._apply.lower(*inputs, self._backward(*inputs)).compile()
        elif steps:
            self.lowered_step(self.first_batch()).compile()
        self.lowered_evaluation().compile()

    def step(self, batch: Batch, lr: float, stop: bool = False) -> jax.Array:
        """Start one update and return at once; `read` waits for the result.

        Read a result before starting the step after next: a long queue of all-reduces deadlocks
        XLA's CPU runtime. `stop` is a request to stop, which the result carries to every process.
        """
        self._state, result = self._step(self._state, self._feed(batch, lr, stop))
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

    def evaluate(self, batch: Batch, stop: bool = False) -> Reading:
        """Of a batch cut by `evaluation_share`."""
        result = self._evaluate(self._state, self._feed(batch, 0.0, stop))
        return self.read(result, "evaluation")

    def read(self, result: jax.Array, kind: str = "training") -> Reading:
        *sums, stop, norm = _host(result).tolist()
        return Reading(dict(zip(self._update.names[kind], sums, strict=True)), stop > 0, norm)

    def contenders(self, batch: Batch) -> dict[str, Callable[[int], None]]:
        """For the timer: each repeats a part of the step on `batch`, as the training loop would."""

        def queued(start: Callable[[], jax.Array]) -> Callable[[int], None]:
            @keep_freed_memory()
            def contender(repeats: int) -> None:
                running = start()
                for _ in range(repeats - 1):
                    finishing, running = running, start()
                    _host(finishing)
                _host(running)

            return contender

        return {
            "forward": queued(lambda: self._forward(self._state, self._feed(batch))),
            "forward_backward": queued(lambda: self._backward(self._state, self._feed(batch))[2]),
            "step": queued(lambda: self.step(batch, self.settings.lr)),
        }

    def weights(self) -> dict[str, np.ndarray]:
        """Views of the model's tensors. Drop them before the next step, or it must copy."""
        tensors = self._frozen | self._state.trainable | self._state.untrained
        return {name: _host(value) for name, value in tensors.items()}

    def optimizer_state(self) -> dict[str, np.ndarray]:
        """Views of the optimiser's tensors and of the random key, by name."""
        return {name: _host(value) for name, value in self._named_state().items()}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Continue from what `optimizer_state` gave."""
        wanted = {name: value.shape for name, value in self._named_state().items()}
        if wanted != {name: value.shape for name, value in saved.items()}:
            raise InputError(
                "the checkpoint's optimiser state does not fit: a resumed run must keep its "
                "optimiser and frozen parts"
            )
        structure = Structure(self._state.optimizer)
        self._state = self._state._replace(optimizer=None)  # freed before its replacement is made
        *leaves, key = (self._replicate(saved[name]) for name in wanted)
        restored = structure.tree(dict(zip(structure.names, leaves, strict=True)))
        self._state = self._state._replace(optimizer=restored, key=key)

    def _named_state(self) -> Params:
        state = self._state.optimizer
        named = Structure(state, "optimizer.").tensors(state)
        if self.model.problem.optimizer is None:
            # Field and tensor names only, not places in Optax's chains, which are its own affair.
            named = {_fields(path): value for path, value in jax.tree.leaves_with_path(state)}
        return {**named, "key": self._state.key}

    def _replicate(self, tree: Any) -> Any:
        if jax.process_count() == 1:
            return jax.device_put(tree, self._whole)
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self._whole, np.asarray(x)), tree
        )

    def _feed(self, batch: Batch, lr: float = 0.0, stop: bool = False) -> Inputs:
        controls = np.array([(lr, batch.count, stop)] * self._local_devices, np.float32)
        split = (batch.arrays, controls)
        if self.share.processes > 1:
            split = jax.tree.map(
                lambda x: jax.make_array_from_process_local_data(self._split, x), split
            )
        return Inputs(self._frozen, *split)

    def _jit(
        self, body: Callable[..., Any], *more: PartitionSpec, donate: bool = False
    ) -> jax.stages.Wrapped:
        """Of `body(state, inputs, *more)`, which is written for one device."""
        specs = (_WHOLE, Inputs(_WHOLE, _SPLIT, _SPLIT), *more)  # type: ignore[arg-type]
        return jax.jit(
            jax.shard_map(body, mesh=self.mesh, in_specs=specs, out_specs=_WHOLE, check_vma=False),
            in_shardings=jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs),
            out_shardings=self._whole,
            donate_argnums=(0,) if donate else (),
            compiler_options=self._options,
        )


def _fields(path: tuple[Any, ...]) -> str:
    parts = (part for part in path if not isinstance(part, jax.tree_util.SequenceKey))
    return "/".join(str(part.name if hasattr(part, "name") else part.key) for part in parts)


def _host(replicated: jax.Array) -> np.ndarray:
    return np.asarray(replicated.addressable_data(0))
