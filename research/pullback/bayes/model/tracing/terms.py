"""What one run of a model gives: each site's value and its terms of the log density."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.tracing.arguments import WRAPPERS, at_fault, requirements, satisfied
from pullback.bayes.model.tracing.finite import Finite, ends, is_uniform, own_copy
from pullback.bayes.model.tracing.handlers import (
    IN_REVERSE,
    RENAMED_OUTSIDE,
    Marks,
    Site,
    at_step,
    constrained,
    is_latent,
    jacobian_owner,
    run_model,
    send_jacobian,
)
from pullback.bayes.model.tracing.shapes import NoteLines, check_shapes
from pullback.bayes.model.tracing.sites import NUMBERS
from pullback.bayes.model.tracing.traced import Key
from pullback.bayes.model.tracing.validation import revalidated, validating
from pullback.errors import Unsupported

_FLOAT32_EPSILON = 2.0**-23


def model_outputs(
    model: Callable[[], Any], finite: Mapping[str, Finite], marks: Marks, params: Mapping[str, Any]
) -> dict[Key, Any]:
    log_jacobians = {}
    discrete = {name: each.value(params[name]) for name, each in finite.items()}

    def value_of(site: Site) -> Any:
        if site["name"] in discrete:
            # Steps count up in either direction, and the input must lie as the stacked site does.
            value = discrete[site["name"]]
            return at_step(value[::-1] if site["infer"].get(IN_REVERSE) else value, site)
        value, log_jacobian = constrained(params, site)
        if log_jacobian is not None:
            log_jacobians[site["name"]] = log_jacobian
            send_jacobian(site["name"], log_jacobian)
        return value

    with validating():
        sites = run_model(NoteLines(model), value_of, marks)
    if not any(site["type"] == "sample" for site in sites.values()):
        raise Unsupported(
            "the function has no sample site, so it has no density. pb.lower takes a NumPyro "
            "model; for a plain JAX function of parameters, use pb.gradcheck(function, params)."
        )
    outputs: dict[Key, Any] = {}
    latent = filter(is_latent, sites.values())
    supports = {id(site["value"]): site["fn"].support for site in latent}
    for name, site in sites.items():
        if site["type"] == "deterministic" and isinstance(site["value"], NUMBERS):
            outputs["value", name] = site["value"]
        elif (owner := jacobian_owner(site)) is not None:
            outputs["jacobian", owner] = _term(site, site["fn"])
        elif name in finite:
            outputs |= _discrete(site, finite[name], params[own_copy(name)], supports)
        elif str(name).endswith("_factor") and (angle := name[:-7] + "_unwrapped") in params:
            # `CircularReparam` samples from a flat distribution, and adds the prior as a factor.
            outputs["term", angle] += _term(site, site["fn"])
        elif is_latent(site):
            outputs["value", name] = site["value"]
            outputs |= _guarded(site, _term(site, unvalidated(site["fn"])), supports)
            if RENAMED_OUTSIDE in site["infer"]:
                outputs["departs", name] = True
        elif site["type"] == "sample":
            # NumPyro tests NumPy data with NumPy, which fails on a bound that is a parameter.
            site["value"] = _observed(site)
            if site.get("_control_flow_done"):
                site["fn"] = revalidated(site["fn"])
            check_shapes(site)
            outputs |= _guarded(site, _term(site, site["fn"]), supports)
            outputs |= _support(site)
    for name, log_jacobian in log_jacobians.items():
        if ("jacobian", name) not in outputs:
            outputs |= _blocked_jacobian(sites[name], log_jacobian)
    return outputs


def own_terms(
    model: Callable[[], Any], finite: Mapping[str, Finite], marks: Marks, params: Mapping[str, Any]
) -> dict[Key, Any]:
    """Runs all of the user's code, but no distribution of NumPyro's, which is most of a trace."""

    def value_of(site: Site) -> Any:
        if site["name"] in finite:
            return at_step(finite[site["name"]].value(params[site["name"]]), site)
        return constrained(params, site)[0]

    return {
        ("term", name): site["fn"].log_prob(site["value"])
        for name, site in run_model(model, value_of, marks).items()
        if site["type"] == "sample" and _holds_own_code(site["fn"])
    }


def _holds_own_code(distribution: Any) -> bool:
    """Whether it, or a distribution, transform or function inside it, is not NumPyro's."""
    parts: list[Any] = []
    jax.tree.leaves(distribution, is_leaf=lambda part: bool(parts.append(part)))  # type: ignore[func-returns-value]
    return any(callable(x) and not type(x).__module__.startswith("numpyro.") for x in parts)


def _discrete(site: Site, finite: Finite, own: Any, supports: Mapping[int, Any]) -> dict[Key, Any]:
    name, support, value = site["name"], site["fn"].support, finite.value(own)
    term = _term({**site, "value": value}, unvalidated(site["fn"]))
    if not is_uniform(name, support):
        term = jnp.where(support(value), term, -np.inf)
    outputs: dict[Key, Any] = {("value", name): site["value"], **_guarded(site, term, supports)}
    if finite.bounds is None:
        outputs["low", name], outputs["high", name] = ends(name, support)
    return outputs


def _blocked_jacobian(site: Site, log_jacobian: Any) -> dict[Key, Any]:
    """A `block` that exposes a site by name hides its Jacobian's factor, and NumPyro loses it."""
    name = site["name"]
    if site.get("_control_flow_done"):
        raise Unsupported(
            f"a block handler exposes site {name!r} of a scan or cond but hides its log Jacobian. "
            "List the sites to hide, with block(hide=[...])."
        )
    scaled = log_jacobian if site["scale"] is None else site["scale"] * log_jacobian
    return {("jacobian", name): scaled, ("departs", name): True}


def _observed(site: Site) -> Any:
    """A count that is whole in float32, such as `0.07 * 100`, is whole."""
    value, support = jnp.asarray(site["value"]), site["fn"].support
    if value.dtype.kind != "f" or dist.constraints.is_dependent(support) or not support.is_discrete:
        return value
    whole = jax.lax.round(value)
    return jax.lax.select(abs(value - whole) <= _FLOAT32_EPSILON * abs(whole), whole, value)


def _term(site: Site, distribution: dist.Distribution) -> Any:
    log_prob = distribution.log_prob(site["value"])
    return log_prob if site["scale"] is None else site["scale"] * log_prob


def _guarded(site: Site, term: Any, supports: Mapping[int, Any]) -> dict[Key, Any]:
    """The site's term, which is -inf wherever an argument of its distribution is invalid."""
    faults: dict[Key, Any] = {}
    for each in requirements(site["fn"], supports):
        holds = satisfied(each, jnp.shape(term))
        term = jax.lax.select(holds, term, jnp.full_like(term, -np.inf))
        faults.setdefault(("invalid", f"site {site['name']!r}: {each.failure}"), at_fault(each))
    return {("term", site["name"]): term, **faults}


def unvalidated(distribution: dist.Distribution) -> dist.Distribution:
    """A latent value is in the support by construction, and checking some takes eigenvalues."""
    trusting = copy.copy(distribution)
    trusting._validate_args = False
    if isinstance(trusting, WRAPPERS):
        trusting.base_dist = unvalidated(trusting.base_dist)
    return trusting


def _support(site: Site) -> dict[Key, Any]:
    """An observed site's or a factor's mask, its data, and whether those are in its support."""
    name, base, masks = site["name"], site["fn"], []
    while isinstance(base, WRAPPERS):
        if isinstance(base, dist.MaskedDistribution) and base._mask is not True:
            masks.append((base._mask, base.event_dim))
        base = base.base_dist

    def unmasked(event_dim: int) -> Any:
        aligned = (jnp.reshape(m, jnp.shape(m) + (1,) * (own - event_dim)) for m, own in masks)
        return functools.reduce(jnp.logical_and, aligned)

    found: dict[Key, Any] = {}
    if masks:
        shape = np.broadcast_shapes(site["value"].shape, tuple(site["fn"].shape()))
        event = tuple(range(len(shape) - site["fn"].event_dim, len(shape) - base.event_dim))
        batch = shape[: len(shape) - base.event_dim]
        found["mask", name] = jnp.broadcast_to(unmasked(base.event_dim), batch).any(event)
    if not isinstance(base, dist.Unit):
        found["observed", name] = site["value"]
        if getattr(base, "_validate_args", False):
            inside = base.support(site["value"])
            found["inside", name] = inside | ~unmasked(base.support.event_dim) if masks else inside
    return found
