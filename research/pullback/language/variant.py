"""A user's own copy of the transformer's `model.py`, which `model.source` names."""

import functools
import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array

from pullback.display.progress import notify, notify_once
from pullback.errors import InputError
from pullback.models.transformer import decoding, fast, model, reference
from pullback.models.transformer.model import Params
from pullback.models.transformer.shape import Shape, init
from pullback.train.model import users_code

VARIANT_FILE = "model.py"
"""Its name in a checkpoint."""

_SHORT, _LONG = 19, 8192  # tokens in a row, for the model itself and for its `_Sketch`
_PREFIX = 7  # of a short row. A prime, so that it ends inside any usual chunk of tokens.
_PLACES = 64  # of a long row, at which losses are compared
_RANK = 16  # of a sketch's products
_RUN_ONCE = {"xla_backend_optimization_level": 0}
_TOLERANCE = 3e-4  # nats. Float32's rounding gives about a hundredth of that.


def read_source(path: Path) -> bytes:
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"model.source: {path} is not a Python file")
    return path.read_bytes()


@functools.cache
def variant_shape(source: bytes, path: Path) -> type[Shape]:
    """Execute the file, and give its class of settings, through which every path finds its code."""
    notify(f"Executing {path}")
    module = ModuleType(f"pullback_variant_{path.stem}")
    sys.modules[module.__name__] = module  # where pydantic looks annotations up
    with users_code("model.source"):
        exec(compile(source, path, "exec"), vars(module))
    for name in ("logits", "token_losses"):
        if not callable(getattr(module, name, None)):
            raise InputError(f"{path} has no function {name}: start from a copy of model.py")
    own = getattr(module, "Shape", Shape)
    if not (isinstance(own, type) and issubclass(own, Shape)):
        raise InputError(f"{path}: Shape must be a subclass of Pullback's Shape")
    added = {"variant": module, "variant_source": source, "__hash__": _hash_of_values}
    return type("Shape", (own,), added)


def _hash_of_values(shape: Shape) -> int:
    """JAX hashes a shape to find its program, and a variant's key may hold a list."""
    return hash(shape.model_dump_json())


def check_losses(shape: Shape) -> None:
    """Refuse a variant whose scores would not be those of the model that generates."""
    if not shape.variant:
        return
    if not _agrees(_losses_of_logits, reference.token_losses, shape, _SHORT):
        raise InputError(
            "model.source: token_losses, which trains and scores, is not the cross-entropy of "
            "logits, which generates. Change the logits in head, which both call, and change the "
            "training loss only `if ops.keys is not None`"
        )
    if not _agrees(_before_other_tokens, _first_losses, shape, _SHORT):
        raise InputError(
            "model.source is not causal: its scores depend on later tokens, which generation does "
            "not have, so its loss would not be a language model's. Mask or shift what mixes "
            "positions, or look ahead only in training, `if ops.keys is not None`"
        )


def penalty(shape: Shape) -> str:
    """Empty if training minimises the cross-entropy alone, or else a hash of its definition."""
    if not shape.variant or _agrees(_training_cross_entropy, _training_losses, shape, _SHORT):
        return ""
    own = shape.model_dump_json(exclude=set(Shape.model_fields))
    return hashlib.sha256(shape.variant_source + own.encode()).hexdigest()


def suits_fast_layout(shape: Shape) -> bool:
    """Whether the model means the same with the fast path's layout, whose token axis is last."""
    if not shape.variant or _agrees(fast.token_losses, reference.token_losses, shape, _SHORT):
        return True
    notify_once(
        "model.source depends on the axes of an activation, so it runs without fast kernels."
    )
    return False


def suits_cache(shape: Shape) -> bool:
    """Whether the model can generate one token at a time, over a cache of keys and values."""
    if not shape.variant:
        return True
    if _agrees(decoding.token_losses, _losses_of_logits, shape, _SHORT):
        with suppress(InputError):  # the model itself ran, so the stand-ins are the cause
            if _agrees(_sketched_apart, _sketched_together, shape, _LONG):
                return True
    notify_once(
        "model.source mixes or counts positions outside ops.attend, "
        "so it generates without a cache."
    )
    return False


class _Sketch(reference.Reference):
    """Stand-ins that take each token by itself, and cost little over a whole context.

    With them a model that suits a cache scores a token the same without the rest of its row.
    """

    def project(self, x: Array, *matrices: Array) -> tuple[Array, ...]:
        return tuple((x @ w[:, :_RANK])[..., np.arange(w.shape[1]) % _RANK] for w in matrices)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        mixed = query + (key + value).repeat(query.shape[2] // key.shape[2], 2)
        return mixed.reshape(*mixed.shape[:2], -1)

    def wanted(self, x: Array) -> Array:
        return x[:, np.linspace(0, x.shape[1] - 1, min(x.shape[1], _PLACES), dtype=np.int32)]


def _sketched_together(params: Params, tokens: Array, targets: Array, shape: Shape) -> Array:
    ops = _Sketch(shape, tokens)
    logits = (shape.variant or model).logits(ops, params, tokens, shape)
    return ops.cross_entropy(logits, ops.wanted(targets))


def _sketched_apart(params: Params, tokens: Array, targets: Array, shape: Shape) -> Array:
    """The same tokens, each in a row of its own, as generation gives them."""
    whole = _Sketch(shape, tokens)
    ids, targets, places = (
        whole.wanted(x).reshape(-1, 1) for x in (tokens, targets, whole.positions)
    )
    ops = _Sketch(shape, ids)
    ops.positions = places
    logits = (shape.variant or model).logits(ops, params, ids, shape)
    return ops.cross_entropy(logits, targets).reshape(len(tokens), -1)


def _losses_of_logits(params: Any, tokens: Any, targets: Any, shape: Shape) -> Any:
    logits = reference.logits(params, tokens, shape)
    return reference.Reference(shape, tokens).cross_entropy(logits, targets)


def _in_training(shape: Shape, tokens: Array) -> reference.Reference:
    return reference.Reference(shape, tokens, jax.random.split(jax.random.key(0), len(tokens)))


def _training_cross_entropy(params: Params, tokens: Array, targets: Array, shape: Shape) -> Array:
    ops = _in_training(shape, tokens)
    return ops.cross_entropy((shape.variant or model).logits(ops, params, tokens, shape), targets)


def _training_losses(params: Params, tokens: Array, targets: Array, shape: Shape) -> Array:
    ops = _in_training(shape, tokens)
    losses = (shape.variant or model).token_losses(ops, params, tokens, targets, shape)
    return losses + sum(added[:, None] for calls in ops.recorded.values() for _, added in calls)


def _first_losses(params: Params, tokens: Array, targets: Array, shape: Shape) -> Array:
    return _losses_of_logits(params, tokens, targets, shape)[-1, :_PREFIX]


def _before_other_tokens(params: Params, tokens: Array, targets: Array, shape: Shape) -> Array:
    """The same with another ending. Only the last row's, since experts may fill up row by row."""
    other = tokens.at[-1, _PREFIX:].add(1) % shape.vocab_size
    return _first_losses(params, other, targets, shape)


@functools.cache
def _agrees(
    tried: Callable[..., Any], plain: Callable[..., Any], shape: Shape, length: int
) -> bool:
    """Whether two paths give two rows of random tokens the same losses."""
    rng = np.random.default_rng(0)
    ids = rng.integers(shape.vocab_size, size=(2, min(length, shape.block_size) + 1), dtype="i4")
    params = init(shape, 0)
    for name, value in params.items():  # noise, which opens any gate that starts shut
        noise = rng.random(value.shape, np.float32)
        params[name] = value + (noise if value.ndim < 2 else (noise - 0.5) * 3 / shape.n_embd**0.5)

    def losses(path: Callable[..., Any]) -> np.ndarray:
        compiled = jax.jit(functools.partial(path, shape=shape), compiler_options=_RUN_ONCE)
        with users_code("model.source"), jax.default_matmul_precision("highest"):
            return np.asarray(compiled(params, ids[:, :-1], ids[:, 1:]))

    expected = losses(plain)
    try:
        return bool(np.allclose(losses(tried), expected, rtol=0, atol=_TOLERANCE))
    except InputError:  # the model runs on the plain path, so the other is the cause
        return False
