"""A step whose energy error is large is taken again in smaller ones, as in WALNUTS.

See Bou-Rabee, Carpenter, Kleppe and Liu (arXiv 2506.18746). The draws stay exact because a
trajectory goes on only if the step back would be split in the same way.
"""

from typing import Any

from pullback.bayes.mcmc.nuts.dynamics import accelerate, copy_rows, leapfrog
from pullback.bayes.mcmc.nuts.rows import call_density, inner_kernel
from pullback.bayes.mcmc.nuts.workspace import (
    GRADIENT,
    LEAF_ROWS,
    LEFT,
    POINT_ROWS,
    SUM,
    TRIAL_LEAF,
    TRIAL_POINT,
    System,
)

TOLERANCE = 10.0  # of the change in energy over one step
HALVINGS = 3  # at most


@inner_kernel
def _split_step(
    system: System, state: Any, step: float, halvings: int, point: int, leaf: int
) -> tuple[float, float]:
    log_density = kinetic = 0.0
    for _ in range(1 << halvings):
        log_density, kinetic = leapfrog(system, step / (1 << halvings), point, leaf, leaf)
        state.unrecorded_steps += 1
    return log_density, kinetic


@inner_kernel
def refined_step(
    system: System, state: Any, step: float, point: int, before: int, leaf: int, energy: float
) -> tuple[float, float, bool]:
    """Repeat a step in smaller ones, from the position LEFT, which had this `energy`.

    Returns the log density and the kinetic energy at its end, and whether it is reversible.
    """
    work, halvings, log_density, kinetic = system.work, 0, 0.0, 0.0
    for halvings in range(1, HALVINGS + 1):
        copy_rows(work, LEFT, point, 1)
        call_density(system.address, system.context, work, point, point + GRADIENT)
        state.unrecorded_steps += 1
        if system.basis.shape[0]:
            accelerate(system, point)
        copy_rows(work, before, leaf, LEAF_ROWS)
        log_density, kinetic = _split_step(system, state, step, halvings, point, leaf)
        if abs(kinetic - log_density - energy) <= TOLERANCE:
            break
    for i in range(system.size):
        work[leaf + SUM, i] = work[before + SUM, i] + work[leaf, i]

    for fewer in range(halvings):
        copy_rows(work, point, TRIAL_POINT, POINT_ROWS)
        copy_rows(work, leaf, TRIAL_LEAF, LEAF_ROWS)
        back, speed = _split_step(system, state, -step, fewer, TRIAL_POINT, TRIAL_LEAF)
        if abs(speed - back - (kinetic - log_density)) <= TOLERANCE:
            return log_density, kinetic, False
    return log_density, kinetic, True
