"""What earlier releases stored still opens, gives the numbers that it gave, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pullback as pb

FIXTURES = Path(__file__).parents[1] / "fixtures"
NETWORKS = [f"{task}_{rule}" for task in ("transformer", "cnn") for rule in ("adamw", "muon")]
slow = pytest.mark.slow


@pytest.fixture(autouse=True, params=["format_1", "format_2"])
def expected(request, tmp_path, monkeypatch):
    """Moves to a copy of one release's files, and gives the numbers that the release computed."""
    shutil.copytree(FIXTURES / request.param, tmp_path, dirs_exist_ok=True)
    for config in tmp_path.glob("*/config.toml"):
        config.write_text(config.read_text().replace("/tmp/example", tmp_path.as_posix()))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def only(release):
    return pytest.mark.parametrize("expected", [release], indirect=True)


@pytest.mark.parametrize("name", [*NETWORKS, "profile", "sample", "fit"])
def test_a_run_opens_with_every_result_key(name):
    run = pb.load(name)
    assert run.config.task == name.partition("_")[0] and len(run.metrics)
    assert run.results.keys() <= run.to_dict().keys()
    assert name in str(run) and len(run.to_frame())


@pytest.mark.parametrize("name", ["transformer_adamw", "transformer_muon"])
def test_a_transformer_writes_and_scores_as_it_did(name, expected):
    run = pb.load(name)
    assert run.generate("a st", tokens=8, temperature=0.0) == expected[name]["text"]
    assert run.evaluate().to_dict()["loss"] == pytest.approx(expected[name]["loss"], rel=1e-5)


@only("format_1")
def test_a_transformer_that_trained_on_the_reference_path_stays_on_it():
    config = Path("transformer_adamw/config.toml")
    assert pb.language_model(config.parent).fast
    config.write_text(config.read_text().replace("fast = true", "fast = false"))
    assert not pb.language_model(config.parent).fast


@slow
@only("format_1")
@pytest.mark.parametrize(("path", "resumed_since"), [("lines/text.jsonl", False), ("lines", True)])
def test_json_lines_that_the_release_read_as_text_are_still_read_so(path, resumed_since, expected):
    name = "transformer_adamw"
    if resumed_since:
        manifest = Path(name, "run.json")
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"code": {"hash": "0"}}))
    Path("lines").mkdir()
    Path("data/text.txt").rename("lines/text.jsonl")
    config = Path(name, "config.toml")
    config.write_text(config.read_text().replace("data/text.txt", path))
    loss = pb.load(name).evaluate().to_dict()["loss"]
    assert loss == pytest.approx(expected[name]["loss"], rel=1e-5)
    loss = pb.run(name, {"train.steps": 8}, resume=True).results["validation_loss"]
    assert loss == pytest.approx(expected[name]["loss_at_8"], rel=1e-4)


@slow
@only("format_2")
def test_json_lines_that_the_release_read_as_records_are_still_read_so(expected):
    loss = pb.run("documents", {"train.steps": 8}, resume=True).results["validation_loss"]
    assert loss == pytest.approx(expected["documents"]["loss_at_8"], rel=1e-4)


@only("format_2")
def test_a_classifier_with_batch_norm_predicts_as_it_did(expected):
    logits = pb.load("residual").logits(np.arange(128).reshape(2, 8, 8, 1) * 2)
    np.testing.assert_allclose(logits, expected["residual"]["logits"], rtol=1e-4, atol=1e-6)


@slow
@only("format_2")
def test_a_users_problem_has_its_parameters_and_resumes(expected):
    np.testing.assert_array_equal(pb.load("problem").params["w"], expected["problem"]["w"])
    loss = pb.run("problem", {"train.steps": 8}, resume=True).results["validation_loss"]
    assert loss == pytest.approx(expected["problem"]["validation_loss_at_8"], rel=1e-4)


@only("format_2")
def test_a_users_problem_prints_without_running_its_code():
    Path("data/problem.py").write_text("raise SystemExit('it ran')")
    run = pb.load("problem")
    assert "validation loss" in str(run) and run.result.to_dict()["parameters"] == 2
    with pytest.raises(pb.InputError, match="it ran"):
        run.evaluate()


@only("format_2")
def test_a_networks_profile_opens_and_serves_as_a_baseline(expected):
    profile = pb.load("network_profile")
    assert profile.to_dict()["step_ms"] == expected["step_ms"] and "By layer" in str(profile)
    assert not profile.compare("network_profile").to_frame()["change_ms"].any()


@pytest.mark.parametrize("name", ["cnn_adamw", "cnn_muon"])
def test_a_classifier_predicts_as_it_did(name, expected):
    run = pb.load(name)
    logits = run.logits(np.arange(128).reshape(2, 8, 8, 1) * 2)
    assert run.classes == ("dark", "light")
    np.testing.assert_allclose(logits, expected[name]["logits"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "name", [name if name == "cnn_muon" else pytest.param(name, marks=slow) for name in NETWORKS]
)
def test_training_goes_on_to_the_loss_that_the_release_reached(name, expected):
    outdated = Path(name, "sample.txt" if "transformer" in name else "confusion-validation.png")
    outdated.touch()
    run = pb.run(name, {"train.steps": 8}, resume=True)
    assert not outdated.exists()
    # A transformer's validation left out its last, short window. Its `evaluate` did not.
    loss = expected[name]["loss_at_8" if "transformer" in name else "validation_loss_at_8"]
    assert run.results["validation_loss"] == pytest.approx(loss, rel=1e-4)
    assert run.metrics["step"].unique().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("name", ["sample", "posterior_alone"])
def test_a_posterior_has_its_draws(name, expected):
    posterior = pb.load(name)
    assert posterior.draws.keys() == expected["means"].keys()
    for site, mean in expected["means"].items():
        np.testing.assert_allclose(posterior.draws[site].mean((0, 1)), mean, rtol=1e-12)
    assert posterior.levels == {"g": list("abcd")}


@pytest.mark.parametrize("name", ["fit", "fit_alone"])
def test_a_fit_predicts_as_it_did(name, expected):
    fit = pb.load(name)
    predicted = fit.predict(pd.read_csv("data/table.csv").head(5))
    assert list(fit.summary().index) == expected["rows"]
    for column, values in expected["predictions"].items():
        np.testing.assert_allclose(predicted[column], values, rtol=1e-10)


@slow
@pytest.mark.parametrize("name", ["profile", "sample", "fit"])
def test_the_other_tasks_start_again_on_the_same_data(name):
    before = pb.load(name).results
    run = pb.run(name, resume=True)
    assert run.folder.manifest()["status"] == "finished" and before.keys() <= run.results.keys()


def test_a_sweep_opens():
    assert pb.load("sweep").to_frame()["status"].tolist() == ["finished", "pending"]


@slow
def test_a_sweep_goes_on_and_keeps_the_run_that_was_done():
    """A run that recorded its code is done again with today's, and the old one is set aside."""
    [done] = Path("sweep").glob("*/run.json")
    before = done.read_bytes()
    assert pb.sweep("sweep").to_frame()["status"].tolist() == ["finished", "finished"]
    [kept] = Path("sweep/superseded").rglob("run.json") if b'"code"' in before else [done]
    assert kept.read_bytes() == before
