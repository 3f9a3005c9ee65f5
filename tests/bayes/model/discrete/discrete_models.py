"""Models with discrete latent sites, small enough to sum by brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.ops.indexing import Vindex

MODELS = {}


def case(**counts):
    """Each discrete site's number of values, from 0 up."""

    def register(model):
        MODELS[model.__name__] = model, counts
        return model

    return register


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def labels(count, *shape):
    return np.random.default_rng(1).integers(count, size=shape)


def real(name, *shape):
    return sample(name, dist.Normal().expand(shape).to_event())


def simplex(name, *shape):
    return sample(name, dist.Dirichlet(np.ones(shape)).to_event(len(shape) - 1))


@case(z=3)
def mixture():
    weights, means = simplex("weights", 3), real("means", 3)
    with plate("rows", 4):
        z = sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(deterministic("mean", means[z])), obs=noise(4))


@case(z=2)
def multivariate_mixture():
    scales = jnp.exp(real("log_scale", 2))[:, None, None] * (np.eye(5) + 0.3)
    means = real("means", 2, 5)
    with plate("rows", 3):
        z = sample("z", dist.Bernoulli(0.3))
        sample("y", dist.MultivariateNormal(means[z], scales[z]), obs=noise(3, 5))


@case(z=5)
def one_hot_product():
    z = sample("z", dist.Categorical(logits=real("logits", 5)), sample_shape=(3,))
    sample("y", dist.Normal(jax.nn.one_hot(z, 5) @ real("means", 5, 2)), obs=noise(3, 2))


@case(truth=3, careless=2)
def annotators():
    confusion, care = simplex("confusion", 2, 3, 3), sample("care", dist.Beta(2, 2).expand([2]))
    with plate("items", 2, dim=-2):
        truth = sample("truth", dist.Categorical(np.array([0.2, 0.3, 0.5])))
        with plate("ratings", 3):
            who = np.array([0, 0, 1])
            careless = sample("careless", dist.Bernoulli(1 - care[who]))
            probs = jnp.where(careless[..., None], 1 / 3, Vindex(confusion)[who, truth, :])
            sample("y", dist.Categorical(probs), obs=labels(3, 2, 3))


@case(group=2, member=3)
def hierarchy_by_index():
    group = sample("group", dist.Bernoulli(0.4).expand([2]))
    member = sample("member", dist.Categorical(simplex("p", 2, 3)[group[np.array([0, 1, 1, 0])]]))
    sample("y", dist.Normal(real("b") * member), obs=noise(4))


@case(z=2)
def continuous_sites_below():
    with plate("rows", 3):
        z = sample("z", dist.Bernoulli(0.3))
        with handlers.reparam(config={"effect": LocScaleReparam(0)}):
            effect = sample("effect", dist.Normal(z, 1 + z))
        bounded = sample("bounded", dist.Uniform(0, 1.0 + z))
        sample("y", dist.Normal(effect + bounded + sample("b", dist.Normal(z))), obs=noise(3))


@case(z=2)
def impossible_states():
    rate, seen = sample("rate", dist.LogNormal()), sample("seen", dist.Beta(2, 2))
    with plate("ponds", 4):
        z = sample("z", dist.Bernoulli(sample("present", dist.Beta(2, 2))))
        sample("y", dist.Binomial(4, z * seen), obs=np.array([0, 2, 0, 4]))
        sample(
            "calls", dist.Poisson(z * rate * seen, validate_args=False), obs=np.array([0, 1, 0, 0])
        )


@case(present=4, caught=4)
def computed_supports():
    p = sample("p", dist.Beta(2, 2))
    present = sample("present", dist.Binomial(jnp.array([1, 3]), p))
    caught = sample("caught", dist.Binomial(present, 0.6))
    sample("y", dist.Normal(caught), obs=np.array([0.5, 2.0]))


@case(counts=3)
def multinomial():
    counts = sample("counts", dist.Multinomial(2, simplex("p", 3)))
    sample("y", dist.Normal(counts), obs=noise(3))


@case(switch=7)
def change_point():
    switch, means = sample("switch", dist.DiscreteUniform(0, 6)), real("means", 2)
    sample("y", dist.Normal(jnp.where(np.arange(6) < switch, *means)), obs=noise(6))


@case(included=2)
def mixed_across_the_plate():
    with plate("columns", 5):
        slopes = sample("included", dist.Bernoulli(0.3)) * sample("slopes", dist.Normal())
    sample("y", dist.Normal(noise(6, 5) @ slopes), obs=noise(6))


@case(z=2)
def neighbours_in_a_ring():
    with plate("rows", 9):
        z = sample("z", dist.Bernoulli(0.3))
        sample("y", dist.Normal(z - 0.5 * jnp.roll(z, 1)), obs=noise(9))
    factor("coupling", 0.7 * real("strength") * jnp.sum(z == jnp.roll(z, 2)))


@case(z=2)
def sorted_across_the_plate():
    z = sample("z", dist.Bernoulli(logits=real("b")).expand([4]))
    sample("y", dist.Normal(jnp.cumsum(z) + z[z[0] + 1] + jnp.sort(z)), obs=noise(4))


@case(x_unobserved=2, a=2)
def imputation():
    b, known = real("b", 2), np.array([True, False, True, False])
    with plate("rows", 4):
        x = sample("x", dist.Bernoulli(logits=b[0]), obs=labels(2, 4), obs_mask=known)
        a = sample("a", dist.Bernoulli(logits=b[1]).mask(False))
        prior = dist.Bernoulli(logits=b[1]).log_prob(a)
        factor("a_known", jnp.where(~known & (a != labels(2, 4)), -np.inf, prior))
        sample("y", dist.Normal(b[0] * x + b[1] * a), obs=noise(4))


@case(z=2)
def in_a_branch():
    b, z = real("b"), sample("z", dist.Bernoulli(0.4))

    def branch(mean):
        return lambda _: sample("y", dist.Normal(mean), obs=jnp.array(0.3))

    cond(z == 1, branch(b), branch(-2 * b), None)


@case(z0=2, z1=3, z2=2)
def python_loop():
    b, z = real("b"), 0
    for t, count in enumerate([2, 3, 2]):
        z = sample(f"z{t}", dist.Categorical(logits=b * z * np.arange(count)))
        with handlers.scale(scale=2.0):
            sample(f"y{t}", dist.Normal(z), obs=noise(3)[t])


@case(first=3, z=3)
def chain():
    moves, means = simplex("moves", 3, 3), real("means", 3)

    def step(z, y):
        z = sample("z", dist.Categorical(moves[z]))
        sample("y", dist.Normal(deterministic("mean", means[z])), obs=y)
        return z, None

    last, _ = scan(step, sample("first", dist.Categorical(np.ones(3) / 3)), noise(6))
    sample("after", dist.Normal(last), obs=1.0)


@case(z=2)
def ragged_chains():
    moves, means, lengths = simplex("moves", 2, 2), real("means", 2, 2), np.array([7, 6])

    def step(carry, y):
        z, t = carry
        with plate("sequences", 2, dim=-2), handlers.mask(mask=(t < lengths)[:, None]):
            new = sample("z", dist.Categorical(moves[z]))
            with plate("channels", 2):
                sample("y", dist.Normal(means[new.squeeze(-1)]), obs=y)
        return (jnp.where((t < lengths)[:, None], new, z), t + 1), None

    scan(step, (jnp.zeros((2, 1), int), 0), noise(7, 2, 2))


@case(w=2, z=2)
def factorial_chain():
    w_moves, z_moves, b = simplex("w_moves", 2, 2), simplex("z_moves", 2, 2, 2), real("b")

    def step(carry, y):
        w = sample("w", dist.Categorical(w_moves[carry[0]]))
        z = sample("z", dist.Categorical(Vindex(z_moves)[w, carry[1]]))
        sample("y", dist.Normal(b * w - z), obs=y)
        return (w, z), None

    scan(step, (0, 0), noise(7))


@case(z=2)
def second_order_chain_in_reverse():
    moves, b = simplex("moves", 2, 2, 2), real("b")

    def step(carry, y):
        z = sample("z", dist.Categorical(Vindex(moves)[carry]))
        sample("y", dist.Normal(b * z + sample("shock", dist.Normal())), obs=y)
        return (carry[1], z), None

    scan(step, (0, 1), noise(9), reverse=True, history=2)


@case(alive=2)
def capture_recapture():
    history = np.array([[1, 0, 1, 0, 0, 1, 0, 0], [0, 1, 1, 0, 0, 0, 0, 0]])
    rate = sample("rate", dist.LogNormal())

    def step(carry, y):
        marked, alive = carry
        survival = sample("survival", dist.Beta(2, 2))
        with plate("animals", 2), handlers.mask(mask=marked):
            alive = sample("alive", dist.Bernoulli(marked * survival * alive + (1 - marked)))
            sample("y", dist.Poisson(rate * alive, validate_args=False), obs=y)
        return (marked | y.astype(bool), alive), None

    scan(step, (history[:, 0].astype(bool), jnp.ones(2, int)), history[:, 1:].T)


@case(kind=2, z=2)
def mixture_of_chains():
    kind, logits = sample("kind", dist.Bernoulli(0.4)), real("logits", 2, 2)

    def step(z, row):
        z = sample("z", dist.Bernoulli(logits=logits[kind, z] * row[0]))
        sample("y", dist.Normal(z), obs=row[1])
        return z, None

    scan(step, 0, noise(8, 2))


@case(z=2)
def mixture_of_recursions():
    z, rates = sample("z", dist.Bernoulli(0.4).expand([3])), real("rates", 2)

    def step(level, y):
        sample("y", dist.Normal(level), obs=y)
        return jnp.tanh(rates[z] * level + y), None

    scan(step, jnp.zeros(3), noise(5, 3))
