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
from pullback.bayes.mcmc.nuts.refine import TOLERANCE, retake
from pullback.bayes.mcmc.nuts.workspace import (
    CANDIDATE,
    CURRENT,
    END_LEAVES,
    END_POINTS,
    LEAVES,
    LEFT,
    MOMENTUM_SUM,
    SUM,
    VELOCITY,
    System,
    inner_kernel,
)

MAX_ENERGY_ERROR = 1000.0  # a larger rise in energy is a divergence
MAX_LOG_WEIGHT = 100.0  # weights are rescaled before they can overflow


@inner_kernel
def _opening_slot(ones: int) -> int:
    """The slot of an even leaf whose number has this many bits set."""
    return LEAVES + 6 * ones


@inner_kernel
def _closing_slot(level: int) -> int:
    """The slot of the last leaf of a finished subtree of 2**level leaves."""
    return LEAVES + 6 * level + 3


@inner_kernel
def _subtree_turns(work: np.ndarray, velocity: int, ones: int, closed: int) -> bool:
    """Check the `closed` subtrees that end at an odd leaf whose number has `ones` bits set."""
    last = _closing_slot(closed)
    if pair_turns(work, velocity, _opening_slot(ones - 1), last):
        return True
    for level in range(1, closed):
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
    velocity = VELOCITY if system.basis.shape[0] else 0
    start_energy = draw_momentum(system, rng, CURRENT, END_LEAVES) - state.log_density
    copy_rows(work, END_LEAVES, END_LEAVES + 3, 3)
    copy_rows(work, END_LEAVES, MOMENTUM_SUM, 1)
    copy_rows(work, CURRENT, END_POINTS, 3)
    copy_rows(work, CURRENT, END_POINTS + 3, 3)

    out.energy = start_energy
    out.diverging = out.moved = False
    tree_weight, log_unit = 1.0, 0.0  # weights are in units of exp(log_unit - start_energy)
    accept = symmetric_accept = candidate_energy = candidate_log_density = 0.0
    steps = depth = 0
    back_energy = front_energy = start_energy
    finished = False
    while not finished and depth < state.max_depth:
        forward = rng.random() < 0.5
        side = 3 if forward else 0
        point, near, far = END_POINTS + side, END_LEAVES + side, END_LEAVES + 3 - side
        # Running sums start at the far end, so the old tree is one more run of leaves.
        copy_rows(work, far, far + SUM, 1)
        copy_rows(work, MOMENTUM_SUM, near + SUM, 1)

        weight, leaf, ones = 0.0, near, 0
        signed, energy = (step, front_energy) if forward else (-step, back_energy)
        for number in range(1 << depth):
            closed = 0
            while (number >> closed) & 1:
                closed += 1
            before, leaf = leaf, _closing_slot(closed) if closed else _opening_slot(ones)
            if state.retakes:
                copy_rows(work, point, LEFT, 1)
            log_density, kinetic = leapfrog(system, signed, point, before, leaf)
            steps += 1
            retaken = state.retakes > 0 and not abs(kinetic - log_density - energy) <= TOLERANCE
            if retaken:
                log_density, kinetic, reversible = retake(
                    system, state, signed, point, before, leaf, energy
                )
                finished = not reversible
            if stop[0]:
                return
            energy = kinetic - log_density
            fall = start_energy - energy
            if not -MAX_ENERGY_ERROR < fall < math.inf:
                out.diverging = finished = True
            if finished:
                break

            if fall - log_unit > MAX_LOG_WEIGHT:
                shrink = math.exp(log_unit - fall)
                tree_weight, weight, log_unit = tree_weight * shrink, weight * shrink, fall
            leaf_weight = math.exp(fall - log_unit)
            ratio = leaf_weight if log_unit == 0.0 else math.exp(fall)
            capped = 0.0 if retaken else ratio if ratio < 1.0 else 1.0
            accept += capped
            symmetric_accept += 2.0 * capped / (1.0 + ratio)
            weight += leaf_weight
            if rng.random() * weight <= leaf_weight:
                copy_rows(work, point, CANDIDATE, 2)
                candidate_energy, candidate_log_density = energy, log_density

            if closed and _subtree_turns(work, velocity, ones, closed):
                finished = True
                break
            ones += 1 - closed
        if finished:
            break

        back_energy, front_energy = (back_energy, energy) if forward else (energy, front_energy)

        # Biased progressive sampling: the new half wins with probability min(1, its odds).
        depth += 1
        if rng.random() * tree_weight < weight:
            copy_rows(work, CANDIDATE, CURRENT, 2)
            state.log_density, out.energy, out.moved = candidate_log_density, candidate_energy, True
        tree_weight += weight
        finished = join_turns(work, velocity, far, near, _opening_slot(0), leaf)
        copy_rows(work, leaf, near, 3)
        copy_rows(work, leaf + SUM, MOMENTUM_SUM, 1)

    out.log_density, out.step_size = state.log_density, step
    out.accept, out.symmetric_accept = accept / steps, symmetric_accept / steps
    out.steps, out.depth, out.saturated = steps, depth, not finished
