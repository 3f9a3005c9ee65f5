"""The versions and hardware that a run records. Nothing here starts a JAX backend."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pullback
from pullback.native.cores import usable_cores

_PACKAGES = ("jax", "jaxlib", "numpy", "numba", "numpyro", "optax", "pandas")


def versions() -> dict[str, str]:
    found = {"pullback": pullback.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = match[1]
    cores = usable_cores()
    return {
        "processor": processor,
        "cores": cores,
        "system": f"{platform.system()} {platform.machine()}",
    }
