"""One gradient of each model of the suite, beside XLA's in a compiled loop.

    python experiments/suite_gradients.py [MODEL ...] [--out DIR]

Each model gets a fresh process that is held on one core from its start, so XLA has one thread
and no cache is warm. The probe points are draws of a real run. `suite_report.py` shows the results.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import suite

import pullback as pb
from pullback.measure.timer import timed

DATA_AWARE = ("merge_rows", "sufficient_statistics", "sort_rows")


# From a random start, a solver's first hundred transitions can take minutes.
STARTS = {
    "lotka_volterra": {"theta": np.array([0.55, 0.028, 0.8, 0.024]), "z_init": [33.0, 6.0]},
    "patients": {"rates": [1.0, 0.6, 2.0], "sd": 0.3},
}


def probe_points(density, init=None):
    posterior = pb.sample(density, 1, 100, 16, init=init, max_depth=6, progress=False)
    draws = ({site: posterior.draws[site][0, i] for site in density.sites} for i in range(16))
    return np.array([density.unconstrain(draw, np.zeros(density.size)) for draw in draws])


def measure(name, seconds):
    model, kwargs = suite.load(name)
    density = pb.lower(model, **kwargs)
    compile_seconds = timed(density.native)[1]  # before sampling leaves the code in a cache
    points = probe_points(density, STARTS.get(name))
    figures = pb.profile(density, points=points, seconds=seconds).to_dict()
    machines = {
        "on": density.native(),
        "off": density.with_passes(**dict.fromkeys(DATA_AWARE, False)).native(),
    }
    timings = pb.time_contenders(
        {key: lambda count, m=m: m.run_rows(points, count) for key, m in machines.items()},
        seconds=seconds / 2,
    )
    slower = timings["off"].median / timings["on"].median
    return figures | {
        "plain_speedup": figures["compiled_speedup"] / slower,
        "compile_seconds": compile_seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(suite.NAMES))
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender")
    parser.add_argument("--here", action="store_true", help="all in this process, which is quicker")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in args.names or suite.NAMES:
        if not args.here:
            command = [sys.executable, __file__, name, "--out", args.out, "--here"]
            subprocess.run([*command, "--seconds", str(args.seconds)], check=True)
            continue
        figures = measure(name, args.seconds)
        (args.out / f"{name}.gradient.json").write_text(json.dumps(figures))
        print(
            f"{name}: {figures['compiled_us']:.3g} µs, {figures['compiled_speedup']:.2f} times XLA"
        )


if __name__ == "__main__":
    main()
