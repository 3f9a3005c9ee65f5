"""One transition of multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017).

The tree is built without recursion. Leaves are numbered from 0 within each new subtree. An even
leaf opens subtrees and an odd one closes them, so a leaf's bits give it a slot that is not used
again while any U-turn check still needs it, and the integrator writes straight into that slot.
"""

import math
from typing import Any

import numpy as np

from pullback.bayes.mcmc.nuts.dynamics import (
    copy_rows,
    draw_momentum,
    join_turns,
    leapfrog,
    pair_turns,
)
from pullback.bayes.mcmc.nuts.refine import TOLERANCE, refined_step
from pullback.bayes.mcmc.nuts.rows import inner_kernel
from pullback.bayes.mcmc.nuts.workspace import (
    CANDIDATE,
    CURRENT,
    END_LEAVES,
    END_POINTS,
    GRADIENT,
    LEAF_ROWS,
    LEAVES,
    LEFT,
    MOMENTUM_SUM,
    POINT_ROWS,
    SUM,
    VELOCITY,
    System,
)

MAX_ENERGY_ERROR = 1000.0  # a larger rise in energy is a divergence
MAX_LOG_WEIGHT = 100.0  # weights are rescaled before they can overflow

BACK, FRONT = 0, 1  # the ends of a trajectory
# How a new subtree came out. Only a complete one joins the trajectory.
COMPLETE, TURNED, DIVERGED, IRREVERSIBLE, STOPPED = range(5)


@inner_kernel
def _end_point(end: int) -> int:
    return END_POINTS + end * POINT_ROWS


@inner_kernel
def _end_leaf(end: int) -> int:
    return END_LEAVES + end * LEAF_ROWS


@inner_kernel
def _opening_slot(ones: int) -> int:
    """The slot of an even leaf whose number has this many bits set."""
    return LEAVES + 2 * ones * LEAF_ROWS


@inner_kernel
def _closing_slot(level: int) -> int:
    """The slot of the last leaf of a finished subtree of 2**level leaves."""
    return LEAVES + (2 * level + 1) * LEAF_ROWS


@inner_kernel
def _subtree_turns(work: np.ndarray, velocity: int, ones: int, closed: int, min_depth: int) -> bool:
    """Check the `closed` subtrees that end at an odd leaf whose number has `ones` bits set."""
    last = _closing_slot(closed)
    if min_depth <= 1 and pair_turns(work, velocity, _opening_slot(ones - 1), last):
        return True
    for level in range(max(1, min_depth - 1), closed):
        left, right = _opening_slot(ones - level - 1), _opening_slot(ones - level)
        if join_turns(work, velocity, left, _closing_slot(level), right, last):
            return True
    return False


@inner_kernel
def transition(
    system: System, rng: np.random.Generator, state: Any, step: float, stop: np.ndarray, out: Any
) -> None:
    """Replace the point CURRENT by the next draw, and describe the transition in `out`.

    Returns early, with `out` incomplete, once another thread sets `stop[0]`.
    """
    work = system.work
    _begin_trajectory(system, rng, state, out)
    depth, outcome = 0, COMPLETE
    while outcome == COMPLETE and depth < state.max_depth:
        end = FRONT if rng.random() < 0.5 else BACK
        near, far = _end_leaf(end), _end_leaf(BACK if end == FRONT else FRONT)
        # Running sums start at the far end, so the old tree is one more run of leaves.
        copy_rows(work, far, far + SUM, 1)
        copy_rows(work, MOMENTUM_SUM, near + SUM, 1)
        outcome, last = _build_subtree(system, rng, state, step, end, depth, stop, out)
        if outcome == STOPPED:
            return
        if outcome == COMPLETE:
            depth += 1
            _draw_between_trees(work, rng, state, out)
            if depth >= state.min_depth and join_turns(
                work, _velocity(system), far, near, _opening_slot(0), last
            ):
                outcome = TURNED
            copy_rows(work, last, near, LEAF_ROWS)
            copy_rows(work, last + SUM, MOMENTUM_SUM, 1)

    out.log_density, out.step_size, out.depth = state.log_density, step, depth
    out.accept /= out.steps
    out.symmetric_accept /= out.steps
    out.diverging, out.saturated = outcome == DIVERGED, outcome == COMPLETE


@inner_kernel
def _velocity(system: System) -> int:
    """The row of a leaf that holds its velocity. Under a diagonal metric that is its momentum."""
    return VELOCITY if system.basis.shape[0] else 0


@inner_kernel
def _begin_trajectory(system: System, rng: np.random.Generator, state: Any, out: Any) -> None:
    """Both ends are the current point, with a new momentum."""
    work = system.work
    energy = draw_momentum(system, rng, CURRENT, _end_leaf(BACK)) - state.log_density
    copy_rows(work, _end_leaf(BACK), _end_leaf(FRONT), LEAF_ROWS)
    copy_rows(work, _end_leaf(BACK), MOMENTUM_SUM, 1)
    copy_rows(work, CURRENT, _end_point(BACK), POINT_ROWS)
    copy_rows(work, CURRENT, _end_point(FRONT), POINT_ROWS)
    state.start_energy = state.end_energy[BACK] = state.end_energy[FRONT] = energy
    state.tree_weight, state.log_unit = 1.0, 0.0
    out.energy, out.moved = energy, False
    out.steps, out.accept, out.symmetric_accept = 0, 0.0, 0.0


@inner_kernel
def _build_subtree(
    system: System,
    rng: np.random.Generator,
    state: Any,
    step: float,
    end: int,
    depth: int,
    stop: np.ndarray,
    out: Any,
) -> tuple[int, int]:
    """Take 2**depth steps from one end, and draw CANDIDATE among them.

    Returns the outcome, and the slot of the last leaf.
    """
    work, point, leaf, ones = system.work, _end_point(end), _end_leaf(end), 0
    signed = step if end == FRONT else -step
    state.subtree_weight = 0.0
    for number in range(1 << depth):
        closed = 0
        while (number >> closed) & 1:
            closed += 1
        before, leaf = leaf, _closing_slot(closed) if closed else _opening_slot(ones)
        if state.refine_steps:
            copy_rows(work, point, LEFT, 1)
        log_density, kinetic = leapfrog(system, signed, point, before, leaf)
        out.steps += 1
        energy, reversible = state.end_energy[end], True
        refined = state.refine_steps > 0 and not abs(kinetic - log_density - energy) <= TOLERANCE
        if refined:
            log_density, kinetic, reversible = refined_step(
                system, state, signed, point, before, leaf, energy
            )
        energy = state.end_energy[end] = kinetic - log_density
        if stop[0]:
            return STOPPED, leaf
        if not -MAX_ENERGY_ERROR < state.start_energy - energy < math.inf:
            return DIVERGED, leaf
        if not reversible:
            return IRREVERSIBLE, leaf

        weight = _add_weight(state, energy, refined, out)
        if rng.random() * state.subtree_weight <= weight:
            copy_rows(work, point, CANDIDATE, GRADIENT + 1)
            state.candidate_energy, state.candidate_log_density = energy, log_density
        if closed and _subtree_turns(work, _velocity(system), ones, closed, state.min_depth):
            return TURNED, leaf
        ones += 1 - closed
    return COMPLETE, leaf


@inner_kernel
def _add_weight(state: Any, energy: float, refined: bool, out: Any) -> float:
    """Count a leaf in its subtree's weight and in the acceptance rates, and return its weight.

    A step that had to be refined counts as rejected, so that warm-up shortens the step.
    """
    fall = state.start_energy - energy
    if fall - state.log_unit > MAX_LOG_WEIGHT:
        shrink = math.exp(state.log_unit - fall)
        state.tree_weight *= shrink
        state.subtree_weight *= shrink
        state.log_unit = fall
    weight = math.exp(fall - state.log_unit)
    ratio = weight if state.log_unit == 0.0 else math.exp(fall)
    accept = 0.0 if refined else min(ratio, 1.0)
    out.accept += accept
    out.symmetric_accept += 2.0 * accept / (1.0 + ratio)
    state.subtree_weight += weight
    return weight


@inner_kernel
def _draw_between_trees(work: np.ndarray, rng: np.random.Generator, state: Any, out: Any) -> None:
    """Biased progressive sampling: the new half wins with probability min(1, its odds)."""
    if rng.random() * state.tree_weight < state.subtree_weight:
        copy_rows(work, CANDIDATE, CURRENT, GRADIENT + 1)
        state.log_density = state.candidate_log_density
        out.energy, out.moved = state.candidate_energy, True
    state.tree_weight += state.subtree_weight
