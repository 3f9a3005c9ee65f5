"""Seconds and memory of `check()` on a long logistic regression, beside those of its fit.

    python experiments/check_speed.py 30000 300000 --rounds 3

Each round is a fresh process that fits five predictors with 4 chains of 1,000 + 1,000, and then
checks the fit. The clock starts after the imports of `pb.fit`. The memory of `check()` is the
process's peak less what it held after the fit, so it is an upper bound.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil

from pullback import fit


def child(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde"))
    table["y"] = rng.logistic(size=rows) < table @ [1, 0.5, -0.5, 0.2, 0] - 0.5
    start = time.perf_counter()
    result = fit("y ~ a + b + c + d + e", table, "bernoulli", seed, progress=False)
    fitted, held = time.perf_counter(), psutil.Process().memory_info().rss
    check = result.check(seed=seed, progress=False)
    seconds = {"fit": fitted - start, "check": time.perf_counter() - fitted}
    more = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1e9
    ratio, problems = seconds["check"] / seconds["fit"], len(check.problems)
    print(json.dumps({"rows": rows, **seconds, "ratio": ratio, "GB": more, "problems": problems}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", type=int, default=[30_000, 300_000])
    parser.add_argument("--rounds", type=int, default=1)
    args, found = parser.parse_args(), []
    for seed in range(args.rounds):
        for rows in args.rows:
            command = [sys.executable, __file__, "--child", str(rows), str(seed)]
            found.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    table = pd.DataFrame(found).groupby("rows").agg(["median", "min", "max"])
    print(table.stack().to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    child(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["--child"] else main()
