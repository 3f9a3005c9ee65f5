"""A problem's functions over tensors by name, with what they take and give checked."""

import copy
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from pullback.display.progress import notify_once
from pullback.errors import InputError
from pullback.train.batches import has_rows
from pullback.train.devices import AXIS
from pullback.train.matrices import Matrix, plain_matrices, used_matrices
from pullback.train.noise import own_keys
from pullback.train.problem import Loss, Params, Problem
from pullback.train.tree import STATE, Structure

LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)
"""The folders whose code is not the user's."""

_RESERVED = ("step", "epoch", "lr", "grad_norm", "seconds")
# Not 0: data that were simulated from the keys of that seed would come back as the noise.
EVALUATION_SEED = 1_592_649_633
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)  # each holds those before it


class Model:
    """Runs `problem.init`, which is the only way to learn the structure of its pytrees.

    Attributes:
        tensors: The first parameters and state, on the host and shared with no JAX array. Whoever
            moves them to a device empties this.
    """

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem = problem
        with users_code("init"):
            made = problem.init(jax.random.key(seed))
        params, state = _pair(made, "init", "params") if problem.stateful else (made, None)
        self.params, self.state = Structure(params), Structure(state, STATE, (float, int))
        named = self.params.tensors(params) | self.state.tensors(state)
        self.tensors: Params = {name: _on_host(value) for name, value in named.items()}
        self.parameter_count = sum(self.tensors[name].size for name in self.differentiable())
        if not self.parameter_count:
            raise InputError("init gives no floating-point array, so there is nothing to train")

    def differentiable(self) -> list[str]:
        return [n for n in self.params.names if jnp.issubdtype(self.tensors[n].dtype, jnp.inexact)]

    def load(self, read: Callable[[], Params]) -> None:
        """Take a checkpoint's weights in place of the first ones."""
        ours = {name: value.shape for name, value in self.tensors.items()}
        self.tensors = {}  # freed before their replacement is read
        self.tensors = read()
        theirs = {name: value.shape for name, value in self.tensors.items()}
        for structure in (self.params, self.state):
            ours |= dict.fromkeys(structure.take_for_tensors(theirs), ())
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"the checkpoint does not fit the model: {name} is "
                    f"{theirs.get(name, 'missing')} there and {ours.get(name, 'missing')} here"
                )

    def widen_state(self, batch_size: int) -> None:
        """Give half-precision state the type that the loss returns, or its changes are lost."""
        names = sorted(self.state.names)
        while any(_is_half(self.tensors[name]) for name in names):
            results = self._traced(*self._first(batch_size)).outvars[-len(names) :]
            types = {name: out.aval.dtype for name, out in zip(names, results, strict=True)}
            if all(self.tensors[name].dtype == types[name] for name in names):
                return
            self.tensors |= {name: self.tensors[name].astype(types[name]) for name in names}

    def metrics(
        self,
        tensors: Params,
        batch: Any,
        rows: jax.Array,
        key: jax.Array | None,
        shared_state: bool = False,
    ) -> tuple[dict[str, jax.Array], Params]:
        """Each example's metrics, and the next state.

        `rows` number the examples in their step, or in evaluation in their split. With
        `shared_state` other batches start from this very state, and must not draw the same noise.
        """
        found = self._keyed(tensors, batch, rows, key)
        untyped = (n for n in self.state.names if _is_untyped_key(tensors[n]))
        if not shared_state or not (keys := {*self.state.keys, *untyped}):
            return found
        # Of that first call XLA keeps only how the state moves.
        before, after = {name: tensors[name] for name in self.state.names}, found[1]
        traced = jax.make_jaxpr(lambda own: self._keyed(tensors | own, batch, rows, key))(before)
        own = own_keys(traced.jaxpr, keys, before, after, rows[0])
        metrics, state = self._keyed(tensors | own, batch, rows, key)
        return metrics, state | {name: after[name] for name in keys}

    def mean_loss(self, batch: Any, fixed: Params, count: int) -> Callable[[Params], jax.Array]:
        """The training loss of `count` examples as a function of the tensors not in `fixed`."""

        def loss(tensors: Params) -> jax.Array:
            given, arrays = jax.tree.map(jnp.asarray, (fixed | tensors, batch))
            rows = jnp.arange(count, dtype=np.int32)
            metrics, _ = as_one_device(self.metrics, given, arrays, rows, jax.random.key(0))
            return metrics["loss"].mean()

        return loss

    def traced_gradient(
        self, tensors: Params, trained: list[str], rows: np.ndarray, loss: Loss | None = None
    ) -> Any:
        """The jaxpr of the loss and gradient on these training examples, by `loss` if given."""
        other, batch = copy.copy(self), self.problem.splits["train"].load(rows, None)
        other.problem = replace(self.problem, loss=loss or self.problem.loss)
        fixed = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in tensors.items()}
        free = {name: fixed.pop(name) for name in trained}

        def gradient(free: Params, fixed: Params) -> Any:
            return jax.value_and_grad(other.mean_loss(batch, fixed, len(rows)))(free)

        return jax.make_jaxpr(gradient)(free, fixed).jaxpr

    def matrices(self, batch_size: int) -> dict[str, Matrix]:
        """The parameters that are matrices or stacks of them."""
        if self.problem.plain_kernels:
            return plain_matrices({name: self.tensors[name] for name in self.params.names})
        return used_matrices(self._traced(*self._first(batch_size)), sorted(self.tensors))

    def is_per_device(self, batch_size: int, devices: int) -> bool:
        """Whether the loss is written for one device's share of a batch."""
        if self.problem.per_device is not None or devices == 1:
            return bool(self.problem.per_device)
        batch, count = self._first(batch_size)
        return has_rows(batch, count) and _gathers(self._traced(batch, count))

    def _first(self, batch_size: int) -> tuple[Any, int]:
        data = self.problem.splits["train"]
        count = min(batch_size, len(data))
        return data.load(np.arange(count), None), count

    def _traced(self, batch: Any, count: int) -> Any:
        """The jaxpr of the loss, whose inputs are the tensors in the order of their names."""

        def loss(tensors: Params) -> Any:
            arrays, rows = jax.tree.map(jnp.asarray, (batch, np.arange(count)))
            return self.metrics(tensors, arrays, rows, jax.random.key(0))

        return jax.make_jaxpr(loss, axis_env=[(AXIS, 1)])(self.tensors).jaxpr

    def _keyed(
        self, tensors: Params, batch: Any, rows: jax.Array, key: jax.Array | None
    ) -> tuple[dict[str, jax.Array], Params]:
        if key is not None:
            fold = jax.vmap(jax.random.fold_in, (None, 0))
            own = fold(key, rows) if self.problem.key_per_example else fold(key, rows[:1])[0]
            return self._call(tensors, batch, len(rows), own)
        try:
            return self._call(tensors, batch, len(rows), None)
        except InputError as error:  # the loss may be random by nature, as a VAE's is
            found = self._keyed(tensors, batch, rows, jax.random.key(EVALUATION_SEED))
            notify_once(
                "Evaluating with a fixed key for each batch, so `key is None` turns off no dropout "
                f"or batch statistics there. With None {error}"
            )
            return found

    def _call(
        self, tensors: Params, batch: Any, count: int, key: Any
    ) -> tuple[dict[str, jax.Array], Params]:
        params, state = self.params.tree(tensors), self.state.tree(tensors)
        with users_code("loss"):
            if self.problem.stateful:
                out, state = _pair(self.problem.loss(params, state, batch, key), "loss", "losses")
            else:
                out = self.problem.loss(params, batch, key)
        return _per_example(out, count), self._next_state(tensors, state)

    def _next_state(self, tensors: Params, state: Any) -> Params:
        try:
            after = self.state.tensors(state)
        except ValueError as error:
            raise InputError(f"loss gives a state unlike that of init: {error}") from None
        for name, value in after.items():
            if jnp.shape(value) != tensors[name].shape:
                raise InputError(
                    f"loss changes the shape of {name} from {tensors[name].shape} to "
                    f"{jnp.shape(value)}"
                )
            old, new = tensors[name].dtype, jnp.result_type(value)
            if _kind(new) > _kind(old):
                raise InputError(
                    f"loss turns {name} from {old} into {new}. Let init give it that type, "
                    "as with 0.0 in place of 0"
                )
        return {name: jnp.asarray(x, _next_type(tensors[name], x)) for name, x in after.items()}


def as_one_device(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` with the whole batch as the only share along the axis "batch"."""
    results = jax.vmap(lambda _: function(*args), axis_name=AXIS, axis_size=1)(None)
    return jax.tree.map(lambda x: x[0], results)


def _gathers(jaxpr: Any) -> bool:
    return any(
        (each.primitive is jax.lax.all_gather_p and AXIS in each.params["axis_name"])
        or any(map(_gathers, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


def _is_half(tensor: Any) -> bool:
    return bool(jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize < 4)


def _next_type(old: Any, new: Any) -> Any:
    return jnp.result_type(old, new) if _is_half(old) else old.dtype


def _kind(dtype: Any) -> int:
    return [jnp.issubdtype(dtype, kind) for kind in _KINDS].index(True)


def _is_untyped_key(tensor: Any) -> bool:
    return tensor.dtype == np.uint32 and tensor.shape == (2,)


def _per_example(out: Any, rows: int) -> dict[str, jax.Array]:
    metrics = dict(out) if isinstance(out, Mapping) else {"loss": out}
    if "loss" not in metrics:
        raise InputError(f'loss gives a dict of {", ".join(map(str, metrics))}, without "loss"')
    for name, value in metrics.items():
        if name in _RESERVED:
            raise InputError(f"the trainer logs {name!r} itself: give that metric another name")
        if isinstance(value, tuple):
            raise InputError("loss gives a tuple. Give metrics in a dict, and state with stateful")
        if (shape := getattr(value, "shape", ())) != (rows,):
            advice = "Average over the other axes" if shape else "Leave out the mean over the batch"
            raise InputError(
                f"{name} must have one value for each example, so shape ({rows},), "
                f"not {shape}. {advice}"
            )
    return metrics


def _pair(given: Any, function: str, first: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple) or len(given) != 2:
        raise InputError(f"with stateful=True, {function} must return ({first}, state)")
    return given


def _on_host(value: Any) -> np.ndarray:
    """A step reuses its inputs' buffers, which must therefore not be those of a user's arrays."""
    array = value if isinstance(value, np.ndarray) else np.array(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


@contextmanager
def users_code(function: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(f"{function} fails{place}: {type(error).__name__}: {error}") from error
