"""NUTS against densities that are plain C functions, with nothing of the IR involved."""

import itertools
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import types

from pullback.bayes.mcmc.nuts import metric, workspace
from pullback.bayes.mcmc.nuts.chain import Adapts, Chain
from pullback.bayes.posterior import diagnostics

DOUBLES = types.CPointer(types.float64)
native = numba.cfunc(types.float64(DOUBLES, DOUBLES, DOUBLES))


@native
def gaussian_function(data, x, gradient):
    """`data` holds the size, the mean and the precision matrix."""
    n, value = int(data[0]), 0.0
    for i in range(n):
        pull = 0.0
        for j in range(n):
            pull -= data[1 + n + i * n + j] * (x[j] - data[1 + j])
        gradient[i] = pull
        value += 0.5 * pull * (x[i] - data[1 + i])
    return value


@native
def walled_function(data, x, gradient):
    """A standard normal above zero, and `data[0]` below it."""
    gradient[0] = -x[0]
    return -0.5 * x[0] ** 2 if x[0] > 0 else data[0]


@native
def log_exponential_function(data, x, gradient):
    """The logarithms of two exponential variables, whose curvature grows without bound."""
    for i in range(2):
        gradient[i] = 1 - np.exp(x[i])
    return x[0] + x[1] - np.exp(x[0]) - np.exp(x[1])


def bound(function, *parts):
    data = np.concatenate([np.ravel(part) for part in parts], dtype=float)
    return SimpleNamespace(address=function.address, context=data.ctypes.data, data=data)


def gaussian(mean, covariance):
    return bound(gaussian_function, len(mean), mean, np.linalg.inv(covariance))


def correlated(size, rng, spread):
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return rotation * np.geomspace(1 / spread, spread, size) @ rotation.T


def run(density, size, kind, draws=1000, chains=4, seed=0):
    """(size, chains, draws) and the transitions."""
    results = []
    for rng in np.random.default_rng(seed).spawn(chains):
        chain = Chain(density, rng.uniform(0.1, 2, size), rng)
        chain.warm_up(1000, kind)
        results.append(chain.draw(draws))
    positions, transitions = map(np.array, zip(*results, strict=True))
    return np.moveaxis(positions, 2, 0), transitions


def assert_means(draws, expected):
    table = dict(zip(diagnostics.COLUMNS, diagnostics.describe(draws).T, strict=True))
    assert np.abs((table["mean"] - expected) / table["mcse_mean"]).max() < 4.5


def recursive_transition(x, precision, scale, basis, variances, step, rng, max_depth, min_depth):
    """Textbook NUTS on lists of states, consuming random numbers in the native order."""
    root = scale[:, None] * (np.eye(len(x)) + basis.T * (np.sqrt(variances) - 1) @ basis)
    inverse_metric = root @ root.T

    def energy(x, p):
        return 0.5 * x @ precision @ x + 0.5 * p @ inverse_metric @ p

    def turns(states):
        rho = sum(p for _, p in states)
        return min(rho @ inverse_metric @ states[end][1] for end in (0, -1)) <= 0

    def join_turns(old, new):
        if len(old + new) < 2**min_depth:
            return False
        return turns(old + new) or turns(old + new[:1]) or turns(old[-1:] + new)

    def build(state, depth, step, tally):
        if depth == 0:
            p = state[1] - 0.5 * step * precision @ state[0]
            x = state[0] + step * inverse_metric @ p
            p = p - 0.5 * step * precision @ x
            weight = np.exp(start - energy(x, p))
            tally.weight += weight
            if rng.random() * tally.weight <= weight:
                tally.choice = x
            return [(x, p)]
        left = build(state, depth - 1, step, tally)
        right = left and build(left[-1], depth - 1, step, tally)
        return None if not right or join_turns(left, right) else left + right

    tree = [(x, np.linalg.solve(root.T, rng.standard_normal(len(x))))]
    start, weight = energy(*tree[0]), 1.0
    for depth in range(max_depth):
        sign = 1 if rng.random() < 0.5 else -1
        old, tally = tree[::sign], SimpleNamespace(weight=0.0, choice=None)
        if not (new := build(old[-1], depth, sign * step, tally)):
            return x, depth
        if rng.random() * weight < tally.weight:
            x = tally.choice
        tree, weight = (old + new)[::sign], weight + tally.weight
        if join_turns(old, new):
            break
    return x, depth + 1


@pytest.mark.parametrize(
    ("size", "rank", "min_depth"),
    [(2, 0, 0), (11, 0, 0), (11, 3, 0), (9, 9, 0), (2, 0, 4), (2, 1, 5)],
)
def test_iterative_tree_gives_the_draws_of_recursive_nuts(size, rank, min_depth):
    rng = np.random.default_rng(size + rank)
    covariance, x = correlated(size, rng, 10), rng.normal(size=size)
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0][:rank]
    chosen = metric.Metric(rng.uniform(0.5, 1.5, size), basis, rng.uniform(0.3, 3, rank))
    chain = Chain(gaussian(np.zeros(size), covariance), x, np.random.default_rng(1), max_depth=6)
    chain.take_over(chosen, 0.1, min_depth=min_depth)
    positions, transitions = chain.draw(60)

    rng, precision = np.random.default_rng(1), np.linalg.inv(covariance)
    for position, transition in zip(positions, transitions, strict=True):
        step = 0.1 * (1 + workspace.JITTER * (2 * rng.random() - 1))
        x, depth = recursive_transition(x, precision, *chosen, step, rng, 6, min_depth)
        np.testing.assert_allclose(position, x, atol=1e-8)
        assert transition["depth"] == depth
    assert len(set(transitions["depth"])) > 1


@pytest.mark.parametrize("kind", ["auto", "diagonal", "low_rank", "dense"])
def test_correlated_gaussian_has_its_exact_moments(kind):
    rng = np.random.default_rng(0)
    units = np.geomspace(1e-3, 1e3, 6)
    covariance, mean = correlated(6, rng, 20) * np.outer(units, units), 5 * units
    draws, transitions = run(gaussian(mean, covariance), 6, kind, draws=4000)
    assert_means(draws, mean)
    pairs = list(itertools.combinations_with_replacement(range(6), 2))
    products = np.array([(draws[i] - mean[i]) * (draws[j] - mean[j]) for i, j in pairs])
    assert_means(products, [covariance[pair] for pair in pairs])
    assert not transitions["diverging"].any()
    assert 0.7 < transitions["accept"].mean() < 0.92


@pytest.mark.parametrize("rank", [0, 1])
def test_draws_stay_exact_when_most_steps_are_refined(rank):
    density, rng = bound(log_exponential_function, 0), np.random.default_rng(0)
    chain = Chain(density, np.zeros(2), rng, refine_steps=True)
    basis = np.array([[0.6, 0.8]])[:rank]
    chain.take_over(metric.Metric(np.ones(2), basis, np.full(rank, 1.5)), step_size=3.0)
    positions, transitions = chain.draw(400_000)
    assert chain.unrecorded_steps > transitions["steps"].sum()
    draws = positions.T.reshape(2, 4, -1)
    assert_means(np.vstack([draws, np.exp(draws)]), np.repeat([-np.euler_gamma, 1], 2))


@pytest.mark.parametrize(("correlation", "is_longer"), [(0.0, False), (0.995, True)])
def test_trajectories_grow_only_for_parameters_that_the_others_cut_short(correlation, is_longer):
    covariance = np.eye(100)
    covariance[0, 1] = covariance[1, 0] = correlation
    chain = Chain(gaussian(np.zeros(100), covariance), np.ones(100), np.random.default_rng(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metric, "refit", lambda *_: None)
        chain.warm_up(1000, "auto")
    assert bool(chain.min_depth) == is_longer
    draws = chain.draw(4000)[0].T.reshape(100, 2, -1)[:3]
    assert_means(np.vstack([draws**2, draws[:1] * draws[1]]), [1, 1, 1, correlation])


@pytest.mark.parametrize("adapts", [*itertools.starmap(Adapts, np.ndindex(2, 2))])
def test_warm_up_changes_only_what_it_may_of_a_given_tuning(adapts):
    chain, seen = Chain(gaussian([0, 0], np.diag([4, 9])), np.ones(2), np.random.default_rng(0)), []
    chain.take_over(metric.Metric(np.full(2, 0.5), np.zeros((0, 2)), np.zeros(0)), 0.25, adapts)
    chain.watch = lambda transitions, positions: seen.extend(positions)
    chain.warm_up(200, "diagonal")
    assert len(seen) == 200
    np.testing.assert_array_equal(seen[-1], chain.position)
    np.testing.assert_allclose(chain.metric.scale, [2, 3] if adapts.metric else 0.5)
    steps = chain.draw(20)[1]["step_size"]
    assert (steps > 0.5).all() if adapts.step_size else (steps == 0.25).all()


@pytest.mark.parametrize("kind", ["auto", "low_rank", "dense"])
def test_a_richer_metric_shortens_trajectories_on_a_correlated_posterior(kind):
    density = gaussian(np.zeros(20), correlated(20, np.random.default_rng(0), 100))
    steps = {k: run(density, 20, k, 200, 1)[1]["steps"].mean() for k in ("diagonal", kind)}
    assert steps[kind] < 10 < 40 < steps["diagonal"]


@pytest.mark.parametrize("outside", [-np.inf, np.nan, np.inf])
def test_points_without_a_finite_density_are_never_drawn(outside):
    draws, transitions = run(bound(walled_function, outside), 1, "auto", draws=5000)
    assert draws.min() > 0
    assert transitions["diverging"].any()
    assert_means(draws, np.sqrt(2 / np.pi))


def test_a_start_far_from_a_narrow_posterior_finds_it():
    mean = np.array([1e4, -1e5, 0.0])
    draws, _ = run(gaussian(mean, np.diag([1e-2, 1.0, 1e6])), 3, "auto")
    assert_means(draws, mean)
    np.testing.assert_allclose(draws.std(axis=(1, 2)), [0.1, 1, 1e3], rtol=0.1)


def test_draws_do_not_depend_on_how_they_are_batched_or_thinned():
    def chain():
        return Chain(gaussian(np.zeros(3), np.eye(3)), np.ones(3), np.random.default_rng(0))

    whole, pieces = chain().draw(30)[0], chain()
    np.testing.assert_array_equal(np.vstack([pieces.draw(n)[0] for n in (7, 23)]), whole)
    np.testing.assert_array_equal(chain().draw(10, thin=3)[0], whole[2::3])


def test_metric_recovers_a_gaussian_covariance_from_draws_that_are_not_its_own():
    rng = np.random.default_rng(0)
    covariance, x = correlated(8, rng, 8), rng.normal(size=(3000, 8))
    scale, basis, variances = metric.estimate(x, -x @ np.linalg.inv(covariance), dense=True)
    np.testing.assert_allclose(
        np.outer(scale, scale) * (basis.T * variances @ basis), covariance, atol=2e-3
    )


def test_low_rank_metric_ignores_directions_that_are_only_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 300))
    assert len(metric.estimate(x, rng.normal(size=x.shape) - x, dense=False).variances) == 0
