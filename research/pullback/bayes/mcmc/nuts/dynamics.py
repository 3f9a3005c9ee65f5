"""Hamiltonian dynamics on the rows of a workspace: momenta, leapfrog steps and U-turn checks."""

import numpy as np

from pullback.bayes.mcmc.nuts.rows import call_density, inner_kernel, load, splat, store
from pullback.bayes.mcmc.nuts.workspace import (
    ACCELERATION,
    BASIS_BLOCK,
    GRADIENT,
    INVERSE_METRIC,
    LANES,
    METRIC_ROOT,
    SCALE,
    SCRATCH,
    SUM,
    VELOCITY,
    System,
)
from pullback.native.vector import total


@inner_kernel
def copy_rows(work: np.ndarray, source: int, target: int, count: int) -> None:
    for row in range(count):
        for i in range(0, work.shape[1], LANES):
            store(work, target + row, i, load(work, source + row, i))


@inner_kernel
def low_rank_product(system: System, gain: int, source: int, target: int) -> None:
    """target = source + basis.T @ (gains[gain] * (basis @ source)), for a basis with rows."""
    work, basis, gains = system.work, system.basis, system.gains
    partial = source
    for k in range(0, basis.shape[0], BASIS_BLOCK):
        a = b = c = d = splat(0.0)
        for i in range(0, work.shape[1], LANES):
            value = load(work, source, i)
            a += load(basis, k, i) * value
            b += load(basis, k + 1, i) * value
            c += load(basis, k + 2, i) * value
            d += load(basis, k + 3, i) * value
        a = splat(total(a) * gains[gain, k])
        b = splat(total(b) * gains[gain, k + 1])
        c = splat(total(c) * gains[gain, k + 2])
        d = splat(total(d) * gains[gain, k + 3])
        for i in range(0, work.shape[1], LANES):
            value = load(work, partial, i) + a * load(basis, k, i) + b * load(basis, k + 1, i)
            store(work, target, i, value + c * load(basis, k + 2, i) + d * load(basis, k + 3, i))
        partial = target


@inner_kernel
def accelerate(system: System, point: int) -> None:
    """Derive a point's acceleration from its gradient, and leave the scaled gradient in SCRATCH."""
    work = system.work
    for i in range(0, work.shape[1], LANES):
        store(work, SCRATCH, i, load(work, SCALE, i) * load(work, point + GRADIENT, i))
    low_rank_product(system, INVERSE_METRIC, SCRATCH, point + ACCELERATION)


@inner_kernel
def draw_momentum(system: System, rng: np.random.Generator, point: int, leaf: int) -> float:
    """Start a trajectory at `point` with a fresh momentum in `leaf`; return the kinetic energy."""
    work = system.work
    diagonal = system.basis.shape[0] == 0
    noise = leaf if diagonal else SCRATCH
    for i in range(system.size):
        work[noise, i] = rng.standard_normal()
    squares = splat(0.0)
    for i in range(0, work.shape[1], LANES):
        squares += load(work, noise, i) * load(work, noise, i)
    if not diagonal:
        low_rank_product(system, METRIC_ROOT, noise, leaf)
        low_rank_product(system, INVERSE_METRIC, leaf, leaf + VELOCITY)
        accelerate(system, point)
    return 0.5 * total(squares)


@inner_kernel
def leapfrog(
    system: System, step: float, point: int, before: int, leaf: int
) -> tuple[float, float]:
    """Move `point` by one step from the leaf `before`, and write the new `leaf`.

    Returns the log density and the kinetic energy there.
    """
    work = system.work
    width = work.shape[1]
    whole, half, kinetic = splat(step), splat(0.5 * step), splat(0.0)
    gradient = point + GRADIENT
    if system.basis.shape[0] == 0:
        for i in range(0, width, LANES):
            scale = load(work, SCALE, i)
            p = load(work, before, i) + half * scale * load(work, gradient, i)
            store(work, leaf, i, p)
            store(work, point, i, load(work, point, i) + whole * scale * p)
        log_density = call_density(system.address, system.context, work, point, gradient)
        for i in range(0, width, LANES):
            p = load(work, leaf, i) + half * load(work, SCALE, i) * load(work, gradient, i)
            store(work, leaf, i, p)
            store(work, leaf + SUM, i, load(work, before + SUM, i) + p)
            kinetic += p * p
        return log_density, 0.5 * total(kinetic)

    # Velocity is linear in momentum, so it takes the same kicks: one metric product per step.
    for i in range(0, width, LANES):
        scale = load(work, SCALE, i)
        store(work, leaf, i, load(work, before, i) + half * scale * load(work, gradient, i))
        v = load(work, before + VELOCITY, i) + half * load(work, point + ACCELERATION, i)
        store(work, leaf + VELOCITY, i, v)
        store(work, point, i, load(work, point, i) + whole * scale * v)
    log_density = call_density(system.address, system.context, work, point, gradient)
    accelerate(system, point)
    for i in range(0, width, LANES):
        p = load(work, leaf, i) + half * load(work, SCRATCH, i)
        v = load(work, leaf + VELOCITY, i) + half * load(work, point + ACCELERATION, i)
        store(work, leaf, i, p)
        store(work, leaf + VELOCITY, i, v)
        store(work, leaf + SUM, i, load(work, before + SUM, i) + p)
        kinetic += p * v
    return log_density, 0.5 * total(kinetic)


@inner_kernel
def pair_turns(work: np.ndarray, velocity: int, first: int, last: int) -> bool:
    """The U-turn check for two neighbouring leaves. `velocity` is that row's offset in a leaf."""
    at_first = at_last = splat(0.0)
    for i in range(0, work.shape[1], LANES):
        rho = load(work, first, i) + load(work, last, i)
        at_first += rho * load(work, first + velocity, i)
        at_last += rho * load(work, last + velocity, i)
    return (total(at_first) <= 0.0) | (total(at_last) <= 0.0)


@inner_kernel
def join_turns(work: np.ndarray, velocity: int, a: int, b: int, c: int, d: int) -> bool:
    """The generalised U-turn check on joining the runs of leaves a..b and c..d.

    A run turns when its summed momentum opposes the velocity at either end (Betancourt 2017,
    arXiv 1701.02434). As in Stan, a..c and b..d are checked as well as a..d.
    """
    ad_a = ad_d = ac_a = ac_c = bd_b = bd_d = splat(0.0)
    for i in range(0, work.shape[1], LANES):
        start = load(work, a, i) - load(work, a + SUM, i)
        to_b, to_d = load(work, b + SUM, i), load(work, d + SUM, i)
        ad = start + to_d
        ac = start + to_b + load(work, c, i)
        bd = to_d - to_b + load(work, b, i)
        at_a, at_d = load(work, a + velocity, i), load(work, d + velocity, i)
        ad_a += ad * at_a
        ad_d += ad * at_d
        ac_a += ac * at_a
        ac_c += ac * load(work, c + velocity, i)
        bd_b += bd * load(work, b + velocity, i)
        bd_d += bd * at_d
    return (
        (total(ad_a) <= 0.0)
        | (total(ad_d) <= 0.0)
        | (total(ac_a) <= 0.0)
        | (total(ac_c) <= 0.0)
        | (total(bd_b) <= 0.0)
        | (total(bd_d) <= 0.0)
    )
