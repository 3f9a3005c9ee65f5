import os
from pathlib import Path

import pytest

from pullback.runs.task import TASKS


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """Registers the toy task, and moves to an empty folder that holds toy.toml."""
    folder = Path(__file__).parent / "toy"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setitem(TASKS, "toy", "toy_task")
    monkeypatch.chdir(tmp_path)
    Path("toy.toml").write_text('task = "toy"\n[train]\nsteps = 3\n')
    return "toy.toml"
