"""The one entry point from Python: many transitions in a row, without the GIL."""

import numpy as np

from pullback.bayes.mcmc.nuts.tree import transition
from pullback.bayes.mcmc.nuts.tuning import restart_step_size, update_diagonal, update_step_size
from pullback.bayes.mcmc.nuts.workspace import CURRENT, GRADIENT, System, kernel

# Bits of `mode`.
RESTART_STEP = 1  # before the first transition
ADAPT_STEP = 2
ADAPT_DIAGONAL = 4
SYMMETRIC = 8  # count a fall in energy as an error too, which is right once the chain has arrived

JITTER = 0.1  # keeps trajectory lengths from locking on to a period of the posterior


@kernel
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
