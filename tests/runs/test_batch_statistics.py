"""Batch norm's state through the trainer: devices, resuming, fine-tuning and evaluation."""

import subprocess
import sys

import numpy as np
import pytest

import pullback as pb

LAYERS = [{"kind": "conv", "channels": 4}, {"kind": "batch_norm"}, {"kind": "global_avg_pool"}]
MEAN = "state:batch_norm1.running_mean"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    images = rng.integers(100, size=(80, 6, 6)) + 40 * labels[:, None, None]
    np.savez(path := tmp_path_factory.mktemp("data") / "set.npz", x=images, y=labels)
    train = {"steps": 40, "batch_size": 8, "optimizer": "sgd", "lr": 0.1, "label_smoothing": 0.2}
    return {
        "task": "cnn",
        "model": {"layers": LAYERS, "input_size": 6},
        "data": {"path": str(path), "validation": 0.2},
        "train": train | {"devices": 1},
    }


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    return pb.run(config, out=tmp_path_factory.mktemp("run"))


def test_evaluation_uses_the_moving_averages_and_no_smoothing(trained):
    scores = trained.evaluate()
    assert scores.accuracy == 1 and trained.weights()[MEAN].all()
    assert scores.cross_entropy == pytest.approx(trained.results["validation_loss"], rel=1e-4)
    least = -0.9 * np.log(0.9) - 0.1 * np.log(0.1)  # the entropy of a smoothed label
    assert scores.cross_entropy < least < trained.results["train_loss"]


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "batch"), [(2, 100), (1, 63)])
def test_a_short_batch_has_the_statistics_of_its_own_examples(config, devices, batch, tmp_path):
    layers = [{"kind": "global_avg_pool"}, {"kind": "batch_norm", "momentum": 1}]
    keys = {"model.layers": layers, "train.epochs": 1, "train.lr": 0, "train.devices": devices}
    whole, short = (
        pb.run(config, keys | {"train.batch_size": size}, out=tmp_path / str(size)).weights()[MEAN]
        for size in (64, batch)  # there are 64 images, and a last batch of one changes nothing
    )
    np.testing.assert_allclose(short, whole, atol=1e-5 if batch > 64 else 0.02)


def test_a_resumed_run_ends_with_the_same_statistics(config, trained, tmp_path):
    pb.run(config, {"train.steps": 13}, out=tmp_path / "run")
    resumed = pb.run(config, out=tmp_path / "run", resume=True)
    np.testing.assert_equal(resumed.weights(), trained.weights())


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"train.finetune": "dense"}, {"train.freeze": ["batch_*"]}])
def test_frozen_batch_norm_keeps_its_statistics(config, trained, keys, tmp_path):
    keys |= {"model.weights": str(trained.path), "train.steps": 2}
    tuned, before = pb.run(config, keys, out=tmp_path / "run").weights(), trained.weights()
    same = {name for name in before if np.array_equal(tuned[name], before[name])}
    assert {MEAN, "batch_norm1.weight"} <= same and "head.weight" not in same


@pytest.mark.slow
def test_devices_share_their_statistics(config, trained, tmp_path):
    command = ["run", trained.path / "config.toml", "train.devices=2", "--out", tmp_path / "run"]
    done = subprocess.run([sys.executable, "-m", "pullback", *command], capture_output=True)
    assert done.returncode == 0 and b"CPU device(s), not" not in done.stderr
    for name, value in pb.load(tmp_path / "run").weights().items():
        np.testing.assert_allclose(value, trained.weights()[name], atol=2e-4, err_msg=name)
