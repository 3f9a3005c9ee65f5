"""Pullback on one GPU beside PyTorch at its best, in bfloat16.

    python experiments/gpu_speed.py [transformer generation vgg16 resnet50]
    python experiments/gpu_speed.py --tiny --eager    # a check of this script, also on a CPU

PyTorch has autocast, fused attention and optimisers, channels last, and its batch already on the
device. It runs eager, compiled, and autotuned with CUDA graphs, and the fastest counts. Each
comparison has a process of its own, in which the contenders take turns.
"""

import argparse
import os
import subprocess
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for PyTorch

import jax
import numpy as np
import torch
import torch_cnn
from torch_decoder import Decoder, training_step

import pullback as pb
from pullback.models.transformer.shape import init
from pullback.runs.config import load_config
from pullback.runs.task import task_named

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODES = {"eager": None, "compiled": "default", "autotuned": "max-autotune"}
ONE_DEVICE = {"train.precision": "bfloat16", "train.devices": 1, "train.accumulate": 1}
TINY = {"vocab_size": 256, "n_layer": 1, "n_head": 2, "n_embd": 32, "ffn_dim": 32, "block_size": 32}


def decoder_trial(tiny):
    sizes = {f"model.{key}": value for key, value in TINY.items() if tiny}
    config = load_config("gpt2", ONE_DEVICE | sizes | {"bench.tokens": 8 if tiny else 256})
    return config, task_named("transformer").trial(config, None)


def transformer(tiny, modes):
    """First the loss and the gradient's norm are compared, which tests cuDNN's attention too."""
    config, trial = decoder_trial(tiny)
    shape, stepper, batch = config.model.shape(), trial.stepper, trial.stepper.first_batch()
    windows = torch.tensor(batch.arrays["tokens"], dtype=torch.long, device=DEVICE)

    def peer():
        params = init(shape, config.seed)
        return Decoder(params, shape.n_layer, shape.n_head, shape.block_size).to(DEVICE)

    ours, model = stepper.read(stepper.step(batch, lr=0.0)), peer()
    loss = model(windows)  # in float32
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    found, expected = (ours.sums["loss"] / batch.count, ours.grad_norm), (loss.item(), norm.item())
    print(
        f"Loss and gradient norm: {np.round(found, 4)}; PyTorch in float32 {np.round(expected, 4)}"
    )
    np.testing.assert_allclose(found, expected, rtol=0.02)
    del model, loss

    peers = {
        name: training_step(peer(), config.train, windows, mode, bfloat16=True)
        for name, mode in modes.items()
    }
    return trial.workloads()["step"], peers, "tokens"


def generation(tiny, modes):
    """Greedy, for one prompt. With a static cache, transformers compiles its step on a GPU."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config, trial = decoder_trial(tiny)
    shape, ours = config.model, trial.workloads()["generate"]
    sizes = LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.n_embd,
        intermediate_size=shape.ffn_dim,
        num_hidden_layers=shape.n_layer,
        num_attention_heads=shape.n_head,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(sizes).to(DEVICE, torch.bfloat16).eval()
    prompt = torch.zeros((1, 1), dtype=torch.long, device=DEVICE)

    def greedy(cache):
        options = {"max_new_tokens": ours.items, "do_sample": False, "cache_implementation": cache}
        return pb.repeated(lambda: model.generate(prompt, **options).tolist())

    return ours, {"dynamic cache": greedy("dynamic"), "static cache": greedy("static")}, "tokens"


def classifier(name, tiny, modes):
    keys = {"data.channels": 3, "train.lr": 1e-9, "train.clip": 0}  # as the peer's
    batch = 2 if tiny else {"vgg16": 64, "resnet50": 256}[name]
    if tiny and name == "resnet50":  # the peer's VGG16 takes no other size
        keys["model.input_size"] = 32
    ours = pb.workloads(name, ONE_DEVICE | keys | {"train.batch_size": batch})
    side = int(ours.facts["input"].split()[0])
    peers = {
        label: torch_cnn.training_step(
            name,
            (batch, 3, side, side),
            ours.facts["classes"],
            channels_last=True,
            compiled=mode or False,
            threads=torch.get_num_threads(),
            device=DEVICE,
            bfloat16=True,
        )
        for label, mode in modes.items()
    }
    return ours["step"], peers, "images"


COMPARISONS = {
    "transformer": transformer,
    "generation": generation,
    "vgg16": lambda *options: classifier("vgg16", *options),
    "resnet50": lambda *options: classifier("resnet50", *options),
}


def compare(name, tiny, eager):
    if not tiny and (DEVICE != "cuda" or jax.default_backend() != "gpu"):
        sys.exit("JAX and PyTorch must both find a GPU. --tiny runs without one.")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    versions = f"JAX {jax.__version__}, PyTorch {torch.__version__}"
    print(f"\n{name} on {jax.devices()[0].device_kind}: {versions}")
    ours, peers, unit = COMPARISONS[name](tiny, {"eager": None} if eager else MODES)
    contenders = {"Pullback": ours} | {f"PyTorch, {mode}": run for mode, run in peers.items()}
    for run in contenders.values():
        run(1 if tiny else 5)  # CUDA graphs are recorded in the first few calls
    effort = {"seconds": 0.1, "rounds": 1} if tiny else {"seconds": 10, "rounds": 7}
    timings = pb.time_contenders(contenders, pin=False, **effort)
    for label, timing in timings.items():
        rate = f"{ours.items / timing.median:12,.1f} {unit}/s"
        print(f"{label:24}{1e3 * timing.median:9.1f} ms{rate}  ±{timing.spread:.0%}")
    own, *others = (timing.median for timing in timings.values())
    print(f"speed-up {min(others) / own:.2f} over the best PyTorch", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(COMPARISONS))
    parser.add_argument("--tiny", action="store_true", help="sizes whose times mean nothing")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    if unknown := set(args.names) - COMPARISONS.keys():
        parser.error(f"there is no comparison {min(unknown)!r}")
    if len(args.names) == 1:
        compare(args.names[0], args.tiny, args.eager)
    else:
        flags = [each for each in sys.argv[1:] if each.startswith("--")]
        commands = ([sys.executable, __file__, name, *flags] for name in args.names or COMPARISONS)
        sys.exit(max(abs(subprocess.run(command).returncode) for command in commands))
