"""The decoder. An edit here changes training, evaluation and generation together.

`ops` decides how activations are laid out, so use on them only `ops` and elementwise functions.
`ops.apply` gives any other function an array with its features last.

For a variant, copy this file and name the copy as `model.source`. A subclass of `Shape` in it,
under that same name, adds settings and tensors. See docs/transformer.md.
"""

from collections.abc import Mapping
from typing import Any

import jax
from jax import Array, named_scope

from pullback.models.transformer.operations import Operations
from pullback.models.transformer.shape import Shape

Params = Mapping[str, Any]


def attention(ops: Operations, w: Params, x: Array, shape: Shape) -> Array:
    q, k, v = ops.project(x, w["query"], w["key"], w["value"])
    if shape.qkv_bias:
        q, k, v = map(ops.add_bias, (q, k, v), (w["query_bias"], w["key_bias"], w["value_bias"]))
    q, k, v = map(ops.split_heads, (q, k, v))
    if shape.qk_norm:
        q, k = ops.norm(q, w["query_norm"]), ops.norm(k, w["key_norm"])
    return ops.linear(ops.attend(q, k, v), w["out"])


def feed_forward(ops: Operations, w: Params, x: Array, shape: Shape) -> Array:
    if shape.mlp == "swiglu":
        h = ops.swiglu(*ops.project(x, w["gate"], w["up"]))
    elif shape.mlp == "gelu":
        h = jax.nn.gelu(ops.linear(x, w["up"]))
    else:
        h = jax.nn.relu(ops.linear(x, w["up"])) ** 2
    return ops.linear(h, w["down"])


def block(ops: Operations, params: Params, x: Array, shape: Shape) -> Array:
    for name, sublayer in (("attention", attention), ("ffn", feed_forward)):
        with named_scope(name):
            w = part(params, name)
            h = ops.norm(x, w["norm"])
            x += ops.dropout(sublayer(ops, w, h, shape), shape.dropout)
    return x


def trunk(ops: Operations, params: Params, tokens: Array, shape: Shape) -> Array:
    with named_scope("embedding"):
        x = ops.dropout(ops.embed(params["embedding"], tokens), shape.dropout)
    for index in range(shape.n_layer):
        with named_scope(f"layers.{index}"):
            x = ops.layer(block, part(params, f"layers.{index}"), x)
    return x


def head(ops: Operations, params: Params, x: Array) -> Array:
    with named_scope("output"):
        x = ops.norm(x, params["norm"])
        if "output" in params:
            return ops.linear(x, params["output"])
        return ops.unembed(x, params["embedding"])


def logits(ops: Operations, params: Params, tokens: Array, shape: Shape) -> Array:
    """Scores for the token after each position, in the layout of `ops`."""
    return head(ops, params, ops.wanted(trunk(ops, params, tokens, shape)))


def token_losses(
    ops: Operations, params: Params, tokens: Array, targets: Array, shape: Shape
) -> Array:
    """The cross-entropy of each target, in nats."""

    def losses(x: Array, targets: Array) -> Array:
        scores = head(ops, params, x)
        with named_scope("loss"):
            return ops.cross_entropy(scores, targets)

    return ops.in_chunks(losses, trunk(ops, params, tokens, shape), targets)


def part(params: Params, name: str) -> dict[str, Any]:
    """The tensors under a name, without it."""
    return {k.removeprefix(f"{name}."): v for k, v in params.items() if k.startswith(f"{name}.")}
