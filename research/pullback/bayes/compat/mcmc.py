"""NumPyro's `MCMC`, whose `run` goes to the native sampler. The rest of it is inherited."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpyro.infer import mcmc

from pullback.bayes.compat import kernel, states
from pullback.bayes.compat.kernel import LoweredKernel, refused
from pullback.bayes.mcmc.native_engine import Tuned
from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.mcmc.starts import Init
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import SamplerSettings
from pullback.errors import InputError
from pullback.settings import validated


class MCMC(mcmc.MCMC):
    """After `run`, `posterior` is the result as `pb.sample` would give it."""

    posterior: Posterior | None = None

    @functools.wraps(mcmc.MCMC.__init__)  # type: ignore[misc]
    def __init__(self, sampler: Any, *, chain_method: Any = "parallel", **options: Any) -> None:
        kernel.check_kernel(sampler)
        if options.get("postprocess_fn") is not None:
            raise refused("postprocess_fn", "draws are constrained by the model")
        # Chains run on threads, so NumPyro's warnings about devices would not apply.
        on_threads = callable(chain_method) or chain_method == "parallel"
        super().__init__(
            sampler, chain_method="sequential" if on_threads else chain_method, **options
        )
        self.chain_method = chain_method

    def warmup(
        self,
        rng_key: Any,
        *args: Any,
        extra_fields: Sequence[str] = (),
        collect_warmup: bool = False,
        init_params: Any = None,
        **kwargs: Any,
    ) -> None:
        """Adapt, and set `post_warmup_state`, from which each later `run` goes on."""
        if collect_warmup:
            raise refused("collect_warmup=True", "warm-up changes its coordinates as it goes")
        self._warmup_state = None
        self._sample(rng_key, args, kwargs, init_params, None)
        self._warmup_state = self._last_state

    def run(
        self,
        rng_key: Any,
        *args: Any,
        extra_fields: Sequence[str] = (),
        init_params: Any = None,
        **kwargs: Any,
    ) -> None:
        """Sample, after warm-up unless `post_warmup_state` is set."""
        dropped = [name[3:] for name in extra_fields if name.startswith("~z.")]
        fields = ["diverging", *(name for name in extra_fields if not name.startswith("~z."))]
        for name in set(fields).difference(states.FIELDS, ["z"]):
            raise refused(f"extra_fields {name!r}", f"it records {', '.join(states.FIELDS)}")
        target, posterior = self._sample(rng_key, args, kwargs, init_params, dropped)
        summed = target.density.source.summed
        found = {name: states.FIELDS[name](posterior) for name in fields if name != "z"}
        found["z"] = target.tree({n: v for n, v in posterior.draws.items() if n not in summed})
        flat = jax.tree.map(lambda v: v.reshape(len(v) * v.shape[1], *v.shape[2:]), found)
        self._states, self._states_flat = jax.device_put((found, flat))
        self.posterior = posterior
        posterior.announce()

    def _sample(
        self, rng_key: Any, args: Any, kwargs: Any, init_params: Any, dropped: list[str] | None
    ) -> tuple[LoweredKernel, Posterior]:
        """Sets the last state. With `dropped` None, it only warms up."""
        given = jax.tree.leaves((rng_key, args, kwargs, init_params))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in given):
            raise refused("a run under jit, vmap or pmap", "the sampler is no JAX function")
        state = self._warmup_state
        z = init_params if state is None else state.z
        target = LoweredKernel(self.sampler, args, kwargs, z, self.num_chains)
        seeds = np.random.SeedSequence(_words(rng_key)).generate_state(3).tolist()
        init = target.starts(seeds[0]) if z is None else target.points(z)
        resumed = state and states.resumable(state, target, np.asarray(init))
        if not resumed and not self.num_warmup:
            raise refused("num_warmup=0", "warm-up always tunes the step size and the metric")
        tuned: list[Any] = list(resumed or [None] * self.num_chains)
        early, late = kernel.depths(self.sampler)
        if dropped is None or (early != late and not resumed):
            posterior = self._advance(target, seeds[1], init, tuned, None, 1, early)
        if dropped is not None:
            sites = [n for n in target.density.source.joint.names("value") if n not in dropped]
            draws = self.num_samples // self.thinning
            posterior = self._advance(target, seeds[2], init, tuned, sites, draws, late)
        self._args, self._kwargs = args, kwargs
        dense = bool(self.sampler._dense_mass)
        self._last_state = states.last_state(target, posterior, tuned, dense, _first(rng_key))
        return target, posterior

    def _advance(
        self,
        target: LoweredKernel,
        seed: int,
        init: Init,
        tuned: list[Tuned | None],
        sites: list[str] | None,
        draws: int,
        depth: int,
    ) -> Posterior:
        values = {
            "chains": self.num_chains,
            "warmup": self.num_warmup,
            "draws": draws,
            "thin": self.thinning,
            "target_accept": self.sampler._target_accept_prob,
            "max_depth": depth,
            "metric": kernel.metric(self.sampler, target.density.size),
        }
        settings = validated(SamplerSettings, values, "MCMC")
        posterior = run_sampler(
            target.density, settings, seed, sites, init, self.progress_bar, tuned=tuned
        )
        if posterior.interrupted:
            self.posterior = posterior
            raise KeyboardInterrupt
        return posterior


def _words(rng_key: Any) -> list[int]:
    try:
        return np.ravel(jax.random.key_data(rng_key)).tolist()  # type: ignore[no-any-return]
    except TypeError:
        raise InputError(
            f"run takes a key such as jax.random.key(0) first, not {rng_key!r:.60}."
        ) from None


def _first(rng_key: Any) -> Any:
    """The key, or the first chain's."""
    return rng_key[0] if jax.random.key_data(rng_key).ndim > 1 else rng_key
