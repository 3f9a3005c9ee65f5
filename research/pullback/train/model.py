"""A problem's functions over tensors by name, with what they take and give checked."""

import site
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.display.progress import notify_once
from pullback.errors import InputError
from pullback.train.devices import AXIS
from pullback.train.problem import Params, Problem
from pullback.train.tree import STATE, Structure

LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)
"""The folders whose code is not the user's."""

_RESERVED = ("step", "epoch", "lr", "grad_norm", "seconds")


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
        return [n for n in self.params.names if jnp.issubdtype(self.tensors[n].dtype, jnp.floating)]

    def load(self, read: Callable[[], Params]) -> None:
        """Take a checkpoint's weights in place of the first ones."""
        ours = {name: value.shape for name, value in self.tensors.items()}
        self.tensors = {}  # freed before their replacement is read
        self.tensors = read()
        theirs = {name: value.shape for name, value in self.tensors.items()}
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"the checkpoint does not fit the model: {name} is "
                    f"{theirs.get(name, 'missing')} there and {ours.get(name, 'missing')} here"
                )

    def metrics(
        self, tensors: Params, batch: Any, rows: jax.Array, key: jax.Array | None
    ) -> tuple[dict[str, jax.Array], Params]:
        """Each example's metrics, and the next state. `rows` number the examples in the batch."""
        if key is not None:
            fold = jax.vmap(jax.random.fold_in, (None, 0))
            each = self.problem.key_per_example
            return self._call(tensors, batch, fold(key, rows) if each else fold(key, rows[:1])[0])
        try:
            return self._call(tensors, batch, None)
        except InputError as error:  # the loss may be random by nature, as a VAE's is
            found = self.metrics(tensors, batch, rows, jax.random.key(0))
            notify_once(f"Evaluating with a fixed key, as in training, since with None {error}")
            return found

    def mean_loss(self, batch: Any, fixed: Params) -> Callable[[Params], jax.Array]:
        """The training loss of one batch as a scalar function of the tensors not in `fixed`."""
        rows = np.arange(len(jax.tree.leaves(batch)[0]), dtype=np.int32)

        def loss(tensors: Params) -> jax.Array:
            given, arrays = jax.tree.map(jnp.asarray, (fixed | tensors, batch))

            def on_device(_: object) -> jax.Array:
                return self.metrics(given, arrays, jnp.asarray(rows), jax.random.key(0))[0]["loss"]

            return jax.vmap(on_device, axis_name=AXIS, axis_size=1)(None).mean()

        return loss

    def _call(self, tensors: Params, batch: Any, key: Any) -> tuple[dict[str, jax.Array], Params]:
        params, state = self.params.tree(tensors), self.state.tree(tensors)
        with users_code("loss"):
            if self.problem.stateful:
                out, state = _pair(self.problem.loss(params, state, batch, key), "loss", "losses")
            else:
                out = self.problem.loss(params, batch, key)
        return _per_example(out, len(jax.tree.leaves(batch)[0])), self._next_state(tensors, state)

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
        return {name: jnp.asarray(value, tensors[name].dtype) for name, value in after.items()}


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
