"""Every method gives the same kind of posterior, which knows its model again after it was saved."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import pullback as pb
from pullback.bayes import modes
from pullback.bayes.posterior import method

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")

ROOT = Path(__file__).parents[3]
Y = np.random.default_rng(0).normal(1, 1, 15)
QUICK = {"chains": 1, "warmup": 100, "draws": 100, "progress": False}


def normal(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)


# Each row's log density given the others.
EXACT = stats.norm.logpdf(Y, (Y.sum() - Y) / len(Y), np.sqrt(1 + 1 / len(Y)))


def test_a_laplace_approximation_is_a_posterior_and_says_what_it_is(tmp_path):
    density = pb.lower(normal, Y)
    pb.laplace(density, 4000).save(tmp_path)
    posterior = pb.load(tmp_path, model=density)
    assert posterior.pareto_k == 0 and "Laplace approximation" in repr(posterior)
    assert json.loads(posterior.to_json())["method"] == "laplace"
    np.testing.assert_allclose(posterior.loo().pointwise, EXACT, atol=0.04)
    assert abs(posterior.kfold(3).elpd - EXACT.sum()) < 1.5
    check = posterior.check()
    assert check.passed and "Pareto k of 0.00" in check.sections["sampler"].summary
    assert posterior.to_arviz().posterior_predictive["y"].shape == (1, 4000, 15)
    assert posterior.plot_trace().axes
    noise = posterior.predict(Y[:1])["y"].ravel() - (mean := posterior.draws["mean"].ravel())
    assert abs(np.corrcoef(noise, mean)[0, 1]) < 0.06  # though both come from the seed 0


def test_the_manuals_recipe_for_a_method_is_one_file_and_one_export(tmp_path, monkeypatch):
    recipe = (ROOT / "docs/development.md").read_text().partition("### An inference method")[2]
    (tmp_path / "spherical.py").write_text(re.search(r"```py\n(.*?)```", recipe, re.DOTALL)[1])
    monkeypatch.setattr(modes, "__path__", [*modes.__path__, str(tmp_path)])
    monkeypatch.setitem(pb._PUBLIC, "spherical", "bayes.modes.spherical")
    monkeypatch.setattr(pb, "__all__", list(pb._PUBLIC))

    def forget():
        del sys.modules["pullback.bayes.modes.spherical"], method._METHODS["spherical"]

    density = pb.lower(normal, Y)
    with pytest.warns(pb.SamplingWarning, match="do not trust"):  # four times too wide
        pb.spherical(density, 1.0, 8000).save(tmp_path / "saved")
    forget()
    posterior = pb.load(tmp_path / "saved", model=density)
    assert posterior.sd == 1 and "do not trust" in posterior.check().problems[0]
    # The draws are weighted towards the posterior, and so are those of a refit.
    np.testing.assert_allclose(posterior.loo(refits=0).pointwise, EXACT, atol=0.05)
    assert abs(posterior.kfold(5).elpd - EXACT.sum()) < 1
    forget()
    monkeypatch.undo()
    with pytest.raises(pb.InputError, match="'spherical', which is not defined"):
        pb.load(tmp_path / "saved")


def test_a_records_notes_and_warnings_are_printed_stored_and_checked(tmp_path):
    density = pb.lower(normal, Y)
    posterior = pb.sample(density, **QUICK)
    posterior.method.notes.append("Something was done.")
    posterior.method.warnings.append("Something is wrong.")
    posterior.save(tmp_path)
    loaded = pb.load(tmp_path, model=density)
    for page in (repr(loaded), loaded.check().to_json()):
        assert "Something was done." in page and "Something is wrong." in page


def shifted(time):
    shift = numpyro.sample("shift", dist.Beta(2, 4))
    numpyro.sample("time", dist.LogNormal(0, 0.5), obs=time - shift)


@pytest.mark.parametrize("sites", [None, ["shift"]])
def test_other_data_are_refused_even_where_most_points_have_no_density(sites, tmp_path):
    def model(time):
        numpyro.sample("idle", dist.Normal())
        shifted(time)

    time = 0.1 + np.exp(Y - 2)
    pb.sample(pb.lower(model, time), sites=sites, **QUICK).save(tmp_path)
    assert pb.load(tmp_path, model=pb.lower(model, time.copy())).model
    for other in (time[:-1], time[::-1], time + 1e-4 * (np.arange(15) == 3)):
        with pytest.raises(pb.InputError, match="other data"):
            pb.load(tmp_path, model=pb.lower(model, other))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("reader", ["rare class", "deterministic", "threshold"])
def test_load_refuses_data_that_the_draws_do_not_meet(reader, tmp_path):
    def lowered(x):
        def model(edges):
            mean = numpyro.sample("mean", dist.Normal())
            if reader == "rare class":
                mean += x * numpyro.sample("z", dist.Bernoulli(1e-4))
            elif reader == "deterministic":
                numpyro.deterministic("scaled", x * mean)
            numpyro.sample("y", dist.Normal(mean + (mean > edges[0])), obs=0.5)

        return pb.lower(model, np.array([x if reader == "threshold" else 9.0]))

    pb.sample(lowered(6.0), **QUICK).save(tmp_path)
    assert pb.load(tmp_path, model=lowered(6.0)).model
    with pytest.raises(pb.InputError, match="other data"):
        pb.load(tmp_path, model=lowered(0.5 if reader == "rare class" else 7.0))


@pytest.mark.parametrize("release", ["format_1", "format_2"])
def test_a_stored_posterior_knows_its_model_even_when_saved_again(release, tmp_path):
    folder, names = ROOT / "tests/fixtures" / release, {}
    exec((folder / "data/model.py").read_text(), names)
    table = pd.read_csv(folder / "data/table.csv")
    g, y = pd.factorize(table.g, sort=True)[0], table.y.to_numpy()
    stored = json.loads((folder / "posterior_alone/posterior.json").read_text())
    pb.load(folder / "posterior_alone").save(tmp_path)
    posterior = pb.load(tmp_path, model=pb.lower(names["model"], g, 4, y))
    for key in ("gradients", "seconds", "seed", "notes", "levels", "interrupted"):
        assert getattr(posterior, key) == stored[key]
    assert posterior.settings.reparameterize == (release != "format_1")
    mean, sigma = posterior.draws["mean"][..., g], posterior.draws["sigma"][..., None]
    np.testing.assert_allclose(posterior.log_likelihood()["y"], stats.norm.logpdf(y, mean, sigma))
    with pytest.raises(pb.InputError, match="other data"):
        pb.load(tmp_path, model=pb.lower(names["model"], g, 4, y + 0.01))
