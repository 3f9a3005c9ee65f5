import itertools
import shutil
import signal

import numpy as np
import pytest

from pullback.errors import InputError, RunFailed
from pullback.train import checkpoint, devices, loop, step

from . import toy


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "plot_loss", lambda *_: None)
    return lambda name="run": toy.Record(tmp_path / name)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


def at_load(number, action):
    loads = itertools.count(1)
    return toy.Points(43, on_load=lambda batch: action(batch) if next(loads) == number else None)


def test_it_learns_and_validation_counts_each_example_once(tmp_path):
    run = toy.Record(tmp_path)
    end = toy.train(run, epochs=8)
    assert (end.step, end.epoch, end.offset) == (48, 8, 0)
    assert end.metrics["validation_accuracy"] > 0.85
    direct = toy.loss(run.weights(), toy.Points(21, seed=2).load(np.arange(21), None), None)
    assert end.metrics["validation_loss"] == pytest.approx(float(direct["loss"].mean()), rel=1e-5)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "keys",
    [
        {"schedule": "cosine", "schedule_steps": 20, "warmup_steps": 3, "clip": 0.5},
        {"optimizer": "sgd", "schedule": "plateau", "eval_every": 2, "accumulate": 2},
        {"optimizer": "muon", "weight_decay": 0.1},
    ],
)
@pytest.mark.one_in(3)
def test_twenty_steps_equal_seven_and_thirteen(record, keys):
    whole, parts = record("whole"), record("parts")
    toy.train(whole, steps=20, **keys)
    toy.train(parts, steps=7, **keys)
    toy.train(parts, steps=20, resume=True, **keys)
    assert_same_bits(whole.weights(), parts.weights())
    later = [
        run.metrics().query("step > 7").filter(regex="^(?!.*second)").reset_index(drop=True)
        for run in (whole, parts)
    ]
    assert later[0].equals(later[1])


@pytest.mark.parametrize(("number", "load"), [(signal.SIGINT, 8), (signal.SIGTERM, 6)])
def test_a_signal_saves_and_the_resumed_run_is_exact(record, number, load):
    whole, parts = record("whole"), record("parts")
    keys = {"steps": 20, "schedule": "plateau"}
    expected = toy.train(whole, **keys)
    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        toy.train(parts, at_load(load, lambda _: signal.raise_signal(number)), **keys)
    assert signal.getsignal(number) is before
    assert checkpoint.latest(parts.path).step in (load, load + 1)
    assert toy.train(parts, resume=True, **keys).plateau == expected.plateau
    assert_same_bits(whole.weights(), parts.weights())


@pytest.mark.slow
def test_a_sharded_run_resumes_unsharded_and_back_with_a_gpus_queue(record, monkeypatch):
    whole, parts = record("whole"), record("parts")
    toy.train(whole, steps=14, devices=1)
    toy.train(parts, steps=3, devices=2, shard=True)
    with monkeypatch.context() as patch:
        patch.setattr(step, "backend", lambda *_: devices._backend("gpu", 1, False))
        toy.train(parts, steps=11, devices=1, resume=True)
    toy.train(parts, steps=14, devices=2, shard=True, resume=True)
    for name, value in whole.weights().items():
        np.testing.assert_allclose(parts.weights()[name], value, atol=2e-6)


def test_a_signal_during_the_last_save_is_not_lost(record, monkeypatch):
    run, save = record(), checkpoint.save
    monkeypatch.setattr(checkpoint, "save", lambda *a: (signal.raise_signal(15), save(*a)))
    with pytest.raises(KeyboardInterrupt):
        toy.train(run, steps=1)
    assert checkpoint.latest(run.path).step == 1


def test_a_non_finite_loss_names_its_step_and_keeps_the_checkpoint(record):
    run = record()
    with pytest.raises(RunFailed, match=r"nan at step 9\b.*step 6 is kept"):
        toy.train(run, at_load(9, lambda batch: batch["x"].fill(np.nan)), steps=20)
    assert checkpoint.latest(run.path).step == 6


@pytest.mark.slow
def test_weights_ruined_by_the_last_update_are_not_saved(record):
    def finite_with_nan_gradient(params, batch, keys):
        return {
            "loss": toy.loss(params, batch, keys)["loss"] + (0 * params["out.weight"][0, 0]) ** 0.5
        }

    run = record()
    with pytest.raises(RunFailed, match="gradient is not finite at step 1"):
        toy.train(run, loss=finite_with_nan_gradient, steps=3, checkpoint_every=1)
    assert checkpoint.saved_steps(run.path) == []


def test_zero_epochs_write_the_initial_weights(record):
    run = record()
    assert toy.train(run, epochs=0).step == 0
    assert_same_bits(run.weights(), toy.init())


def test_frozen_tensors_keep_their_bits_and_have_no_state(record):
    run = record()
    toy.train(run, steps=4, freeze=("hidden",), weight_decay=0.1)
    changed = {k for k, v in run.weights().items() if not np.array_equal(v, toy.init()[k])}
    assert changed == {"out.weight"}
    assert not any("hidden" in name for name in checkpoint.latest(run.path).optimizer_state())


def test_the_short_last_batch_does_not_recompile(record):
    traces = []

    def counted(params, batch, keys):
        traces.append(keys is None)
        return toy.loss(params, batch, keys)

    toy.train(record(), loss=counted, epochs=2, schedule="cosine")
    assert sorted(traces) == [False, True]


@pytest.mark.parametrize(
    "keys", [{"batch_size": 4, "accumulate": 2}, {"time_phases": True}, {"devices": 2}]
)
def test_other_ways_to_run_a_step_give_the_same_weights(record, keys):
    plain, other = record("plain"), record("other")
    toy.train(plain, epochs=2, devices=1)
    end = toy.train(other, epochs=2, **keys)
    for name, value in plain.weights().items():
        np.testing.assert_allclose(other.weights()[name], value, atol=2e-6)
    timed = {"load", "forward", "backward", "update"} if "time_phases" in keys else set()
    assert set(end.phases) == timed


def test_the_rate_falls_when_validation_stalls(record):
    run = record()
    toy.train(run, steps=6, lr=1e-12, schedule="plateau", eval_every=2, log_every=1)
    assert list(run.metrics()["lr"].dropna()) == [1e-12] * 4 + [5e-13] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *[({"device": "gpu"}, "finds no GPU")] * (shutil.which("nvidia-smi") is None),
        ({"freeze": ("hiden",)}, "matches no tensor"),
        ({"freeze": ("*",)}, "nothing to train"),
    ],
)
def test_impossible_settings_are_refused(record, keys, message):
    with pytest.raises(InputError, match=message):
        toy.train(record(), steps=1, **keys)


def test_a_resume_cannot_go_back_or_change_optimiser(record):
    run = record()
    toy.train(run, steps=3)
    with pytest.raises(InputError, match="already at step 3"):
        toy.train(run, steps=2, resume=True)
    with pytest.raises(InputError, match="does not fit"):
        toy.train(run, steps=5, resume=True, optimizer="sgd")
