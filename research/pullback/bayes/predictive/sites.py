"""What a model's sites are: their roles, shapes and plates, found without computing anything."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.precision import Precision
from pullback.errors import InputError

Model = Callable[[], Any]
Role = Literal["latent", "observed", "factor", "deterministic"]

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
_CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic)
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


@dataclass(frozen=True)
class Site:
    """`plates` has a name or None for each axis. The last `event_dim` axes share one term."""

    role: Role
    shape: tuple[int, ...]
    plates: tuple[str | None, ...]
    discrete: bool = False
    event_dim: int = 0
    in_control_flow: bool = False
    distribution: str = ""
    replicable: bool = True  # Its draws are like its data, which censored or weighted data are not.
    categorical: bool = False

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]

    @property
    def dtype(self) -> type:
        return int if self.discrete else float


def unwrapped(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution under any expansion, mask or change of event shape."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def role_of(site: handlers.Site) -> Role | None:
    if site["type"] == "deterministic":
        return "deterministic" if isinstance(site["value"], _NUMBERS) else None
    if site["type"] != "sample":
        return None
    if isinstance(unwrapped(site["fn"]), dist.Unit):
        return "factor"
    return "observed" if site["is_observed"] else "latent"


def full_shape(site: handlers.Site) -> tuple[int, ...]:
    """A sample site's shape. Data may have more axes than their distribution, or fewer."""
    return np.broadcast_shapes(jnp.shape(site["value"]), tuple(site["fn"].shape()))


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    """Around a trace of a model. A failure means that new arguments do not suit it."""
    try:
        yield
    except (InputError, Warning, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"the model failed with {type(error).__name__}: {cause}.") from error


def survey(model: Model, precision: Precision) -> dict[str, Site]:
    """The model's sites, in its order."""
    found: dict[str, Site] = {}

    def placeholder(site: handlers.Site) -> Any:
        shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
        return jnp.zeros(shape, int if _is_discrete(site["fn"]) else float)

    def record() -> None:
        messages = handlers.run_model(model, placeholder)
        sizes = {name: m["args"][0] for name, m in messages.items() if m["type"] == "plate"}
        for name, message in messages.items():
            if role := role_of(message):
                found[name] = _described(message, role, sizes)

    with failures_explained(), precision.tracing():
        jax.make_jaxpr(record)()
    return found


def _is_discrete(distribution: dist.Distribution) -> bool:
    """A user's own distribution may declare no support."""
    try:
        return bool(distribution.support.is_discrete)
    except (AttributeError, NotImplementedError):
        return False


def _described(message: handlers.Site, role: Role, sizes: dict[str, int]) -> Site:
    sampled = role != "deterministic"
    shape = full_shape(message) if sampled else jnp.shape(message["value"])
    event_dim = message["fn"].event_dim if sampled else 0
    frames = message.get("cond_indep_stack", ())
    # A deterministic site does not say which of its axes are events, so the plates' sizes do.
    for events in [event_dim] if sampled else range(len(shape)):
        axes = {len(shape) - events + frame.dim: frame.name for frame in frames}
        if all(axis >= 0 and shape[axis] == sizes.get(name) for axis, name in axes.items()):
            break
    else:
        axes = {}
    plates = tuple(axes.get(axis) for axis in range(len(shape)))
    discrete = sampled and _is_discrete(message["fn"])
    in_control_flow = bool(message.get("_control_flow_done"))
    own = unwrapped(message["fn"]) if sampled else None
    name = type(own).__name__ if sampled else ""
    # A distribution may declare these two as attributes. NumPyro's own do not.
    replicable = getattr(own, "replicable", not isinstance(own, _CENSORED))
    categorical = getattr(own, "categorical", isinstance(own, _CATEGORICAL))
    return Site(
        role, shape, plates, discrete, event_dim, in_control_flow, name, replicable, categorical
    )
