import json
from pathlib import Path

import pytest

import pullback as pb
from pullback.atomic import locked
from pullback.data.files import data_hash


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_run_records_itself_and_opens_after_a_move(toy):
    Path("d.txt").write_text("data")
    pb.run(toy, {"seed": 2, "data.path": "d.txt"}).path.rename("moved")
    run = pb.load("moved")
    manifest = json.loads(Path("moved/run.json").read_text())
    assert (manifest["format"], manifest["status"], manifest["seed"]) == (2, "finished", 2)
    assert manifest["data_hash"] == data_hash(["d.txt"])
    assert manifest["versions"]["jax"] and manifest["hardware"]["cores"]
    assert (run.results["score"], run.config.train.lr, run.title) == (3.0, 0.1, "Toy")
    assert run.metrics["step"].tolist() == [1, 2, 3]


def test_runs_in_the_same_second_get_their_own_folders(toy):
    assert len({pb.run(toy).path for _ in range(3)}) == 3


def test_out_never_overwrites(toy):
    pb.run(toy, out="r")
    before = contents("r")
    with pytest.raises(pb.InputError, match="--resume"):
        pb.run(toy, out="r")
    with pytest.raises(pb.InputError, match=r"train\.lr was 0\.1 and is now 0\.5"):
        pb.run(toy, {"train.lr": 0.5}, out="r", resume=True)
    with pytest.raises(pb.InputError, match="holds files"):
        pb.run(toy, out=".", resume=True)
    with pytest.raises(pb.InputError, match="cannot make"):
        pb.run(toy, out=toy)
    assert contents("r") == before


def test_resuming_on_changed_data_is_refused_and_changes_nothing(toy):
    Path("d.txt").write_text("data")
    pb.run(toy, {"data.path": "d.txt"}, out="r")
    before = contents("r")
    Path("d.txt").write_text("other")
    with pytest.raises(pb.InputError, match="data has changed"):
        pb.run("r", {"train.steps": 9}, resume=True)
    assert contents("r") == before


def test_bad_input_leaves_no_folder(toy):
    with pytest.raises(pb.InputError):
        pb.run(toy, {"fault": "input"}, out="r")
    assert not Path("r").exists()


def test_a_run_in_use_is_left_alone(toy):
    with locked(pb.run(toy, out="r").path), pytest.raises(pb.InputError, match="in use"):
        pb.run("r", resume=True)


@pytest.mark.parametrize(
    ("fault", "status"), [("", 0), ("diverge", 1), ("input", 2), ("interrupt", 130)]
)
def test_exit_status_and_one_json_document(toy, cli, fault, status):
    outcome = cli("run", toy, f"fault={fault}", "--json")
    assert outcome.exit_code == status
    assert ("error" in json.loads(outcome.stdout)) == bool(status)


def test_prints_warnings_and_usage_errors_leave_one_json_document(toy, cli):
    outcome = cli("run", toy, "fault=chatter", "--json")
    assert json.loads(outcome.stdout)["score"] == 1
    assert outcome.stderr == "a line from the model\nWarning: the toy is uneasy\n"
    outcome = cli("run", "--json")
    assert outcome.exit_code == 2 and "CONFIG" in json.loads(outcome.stdout)["error"]


def test_resume_finds_the_latest_run_of_the_config(toy, cli):
    assert "no run of 'toy'" in cli("run", toy, "--resume").stderr
    cli("run", toy, "fault=interrupt")
    run = pb.run(toy, ["fault=interrupt", "train.steps=5"], resume=True)
    assert run.results["resumed"] and run.metrics["step"].tolist() == [1, 2, 3, 4, 5]


def test_rewind_drops_later_rows_and_a_torn_line(toy):
    folder = pb.run(toy).folder
    with open(folder / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    folder.rewind("step", 2)
    folder.log({"step": 3})
    assert folder.metrics()["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [('{"format": 99}', "Upgrade"), ('{"form', "damaged"), ("[]", "damaged")],
)
def test_a_newer_or_damaged_run_is_refused(tmp_path, manifest, message):
    (tmp_path / "run.json").write_text(manifest)
    with pytest.raises(pb.InputError, match=message):
        pb.load(tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["evaluate", "r"], "r is a toy run, and this needs a transformer or cnn or train run"),
        (["predict", "r", "x.csv"], "r is a toy run, and this needs a fit or cnn run"),
        (["profile", "r"], "r is a toy config"),
        (["bench", "r"], "r is a toy config"),
    ],
)
def test_a_command_refuses_a_task_that_does_not_declare_it(toy, cli, command, message):
    pb.run(toy, out="r")
    outcome = cli(*command)
    assert outcome.exit_code == 2 and message in outcome.stderr
