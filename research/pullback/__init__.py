"""Is a JAX model's gradient right, where does its time go, and how fast can it be made?

Each name loads its module on first use, so that importing the package costs almost nothing.
"""

import gc
import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_PUBLIC = {
    "InputError": "errors",
    "Problem": "train.problem",
    "RunFailed": "errors",
    "SamplingWarning": "bayes.posterior.advice",
    "compare": "bayes.posterior.loo.compare",
    "find_nan": "jaxprs.nan",
    "fit": "regression.fit",
    "gradcheck": "measure.gradcheck.check",
    "language_model": "language.sources",
    "laplace": "bayes.modes.laplace",
    "load": "runs.load",
    "lower": "bayes.model.density",
    "optimize": "bayes.modes.optimize",
    "pathfinder": "bayes.modes.pathfinder",
    "profile": "runs.instruments",
    "radon": "runs.model_source",
    "repeated": "measure.timer",
    "report": "runs.report.page",
    "run": "runs.run",
    "sample": "bayes.mcmc.sample",
    "sample_prior": "bayes.predictive.prior",
    "sweep": "runs.sweep.runner",
    "time_contenders": "measure.timer",
    "workloads": "runs.instruments",
}
__all__ = list(_PUBLIC)

if TYPE_CHECKING:
    from pullback.bayes.mcmc.sample import sample as sample
    from pullback.bayes.model.density import lower as lower
    from pullback.bayes.modes.laplace import laplace as laplace
    from pullback.bayes.modes.optimize import optimize as optimize
    from pullback.bayes.modes.pathfinder import pathfinder as pathfinder
    from pullback.bayes.posterior.advice import SamplingWarning as SamplingWarning
    from pullback.bayes.posterior.loo.compare import compare as compare
    from pullback.bayes.predictive.prior import sample_prior as sample_prior
    from pullback.errors import InputError as InputError
    from pullback.errors import RunFailed as RunFailed
    from pullback.jaxprs.nan import find_nan as find_nan
    from pullback.language.sources import language_model as language_model
    from pullback.measure.gradcheck.check import gradcheck as gradcheck
    from pullback.measure.timer import repeated as repeated
    from pullback.measure.timer import time_contenders as time_contenders
    from pullback.regression.fit import fit as fit
    from pullback.runs.instruments import profile as profile
    from pullback.runs.instruments import workloads as workloads
    from pullback.runs.load import load as load
    from pullback.runs.model_source import radon as radon
    from pullback.runs.report.page import report as report
    from pullback.runs.run import run as run
    from pullback.runs.sweep.runner import sweep as sweep
    from pullback.train.problem import Problem as Problem


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'pullback' has no attribute {name!r}")
    return getattr(_imported(f"pullback.{_PUBLIC[name]}"), name)


def _imported(module: str) -> Any:
    """Without the garbage collector, which would spend a fifth of the time scanning JAX again."""
    # Python itself freezes a few hundred objects. More mean that the caller tunes the collector.
    if module in sys.modules or not gc.isenabled() or gc.get_freeze_count() > 1000:
        return importlib.import_module(module)
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.unfreeze()  # together they move everything to the oldest generation, unscanned
        gc.enable()


def __dir__() -> list[str]:
    return sorted([*_PUBLIC, "__version__"])
