import json

import numpy as np
import pandas as pd
import pytest

import pullback as pb
from pullback.bayes.mcmc.record import STATS, Nuts
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import SamplerSettings

ODD_NAME = "<b>[red]$x^$"


@pytest.fixture
def posterior():
    """Two chains of 400 independent draws, thinned from 800 transitions."""
    rng = np.random.default_rng(0)
    draws = {
        ODD_NAME: rng.normal(3, 2, (2, 400)),
        "L": np.tril(rng.normal(size=(2, 400, 2, 2))),
        "wide": rng.normal(size=(2, 400, 50)),
        "flag": rng.random((2, 400)) < 0.5,
    }
    stats = {name: rng.random((2, 800)) for name in STATS}
    stats |= {name: np.zeros((2, 800), bool) for name in ("diverging", "saturated")}
    settings = SamplerSettings(chains=2, draws=400, thin=2)
    return Posterior(draws, Nuts(stats=stats, settings=settings, gradients=1234))


def test_summary_has_a_row_for_each_scalar(posterior):
    table = posterior.summary()
    assert list(table.index[:6]) == [ODD_NAME, "L[0,0]", "L[0,1]", "L[1,0]", "L[1,1]", "wide[0]"]
    assert len(table) == 56
    element = posterior.draws["L"][..., 1, 0]
    expected = [element.mean(), element.std(ddof=1), *np.quantile(element, [0.05, 0.5, 0.95])]
    np.testing.assert_allclose(table.loc["L[1,0]"].iloc[:5], expected)
    assert table.r_hat.isna().to_numpy().nonzero()[0].tolist() == [2]
    with pytest.raises(pb.InputError, match="Did you mean 'wide'"):
        posterior.summary("width")


def test_it_prints_the_small_sites_and_keeps_names_as_text(posterior):
    text = repr(posterior)
    assert ODD_NAME in text and "50 more rows" in text and "wide[0]" not in text
    assert "&lt;b&gt;" in posterior._repr_html_() and "<b>" not in posterior._repr_html_()
    assert len(json.loads(posterior.to_json())["summary"]) == 56


def test_one_stuck_scalar_among_thousands_is_found(posterior):
    many = np.random.default_rng(1).normal(size=(2, 400, 3000))
    many[0, :, 2718] += 1
    posterior.draws["many"] = many
    assert "many[2718]" in posterior.warnings[0]


def test_sticky_energies_are_reported(posterior):
    posterior.stats["energy"] = posterior.stats["energy"].cumsum(axis=1)
    assert "E-BFMI" in posterior.warnings[0]


def test_plots_show_the_draws(posterior):
    trace, forest = posterior.plot_trace(), posterior.plot_forest("L")
    np.testing.assert_array_equal(trace.axes[1].lines[1].get_ydata(), posterior.draws[ODD_NAME][1])
    labels = [label.get_text() for label in forest.axes[0].get_yticklabels()]
    assert labels == ["L[0,0]", "L[1,0]", "L[1,1]"]
    assert trace.png().startswith(b"\x89PNG")


def test_arviz_gets_the_draws_and_the_divergences_of_thinned_transitions(posterior):
    pytest.importorskip("arviz")
    posterior.stats["diverging"][1, 6] = True
    data = posterior.to_arviz()
    np.testing.assert_array_equal(data.posterior["L"], posterior.draws["L"])
    assert np.argwhere(data.sample_stats["diverging"].to_numpy()).tolist() == [[1, 3]]


AWKWARD = ["draw", "chain", "draw_", "a/x", "a_x", "I(x / 10)", "L_dim_0", "", ".", "..", "μ,σ\n"]


@pytest.mark.filterwarnings("ignore:ArviZ cannot hold")
def test_any_name_and_an_empty_site_survive(posterior, tmp_path):
    flat = posterior.draws[ODD_NAME]
    posterior.draws |= {name: flat + i for i, name in enumerate(AWKWARD)}
    posterior.draws |= {"none": np.zeros((2, 400, 0, 3)), "none_dim_1": np.ones((2, 400, 3))}
    posterior.save(tmp_path)
    loaded = pb.load(tmp_path)
    assert {n: a.shape for n, a in loaded.draws.items()} == {
        n: a.shape for n, a in posterior.draws.items()
    }
    means = loaded.summary()["mean"][AWKWARD]
    np.testing.assert_allclose(means, flat.mean() + np.arange(len(AWKWARD)))
    assert "I(x / 10)" in repr(loaded) and loaded.plot_forest().png().startswith(b"\x89PNG")

    pytest.importorskip("arviz")
    with pytest.warns(UserWarning, match="'draw' is 'draw__'"):
        variables = loaded.to_arviz().posterior.data_vars
    assert len(variables) == len(posterior.draws) and {"draw_", "a_x", "L"} <= set(variables)
    for name, variable in variables.items():
        site = variable.attrs.get("site", name)
        np.testing.assert_array_equal(variable, posterior.draws[site])


def test_sites_without_elements_print_and_plot(posterior):
    posterior.draws = {"none": np.zeros((2, 400, 0)), "wide": posterior.draws["wide"]}
    assert "wide[0]" in repr(posterior) and posterior.summary("none").empty
    assert len(posterior.plot_forest().axes[0].get_yticks()) == 50
    del posterior.draws["wide"]
    assert json.loads(posterior.to_json())["summary"] == [] and "Draws" in posterior._repr_html_()
    for plot in (posterior.plot_trace(), posterior.plot_forest("none")):
        assert "no elements" in plot.texts[0].get_text()


def test_saving_and_loading_lose_nothing_and_overwrite_only_on_request(posterior, tmp_path):
    posterior.save(tmp_path)
    with pytest.raises(pb.InputError, match="overwrite=True"):
        posterior.save(tmp_path)
    posterior.save(tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 2
    loaded = pb.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    assert (loaded.facts(), loaded.settings) == (posterior.facts(), posterior.settings)


def test_a_failed_save_leaves_the_last_good_one(posterior, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    posterior.save(tmp_path)
    before = sorted(tmp_path.iterdir())
    monkeypatch.setattr("pullback.bayes.posterior.store.write_json", full_disk)
    with pytest.raises(pb.InputError, match="No space"):
        posterior.save(tmp_path, overwrite=True)
    assert sorted(tmp_path.iterdir()) == before
    assert pb.load(tmp_path).gradients == 1234


def test_truncated_draws_and_newer_formats_are_refused(posterior, tmp_path):
    posterior.save(tmp_path)
    arrays, manifest = sorted(tmp_path.iterdir())
    arrays.write_bytes(arrays.read_bytes()[:-9])
    with pytest.raises(pb.InputError, match="damaged"):
        pb.load(tmp_path)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(pb.InputError, match="format"):
        pb.load(tmp_path)
