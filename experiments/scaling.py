"""How gradient time, lowering time and memory grow with rows and with sites.

    python experiments/scaling.py radon | logistic | sites | threads | refits

Each size is lowered in a process of its own for the time and the peak memory. The gradients of
all sizes are then timed in turns in one process.
"""

import argparse
import gc
import json
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import suite

import pullback as pb

SIZES = {
    "radon": (919, 9190, 1_000_000),
    "logistic": (100_000, 1_000_000),
    "sites": (100, 1000),
}


def chain(count):
    level = 0.0
    for i in range(count):
        level = numpyro.sample(f"x{i}", dist.Normal(level, 1.0))


def problem(name, size):
    if name == "radon":
        bound = pb.radon(rows=None if size == 919 else size)
        return bound.function, bound.kwargs
    if name == "logistic":
        return suite.logistic, suite.logistic_data(rows=size)
    return chain, {"count": size}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def lower_once(name, size):
    model, kwargs = problem(name, size)
    pb.lower(chain, 1).native()  # imports and kernels
    start = time.perf_counter()
    pb.lower(model, **kwargs).native()
    print(json.dumps([time.perf_counter() - start, peak_megabytes()]))


def compare(name, repeats):
    rows, contenders = {}, {}
    for size in SIZES[name]:
        command = [sys.executable, __file__, name, "--lower", str(size)]
        seconds, peaks = zip(
            *(json.loads(subprocess.check_output(command)) for _ in range(repeats)), strict=True
        )
        rows[size] = {
            "lower, s": statistics.median(seconds),
            "least": min(seconds),
            "most": max(seconds),
            "peak, MB": max(peaks),
        }
        model, kwargs = problem(name, size)
        density = pb.lower(model, **kwargs)
        x = np.random.default_rng(0).uniform(-1, 1, density.size)
        machine = density.native()
        contenders[size] = lambda count, machine=machine, x=x: machine.run_rows(x[None], count)
    timings = pb.time_contenders(contenders, seconds=1.0)
    for size, timing in timings.items():
        ratio = timing.median / timings[SIZES[name][0]].median
        rows[size] |= {"gradient, µs": 1e6 * timing.median, "spread": timing.spread, "ratio": ratio}
    print(pd.DataFrame(rows).T.to_string(float_format="{:,.2f}".format))


def threads():
    density = pb.lower(suite.logistic, **suite.logistic_data())
    x = np.random.default_rng(0).uniform(-1, 1, (1, density.size))
    machines = {count: density.native(threads=count) for count in (1, 2)}
    samples = {count: [] for count in machines}
    for _ in range(15):  # not by time_contenders, which holds the process on one core
        for count, machine in machines.items():
            start = time.perf_counter()
            machine.run_rows(x, 200)
            samples[count].append((time.perf_counter() - start) / 200 * 1e6)
    for count, times in samples.items():
        low, median, high = np.percentile(times, [25, 50, 75])
        print(f"{count} threads: {median:.0f} µs ({(high - low) / median:.0%})")


def refits():
    """Each has other sizes, and so its own machine code."""
    for refit in range(1, 201):
        data = suite.logistic_data(rows=2000 + refit, predictors=5, groups=20 + refit)
        density = pb.lower(suite.logistic, **data)
        density.native().run(np.zeros(density.size))
        if refit in (20, 100, 200):
            gc.collect()
            print(f"peak after {refit} refits: {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=[*SIZES, "threads", "refits"])
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes for each size")
    parser.add_argument("--lower", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.name == "refits":
        refits()
    elif args.name == "threads":
        threads()
    elif args.lower:
        lower_once(args.name, args.lower)
    else:
        compare(args.name, args.repeats)
