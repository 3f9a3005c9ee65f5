"""Convolution, as one index map into patches and a matrix product."""

import math
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.lowering.linear_algebra import PRODUCT_PARAMETERS, product
from pullback.ir.lowering.movement import padded
from pullback.ir.lowering.rules import counts, operand_kind, result_shape, rule
from pullback.ir.lowering.tensors import move, transpose
from pullback.ir.lowering.values import Tensor, Unsupported

_MOST_PATCH_ELEMENTS = 2**22  # beyond this, XLA's own kernel repays a call from Python


@rule(
    "conv_general_dilated",
    batch_group_count=lambda count: count == 1,
    **counts("window_strides lhs_dilation rhs_dilation feature_group_count", 1),
    **counts("padding", -math.inf),
    **PRODUCT_PARAMETERS,
)
def _convolve(f: Builder, eqn: Any, x: Tensor, kernel: Tensor) -> Tensor:
    x_axes, kernel_axes, result_axes = eqn.params["dimension_numbers"]
    x, kernel = transpose(f, x, x_axes), transpose(f, kernel, kernel_axes)
    batch, outputs, *extent = (result_shape(eqn)[axis] for axis in result_axes)
    groups, window = eqn.params["feature_group_count"], kernel.shape[2:]
    rows, depth = batch * math.prod(extent), math.prod(kernel.shape[1:])
    if operand_kind(eqn) == "b" or not 0 < groups * rows * depth <= _MOST_PATCH_ELEMENTS:
        raise Unsupported

    def patches(positions: np.ndarray, zero: np.ndarray) -> np.ndarray:
        sides = zip(eqn.params["padding"], eqn.params["lhs_dilation"], strict=True)
        config = [(0, 0, 0)] * 2 + [(low, high, spacing - 1) for (low, high), spacing in sides]
        grid, rank = np.indices((*window, *extent), sparse=True), len(window)
        steps = zip(eqn.params["rhs_dilation"], eqn.params["window_strides"], strict=True)
        reads = [grid[i] * gap + grid[rank + i] * stride for i, (gap, stride) in enumerate(steps)]
        read = padded(positions, zero, config)[:, :, *reads].reshape(batch, groups, depth, -1)
        return read.transpose(1, 2, 0, 3).reshape(groups, depth, rows)

    # With the positions last, the patches are shifted copies of the signal, made in whole vectors.
    weights = Tensor(kernel.node, (groups, outputs // groups, depth))
    y = product(f, weights, move(f, patches, x, Tensor(f.const(0.0), ())))

    def arranged(positions: np.ndarray) -> np.ndarray:
        by_feature = positions.transpose(2, 0, 1, 3).reshape(batch, outputs, *extent)
        return by_feature.transpose(np.argsort(result_axes))

    return move(f, arranged, Tensor(y, (groups, outputs // groups, batch, rows // batch)))
