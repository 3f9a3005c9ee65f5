"""One gradient of a model whose discrete sites Pullback sums out, beside the sum written by hand.

    python experiments/discrete_sites.py

Both run as compiled programs on one core, in alternating rounds, at the same 16 points.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import logsumexp
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan

import pullback as pb

VISITS = np.random.default_rng(0).integers(4, size=200)
SIGHTINGS = VISITS * np.random.default_rng(1).integers(2, size=200)
RETURNS = np.random.default_rng(0).normal(size=200) * np.repeat([0.4, 2, 0.4, 2], 50)
POINTS = np.random.default_rng(0).normal(size=2000) + np.tile([-3.0, 0, 3, 6], 500)


def occupancy(by_hand):
    present, seen = sample("present", dist.Beta(1, 1)), sample("seen", dist.Beta(1, 1))

    def sightings(z):
        return dist.Binomial(4, 1e-6 + 0.999 * z * seen)

    if by_hand:
        absent = jnp.log1p(-present) + sightings(0).log_prob(SIGHTINGS)
        return factor(
            "y", jnp.logaddexp(absent, jnp.log(present) + sightings(1).log_prob(SIGHTINGS))
        )
    with plate("pond", len(SIGHTINGS)):
        return sample("y", sightings(sample("z", dist.Bernoulli(present))), obs=SIGHTINGS)


def regimes(by_hand, returns=RETURNS):
    moves = sample("moves", dist.Dirichlet(np.ones(2)).expand([2]).to_event(1))
    sd = sample("sd", dist.LogNormal(np.array([-1.0, 1]), 0.5).to_event(1))

    def step(regime, value):
        regime = sample("regime", dist.Categorical(moves[regime]))
        sample("y", dist.Normal(0, sd[regime]), obs=value)
        return regime, None

    if not by_hand:
        return scan(step, 0, jnp.asarray(returns))
    log_moves, emitted = jnp.log(moves), dist.Normal(0, sd).log_prob(returns[:, None])

    def forward(alpha, log_emit):
        return logsumexp(alpha[:, None] + log_moves, 0) + log_emit, None

    return factor("y", logsumexp(jax.lax.scan(forward, log_moves[0] + emitted[0], emitted[1:])[0]))


def mixture(by_hand):
    weights = sample("weights", dist.Dirichlet(np.ones(4)))
    means, sd = sample("means", dist.Normal(0, 5).expand([4])), sample("sd", dist.LogNormal())
    if by_hand:
        each = jnp.log(weights) + dist.Normal(means, sd).log_prob(POINTS[:, None])
        return factor("y", logsumexp(each, 1))
    with plate("point", len(POINTS)):
        return sample(
            "y", dist.Normal(means[sample("z", dist.Categorical(weights))], sd), obs=POINTS
        )


def long_regimes(by_hand):
    return regimes(by_hand, np.random.default_rng(0).normal(size=20_000))


def main():
    print("| Model | Summed out by Pullback, µs | By hand, µs | Ratio |\n|---|---|---|---|")
    for model in (occupancy, mixture, regimes, long_regimes):
        densities = {by_hand: pb.lower(model, by_hand) for by_hand in (False, True)}
        points = np.random.default_rng(0).uniform(-1, 1, (16, densities[True].size))
        machines = {by_hand: density.native() for by_hand, density in densities.items()}
        for ours, theirs in zip(*(m.run_rows(points) for m in machines.values()), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
        ours, theirs = pb.time_contenders(
            {str(key): lambda n, m=m, xs=points: m.run_rows(xs, n) for key, m in machines.items()}
        ).values()
        cells = [f"{1e6 * each.median:.3g} ± {each.spread:.0%}" for each in (ours, theirs)]
        print(f"| {model.__name__} | {' | '.join(cells)} | {ours.median / theirs.median:.2f} |")


if __name__ == "__main__":
    main()
