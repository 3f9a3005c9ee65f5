"""The order in which to eliminate the variables of a sparse precision matrix, and its price.

Each round takes variables that share no entry, so that it is a few vector operations. Groups with k
effects each take k rounds, nested groups a round for each level, and a Markov chain of n states
log2(n), as in cyclic reduction. What is left when rounds stop paying is one dense matrix.
"""

from typing import NamedTuple

import numpy as np

from pullback.bayes.reparam.affine import TooCostly, distinct, join

# Rough nanoseconds in a gradient: of a round, of a pivot, and of one update of an entry.
_ROUND, _PIVOT, _UPDATE = 100.0, 4.0, 4.0
_MAX_ROUNDS = 48


class Round(NamedTuple):
    """The next `count` variables. Each entry joins one of these, its pivot, to a later one."""

    count: int  # type: ignore[assignment]
    pivots: np.ndarray
    others: np.ndarray


class Ordering(NamedTuple):
    """Rounds know a variable by its `rank`. The last `dense` variables are in no round."""

    rank: np.ndarray
    rounds: list[Round]
    dense: int
    cost: float


def dense_cost(size: int) -> float:
    return 500.0 + 12.0 * size**2 + 0.05 * size**3


def unlinked(
    size: int, among: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which variables have less degree than all that they are linked to, and the degrees."""
    degree = np.bincount(np.append(low, high), minlength=size)
    priority = 2 * degree
    priority[among[1::2]] += 1  # among equals, every other one
    free = np.zeros(size, bool)
    free[among] = True
    free[np.where(priority[low] <= priority[high], high, low)] = False
    return free, degree


def find_ordering(size: int, rows: np.ndarray, columns: np.ndarray, budget: float) -> Ordering:
    """For entries above the diagonal at these places."""
    low, high, _ = distinct(rows[rows != columns], columns[rows != columns])
    taken: list[tuple[np.ndarray, ...]] = []
    left, cost = np.arange(size), 0.0
    while len(left):
        free, degree = unlinked(size, left, low, high)
        chosen = np.flatnonzero(free)
        price = _ROUND + np.sum(_PIVOT + _UPDATE * degree[chosen] * (degree[chosen] + 3) / 2)
        if dense_cost(len(left)) < price * len(left) / len(chosen) / 2:
            cost += dense_cost(len(left))
            break
        cost += price
        if cost > budget or len(taken) == _MAX_ROUNDS:
            raise TooCostly
        touched = free[low] | free[high]
        pivots = np.where(free[low], low, high)[touched]
        others = (low + high)[touched] - pivots
        taken.append((chosen, pivots, others))
        a, b = (others[side] for side in join(pivots, pivots))
        low, high, _ = distinct(
            np.append(low[~touched], a[a < b]), np.append(high[~touched], b[a < b])
        )
        left = left[~free[left]]
    if cost > budget:
        raise TooCostly
    rank = np.argsort(np.concatenate([*(chosen for chosen, _, _ in taken), left]))
    rounds = []
    for chosen, pivots, others in taken:
        others, pivots, _ = distinct(rank[others], rank[pivots])
        rounds.append(Round(len(chosen), pivots, others))
    return Ordering(rank, rounds, len(left), cost)
