"""The least bulk ESS on each seed, with defaults and two chains of 1,000 + 1,000.

    python experiments/hard_posteriors.py [MODEL ...] [--models FILE.py] [--seeds 10] [--numpyro]

A model is one of the suite's, or one of FILE.py, whose `POSTERIORS` maps a name to posteriordb's
name and a NumPyro function. Its arguments are named after the entries of that data set. A model
gets its seeds, or as many as begin within `--seconds` of CPU time. The CPU time of a run covers
all of `pb.sample` on a fresh density, and for NumPyro leaves compilation out. `z` is the largest
distance of a mean from that of posteriordb's reference draws, in standard errors.
"""

import argparse
import inspect
import re
import runpy
import time
import warnings

import jax
import numpy as np
import suite
from reparameterization import fresh
from suite_sampling import NumPyro

import pullback as pb
from pullback.bayes.posterior.draws import Scalars


def lowered(name, posteriors):
    if name not in posteriors:
        model, kwargs = suite.load(name)
        return pb.lower(model, **kwargs)
    source, model = posteriors[name]
    raw = suite._read(f"data/data/{source.partition('-')[0]}")
    data = {key: np.array(v) if isinstance(v, list) else v for key, v in raw.items()}
    return pb.lower(model, **{key: data[key] for key in inspect.signature(model).parameters})


def reference(source):
    """The summary of posteriordb's draws, with indices from 0, or None if it has none."""
    try:
        chains = suite._read(f"reference_posteriors/draws/draws/{source}")
    except FileNotFoundError:
        return None
    draws = {
        re.sub(r"\d+(?=[,\]])", lambda i: str(int(i[0]) - 1), key): np.array(
            [c[key] for c in chains]
        )
        for key in chains[0]
    }
    return Scalars(draws).summary(0.9)


def measure(sample, seeds, seconds):
    """For each seed, the summary and the CPU time."""
    runs = []
    while len(runs) < seeds and sum(cpu for _, cpu in runs) < seconds:
        began = time.process_time()
        draws = sample(len(runs))
        cpu = time.process_time() - began
        runs.append((Scalars(draws).summary(0.9), cpu))
    return runs


def report(label, runs, exact):
    ess, cpu = np.array([(table.ess_bulk.min(), cpu) for table, cpu in runs]).T
    line = (
        f"{label:28} seeds {len(runs):2}  ESS least {ess.min():5.0f} median {np.median(ess):5.0f}"
    )
    line += f"  CPU s {np.median(cpu):5.2f}  ESS per CPU s {np.median(ess / cpu):6.0f}"
    if exact is not None:
        gaps = [
            (t["mean"] - exact["mean"]) / np.hypot(t.mcse_mean, exact.mcse_mean) for t, _ in runs
        ]
        line += f"  z {max(gap.abs().max() for gap in gaps):.1f}"
    print(line, flush=True)


def compare(name, density, exact, args):
    sites = list(density.sites)

    def ours(seed):
        return pb.sample(fresh(density), 2, seed=seed, sites=sites, progress=False).draws

    report(name, measure(ours, args.seeds, args.seconds), exact)
    if args.numpyro:
        peer = NumPyro(density, sites)
        peer.prepare(0, 2, 1000, 1000)
        runs = measure(
            lambda seed: peer.sample(seed, 2, 1000, 1000).draws, args.seeds, args.seconds
        )
        report(f"{name}, NumPyro", runs, exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--models", metavar="FILE.py")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=np.inf)
    parser.add_argument("--numpyro", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    posteriors = runpy.run_path(args.models)["POSTERIORS"] if args.models else {}
    pb.sample(lowered("eight_schools", {}), progress=False)  # loads the sampler
    for name in args.names or list(posteriors) or suite.SAMPLED:
        exact = reference(posteriors[name][0]) if name in posteriors else None
        compare(name, lowered(name, posteriors), exact, args)


if __name__ == "__main__":
    main()
