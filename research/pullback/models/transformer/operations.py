"""The operations that the decoder is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pullback.models.transformer.shape import Shape


class Operations(ABC):
    """For one forward pass. An implementation chooses the layout of its activations.

    Attributes:
        positions: Each token's place in its sequence, shaped as the tokens.
        keys: A random key for each sequence, which turns dropout on.
        remat: Whether to recompute each block on the way back, and not keep its activations.
        real: Which tokens are not padding, shaped as the tokens, or None if none is.
        recorded: For each metric's name, every call's values and their part of the loss.
    """

    def __init__(
        self, shape: Shape, tokens: Array, keys: Array | None = None, remat: bool = False
    ) -> None:
        self.shape, self.keys, self.remat, self._dropouts = shape, keys, remat, 0
        self.positions: Any = np.broadcast_to(np.arange(tokens.shape[-1]), tokens.shape)
        self.real: Array | None = None
        self.recorded: dict[str, list[tuple[Array, Array]]] = {}

    @abstractmethod
    def embed(self, table: Array, ids: Array) -> Array:
        """The rows of `table` for ids shaped as the tokens."""

    @abstractmethod
    def norm(self, x: Array, gain: Array) -> Array:
        """RMSNorm over the features, or over each head's."""

    @abstractmethod
    def project(self, x: Array, *matrices: Array) -> tuple[Array, ...]:
        """The product with each (inputs, outputs) matrix. A kernel may do them all at once."""

    @abstractmethod
    def split_heads(self, x: Array) -> Array:
        """The features in groups of `shape.head_size`."""

    @abstractmethod
    def attend(self, query: Array, key: Array, value: Array) -> Array:
        """Scaled causal attention with rotary positions, its heads joined again."""

    @abstractmethod
    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        """Each target's cross-entropy in nats, shaped as `targets`."""

    @abstractmethod
    def apply(self, function: Callable[..., Array], *xs: Array) -> Array:
        """Any JAX function of activations (B, T, features), or of heads (B, T, heads, H).

        Generation gives it one token at a time, so it must not mix positions.
        """

    def linear(self, x: Array, matrix: Array) -> Array:
        return self.project(x, matrix)[0]

    def unembed(self, x: Array, table: Array) -> Array:
        """The product with each row of `table`."""
        return self.linear(x, table.T)

    def add_bias(self, x: Array, bias: Array) -> Array:
        return self.apply(lambda x: x + bias.astype(x.dtype), x)

    def swiglu(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(gate) * up

    def wanted(self, x: Array) -> Array:
        """The positions whose logits are needed."""
        return x

    def layer(self, block: Callable[..., Array], params: Any, x: Array) -> Array:
        """`block(self, params, x, shape)`."""

        def forward(params: Any, x: Array) -> tuple[Array, Any]:
            self.recorded = {}
            return block(self, params, x, self.shape), self.recorded

        recorded = self.recorded
        x, own = (jax.checkpoint(forward) if self.remat else forward)(params, x)
        self.recorded = recorded | {k: [*recorded.get(k, ()), *v] for k, v in own.items()}
        return x

    def record(
        self, name: str, function: Callable[..., Array], *xs: Array, weight: float = 0.0
    ) -> None:
        """Log `function` of each token's activations (features,), averaged over its sequence.

        Padding is left out. Calls with one name are averaged. Training adds `weight` times that
        to its loss.
        """

        def of_token(*own: Array) -> Array:
            return jnp.mean(widened(jnp.asarray(function(*own))))

        def noted(*xs: Array) -> Array:
            values = self._without_padding(jax.vmap(jax.vmap(of_token))(*xs))[:, 0]
            self.recorded.setdefault(name, []).append((values, weight * values))
            return xs[0]

        self.apply(noted, *xs)

    def sequence_mean(self, x: Array) -> Array:
        """At every position, the mean over the sequence's tokens, without padding.

        It sees later tokens, so it is only for `record`, as in a loss that balances experts.
        """
        return self.apply(lambda x: jnp.broadcast_to(self._without_padding(x), x.shape), x)

    def _without_padding(self, x: Array) -> Array:
        """The mean (B, 1, ...) of `x` (B, T, ...) over the real tokens."""
        real = None if self.real is None else jnp.expand_dims(self.real, range(2, x.ndim))
        return jnp.mean(x, 1, keepdims=True, where=real)

    def in_chunks(self, losses: Callable[[Array, Array], Array], x: Array, targets: Array) -> Array:
        """`losses(x, targets)`, which may be given some of the tokens at a time."""
        return losses(x, targets)

    def dropout(self, x: Array, rate: float) -> Array:
        """A mask depends on a sequence's key and on the order of the calls, not on the layout."""
        if self.keys is None or not rate:
            return x
        self._dropouts += 1

        def mask(like: Array) -> Array:
            def own(key: Any) -> Array:
                folded = jax.random.fold_in(key, self._dropouts)
                return jax.random.bernoulli(folded, np.float32(1 - rate), like.shape[1:])

            return jax.vmap(own)(self.keys)

        return jnp.where(self.apply(mask, x), x / (1 - rate), 0)


def widened(x: Array) -> Array:
    """`x` in float32, or in float64 if it is that already."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def rotary_tables(length: int, shape: Shape, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines (T, H / 2). The angles are float64, so late positions lose nothing."""
    angles = np.arange(length)[:, None] * shape.rope_frequencies
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
