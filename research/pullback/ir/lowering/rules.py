"""The table of rules, by the name of the JAX primitive that each one lowers.

A rule declares every parameter that it understands, with a test of its value. An equation with any
other parameter or value never reaches the rule, and is left to JAX.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.lowering.values import Tensor, Value

Accepts = Callable[[Any], bool]
# It takes the builder, the equation and its operands, and may raise `Unsupported`.
Lower = Callable[..., Tensor | list[Tensor]]
# Lowers a closed jaxpr on the given operands.
Call = Callable[[Any, Sequence[Value]], list[Value]]

# Where an array lives changes no value, whatever the primitive.
PLACEMENT = frozenset({"sharding", "out_sharding"})


@dataclass(frozen=True)
class Rule:
    lower: Lower
    parameters: Mapping[str, Accepts]


RULES: dict[str, Rule] = {}


def rule(*primitives: str, **parameters: Accepts) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(primitives, Rule(lower, parameters)))
        return lower

    return register


def any_value(names: str) -> dict[str, Accepts]:
    """Parameters that change no value, that the types repeat, or that are jaxprs to lower."""
    return dict.fromkeys(names.split(), lambda _: True)


def flags(names: str) -> dict[str, Accepts]:
    """Parameters that are true or false."""
    return dict.fromkeys(names.split(), lambda value: isinstance(value, bool | np.bool_))


def counts(names: str, least: float = 0) -> dict[str, Accepts]:
    """Axes, in any order, or sizes: whole numbers from `least` up, in tuples of any depth."""

    def accepts(value: Any) -> bool:
        if isinstance(value, tuple | list | range):
            return all(map(accepts, value))
        return isinstance(value, int | np.integer) and bool(value >= least)

    return dict.fromkeys(names.split(), accepts)


def or_unset(parameters: Mapping[str, Accepts]) -> dict[str, Accepts]:
    def either(accepts: Accepts, value: Any) -> bool:
        return value is None or accepts(value)

    return {name: functools.partial(either, accepts) for name, accepts in parameters.items()}


def unset(value: Any) -> bool:
    return value is None


def named(*names: str) -> Accepts:
    """Accepts these members of an enumeration."""
    return lambda value: getattr(value, "name", None) in names


def understood(eqn: Any, parameters: Mapping[str, Accepts]) -> bool:
    return all(
        name in PLACEMENT or (name in parameters and parameters[name](value))
        for name, value in eqn.params.items()
    )


def result_shape(eqn: Any) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


def operand_kind(eqn: Any, position: int = 0) -> str:
    """NumPy's letter for the type of an operand."""
    return str(eqn.invars[position].aval.dtype.kind)
