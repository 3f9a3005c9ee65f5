"""The one entry point from Python: many transitions in a row, without the GIL."""

import numpy as np

from pullback.bayes.mcmc.nuts.rows import inner_kernel
from pullback.bayes.mcmc.nuts.tree import transition
from pullback.bayes.mcmc.nuts.tuning import restart_step_size, update_diagonal, update_step_size
from pullback.bayes.mcmc.nuts.workspace import (
    ADAPT_DIAGONAL,
    ADAPT_STEP,
    CURRENT,
    GRADIENT,
    RESTART_STEP,
    STATE,
    SYMMETRIC,
    TRANSITION,
    System,
    new_system,
)


def example() -> tuple[object, ...]:
    """Arguments of the types for which `bayes/sampler_code.py` has `advance` compiled."""
    system, rng, rows = new_system(0, 0, 1, 1), np.random.default_rng(0), np.empty((0, 1))
    states, stop = np.zeros(1, STATE), np.zeros(1, np.uint8)
    return system, rng, states, 0, 1, stop, np.zeros(0, TRANSITION), rows, rows


@inner_kernel
def advance(
    system: System,
    rng: np.random.Generator,
    states: np.ndarray,
    mode: int,
    thin: int,
    stop: np.ndarray,
    transitions: np.ndarray,
    positions: np.ndarray,
    gradients: np.ndarray,
) -> int:
    """Make a transition for each entry of `transitions`; return how many were completed.

    Every `thin`th draw goes to `positions` and `gradients`, as far as they have rows.
    """
    state, work = states[0], system.work
    if mode & RESTART_STEP:
        restart_step_size(system, rng, state)
    for done in range(transitions.shape[0]):
        out = transitions[done]
        step = state.step_size * (1.0 + state.jitter * (2.0 * rng.random() - 1.0))
        transition(system, rng, state, step, stop, out)
        if stop[0]:
            return done
        state.iteration += 1
        if mode & ADAPT_STEP:
            update_step_size(state, out.symmetric_accept if mode & SYMMETRIC else out.accept)
        if mode & ADAPT_DIAGONAL and out.moved:
            update_diagonal(system, state)
        row = done // thin
        if row < positions.shape[0]:
            for i in range(system.size):
                positions[row, i] = work[CURRENT, i]
        if row < gradients.shape[0]:
            for i in range(system.size):
                gradients[row, i] = work[CURRENT + GRADIENT, i]
    return transitions.shape[0]
