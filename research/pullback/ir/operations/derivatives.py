"""The record of an elementwise function, and the usual ways to give its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A rule takes (f, g, y, *args) and gives one operand's adjoint, where y is the result, g its
# adjoint, and f("mul", a, 2.0) builds a node. None stands for a derivative of zero.
Pullback = Callable[..., Any] | None

CHEAP, SERIES, LIBM = 1, 6, 60  # the relative cost per element, forward and backward together


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    pullbacks: tuple[Pullback, ...]
    cost: int = CHEAP


def in_scipy(name: str) -> Callable[..., Any]:
    def compute(*args: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return compute


def scaled(slope: Callable[..., Any]) -> Pullback:
    """The rule for an operand whose partial derivative is `slope(f, y, *args)`."""
    return lambda f, g, *rest: f("mul", g, slope(f, *rest))


def smooth(compute: Callable[..., Any], slope: Callable[..., Any], cost: int) -> Function:
    """A function of one operand whose derivative is `slope(f, y, x)`."""
    return Function(compute, (scaled(slope),), cost)


def flat(compute: Callable[..., Any], arity: int) -> Function:
    return Function(compute, (None,) * arity)
