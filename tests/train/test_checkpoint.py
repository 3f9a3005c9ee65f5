import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from pullback.errors import InputError, RunFailed
from pullback.migrations.runs import CHECKPOINT
from pullback.train import checkpoint


def save(run, step, keep=1):
    weights = {"w": np.full((30, 20), step, np.float32).T}
    return checkpoint.save(run, weights, {}, {"step": step}, {}, {"note": b"hello"}, keep)


def read_all(run):
    saved = checkpoint.latest(run)
    return saved.step, saved.weights()["w"][0, 0], saved.optimizer_state(), saved.file("note")


def test_only_the_newest_are_kept(tmp_path):
    for step in (9, 10, 11):
        save(tmp_path, step, keep=2)
    assert [checkpoint.latest(path).step for path in checkpoint.saved_steps(tmp_path)] == [10, 11]
    assert read_all(tmp_path) == (11, 11, {}, b"hello")


@pytest.mark.parametrize(
    "name", ["weights.safetensors", "optimizer.safetensors", "note", "checkpoint.json"]
)
def test_a_truncated_file_is_refused_by_name(tmp_path, name):
    path = save(tmp_path, 1) / name
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        read_all(tmp_path)


def test_one_changed_bit_and_a_newer_format_are_refused(tmp_path):
    folder = save(tmp_path, 1)
    raw = bytearray((folder / "weights.safetensors").read_bytes())
    raw[-1] ^= 1
    (folder / "weights.safetensors").write_bytes(raw)
    with pytest.raises(InputError, match="checksum"):
        read_all(tmp_path)
    (folder / "checkpoint.json").write_text(json.dumps({"format": CHECKPOINT.version + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        read_all(tmp_path)


def test_a_full_disk_leaves_the_last_good_one(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = save(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunFailed, match="No space left"):
        save(tmp_path, 2)
    assert read_all(tmp_path)[:2] == (1, 1) and list(first.parent.iterdir()) == [first]


def test_a_kill_during_a_save_leaves_the_last_good_one(tmp_path):
    save(tmp_path, 1)
    script = (
        "import os, pathlib, sys; from pullback.train import checkpoint\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "checkpoint.save(pathlib.Path(sys.argv[1]), {}, {}, {'step': 2}, {}, {}, 1)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert read_all(tmp_path)[:2] == (1, 1)
    save(tmp_path, 2)
    assert read_all(tmp_path)[:2] == (2, 2)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000002"]
