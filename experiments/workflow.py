"""Seconds for the whole analysis of radon, beside NumPyro's fit alone, in fresh processes in turns.

    python experiments/workflow.py --rounds 3
    python experiments/workflow.py calibration large

`radon` is a table to a fit, `loo()` and `check()`, and `numpyro` samples the same model. Both
have 4 chains of 1,000 + 1,000. `calibration` is 200 refits of sleepstudy, from PULLBACK_DATA.
`large` is LOO on 100,000 rows by 4,000 draws. The clock starts after imports.
"""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pullback as pb
from pullback.runs.model_source import RADON_CSV

FORMULA = "log_radon ~ floor + log_uranium + (1 + floor | county)"
LAZY = ("pullback.regression.fit", "pullback.bayes.posterior.checks.check")


def radon(seed):
    yield "import"
    fit = pb.fit(FORMULA, RADON_CSV, seed=seed, progress=False)
    yield "fit"
    fit.loo(progress=False)
    yield "loo"
    fit.check(progress=False)
    yield "check"


def numpyro(seed):
    import jax
    from numpyro.infer import MCMC, NUTS

    from pullback.models.radon import model

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    data = pb.radon().kwargs
    yield "import"
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(seed), **data)
    jax.block_until_ready(mcmc.get_samples())
    yield "fit"


def calibration(seed):
    table = Path(os.environ["PULLBACK_DATA"], "mixed/sleepstudy.csv")
    yield "import"
    fit = pb.fit("Reaction ~ Days + (Days | Subject)", table, seed=seed, progress=False)
    yield "fit"
    check = fit.check(calibrate=200, seed=seed, progress=False)
    yield "check"
    print("Calibration:", check.sections["calibration"].status, file=sys.stderr)


def large(seed):
    x, noise = np.random.default_rng(seed).normal(size=(2, 100_000))
    yield "import"
    fit = pb.fit("y ~ x", pd.DataFrame({"x": x, "y": x + noise}), seed=seed, progress=False)
    yield "fit"
    fit.loo(progress=False)
    yield "loo"
    fit.check(progress=False)
    yield "check"


CASES = {case.__name__: case for case in (radon, numpyro, calibration, large)}


def child(name, seed):
    warnings.simplefilter("ignore", pb.SamplingWarning)
    seconds, last = {}, time.perf_counter()
    for module in LAZY if name != "numpyro" else ():
        importlib.import_module(module)
    for phase in CASES[name](int(seed)):
        seconds[phase] = -last + (last := time.perf_counter())
    del seconds["import"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(json.dumps({"case": name, **seconds, "total": sum(seconds.values()), "peak GB": peak}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["radon", "numpyro"], help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=1)
    args, rows = parser.parse_args(), []
    for seed in range(args.rounds):
        for name in args.cases:
            command = [sys.executable, __file__, "--child", name, str(seed)]
            rows.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    runs = pd.DataFrame(rows).groupby("case", sort=False)
    table = runs.median().assign(least=runs.total.min(), most=runs.total.max())
    print(f"Medians over {args.rounds} rounds")
    print(table.to_string(float_format="{:.2f}".format, na_rep=""))


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
