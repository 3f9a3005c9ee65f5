"""How often `check()` catches a plainly wrong model, and how often it cries wolf on a right one.

    python experiments/check_power.py --seeds 10
    python experiments/check_power.py --seeds 1 --show --only censored

Most cases have 200 simulated rows. Each fit has 2 chains of 300 + 500. The sampler's own warnings
are counted apart, since they are about the draws and such short chains earn some.
"""

import argparse
import warnings
from collections import Counter

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.control_flow import scan
from scipy.signal import lfilter
from scipy.special import expit

import pullback as pb

ROWS, GROUPS = 200, 20
SAMPLER = {"chains": 2, "warmup": 300, "draws": 500, "progress": False}


def normal(name, sd=2.0, shape=()):
    return numpyro.sample(name, dist.Normal(0, sd).expand(shape))


def scale(name):
    return numpyro.sample(name, dist.HalfNormal(1))


def hierarchical(x, g, y):
    effects = scale("tau") * normal("z", 1, [GROUPS])
    mean = normal("a") + normal("b") * x + effects[g]
    numpyro.sample("y", dist.Normal(mean, scale("sigma")), obs=y)


def effect_for_each_row(x, y):
    rate = jnp.exp(normal("a") + normal("b") * x + scale("tau") * normal("z", 1, [len(x)]))
    numpyro.sample("y", dist.Poisson(rate), obs=y)


def item_response(answers):
    people, items = answers.shape
    slope = numpyro.sample("slope", dist.LogNormal(0, 0.5).expand([items]))
    logits = slope * (normal("ability", 1, [people, 1]) - normal("difficulty", 1, [items]))
    numpyro.sample("answers", dist.Bernoulli(logits=logits), obs=answers)


def one_factor(scores):
    people, tests = scores.shape
    loadings = numpyro.sample("loadings", dist.LogNormal(0, 0.5).expand([tests]))
    mean = normal("factor", 1, [people, 1]) * loadings
    numpyro.sample("scores", dist.Normal(mean, scale("sigma")), obs=scores)


def mixture(y):
    means = numpyro.sample("means", dist.Normal(np.array([-2.0, 2.0]), 1))
    share, sigma = numpyro.sample("share", dist.Beta(2, 2)), scale("sigma")
    with numpyro.plate("row", len(y)):
        component = numpyro.sample("component", dist.Bernoulli(share))
        numpyro.sample("y", dist.Normal(means[component], sigma), obs=y)


def autoregression(y):
    memory, sigma = normal("memory", 0.5), scale("sigma")

    def step(last, now):
        return numpyro.sample("y", dist.Normal(memory * last, sigma), obs=now), None

    scan(step, 0.0, y)


def lifetimes(x, time, ended):
    law = dist.Exponential(jnp.exp(normal("a") + normal("b") * x))
    numpyro.sample("time", law.mask(ended), obs=time)
    numpyro.factor("censored", jnp.where(ended, 0, -law.rate * time))


def tobit(x, y):
    law = dist.Normal(normal("a") + normal("b") * x, scale("sigma"))
    numpyro.sample("y", dist.LeftCensoredDistribution(law, y <= 0.5), obs=y)


def cases(rng):
    """The right models and the wrong ones by name, each a function from a seed to its fit."""
    (x, z, noise), g = rng.normal(size=(3, ROWS)), np.arange(ROWS) % GROUPS
    line, effects = 1 + 0.5 * x, rng.normal(0, 0.5, GROUPS)[g]
    stop, w = rng.uniform(1, 8, ROWS), rng.integers(1, 4, ROWS)

    def formula(text, y, family="gaussian", priors=None, rows=slice(None), **columns):
        table = pd.DataFrame({"y": 1.0 * y, "x": x, "z": z, "g": g, "w": w, **columns}).iloc[rows]
        return lambda seed: pb.fit(text, table, family, seed, priors=priors, **SAMPLER)

    def own(model, *args):
        return lambda seed: pb.sample(pb.lower(model, *args), seed=seed, **SAMPLER)

    def survival(life):
        return formula("Surv(y, dead) ~ x", np.minimum(life, stop), "weibull", dead=life <= stop)

    def truncated(y):
        return formula("y | trunc(lb=0.5) ~ x", y, rows=y > 0.5)

    def tabulated(y):
        table = pd.DataFrame({"y": y, "arm": g % 2}).value_counts().sort_index().reset_index()
        return lambda seed: pb.fit("y | weights(count) ~ arm", table, "poisson", seed, **SAMPLER)

    def ranks(eta):
        return formula(
            "y ~ x", np.digitize(eta + rng.logistic(size=ROWS), [0, 1.5, 3]), "cumulative"
        )

    def coin(eta):
        return rng.random(np.shape(eta)) < expit(eta)

    def counts(eta, shape=1e9):
        return rng.poisson(np.exp(eta) * rng.gamma(shape, 1 / shape, ROWS))

    ability, series = rng.normal(size=(80, 1)), lfilter([1], [1, -0.6], noise)
    answers = coin(rng.lognormal(0, 0.3, 8) * (ability - rng.normal(size=8)))
    scores = ability * rng.lognormal(0, 0.3, 4) + 0.7 * rng.normal(size=(80, 4))
    life, skewed = np.exp(line) * rng.exponential(size=ROWS), rng.lognormal(0, 1, ROWS)
    shares = rng.beta(8 * expit(line), 8 * expit(-line))
    choice = np.argmax(np.c_[0 * x, x, -z] + rng.gumbel(size=(ROWS, 3)), axis=1)
    mixed = "y ~ x + (1 | g)"
    right = {
        "gaussian, sorted by y": formula("y ~ x + z", line + noise, rows=np.argsort(line + noise)),
        "random intercepts": formula(mixed, line + effects + noise),
        "random slopes": formula("y ~ x + (x | g)", line + effects + effects[::-1] * x + noise),
        "bernoulli in groups": formula(mixed, coin(line + effects), "bernoulli"),
        "rare events": formula("y ~ x + z", coin(line - 4), "bernoulli"),
        "poisson in groups": formula(mixed, counts(line + effects), "poisson"),
        "negative binomial": formula("y ~ x", counts(line, 2), "negative_binomial"),
        "zero-inflated": formula("y ~ x", counts(line) * coin(1 + 0 * x), "zero_inflated_poisson"),
        "binomial": formula(
            "y | trials(n) ~ x", rng.binomial(5 * w, expit(line)), "binomial", n=5 * w
        ),
        "student": formula("y ~ x", line + rng.standard_t(3, ROWS), "student"),
        "lognormal": formula("y ~ x", np.exp(line) * skewed, "lognormal"),
        "beta": formula("y ~ x", np.clip(shares, 1e-9, 1 - 1e-9), "beta"),
        "ordinal": ranks(line + x),
        "categorical": formula("y ~ x + z", choice, "categorical"),
        "a smooth": formula("y ~ s(x)", np.sin(2 * x) + 0.5 * noise),
        "a model of the spread": formula("y ~ x; sigma ~ x", line + noise * np.exp(0.5 * x)),
        "autoregressive errors": formula("y ~ x + ar(t)", line + series, t=np.arange(ROWS)),
        "two responses": formula("mvbind(y, v) ~ x", line + noise, v=50 * (noise + z)),
        "a tight prior": formula("y ~ x", line + noise, priors={"x": "normal(0.5, 0.02)"}),
        "censored": survival(np.exp(line) * rng.weibull(1.5, ROWS)),
        "truncated": truncated(line + noise),
        "weighted": formula("y | weights(w) ~ x", counts(line), "poisson"),
        "a table of counts": tabulated(counts(1 + 0.5 * (g % 2))),
        "own: hierarchical": own(hierarchical, x, g, line + effects + noise),
        "own: an effect for each row": own(effect_for_each_row, x, counts(line + 0.5 * noise)),
        "own: item response": own(item_response, answers),
        "own: factor analysis": own(one_factor, scores),
        "own: mixture": own(mixture, noise + 4 * coin(0 * x) - 2),
        "own: autoregression": own(autoregression, series),
        "own: censored by a factor": own(lifetimes, x, np.minimum(life, stop), life <= stop),
        "own: censored tobit": own(tobit, x, np.maximum(line + noise, 0.5)),
    }
    humps = np.where(coin(0 * x), rng.normal(1, 0.1, ROWS), rng.normal(4, 0.3, ROWS))
    panel = lfilter([1], [1, -0.8], noise.reshape(-1, 5), axis=0).ravel()
    wrong = {
        "overdispersed": formula(mixed, counts(line + effects, 2), "poisson"),
        "underdispersed": formula("y ~ x", rng.binomial(8, expit(line)), "poisson"),
        "20% extra zeros": formula("y ~ x", counts(line + 1) * coin(1.4 + 0 * x), "poisson"),
        "overdispersed binomial": formula(
            "y | trials(20) ~ x", rng.binomial(20, shares), "binomial"
        ),
        "an outlier of 7 sd": formula(mixed, line + effects + np.r_[7, noise[1:]]),
        "heavy tails": formula("y ~ x", line + rng.standard_t(2, ROWS)),
        "skewed noise": formula("y ~ x", line + skewed),
        "two humps": formula("y ~ x", line + humps),
        "a tight, wrong prior": formula("y ~ x", line + noise, priors={"x": "normal(0, 0.02)"}),
        "a missing square": formula(mixed, line + effects + 0.7 * x**2 + noise),
        "a U in a second predictor": formula("y ~ x + z", 4 * line + 0.7 * z**2 + noise),
        "a U in a logistic model": formula("y ~ x", coin(1.5 * x**2 - 1.5), "bernoulli"),
        "a U in an ordinal model": ranks(2 * x**2),
        "a missing interaction": formula("y ~ x + z", line + x * z + noise),
        "missing random slopes": formula(mixed, line + effects + 2 * effects[::-1] * x + noise),
        "spread that grows": formula("y ~ x + z", line + noise * np.exp(0.6 * z)),
        "spread by group": formula(mixed, line + effects + noise * np.where(g % 2, 3, 1)),
        "autocorrelation": formula("y ~ x", line + series),
        "autocorrelation in a panel": formula(mixed, line + panel, g=np.arange(ROWS) % 5),
        "censored, two humps": survival(humps),
        "censored, with a U": survival(np.exp(0.7 * x**2) * rng.weibull(2, ROWS)),
        "censoring ignored": formula("y ~ x", np.minimum(line + noise, 1.3)),
        "truncated, with a U": truncated(1 + x**2 + 0.7 * noise),
        "weighted, overdispersed": formula("y | weights(w) ~ x", counts(line, 1), "poisson"),
        "an overdispersed table": tabulated(counts(1 + 0.5 * (g % 2), 1)),
        "own: a missing square": own(hierarchical, x, g, line + effects + 0.7 * x**2 + noise),
        "own: a second lag": own(autoregression, lfilter([1], [1, -1.2, 0.7], 0.5 * noise)),
        "own: censored, rising hazard": own(
            lifetimes, x, np.minimum(life**0.3, stop), life**0.3 <= stop
        ),
    }
    return {"right": right, "wrong": wrong}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", default="", help="cases whose name has this in it")
    parser.add_argument("--show", action="store_true", help="print each headline and problem")
    args, found = parser.parse_args(), {}
    warnings.simplefilter("ignore", pb.SamplingWarning)
    for seed in range(args.first, args.first + args.seeds):
        for truth, each in cases(np.random.default_rng(seed)).items():
            for name in (name for name in each if args.only in name):
                check = each[name](seed).check(seed=seed, progress=False)
                status = check.to_frame()["status"]
                counts = found.setdefault((truth, name), Counter())
                counts["fits"] += 1
                counts["problem"] += (status.drop("sampler") == "problem").any()
                counts["sampler"] += status["sampler"] == "problem"
                counts["incomplete"] += bool(check.unjudged)
                if args.show:
                    print(seed, truth, name, "|", repr(check).splitlines()[0], flush=True)
                    print("".join(f"    {text}\n" for text in check.problems), end="")
    table = pd.DataFrame(list(found.values()), pd.MultiIndex.from_tuples(found))
    print(table.to_string(), table.groupby(level=0).sum().to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
