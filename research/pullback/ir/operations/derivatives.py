"""The record of an elementwise function, and the usual ways to give its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pullback.ir.kernels.values import Value
from pullback.ir.traits import Trait

# A rule takes (f, g, y, *args) and gives one operand's adjoint, where y is the result, g its
# adjoint, and f("mul", a, 2.0) builds a node. None stands for a derivative of zero.
Pullback = Callable[..., Any] | None

CHEAP, SERIES, LIBM = 1, 6, 60  # the relative cost per element, forward and backward together


@dataclass(frozen=True)
class Function:
    """All that the IR knows about one elementwise function.

    `compute` is its meaning in NumPy, and `code` writes its machine code. `pullbacks` has a rule
    for each operand. `scipy` names the C functions of SciPy that the code calls.

    A distribution function F also has `complement`, which builds 1 - F without a subtraction, and
    may have `logarithm`, which builds a log F that cannot underflow. Both take (f, *args).
    """

    compute: Callable[..., Any]
    code: Callable[..., Value]
    pullbacks: tuple[Pullback, ...]
    traits: Trait
    cost: int = CHEAP
    scipy: tuple[str, ...] = ()
    complement: Callable[..., Any] | None = None
    logarithm: Callable[..., Any] | None = None


def in_scipy(name: str) -> Callable[..., Any]:
    """The function of `scipy.special`, which is imported when it is first called."""

    def compute(*args: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return compute


def scaled(slope: Callable[..., Any]) -> Pullback:
    """The rule for an operand whose partial derivative is `slope(f, y, *args)`."""
    return lambda f, g, *rest: f("mul", g, slope(f, *rest))


def slopes(*partials: Callable[..., Any] | None) -> tuple[Pullback, ...]:
    """The rules for all operands, from their partial derivatives as `scaled` takes them."""
    return tuple(slope and scaled(slope) for slope in partials)


def flat(arity: int) -> tuple[Pullback, ...]:
    """The rules of a function that passes no adjoint to any of its operands."""
    return (None,) * arity
