"""The memory of one chain. A `Chain` owns it, and native code mutates it in place.

Every vector is a row of `System.work`, padded with zeros to whole lanes. Momenta are kept in
coordinates divided by the row `SCALE`, where the inverse metric is

    I + basis.T @ diag(variances - 1) @ basis

with orthonormal rows in `basis`. No rows give a diagonal metric, and a full set a dense one.
"""

from typing import NamedTuple

import numpy as np

# Bits of the `mode` in which a chain advances.
RESTART_STEP = 1  # before the first transition
ADAPT_STEP = 2
ADAPT_DIAGONAL = 4
SYMMETRIC = 8  # count a fall in energy as an error too, which is right once the chain has arrived

JITTER = 0.1  # keeps trajectory lengths from locking on to a period of the posterior

LANES = 8
BASIS_BLOCK = 4  # rows of the basis that are applied in one pass

# A point is three rows: position, gradient, and the inverse metric times the scaled gradient.
GRADIENT, ACCELERATION, POINT_ROWS = 1, 2, 3
# A leaf is three rows: momentum, the sum of the trajectory's momenta up to it, and velocity.
# Under a diagonal metric velocity equals momentum, and the third rows of both go unused.
SUM, VELOCITY, LEAF_ROWS = 1, 2, 3

SCALE = 0
SCRATCH = 1
MOMENTUM_SUM = 2
CURRENT = 3  # a point: the chain's state
CANDIDATE = 6  # a point: the draw from the subtree that is being built
END_POINTS = 9  # two points: the trajectory's backward and forward ends
END_LEAVES = 15  # their two leaves
MOMENTS = 21  # two sets of four rows: mean and squared deviation of positions and of gradients
LEFT = 29  # the position that the last step began at
TRIAL_POINT, TRIAL_LEAF = 30, 33
LEAVES = 36  # the leaves that open subtrees still need, two for each level of depth

# Rows of `System.gains`, the factors along the basis.
INVERSE_METRIC, METRIC_ROOT = 0, 1


class System(NamedTuple):
    """A log density, a metric, and room to integrate."""

    address: int
    context: int
    size: int
    work: np.ndarray
    basis: np.ndarray
    gains: np.ndarray


STATE = np.dtype(
    [
        ("log_density", "f8"),  # at CURRENT
        ("step_size", "f8"),
        ("jitter", "f8"),  # the share by which a transition's step may differ from `step_size`
        ("target_accept", "f8"),
        ("min_depth", "i8"),  # no tree that is less deep is checked for a U-turn
        ("max_depth", "i8"),
        ("iteration", "i8"),
        ("refine_steps", "i8"),  # whether a step with a large energy error is split up
        ("unrecorded_steps", "i8"),  # the gradients of warm-up and of refined steps
        # The trajectory that is being built. Weights are in units of exp(log_unit - start_energy).
        ("start_energy", "f8"),
        ("end_energy", "f8", (2,)),
        ("log_unit", "f8"),
        ("tree_weight", "f8"),
        ("subtree_weight", "f8"),
        ("candidate_energy", "f8"),
        ("candidate_log_density", "f8"),
        # Dual averaging.
        ("updates", "f8"),
        ("anchor", "f8"),
        ("mean_error", "f8"),
        ("log_step_average", "f8"),
        # The diagonal metric: which set of MOMENTS is in use, and the draws in each.
        ("foreground", "i8"),
        ("counts", "f8", (2,)),
    ],
    align=True,
)

TRANSITION = np.dtype(
    [
        ("log_density", "f8"),
        ("energy", "f8"),
        ("accept", "f8"),
        ("symmetric_accept", "f8"),
        ("step_size", "f8"),
        ("steps", "i4"),
        ("depth", "i2"),
        ("diverging", "?"),
        ("saturated", "?"),  # stopped by the depth limit and not by a U-turn
        ("moved", "?"),
    ],
    align=True,
)


def new_system(address: int, context: int, size: int, max_depth: int) -> System:
    """A system with the unit metric."""
    work = _aligned_zeros(LEAVES + 2 * LEAF_ROWS * (max_depth + 1), _round_up(size, LANES))
    work[SCALE, :size] = 1.0
    return System(address, context, size, work, work[:0], np.zeros((2, 0)))


def with_metric(
    system: System, scale: np.ndarray, basis: np.ndarray, variances: np.ndarray
) -> System:
    """Install a metric. The result shares `work` with `system` and replaces it."""
    rank = len(variances)
    padded = _aligned_zeros(_round_up(rank, BASIS_BLOCK), system.work.shape[1])
    padded[:rank, : system.size] = basis
    gains = np.zeros((2, len(padded)))
    gains[INVERSE_METRIC, :rank] = variances - 1
    gains[METRIC_ROOT, :rank] = variances**-0.5 - 1
    system.work[SCALE, : system.size] = scale
    return system._replace(basis=padded, gains=gains)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _aligned_zeros(rows: int, width: int) -> np.ndarray:
    """A matrix whose rows start on cache lines."""
    flat = np.zeros(rows * width + LANES)
    skip = -(flat.ctypes.data // flat.itemsize) % LANES
    return flat[skip : skip + rows * width].reshape(rows, width)
