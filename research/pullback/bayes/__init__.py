"""NumPyro models as densities, NUTS and posteriors."""

import importlib
import sys

# ArviZ 1.x leaves a lazy NumPyro behind. If a submodule is imported before the package itself, it
# is then loaded twice, and `numpyro.factor` fails.
if "numpyro" in sys.modules:
    importlib.import_module("numpyro")
