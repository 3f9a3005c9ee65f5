"""A training step of the default transformer, beside the same model in PyTorch.

    python experiments/transformer_step.py [KEY=VALUE ...]

Both sides run forward, backward, clipping and AdamW on one batch in float32, on all cores. The
overrides are those of `pullback run`, such as model.block_size=256.
"""

import sys
import tempfile

import numpy as np
import torch
from torch_decoder import Decoder, training_step

import pullback as pb


def main(overrides):
    torch.set_flush_denormal(True)  # as XLA does
    ours = pb.workloads("transformer", overrides)["step"]
    with tempfile.TemporaryDirectory() as folder:
        untrained = ["train.steps=0", "sample.tokens=0", "data.validation=0"]
        run = pb.run("transformer", overrides + untrained, out=folder)
        model, shape, train = run.model, run.config.model, run.config.train
        params = {name: np.array(value) for name, value in model.params.items()}
    windows = torch.randint(shape.vocab_size, (train.batch_size, shape.block_size + 1))

    def peer():
        return Decoder(params, shape.n_layer, shape.n_head, shape.block_size, shape.rope_base)

    logits = torch.tensor(model.logits(windows[0, :-1].tolist()))
    loss = torch.nn.functional.cross_entropy(logits, windows[0, 1:])
    torch.testing.assert_close(peer()(windows[:1]), loss)

    contenders = {
        "Pullback": ours,
        "PyTorch eager": training_step(peer(), train, windows, mode=None),
        "PyTorch compiled": training_step(peer(), train, windows, mode="default"),
    }
    timings = pb.time_contenders(contenders, seconds=6, rounds=15, pin=False)
    for name, timing in timings.items():
        rate = ours.items / timing.median
        print(f"{name:18}{1e3 * timing.median:8.1f} ms{rate:9,.0f} tokens/s  ±{timing.spread:.0%}")
    own, *peers = (timing.median for timing in timings.values())
    print(f"speed-up {min(peers) / own:.2f} over the better PyTorch")


if __name__ == "__main__":
    main(sys.argv[1:])
