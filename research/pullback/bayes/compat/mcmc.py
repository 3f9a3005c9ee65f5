"""NumPyro's `MCMC`, which goes to the native sampler where it can, and else to NumPyro's own."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.diagnostics import print_summary
from numpyro.infer import hmc, mcmc
from numpyro.primitives import _PYRO_STACK
from numpyro.util import nested_attrgetter

from pullback.bayes.compat import arviz_hook
from pullback.bayes.compat.chains import Chains
from pullback.bayes.compat.for_arviz import Record
from pullback.bayes.compat.kernel import NUTS, LoweredKernel, defer_initialisation
from pullback.bayes.compat.keys import first_chains_words
from pullback.bayes.compat.model import (
    beyond_jax,
    is_beyond_pullback,
    is_transformed,
    named_leaves,
    narrowed,
)
from pullback.bayes.compat.states import OF_TRANSITIONS, Fields, Stop, stop_behind
from pullback.bayes.mcmc.starts import is_usable
from pullback.bayes.model.density import Density
from pullback.bayes.posterior.result import Posterior
from pullback.display.progress import notify
from pullback.errors import InputError, Unsupported, nearest
from pullback.native.precision import in_precision

_OF_POINTS = ("z", "z_grad")
_IN_NUMPYROS_WORDS = {
    "max_depth=": "max_tree_depth=",
    "target_accept": "target_accept_prob",
    'metric="dense"': "dense_mass=True",
    "reparameterize=True": "a warm-up with no given or fixed tuning",
    "plot_pairs()": "mcmc.posterior.plot_pairs()",
    "plot_trace()": "mcmc.posterior.plot_trace()",
}

arviz_hook.install()


class _State:
    """An attribute that holds a native `Stop` until it is read as NumPyro's state."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type) -> Any:
        if owner is None:
            return self
        if isinstance(stop := vars(owner)[self._name], Stop):
            state = stop.state(owner._like_key)
            vars(owner).update({name: state for name, v in vars(owner).items() if v is stop})
        return vars(owner)[self._name]

    def __set__(self, owner: Any, state: Any) -> None:
        vars(owner)[self._name] = state


class MCMC(mcmc.MCMC):
    """NumPyro's `MCMC`, with all its arguments and methods.

    NUTS runs on the native sampler. What that cannot do is run by NumPyro, after one notice.

    Args:
        sampler: Any of NumPyro's kernels.
        num_warmup: The transitions that adapt the sampler.
        num_samples: The transitions after them, of which one in every `thinning` is kept.
        num_chains: Native chains run on threads, whatever `chain_method` is.

    Attributes:
        posterior: The last run as `pb.sample` would give it, or None if NumPyro made it.

    Examples:
        >>> mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, num_chains=4)
        >>> mcmc.run(jax.random.key(0), x, y)
        >>> mcmc.get_samples()["slope"].shape
        (4000,)
    """

    posterior: Posterior | None = None
    _last_state, _warmup_state = _State(), _State()
    progress_bar: bool
    _like_key: Any = None
    _noticed = ""
    _record: Callable[..., Record] | None = None

    @functools.wraps(mcmc.MCMC.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, sampler: Any, *, chain_method: Any = "parallel", **options: Any) -> None:
        if type(sampler) is hmc.NUTS:
            sampler = _twin(sampler, NUTS)
        # Chains run on threads, so NumPyro's warnings about devices wait until it runs them.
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
        """Adapt, and set `post_warmup_state`, from which each later `run` goes on.

        Args:
            rng_key: A JAX key. The other arguments are those of `run`.
            collect_warmup: Keep the draws of warm-up, for `get_samples` and `get_extra_fields`.
        """
        self._warmup_state = None
        options = {"extra_fields": extra_fields, "init_params": init_params}
        wanted = extra_fields if collect_warmup else ()
        try:
            self._require_native(wanted, "adapt_state.step_size")
            chains, key = self._chains(rng_key, args, kwargs, init_params)
        except InputError as error:
            options["collect_warmup"] = collect_warmup
            return self._by_numpyro(error, mcmc.MCMC.warmup, rng_key, args, kwargs | options)
        names = _kept(chains.target, wanted)
        points, fields = chains.warm(key, init_params, collect_warmup)
        self._finish(chains, rng_key, args, kwargs)
        self._warmup_state = chains.stop
        if collect_warmup:
            target, points = chains.target, self._thinned(points)
            flat = _pooled(points)
            parts = [part for name in names for part in target.model.parts(name)]
            values = target.density.constrain(flat, parts) if parts else {}
            draws = {name: v.reshape(points.shape[:2] + v.shape[1:]) for name, v in values.items()}
            fields["adapt_state.step_size"] = fields["step_size"]
            self._collect(target, draws, names, fields, wanted, lambda: points)
        return None

    def run(
        self,
        rng_key: Any,
        *args: Any,
        extra_fields: Sequence[str] = (),
        init_params: Any = None,
        **kwargs: Any,
    ) -> None:
        """Sample, after warm-up unless `post_warmup_state` is set.

        Args:
            rng_key: A JAX key, or one for each chain.
            *args: The model's arguments, as are `kwargs`.
            extra_fields: Fields of NumPyro's `HMCState` to keep, and `~z.SITE` for a site to drop.
            init_params: Unconstrained starts, along a leading axis if there are several chains.
        """
        state = vars(self)["_warmup_state"]
        z = init_params if state is None else getattr(state, "z", None)
        try:
            self._require_native(extra_fields, "adapt_state")
            chains, key = self._chains(rng_key, args, kwargs, z)
        except InputError as error:
            options = {"extra_fields": extra_fields, "init_params": init_params}
            return self._by_numpyro(error, mcmc.MCMC.run, rng_key, args, kwargs | options)
        target = chains.target
        names, density = _kept(target, extra_fields), target.density
        if state is None or not self._resume(chains, state):
            # New data may rule out the points at which the chains stopped.
            ruled_out = state and not all(is_usable(density, x) for x in target.points(z))
            chains.warm(key, init_params if ruled_out else z)
            key = chains.stop.keys(len(key))[0]
        needs_points = self.postprocess_fn or any(_root(n) in _OF_POINTS for n in extra_fields)
        sites = [part for name in names for part in target.model.parts(name)]
        sites += [*density.source.summed, *(density.sites if needs_points else ())]
        posterior, fields = chains.draw(key, list(dict.fromkeys(sites)))
        self._finish(chains, rng_key, args, kwargs)
        self.posterior = posterior
        points = functools.partial(_unconstrained, density, posterior)
        self._collect(target, posterior.draws, names, fields, extra_fields, points)
        if target.has_sites and not self.postprocess_fn:
            model = target.model
            self._record = functools.partial(
                Record, model.fn, model.event_dims, density.source.sites
            )
        if density.size:
            posterior.announce(_IN_NUMPYROS_WORDS)
        return None

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print NumPyro's table of the draws.

        Args:
            prob: The mass of the intervals.
            exclude_deterministic: Show the latent sites alone.
        """
        if not isinstance(stop := vars(self)["_last_state"], Stop):  # which is dear to read
            return super().print_summary(prob, exclude_deterministic)  # type: ignore[no-any-return]
        samples = self.get_samples(group_by_chain=True)
        if exclude_deterministic and isinstance(samples, dict) and isinstance(z := stop.z, dict):
            samples = {name: v for name, v in samples.items() if name in z}
        print_summary(jax.device_get(samples), prob=prob)
        print(f"Number of divergences: {np.asarray(self._states['diverging']).sum()}")
        return None

    def __getstate__(self) -> dict[str, Any]:
        states = {"_last_state": self._last_state, "_warmup_state": self._warmup_state}
        return {**super().__getstate__(), **states}

    def _compile(self, rng_key: Any, *args: Any, **kwargs: Any) -> None:
        """Nothing is compiled ahead of a run."""

    def _for_arviz(self) -> "MCMC":
        """A copy with a site for each leaf of a pytree, and a native run's record as its model."""
        samples = jax.device_get(self.get_samples(group_by_chain=True))
        if isinstance(samples, dict):
            samples = {k: v for site in samples.items() for k, v in named_leaves(*site).items()}
        view = object.__new__(MCMC)
        vars(view).update(vars(self))
        view._states = {self._sample_field: samples, **self.get_extra_fields(group_by_chain=True)}
        view._states_flat = jax.tree.map(_pooled, {self._sample_field: samples})
        if self._record:
            view.sampler, view._args, view._kwargs = copy.copy(self.sampler), (), {}
            view.sampler._model = self._record(self._args, self._kwargs, view.get_samples())
        return view

    def _require_native(self, fields: Sequence[str], adapted: str) -> None:
        """Or say why NumPyro must run this. `adapted` is what can be kept of `adapt_state`."""
        if is_transformed():
            raise Unsupported("it is called under jit, vmap or another transformation")
        for handler in (each for each in _PYRO_STACK if type(each) is not handlers.seed):
            raise Unsupported(f"it is called under the handler {type(handler).__name__}")
        if type(self.sampler) is not NUTS:
            return  # which is the better reason
        known = [*OF_TRANSITIONS, *_OF_POINTS, adapted]
        if self.sampler.model is not None and not self.postprocess_fn:
            known.append("~z")
        for name in fields:
            if name not in known and _root(name) not in known:
                raise Unsupported(f"the native sampler does not record {name!r}")
        if (state := vars(self)["_warmup_state"]) is not None:
            is_native = isinstance(state, Stop)
            if np.min(state.last["i"] if is_native else state.i) < self.num_warmup:
                raise Unsupported("post_warmup_state.i is under num_warmup, so it still adapts")
            if not is_native and state.r is not None:
                raise Unsupported("post_warmup_state holds a momentum")

    def _chains(self, rng_key: Any, args: Any, kwargs: Any, z: Any) -> tuple[Chains, np.ndarray]:
        """With the bits that seed them."""
        target = LoweredKernel(self, args, kwargs, z)
        return Chains(self, target), first_chains_words(rng_key, self.num_chains)

    def _finish(self, chains: Chains, rng_key: Any, args: Any, kwargs: Any) -> None:
        """Leaves behind what NumPyro's run would, and nothing of an earlier one."""
        self._last_state, self._like_key = chains.stop, rng_key
        self._args, self._kwargs, self.posterior, self._record = args, kwargs, None, None
        if chains.target.has_sites:
            defer_initialisation(self.sampler, self.num_warmup, args, kwargs)

    def _resume(self, chains: Chains, state: Any) -> bool:
        """With the native chains behind a state if they still hold, or else with its tuning."""
        stop = state if isinstance(state, Stop) else stop_behind(state)
        if stop and chains.resume_native(stop):
            return True
        return not (stop and self.num_warmup) and chains.resume(self._warmup_state)

    def _by_numpyro(
        self, reason: InputError, method: Callable[..., None], key: Any, args: Any, kwargs: Any
    ) -> None:
        if not is_beyond_pullback(reason):
            raise reason
        if str(reason) != self._noticed:
            self._noticed = str(reason)
            notify(f"NumPyro's own sampler runs this, since {self._noticed.rstrip('.')}.")
        counts = {name: getattr(self, name) for name in ("num_warmup", "num_samples", "num_chains")}
        theirs = mcmc.MCMC(
            self.sampler, chain_method=self.chain_method, progress_bar=self.progress_bar, **counts
        )
        self.chain_method, self.progress_bar = theirs.chain_method, theirs.progress_bar
        self._warmup_state, self.posterior, self._record = self._warmup_state, None, None
        try:
            method(_twin(self, mcmc.MCMC), key, *args, **kwargs)
        except Exception as error:
            if isinstance(reason, Unsupported):
                raise
            raise reason from error  # the model's code fails there too, and this names the line

    def _thinned(self, values: np.ndarray) -> np.ndarray:
        """A flag is set if any transition since the last draw set it."""
        count = values.shape[1] // self.thinning
        grouped = values[:, values.shape[1] - count * self.thinning :].reshape(
            len(values), count, self.thinning, *values.shape[2:]
        )
        return np.asarray(grouped.any(axis=2)) if values.dtype == bool else grouped[:, :, -1]

    def _collect(
        self,
        target: LoweredKernel,
        draws: Any,
        names: list[str],
        fields: Fields,
        wanted: Sequence[str],
        points: Callable[[], np.ndarray],
    ) -> None:
        """Sets what `get_samples` and `get_extra_fields` give."""
        points, shape = functools.cache(points), self._thinned(fields["i"]).shape
        latent = target.density.sites
        draws = {part: draws[part] for name in names for part in target.model.parts(name)}
        if lost := beyond_jax(jax.tree.map(_pooled, draws), latent):
            notify(
                f"32 bits cannot hold the draws of {lost[0]!r}, so the samples are NumPy's 64-bit "
                "arrays. jax.numpy would round them, unless the script calls numpyro.enable_x64()."
            )
        else:
            draws = {n: narrowed(v) if n in latent else v for n, v in draws.items()}
        found = {"z": target.tree(target.model.joined(draws, names))}
        if self.postprocess_fn:
            z = target.z(_pooled(points()))
            with in_precision() if lost else contextlib.nullcontext():
                values = jax.device_get(jax.lax.map(self.postprocess_fn, z))
            found["z"] = jax.tree.map(lambda v: v.reshape(shape + v.shape[1:]), values)
        for name in ["diverging", *(n for n in wanted if n != "z" and _root(n) != "~z")]:
            if name in fields:
                found[name] = self._thinned(fields[name])
            elif _root(name) == "adapt_state":
                adapted = nested_attrgetter(name)(self._last_state)
                found[name] = jax.tree.map(functools.partial(_repeated, shape), adapted)
            else:
                rows = _pooled(points())
                if _root(name) == "z_grad":
                    rows = -np.array([target.density.value_and_grad(x)[1] for x in rows])
                tree = {_root(name): target.z(rows.reshape(points().shape))}
                found[name] = nested_attrgetter(name)(tree)
        hand_over = functools.partial(jax.tree.map, np.array) if lost else jax.device_put
        self._states, self._states_flat = hand_over((found, jax.tree.map(_pooled, found)))


def _twin(original: Any, kind: type) -> Any:
    """An object of another class that shares every attribute with the original."""
    twin: Any = object.__new__(kind)
    twin.__dict__ = original.__dict__
    return twin


def _root(field: str) -> str:
    return field.partition(".")[0]


def _kept(target: LoweredKernel, fields: Sequence[str]) -> list[str]:
    """The sites of `get_samples`, which has no discrete ones."""
    kinds, sites = target.model.kinds, target.density.sites
    names = [name for name in kinds if name in sites or kinds[name] == "deterministic"]
    dropped = [field.removeprefix("~z.") for field in fields if _root(field) == "~z"]
    for name in set(dropped).difference(names):
        raise InputError(f"extra_fields: there is no site {name!r} to drop.{nearest(name, names)}")
    return [name for name in names if name not in dropped]


def _unconstrained(density: Density, posterior: Posterior) -> np.ndarray:
    latent = {name: _pooled(posterior.draws[name]) for name in density.source.names("latent")}
    blank = np.zeros((math.prod(posterior.shape), density.size))
    return density.source.points(latent, blank).reshape(*posterior.shape, density.size)


def _pooled(values: Any) -> Any:
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _repeated(shape: tuple[int, ...], value: Any) -> Any:
    """Each chain's value for each of its draws."""
    rows = value[None] if shape[0] == 1 else value
    return jax.numpy.broadcast_to(rows[:, None], shape + rows.shape[1:])
