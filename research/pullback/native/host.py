"""JAX's CPU backend, which it lacks when it is told to use only another platform."""

from typing import Any

import jax

from pullback.errors import InputError

NO_CPU = (
    "JAX was started without its CPU backend. Add it to the platforms, as in "
    'JAX_PLATFORMS=cuda,cpu or numpyro.set_platform("cuda,cpu")'
)


def cpu_device() -> Any:
    """This process's first CPU device, or None, which leaves `jax.default_device` to JAX."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def require_cpu(what: str) -> None:
    if cpu_device() is None:
        raise InputError(f"{what} needs a CPU, but {NO_CPU}")
