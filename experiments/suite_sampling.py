"""Effective draws per second on twelve models, beside NumPyro, and on four stanli and nutpie.

    python experiments/suite_sampling.py [MODEL ...] [--out DIR] [--seeds 5] [--no-peers]

Each run is 2 chains side by side, with each sampler's defaults. Its time covers warm-up and
sampling, and leaves out every compilation. Samplers take turns, seed by seed, until each has had
its seeds or its share of time. `suite_report.py` shows the results.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import suite
from numpyro.infer import NUTS
from peer_models import SITES
from peers import Nutpie, PeerRun, Stanli

import pullback as pb

CHAINS, SECONDS = 2, 10


class Pullback:
    def __init__(self, density, sites):
        self.density, self.sites = density, sites
        pb.sample(density, chains=1, warmup=2, draws=4, max_depth=2, progress=False)

    def sample(self, seed, chains, warmup, draws):
        began = time.perf_counter()
        posterior = pb.sample(self.density, chains, warmup, draws, seed, progress=False)
        seconds = time.perf_counter() - began
        kept = {site: posterior.draws[site] for site in self.sites}
        return PeerRun(seconds, kept, posterior.stats["steps"].mean(), posterior.divergences)


class NumPyro:
    """Its NUTS kernel in one compiled loop for each device: what MCMC runs, less the set-up."""

    def __init__(self, density, sites):
        self.density, self.sites, self.compiled = density, sites, None
        self.kernel = NUTS(density.model)

    def prepare(self, seed, chains, warmup, draws):
        """The chains' first states. The first call compiles."""
        args, kwargs = self.density.args, self.density.kwargs

        def step(state, _):
            state = self.kernel.sample(state, args, kwargs)
            return state, (state.z, state.num_steps, state.diverging)

        keys = jax.random.split(jax.random.key(seed), chains)
        states = [self.kernel.init(key, warmup, None, args, kwargs) for key in keys]
        stacked = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *states)
        run = jax.pmap(lambda state: jax.lax.scan(step, state, length=warmup + draws)[1])
        self.compiled = self.compiled or run.lower(stacked).compile()
        return stacked

    def sample(self, seed, chains, warmup, draws):
        stacked = self.prepare(seed, chains, warmup, draws)
        began = time.perf_counter()
        result = jax.block_until_ready(self.compiled(stacked))
        seconds = time.perf_counter() - began
        z, steps, diverging = jax.tree.map(lambda a: np.asarray(a)[:, warmup:], result)
        flat = np.hstack([z[site].reshape(chains * draws, -1) for site in self.density.sites])
        values = self.density.constrain(flat, self.sites)
        kept = {site: v.reshape(chains, draws, *v.shape[1:]) for site, v in values.items()}
        return PeerRun(seconds, kept, steps.mean(), int(diverging.sum()))


def measure(name, peers, seeds):
    model, kwargs = suite.load(name)
    density = pb.lower(model, **kwargs)
    sites = list(SITES.get(name, density.sites))
    samplers = {"Pullback": Pullback(density, sites), "NumPyro": NumPyro(density, sites)}
    if peers and name in SITES:
        samplers |= {"stanli": Stanli(name, kwargs), "nutpie": Nutpie(name, kwargs)}
    length = 150 if name == "logistic" else 500
    runs = {label: [] for label in samplers}
    for seed in range(seeds):
        for label, sampler in list(samplers.items())[:: -1 if seed % 2 else 1]:
            if sum(run["seconds"] for run in runs[label]) < SECONDS:
                run = sampler.sample(seed, CHAINS, length, length)
                facts = {"steps": float(run.steps), "divergences": int(run.divergences)}
                runs[label].append({"seconds": run.seconds, "ess": run.least_ess(), **facts})
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(suite.NAMES))
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="leave out stanli and nutpie")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    jax.config.update("jax_num_cpu_devices", CHAINS)
    jax.config.update("jax_enable_x64", True)
    for name in args.names or suite.SAMPLED:
        runs = measure(name, not args.no_peers, args.seeds)
        (args.out / f"{name}.sampling.json").write_text(json.dumps(runs))
        rates = {k: np.median([r["ess"] / r["seconds"] for r in own]) for k, own in runs.items()}
        print(name, ", ".join(f"{k} {rate:,.1f}" for k, rate in rates.items()), flush=True)


if __name__ == "__main__":
    main()
