"""What adapts after every warm-up draw: the step size and the diagonal metric."""

import math
from typing import Any

import numpy as np

from pullback.bayes.mcmc.nuts.dynamics import copy_rows, draw_momentum, leapfrog
from pullback.bayes.mcmc.nuts.rows import inner_kernel, load, splat, store
from pullback.bayes.mcmc.nuts.workspace import (
    CURRENT,
    END_LEAVES,
    END_POINTS,
    GRADIENT,
    LANES,
    LEAVES,
    MOMENTS,
    POINT_ROWS,
    SCALE,
    System,
)

# Dual averaging, with the constants of Hoffman and Gelman (2014), section 3.2.1.
GAMMA, T0, KAPPA = 0.05, 10.0, 0.75
MAX_STEP_SIZE = math.pi  # half a period of a whitened Gaussian

MIN_WINDOW = 10.0
WINDOW_SHARE = 0.25  # of the draws so far
MAX_SCALE = 1e20


@inner_kernel
def restart_step_size(system: System, rng: np.random.Generator, state: Any) -> None:
    """Double or halve the step until one leapfrog crosses the target acceptance; average anew."""
    start_energy = draw_momentum(system, rng, CURRENT, END_LEAVES) - state.log_density
    step, growing = state.step_size, False
    for attempt in range(100):
        copy_rows(system.work, CURRENT, END_POINTS, POINT_ROWS)
        log_density, kinetic = leapfrog(system, step, END_POINTS, END_LEAVES, LEAVES)
        accepted = start_energy - (kinetic - log_density) > math.log(state.target_accept)
        if attempt == 0:
            growing = accepted
        if accepted != growing or (growing and 2.0 * step > MAX_STEP_SIZE):
            break
        step *= 2.0 if growing else 0.5
    state.step_size, state.log_step_average = step, math.log(step)
    state.anchor = math.log(10.0 * step)
    state.updates = state.mean_error = 0.0


@inner_kernel
def update_step_size(state: Any, accept: float) -> None:
    """One step of dual averaging towards `state.target_accept`."""
    state.updates += 1.0
    state.mean_error += (state.target_accept - accept - state.mean_error) / (state.updates + T0)
    log_step = state.anchor - math.sqrt(state.updates) / GAMMA * state.mean_error
    if log_step > math.log(MAX_STEP_SIZE):
        log_step = math.log(MAX_STEP_SIZE)
    state.log_step_average += state.updates**-KAPPA * (log_step - state.log_step_average)
    state.step_size = math.exp(log_step)


@inner_kernel
def _observe(work: np.ndarray, source: int, moments: int, count: float) -> None:
    """Welford's update of a mean and the sum of squared deviations below it."""
    share, kept = splat(1.0 / count), splat(1.0 if count > 1.0 else 0.0)
    for i in range(0, work.shape[1], LANES):
        value, mean = load(work, source, i), kept * load(work, moments, i)
        updated = mean + share * (value - mean)
        store(work, moments, i, updated)
        squares = kept * load(work, moments + 1, i) + (value - mean) * (value - updated)
        store(work, moments + 1, i, squares)


@inner_kernel
def update_diagonal(system: System, state: Any) -> None:
    """Add the point CURRENT to the estimate scale² = sd(position) / sd(gradient).

    That scale minimises the Fisher divergence from a standard normal (Seyboldt et al., arXiv
    2603.18845). Two overlapping windows run at once, and the younger replaces the older when it
    is long enough, so that the estimate forgets the start.
    """
    work = system.work
    for window in range(2):
        state.counts[window] += 1.0
        _observe(work, CURRENT, MOMENTS + 4 * window, state.counts[window])
        _observe(work, CURRENT + GRADIENT, MOMENTS + 4 * window + 2, state.counts[window])
    younger = state.counts[1 - state.foreground]
    if younger >= MIN_WINDOW and younger >= WINDOW_SHARE * state.iteration:
        state.counts[state.foreground] = 0.0
        state.foreground = 1 - state.foreground
    if state.counts[state.foreground] < 3.0:
        return
    moments = MOMENTS + 4 * state.foreground
    for i in range(system.size):
        scale = math.sqrt(math.sqrt(work[moments + 1, i] / work[moments + 3, i]))
        if 1.0 / MAX_SCALE < scale < MAX_SCALE:
            work[SCALE, i] = scale
