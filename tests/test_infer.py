"""The same scripts under `numpyro.infer` and `pullback.infer`."""

import contextlib
import importlib
import inspect
import pickle
import re
import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import pullback as pb
from pullback import infer
from pullback.bayes.compat import arviz_hook
from pullback.bayes.compat.keys import first_chains_words

pytestmark = pytest.mark.filterwarnings("ignore::pullback.bayes.posterior.advice.SamplingWarning")
KEY = jax.random.key(0)
COUNTS = np.array([3, 1, 4, 1, 5])
FIELDS = ("potential_energy", "energy", "num_steps", "accept_prob", "adapt_state.step_size")
MORE_FIELDS = ("i", "mean_accept_prob", "z.rate", "z_grad", "adapt_state.inverse_mass_matrix")
FIXED = {"adapt_step_size": False, "adapt_mass_matrix": False}


def model(y=None):
    """Given `y`, the rate is Gamma(2 + sum, 1 + count)."""
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.sample("aside", dist.Dirichlet(np.ones(3)))
    numpyro.deterministic("wait", 1 / rate)
    with numpyro.plate("row", 5):
        numpyro.sample("y", dist.Poisson(rate), obs=y)


def assert_is_the_posterior(mcmc, y):
    rates = np.asarray(mcmc.get_samples()["rate"])[::5]
    assert stats.kstest(rates, stats.gamma(2 + y.sum(), scale=1 / 6).cdf).pvalue > 1e-3


def sampler(kernel=None, **options):
    options = {"num_warmup": 300, "num_samples": 1000, "progress_bar": False} | options
    return infer.MCMC(kernel or infer.NUTS(model), **options)


def script(library):
    kernel = library.NUTS(model, dense_mass=True, init_strategy=library.init_to_median)
    options = {"num_chains": 2, "thinning": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = library.MCMC(kernel, num_warmup=300, num_samples=1001, **options)
    mcmc.run(KEY, y=COUNTS, extra_fields=(*FIELDS, *MORE_FIELDS))
    assert_is_the_posterior(mcmc, COUNTS)
    mcmc.print_summary()
    samples, state = mcmc.get_samples(), mcmc.last_state
    np.testing.assert_array_equal(mcmc.get_extra_fields()["i"][:500], range(303, 1302, 2))
    np.testing.assert_array_equal(state.i, 1301)
    data = az.from_numpyro(mcmc, log_likelihood=True)
    found = {
        "samples": [samples, mcmc.get_samples(group_by_chain=True)],
        "fields": [mcmc.get_extra_fields(), mcmc.get_extra_fields(group_by_chain=True)],
        "state": state,
        "predictive": library.Predictive(model, samples)(KEY),
        "likelihood": library.log_likelihood(model, samples, COUNTS),
    }
    groups = "posterior", "sample_stats", "log_likelihood", "observed_data"
    sizes = {group: dict(data[group].sizes) for group in groups}
    expected = stats.poisson.logpmf(COUNTS, data["posterior"]["rate"].values[..., None])
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-4)
    np.testing.assert_array_equal(data["observed_data"]["y"], COUNTS)
    return jax.tree.map(lambda v: (v.shape, str(v.dtype), isinstance(v, jax.Array)), found), sizes


@pytest.mark.slow
def test_a_script_gives_the_same_shapes_types_and_table(capsys):
    def rows():
        return [line.split()[:1] for line in capsys.readouterr().out.splitlines()]

    assert (script(infer), rows()) == (script(numpyro.infer), rows())


@pytest.mark.parametrize(
    "name",
    [
        "NUTS",
        "MCMC",
        "MCMC.run",
        "MCMC.warmup",
        "MCMC.print_summary",
        "Predictive",
        "log_likelihood",
    ],
)
def test_the_signatures_are_numpyros(name):
    def parameters(found):
        for part in name.split("."):
            found = getattr(found, part)
        return [(p.name, p.kind, p.default) for p in inspect.signature(found).parameters.values()]

    assert parameters(infer) == parameters(numpyro.infer)


def test_the_fields_are_numpyros():
    mcmc = sampler(thinning=3)
    wanted = "potential_energy", "~z.wait", "z.rate", "z_grad.rate", "i"
    mcmc.run(KEY, COUNTS, extra_fields=wanted)
    np.testing.assert_array_equal(mcmc.get_extra_fields()["i"], range(304, 1301, 3))
    fields, rates = mcmc.get_extra_fields(), np.asarray(mcmc.get_samples()["rate"])
    np.testing.assert_allclose(fields["z.rate"], np.log(rates), atol=1e-6)
    np.testing.assert_allclose(fields["z_grad.rate"], 6 * rates - 2 - COUNTS.sum(), atol=1e-4)
    expected = numpyro.infer.util.potential_energy(model, (COUNTS,), {}, mcmc.last_state.z)
    assert mcmc.get_extra_fields()["potential_energy"][-1] == pytest.approx(float(expected), 1e-5)
    assert list(mcmc.get_samples()) == ["aside", "rate"]
    others = mcmc.get_samples() | {"rate": rates + 1}
    terms = infer.log_likelihood(mcmc.sampler.model, others, *mcmc._args, **mcmc._kwargs)["y"]
    np.testing.assert_allclose(terms, stats.poisson.logpmf(COUNTS, rates[:, None] + 1), rtol=1e-4)


def test_a_run_goes_on_from_warm_up_and_warms_again_for_other_data():
    mcmc = sampler(num_chains=2)
    mcmc.warmup(KEY, COUNTS)
    steps = mcmc.post_warmup_state.adapt_state.step_size
    runs = []
    for _ in range(2):
        mcmc.run(mcmc.post_warmup_state.rng_key, COUNTS)
        assert_is_the_posterior(mcmc, COUNTS)
        assert mcmc.posterior.gradients == mcmc.posterior.stats["steps"].sum()
        np.testing.assert_array_equal(mcmc.last_state.adapt_state.step_size, steps)
        mcmc.post_warmup_state = mcmc.last_state
        runs.append(mcmc.get_samples()["rate"])
    assert not np.any(runs[0] == runs[1])
    copy = pickle.loads(pickle.dumps(mcmc))
    np.testing.assert_array_equal(copy.get_samples()["rate"], runs[1])
    for each, y in ((mcmc, 50 * COUNTS), (copy, COUNTS)):
        each.run(KEY, y)
        assert_is_the_posterior(each, y)
        warmed = each.posterior.gradients > each.posterior.stats["steps"].sum()
        assert warmed == (each is mcmc)


def capped(cap):
    numpyro.factor(
        "cap", -0.5 * jnp.maximum(numpyro.sample("a", dist.Normal(50, 10)) - cap, 0) ** 2
    )


def floored(y):
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("a", dist.Normal(50, 10))), obs=y)


@pytest.mark.parametrize(
    ("function", "old", "new", "bounds"),
    [
        (capped, 100.0, 62.0, (0, 67)),
        (floored, 1.0, 35.0, (35, 120)),
        (floored, 1e-3, 2.0, (2, 120)),
    ],
)
def test_a_run_obeys_a_bound_that_has_moved_since_warm_up(function, old, new, bounds):
    """It leaves the density as it was at the chain's point, or else rules that point out."""
    mcmc = sampler(infer.NUTS(function, init_strategy=infer.init_to_value(values={"a": 55.0})))
    mcmc.warmup(KEY, old)
    if new == 2:
        mcmc.post_warmup_state = mcmc.post_warmup_state._replace(z={"a": 1.0})
    mcmc.run(KEY, new)
    draws = np.asarray(mcmc.get_samples()["a"])
    assert bounds[0] < draws.min() < draws.max() < bounds[1]
    assert not any("program" in text for text in mcmc.posterior.warnings)


def test_without_warm_up_the_tuning_of_a_state_serves_for_other_data():
    first, second = sampler(), sampler(num_warmup=0)
    first.warmup(KEY, COUNTS)
    second.post_warmup_state = state = first.post_warmup_state
    second.run(KEY, COUNTS + 1)
    assert_is_the_posterior(second, COUNTS + 1)
    assert second.last_state.adapt_state.step_size == state.adapt_state.step_size


def test_advice_names_numpyros_options():
    with pytest.warns(pb.SamplingWarning) as caught:
        sampler(infer.NUTS(correlated, max_tree_depth=1), num_warmup=20, num_samples=50).run(KEY)
    advised = re.findall(r"(\w+)=", " ".join(str(each.message) for each in caught))
    assert advised and set(advised) <= set(inspect.signature(numpyro.infer.NUTS).parameters)


def test_a_reparameterised_run_goes_on_exactly():
    def funnel():
        numpyro.sample(
            "x", dist.Normal(0, jnp.exp(numpyro.sample("v", dist.Normal(0, 3)) / 2)).expand([9])
        )

    mcmc = sampler(infer.NUTS(funnel, max_tree_depth=(6, 10)), num_warmup=1000, num_samples=4000)
    mcmc.run(KEY)
    assert stats.kstest(np.asarray(mcmc.get_samples()["v"])[::5] / 3, "norm").pvalue > 1e-3


def test_starts_decide_between_two_wells():
    def wells():
        x = numpyro.sample("x", dist.Normal(20, 10))
        numpyro.factor("wells", -50 * (x**2 - 4) ** 2)

    def signs(init_params=None, **options):
        mcmc = sampler(infer.NUTS(wells, **options), num_chains=6, num_samples=5)
        mcmc.run(KEY, init_params=init_params)
        return np.sign(mcmc.get_samples(group_by_chain=True)["x"][:, -1]).tolist()

    assert signs(init_strategy=infer.init_to_value(values={"x": -2.0})) == [-1] * 6
    assert signs({"x": np.array([2.0, -2, -2, 2, 2, -2])}) == [1, -1, -1, 1, 1, -1]

    mcmc = sampler(infer.NUTS(wells), num_samples=5)
    mcmc.warmup(KEY, init_params={"x": 2.0})
    mcmc.post_warmup_state.z["x"] = -2.0
    mcmc.run(KEY)
    assert np.asarray(mcmc.get_samples()["x"]).max() < 0


def test_no_draw_is_rounded_onto_a_bound():
    mcmc = sampler(infer.NUTS(lambda: numpyro.sample("share", dist.Beta(1, 0.1))))
    mcmc.run(KEY)
    assert 1 - 1e-6 < np.asarray(mcmc.get_samples()["share"]).max() < 1


@pytest.mark.slow
def test_draws_that_32_bits_cannot_hold_keep_64():
    day = 2459000  # where float32 counts in quarters

    def transit(y=None):
        time = numpyro.sample("time", dist.Normal(day, 1))
        numpyro.sample("y", dist.Normal(time, 0.01), obs=y)

    def offset(y=None):
        time = numpyro.deterministic("time", day + numpyro.sample("offset", dist.Normal()))
        numpyro.sample("y", dist.Normal(time, 0.01), obs=y)

    def count(y=None):
        numpyro.deterministic("n", (1e12 + numpyro.sample("x", dist.Uniform())).astype(int))
        numpyro.sample("y", dist.Poisson(1e12), obs=y)

    with jax.enable_x64(False):
        for dated in transit, offset:
            mcmc = sampler(infer.NUTS(dated), num_samples=500, num_chains=2)
            mcmc.run(KEY, y := np.array([day + 0.03]))
            samples = mcmc.get_samples()
            assert stats.kstest(samples["time"][::5], stats.norm(y, 0.01).cdf).pvalue > 1e-3
            exact = stats.norm.logpdf(y, samples["time"], 0.01)
            terms = az.from_numpyro(mcmc, log_likelihood=True)["log_likelihood"]["y"]
            np.testing.assert_allclose(terms.values.ravel(), exact, atol=1e-4)
            by_numpyro = numpyro.handlers.seed(rng_seed=0)
            for context in contextlib.nullcontext(), by_numpyro:
                with context:
                    new = infer.Predictive(dated, samples)(KEY)["y"]
                    terms = infer.log_likelihood(dated, samples, y)["y"][:, 0]
                assert stats.kstest(new - samples["time"], stats.norm(0, 0.01).cdf).pvalue > 1e-3
                np.testing.assert_allclose(terms, exact, atol=1e-4)
        mcmc = sampler(infer.NUTS(transit), postprocess_fn=lambda z: z["time"] - day)
        mcmc.run(KEY, y)
        assert stats.kstest(mcmc.get_samples()[::5], stats.norm(0.03, 0.01).cdf).pvalue > 1e-3
        (mcmc := sampler(infer.NUTS(count))).run(KEY, 1e12)
        counts = infer.Predictive(count, num_samples=2, return_sites=["y"])(KEY)["y"]
    np.testing.assert_allclose(mcmc.get_samples()["n"], 1e12)
    np.testing.assert_allclose(counts, 1e12, rtol=1e-5)


def test_a_potential_function_keeps_its_tree():
    def potential(z):
        return jnp.sum((z["a"] - 3) ** 2) / 2 + z["b"][0] ** 2 / 8

    mcmc = sampler(infer.NUTS(potential_fn=potential), num_samples=4000)
    mcmc.run(KEY, init_params={"a": np.zeros(2), "b": (0.0,)})
    samples = mcmc.get_samples()
    np.testing.assert_allclose(samples["a"].mean(axis=0), [3, 3], atol=0.1)
    assert samples["b"][0].std() == pytest.approx(2, rel=0.1)


def test_a_potential_function_may_run_a_model_and_start_from_its_initialisation():
    def likelihood(mean):
        numpyro.sample("y", dist.Normal(mean, 1), obs=COUNTS)

    def potential(z):
        return -numpyro.infer.util.log_density(likelihood, (z,), {}, {})[0]

    mcmc = sampler(infer.NUTS(potential_fn=potential), num_samples=4000)
    mcmc.run(KEY, init_params=numpyro.infer.util.ParamInfo(0.0, None, None))
    assert np.std(np.asarray(mcmc.get_samples())) == pytest.approx(5**-0.5, rel=0.1)


def schools(y=(28.0, 8, -3, 7, -1, 1, 18, 12)):
    """The sampler integrates `theta` out, and makes several trajectories for each draw."""
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.LogNormal(2, 0.2))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]))
    numpyro.deterministic("ends", {"first": theta[0], "both": (theta[0], theta[-1])})
    numpyro.sample("y", dist.Normal(theta, 10), obs=np.array(y))


def test_warm_up_and_then_a_run_is_the_run():
    whole, parts = (sampler(infer.NUTS(schools, max_tree_depth=2), num_chains=2) for _ in range(2))
    energies = "energy", "potential_energy"
    whole.run(KEY, extra_fields=("num_steps", *energies))
    assert whole.get_extra_fields()["num_steps"].max() == 3 < whole.posterior.stats["steps"].max()
    parts.warmup(KEY, collect_warmup=True, extra_fields=("i", "adapt_state.step_size", *energies))
    warm, fields = parts.get_samples(True), parts.get_extra_fields(True)
    for own in fields, whole.get_extra_fields(True):  # half a chi-square, for ten parameters
        kinetic = np.asarray(own["energy"] - own["potential_energy"])[:, 100::3].ravel()
        assert stats.kstest(kinetic, stats.gamma(5).cdf).pvalue > 1e-3
    for state in whole.last_state, parts.post_warmup_state:
        assert (state.energy > state.potential_energy).all()
    assert warm["ends"]["first"].shape == (2, 300) and fields["i"][0].tolist() == [*range(1, 301)]
    assert len(np.unique(fields["adapt_state.step_size"][0])) > 250
    np.testing.assert_array_equal(np.asarray(warm["mu"])[:, -1], parts.post_warmup_state.z["mu"])
    parts.run(parts.post_warmup_state.rng_key)
    samples = jax.device_get(whole.get_samples())
    jax.tree.map(np.testing.assert_array_equal, parts.get_samples(), samples)
    np.testing.assert_array_equal(samples["ends"]["both"][1], samples["theta"][:, -1])
    data = az.from_numpyro(whole, log_likelihood=True)
    last = data["posterior"]["ends['both'][1]"].values
    expected = stats.norm.logpdf(12, last, 10)
    np.testing.assert_allclose(data["log_likelihood"]["y"][..., -1], expected, rtol=1e-5)


def correlated():
    a = numpyro.sample("a", dist.Normal(0, 3).expand([2]))
    numpyro.factor("ridge", -50 * (a[0] - a[1]) ** 2)
    numpyro.sample("b", dist.Normal(0, 0.1))


@pytest.mark.parametrize(
    ("function", "dense_mass"), [(schools, False), (correlated, False), (correlated, [("b", "a")])]
)
def test_the_reported_tuning_suits_the_models_own_coordinates(function, dense_mass):
    """Though the first run integrates effects out, or has directions that a diagonal lacks."""
    first = sampler(infer.NUTS(function, dense_mass=dense_mass), num_warmup=1500)
    first.run(KEY, extra_fields=("z_grad",))
    step, matrices, roots = first.last_state.adapt_state[:3]
    ((block, matrix),) = jax.device_get(matrices).items()
    draws = first.get_samples() | {"tau": np.log(first.get_samples().get("tau", 1))}
    variances = np.column_stack([draws[name] for name in block]).var(axis=0)
    np.testing.assert_allclose(np.diag(matrix) if dense_mass else matrix, variances, rtol=0.5)
    root = np.asarray(roots[block], float)
    mass = np.linalg.inv(root @ root.T) if dense_mass else root**-2
    np.testing.assert_allclose(mass, matrix, rtol=1e-2, atol=1e-5)

    given = {"step_size": step, "inverse_mass_matrix": matrices, "dense_mass": dense_mass}
    again = sampler(infer.NUTS(function, **given), num_warmup=0)
    again.run(KEY, init_params=first.last_state.z)
    assert 0.6 < again.posterior.stats["accept"].mean() < 0.97
    assert (again.posterior.stats["step_size"] == float(step)).all()
    np.testing.assert_array_equal(again.last_state.adapt_state.inverse_mass_matrix[block], matrix)


@pytest.mark.parametrize("fixed", FIXED)
def test_one_kind_of_adaptation_can_be_off(fixed):
    given = {"step_size": 0.01, "inverse_mass_matrix": {("b",): np.array([0.5])}, fixed: False}
    mcmc = sampler(infer.NUTS(correlated, **given), num_samples=10)
    mcmc.run(KEY)
    step, matrices = mcmc.last_state.adapt_state[:2]
    assert (step == np.float32(0.01)) == (fixed == "adapt_step_size")
    assert matrices["a",].shape == (2,)
    assert matrices["b",][0] == pytest.approx(0.01 if fixed == "adapt_step_size" else 0.5)


def mixture(y):
    share = numpyro.sample("share", dist.Beta(1, 1))
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(3 * z, 1), obs=y)


def test_arviz_gets_the_likelihood_with_discrete_sites_summed_out():
    mcmc = sampler(numpyro.infer.NUTS(mixture), num_samples=50, num_chains=2)
    mcmc.run(KEY, y := COUNTS + 0.1)
    mcmc.get_samples()["share"] = np.zeros(100)  # which leaves those by chain as they are
    data = az.from_numpyro(pickle.loads(pickle.dumps(mcmc)), log_likelihood=True)
    share = data["posterior"]["share"].values[..., None]
    expected = np.log(share * stats.norm.pdf(y, 3) + (1 - share) * stats.norm.pdf(y))
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-5)
    assert data["log_likelihood"]["y"].dims == ("chain", "draw", "row")
    np.testing.assert_array_equal(data["observed_data"]["y"], y)
    assert mcmc.sampler.model is mixture and mcmc._args[0] is y


def test_a_reader_that_is_imported_after_the_run_gets_its_view(tmp_path, monkeypatch):
    source = "class Reader:\n    def __init__(self, *runs):\n        self.runs = runs\n"
    source += "class NumPyroConverter:\n    def log_likelihood_to_xarray(self): ...\n"
    (tmp_path / "late_reader.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(arviz_hook._READERS, "late_reader", "Reader")
    run = type("Run", (), {"_for_arviz": lambda self: "view"})()
    assert importlib.import_module("late_reader").Reader(run, 3).runs == ("view", 3)


@pytest.mark.parametrize(
    "key", [jax.random.key(2**31 - 5), jax.random.PRNGKey(7), jax.random.key(1, impl="rbg")]
)
def test_the_first_chain_has_numpyros_key(key):
    for _ in range(2):  # a split key has bits in both words
        words, key = first_chains_words(key, 3), jax.random.split(key, 3)[0]
        np.testing.assert_array_equal(words, jax.random.key_data(key))


@pytest.mark.slow
def test_the_kernels_functions_work_after_a_native_run():
    def scaled(y):
        numpyro.sample("y", dist.Normal(0, numpyro.sample("sd", dist.HalfNormal())), obs=y)

    mcmc = sampler(kernel := numpyro.infer.NUTS(scaled), num_samples=10)
    mcmc.run(KEY, 1.0)
    state, last = mcmc.last_state, mcmc.get_samples()["sd"][-1]
    assert kernel.postprocess_fn((1.0,), {})(state.z)["sd"] == pytest.approx(float(last), rel=1e-5)
    mcmc.run(KEY, 1.0)
    potential = kernel._potential_fn_gen(1.0)(state.z)
    assert potential == pytest.approx(float(state.potential_energy), rel=1e-5)
    assert jax.eval_shape(lambda: mcmc.sampler.sample(state, (1.0,), {})).z.keys() == {"sd"}


@pytest.mark.slow
def test_postprocess_fn_gives_arguments_the_meaning_of_the_run():
    def line(x):
        numpyro.deterministic("mean", numpyro.sample("slope", dist.Normal()) * (100 * x))

    mcmc, x = sampler(infer.NUTS(line), num_samples=10), pd.Series(np.int8([1, 2, 3]))
    mcmc.run(KEY, x)
    mean = mcmc.sampler.postprocess_fn((x,), {})({"slope": jnp.ones(())})["mean"]
    np.testing.assert_allclose(mean, [100, 200, 300])


def test_a_model_without_continuous_sites_needs_no_sampler():
    def coin():
        z = numpyro.sample("z", dist.Bernoulli(0.5))
        numpyro.deterministic("twice", 2 * z)
        numpyro.sample("y", dist.Bernoulli(0.1 + 0.8 * z), obs=1)

    mcmc = sampler(infer.NUTS(coin), num_samples=4000)
    with pytest.warns(FutureWarning, match="enumerate"):
        mcmc.run(KEY)
    assert np.mean(np.asarray(mcmc.get_samples()["twice"])) == pytest.approx(1.8, abs=0.05)
    assert mcmc.last_state.z == {}


def test_numpyros_warnings_appear():
    def careless():
        angle = numpyro.sample("angle", dist.VonMises(0, 1))
        with numpyro.plate("row", 5):
            numpyro.sample("y", dist.Normal(angle), obs=np.ones((2, 5)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sampler(infer.NUTS(numpyro.handlers.substitute(careless, {"angle": 1.0}))).run(KEY)
    for words in "Missing a plate", "circular", "skipping initialization":
        assert sum(words in str(each.message) for each in caught) == 1


def subsampled(y):
    with numpyro.plate("row", 5, subsample_size=2):
        numpyro.sample("x", dist.Normal())


def counting():
    numpyro.primitives.mutable("calls", 0)
    numpyro.sample("x", dist.Normal())


def with_own_postprocessing():
    kernel = infer.NUTS(model)
    kernel.postprocess_fn = lambda *arguments: abs
    sampler(kernel).run(KEY, COUNTS)


def resumed(**fields):
    mcmc, blank = sampler(), dict.fromkeys(numpyro.infer.hmc.HMCState._fields)
    mcmc.post_warmup_state = numpyro.infer.hmc.HMCState(**blank | fields)
    mcmc.run(KEY, COUNTS)


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("handler scale", lambda: numpyro.handlers.scale(sampler().run, 2.0)(KEY, COUNTS)),
        ("mutable", lambda: sampler(infer.NUTS(counting)).run(KEY)),
        ("own postprocess_fn", with_own_postprocessing),
        ("still adapts", lambda: resumed(i=0)),
        ("momentum", lambda: resumed(i=300, r={})),
        ("(3,)", lambda: sampler(num_chains=2).run(np.zeros((3, 2), np.uint32), COUNTS)),
        ("~z.rate", lambda: sampler(postprocess_fn=dict).run(KEY, extra_fields=["~z.rate"])),
        (
            "find_heuristic",
            lambda: sampler(infer.NUTS(model, find_heuristic_step_size=True), num_warmup=0).run(
                KEY
            ),
        ),
        ("is HMC", lambda: sampler(infer.HMC(model)).run(KEY, COUNTS)),
        ("kinetic_fn", lambda: sampler(infer.NUTS(model, kinetic_fn=max)).run(KEY, COUNTS)),
        ("subsamples", lambda: sampler(infer.NUTS(subsampled)).run(KEY, COUNTS)),
        ("infinite", lambda: sampler().run(KEY)),
        ("'r'", lambda: sampler().run(KEY, COUNTS, extra_fields=("r",))),
        ("max_depth", lambda: sampler(infer.NUTS(model, max_tree_depth=25)).run(KEY, COUNTS)),
        ("under jit", lambda: jax.jit(lambda: sampler().run(KEY, COUNTS))()),
    ],
)
def test_what_the_native_sampler_cannot_do_goes_to_numpyro(named, call, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(numpyro.infer.MCMC, "run", lambda *args, **kwargs: calls.append(args))
    call()
    (notice,) = capsys.readouterr().err.splitlines()
    assert len(calls) == 1 and named in notice


@pytest.mark.slow
def test_numpyro_goes_on_from_a_native_state_and_the_other_way(capsys):
    mcmc = sampler()
    mcmc.warmup(KEY, COUNTS)
    step = mcmc.post_warmup_state.adapt_state.step_size
    for fields in ("r",), ():
        mcmc.run(KEY, COUNTS, extra_fields=fields)
        assert (mcmc.posterior is None) == bool(fields)
        assert_is_the_posterior(mcmc, COUNTS)
        assert mcmc.last_state.adapt_state.step_size == step
        mcmc.post_warmup_state = mcmc.last_state
    assert mcmc.last_state.i == 2300 and capsys.readouterr().err.count("NumPyro's own") == 1


def tuned(**options):
    sampler(infer.NUTS(model, **options)).run(KEY, COUNTS)


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("outside the support", lambda: sampler().run(KEY, -COUNTS)),
        ("takes a key", lambda: sampler().run(0, COUNTS)),
        ("'aside'", lambda: sampler().run(KEY, COUNTS, init_params={"rate": 0.0})),
        ("mean 'rate'", lambda: tuned(dense_mass=[("rat",)])),
        ("pass one", lambda: tuned(inverse_mass_matrix=np.ones((2, 3)))),
        ("positive definite", lambda: tuned(inverse_mass_matrix=np.ones((3, 3)) - 2)),
        ("step_size", lambda: tuned(step_size=0, **FIXED)),
    ],
)
def test_a_mistake_is_raised(named, call):
    with pytest.raises(pb.InputError, match=named):
        call()


def test_submodules_import_as_numpyros_do():
    from pullback.infer.mcmc import MCMC, MCMCKernel
    from pullback.infer.reparam import LocScaleReparam

    assert MCMC is infer.MCMC and MCMCKernel is numpyro.infer.mcmc.MCMCKernel
    assert LocScaleReparam is numpyro.infer.reparam.LocScaleReparam
    assert importlib.import_module("pullback.infer.util").Predictive is infer.Predictive
    assert set(infer.__all__) == set(numpyro.infer.__all__) and infer.SVI is numpyro.infer.SVI
