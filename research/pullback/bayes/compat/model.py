"""A script's model as Pullback traces it, and the circumstances in which NumPyro must run it."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import numpyro
from jax._src import core
from numpyro.primitives import _PYRO_STACK, Messenger

from pullback.bayes.model.tracing.containers import Arguments, is_column
from pullback.bayes.model.tracing.conversions import with_meaning_kept
from pullback.bayes.model.tracing.handlers import Site, is_latent, run_model, zeros
from pullback.bayes.model.tracing.precision import attempt, callers_precision, map_arrays
from pullback.bayes.model.tracing.sites import NUMBERS
from pullback.errors import InputError, Unsupported

_ENOUGH_FOR_SPREAD = 100  # draws
_CONSTANT = 1e-13  # a relative spread that float64's own rounding may cause


class Noted(Messenger):
    """The model, with a deterministic site added for each leaf of one that holds a pytree.

    Its first run is shown to `review`, and leaves notes. `kinds` has the type of every named
    message, and `event_dims` the names that sites give their axes. The model itself has `preset`
    a value for some latent sites and `keyed` others, and `draws_keys` if it asks for any.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        review: Callable[[dict[str, Site], set[str]], None] | None = None,
    ) -> None:
        super().__init__(model)
        self.kinds: dict[str, str] = {}
        self.event_dims: dict[str, list[str]] = {}
        self.trees: dict[str, tuple[Any, list[str]]] = {}
        self.preset: set[str] = set()
        self.keyed: set[str] = set()
        self.draws_keys, self._review = False, review

    def process_message(self, message: Site) -> None:
        if message["type"] == "prng_key" and message["value"] is None:
            self.draws_keys = True
        elif message["type"] == "control_flow":  # whose body is cut off from the handlers around it
            message["kwargs"]["substitute_stack"].append(("substitute", self.process_message))
        elif is_latent(message) and not message.get("_control_flow_done"):
            if message["value"] is not None:
                self.preset.add(message["name"])
            if message["kwargs"].get("rng_key") is not None:
                self.keyed.add(message["name"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with numpyro.handlers.trace() as messages, self:
            result = self.fn(*args, **kwargs)
        for name, message in messages.items():
            self.kinds[name] = message["type"]
            self.event_dims[name] = list(message.get("infer", {}).get("event_dims", ()))
            is_array = isinstance(message["value"], NUMBERS) or is_column(message["value"])
            if message["type"] == "deterministic" and not is_array:
                parts = named_leaves(name, message["value"])
                self.trees[name] = jax.tree.structure(message["value"]), list(parts)
                for part, leaf in parts.items():
                    numpyro.deterministic(part, leaf)
        if review := self._review:
            self._review = None
            review(messages, self.preset & messages.keys())
        return result

    def parts(self, name: str) -> list[str]:
        """The sites that hold the value of one of the model's own."""
        return self.trees[name][1] if name in self.trees else [name]

    def joined(self, values: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
        """The named sites of the model's own, from the `values` of their parts."""
        return {
            name: jax.tree.unflatten(self.trees[name][0], [values[p] for p in self.parts(name)])
            if name in self.trees
            else values[name]
            for name in names
        }


def named_leaves(name: str, tree: Any) -> dict[str, Any]:
    """As `effects['low']` and `pair[0]`."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {f"{name}{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}


def is_beyond_pullback(error: InputError) -> bool:
    """A limit of Pullback's, or an exception of the model's code that NumPyro may not meet."""
    return isinstance(error, Unsupported) or error.__cause__ is not None


def is_transformed() -> bool:
    """Whether the caller is under `jit`, `vmap`, `grad` or the like."""
    return not core.trace_state_clean()


@contextlib.contextmanager
def without_handlers() -> Iterator[None]:
    """Sample statements in here reach none of the handlers around it."""
    outer = _PYRO_STACK[:]
    _PYRO_STACK.clear()
    try:
        yield
    finally:
        _PYRO_STACK[:] = outer


def as_in_a_fit(model: Callable[..., Any], arguments: Arguments) -> Arguments:
    """The arguments on which NumPyro's code gives the model the meaning that it has in a fit.

    Columns become arrays and short integers are widened, unless the model then fails to trace.
    """

    def seeded(*args: Any, **kwargs: Any) -> Any:
        return numpyro.handlers.seed(model, 0)(*args, **kwargs)

    def outputs(_: Any) -> dict[Any, Any]:
        run_model(bound, zeros)
        return {}

    with without_handlers(), attempt():
        precision, arrays = callers_precision(arguments).callers, list[Any]()
        map_arrays(arrays.append, arguments)
        if any(precision.converted(array) is not array for array in arrays):
            precision = with_meaning_kept(precision, seeded, arguments)
            bound = precision.bind(seeded, *arguments)
            precision.as_it_is(outputs, {})
            return bound.args, bound.kwargs
    return arguments


def beyond_jax(draws: Mapping[str, np.ndarray], latent: Container[str]) -> list[str]:
    """The sites whose draws, along the first axis, would be lost in the script's precision.

    Those are integers that would wrap round, and real entries whose spread is a few roundings, as a
    date's may be. One such entry counts in a latent site. A computed one must have no other kind,
    nor lie near 1, since curves often level off and shares add up to within a rounding.
    """

    def is_lost(name: str, values: np.ndarray) -> bool:
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
        if dtype == values.dtype or not values.size:
            return False
        if dtype.kind != "f":
            return bool((values.astype(dtype) != values).any())
        some = values[:: 1 + len(values) // _ENOUGH_FOR_SPREAD]
        with np.errstate(all="ignore"):
            size = np.abs(some.mean(axis=0))
            spread, few = some.std(axis=0) / size, 10 * np.finfo(dtype).eps
        lost = (spread > _CONSTANT) & (spread < few)
        if name in latent:
            return bool(lost.any())
        return bool((lost & (size > 2)).any() and (spread < few).all())

    return [name for name, values in draws.items() if is_lost(name, values)]


def narrowed(draws: np.ndarray) -> np.ndarray:
    """Real draws in JAX's precision, none of them rounded onto a whole number.

    That may be the end of a support, from which NumPyro too keeps a relative distance of `eps`.
    """
    limits = np.finfo(jax.dtypes.canonicalize_dtype(float))
    with np.errstate(over="ignore"):
        rounded = draws.astype(limits.dtype)
    rounded[np.abs(rounded) < limits.tiny] = 0  # as XLA takes them
    moved = (rounded == np.rint(rounded)) & (rounded != draws) & np.isfinite(rounded)
    whole = rounded[moved]
    rounded[moved] += np.sign(draws[moved] - whole) * np.maximum(
        abs(whole) * limits.eps, limits.tiny
    )
    return rounded
