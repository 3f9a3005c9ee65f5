"""Seconds for a whole tutorial-sized NumPyro script, with and without the changed import.

    python experiments/changed_import.py --rounds 3

The script fits radon with varying intercepts in 4 chains of 1,000 + 1,000, prints the summary,
draws from the prior and the posterior predictive, and gives it all to ArviZ for LOO. Each run is a
fresh process, and they take turns. One untimed round comes first and fills the disk caches. NumPyro
gets a device for each chain and no progress bar, which is its fastest setting.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from start_to_summary import Clock, print_medians

LIBRARIES = ["pullback", "numpyro"]


def script(library, clock, data, seed):
    import arviz as az
    import jax
    import numpyro
    import numpyro.distributions as dist

    infer = importlib.import_module(f"{library}.infer")
    numpyro.set_host_device_count(4)
    clock.lap("import")

    def model(county, floor, y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        sd = numpyro.sample("sd", dist.HalfNormal(1))
        with numpyro.plate("county", county.max() + 1):
            level = numpyro.sample("level", dist.Normal(mean, spread))
        with numpyro.plate("house", len(county)):
            numpyro.sample("y", dist.Normal(level[county] + slope * floor, sd), obs=y)

    keys, predictors = jax.random.split(jax.random.key(seed), 3), (data["county"], data["floor"])
    counts = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    mcmc = infer.MCMC(infer.NUTS(model), **counts, progress_bar=False)
    mcmc.run(keys[0], *predictors, data["log_radon"])
    mcmc.print_summary()
    clock.lap("MCMC")
    prior = infer.Predictive(model, num_samples=500)(keys[1], *predictors)
    replicates = infer.Predictive(model, mcmc.get_samples())(keys[2], *predictors)
    jax.block_until_ready((prior, replicates))
    clock.lap("Predictive")
    draws = {"prior": prior, "posterior_predictive": replicates}
    fit = az.from_numpyro(mcmc, **draws, log_likelihood=True)
    clock.lap("from_numpyro")
    loo = az.loo(fit, pointwise=True)
    clock.lap("az.loo")
    return float(np.sum(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i))


def child(library, seed, path, started):
    clock = Clock(float(started), splits=False)
    elpd = script(library, clock, dict(np.load(path)), int(seed))
    print(json.dumps({**clock.seconds, "total": sum(clock.seconds.values()), "elpd": elpd}))


def measure(library, seed, path):
    command = [sys.executable, __file__, "--child", library, str(seed), path, str(time.time())]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{library} failed:\n{done.stderr}")
    return {"library": library, **json.loads(done.stdout.splitlines()[-1])}


def main():
    import pandas as pd

    import pullback as pb

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="the caches are filled already")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := str(Path(folder, "radon.npz")), **pb.radon().kwargs)
        seeds = range(args.warm, args.rounds + 1)
        rows = [measure(library, seed, path) for seed in seeds for library in LIBRARIES]
    runs = pd.DataFrame(rows[-args.rounds * len(LIBRARIES) :]).groupby("library", sort=False)
    print_medians(runs, args.rounds)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
