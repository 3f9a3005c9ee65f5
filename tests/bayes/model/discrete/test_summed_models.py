"""Models too large for brute force, what is refused, and the rest of a user's job."""

import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy.special import expit, logsumexp, softmax
from scipy.stats import binom, norm

import pullback as pb
from pullback.bayes.model.discrete import tables

from ....reference import assert_agrees, assert_close, cells, points, unknown_sine
from .discrete_models import labels, noise, real

SIGHTINGS = labels(5, 60) * (noise(60) > 0)
ONE = np.ones(1, int)


def occupancy(y=SIGHTINGS):
    present, seen = sample("present", dist.Beta(1, 1)), sample("seen", dist.Beta(1, 1))
    with plate("ponds", len(y)):
        z = sample("z", dist.Bernoulli(present))
        sample("y", dist.Binomial(4, z * seen), obs=y)
    deterministic("occupied", z.sum())


def hidden_markov(y, lengths, states):
    """`y` is (steps, sequences)."""
    logits, means = real("logits", states, states), real("means", states)

    def step(carry, y):
        z, t = carry
        with plate("sequences", len(lengths)), handlers.mask(mask=t < lengths):
            z = sample("z", dist.Categorical(logits=logits[z]))
            sample("y", dist.Normal(means[z]), obs=y)
        return (z, t + 1), None

    scan(step, (jnp.zeros(len(lengths), jnp.int32), 0), y)


def forward(x, y, states):
    """The log likelihood of one sequence, in which a NaN is left out."""
    moves, means = softmax(x[:-states].reshape(states, -1), axis=1), x[-states:]
    belief, total = np.eye(states)[0], 0.0
    for value in y:
        belief = belief @ moves * (1.0 if np.isnan(value) else norm.pdf(value, means))
        total, belief = total + np.log(belief.sum()), belief / belief.sum()
    return total


@pytest.mark.parametrize("states", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_padded_sequences_agree_with_the_forward_algorithm(states):
    lengths = np.array([60, 45, 33, 9, 1, 0])
    y = np.where(np.arange(60)[:, None] < lengths, noise(60, 6), np.nan)
    density = pb.lower(hidden_markov, y, lengths, states)

    def exact(x):
        padding = np.isnan(y).sum() * np.log(states)  # a masked site has weight 1 at each value
        each = [forward(x, y[:length, i], states) for i, length in enumerate(lengths)]
        return norm.logpdf(x).sum() + sum(each) + padding

    x, direction = points(density, 2, radius=1.0)
    value, gradient = density.native().run(x)
    assert_close(value, exact(x))
    slope = (exact(x + 1e-5 * direction) - exact(x - 1e-5 * direction)) / 2e-5
    assert_close(gradient @ direction, slope, 1e-7)


def test_a_chain_takes_work_in_step_with_its_length_and_no_more_code():
    short, long = (pb.lower(hidden_markov, noise(n, 1), np.array([n]), 3) for n in (100, 400))
    assert cells(long) < 4.1 * cells(short)
    assert len(long.program.instructions) < 1.1 * len(short.program.instructions)


def keyboard(keys, states=5):
    """`keys` is (steps, sequences, keys), and the last two states choose the next."""
    logits, pressed = real("logits", states, states, states), real("pressed", states, keys.shape[2])

    def step(past, y):
        z = sample("z", dist.Categorical(logits=logits[past]))
        sample("y", dist.Bernoulli(logits=pressed[z]), obs=y)
        return (past[1], z), None

    scan(step, (jnp.zeros(keys.shape[1], int),) * 2, keys)


def test_equal_factors_share_a_table(monkeypatch):
    monkeypatch.setattr(tables, "LARGE", 0)
    keys = labels(2, 9, 4, 3)
    density = pb.lower(keyboard, keys)
    assert density.source.marginal._tables.aval(("table", "y")).size == 5 * 3 * 2

    def exact(x):
        logits, pressed = density.source.traced.split(x).values()
        beliefs = np.tile(np.eye(25)[0].reshape(5, 5), (4, 1, 1))
        for y in keys:
            emitted = binom.pmf(y[:, None], 1, expit(pressed)).prod(2)
            beliefs = np.einsum("nab,abc,nc->nbc", beliefs, softmax(logits, 2), emitted)
        return norm.logpdf(x).sum() + np.log(beliefs.sum((1, 2))).sum()

    x, direction = points(density, 2, radius=1.0)
    value, gradient = density.value_and_grad(x)
    assert_close(value, exact(x))
    slope = (exact(x + 1e-5 * direction) - exact(x - 1e-5 * direction)) / 2e-5
    assert_close(gradient @ direction, slope, 1e-7)


def test_an_index_that_some_state_takes_out_of_range_is_clamped_with_a_warning():
    def model(index):
        sample("y", dist.Normal(real("b", 2)[index(2 * _coin(3))]), obs=noise(3))

    with pytest.warns(UserWarning, match="index 2 is out of range for an axis of size 2 at test_"):
        careless = pb.lower(model, lambda z: z)
    careful = pb.lower(model, lambda z: jnp.minimum(z, 1))
    assert_close(*(np.hstack(each.value_and_grad([0.3, -1.0])) for each in (careless, careful)))


@pytest.mark.slow
def test_pointwise_terms_leave_each_observation_out():
    y = noise(8, 1) * np.array([1, 1, 60, 1, 1, 1, 1, 1])[:, None] ** 0.5
    density = pb.lower(hidden_markov, y, np.array([8]), 2)
    (x,) = xs = points(density, 1)
    without = [forward(x, np.where(np.arange(8) == t, np.nan, y[:, 0]), 2) for t in range(8)]
    terms = density.source.log_likelihood(["y"], density.constrain(xs))["y"]
    assert_close(terms[0, :, 0], forward(x, y[:, 0], 2) - np.array(without))


@pytest.mark.parametrize("large", [0, tables.LARGE])
def test_pointwise_terms_of_repeated_rows_with_impossible_states(large, monkeypatch):
    monkeypatch.setattr(tables, "LARGE", large)
    y = labels(4, 30, 2)

    def model():
        seen = sample("seen", dist.Beta(1, 1))
        present = sample("present", dist.DiscreteUniform(0, 5).expand([30, 1]))
        sample("y", dist.Binomial(present, seen), obs=y)

    terms = pb.lower(model).source.log_likelihood(["y"], {"seen": np.array([0.4])})["y"]
    each = binom.pmf(y, np.arange(6)[:, None, None], 0.4)
    assert_close(terms[0], np.log(each.prod(2).sum(0)[:, None] / each.sum(0)[:, ::-1]))


def test_sites_in_and_after_a_scan_may_share_their_infer_dict():
    def model(infer):
        b = real("b")
        coin = lambda name: sample(name, dist.Bernoulli(logits=b), infer=infer)  # noqa: E731
        last, _ = scan(lambda *_: (coin("z"), None), 0, None, length=2)
        sample("y", dist.Normal(last + coin("w")), obs=0.5)

    shared, plain = (pb.lower(model, infer) for infer in ({"enumerate": "parallel"}, None))
    assert shared.value_and_grad([0.3])[0] == plain.value_and_grad([0.3])[0]


@pytest.fixture(scope="module")
def ponds():
    return pb.lower(occupancy)


def likelihoods(present, seen):
    """Of each pond, absent and present."""
    absent = np.where(SIGHTINGS == 0, np.log1p(-present), -np.inf)
    return np.stack([absent, np.log(present) + binom.logpmf(SIGHTINGS, 4, seen)])


def test_pointwise_terms_of_independent_rows_are_their_marginals(ponds):
    xs = points(ponds)
    terms = ponds.source.log_likelihood(["y"], ponds.constrain(xs))["y"]
    assert_close(terms, [logsumexp(likelihoods(*expit(x)), axis=0) for x in xs])
    assert ponds.facts()["observations"] == len(SIGHTINGS)


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
@pytest.mark.slow
def test_a_posterior_sums_out_for_its_likelihood_and_draws_new_rows_from_the_prior(ponds):
    posterior = pb.sample(ponds, 1, 100, 200, progress=False)
    present, seen, z = (posterior.draws[name][0] for name in ("present", "seen", "z"))
    exact = logsumexp(list(map(likelihoods, present, seen)), axis=1)
    assert_close(posterior.log_likelihood()["y"][0], exact)
    assert_close(posterior.log_likelihood(SIGHTINGS[:7])["y"][0], exact[:, :7])

    assert not posterior.predict()["y"][0][z == 0].any()
    new = posterior.predict(np.full(500, 4))
    assert not new["y"][new["z"] == 0].any() and abs(new["z"].mean() - present.mean()) < 0.01

    table = posterior.probabilities("z")
    assert_close(table.loc["z[3]"].to_numpy(), [1 - z[:, 3].mean(), z[:, 3].mean()])
    with pytest.raises(pb.InputError, match="'seen' is not discrete"):
        posterior.probabilities("seen")


def test_a_model_of_discrete_sites_alone_has_exact_draws():
    density = pb.lower(lambda: sample("y", dist.Normal(_coin()), obs=1.5))
    with pytest.raises(pb.InputError, match=r"density.constrain\(np.zeros\(\(4000, 0"):
        pb.sample(density)
    assert abs(density.constrain(np.zeros((4000, 0)))["z"].mean() - expit(1.0)) < 0.03


@pytest.mark.parametrize("engine", ["native", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.one_in(2)
def test_the_posterior_of_a_discrete_site_is_that_of_quadrature(ponds, engine, tmp_path):
    posterior = pb.sample(ponds, chains=1, draws=3000, engine=engine, progress=False)
    grid = np.arange(0.01, 1, 0.02)
    joint = np.array([likelihoods(present, seen) for present in grid for seen in grid])
    weights = softmax(logsumexp(joint, axis=1).sum(axis=1))
    exact = weights @ softmax(joint, axis=1)[:, 1].sum(axis=1)
    row = posterior.summary().loc["occupied"]
    assert abs(row["mean"] - exact) < 4 * row["mcse_mean"]

    z = posterior.draws["z"]
    assert z.dtype == np.int64 and z[..., SIGHTINGS > 0].all()
    assert np.array_equal(z.sum(axis=-1), posterior.draws["occupied"])
    posterior.save(tmp_path / "saved")
    np.testing.assert_array_equal(pb.load(tmp_path / "saved").draws["z"], z, strict=True)


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_discrete_sites_are_drawn_once_and_only_when_they_are_read(ponds, tmp_path):
    marginal = ponds.source.marginal
    with mock.patch.object(marginal, "complete", wraps=marginal.complete) as complete:
        posterior, saved = (pb.sample(ponds, 2, 50, 50, progress=False) for _ in range(2))
        assert list(posterior.draws) == ponds.source.joint.names("value") and "z" in posterior.draws
        assert posterior.warnings and len(posterior.summary(["seen", "present"])) == 2
        assert not complete.called
        z = posterior.draws["z"]
        assert np.array_equal(posterior.fitted.latent["z"], np.vstack(z))
        assert complete.call_count == 2  # the chains
    saved.save(tmp_path / "saved")
    copies = pb.load(tmp_path / "saved").draws, pickle.loads(pickle.dumps(saved)).draws
    for draws in (*copies, jax.tree.map(np.copy, saved.draws), saved.draws | {}):
        assert type(draws) is dict and np.array_equal(draws["z"], z)


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_draws_follow_from_the_seed_alone(ponds):
    def occupied(density, **options):
        return pb.sample(density, 2, 50, 50, progress=False, **options).draws["occupied"]

    first = occupied(ponds)
    copy = pickle.loads(pickle.dumps(ponds))
    assert np.array_equal(first, occupied(copy, threads=1, sites=["occupied"]))
    assert not np.array_equal(first, occupied(ponds, seed=1))


@pytest.mark.slow
def test_gradcheck_compares_a_chain_with_numpyros_joint_density():
    def model():
        b = real("b")

        def step(z, y):
            z = sample("z", dist.Bernoulli(logits=b * z))
            sample("y", dist.Normal(z), obs=y)
            return z, None

        scan(step, jnp.int32(0), 3 * noise(6), reverse=True)

    check = pb.gradcheck(pb.lower(model))
    assert check.passed and check.comparisons["traced model", "NumPyro"][0].difference < 1e-5


@pytest.mark.slow
def test_a_profile_says_what_its_baseline_is(ponds):
    profile = pb.profile(ponds, seconds=1e-3)  # where XLA meets 0 * inf
    assert profile.passed and "funsor" in str(profile)


def test_the_prior_sums_over_what_continuous_sites_depend_on():
    def model():
        b = sample("b", dist.Normal(3.0 * sample("z", dist.Bernoulli(0.2))))
        sample("y", dist.Normal(b), obs=1.0)

    exact = np.log(0.8 * norm.pdf(0.4) + 0.2 * norm.pdf(0.4, 3))
    assert_close(pb.lower(model).prior.value_and_grad([0.4])[0], exact)


def test_a_site_that_nothing_reads_changes_nothing():
    def model(with_coin):
        b = real("b")
        if with_coin:
            sample("coin", dist.Bernoulli(logits=b))

    plain = pb.lower(model, False)
    assert_agrees(plain)
    assert_close(*(d.value_and_grad([0.3])[0] for d in (plain, pb.lower(model, True))))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*unknown_sine")
def test_a_fallback_beside_a_discrete_site_does_not_tie_its_elements():
    def model(sine):
        b = sine(real("b"))
        sample("y", dist.Normal(b * sample("z", dist.Bernoulli(0.3).expand([40]))), obs=noise(40))

    ours, theirs = (pb.lower(model, sine).value_and_grad([0.7]) for sine in (unknown_sine, jnp.sin))
    assert_close(np.hstack(ours), np.hstack(theirs))


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_a_custom_derivative_of_a_discrete_value_does_not_tie_its_elements(kind):
    custom = getattr(jax, kind)(lambda x: jnp.sin(x))
    if kind == "custom_jvp":
        custom.defjvps(lambda move, _, x: jnp.sin(x + np.pi / 2) * move)
    else:
        custom.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.cos(x) * g,))

    def model(sine):
        sample("y", dist.Normal(sine(real("b") + _coin(40))), obs=noise(40))

    ours, theirs = (pb.lower(model, sine).value_and_grad([0.7]) for sine in (custom, jnp.sin))
    assert_close(np.hstack(ours), np.hstack(theirs))


def test_data_that_no_state_explains_have_no_density():
    density = pb.lower(lambda: sample("y", dist.Uniform(0, real("b") + _coin(1)), obs=5.0))
    assert density.value_and_grad([0.5])[0] == -np.inf
    assert "'sum over z'" in density.explain([0.5])


def _coin(*shape):
    return sample("z", dist.Bernoulli(0.5).expand(shape))


def centred():
    z = _coin(200)
    sample("y", dist.Normal(z - z.mean()), obs=noise(200))


def running_total():
    def step(total, y):
        total += _coin()
        sample("y", dist.Normal(total), obs=y)
        return total, None

    scan(step, 0, noise(40))


def all_pairs():
    z = _coin(40)
    sample("y", dist.Normal(z[:, None] * z), obs=noise(40, 40))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: sample("n", dist.Poisson(3.0)), "site 'n' .* is infinite"),
        (centred, r"site 'z' .* site 'y' depends on 200 discrete values .* 10\^60 terms"),
        (running_total, "site 'z' .* site 'y' depends on .* discrete values at once"),
        (all_pairs, r"site 'z' .* 1,600 terms, each at 1,099,511,627,776 combinations"),
        (lambda: keyboard(labels(2, 600, 1, 1), 32), "site 'z' .* 19,596,320 terms"),
        (lambda: sample("n", dist.DiscreteUniform(1, 10**9)), "site 'n' .* 1,000,000,000 terms"),
        (lambda: sample("n", dist.Binomial(jnp.exp(real("b")), 0.5)), "site 'n' .* known bounds"),
        (
            lambda: sample("y", dist.Normal(real("b", 2, 2)[_coin(), ONE + 1]), obs=0),
            "out of range",
        ),
        (lambda: sample("y", dist.Poisson(1.0 + _coin(2)), obs=np.array([1, -2])), r"y\[1\] = -2"),
    ],
)
def test_what_cannot_be_summed_is_refused_by_name(model, message):
    with pytest.raises(pb.InputError, match=message):
        pb.lower(model)


@pytest.mark.parametrize("y", [[0.0, 0.0, 80.0], [50.0, 60.0, 0.0, 1.0], [-90.0, 95.0, 15.0]])
def test_the_term_of_a_gross_outlier_is_exact(y):
    def model():
        sample("y", dist.Normal(30.0 * _coin() + 0 * real("unused")), obs=np.array(y))

    each = -((np.array(y) - [[0.0], [30.0]]) ** 2 + np.log(2 * np.pi)) / 2
    density = pb.lower(model)
    terms = density.source.log_likelihood(["y"], density.constrain(np.zeros((1, 1))))["y"]
    whole = each.sum(axis=1, keepdims=True)
    assert_close(terms[0], logsumexp(whole) - logsumexp(whole - each, axis=0))
