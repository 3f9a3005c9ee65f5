"""A run in the terms of NumPyro's `HMCState`: the last state, and the fields of every draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import HMCAdaptState

from pullback.bayes.compat.kernel import LoweredKernel
from pullback.bayes.mcmc.native_engine import Tuned
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.coordinates import Untransformed


def _running_mean(posterior: Posterior) -> np.ndarray:
    accept, thin = posterior.stats["accept"], posterior.settings.thin
    means: np.ndarray = accept.cumsum(axis=1) / np.arange(1, accept.shape[1] + 1)
    return means[:, thin - 1 :: thin]


FIELDS: dict[str, Callable[[Posterior], np.ndarray]] = {
    "diverging": lambda posterior: posterior.per_draw("diverging"),
    "potential_energy": lambda posterior: -posterior.per_draw("log_density"),
    "energy": lambda posterior: posterior.per_draw("energy"),
    "num_steps": lambda posterior: posterior.per_draw("steps"),
    "accept_prob": lambda posterior: posterior.per_draw("accept"),
    "mean_accept_prob": _running_mean,
    "adapt_state.step_size": lambda posterior: posterior.per_draw("step_size"),
}


@dataclass(frozen=True)
class _Chains:
    """The native chains behind a state. They hold machine code, so a pickle leaves them out."""

    tuned: Sequence[Tuned]
    values: Sequence[tuple[float, np.ndarray]]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def last_state(
    target: LoweredKernel, posterior: Posterior, tuned: Sequence[Tuned], dense: bool, rng_key: Any
) -> Any:
    density, settings = target.density, posterior.settings
    values = [density.interpreted(each.point) for each in tuned]

    def stacked(rows: Any) -> Any:
        return jax.device_put(np.array(rows) if len(tuned) > 1 else np.array(rows)[0])

    def by_site(rows: Any) -> Any:
        pieces = density.source.traced.split(np.array(rows))
        return target.tree({name: stacked(piece) for name, piece in pieces.items()})

    inverse_mass: Any = None
    if isinstance(tuned[0].coordinates, Untransformed):
        numbers = target.tree(density.source.traced.split(np.arange(density.size)))
        order = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(numbers)])
        inverse_mass = stacked([_inverse_mass(each, order, dense) for each in tuned])
        inverse_mass = {tuple(numbers): inverse_mass} if target.has_sites else inverse_mass
    adapted = {
        "step_size": stacked([each.step_size for each in tuned]),
        "inverse_mass_matrix": inverse_mass,
        "mm_state": _Chains(tuned, values),
    }
    fields = {
        **{name: stacked(get(posterior)[:, -1]) for name, get in FIELDS.items() if "." not in name},
        "i": stacked([settings.warmup + settings.draws * settings.thin] * len(tuned)),
        "z": by_site([each.point for each in tuned]),
        "z_grad": by_site([-gradient for _, gradient in values]),
        "adapt_state": HMCAdaptState(**dict.fromkeys(HMCAdaptState._fields) | adapted),
        "rng_key": jax.random.split(rng_key, len(tuned) + 1)[1 if len(tuned) == 1 else np.s_[1:]],
    }
    return HMCState(**dict.fromkeys(HMCState._fields) | fields)


def _inverse_mass(tuned: Tuned, order: np.ndarray, dense: bool) -> Any:
    scale, basis, variances = tuned.metric
    scale, basis = scale[order], basis[:, order]
    if not dense:
        return scale**2 * (1 + (variances - 1) @ basis**2)
    return np.outer(scale, scale) * (np.eye(len(scale)) + basis.T * (variances - 1) @ basis)


def resumable(state: Any, target: LoweredKernel, points: np.ndarray) -> Sequence[Tuned] | None:
    """A state's chains, unless it was made elsewhere, or its `z` or the density has changed."""
    chains = state.adapt_state.mm_state
    if not isinstance(chains, _Chains) or len(chains.tuned) != len(points):
        return None
    for tuned, before, point in zip(chains.tuned, chains.values, points, strict=True):
        if tuned.point.shape != point.shape or not np.allclose(tuned.point, point, 1e-6, 1e-30):
            return None
        now = target.density.interpreted(tuned.point)
        if now[0] != before[0] or not np.array_equal(now[1], before[1]):
            return None
    return chains.tuned
