"""The whole `pullback generate` beside llama.cpp's `llama-completion`, both in float32.

    python experiments/generate_command.py SOURCE MODEL.gguf [--llama PROGRAM] [--cores 1]

MODEL.gguf has the weights of SOURCE, converted by llama.cpp with `--outtype f32`. Each round has
another prompt. A first, untimed round fills both programs' caches. The texts must be the same.
"""

import argparse
import os
import resource
import subprocess
import sys
import time

import numpy as np

OPENINGS = ["The king of France said", "To bake bread at home, you first", "Once upon a time"]


def run(command):
    """Its text, its CPU seconds and its seconds on the clock."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return text.strip(), sum(after[:2]) - sum(before[:2]), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("gguf")
    parser.add_argument("--llama", default="llama-completion")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    ours = [sys.executable, "-m", "pullback", "generate", args.source, "--greedy"]
    theirs = [args.llama, "-m", args.gguf, "--temp", "0", "-t", str(args.cores), "-c", "256"]
    commands = {"Pullback": ours, "llama.cpp": [*theirs, "-no-cnv", "--no-warmup"]}
    times = {name: [] for name in commands}
    for number in range(args.rounds + 1):
        texts = set()
        for name, command in list(commands.items())[:: -1 if number % 2 else 1]:
            text, *seconds = run([*command, "-n", "64", "--prompt", OPENINGS[number % 3]])
            texts.add(text)
            times[name] += [seconds] if number else []
        assert len(texts) == 1, texts
    for name, own in times.items():
        cpu, clock = np.transpose(own)
        spread = f"({cpu.min():.1f} to {cpu.max():.1f})"
        print(f"{name:10} CPU {np.median(cpu):.1f} s {spread}  clock {np.median(clock):.1f} s")


if __name__ == "__main__":
    main()
