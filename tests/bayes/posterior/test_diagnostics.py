import numpy as np
import pytest

from pullback.bayes.posterior import diagnostics


def describe(draws):
    return dict(zip(diagnostics.COLUMNS, diagnostics.describe(draws).T, strict=True))


def autoregressive(rho, chains, length, rng):
    draws = rng.normal(size=(chains, length))
    for t in range(1, length):
        draws[:, t] = rho * draws[:, t - 1] + np.sqrt(1 - rho**2) * draws[:, t]
    return draws


@pytest.mark.parametrize(("chains", "length"), [(4, 500), (2, 101), (3, 10)])
def test_diagnostics_equal_arviz(chains, length):
    arviz = pytest.importorskip("arviz")
    rng = np.random.default_rng(length)
    series = [autoregressive(rho, chains, length, rng) for rho in (-0.9, -0.3, 0, 0.7, 0.995)]
    offsets = np.arange(chains)[:, None]
    series += [series[2] + offsets, series[2] * (1 + 3 * offsets), np.round(3 * series[3])]
    series += [rng.standard_cauchy((chains, length))]
    ours = describe(np.array(series))
    theirs = {
        "r_hat": [arviz.rhat(s) for s in series],
        "ess_bulk": [arviz.ess(s, method="bulk") for s in series],
        "ess_tail": [arviz.ess(s, method="tail", prob=(0.05, 0.95)) for s in series],
        "mcse_mean": [arviz.mcse(s, method="mean") for s in series],
        "q5": [np.quantile(s, 0.05) for s in series],
    }
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], np.ravel(values), rtol=1e-8, err_msg=name)


@pytest.mark.parametrize("rho", [-0.3, 0.0, 0.8])
def test_ess_of_an_autoregression_is_its_known_value(rho):
    table = describe(autoregressive(rho, 4, 10_000, np.random.default_rng(0))[None])
    assert table["ess_bulk"] == pytest.approx(40_000 * (1 - rho) / (1 + rho), rel=0.15)
    assert table["r_hat"] < 1.003


def test_a_rare_event_and_its_complement_have_the_same_tail_ess():
    rare = autoregressive(0.5, 2, 1000, np.random.default_rng(0)) > 2
    table = describe(np.array([rare, ~rare]))
    np.testing.assert_allclose(table["ess_tail"], table["ess_bulk"][0])


def test_r_hat_sees_chains_that_differ_only_in_spread():
    draws = np.random.default_rng(0).normal(size=(1, 2, 1000)) * [[1], [3]]
    assert describe(draws)["r_hat"] > 1.1


def test_constant_and_non_finite_scalars_get_no_diagnostics_and_disturb_no_others():
    draws = np.random.default_rng(0).normal(size=(4, 2, 100))
    draws[0], draws[1, 0, 0], draws[2, 1, 5] = 1.0, np.nan, np.inf
    table = describe(draws)
    assert np.isnan(table["r_hat"][:3]).all()
    assert np.isnan(table["q50"][1]) and table["q50"][2] == np.median(draws[2])
    assert table["r_hat"][3] == describe(draws[3:])["r_hat"]


def test_draws_of_any_size_are_described_alike():
    draws, units = np.random.default_rng(0).normal(size=(2, 100)), np.array([1, 1e-200, 1e200])
    table = describe(units[:, None, None] * draws)
    np.testing.assert_allclose(table["sd"], units * draws.std(ddof=1))
    np.testing.assert_allclose(np.array(table["mcse_mean"]) / units, table["mcse_mean"][0])


def test_e_bfmi_is_two_for_independent_energies_and_small_for_sticky_ones():
    rng = np.random.default_rng(0)
    energy = np.vstack([autoregressive(rho, 1, 20_000, rng) for rho in (0, 0.9)])
    np.testing.assert_allclose(diagnostics.e_bfmi(energy), [2, 0.2], rtol=0.1)
