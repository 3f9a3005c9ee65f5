"""Every kind of term that is written as a call, by its name."""

from pullback.regression.terms.autoregression import Autoregression
from pullback.regression.terms.gaussian_process import GaussianProcess
from pullback.regression.terms.monotonic import Rank
from pullback.regression.terms.smooths import Smooth, Tensor
from pullback.regression.terms.term import Special, SpecialVariable

TERMS: dict[str, type[Special]] = {
    "s": Smooth,
    "t2": Tensor,
    "gp": GaussianProcess,
    "ar": Autoregression,
}
VARIABLES: dict[str, type[SpecialVariable]] = {"mo": Rank}

# Those of brms and mgcv that are refused, each with what comes nearest.
UNSUPPORTED = {
    **dict.fromkeys(("me", "mi", "cs", "mm", "mmc", "car", "sar", "fcor", "cosy", "unstr"), ""),
    **dict.fromkeys(("te", "ti"), " As in brms, write t2()."),
    **dict.fromkeys(("ma", "arma"), " There is ar(), of any order."),
    "gr": " It stands after a bar, as in (1 | gr(g, cov=A)).",
}
