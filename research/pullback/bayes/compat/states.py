"""A run in the terms of NumPyro's `HMCState`: where the chains stopped, and each draw's fields."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src.core import eval_context
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import warmup_adapter

from pullback.bayes.compat.kernel import LoweredKernel
from pullback.bayes.compat.tuning import Sites, Tuning, stacked
from pullback.bayes.mcmc.job import Tuned
from pullback.bayes.model.density import Density
from pullback.bayes.model.unchanged import is_same

Fields = dict[str, np.ndarray]
"""By NumPyro's names, (chains, transitions)."""

OF_TRANSITIONS = (
    *("i", "potential_energy", "energy", "num_steps", "accept_prob", "mean_accept_prob"),
    "diverging",
)

# A state must be plain arrays, so the chains behind one are found by the id of its counter.
_BEHIND: dict[int, tuple["Stop", list[Any]]] = {}


def fields_of(stats: Any, done: int, averaged: int = 0, mean: Any = 0.0) -> Fields:
    """For transitions after so many are `done`, of which the last `averaged` have this `mean`."""
    accept = stats["accept"]
    counts = np.broadcast_to(np.arange(1, accept.shape[1] + 1), accept.shape)
    return {
        "i": done + counts,
        "potential_energy": -stats["log_density"],
        "energy": stats["energy"],
        "num_steps": stats["steps"].astype(int),
        "accept_prob": accept,
        "mean_accept_prob": (averaged * mean + accept.cumsum(axis=1)) / (averaged + counts),
        "diverging": stats["diverging"],
        "step_size": stats["step_size"],
    }


@dataclass(frozen=True)
class Stop:
    """Where native chains stand: the density's `values` there, and the fields of their `last` step.

    `tunings` may have to sample, so it is called only when NumPyro's state is asked for.
    """

    target: LoweredKernel
    tuned: Sequence[Tuned]
    values: Sequence[tuple[float, np.ndarray]]
    dense: Sequence[Sites]
    tunings: Callable[[], list[Tuning]]
    seed: Sequence[int]
    last: Fields

    @classmethod
    def at(
        cls,
        target: LoweredKernel,
        tuned: Sequence[Tuned],
        dense: Sequence[Sites],
        tunings: Callable[[], list[Tuning]],
        seed: Sequence[int],
        fields: Fields,
    ) -> "Stop":
        values = [target.density.interpreted(each.point) for each in tuned]
        last = {name: field[:, -1:] for name, field in fields.items()}
        return cls(target, tuned, values, dense, tunings, seed, last)

    @property
    def z(self) -> Any:
        points = np.array([each.point for each in self.tuned])
        return self.target.z(points if len(points) > 1 else points[0])

    def holds_for(self, density: Density) -> bool:
        """Whether a density is the one whose program the chains hold.

        Its values at their points cannot tell alone: a bound that has moved leaves them the same.
        """
        if not is_same(density.source.joint, self.target.density.source.joint):
            return False
        now = (density.interpreted(each.point) for each in self.tuned)
        pairs = zip(now, self.values, strict=True)
        return all(a[0] == b[0] and np.array_equal(a[1], b[1]) for a, b in pairs)

    def keys(self, words: int) -> np.ndarray:
        """The bits of each chain's next key."""
        count = len(self.tuned)
        return np.random.SeedSequence(self.seed).generate_state(count * words).reshape(count, -1)

    def state(self, like_key: Any) -> Any:
        """As NumPyro's sampler would leave it, and can go on from it."""
        with eval_context():
            state = self._state(like_key)
        _BEHIND[id(state.i)] = self, _position_and_tuning(state)
        weakref.finalize(state.i, _BEHIND.pop, id(state.i))
        return state

    def _state(self, like_key: Any) -> Any:
        z = self.target.z(np.array([each.point for each in self.tuned]))
        fields = {name: self.last[name][:, 0] for name in OF_TRANSITIONS} | {
            "z": z,
            "z_grad": self.target.z(np.array([-gradient for _, gradient in self.values])),
            "potential_energy": np.array([-value for value, _ in self.values]),
        }
        steps, matrices = stacked(self.tunings())
        dense = list(self.dense) if isinstance(matrices, dict) else bool(self.dense)
        begin = warmup_adapter(0, dense_mass=dense)[0]

        def one_chain(fields: Any, words: Any, step: Any, matrices: Any) -> Any:
            key = words
            if jax.dtypes.issubdtype(like_key.dtype, jax.dtypes.prng_key):
                key = jax.random.wrap_key_data(words, impl=jax.random.key_impl(like_key))
            adapted = begin((fields["z"],), key, step, matrices)
            return HMCState(
                **fields, r=None, trajectory_length=None, adapt_state=adapted, rng_key=key
            )

        parts = fields, self.keys(jax.random.key_data(like_key).shape[-1]), steps, matrices
        if len(self.tuned) > 1:
            return jax.jit(jax.vmap(one_chain))(*parts)
        return jax.jit(one_chain)(*jax.tree.map(functools.partial(np.squeeze, axis=0), parts))


def stop_behind(state: Any) -> Stop | None:
    """The native chains of a state that was made here, unless its position or tuning is another."""
    stop, made = _BEHIND.get(id(getattr(state, "i", None)), (None, []))
    return stop if stop and [*map(id, _position_and_tuning(state))] == [*map(id, made)] else None


def _position_and_tuning(state: Any) -> list[Any]:
    """The arrays, which cannot be edited in place as the dicts that hold them can."""
    return jax.tree.leaves((state.z, state.adapt_state))
