"""The effect handlers and settings under which a model is run for tracing."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions import Distribution, SineBivariateVonMises, Unit, biject_to, constraints
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import _PYRO_STACK, Messenger

from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.model.tracing.bivariate_von_mises import log_normaliser
from pullback.bayes.model.tracing.containers import is_column
from pullback.bayes.model.tracing.marks import has_discrete_support, marked
from pullback.errors import InputError, Unsupported
from pullback.ir.lowering.hooks import guarding

Site = dict[str, Any]
Marks = Literal["none", "latent", "all"]  # the sample statements that leave a mark in the jaxpr

# NumPyro's handler stack is global, so one model runs at a time.
_LOCK = threading.RLock()
_JACOBIAN_OF = "pullback_jacobian_of"
STEP = "_scan_current_index"  # NumPyro's, in `infer`
IN_REVERSE = "pullback_in_reverse"  # in `infer`: the site is in a scan that runs backwards
RENAMED_OUTSIDE = "pullback_renamed_outside"  # in `infer`: NumPyro cannot set this site


@contextlib.contextmanager
def abstractly() -> Iterator[None]:
    """No eager JAX: NumPyro's own check of arguments would compile each comparison."""
    with _LOCK, guarding(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Out-of-support values")  # `checks` says which
        original, thread = Distribution.validate_args, threading.get_ident()

        def validate_args(self: Distribution, strict: bool = True) -> None:
            if threading.get_ident() == thread:
                _validate_with_numpy(self)
            else:
                original(self, strict)

        with (
            mock.patch.object(Distribution, "validate_args", validate_args),
            mock.patch.object(SineBivariateVonMises, "norm_const", property(log_normaliser)),
        ):
            yield


def _validate_with_numpy(distribution: Distribution) -> None:
    """Arguments that are plain data. NaN passes, since its row may be masked."""
    for name, constraint in distribution.arg_constraints.items():
        value = vars(distribution).get(name)
        if (
            value is None
            or isinstance(value, jax.core.Tracer)
            or constraints.is_dependent(constraint)
        ):
            continue
        array = np.asarray(value)
        valid = constraint(array)
        if not isinstance(valid, jax.core.Tracer) and not np.all(valid):
            unknown = np.isnan(array).any(axis=tuple(range(-constraint.event_dim, 0)))
            if (wrong := ~np.asarray(valid) & ~unknown).any():
                raise InputError(
                    f"{type(distribution).__name__} got {name} = {array[wrong][0]}, "
                    f"which is outside {constraint}"
                )


class Fixed(Messenger):
    """A density is one fixed function: no subsampling, and one key for any module's shapes."""

    def process_message(self, message: Site) -> None:
        if message["type"] == "prng_key" and message["kwargs"]["rng_key"] is None:
            message["value"] = jax.random.key(0)
        elif message["type"] == "control_flow" and message["fn"] is scan_wrapper:
            body, *others = message["args"]
            message["args"] = _keeping_int32(body), *others
        elif message["type"] == "plate" and message["args"][1] not in (None, message["args"][0]):
            raise Unsupported(
                f"plate {message['name']!r} subsamples, so the density would be random. "
                "Remove its subsample_size."
            )


class _SetLatent(Messenger):
    """Gives each latent site the value `value_of(site)`, under the name that it ends up with."""

    def __init__(
        self, model: Callable[[], Any], value_of: Callable[[Site], Any], marks: Marks
    ) -> None:
        super().__init__(model)
        self._value_of, self._marks = value_of, marks

    def process_message(self, message: Site) -> None:
        if message["type"] == "control_flow":
            # The body runs cut off from the handlers around it, which rename its sites afterwards.
            scopes = [each for each in reversed(_PYRO_STACK) if isinstance(each, handlers.scope)]
            reverse = message["fn"] is scan_wrapper and bool(message["args"][4])
            substitute = functools.partial(self._in_body, scopes, reverse)
            message["kwargs"]["substitute_stack"].append(("substitute", substitute))
        elif message["type"] == "sample" and not message.get("_control_flow_done"):
            # A scan leaves its step in the user's own `infer` dict, which this site may share.
            message["infer"] = {k: v for k, v in message["infer"].items() if k != STEP}
            message["value"] = self._value(message)

    def _in_body(self, scopes: list[Messenger], reverse: bool, site: Site) -> None:
        if site["type"] != "sample":
            return
        renamed = {**site, "infer": {**site["infer"], IN_REVERSE: reverse}}
        for scope in scopes:
            scope.process_message(renamed)
        outside = {RENAMED_OUTSIDE: True} if renamed["name"] != site["name"] else {}
        site["infer"], site["value"] = renamed["infer"] | outside, self._value(renamed)

    def _value(self, site: Site) -> Any:
        value = self._value_of(site) if is_latent(site) else site["value"]
        wanted = self._marks == "all" or (self._marks == "latent" and is_latent(site))
        if wanted and not isinstance(unwrapped(site["fn"]), Unit):
            return marked(site["name"], site["fn"], value)
        return value


def _keeping_int32(body: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A carry that starts as int32 stays so, as it does in the float32 that it was written for."""

    def narrowed(old: Any, new: Any) -> Any:
        types = getattr(old, "dtype", None), getattr(new, "dtype", None)
        return new.astype(np.int32) if types == (np.int32, np.int64) else new

    def step(carry: Any, x: Any) -> Any:
        new, y = body(carry, x)
        structure: Any = jax.tree.structure(carry)
        alike = structure == jax.tree.structure(new)  # or JAX says what differs
        return jax.tree.map(narrowed, carry, new) if alike else new, y

    return step


def run_model(
    model: Callable[[], Any], value_of: Callable[[Site], Any], marks: Marks = "none"
) -> dict[str, Site]:
    """The model's sites, with each latent one set to `value_of(site)`. No value is a column."""
    sites = dict(handlers.trace(Fixed(_SetLatent(model, value_of, marks))).get_trace())
    for site in (site for site in sites.values() if is_column(site["value"])):
        site["value"] = np.asarray(site["value"])
    return sites


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def bijection(site: Site) -> Any:
    """The map from unconstrained space onto a latent site's support."""
    name, support = site["name"], site["fn"].support
    try:
        return biject_to(support)
    except NotImplementedError:
        raise InputError(
            f"site {name!r} has the support {support}, which NumPyro cannot map to unconstrained "
            "space. Give it a reparametriser."
        ) from None


def is_discrete(site: Site) -> bool:
    return bool(site["fn"].support.is_discrete)


def zeros(site: Site) -> Any:
    """Of a latent site's shape and type."""
    shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
    return jnp.zeros(shape, int if has_discrete_support(site["fn"]) else float)


def placeholder(site: Site) -> Any:
    """`zeros`, for a site that a sampler can move or sum out."""
    if not is_discrete(site):
        bijection(site)
    return zeros(site)


def at_step(array: Any, site: Site) -> Any:
    """In a scan, the part of a site's stacked array that belongs to the current step."""
    step = site["infer"].get(STEP)
    return array if step is None else array[step]


def constrained(params: Mapping[str, Any], site: Site) -> tuple[Any, Any]:
    """The site's value, and the log Jacobian of each event, which is None for the identity."""
    free, transform = at_step(params[site["name"]], site), bijection(site)
    value = transform(free)
    if value is free or not jnp.size(value):
        return value, None
    log_jacobian = transform.log_abs_det_jacobian(free, value)
    extra = jnp.ndim(log_jacobian) - jnp.ndim(value) + site["fn"].event_dim
    return value, sum_rightmost(log_jacobian, extra)


def send_jacobian(name: str, log_jacobian: Any) -> None:
    """As a factor, so that plates, masks and scales apply to it as they do in NumPyro.

    Handlers may rename the factor, so `jacobian_owner` reads the site's name from a tag.
    """
    unit, infer = Unit(log_jacobian), {"is_auxiliary": True, _JACOBIAN_OF: name}
    numpyro.sample(f"_{name}_log_det", unit, obs=unit.sample(None), infer=infer)


def jacobian_owner(site: Site) -> str | None:
    return site.get("infer", {}).get(_JACOBIAN_OF)  # type: ignore[no-any-return]
