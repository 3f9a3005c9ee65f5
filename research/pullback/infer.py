"""`numpyro.infer`, with `MCMC`, `NUTS`, `Predictive` and `log_likelihood` run by Pullback.

Every other name and submodule is NumPyro's.
"""

import importlib
import pkgutil
import sys
import types
from typing import Any

import numpyro.infer

from pullback.bayes.compat.kernel import NUTS
from pullback.bayes.compat.mcmc import MCMC
from pullback.bayes.compat.predictive import Predictive, log_likelihood

__all__ = ["MCMC", "NUTS", "Predictive", "log_likelihood"]

_OURS = {
    "hmc": {"NUTS": NUTS},
    "mcmc": {"MCMC": MCMC},
    "util": {"Predictive": Predictive, "log_likelihood": log_likelihood},
}


def _submodule(name: str) -> types.ModuleType:
    """NumPyro's own, or a copy of it with our classes in the place of those that it defines."""
    theirs = importlib.import_module(f"numpyro.infer.{name}")
    if name not in _OURS:
        return theirs
    module = types.ModuleType(f"{__name__}.{name}")
    vars(module).update(vars(theirs) | _OURS[name] | {"__name__": module.__name__})
    return module


# `import` looks in `sys.modules` before it asks for a package, as `os.path` relies on.
for _found in pkgutil.iter_modules(numpyro.infer.__path__):
    sys.modules[f"{__name__}.{_found.name}"] = globals()[_found.name] = _submodule(_found.name)
__all__ += [name for name in numpyro.infer.__all__ if name not in __all__]  # for `import *`


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pullback.infer' has no attribute {name!r}")
    return getattr(numpyro.infer, name)
