"""The native kernels as differentiable JAX functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.models.kernels import attention, projection
from pullback.native import ffi
from pullback.native.vector import LANES


def rotary_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, cos: np.ndarray, sin: np.ndarray
) -> jax.Array:
    """Rotate, scale and attend causally, on one CPU thread, in float32 or float64.

    `query` and the result are (heads, H, B, T), `key` and `value` (K, H, B, T), and the tables
    (T, H / 2).
    """
    length = query.shape[-1]
    padding = -length % LANES  # it lies after every real position, so causality hides it
    angles = np.pad(np.stack([cos, sin], axis=-1), [(0, padding), (0, 0), (0, 0)])
    angles = np.moveaxis(angles.reshape(-1, LANES, *angles.shape[1:]), 1, -1)
    padded = (jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) for x in (query, key, value))
    return _attention(*padded, jnp.asarray(angles, query.dtype))[..., :length]


@jax.custom_vjp
def _attention(*inputs: jax.Array) -> jax.Array:
    return _call(attention.forward, inputs, [_workspace(inputs[0]), inputs[0].shape])[0]


def _attention_backward(inputs: tuple[jax.Array, ...], d_mixed: jax.Array) -> tuple[Any, ...]:
    shapes = [_workspace(d_mixed), *(x.shape for x in inputs[:3])]
    return *_call(attention.backward, (*inputs, d_mixed), shapes), None


_attention.defvjp(lambda *inputs: (_attention(*inputs), inputs), _attention_backward)


def _workspace(query: jax.Array) -> tuple[int]:
    return (attention.workspace(query.shape[1], query.shape[3]),)


def can_project(x_IN: jax.Array, *matrices_IO: jax.Array) -> bool:
    """Whether `project` has a kernel for these shapes."""
    sides = [side for array in (x_IN, *matrices_IO) for side in array.shape]
    return all(len(w) == len(x_IN) for w in matrices_IO) and not any(n % LANES for n in sides)


@jax.custom_vjp
def project(x_IN: jax.Array, *matrices_IO: jax.Array) -> tuple[jax.Array, ...]:
    """matrixᵀ x for each matrix, on one CPU thread, in float32 or float64."""
    if not can_project(x_IN, *matrices_IO):
        raise ValueError(f"the projection kernel needs matching sides in multiples of {LANES}")
    shapes = [(projection.WORKSPACE,), *((w.shape[1], x_IN.shape[1]) for w in matrices_IO)]
    return _call(projection.forward, (x_IN, *matrices_IO), shapes)


def _project_backward(inputs: Any, adjoints: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    shapes = [(projection.WORKSPACE,), *(x.shape for x in inputs)]
    return _call(projection.backward, (*inputs, *adjoints), shapes)


project.defvjp(lambda *inputs: (project(*inputs), inputs), _project_backward)


def _call(
    handler: ffi.Handler, inputs: tuple[jax.Array, ...], shapes: list[tuple[int, ...]]
) -> tuple[jax.Array, ...]:
    """The results but for the first, which is the handler's scratch memory."""
    dtype = inputs[0].dtype
    if dtype not in (np.float32, np.float64) or any(x.dtype != dtype for x in inputs):
        raise TypeError("the kernels need arrays that are all float32 or all float64")
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    target = ffi.target(handler, dtype)
    return tuple(jax.ffi.ffi_call(target, results, vmap_method="sequential")(*inputs)[1:])
