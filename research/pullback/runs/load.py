"""`pb.load`: whatever Pullback stored in a folder."""

import os
from pathlib import Path
from typing import Any

from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.registry import TASKS, task_named
from pullback.runs.stored import Run


def load(path: str | os.PathLike[str]) -> Any:
    """Open a run folder as a `Run`; also a sweep, or a posterior or fit saved on its own."""
    folder = RunFolder(Path(path).expanduser())
    if os.path.exists(folder / "sweep.json"):
        from pullback.runs.sweep.result import Sweep

        return Sweep(folder.path)
    if not os.path.exists(folder / MANIFEST):
        for task in map(task_named, TASKS):
            if task.saved_as and os.path.exists(folder / task.saved_as):
                return task.load(folder)
    return Run(RunFolder.open(path))
