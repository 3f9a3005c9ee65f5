"""Guards on the arguments of distributions, which NumPyro checks only where they are concrete."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints
from numpyro.distributions.util import lazy_property

from pullback.ir.lowering.guards import guard, identity
from pullback.jaxprs.interpreter import is_real

WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)

# How far rounding may move a valid argument. Data may be float32, and a sum may drift in a loop.
_OF_A_ZERO, _OF_A_SHARE, _OF_A_SUM = 1e-12, 1e-6, 1e-4
_LOWER = (constraints.greater_than, constraints.integer_greater_than, constraints.interval)
_UPPER = (constraints.less_than, constraints.interval)


class Requirement(NamedTuple):
    """`holds` for each element of `value`, whose last `event_dim` axes belong to one term."""

    failure: str
    value: Any
    holds: Any
    event_dim: int


def unwrapped(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution under any expansion, mask or change of event shape."""
    while isinstance(distribution, WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def validates(distribution: dist.Distribution) -> bool:
    """A pytree's round trip, as through `scan`, turns the default into None."""
    own = distribution._validate_args
    return bool(type(distribution)._validate_args if own is None else own)


def requirements(
    distribution: dist.Distribution, supports: Mapping[int, Any] = {}, extra: int = 0
) -> Iterator[Requirement]:
    """On its computed arguments and those of its parts, except where they are masked.

    `supports` has those of latent values, by id. `extra` batch axes belong to one term. An open end
    counts as closed: the density is not finite there anyway. Nor is it for a matrix that is not
    positive definite.
    """
    if not validates(distribution) and not isinstance(distribution, WRAPPERS):
        return
    for name, constraint in distribution.arg_constraints.items():
        event_dim = extra
        while isinstance(constraint, constraints.independent):
            event_dim += constraint.reinterpreted_batch_ndims
            constraint = constraint.base_constraint
        lazy = isinstance(getattr(type(distribution), name, None), lazy_property)
        if (check := _check_for(constraint)) and (name in vars(distribution) or not lazy):
            value = getattr(distribution, name, None)
            if isinstance(value, jax.core.Tracer) and supports.get(id(value)) is not constraint:
                subject = f"{name} of {type(distribution).__name__}"
                yield from check(subject, constraint, value, event_dim)
    for part, axes in _parts(distribution):
        for each in requirements(part, supports, extra + axes):
            if isinstance(distribution, dist.MaskedDistribution) and distribution._mask is not True:
                masked = jnp.logical_not(distribution._mask)
                masked = masked.reshape(masked.shape + (1,) * (each.event_dim - extra))
                each = each._replace(holds=each.holds | masked)
            yield each


def nan_arguments(whole: dist.Distribution, traced: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """For each element of a value of this shape, whether its distribution has a NaN argument.

    A NaN among the `traced` parts that is in no declared argument counts for all the elements.
    """
    own = unwrapped(whole)
    batch = shape[: len(shape) - own.event_dim]
    missing = jnp.zeros(batch, bool)
    for each in _not_nan(own, 0):
        missing |= ~satisfied(each, batch)
    anywhere = jnp.array([jnp.isnan(each).any() for each in traced if is_real(each)], bool).any()
    missing |= anywhere & ~missing.any()
    return jnp.broadcast_to(missing.reshape(batch + (1,) * own.event_dim), shape)


def _not_nan(distribution: dist.Distribution, extra: int) -> Iterator[Requirement]:
    for name, constraint in distribution.arg_constraints.items():
        if is_real(value := vars(distribution).get(name)):
            event_dim = 0 if constraints.is_dependent(constraint) else constraint.event_dim
            yield Requirement(name, value, ~jnp.isnan(value), event_dim + extra)
    for part, axes in _parts(distribution):
        yield from _not_nan(part, extra + axes)


def _parts(whole: dist.Distribution) -> Iterator[tuple[dist.Distribution, int]]:
    """The distributions that it is made of, each with the batch axes that it has beyond those."""
    if isinstance(base := getattr(whole, "base_dist", None), dist.Distribution):
        yield base, max(whole.event_dim - base.event_dim, 0)
    if isinstance(whole, dist.MixtureSameFamily):
        yield from ((whole.mixing_distribution, 0), (whole.component_distribution, 1))
    if isinstance(whole, dist.MixtureGeneral):
        yield from (
            (each, 0) for each in (whole.mixing_distribution, *whole.component_distributions)
        )


def _check_for(constraint: Any) -> Callable[..., Iterator[Requirement]] | None:
    if isinstance(constraint, type(constraints.simplex)):
        return _simplex
    if isinstance(constraint, type(constraints.ordered_vector)):
        return _ordered
    return _between if isinstance(constraint, (*_LOWER, *_UPPER)) else None


def _at_most(failure: str, value: Any, smaller: Any, larger: Any, event_dim: int) -> Requirement:
    with guard(failure):
        return Requirement(failure, value, lax.le(smaller, larger), event_dim)


def _between(subject: str, constraint: Any, value: Any, event_dim: int) -> Iterator[Requirement]:
    low = constraint.lower_bound if isinstance(constraint, _LOWER) else -math.inf
    high = constraint.upper_bound if isinstance(constraint, _UPPER) else math.inf
    if not isinstance(low, int | float) or not isinstance(high, int | float):
        return
    slack = _OF_A_SHARE if math.isfinite(high - low) else _OF_A_ZERO
    value = value.astype(float)
    if math.isfinite(low):
        yield _at_most(f"{subject} is below {low:g}", value, low - slack, value, event_dim)
    if math.isfinite(high):
        yield _at_most(f"{subject} is above {high:g}", value, value, high + slack, event_dim)


def _simplex(subject: str, _: Any, value: Any, event_dim: int) -> Iterator[Requirement]:
    value = value.astype(float)
    yield _at_most(f"{subject} is below 0", value, -_OF_A_SHARE, value, event_dim + 1)
    total = value.sum(-1)
    error = jnp.abs(total - 1)
    with identity():
        sums = _at_most(f"the sum of {subject} is not 1", total, error, _OF_A_SUM, event_dim)
    yield sums


def _ordered(subject: str, _: Any, value: Any, event_dim: int) -> Iterator[Requirement]:
    value = value.astype(float)
    earlier, later = value[..., :-1], value[..., 1:]
    yield _at_most(f"{subject} is not in rising order", later, earlier, later, event_dim + 1)


def satisfied(requirement: Requirement, shape: tuple[int, ...]) -> Any:
    """Whether it holds for each term of an array of this shape."""
    holds = requirement.holds
    if event := tuple(range(-min(requirement.event_dim, holds.ndim), 0)):
        holds = holds.all(event)
    return jnp.broadcast_to(holds if _fits(holds.shape, shape) else holds.all(), shape)


def at_fault(requirement: Requirement) -> Any:
    """The values that fail, and NaN in place of the others."""
    value = jnp.broadcast_to(requirement.value, requirement.holds.shape)
    return lax.select(requirement.holds, jnp.full_like(value, np.nan), value)


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(own in (1, other) for own, other in pairs)
