"""The same decoder in PyTorch, written for speed: the peer of Pullback's training step.

It fuses the projections that share an input, and uses PyTorch's own fused attention and RMSNorm.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def _parameter(*matrices):
    return nn.Parameter(torch.tensor(np.concatenate(matrices, axis=-1).T.copy()))


class Layer(nn.Module):
    def __init__(self, weights, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = _parameter(weights("attention.norm"))
        self.qkv = _parameter(*(weights(f"attention.{x}") for x in ("query", "key", "value")))
        self.out = _parameter(weights("attention.out"))
        self.ffn_norm = _parameter(weights("ffn.norm"))
        self.gate_up = _parameter(weights("ffn.gate"), weights("ffn.up"))
        self.down = _parameter(weights("ffn.down"))

    def forward(self, x, cos, sin):
        batch, length, width = x.shape
        qkv = functional.linear(_norm(x, self.attention_norm), self.qkv)
        q, k, v = qkv.view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + functional.linear(mixed.transpose(1, 2).reshape(batch, length, width), self.out)
        gate, up = functional.linear(_norm(x, self.ffn_norm), self.gate_up).chunk(2, dim=-1)
        return x + functional.linear(functional.silu(gate) * up, self.down)


class Decoder(nn.Module):
    """Maps windows of T + 1 tokens to their mean loss. `params` are Pullback's, output tied."""

    def __init__(self, params, n_layer, n_head, block_size, rope_base=10000.0):
        super().__init__()
        self.embedding = nn.Parameter(torch.tensor(params["embedding"]))
        self.layers = nn.ModuleList(
            Layer(lambda name, i=i: params[f"layers.{i}.{name}"], n_head) for i in range(n_layer)
        )
        self.norm = _parameter(params["norm"])
        size = params["embedding"].shape[1] // n_head
        angles = np.arange(block_size)[:, None] / rope_base ** (np.arange(0, size, 2) / size)
        self.register_buffer("cos", torch.tensor(np.cos(angles), dtype=torch.float32))
        self.register_buffer("sin", torch.tensor(np.sin(angles), dtype=torch.float32))

    def forward(self, windows):
        x = functional.embedding(windows[:, :-1], self.embedding)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        logits = functional.linear(_norm(x, self.norm), self.embedding)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def training_step(model, train, windows, mode, bfloat16=False):
    """A contender: forward, backward, clipping and AdamW. `mode` is torch.compile's, or None."""
    matrices = [p for p in model.parameters() if p.ndim > 1]
    gains = [p for p in model.parameters() if p.ndim == 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": gains, "weight_decay": 0.0}],
        lr=train.lr,
        betas=(train.momentum, train.beta2),
        weight_decay=train.weight_decay,
        fused=True,
    )
    forward = torch.compile(model, fullgraph=True, mode=mode) if mode else model

    def contender(repeats):
        for _ in range(repeats):
            optimizer.zero_grad()
            with torch.autocast(windows.device.type, torch.bfloat16, enabled=bfloat16):
                loss = forward(windows)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip, foreach=True)
            optimizer.step()
        if windows.is_cuda:
            torch.cuda.synchronize()

    return contender


def _norm(x, gain):
    return functional.rms_norm(x, gain.shape, gain, 1e-5)


def _rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
