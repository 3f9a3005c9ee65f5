"""What a model's sites are: their roles, shapes and plates, found without computing anything."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.model.tracing.marks import has_discrete_support
from pullback.errors import InputError

Role = Literal["latent", "observed", "factor", "deterministic"]
T = TypeVar("T")

TAG = "pullback_tag"  # in `infer`: anything that the model's author wants back in `SiteInfo`
NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)
_CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic)
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


@dataclass(frozen=True)
class SiteInfo:
    """`plates` has a name or None for each axis. The last `event_dim` axes share one term.

    The first axis of a site `in_scan` runs over the steps, which are taken from its end if the scan
    runs `in_reverse`. A site is `replicable` if its draws are like its data, as censored or
    weighted data are not. The terms of a `scaled` site are multiplied by a handler.
    """

    role: Role
    shape: tuple[int, ...]
    plates: tuple[str | None, ...]
    event_dim: int = 0
    discrete: bool = False
    categorical: bool = False
    replicable: bool = True
    distribution: str = ""
    in_control_flow: bool = False
    in_scan: bool = False
    in_reverse: bool = False
    scaled: bool = False
    tag: Any = field(default=None, compare=False)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]

    @property
    def dtype(self) -> type:
        return int if self.discrete else float


def with_role(sites: Mapping[str, SiteInfo], *roles: Role) -> list[str]:
    return [name for name, site in sites.items() if site.role in roles]


def marking_data_if_possible(run: Callable[[handlers.Marks], T]) -> tuple[T, handlers.Marks]:
    """What `run` gives with every statement marked, or else with the latent ones alone.

    A marked statement returns a traced value, and a model may pass its data on to NumPy.
    """
    try:
        return run("all"), "all"
    except (InputError, Warning, MemoryError):
        raise
    except Exception:
        pass  # if the marks were not to blame, it is raised again
    return run("latent"), "latent"


def describe(messages: Mapping[str, handlers.Site]) -> dict[str, SiteInfo]:
    """The sites among the messages of one run of a model, in its order."""
    sizes = {name: m["args"][0] for name, m in messages.items() if m["type"] == "plate"}
    found = {}
    for name, message in messages.items():
        if message["type"] == "sample":
            found[name] = _sample_site(message, sizes)
        elif message["type"] == "deterministic" and isinstance(message["value"], NUMBERS):
            shape = jnp.shape(message["value"])
            # It does not say which of its axes are events, so the plates' sizes do.
            plates = _plates(message, shape, range(len(shape)), sizes)
            found[name] = SiteInfo("deterministic", shape, plates)
    return found


def _sample_site(message: handlers.Site, sizes: Mapping[str, int]) -> SiteInfo:
    whole, own = message["fn"], unwrapped(message["fn"])
    role: Role = "observed" if message["is_observed"] else "latent"
    shape = jnp.shape(message["value"])
    # Data may have more axes than their distribution, or fewer. `check_shapes` reports a misfit.
    with contextlib.suppress(ValueError):
        shape = np.broadcast_shapes(shape, tuple(whole.shape()))
    in_control_flow = bool(message.get("_control_flow_done"))
    return SiteInfo(
        "factor" if isinstance(own, dist.Unit) else role,
        shape,
        _plates(message, shape, range(whole.event_dim, whole.event_dim + 1), sizes),
        whole.event_dim,
        has_discrete_support(whole),
        # A distribution may declare these two as attributes. NumPyro's own do not.
        getattr(own, "categorical", isinstance(own, _CATEGORICAL)),
        getattr(own, "replicable", not isinstance(own, _CENSORED)),
        type(own).__name__,
        in_control_flow,
        in_control_flow and handlers.STEP in message["infer"],
        bool(message["infer"].get(handlers.IN_REVERSE)),
        message["scale"] is not None,
        message["infer"].get(TAG),
    )


def _plates(
    message: handlers.Site, shape: tuple[int, ...], event_dims: range, sizes: Mapping[str, int]
) -> tuple[str | None, ...]:
    """The plate of each axis, for the first number of event axes at which all the sizes agree."""
    frames = message.get("cond_indep_stack", ())
    for event_dim in event_dims:
        axes = {len(shape) - event_dim + frame.dim: frame.name for frame in frames}
        if all(axis >= 0 and shape[axis] == sizes.get(name) for axis, name in axes.items()):
            return tuple(map(axes.get, range(len(shape))))
    return (None,) * len(shape)
