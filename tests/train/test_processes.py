"""Two real processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import pullback as pb
from pullback.train import checkpoint, processes

KEYS = {
    "model.n_layer": 1,
    "model.n_head": 2,
    "model.n_embd": 16,
    "model.ffn_dim": 16,
    "model.block_size": 16,
    "data.validation_tokens": 100,
    "train.batch_size": 5,  # which two processes cannot share evenly
    "train.optimizer": "sgd",
    "train.lr": 0.1,
    "train.devices": 1,
    "train.log_every": 1,
    "train.eval_every": 10,
    "sample.tokens": 0,
}
CONTRASTIVE = """
import jax, numpy as np, pullback as pb

def problem():
    x = np.random.default_rng(0).normal(size=(7, 3))
    loss = lambda w, x, key: -jax.nn.log_softmax(x @ w @ x.T).diagonal()
    return pb.Problem(lambda key: np.eye(3), loss, x, x)
"""
FOREVER = {"train.steps": 10**6}


@pytest.fixture
def start(tmp_path):
    """Start a process for each table of overrides. None outlives the test."""
    started = []

    def launch(*overrides, timeout=120, config="transformer", usual=KEYS):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = "{}:{}".format(*probe.getsockname())
        shared = {"COORDINATOR": address, "PROCESSES": 2, "TIMEOUT": timeout}
        for rank, keys in enumerate(overrides):
            place = {f"PULLBACK_{k}": str(v) for k, v in (shared | {"RANK": rank}).items()}
            command = [sys.executable, "-m", "pullback", "run", config, "--resume"]
            command += [*(f"{k}={v}" for k, v in (usual | keys).items()), "--out", tmp_path / "two"]
            with open(tmp_path / f"{rank}.log", "w") as log:
                started.append(
                    subprocess.Popen(command, env=os.environ | place, stdout=log, stderr=log)
                )
        return started[-len(overrides) :]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def wait_for_checkpoint(run, pair):
    deadline = time.monotonic() + 300
    while not checkpoint.saved_steps(run):
        assert time.monotonic() < deadline and all(process.poll() is None for process in pair)
        time.sleep(0.05)


def assert_like_one_process(tmp_path, steps):
    one = pb.run("transformer", KEYS | {"train.steps": steps}, out=tmp_path / "one")
    two = pb.load(tmp_path / "two")
    for column in ("loss", "validation_loss"):
        expected, found = (run.metrics.set_index("step")[column].dropna() for run in (one, two))
        assert list(found.index) == list(expected.index)
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("victim", "number"),
    [
        (1, signal.SIGKILL),
        (0, signal.SIGKILL),
        (0, signal.SIGSTOP),
        (1, signal.SIGSTOP),
    ],
)
@pytest.mark.slow
@pytest.mark.one_in(4)
def test_a_lost_process_ends_the_other_and_one_alone_resumes(start, tmp_path, victim, number):
    pair = start(FOREVER, FOREVER, timeout=120 if number == signal.SIGKILL else 20)
    wait_for_checkpoint(tmp_path / "two", pair)
    pair[victim].send_signal(number)
    assert pair[1 - victim].wait(180) == 1
    assert "Error: process" in (
        last := (tmp_path / f"{1 - victim}.log").read_text().splitlines()[-1]
    )
    assert "lost contact" in last and "--resume" in last
    if victim == 1:
        assert json.loads((tmp_path / "two/run.json").read_text())["status"] == "failed"
    pair[victim].kill()
    pair[victim].wait()

    steps = checkpoint.latest(tmp_path / "two").step + 10
    pb.run(tmp_path / "two", {"train.steps": steps}, resume=True)
    assert_like_one_process(tmp_path, steps)


@pytest.mark.slow
def test_two_processes_resume_what_one_began_in_shards(start, tmp_path):
    pb.run("transformer", KEYS | {"train.steps": 10}, out=tmp_path / "two")
    pair = start(*[{"train.steps": 30, "sample.tokens": 2, "train.shard": True}] * 2)
    assert [process.wait(300) for process in pair] == [0, 0]
    assert "Each of 2 devices holds 5" in (tmp_path / "0.log").read_text()
    assert_like_one_process(tmp_path, 30)


@pytest.mark.slow
def test_a_contrastive_loss_sees_the_rows_of_both_processes(start, tmp_path):
    (tmp_path / "mine.py").write_text(CONTRASTIVE)
    (config := tmp_path / "mine.toml").write_text(
        'task = "train"\nmodel.source = "mine.py"\ntrain = {batch_size = 4, epochs = 2, lr = 0.1}'
    )
    pair = start({}, {}, config=config, usual={"train.devices": 1})
    assert [process.wait(150) for process in pair] == [0, 0]
    alone = pb.run(config, out=tmp_path / "one")
    np.testing.assert_allclose(pb.load(tmp_path / "two").params, alone.params, atol=1e-5)


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_stops_both(start, tmp_path):
    pair = start(FOREVER, FOREVER)
    wait_for_checkpoint(tmp_path / "two", pair)
    pair[1].terminate()
    assert [process.wait(120) for process in pair] == [130, 130]
    run = pb.load(tmp_path / "two")
    assert checkpoint.latest(run.path).step == run.metrics["step"].max()


@pytest.mark.slow
def test_processes_with_different_data_refuse_to_train(start, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name * 999)
    pair = start({"data.path": tmp_path / "a"}, {"data.path": tmp_path / "b"})
    assert [process.wait(300) for process in pair] == [2, 2]
    assert "processes 0 and 1 differ in their data" in (tmp_path / "1.log").read_text()


@pytest.mark.slow
def test_a_process_that_never_starts_is_not_awaited_for_ever(start, tmp_path):
    [alone] = start({}, timeout=3)
    assert alone.wait(120) == 1
    assert "never started" in (tmp_path / "0.log").read_text()


def test_the_place_comes_from_slurm_unless_it_is_given(monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "3"}.items():
        monkeypatch.setenv(name, value)
    assert processes.launch() is None
    monkeypatch.setenv("PULLBACK_COORDINATOR", "localhost:1234")
    assert processes.launch() == ("localhost:1234", 4, 3, 120)
    monkeypatch.setenv("PULLBACK_PROCESSES", "2")
    with pytest.raises(pb.InputError, match="PULLBACK_RANK is 3"):
        processes.launch()
    monkeypatch.setenv("PULLBACK_COORDINATOR", "localhost")
    with pytest.raises(pb.InputError, match="HOST:PORT"):
        processes.launch()
