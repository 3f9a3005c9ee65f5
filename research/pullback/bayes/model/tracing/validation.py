"""NumPyro's validation of supports, kept wherever a distribution goes, and of arguments too."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from pullback.bayes.model.tracing.arguments import requirements, satisfied

_BOUNDED = (
    constraints.interval,
    constraints.integer_interval,
    constraints.greater_than,
    constraints.less_than,
)


def revalidated(part: Any) -> Any:
    """A distribution that has been a pytree, as in `scan` and `cond`, with its validation back.

    NumPyro stores the default `validate_args` as None, which then counts as false.
    """
    if isinstance(part, list):
        return [*map(revalidated, part)]
    if not isinstance(part, Distribution):
        return part
    restored = copy.copy(part)
    vars(restored).update({name: revalidated(each) for name, each in vars(part).items()})
    if vars(restored).get("_validate_args", True) is None:
        del vars(restored)["_validate_args"]
    return restored


class _DefaultForNone:
    """Stands for `Distribution._validate_args`, so that one passed to `vmap` or `jit` validates."""

    def __init__(self, default: bool) -> None:
        self._default = default

    def __get__(self, distribution: Distribution | None, owner: type) -> bool:
        own = None if distribution is None else vars(distribution).get("_validate_args")
        return self._default if own is None else bool(own)

    def __set__(self, distribution: Distribution, value: bool | None) -> None:
        vars(distribution)["_validate_args"] = value


@contextlib.contextmanager
def validating() -> Iterator[None]:
    """For the model's own code: a `log_prob` that it calls guards the arguments as well."""
    check_sample, check_arguments = Distribution._validate_sample, Distribution.validate_args

    def validate_sample(self: Distribution, value: Any) -> Any:
        inside = check_sample(self, value)
        for requirement in requirements(self):
            shape = jnp.broadcast_shapes(jnp.shape(inside), self.batch_shape)
            inside = inside & satisfied(requirement, shape)
        return inside

    def validate_args(self: Distribution, strict: bool = True) -> None:
        check_arguments(self, strict)
        _align_support(self)

    with mock.patch.multiple(
        Distribution,
        _validate_sample=validate_sample,
        validate_args=validate_args,
        _validate_args=_DefaultForNone(Distribution._validate_args),
    ):
        yield


def _align_support(distribution: Distribution) -> None:
    """Gives a support's ends the batch's rank, so that they still fit once a scan stacks them."""
    support = vars(distribution).get("_support")
    if distribution.batch_shape and isinstance(support, _BOUNDED):
        distribution._support = jax.tree.map(
            lambda end: promote_shapes(end, shape=distribution.batch_shape)[0], support
        )
