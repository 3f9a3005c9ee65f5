"""Results survive interrupts and full disks, and status and exit code say what happened."""

import json
import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest

import pullback as pb
from pullback.bayes.mcmc import sample
from pullback.display.figures import Plot
from pullback.runs.sweep.result import failure_file, status_of
from pullback.train.curves import plot_loss
from pullback.train.signals import interruptible

STORED = Path(__file__).parents[1] / "fixtures/format_1"
COMMAND = [sys.executable, "-m", "pullback"]


def status(run):
    return json.loads(Path(run, "run.json").read_text())["status"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def sampler(monkeypatch, tmp_path):
    """Makes the sample task give stored draws, whole or marked as interrupted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Plot, "savefig", lambda self, path, format: path.write_bytes(b"picture"))

    def use(interrupted):
        posterior = pb.load(STORED / "posterior_alone")
        posterior.method.interrupted = interrupted
        monkeypatch.setattr(sample, "run_sampler", lambda *_: posterior)

    return use


def test_part_of_the_draws_never_replaces_all_of_them(sampler, cli):
    sampler(interrupted=True)
    assert cli("run", "radon_sample", "--out", "r").exit_code == 130
    assert status("r") == "interrupted" and pb.load("r").interrupted
    sampler(interrupted=False)
    assert cli("run", "r", "--resume").exit_code == 0
    before = contents("r")
    sampler(interrupted=True)
    outcome = cli("run", "r", "--resume")
    assert outcome.exit_code == 130 and "is kept" in outcome.stderr
    assert contents("r") == before and status("r") == "finished"


def test_what_was_saved_last_is_what_loads(tmp_path):
    fit, posterior = pb.load(STORED / "fit_alone"), pb.load(STORED / "posterior_alone")
    fit.save(tmp_path)
    with pytest.raises(pb.InputError, match=r"already holds fit\.json"):
        posterior.save(tmp_path)
    for result in (posterior, fit):
        result.save(tmp_path, overwrite=True)
        assert type(pb.load(tmp_path)) is type(result) and len(os.listdir(tmp_path)) == 2


def test_a_save_that_would_not_load_is_refused(toy):
    pb.run(toy, out="r")
    with pytest.raises(pb.InputError, match="holds a toy run"):
        pb.load(STORED / "posterior_alone").save("r", overwrite=True)


@pytest.mark.parametrize(("fault", "code"), [("full_disk", 1), ("late_input", 2)])
def test_a_resume_that_dies_on_the_way_is_recorded_as_failed(toy, cli, fault, code):
    assert cli("run", toy, f"fault={fault}", "fault_step=5", "--out", "r").exit_code == 0
    assert cli("run", "r", "--resume", "train.steps=9").exit_code == code
    assert status("r") == "failed" and pb.load("r").config.train.steps == 9


def test_a_sweep_believes_a_run_that_has_finished_since_it_failed(toy):
    run = pb.run(toy, out="r").path
    failure_file(run).write_text("r is in use by a run that is still going\n")
    assert status_of(run) == ("finished", None)


def test_a_refused_folder_gets_no_lock_file(toy):
    with pytest.raises(pb.InputError, match="holds files"):
        pb.run(toy, out=".")
    assert os.listdir() == ["toy.toml"]


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_follow_the_umask(sampler, umask):
    sampler(interrupted=False)
    previous = os.umask(umask)
    try:
        pb.run("radon_sample", out="r")
        pb.load(STORED / "transformer_adamw").export("exported")
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in Path().rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_model_file_is_named_before_it_runs(cli, tmp_path):
    (tmp_path / "mine.py").write_text("import sys; print('it ran', file=sys.stderr)")
    (tmp_path / "base.toml").write_text('task = "sample"\nmodel.source = "mine.py:f"')
    outcome = cli("gradcheck", tmp_path / "base.toml")
    assert outcome.stderr.startswith(f"Executing {tmp_path / 'mine.py'}\nit ran\n")


def test_an_interrupt_that_the_garbage_collector_drops_still_stops_the_run(toy, cli):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("run", toy, "fault=signal_in_collection", "--out", "a").exit_code == 130
        with pytest.raises(KeyboardInterrupt):
            pb.run(toy, {"fault": "signal_in_collection"}, out="b")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status("a") == status("b") == "interrupted"


def test_an_interrupt_leaves_no_timer_for_the_exit_to_wait_for():
    with pytest.raises(KeyboardInterrupt), interruptible():
        (timer := threading.Timer(20, print)).start()
        signal.raise_signal(signal.SIGTERM)
    assert timer.finished.is_set()


@pytest.mark.parametrize("module", ["click", "pullback.runs.run"])
def test_a_signal_during_start_up_exits_with_130(toy, module):
    script = (
        "import os, sys; from pullback.__main__ import main\n"
        f"sys.modules.pop({module!r}, None)\n"
        f"sys.addaudithook(lambda event, args: event == 'import' and args[0] == {module!r}"
        " and os.kill(os.getpid(), 15))\n"
        "main()"
    )
    command = [sys.executable, "-c", script, "run", "lenet5", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, json.loads(done.stdout)) == (130, {"error": "interrupted"})


@pytest.mark.parametrize(
    ("arguments", "code"), [(["fault=chatter", "--json"], 0), ([], 0), (["fault=input"], 2)]
)
def test_a_reader_that_has_left_changes_no_status(toy, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "run", toy, "--out", "r", *arguments]
    done = subprocess.run(command, stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == code and (code or status("r") == "finished")


@pytest.mark.parametrize(("logged", "lines"), [([6], 2), ([1, 2, 3, 4, 5, 6], 3)])
def test_the_loss_plot_shows_each_evaluations_training_loss(monkeypatch, logged, lines):
    rows = [{"step": step, "loss": 0.5} for step in logged]
    rows += [{"step": step, "train_loss": 6 / step, "validation_loss": 1} for step in (2, 4, 6)]
    drawn = []
    monkeypatch.setattr(Plot, "write", lambda plot, path: drawn.extend(plot.axes[0].lines))
    plot_loss(pd.DataFrame(rows), ["validation"], None)
    curves = {line.get_label(): list(line.get_ydata()) for line in drawn}
    assert curves["training"] == [3, 1.5, 1] and len(curves) == lines
