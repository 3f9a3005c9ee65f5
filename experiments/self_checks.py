"""What a fit's checks of itself cost, as a share of the fit.

    python experiments/self_checks.py [MODEL ...] [--rounds 5]

Each round lowers the model anew and samples it with the defaults. The checks' CPU time is taken on
the thread that runs them, and set against the CPU time of the whole fit, lowering included. The
comparison with NumPyro is timed by itself, since only long runs make it.
"""

import argparse
import time
import warnings
from unittest import mock

import numpy as np
import suite

import pullback as pb
from pullback.bayes.verify.by_numpyro import compare_with_numpyro
from pullback.bayes.verify.plain import PlainCheck

MODELS = ["radon", "eight_schools", "arK", "garch11", "wells", "diamonds", "irt_2pl", "volatility"]


def counted(method, seconds):
    def timed(*args):
        began = time.thread_time()
        method(*args)
        seconds.append(time.thread_time() - began)

    return mock.patch.object(PlainCheck, method.__name__, timed)


def fit(name, seed):
    """The density, the fit's CPU seconds, and those of its check."""
    model, kwargs = suite.load(name)
    began, seconds = time.process_time(), []
    with counted(PlainCheck.at_start, seconds), counted(PlainCheck.at_draws, seconds):
        density = pb.lower(model, **kwargs)
        pb.sample(density, seed=seed, progress=False)
    return density, time.process_time() - began, sum(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fit("eight_schools", 0)  # loads the interpreter and the sampler
    print("| Model | Fit, s | Plain check, ms | Share | Range | NumPyro's density, s |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        densities, *seconds = zip(*(fit(name, seed) for seed in range(options.rounds)), strict=True)
        whole, check = np.array(seconds)
        began = time.process_time()
        compare_with_numpyro(densities[0], np.full((8, densities[0].size), 0.1))
        share = check / whole
        print(
            f"| {name} | {np.median(whole):.2f} | {1e3 * np.median(check):.0f} | "
            f"{np.median(share):.1%} | {share.min():.1%} – {share.max():.1%} | "
            f"{time.process_time() - began:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
