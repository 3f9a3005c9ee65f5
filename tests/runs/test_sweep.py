import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import pullback as pb
from pullback.runs.config import load_config
from pullback.runs.config_sources import builtin_configs
from pullback.runs.provenance import code_of
from pullback.runs.sweep import inputs, jobs
from pullback.runs.sweep.plan import plan
from pullback.runs.sweep.summary import summarize

GRID = {"sweep.grid.train.lr": [0.1, 0.2], "sweep.seeds": [0, 1]}


def test_shards_cover_the_grid_and_nothing_finished_is_repeated(toy, cli):
    Path("s.toml").write_text(
        'extends = "toy.toml"\n[sweep]\nseeds = [0, 1]\ngrid.train.lr = [0.1, 0.2]'
    )
    first = json.loads(cli("sweep", "s.toml", "--shard", "0/2", "--json").stdout)
    assert [run["status"] for run in first["runs"]] == ["finished", "pending"] * 2
    table = pb.sweep("s.toml").to_frame()
    assert table[["train.lr", "seed", "score"]].to_numpy().tolist() == [
        [0.1, 0, 1], [0.1, 1, 2], [0.2, 0, 2], [0.2, 1, 3],
    ]  # fmt: skip
    assert not table["resumed"].any()
    assert pd.read_csv("runs/s/sweep.csv")["score"].tolist() == [1, 2, 2, 3]
    pd.testing.assert_frame_equal(pb.load("runs/s").to_frame(), table)
    assert Path("runs/s/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_each_run_has_the_values_that_it_is_labelled_with(toy):
    fixed = plan(toy, {"sweep.grid.train.steps": [1, 2], "train.epochs": 1})
    assert [run.labels for run in fixed.runs] == [{"seed": 0}]
    seeded = plan(toy, {"sweep.cases": {"usual": {}, "lucky": {"seed": 4}}})
    assert [tomllib.loads(run.config)["seed"] for run in seeded.runs] == [0, 4]


def test_failures_are_recorded_and_tried_again(toy):
    faults = {"sweep.grid.fault": ["input", "crash", ""]}
    result = pb.sweep(toy, faults)
    table = result.to_frame()
    assert table["status"].tolist() == ["failed", "failed", "finished"] and not result.passed
    assert table["error"][:2].tolist() == [
        "the toy's input is bad",
        "the process ended with signal 9",
    ]
    assert pb.sweep(toy, faults).to_frame()["status"].tolist() == ["failed", "finished", "finished"]


def test_an_interrupted_sweep_stops_and_then_continues(toy):
    faults = {"sweep.grid.fault": ["interrupt", ""]}
    with pytest.raises(KeyboardInterrupt):
        pb.sweep(toy, faults, out="s")
    assert pb.load("s").to_frame()["status"].tolist() == ["interrupted", "pending"]
    assert pb.sweep(toy, faults, out="s").to_frame()["resumed"].tolist() == [True, False]


def test_a_sweep_is_continued_or_repeated_from_its_folder_alone(toy):
    pb.sweep(toy, GRID, out="s", shard=(0, 4))
    Path(toy).unlink()
    assert pb.sweep("s", shard=(3, 4)).to_frame()["score"].dropna().tolist() == [1, 3]
    assert pb.sweep("s", out="again", shard=(3, 4)).to_frame()["score"].dropna().tolist() == [3]
    with pytest.raises(pb.InputError, match="override keys of its config"):
        pb.sweep("s", ["seed=1"])
    manifest = Path("s/sweep.json")
    manifest.write_text(manifest.read_text().replace('"folder": "', '"folder": "../'))
    with pytest.raises(pb.InputError, match="damaged"):
        pb.sweep("s")


def start_sweep(*arguments):
    command = [sys.executable, "-m", "pullback", "sweep", *arguments, "--out", "s"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


@pytest.mark.slow
def test_shards_may_share_a_folder_at_the_same_time(toy):
    shards = [start_sweep(toy, "sweep.seeds=0,1,2", f"--shard={index}/2") for index in (0, 1)]
    assert [shard.wait() for shard in shards] == [0, 0]
    assert pd.read_csv("s/sweep.csv")["score"].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_a_terminated_sweep_takes_its_run_with_it(toy):
    process = start_sweep(toy, "sweep.seeds=0,1", "fault=hang")
    while process.poll() is None and not any(f.stat().st_size for f in Path().glob("s/*/*.jsonl")):
        time.sleep(0.05)
    process.terminate()
    assert process.wait() == 130
    assert pb.load("s").to_frame()["status"].tolist() == ["interrupted", "pending"]


@pytest.mark.slow
def test_runs_of_other_data_or_code_are_set_aside_and_done_again(toy, monkeypatch, capsys):
    def superseded():
        pb.sweep(toy, {"sweep.seeds": [0], "data.path": "data.txt"}, out="s")
        return len(list(Path().glob("s/superseded/*/results.json")))

    Path("data.txt").write_text("old")
    assert superseded() == superseded() == 0
    Path("data.txt").write_text("new")
    assert superseded() == 1 and "data.path changed" in capsys.readouterr().err
    monkeypatch.setattr(inputs, "sources_hash", lambda file: "edited")
    assert superseded() == superseded() == 2 and "code changed" in capsys.readouterr().err


def test_the_code_of_a_model_is_its_file_and_what_that_imports(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
        return subprocess.check_output(command, text=True).strip()

    def code_after(name, text):
        (tmp_path / name).write_text(text)
        return code_of(load_config({"task": "train", "model.source": tmp_path / "mine.py:f"}))

    code_after("layers.py", "")
    first = code_after("mine.py", "import numpy\ndef f():\n    from layers import x")
    assert first["commit"] is None and code_after("plots.py", "") == first
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(*command)
    edited = code_after("layers.py", "x = 1")
    assert (
        edited["hash"] != first["hash"] and edited["commit"] == git("rev-parse", "HEAD") + "-dirty"
    )


def test_jobs_have_their_own_cores_and_cases_are_compared_seed_by_seed(toy):
    cases = {"sweep.cases": {"high": {"train.lr": 0.3}, "low": {}}, "sweep.baseline": "low"}
    result = pb.sweep(toy, cases | {"sweep.seeds": [0, 4]}, jobs=2)
    high, low = result.summary("score").to_dict("records")
    assert (high["mean"], low["mean"], high["sd"]) == pytest.approx((5, 3, 8**0.5))
    assert (high["difference"], high["difference_se"]) == (2, 0) and pd.isna(low["difference"])
    cores = {runs[0].manifest()["hardware"]["cores"] for runs in result.settings().values()}
    assert cores == {max(1, jobs.usable_cores() // 2)} and "change from low" in str(result)


@pytest.mark.parametrize(("gpus", "expected"), [("0,1,2,3,4", ["0,2", "1,3"]), ("7", ["7", "7"])])
def test_jobs_share_out_the_gpus(monkeypatch, gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5)), raising=False)
    slots = jobs.slots(2)
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in slots] == expected
    assert [slot.cores for slot in slots] == [(0, 1), (2, 3)]


def test_cases_cross_the_grid_and_an_override_pins_its_key(toy):
    cases = {"sweep.cases": {"plain": {}, "long": {"train.epochs": 9}}}
    points = plan({"extends": toy, **GRID, **cases}, ["train.lr=0.7"]).runs
    assert [p.labels for p in points] == [
        {"case": case, "seed": seed} for case in ("plain", "long") for seed in (0, 1)
    ]
    trains = [load_config(tomllib.loads(point.config)).train for point in points]
    assert {train.lr for train in trains} == {0.7}
    assert (trains[-1].steps, trains[-1].epochs) == (None, 9)


def test_an_override_that_undoes_a_case_is_reported(toy, capsys):
    plan({"extends": toy, "sweep.cases": {"a": {}, "b": {"train.lr": 0.1}}}, ["train.lr=0.7"])
    assert "train.lr also replaces the value that case 'b'" in capsys.readouterr().err


def test_a_changed_base_is_not_mistaken_for_finished(toy):
    old, new = (plan(toy, GRID | {"label": label}).runs for label in "ab")
    assert not {p.folder for p in old} & {p.folder for p in new}


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {}, "nothing to sweep"),
        ({"sweep.grid.train.lr": 0.1}, {}, "should be a list"),
        ({"sweep.grid.train.lr": [0.1, "x"]}, {}, "train.lr = 'x'"),
        ({"sweep.grid.train.lrr": [0.1]}, {}, "Did you mean 'train.lr'"),
        (GRID | {"sweep.seeds": list(range(6000))}, {}, "limit is 10,000"),
        (GRID, {"shard": (2, 2)}, "counts from 0"),
        (GRID, {"out": "."}, "already holds files"),
    ],
)
def test_bad_input_is_refused_before_any_run(toy, overrides, options, message):
    with pytest.raises(pb.InputError, match=message):
        pb.sweep(toy, overrides, **options)
    assert [path.name for path in Path().iterdir()] == [toy]


@pytest.mark.parametrize("name", [name for name in builtin_configs() if name.startswith("sweep_")])
def test_shipped_sweeps_plan_distinct_runs(name):
    assert load_config(name).sweep.show
    assert len({point.folder for point in plan(name, None).runs}) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("sweep_passes", {"profile.seconds": 0.02}),
        ("sweep_scaling", {"profile.seconds": 0.02}),
        ("sweep_optimizers", {"train.steps": 2}),
    ],
)
@pytest.mark.one_in(3)
def test_a_shipped_sweep_gives_the_results_that_it_shows(name, overrides, tmp_path):
    first = pb.sweep(name, overrides, out=tmp_path, shard=(1, 100)).to_frame().iloc[1]
    assert first["status"] == "finished"
    assert (first[list(load_config(name).sweep.show)] > 0).all()


def test_an_override_sets_one_key_of_a_case():
    words = ["sweep.cases.slow.train.lr=0.001", 'sweep.cases.lr0.5={"train.lr"=0.5}']
    runs = {run.labels["case"]: run.config for run in plan("lenet5", words).runs}
    assert "lr = 0.001" in runs["slow"] and "lr = 0.5" in runs["lr0.5"]


def test_a_result_that_only_some_cases_have_is_summarised_without_a_difference():
    runs = pd.DataFrame({"case": [*"aabb"], "seed": [0, 1, 1, 0], "loss": [1.0, 2, 5, 2]})
    runs["balance"] = [None, None, 0.25, 0.75]
    found = summarize(runs, ["case"], ["loss", "balance"], "a").set_index(["result", "case"])
    assert found.loc["loss", "b"][["difference", "difference_se"]].tolist() == [2, 1]
    assert found.loc["balance", "b"]["mean"] == 0.5
    assert found.loc["balance", "difference"].isna().all()
