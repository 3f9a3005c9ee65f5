"""`numpyro.infer`, with `MCMC` and `NUTS` on Pullback's sampler. Every other name is NumPyro's."""

from typing import Any

import numpyro.infer
from numpyro.infer import (
    Predictive,
    init_to_feasible,
    init_to_mean,
    init_to_median,
    init_to_sample,
    init_to_uniform,
    init_to_value,
    log_likelihood,
)

from pullback.bayes.compat.kernel import NUTS
from pullback.bayes.compat.mcmc import MCMC

__all__ = [
    "MCMC",
    "NUTS",
    "Predictive",
    "init_to_feasible",
    "init_to_mean",
    "init_to_median",
    "init_to_sample",
    "init_to_uniform",
    "init_to_value",
    "log_likelihood",
]


def __getattr__(name: str) -> Any:
    if name not in numpyro.infer.__all__:
        raise AttributeError(f"module 'pullback.infer' has no attribute {name!r}")
    return getattr(numpyro.infer, name)
