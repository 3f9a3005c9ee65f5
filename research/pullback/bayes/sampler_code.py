"""The machine code of NUTS, apart from its sources so that `lower` can start its build."""

from pathlib import Path

from pullback.native.standalone import Standalone

_PACKAGE = Path(__file__).parents[1]
SOURCES = [*_PACKAGE.glob("bayes/mcmc/nuts/*.py"), _PACKAGE / "native" / "vector.py"]

advance = Standalone(
    "pullback.bayes.mcmc.nuts.loop",
    "advance",
    SOURCES,
    "Compiling the sampler for this machine. This happens once and takes some seconds.",
)
