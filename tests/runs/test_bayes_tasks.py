"""The sample and fit tasks, and `pullback fit`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pullback as pb
from pullback.runs.model_source import RADON_CSV

SHORT = ["sampler.chains=2", "sampler.warmup=200", "sampler.draws=200"]
FORMULA = "log_radon ~ floor + (1 | county)"
MODEL = """
import numpyro
import numpyro.distributions as dist

def model(shop, n_shop, sold):
    rate = numpyro.sample("rate", dist.Gamma(2, 1).expand([n_shop]))
    numpyro.sample("sold", dist.Poisson(rate[shop]), obs=sold)
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_config_samples_a_users_model_on_a_csv():
    Path("shops.py").write_text(MODEL)
    Path("sales.csv").write_text("shop,sold\nb,9\na,1\nb,11\na,\n")
    config = 'task = "sample"\nmodel.source = "shops.py:model"\ndata.path = "sales.csv"\n'
    Path("shops.toml").write_text(config)
    pb.run("shops.toml", out="out")

    run = pb.load("out")
    summary = run.summary()
    assert (abs(summary["mean"] - [3 / 2, 22 / 3]) < 4.5 * summary.mcse_mean).all()  # conjugate
    assert run.levels == {"shop": ["a", "b"]} and "1 of 4" in run.notes[0]
    assert list(run.metrics.chain) == [0, 1, 2, 3]
    np.testing.assert_allclose(pd.read_csv("out/summary.csv")["mean"], summary["mean"])


@pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")
def test_the_fit_command_gives_what_the_function_gives_and_its_folder_predicts(cli):
    prior = ["--prior", "floor=normal(0, 1)"]
    done = cli("fit", FORMULA, RADON_CSV, *SHORT, *prior, "--seed", 3, "--out", "out", "--json")
    assert done.exit_code == 0
    options = {"chains": 2, "warmup": 200, "draws": 200, "priors": {"floor": "normal(0, 1)"}}
    fit = pb.fit(FORMULA, RADON_CSV, seed=3, **options)
    printed = pd.DataFrame(json.loads(done.stdout)["summary"]).set_index("parameter")
    pd.testing.assert_frame_equal(printed, fit.summary())
    read = json.loads(Path("out/results.json").read_text())["columns"]
    assert read == json.loads(done.stdout)["columns"] == fit.to_dict()["columns"]
    assert read[1] == {"column": "floor", "type": "integer", "values": "0 to 1"}
    Path("out").rename("moved")
    pd.testing.assert_frame_equal(pb.load("moved").predict(RADON_CSV), fit.predict(RADON_CSV))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["log_radon ~ flor", RADON_CSV], "Did you mean 'floor'"),
        ([FORMULA, "absent.csv"], "absent.csv"),
        ([FORMULA, RADON_CSV, "--family", "poisson"], "line 2"),
        ([FORMULA, RADON_CSV, "--prior", "normal(0, 1)"], "NAME=PRIOR"),
        ([FORMULA, RADON_CSV, "sampler.chain=2"], "sampler.chains"),
    ],
)
def test_bad_input_to_the_fit_command_leaves_no_folder(cli, arguments, message):
    done = cli("fit", *arguments, "--out", "out")
    assert done.exit_code == 2 and message in done.stderr
    assert not Path("out").exists()
