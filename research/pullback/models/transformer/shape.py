"""The decoder's settings and the tensors that follow from them, without importing JAX."""

import math
import zlib
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from pullback.settings import Section


class RopeScaling(Section):
    """Llama 3's: slow rotations are slowed by `factor`, and fast ones left as they are.

    Slow is under `low_freq_factor` turns in the original context, and fast over `high_freq_factor`.
    """

    factor: float = Field(ge=1)
    low_freq_factor: float = Field(gt=0)
    high_freq_factor: float = Field(gt=0)
    original_max_position_embeddings: int = Field(ge=1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self

    def scaled(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        ends = [self.low_freq_factor, self.high_freq_factor]
        return frequencies * np.interp(turns, ends, [1 / self.factor, 1])


class Shape(Section):
    """The decoder's architecture.

    Without `n_kv_head`, every query head has its own keys and values. Without `head_dim`, the
    heads share out `n_embd`. A variant's subclass adds its own keys and tensors.

    Attributes:
        variant: The module that stands for `model.py`, if any, and `variant_source` its text.
    """

    variant: ClassVar[Any] = None
    variant_source: ClassVar[bytes] = b""

    vocab_size: int = Field(256, ge=1, le=2**24)
    n_layer: int = Field(4, ge=1, le=1024)
    n_head: int = Field(4, ge=1)
    n_kv_head: int | None = Field(None, ge=1)
    n_embd: int = Field(128, ge=2)
    block_size: int = Field(64, ge=1, le=2**24)
    ffn_dim: int = Field(384, ge=1)
    rope_base: float = Field(10000.0, gt=0)
    norm_eps: float = Field(1e-5, gt=0)
    tie_embeddings: bool = True
    init_std: float = Field(0.02, gt=0)
    qk_norm: bool = False
    mlp: Literal["swiglu", "gelu", "relu2"] = "swiglu"
    dropout: float = Field(0.0, ge=0, lt=1)
    head_dim: int | None = Field(None, ge=2, multiple_of=2)
    qkv_bias: bool = False
    rope_scaling: RopeScaling | None = None

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.head_dim is None and self.n_embd % (2 * self.n_head):
            raise ValueError(
                f"n_embd ({self.n_embd}) must be a multiple of twice n_head ({self.n_head}), "
                "because rotary positions turn pairs of numbers in each head"
            )
        if self.n_head % self.kv_heads:
            raise ValueError(f"n_kv_head ({self.n_kv_head}) must divide n_head ({self.n_head})")
        return self

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def rope_frequencies(self) -> np.ndarray:
        """The angle by which each pair of a head's numbers turns from one position to the next."""
        plain = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        return self.rope_scaling.scaled(plain) if self.rope_scaling else plain

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(size) for size in tensor_shapes(self).values())

    def own_tensors(self) -> dict[str, tuple[int, ...] | None]:
        """Sizes that add to or replace the usual ones, or None to drop one. "*" is each layer."""
        return {}

    def first_values(self, name: str, size: tuple[int, ...], rng: np.random.Generator) -> Any:
        """Biases of zero, gains of one, and normal matrices, smaller where they end a sublayer."""
        if name.endswith("bias"):
            return np.zeros(size, np.float32)
        if len(size) == 1:
            return np.ones(size, np.float32)
        depth = 2 * self.n_layer if name.endswith((".out", ".down")) else 1
        return rng.standard_normal(size, np.float32) * (self.init_std / depth**0.5)


def tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Every parameter by name. A matrix is (inputs, outputs); a vector is a gain or a bias."""
    width, kv_width = shape.n_embd, shape.kv_heads * shape.head_size
    layer: dict[str, tuple[int, ...]] = {
        "attention.norm": (width,),
        "attention.query": (width, shape.n_head * shape.head_size),
        "attention.key": (width, kv_width),
        "attention.value": (width, kv_width),
        "attention.out": (shape.n_head * shape.head_size, width),
        "ffn.norm": (width,),
        "ffn.gate": (width, shape.ffn_dim),
        "ffn.up": (width, shape.ffn_dim),
        "ffn.down": (shape.ffn_dim, width),
    }
    if shape.qk_norm:
        layer["attention.query_norm"] = layer["attention.key_norm"] = (shape.head_size,)
    if shape.qkv_bias:
        for name in "attention.query", "attention.key", "attention.value":
            layer[f"{name}_bias"] = layer[name][1:]
    if shape.mlp != "swiglu":
        del layer["ffn.gate"]
    sizes: dict[str, Any] = {
        "embedding": (shape.vocab_size, width),
        **{f"layers.{i}.{k}": v for i in range(shape.n_layer) for k, v in layer.items()},
        "norm": (width,),
        **({} if shape.tie_embeddings else {"output": (width, shape.vocab_size)}),
    }
    for name, size in shape.own_tensors().items():
        sizes |= {name.replace("*", str(index)): size for index in range(shape.n_layer)}
    return {name: size for name, size in sizes.items() if size is not None}


def init(shape: Shape, seed: int) -> dict[str, np.ndarray]:
    """A tensor's draws depend on the seed and its name alone, so variants share the common ones."""
    params = {}
    for name, size in tensor_shapes(shape).items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        params[name] = np.asarray(shape.first_values(name, size, rng), np.float32)
    return params
