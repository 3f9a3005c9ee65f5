"""The same scripts under `numpyro.infer` and `pullback.infer`."""

import inspect
import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import pullback as pb
from pullback import infer

pytestmark = pytest.mark.filterwarnings("ignore::pullback.bayes.posterior.advice.SamplingWarning")
KEY = jax.random.key(0)
COUNTS = np.array([3, 1, 4, 1, 5])
FIELDS = ("potential_energy", "energy", "num_steps", "accept_prob", "adapt_state.step_size")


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
    mcmc.run(KEY, y=COUNTS, extra_fields=(*FIELDS, "mean_accept_prob"))
    assert_is_the_posterior(mcmc, COUNTS)
    mcmc.print_summary()
    samples, state, data = mcmc.get_samples(), mcmc.last_state, az.from_numpyro(mcmc)
    found = {
        "samples": [samples, mcmc.get_samples(group_by_chain=True)],
        "fields": [mcmc.get_extra_fields(), mcmc.get_extra_fields(group_by_chain=True)],
        "state": [state.z, state.z_grad, state.potential_energy, state.rng_key],
        "adapted": [state.adapt_state.step_size, state.adapt_state.inverse_mass_matrix],
        "predictive": library.Predictive(model, samples)(KEY),
        "likelihood": library.log_likelihood(model, samples, COUNTS),
    }
    sizes = {group: dict(data[group].sizes) for group in ("posterior", "sample_stats")}
    return jax.tree.map(lambda v: (v.shape, str(v.dtype), isinstance(v, jax.Array)), found), sizes


@pytest.mark.slow
def test_a_script_gives_the_same_shapes_types_and_table(capsys):
    def rows():
        return [line.split()[:1] for line in capsys.readouterr().out.splitlines()]

    assert (script(infer), rows()) == (script(numpyro.infer), rows())


@pytest.mark.parametrize("name", ["NUTS", "MCMC", "MCMC.run", "MCMC.warmup"])
def test_the_signatures_are_numpyros(name):
    def parameters(found):
        for part in name.split("."):
            found = getattr(found, part)
        return [(p.name, p.kind, p.default) for p in inspect.signature(found).parameters.values()]

    assert parameters(infer) == parameters(numpyro.infer)


def test_potential_energy_is_numpyros():
    mcmc = sampler()
    mcmc.run(KEY, COUNTS, extra_fields=("potential_energy", "~z.wait"))
    expected = numpyro.infer.util.potential_energy(model, (COUNTS,), {}, mcmc.last_state.z)
    assert mcmc.get_extra_fields()["potential_energy"][-1] == pytest.approx(float(expected), 1e-5)
    assert list(mcmc.get_samples()) == ["aside", "rate"]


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


def test_a_potential_function_keeps_its_tree():
    def potential(z):
        return jnp.sum((z["a"] - 3) ** 2) / 2 + z["b"][0] ** 2 / 8

    mcmc = sampler(infer.NUTS(potential_fn=potential), num_samples=4000)
    mcmc.run(KEY, init_params={"a": np.zeros(2), "b": (0.0,)})
    samples = mcmc.get_samples()
    np.testing.assert_allclose(samples["a"].mean(axis=0), [3, 3], atol=0.1)
    assert samples["b"][0].std() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("adapt_step_size", lambda: infer.NUTS(model, adapt_step_size=False)),
        ("adapt_mass_matrix", lambda: sampler(numpyro.infer.NUTS(model, adapt_mass_matrix=False))),
        ("inverse_mass_matrix", lambda: infer.NUTS(model, inverse_mass_matrix=np.ones(3))),
        ("kinetic_fn", lambda: infer.NUTS(model, kinetic_fn=max)),
        ("HMC", lambda: sampler(infer.HMC(model))),
        ("postprocess_fn", lambda: sampler(postprocess_fn=dict)),
        ("collect_warmup", lambda: sampler().warmup(KEY, COUNTS, collect_warmup=True)),
        ("z_grad", lambda: sampler().run(KEY, COUNTS, extra_fields=("z_grad",))),
        ("under jit", lambda: jax.jit(sampler().run)(KEY, COUNTS)),
        ("takes a key", lambda: sampler().run(0, COUNTS)),
        ("'aside'", lambda: sampler().run(KEY, COUNTS, init_params={"rate": 0.0})),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(named, call):
    with pytest.raises(pb.InputError, match=named):
        call()
