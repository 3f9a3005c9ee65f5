"""The operations arranged for XLA on a CPU. They equal the reference in value and gradient.

Activations are (features, N) with the N = B x T tokens last. In that layout no activation is
transposed for a weight's gradient, norms reduce across rows, and heads and the halves of a rotation
are whole rows, so that nearly every loop runs over contiguous tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pullback.models.transformer import model
from pullback.models.transformer.attention import causal_attention
from pullback.models.transformer.model import Params
from pullback.models.transformer.operations import Operations, rotary_tables, widened
from pullback.models.transformer.shape import Shape


class Native(NamedTuple):
    """Which parts are kernels of our own. Each of those runs on one CPU thread."""

    attention: bool = False
    projections: bool = False


_XLA = Native()


def logits(params: Params, tokens_BT: jax.Array, shape: Shape, native: Native = _XLA) -> jax.Array:
    """Scores (B, T, V) for the token after each position, in the precision of `params`."""
    ops = Fast(shape, tokens_BT, native=native)
    return (
        (shape.variant or model)
        .logits(ops, params, tokens_BT, shape)
        .T.reshape(*tokens_BT.shape, -1)
    )


def token_losses(
    params: Params, tokens_BT: jax.Array, targets_BT: jax.Array, shape: Shape, native: Native = _XLA
) -> jax.Array:
    """The cross-entropy (B, T) of each target, in nats."""
    ops = Fast(shape, tokens_BT, native=native)
    return (shape.variant or model).token_losses(ops, params, tokens_BT, targets_BT, shape)


class Fast(Operations):
    """Activations are (features, N), and heads (heads, H, N)."""

    def __init__(
        self,
        shape: Shape,
        tokens: jax.Array,
        keys: jax.Array | None = None,
        remat: bool = False,
        native: Native = _XLA,
    ) -> None:
        super().__init__(shape, tokens, keys, remat)
        self._native = native

    def embed(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        return widened(jnp.asarray(table)[ids.reshape(-1)]).T

    def norm(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        if x.ndim > 2:
            return jax.vmap(self.norm, (0, None))(x, gain)
        return _rms_norm(x, gain, self.shape.norm_eps)

    def project(self, x: jax.Array, *matrices: jax.Array) -> tuple[jax.Array, ...]:
        if x.ndim > 2:
            return jax.vmap(lambda head: self.project(head, *matrices))(x)
        if self._native.projections:
            from pullback.models.transformer.native import can_project, project

            if can_project(x, *matrices):
                return project(x, *matrices)
        return tuple(_project(matrix, x) for matrix in matrices)

    def split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(-1, self.shape.head_size, x.shape[-1])

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        attend: Callable[..., jax.Array] = _rotary_attention
        if self._native.attention:
            from pullback.models.transformer.native import rotary_attention as attend

        tables = rotary_tables(self.positions.shape[1], self.shape, query.dtype)
        return attend(*map(self._by_sequence, (query, key, value)), *tables).reshape(
            -1, query.shape[-1]
        )

    def swiglu(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return _swiglu(gate, up)

    def cross_entropy(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return _cross_entropy(logits, targets.reshape(-1)).reshape(targets.shape)

    def apply(self, function: Callable[..., jax.Array], *xs: jax.Array) -> jax.Array:
        y = function(*(jnp.moveaxis(self._by_sequence(x), (-2, -1), (0, 1)) for x in xs))
        return jnp.moveaxis(y.reshape(-1, *y.shape[2:]), 0, -1)

    def _by_sequence(self, x: jax.Array) -> jax.Array:
        """`x` with its last axis, of all tokens, split into sequences and positions."""
        return x.reshape(*x.shape[:-1], len(self.positions), -1)


def _rotary_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, cos: np.ndarray, sin: np.ndarray
) -> jax.Array:
    """What the native kernel computes, in XLA's own operations."""
    cos, sin, scale = cos.T[:, None], sin.T[:, None], query.shape[1] ** -0.5

    def grouped(x_HBT: jax.Array) -> jax.Array:
        return x_HBT.reshape(len(key), -1, *x_HBT.shape[1:]).transpose(0, 3, 2, 1, 4)

    query_KBHGT = _rotate(grouped(query), cos * scale, sin * scale)
    key_KBHS = _rotate(grouped(key), cos, sin)[..., 0, :]
    mixed_KBHGT = causal_attention(query_KBHGT, key_KBHS, grouped(value)[..., 0, :])
    return mixed_KBHGT.transpose(0, 3, 2, 1, 4).reshape(query.shape)


def _rotate(x_HGT: jax.Array, cos: np.ndarray, sin: np.ndarray) -> jax.Array:
    halves = x_HGT.reshape(*x_HGT.shape[:-3], 2, -1, *x_HGT.shape[-2:])
    return (halves * cos + jnp.flip(halves, -4) * np.stack([-sin, sin])).reshape(x_HGT.shape)


@jax.custom_vjp
def _project(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """matrixᵀ x."""
    return matrix.T @ x


def _project_backward(saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    matrix, x = saved
    return jnp.einsum("in,on->io", x, dy), matrix @ dy


_project.defvjp(lambda matrix, x: (_project(matrix, x), (matrix, x)), _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rms_norm(x_DN: jax.Array, gain_D: jax.Array, eps: float) -> jax.Array:
    return _rms_norm_forward(x_DN, gain_D, eps)[0]


def _rms_norm_forward(x_DN: jax.Array, gain_D: jax.Array, eps: float) -> tuple[jax.Array, Any]:
    # As a product, the sum stays on this thread: XLA would hand a reduction to its pool.
    squares_N = jnp.matmul(jnp.ones(len(x_DN), x_DN.dtype), x_DN * x_DN, precision="highest")
    scale_N = jax.lax.rsqrt(squares_N / len(x_DN) + eps)
    return x_DN * scale_N * gain_D[:, None], (x_DN, scale_N, gain_D)


def _rms_norm_backward(_: float, saved: Any, dy_DN: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_DN, scale_N, gain_D = saved
    product_DN = dy_DN * x_DN
    along_N = (gain_D @ product_DN) * scale_N**3 / len(x_DN)
    return dy_DN * gain_D[:, None] * scale_N - x_DN * along_N, product_DN @ scale_N


_rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)


def _sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


@jax.custom_vjp
def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * _sigmoid(gate) * up


def _swiglu_backward(saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate, up = saved
    s = _sigmoid(gate)
    return dy * up * s * (1 + gate * (1 - s)), dy * gate * s


_swiglu.defvjp(lambda gate, up: (_swiglu(gate, up), (gate, up)), _swiglu_backward)


@jax.custom_vjp
def _cross_entropy(logits_VN: jax.Array, targets_N: jax.Array) -> jax.Array:
    return _cross_entropy_forward(logits_VN, targets_N)[0]


def _cross_entropy_forward(logits_VN: jax.Array, targets_N: jax.Array) -> tuple[jax.Array, Any]:
    peak_N = logits_VN.max(0)
    weights_VN = jnp.exp(logits_VN - peak_N)
    total_N = weights_VN.sum(0)
    picked_N = jnp.take_along_axis(logits_VN, targets_N[None], 0)[0]
    return jnp.log(total_N) + (peak_N - picked_N), (weights_VN, total_N, targets_N)


def _cross_entropy_backward(saved: Any, dy_N: jax.Array) -> tuple[jax.Array, None]:
    weights_VN, total_N, targets_N = saved
    is_target_VN = jnp.arange(len(weights_VN))[:, None] == targets_N
    return weights_VN * (dy_N / total_N) - jnp.where(is_target_VN, dy_N, 0), None


_cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)
