"""`pb.load`: whatever Pullback stored in a folder."""

import os
from pathlib import Path
from typing import Any

from pullback.errors import InputError
from pullback.runs.folder import MANIFEST, RunFolder
from pullback.runs.stored import Run
from pullback.runs.task import TASKS, task_named


def load(path: str | os.PathLike[str], *, model: Any = None, table: Any = None) -> Any:
    """Open a run, a sweep, or a saved posterior, fit or profile.

    Draws are saved without their data, which predictive draws, LOO and checks need. A run finds
    the data from its config.

    Args:
        path: The folder.
        model: For a saved posterior, the lowered model that it was sampled from.
        table: For a saved fit, the table that it was fitted to.

    Returns:
        A `Run`, `Sweep`, `Posterior`, `Fit` or `NetworkProfile`, as the folder holds.

    Examples:
        >>> posterior.save("draws")
        >>> pb.load("draws", model=density).loo()
    """
    opened = _open(path)
    if model is not None or table is not None:
        _attach(opened.result if isinstance(opened, Run) else opened, model, table)
    return opened


def _attach(result: Any, model: Any, table: Any) -> None:
    from pullback.bayes.posterior.result import Posterior
    from pullback.regression.result import Fit

    if isinstance(result, Posterior) and table is None:
        result.attach(lambda: model)
        _ = result.fitted.density  # other data are refused now, and not on first use
    elif isinstance(result, Fit) and model is None:
        _ = result.on_table(lambda: table).spec
    else:
        raise InputError("load takes model= only for a posterior, and table= only for a fit.")


def _open(path: str | os.PathLike[str]) -> Any:
    folder = RunFolder(Path(path).expanduser())
    if os.path.exists(folder / "sweep.json"):
        from pullback.runs.sweep.result import Sweep

        return Sweep(folder.path)
    if not os.path.exists(folder / MANIFEST):
        if os.path.exists(folder / "profile.json"):
            from pullback.measure.network.result import NetworkProfile

            return NetworkProfile.stored_in(folder)
        for task in map(task_named, TASKS):
            if task.saved_as and os.path.exists(folder / task.saved_as):
                return task.load(folder)
    return Run(RunFolder.open(path))
