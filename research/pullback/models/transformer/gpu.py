"""The operations arranged for a GPU. They equal the reference in value and gradient.

The layout is the reference's, which cuBLAS and cuDNN read without a transpose. Activations may be
bfloat16. Norms, rotations and the loss widen them to float32 inside a fused kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pullback.models.transformer.attention import causal_attention
from pullback.models.transformer.operations import rotary_tables, widened
from pullback.models.transformer.reference import Reference, rotate
from pullback.models.transformer.shape import Shape

# Computing logits in chunks costs one more product with the output matrix, so bfloat16 ones are
# held whole for longer.
_CHUNK_LOGITS, _MOST_BFLOAT16_LOGITS = 2**27, 2**30
_TILE = 1024


class Gpu(Reference):
    """Activations have `dtype`, or else that of the weights. `cudnn` needs bfloat16."""

    def __init__(
        self,
        shape: Shape,
        tokens: Array,
        keys: Array | None = None,
        remat: bool = False,
        dtype: Any = None,
        cudnn: bool = False,
    ) -> None:
        super().__init__(shape, tokens, keys, remat)
        self._dtype, self._attend = dtype, _cudnn_attention if cudnn else _tiled_attention

    def embed(self, table: Array, ids: Array) -> Array:
        return self._narrowed(super().embed(table, ids))

    def norm(self, x: Array, gain: Array) -> Array:
        return self._narrowed(super().norm(widened(x), gain))

    def project(self, x: Array, *matrices: Array) -> tuple[Array, ...]:
        joined = self._narrowed(x) @ jnp.concatenate([self._narrowed(w) for w in matrices], 1)
        return tuple(jnp.split(joined, np.cumsum([w.shape[1] for w in matrices[:-1]]), -1))

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        query, key = widened(query), widened(key)
        cos, sin = (t[:, None] for t in rotary_tables(query.shape[1], self.shape, query.dtype))
        heads = map(self._narrowed, (rotate(query, cos, sin), rotate(key, cos, sin), value))
        return self._attend(*heads).reshape(*query.shape[:2], -1)

    def swiglu(self, gate: Array, up: Array) -> Array:
        # Only the inputs are kept: the backward pass reads them anyway, and recomputes the rest.
        return self._narrowed(jax.checkpoint(_swiglu, prevent_cse=False)(gate, up))

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        return _cross_entropy(logits, targets)

    def apply(self, function: Callable[..., Array], *xs: Array) -> Array:
        y = function(*map(widened, xs))
        return self._narrowed(y) if jnp.issubdtype(y.dtype, jnp.floating) else y

    def in_chunks(self, losses: Callable[[Array, Array], Array], x: Array, targets: Array) -> Array:
        whole = _MOST_BFLOAT16_LOGITS if self._dtype and not self.remat else _CHUNK_LOGITS
        if (logits := targets.size * self.shape.vocab_size) <= whole:
            return losses(x, targets)
        chunks = -(-logits // _CHUNK_LOGITS)

        def cut(array: Array) -> Array:
            rows = array.reshape(targets.size, *array.shape[2:])
            rows = jnp.pad(rows, [(0, -len(rows) % chunks)] + [(0, 0)] * (rows.ndim - 1))
            return rows.reshape(chunks, 1, -1, *rows.shape[1:])

        each = jax.checkpoint(lambda chunk: losses(*chunk), prevent_cse=False)
        found = jax.lax.map(each, (cut(x), cut(targets)))
        return found.reshape(-1)[: targets.size].reshape(targets.shape)

    def _narrowed(self, x: Array) -> Array:
        return x.astype(self._dtype) if self._dtype else x


def cudnn_refusal(shape: Shape, batch: tuple[int, int]) -> str | None:
    """Why cuDNN cannot attend over `batch` tokens in bfloat16 on the default device, if it cannot.

    Its conditions depend on its version and on the GPU, so this asks by compiling.
    """
    query, key = (
        jax.ShapeDtypeStruct((*batch, heads, shape.head_size), jnp.bfloat16)
        for heads in (shape.n_head, shape.kv_heads)
    )
    gradient = jax.grad(lambda heads: _cudnn_attention(*heads).sum())
    try:
        jax.jit(gradient).lower((query, key, key)).compile()
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0]
    return None


_cudnn_attention = functools.partial(
    jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"
)


@jax.checkpoint
def _tiled_attention(query: Array, key: Array, value: Array) -> Array:
    """It is recomputed on the way back, so that one layer's scores are held at a time."""
    batch, length, heads, size = key.shape
    query_BKHGT = widened(query).reshape(batch, length, heads, -1, size).transpose(0, 2, 4, 3, 1)
    key_BKHS, value_BKHS = (widened(x).transpose(0, 2, 3, 1) for x in (key, value))
    mixed = causal_attention(query_BKHGT * size**-0.5, key_BKHS, value_BKHS, _TILE)
    return mixed.transpose(0, 4, 1, 3, 2).reshape(query.shape).astype(query.dtype)


def _swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(widened(gate)) * widened(up)


@jax.custom_vjp
def _cross_entropy(logits: Array, targets: Array) -> Array:
    """It keeps the logits as they came, and one wide number for each token."""
    return _cross_entropy_forward(logits, targets)[0]


def _cross_entropy_forward(logits: Array, targets: Array) -> tuple[Array, Any]:
    peak = widened(logits.max(-1, keepdims=True))
    log_total = peak + jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    picked = jnp.take_along_axis(logits, targets[..., None], -1)
    return (log_total - picked)[..., 0], (logits, log_total, targets)


def _cross_entropy_backward(saved: Any, dy: Array) -> tuple[Array, None]:
    logits, log_total, targets = saved
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return ((jnp.exp(logits - log_total) - is_target) * dy[..., None]).astype(logits.dtype), None


_cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)
