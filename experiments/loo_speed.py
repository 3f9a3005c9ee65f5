"""Microseconds for each row of `loo`, log likelihood included, beside ArviZ's PSIS alone.

    python experiments/loo_speed.py --rows 30000 300000

The model is a logistic regression with five predictors, and has 4,000 draws. ArviZ is handed the
log likelihood of the first 2,000 rows, ready made, and its time for a row is the same at any size.
The two take turns. The memory is NumPy's peak during one more `loo`.
"""

import argparse
import time
import tracemalloc

import numpy as np
import numpyro.distributions as dist
from arviz_stats.base import array_stats
from numpyro import sample
from scipy.special import expit, logsumexp

import pullback as pb

COMPARED = 2000


def logistic(x, y):
    sample("y", dist.Bernoulli(logits=x @ sample("b", dist.Normal().expand([5]))), obs=y)


def measure(rows, rounds):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    y = rng.binomial(1, expit(x[:, 0]))
    posterior = pb.sample(pb.lower(logistic, x, y), progress=False)
    (terms,) = posterior.log_likelihood(x[:COMPARED], y[:COMPARED]).values()
    terms, times = np.ascontiguousarray(terms.reshape(-1, COMPARED).T), []

    def loo():
        posterior.fitted.memo.clear()
        return posterior.loo(progress=False)

    for _ in range(rounds):
        began, ours = time.perf_counter(), loo()
        middle, (weights, k) = time.perf_counter(), array_stats.psislw(terms)
        times.append([(middle - began) / rows, (time.perf_counter() - middle) / COMPARED])
    tracemalloc.start()
    loo()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gaps = k - ours.pareto_k[:COMPARED], logsumexp(weights + terms, 1) - ours.pointwise[:COMPARED]
    own, theirs = (
        f"{np.median(t):.1f} ({t.min():.1f} – {t.max():.1f})" for t in 1e6 * np.array(times).T
    )
    ratio = np.median([b / a for a, b in times])
    gap = np.abs(gaps).max()
    print(f"| {rows:,} | {own} | {theirs} | {ratio:.1f} | {peak / 1e6:.0f} | {gap:.0e} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Rows | Pullback, µs | ArviZ, µs | Speed-up | Peak, MB | Largest gap in k or elpd |")
    for rows in args.rows:
        measure(rows, args.rounds)


if __name__ == "__main__":
    main()
