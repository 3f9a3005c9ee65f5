"""What a step computes. Everything here is traced.

A batch that is cut into shares goes through a loss written for one device. A whole batch goes
through the loss as it is, and XLA partitions that, which keeps its meaning. The optimiser likewise
sees whole tensors, so any Optax transformation works on sharded ones.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

from pullback.train.autocast import autocast
from pullback.train.devices import AXIS
from pullback.train.gathering import gathering_at_each_use
from pullback.train.layout import SPLIT, WHOLE, Layout
from pullback.train.model import Model, as_one_device
from pullback.train.optimizer import Optimizer
from pullback.train.problem import Params
from pullback.train.settings import TrainSettings

_Sums = dict[str, jax.Array]


class State(NamedTuple):
    """What a step changes. `untrained` is the model's own state, such as batch statistics.

    From the first step that is not finite, `halted` is set and the tensors and the key stay as
    that step found them, so that it can be replayed though later ones have already started.
    """

    trainable: Params
    untrained: Params
    optimizer: Any
    key: jax.Array
    halted: jax.Array


class Inputs(NamedTuple):
    """What a step only reads. It has either the `batch` or the `parts` of a `Batch`.

    `controls` has a row for each device: the learning rate, or in evaluation the batch's place in
    its split; the number of real rows; and whether a stop is requested.
    """

    frozen: Params
    batch: Any
    controls: Any
    parts: Any = None


class Backward(NamedTuple):
    """Summed over the devices. `result` is each metric's sum, then the requests to stop.

    `lr` and the number of real `examples` are the controls, which all devices share.
    """

    gradient: Params
    untrained: Params
    result: jax.Array
    lr: jax.Array
    examples: jax.Array


class Update:
    """The parts of a step. Each result ends with the gradient's norm and `halted`, or with zeros.

    Attributes:
        names: Of the metrics in a result by kind, "training" or "evaluation", once it is traced.
    """

    def __init__(self, model: Model, settings: TrainSettings, layout: Layout) -> None:
        self._model, self._settings, self._layout = model, settings, layout
        self._parts, self._devices = settings.accumulate, layout.mesh.size
        axes = {name: layout.axis(model.tensors[name].shape) for name in model.params.names}
        self._sharded = {name: axis for name, axis in axes.items() if axis is not None}
        self.optimizer = Optimizer(model, settings, layout)
        self.names: dict[str, list[str]] = {}

    def whole_step(self, state: State, inputs: Inputs) -> tuple[State, jax.Array]:
        return self.apply(state, inputs, self.backward(state, inputs))

    def forward(self, state: State, inputs: Inputs) -> jax.Array:
        return self._on_each_device(self._forward, state, inputs, WHOLE)

    def evaluate(self, state: State, inputs: Inputs) -> jax.Array:
        return self._on_each_device(self._evaluate, state, inputs, WHOLE)

    def backward(self, state: State, inputs: Inputs) -> Backward:
        specs: Any = (jax.tree.map(self._layout.spec, state.trainable), *[WHOLE] * 4)
        return self._on_each_device(self._backward, state, inputs, Backward(*specs))

    def apply(self, state: State, inputs: Inputs, found: Backward) -> tuple[State, jax.Array]:
        def loss(backward: Backward) -> jax.Array:
            return backward.result[self.names["training"].index("loss")] / backward.examples

        def elsewhere(trainable: Params) -> tuple[jax.Array, Params]:
            there = self.backward(state._replace(trainable=trainable), inputs)
            return loss(there), there.gradient

        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(found.gradient).astype(jnp.float32)
            trainable, optimizer_state = self.optimizer.step(
                found.lr,
                state.optimizer,
                state.trainable,
                (loss(found), found.gradient),
                elsewhere,
            )
        # The next key only has to differ: each example's key is a hash of it.
        key = state.key + np.array([0, 1], np.uint32)
        with jax.named_scope("optimizer"):
            finite = jnp.isfinite(norm)
            if self._model.problem.optimizer is not None:  # which may skip or mend such a gradient
                finite |= jnp.stack([jnp.isfinite(x).all() for x in trainable.values()]).all()
            halted = state.halted | ~(finite & jnp.isfinite(loss(found)))
            trainable, untrained, key = jax.tree.map(
                lambda old, new: jnp.where(halted, old, new),
                (state.trainable, state.untrained, state.key),
                (trainable, found.untrained, key),
            )
        after = State(trainable, untrained, optimizer_state, key, halted)
        return after, jnp.append(found.result, jnp.stack([norm, halted]))

    def _on_each_device(
        self, body: Callable[[State, Inputs], Any], state: State, inputs: Inputs, results: Any
    ) -> Any:
        if inputs.parts:
            return body(state, inputs)
        trainable, frozen = jax.tree.map(self._layout.spec, (state.trainable, inputs.frozen))
        whole: Any = WHOLE
        specs = State(trainable, whole, None, whole, whole), Inputs(frozen, SPLIT, SPLIT)
        mapped = jax.shard_map(
            body, mesh=self._layout.mesh, in_specs=specs, out_specs=results, check_vma=False
        )
        return mapped(state._replace(optimizer=None), inputs)

    def _forward(self, state: State, inputs: Inputs) -> jax.Array:
        def sums(params: Params, untrained: Params, batch: Any, rows: Any) -> tuple[_Sums, Params]:
            return self._sums(params | untrained, inputs, batch, rows, state.key)

        total, _ = self._accumulate(self._rewritten(sums, state, inputs), state.untrained, inputs)
        return jnp.pad(self._all_reduce(self._result(total, inputs, "training"), inputs), (0, 2))

    def _evaluate(self, state: State, inputs: Inputs) -> jax.Array:
        def sums(params: Params, batch: Any, rows: Any) -> _Sums:
            return self._sums(params | state.untrained, inputs, batch, rows, None)[0]

        [(_, part)] = self._micro_batches(inputs, 1)
        total = self._rewritten(sums, state, inputs)(*part)
        return jnp.pad(self._all_reduce(self._result(total, inputs, "evaluation"), inputs), (0, 2))

    def _backward(self, state: State, inputs: Inputs) -> Backward:
        lr, count = inputs.controls[0, 0], inputs.controls[0, 1]

        def mean_loss(trainable: Params, others: Params, batch: Any, rows: Any) -> Any:
            sums, after = self._sums(others | trainable, inputs, batch, rows, state.key)
            return sums["loss"] / count, (sums, after)

        def gradient(params: Params, untrained: Params, *part: Any) -> tuple[Any, Params]:
            given = {name: params[name] for name in state.trainable}, params | untrained
            found, (sums, after) = jax.grad(mean_loss, has_aux=True)(*given, *part)
            # JAX's gradient by a complex number is the conjugate of the way uphill.
            return (jax.tree.map(jnp.conj, found), sums), after

        one_pass = self._rewritten(gradient, state, inputs)
        (total, sums), untrained = self._accumulate(one_pass, state.untrained, inputs)
        # The transpose of an all-gather has already summed a shard's gradient.
        whole = {name: value for name, value in total.items() if name not in self._sharded}
        whole, result = self._all_reduce((whole, self._result(sums, inputs, "training")), inputs)
        untrained = untrained if inputs.parts else jax.tree.map(self._agreed, untrained)
        return Backward(total | whole, untrained, result, lr, count)

    def _rewritten(
        self, function: Callable[..., Any], state: State, inputs: Inputs
    ) -> Callable[..., Any]:
        """A pass over one micro-batch, given the parameters, in the run's precision and layout."""
        if self._settings.precision == "bfloat16":
            function = autocast(function)
        if self._sharded:
            function = gathering_at_each_use(function)
        return functools.partial(function, inputs.frozen | state.trainable)

    def _sums(
        self, tensors: Params, inputs: Inputs, batch: Any, rows: jax.Array, key: Any
    ) -> tuple[_Sums, Params]:
        tensors, places = dict(tensors), rows
        if key is None:
            places += inputs.controls[0, 0].astype(rows.dtype)
        else:
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
        with jax.named_scope("all-reduce"):
            for name, axis in self._sharded.items():
                tensors[name] = (
                    self._placed(tensors[name], WHOLE)
                    if inputs.parts
                    else jax.lax.all_gather(tensors[name], AXIS, axis=axis, tiled=True)
                )
        given = (tensors, batch, places, key)
        if inputs.parts:
            metrics, after = as_one_device(self._model.metrics, *given, key is None)
        else:
            metrics, after = self._model.metrics(*given, key is None or self._devices > 1)
        real = rows < inputs.controls[0, 1]
        sums = {k: jnp.where(real, v, 0).sum(dtype=jnp.float32) for k, v in metrics.items()}
        return sums, after

    def _accumulate(
        self, function: Callable[..., tuple[Any, Params]], untrained: Params, inputs: Inputs
    ) -> tuple[Any, Params]:
        """Sum `function(untrained, batch, rows)` over the micro-batches, passing the state on."""

        def add(carry: Any, part: Any) -> tuple[Any, None]:
            term, after = function(carry[1], *part)
            return (jax.tree.map(jnp.add, carry[0], term), after), None

        carry: Any = None
        for count, parts in self._micro_batches(inputs, self._parts):
            if count == 1:
                carry = add(carry, parts)[0] if carry else function(untrained, *parts)
                continue
            if carry is None:
                first = jax.tree.map(lambda x: x[0], parts)
                shapes, _ = jax.eval_shape(function, untrained, *first)
                carry = jax.tree.map(jnp.zeros_like, shapes), untrained
            carry = jax.lax.scan(add, carry, parts)[0]
        return carry

    def _micro_batches(self, inputs: Inputs, count: int) -> Iterator[tuple[int, Any]]:
        """Each run of `(batch, rows)` of one shape, stacked if it has several, and its length."""
        if inputs.parts:
            parts = jax.tree.map(lambda x: self._placed(x, SPLIT) if x.ndim else x, inputs.parts)
            for _, run in itertools.groupby(parts, lambda part: jax.tree.map(jnp.shape, part)):
                first, *rest = run
                stacked = jax.tree.map(lambda *x: jnp.stack(x), first, *rest) if rest else first
                yield 1 + len(rest), stacked
            return
        size = len(jax.tree.leaves(inputs.batch)[0])
        device, own = jax.lax.axis_index(AXIS), size // count
        rows = device * size + jnp.arange(size, dtype=jnp.int32)
        if count > 1 and not self._model.problem.separable:  # in the order that `Unpadded` gives
            rows = ((rows % size // own) * self._devices + device) * own + rows % own
        whole = (inputs.batch, rows)
        stacked = jax.tree.map(lambda x: x.reshape(count, own, *x.shape[1:]), whole)
        yield count, stacked if count > 1 else whole

    def _placed(self, tensor: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.with_sharding_constraint(tensor, NamedSharding(self._layout.mesh, spec))

    def _result(self, sums: _Sums, inputs: Inputs, kind: str) -> jax.Array:
        self.names[kind] = sorted(sums)
        stops = inputs.controls[:, 2].sum() if inputs.parts else inputs.controls[0, 2]
        return jnp.stack([*(sums[name] for name in sorted(sums)), stops])

    def _all_reduce(self, tree: Any, inputs: Inputs) -> Any:
        if self._devices == 1 or inputs.parts:
            return tree
        with jax.named_scope("all-reduce"):
            if self._layout.mesh.devices.flat[0].platform != "cpu":
                return jax.lax.psum(tree, AXIS)  # XLA overlaps these with the backward pass
            flat, unflatten = ravel_pytree(tree)  # the devices meet once, not once per tensor
            return unflatten(jax.lax.psum(flat, AXIS))

    def _agreed(self, tensor: jax.Array) -> jax.Array:
        """The devices' mean, or the first one's whole numbers."""
        if self._devices == 1:
            return tensor
        if jnp.issubdtype(tensor.dtype, jnp.inexact):
            return jax.lax.pmean(tensor, AXIS)
        return jax.lax.all_gather(tensor, AXIS)[0]
