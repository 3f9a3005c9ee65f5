"""Which parameters are matrices, for weight decay and Muon, read from how the loss uses them.

A shape cannot tell: three axes may be stacked layers, attention's heads or a convolution, and two
may be stacked biases.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax.extend.core import Var, jaxprs_in_params

_VECTOR_NAME = re.compile(
    r"(^|[._])(bias(es)?|scales?|gains?|gamma|beta|offset|(ln|\w*norm)\w*(\.\d+)?\.(weight|w|g))"
    r"([._]?\d+)?(\.value)?$",
    re.IGNORECASE,
)
_ELEMENTWISE = ("convert_element_type", "copy", "exp", "logistic", "tanh", "neg")
_SAME_AXES = (*_ELEMENTWISE, "slice", "dynamic_slice", "split", "unstack")
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")

# A parameter's name, and which of its axes each axis of a value is, if any.
_View = tuple[str, tuple[int | None, ...]]


class Matrix(NamedTuple):
    """The axes of a matrix's two sides. The tensor's other axes stack matrices."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def plain_matrices(tensors: Mapping[str, Any]) -> dict[str, Matrix]:
    """Every tensor of several axes as one kernel, whose output axis is last."""
    last = {name: value.ndim - 1 for name, value in tensors.items() if value.ndim > 1}
    return {name: Matrix(tuple(range(axis)), (axis,)) for name, axis in last.items()}


def used_matrices(jaxpr: Any, names: list[str]) -> dict[str, Matrix]:
    """The matrices among the inputs of a traced loss, which have these `names`.

    A factor of a product or convolution is one. A bias or gain is none: it is named as one, or is
    added or multiplied a vector at a time, or whole to each row of a larger array. Any other
    tensor has matrices in its last two axes.
    """
    inputs = dict(zip(names, jaxpr.invars, strict=True))
    views: dict[Any, _View] = {x: (name, tuple(range(x.aval.ndim))) for name, x in inputs.items()}
    uses = list(_uses(jaxpr, views))
    factors = {name: matrix for name, matrix in uses if matrix}
    vectors = {name for name, matrix in uses if not matrix}
    found = {}
    for name, x in inputs.items():
        last = x.aval.ndim - 1
        if name in factors:
            found[name] = factors[name]
        elif last > 0 and name not in vectors and not _VECTOR_NAME.search(name):
            first = 0 if "conv" in name.lower() else last - 1
            found[name] = Matrix(tuple(range(first, last)), (last,))
    return found


def inner_inputs(equation: Any, body: Any) -> Iterator[tuple[Any, Any]]:
    """Each operand of a call, loop or branch, with the variable that stands for it in `body`."""
    for outer, inner in zip(reversed(equation.invars), reversed(body.invars), strict=False):
        stacked = outer.aval.ndim - inner.aval.ndim  # a scan takes off the first axis
        if outer.aval.shape[stacked:] == inner.aval.shape and isinstance(outer, Var):
            yield outer, inner


def _uses(jaxpr: Any, views: dict[Any, _View]) -> Iterator[tuple[str, Matrix | None]]:
    """Each use of a parameter as a matrix, or with None as a bias or gain."""
    for equation in jaxpr.eqns:
        for body in jaxprs_in_params(equation.params):
            pairs = [(views[x], own) for x, own in inner_inputs(equation, body) if x in views]
            inside = {x: (name, axes[len(axes) - x.aval.ndim :]) for (name, axes), x in pairs}
            yield from _uses(body, inside)
        kind = equation.primitive.name
        for side, x in enumerate(equation.invars):
            if not isinstance(x, Var) or x not in views:
                continue
            (name, axes), shape = views[x], equation.invars[side].aval.shape
            long = [axis for axis, size in zip(axes, shape, strict=True) if size > 1]
            if kind in ("dot_general", "conv_general_dilated"):
                other = equation.invars[1 - side]
                is_input = None in long and _is_parameter(other, views)
                if not is_input and (matrix := _factor(equation, side, axes)):
                    yield name, matrix
            elif kind in ("add", "sub", "mul"):
                result = equation.outvars[0]
                if len(long) < 2:
                    yield name, None
                elif shape != result.aval.shape == equation.invars[1 - side].aval.shape:
                    yield name, None
                    # A product may yet show that these are weights, with each example's noise.
                    kept = (a if n > 1 else None for a, n in zip(axes, shape, strict=True))
                    views[result] = name, tuple(kept)
            elif kind == "transpose":
                order = equation.params["permutation"]
                views[equation.outvars[0]] = name, tuple(axes[at] for at in order)
            elif kind in _SAME_AXES:
                views |= {y: (name, axes[len(axes) - y.aval.ndim :]) for y in equation.outvars}
            elif kind in _RESHAPES:
                sizes = equation.outvars[0].aval.shape
                if [n for n in sizes if n > 1] == [n for n in shape if n > 1]:
                    moved = tuple(long.pop(0) if n > 1 else None for n in sizes)
                    views[equation.outvars[0]] = name, moved


def _is_parameter(x: Any, views: dict[Any, _View]) -> bool:
    """Whether `x` is a parameter or a part of one, and not one spread over rows."""
    if not isinstance(x, Var) or x not in views:
        return False
    shape = getattr(x.aval, "shape", ())
    return all(a is not None or n == 1 for a, n in zip(views[x][1], shape, strict=True))


def _factor(equation: Any, side: int, axes: tuple[int | None, ...]) -> Matrix | None:
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        summed, shared = numbers[0][side], numbers[1][side]
    elif side:
        summed, shared = numbers.rhs_spec[1:], ()
    else:
        return None
    inputs = sorted(axis for at, axis in enumerate(axes) if at in summed and axis is not None)
    skipped = (*summed, *shared)
    free = sorted(axis for at, axis in enumerate(axes) if at not in skipped and axis is not None)
    if not inputs or not free:
        return None
    # In (experts, inputs, outputs), what precedes the inputs stacks matrices.
    return Matrix(tuple(inputs), tuple([axis for axis in free if axis > inputs[0]] or free))
