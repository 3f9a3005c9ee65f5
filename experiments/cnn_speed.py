"""A preset's training step beside PyTorch's, in turns within one process.

    python experiments/cnn_speed.py lenet5 --compile --one-thread
    python experiments/cnn_speed.py vgg16 --rounds 3
    python experiments/cnn_speed.py resnet18 --channels last --compile --rounds 7

A step is forward, backward and update, in float32, at the built-in config's batch size.
"""

import argparse
import itertools
import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for PyTorch's tensors too

import pandas as pd
import torch
import torch_cnn

import pullback as pb

LAYOUTS = ("first", "last")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=torch_cnn.NETWORKS)
    parser.add_argument("--compile", action="store_true", help="add torch.compile")
    parser.add_argument("--one-thread", action="store_true", help="add PyTorch on one thread")
    parser.add_argument("--reference", action="store_true", help="add model.fast=false")
    parser.add_argument("--channels", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each contender")
    args = parser.parse_args()

    channels = 1 if args.name == "lenet5" else 3
    settings = {"data.channels": channels, "train.lr": 1e-9, "train.clip": 0}  # as the peer's
    ours = pb.workloads(args.name, settings)
    contenders = {"Pullback": ours["step"]}
    if args.reference:
        reference = pb.workloads(args.name, settings | {"model.fast": False})
        contenders["Pullback, XLA's convolution"] = reference["step"]

    batch, side = ours.facts["batch"], int(ours.facts["input"].split()[0])
    cores = len(os.sched_getaffinity(0))
    for layout, compiled, threads in itertools.product(
        args.channels, {False, args.compile}, {cores, 1 if args.one_thread else cores}
    ):
        mode = "compiled" if compiled else "eager"
        contenders[f"PyTorch, channels {layout}, {mode}, {threads} thread(s)"] = (
            torch_cnn.training_step(
                args.name,
                (batch, channels, side, side),
                ours.facts["classes"],
                channels_last=layout == "last",
                compiled=compiled,
                threads=threads,
            )
        )

    timings = pb.time_contenders(contenders, seconds=args.seconds, rounds=args.rounds, pin=False)
    best = min(timing.median for name, timing in timings.items() if name.startswith("PyTorch"))
    rows = {
        name: {
            "ms": 1e3 * timing.median,
            "images/s": batch / timing.median,
            "spread": timing.spread,
            "over PyTorch's best": best / timing.median,
        }
        for name, timing in timings.items()
    }
    print(f"{args.name}, batch {batch}, {cores} cores, PyTorch {torch.__version__}")
    print(pd.DataFrame(rows).T.to_string(float_format="{:,.2f}".format))


if __name__ == "__main__":
    main()
