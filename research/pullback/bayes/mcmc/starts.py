"""Finding a point with a finite density and gradient for each chain to start from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.bayes.mcmc.nuts.chain import Chain
from pullback.errors import InputError, nearest

if TYPE_CHECKING:
    from pullback.bayes.model.density import Density

Init = Mapping[str, Any] | Sequence[Mapping[str, Any]] | np.ndarray | None

RADIUS = 2.0
SMALLER_RADII = (0.5, 0.1, 0.01)
TRIES = 100
PRIOR_WARMUP, PRIOR_DRAWS, PRIOR_DEPTH = 150, 300, 6
REMOTE = -1e7  # a log density so low that warm-up would be spent on leaving it
CLIMB_STEPS = 500


def find_starts(
    density: "Density", init: Init, rngs: Sequence[np.random.Generator]
) -> list[np.ndarray]:
    """One start per generator. Sites in `init` take their given, constrained values.

    The rest are tried uniform in (-2, 2) on the unconstrained scale, then from the prior, then
    ever closer to zero. An array holds the whole unconstrained start of each chain.
    """
    if isinstance(init, np.ndarray) and init.shape == (len(rngs), density.size):
        for cause in filter(None, map(density.explain, init)):
            raise InputError(f"The given start cannot be used. {cause}")
        return list(init)
    given = _per_chain(density, init, len(rngs))
    return [_find_start(density, values, rng) for values, rng in zip(given, rngs, strict=True)]


def _per_chain(density: "Density", init: Init, chains: int) -> Sequence[Mapping[str, Any]]:
    given = [init or {}] * chains if init is None or isinstance(init, Mapping) else init
    if not isinstance(given, Sequence) or not all(isinstance(one, Mapping) for one in given):
        raise InputError("init must be a dict of {site: value}, or a list with one for each chain.")
    if len(given) != chains:
        raise InputError(f"init has {len(given)} starts for {chains} chains.")
    for name in {name for one in given for name in one}:
        if name not in density.sites:
            raise InputError(f"init: {name!r} is not a latent site.{nearest(name, density.sites)}")
    return given


def _find_start(
    density: "Density", given: Mapping[str, Any], rng: np.random.Generator
) -> np.ndarray:
    fixed = len(given) == len(density.sites)
    failed: list[np.ndarray] = []
    for x in _candidates(density, rng):
        if given:
            x = density.unconstrain(given, x)
        if is_usable(density, x):
            return x if given else _climb(density, x)
        failed = failed or [x]
        if fixed:
            raise InputError(f"The start given in init cannot be used. {density.explain(x)}")
    tried = "with the values in init" if given else "in (-2, 2) or among draws from the prior"
    raise InputError(
        f"No start with a finite log density and gradient was found {tried}. "
        f"{density.explain(failed[0])} Correct the model or its data, or pass a start as "
        "init={site: value}."
    )


def _climb(density: "Density", x: np.ndarray) -> np.ndarray:
    """Go uphill from a remote point, and no further than it takes to stop being remote.

    Far enough out, rounding in the energy exceeds what NUTS can accept, and a chain freezes. Each
    coordinate has its own stride, which grows until its slope changes sign (Rprop), so neither
    the parameters' units nor the gradient's size matter.
    """
    best, gradient = density.interpreted(x)
    best_x, stride, heading = x, np.full(len(x), 0.1), np.sign(gradient)
    for _ in range(CLIMB_STEPS):
        if best > REMOTE:
            break
        trial = x + stride * heading
        value, gradient = density.interpreted(trial)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            stride /= 2
            continue
        stride *= np.where(heading * gradient > 0, 1.4, 0.5)
        x, heading = trial, np.sign(gradient)
        if value > best:
            best, best_x = value, x
    return best_x


def is_usable(density: "Density", x: np.ndarray) -> bool:
    value, gradient = density.interpreted(x)
    return bool(np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(x).all())


def _uniform(size: int, radius: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    return (rng.uniform(-radius, radius, size) for _ in range(TRIES))


def _candidates(density: "Density", rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield from _uniform(density.size, RADIUS, rng)
    yield from _prior_draws(density.prior, rng)
    for radius in SMALLER_RADII:
        yield from _uniform(density.size, radius, rng)


def _prior_draws(prior: "Density", rng: np.random.Generator) -> Iterator[np.ndarray]:
    start = next((x for x in _uniform(prior.size, RADIUS, rng) if is_usable(prior, x)), None)
    if start is None:
        return
    chain = Chain(prior.native(gradients=1), start, rng, max_depth=PRIOR_DEPTH)
    chain.warm_up(PRIOR_WARMUP, "diagonal")
    for _ in range(PRIOR_DRAWS):
        yield chain.draw(1)[0][0]
