"""The compiled training and evaluation steps, and the state that lives on the devices."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pullback.errors import InputError
from pullback.train import optimizer
from pullback.train.batches import Batch, Share
from pullback.train.devices import AXIS, backend, rows_per_device
from pullback.train.problem import Loss, Params
from pullback.train.settings import TrainSettings

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_Sums = dict[str, jax.Array]


class _State(NamedTuple):
    trainable: Params
    optimizer: Any
    key: jax.Array


class Stepper:
    """Owns the parameters and optimiser state, and updates them in place a batch at a time.

    Each device holds all parameters and takes an equal share of the rows. Frozen tensors are not
    differentiated and have no optimiser state. `params` is consumed: its buffers are reused.

    Attributes:
        share: How to pad and cut a training batch; `evaluation_share` likewise.
    """

    def __init__(
        self,
        loss: Loss,
        params: Params,
        settings: TrainSettings,
        mesh: Mesh,
        *,
        seed: int = 0,
        frozen: tuple[str, ...] = (),
        muon_excluded: tuple[str, ...] = (),
    ) -> None:
        self._loss, self._settings, self._mesh, self._muon_excluded = (
            loss,
            settings,
            mesh,
            muon_excluded,
        )
        self._whole, self._split = NamedSharding(mesh, _WHOLE), NamedSharding(mesh, _SPLIT)
        self._local_devices = len(mesh.local_devices)
        self._options = backend(mesh).compiler_options
        self._names: list[str] = []  # of the metrics, known once the loss has been traced

        rows = rows_per_device(mesh, settings) * mesh.size
        place = (jax.process_index(), jax.process_count())
        self.share = Share(rows * settings.accumulate, *place)
        self.evaluation_share = Share(rows, *place)

        trainable, fixed = optimizer.split_frozen(params, frozen + settings.freeze)
        trainable, self._frozen = self._replicate(trainable), self._replicate(fixed)
        start = jax.jit(
            optimizer.build(settings, 0.0, muon_excluded).init, out_shardings=self._whole
        )
        key = np.random.SeedSequence(seed).generate_state(2)
        self._state = _State(trainable, start(trainable), self._replicate(key))

        self._step = self._compile(self._whole_step, donate=True)
        self._forward = self._compile(self._forward_only)
        self._backward = self._compile(self._gradient)
        self._evaluate = self._compile(self._evaluation)
        self._apply = self._compile(self._update, donate=True, batch=_WHOLE)
        self._phases: list[Callable[..., Any]] = []

    def step(self, batch: Batch, lr: float, stop: bool = False) -> jax.Array:
        """Start one update and return at once; `read` waits for the result.

        Read a result before starting the step after next: a long queue of all-reduces deadlocks
        XLA's CPU runtime. `stop` is a request to stop, which the result carries to every process.
        """
        self._state, result = self._step(self._state, self._frozen, *self._feed(batch, lr, stop))
        return result

    def timed_step(
        self, batch: Batch, lr: float, stop: bool = False
    ) -> tuple[jax.Array, dict[str, float]]:
        """`step` in parts, with the seconds of each. It runs the forward pass twice."""
        arrays, controls = self._feed(batch, lr, stop)
        inputs = (self._state, self._frozen, arrays, controls)
        if not self._phases:  # compiled now, so that no phase's time holds its compilation
            self._phases = [
                self._forward.lower(*inputs).compile(),
                self._backward.lower(*inputs).compile(),
                self._apply.lower(self._state, {}, self._state.trainable, controls).compile(),
            ]
        run_forward, run_backward, run_update = self._phases
        start = time.perf_counter()
        jax.block_until_ready(run_forward(*inputs))
        forward = time.perf_counter()
        gradient, result = jax.block_until_ready(run_backward(*inputs))
        both = time.perf_counter()
        self._state = jax.block_until_ready(run_update(self._state, {}, gradient, controls))
        return result, {
            "forward": forward - start,
            "backward": max((both - forward) - (forward - start), 0.0),
            "update": time.perf_counter() - both,
        }

    def evaluate(self, batch: Batch, stop: bool = False) -> jax.Array:
        """Start the evaluation of a batch cut by `evaluation_share`; `read` waits for it."""
        return self._evaluate(self._state, self._frozen, *self._feed(batch, 0.0, stop))

    def read(self, result: jax.Array) -> tuple[dict[str, float], bool]:
        """Each metric's sum over the real rows, and whether any process has requested a stop."""
        *sums, stop = _host(result).tolist()
        return dict(zip(self._names, sums, strict=True)), stop > 0

    def contenders(self, batch: Batch) -> dict[str, Callable[[int], None]]:
        """For the timer: each repeats a part of the step on `batch`, as the training loop would."""

        def queued(start: Callable[[], jax.Array]) -> Callable[[int], None]:
            def contender(repeats: int) -> None:
                running = start()
                for _ in range(repeats - 1):
                    finishing, running = running, start()
                    self.read(finishing)
                self.read(running)

            return contender

        def inputs() -> tuple[Any, ...]:
            return (self._state, self._frozen, *self._feed(batch, 0.0, False))

        return {
            "forward": queued(lambda: self._forward(*inputs())),
            "forward_backward": queued(lambda: self._backward(*inputs())[1]),
            "step": queued(lambda: self.step(batch, self._settings.lr)),
        }

    def params(self) -> dict[str, np.ndarray]:
        """Views of the parameters. Drop them before the next step, or it must copy."""
        return {name: _host(v) for name, v in {**self._frozen, **self._state.trainable}.items()}

    def optimizer_state(self) -> dict[str, np.ndarray]:
        """Views of the optimiser's tensors and of the random key, by name."""
        return {name: _host(value) for name, value in self._named_state().items()}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Continue from what `optimizer_state` gave."""
        wanted = {name: value.shape for name, value in self._named_state().items()}
        if wanted != {name: value.shape for name, value in saved.items()}:
            raise InputError(
                "the checkpoint's optimiser state does not fit: a resumed run must keep its "
                "train.optimizer and frozen parts"
            )
        trainable, structure = self._state.trainable, jax.tree.structure(self._state.optimizer)
        del self._state  # frees the fresh state before its replacement is made
        *leaves, key = (self._replicate(saved[name]) for name in wanted)
        self._state = _State(trainable, jax.tree.unflatten(structure, leaves), key)

    def _named_state(self) -> dict[str, jax.Array]:
        # Only field and tensor names, not positions in Optax's chains, which are its own affair.
        named = {
            "/".join(str(p.name if hasattr(p, "name") else p.key) for p in _named(path)): value
            for path, value in jax.tree.leaves_with_path(self._state.optimizer)
        }
        return {**named, "key": self._state.key}

    def _replicate(self, tree: Any) -> Any:
        if jax.process_count() == 1:
            return jax.device_put(tree, self._whole)
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self._whole, np.asarray(x)), tree
        )

    def _feed(self, batch: Batch, lr: float, stop: bool) -> Any:
        controls = np.array([(lr, batch.count, stop)] * self._local_devices, np.float32)
        inputs = (dict(batch.arrays), controls)
        if self.share.processes == 1:
            return inputs
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self._split, x), inputs
        )

    def _compile(
        self, body: Callable[..., Any], donate: bool = False, batch: PartitionSpec = _SPLIT
    ) -> jax.stages.Wrapped:
        """Jit `body(state, frozen, batch, controls)`, which is written for one device."""
        specs = (_WHOLE, _WHOLE, batch, _SPLIT)
        return jax.jit(
            jax.shard_map(body, mesh=self._mesh, in_specs=specs, out_specs=_WHOLE, check_vma=False),
            in_shardings=tuple(NamedSharding(self._mesh, spec) for spec in specs),
            out_shardings=self._whole,
            donate_argnums=(0,) if donate else (),
            compiler_options=self._options,
        )

    # The methods below are traced. `controls` is one row: learning rate, real rows, stop requested.

    def _whole_step(
        self, state: _State, frozen: Params, batch: Any, controls: jax.Array
    ) -> tuple[_State, jax.Array]:
        gradient, result = self._gradient(state, frozen, batch, controls)
        return self._update(state, frozen, gradient, controls), result

    def _gradient(
        self, state: _State, frozen: Params, batch: Any, controls: jax.Array
    ) -> tuple[Params, jax.Array]:
        def mean_loss(trainable: Params, part: Any, rows: jax.Array) -> tuple[jax.Array, _Sums]:
            sums = self._sums({**frozen, **trainable}, part, rows, controls, state.key)
            return sums["loss"] / controls[0, 1], sums

        gradient, sums = self._accumulate(
            lambda *part: jax.grad(mean_loss, has_aux=True)(state.trainable, *part), batch
        )
        return self._all_reduce((gradient, self._result(sums, controls)))

    def _update(self, state: _State, _: Params, gradient: Params, controls: jax.Array) -> _State:
        rule = optimizer.build(self._settings, controls[0, 0], self._muon_excluded)
        updates, optimizer_state = rule.update(gradient, state.optimizer, state.trainable)
        # The next key only has to differ: each example's key is a hash of it.
        key = state.key + np.array([0, 1], np.uint32)
        return _State(optax.apply_updates(state.trainable, updates), optimizer_state, key)

    def _forward_only(
        self, state: _State, frozen: Params, batch: Any, controls: jax.Array
    ) -> jax.Array:
        params = {**frozen, **state.trainable}
        sums = self._accumulate(
            lambda part, rows: self._sums(params, part, rows, controls, state.key), batch
        )
        return self._all_reduce(self._result(sums, controls))

    def _evaluation(
        self, state: _State, frozen: Params, batch: Any, controls: jax.Array
    ) -> jax.Array:
        sums = self._sums({**frozen, **state.trainable}, batch, _row_numbers(batch), controls, None)
        return self._all_reduce(self._result(sums, controls))

    def _sums(
        self,
        params: Params,
        batch: Any,
        rows: jax.Array,
        controls: jax.Array,
        key: jax.Array | None,
    ) -> _Sums:
        keys = None
        if key is not None:
            typed = jax.random.wrap_key_data(key, impl="threefry2x32")
            keys = jax.vmap(jax.random.fold_in, (None, 0))(typed, rows)
        metrics = self._loss(params, batch, keys)
        self._names = sorted(metrics)
        real = rows < controls[0, 1]
        return {
            name: jnp.where(real, value, 0).sum(dtype=jnp.float32)
            for name, value in metrics.items()
        }

    def _accumulate(self, function: Callable[[Any, jax.Array], Any], batch: Any) -> Any:
        """The sum of `function(batch, rows)` over the micro-batches, run one after another."""
        whole, parts = (batch, _row_numbers(batch)), self._settings.accumulate
        if parts == 1:
            return function(*whole)
        stacked = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), whole)
        shapes = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], stacked))
        return jax.lax.scan(
            lambda total, part: (jax.tree.map(jnp.add, total, function(*part)), None),
            jax.tree.map(jnp.zeros_like, shapes),
            stacked,
        )[0]

    def _result(self, sums: _Sums, controls: jax.Array) -> jax.Array:
        return jnp.stack([*(sums[name] for name in self._names), controls[0, 2]])

    def _all_reduce(self, tree: Any) -> Any:
        if self._mesh.size == 1:
            return tree
        flat, unflatten = ravel_pytree(tree)  # the devices meet once, not once per tensor
        return unflatten(jax.lax.psum(flat, AXIS))


def _row_numbers(batch: Any) -> jax.Array:
    """Where this device's rows lie in the whole batch."""
    size = len(jax.tree.leaves(batch)[0])
    return jax.lax.axis_index(AXIS) * size + jnp.arange(size, dtype=jnp.int32)


def _named(path: tuple[Any, ...]) -> list[Any]:
    return [part for part in path if not isinstance(part, jax.tree_util.SequenceKey)]


def _host(replicated: jax.Array) -> np.ndarray:
    return np.asarray(replicated.addressable_data(0))
