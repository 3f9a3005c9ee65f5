"""The arithmetic that a function needs, and the rate at which this machine can do it."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from pullback.measure.network.origins import scope_of
from pullback.measure.timer import timed

_LONG_ENOUGH = 0.005  # seconds of one product, beside which starting it is nothing


def flops_by_scope(jaxpr: Any) -> dict[str, float]:
    """Of matrix products and convolutions, at two for a multiply-add, for every named scope.

    A `while` loop counts as one turn, and a `cond` as the mean of its branches.
    """
    total: dict[str, float] = defaultdict(float)
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]  # as XLA keeps it
    for stack, flops in _walk(used, "", 1.0):
        total[scope_of(stack)] += flops
    return total


def peak_rate(devices: Sequence[Any], precision: str) -> float:
    """FLOP/s of the fastest large product on all `devices`. Those of one CPU share its cores."""
    local = next(device for device in devices if device.process_index == jax.process_index())
    machines = len({device.process_index for device in devices})
    return _peak_rate(local, precision) * (machines if local.platform == "cpu" else len(devices))


@functools.cache
def _peak_rate(device: Any, precision: str) -> float:
    """On random factors: a GPU multiplies constant ones faster, as they take less power."""
    result = np.float32 if device.platform == "cpu" else None
    product, best = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=result)), 0.0
    for side in (512, 1024, 2048, 4096, 8192):
        factor = np.random.default_rng(0).standard_normal((side, side), np.float32)
        x = jax.device_put(factor.astype(precision), device)
        seconds = min(timed(lambda x=x: product(x).block_until_ready())[1] for _ in range(8))  # type: ignore[misc]
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def _walk(jaxpr: Any, outer: str, repeats: float) -> Iterator[tuple[str, float]]:
    for equation in jaxpr.eqns:
        stack, params = f"{outer}/{equation.source_info.name_stack}", equation.params
        yield stack, repeats * _flops(equation)
        times = params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(params):
            yield from _walk(inner, stack, repeats * times / len(params.get("branches", [inner])))


def _flops(equation: Any) -> float:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, out = (each.aval for each in (*equation.invars, *equation.outvars))
    axes = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return 2 * out.size * math.prod(left.shape[axis] for axis in axes[0][0])
    outputs, inputs = (max(right.shape[axis], 1) for axis in axes.rhs_spec[:2])
    # An input's gradient is a convolution over inserted zeros, so it is counted from its input.
    by_input = left.size * right.size / inputs / equation.params["feature_group_count"]
    return 2 * min(out.size * right.size / outputs, by_input)
