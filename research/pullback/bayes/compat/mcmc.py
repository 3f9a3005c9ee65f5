"""NumPyro's `MCMC`, which goes to the native sampler where it can, and else to NumPyro's own."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpyro.diagnostics import print_summary
from numpyro.infer import hmc, mcmc
from numpyro.util import nested_attrgetter

from pullback.bayes.compat.chains import Chains
from pullback.bayes.compat.for_arviz import Record, is_read_by_arviz, leaves_by_name
from pullback.bayes.compat.kernel import NUTS, LoweredKernel
from pullback.bayes.compat.model import is_beyond_pullback, is_transformed, narrowed, words_of
from pullback.bayes.compat.states import OF_TRANSITIONS, Fields, Stop, stop_behind
from pullback.bayes.mcmc.starts import is_usable
from pullback.bayes.model.density import Density
from pullback.bayes.posterior.result import Posterior
from pullback.display.progress import notify
from pullback.errors import InputError, Unsupported, nearest

_OF_POINTS = ("z", "z_grad")
_IN_NUMPYROS_WORDS = {
    "max_depth=": "max_tree_depth=",
    "target_accept": "target_accept_prob",
    'metric="dense"': "dense_mass=True",
    "reparameterize=True": "a warm-up with no given or fixed tuning",
    "plot_pairs()": "mcmc.posterior.plot_pairs()",
    "plot_trace()": "mcmc.posterior.plot_trace()",
}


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

    @property
    def _args(self) -> Any:
        """The model's arguments. After a native run, ArviZ gets its record in their place."""
        args = vars(self).get("_args", ())
        if self._record and is_read_by_arviz():
            return (self._record(args, self._kwargs, self.get_samples()),)
        return args

    @_args.setter
    def _args(self, args: Any) -> None:
        self.__dict__["_args"], self._record = args, None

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
        chains = self._chains(args, kwargs, init_params, wanted, ["adapt_state.step_size"])
        if isinstance(chains, InputError):
            call = mcmc.MCMC.warmup
            return self._by_numpyro(
                chains, call, rng_key, args, kwargs | options | {"collect_warmup": collect_warmup}
            )
        names = _kept(chains.target, wanted)
        points, fields = chains.warm(self._first_key(rng_key), init_params, collect_warmup)
        self._last_state = self._warmup_state = chains.stop
        self._args, self._kwargs = args, kwargs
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
        chains = self._chains(args, kwargs, z, extra_fields, ["adapt_state"])
        if isinstance(chains, InputError):
            options = {"extra_fields": extra_fields, "init_params": init_params}
            return self._by_numpyro(chains, mcmc.MCMC.run, rng_key, args, kwargs | options)
        target, key = chains.target, self._first_key(rng_key)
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
        self._last_state, self.posterior = chains.stop, posterior
        points = functools.partial(_unconstrained, density, posterior)
        self._args, self._kwargs = args, kwargs
        self._collect(target, posterior.draws, names, fields, extra_fields, points)
        if target.has_sites and not self.postprocess_fn:
            model = target.model
            self._record = functools.partial(
                Record, model.fn, model.event_dims, density.source.sites
            )
        if density.size:
            posterior.announce(_IN_NUMPYROS_WORDS)
        return None

    def get_samples(self, group_by_chain: bool = False) -> Any:
        """The draws of the continuous latent sites and of the deterministic ones.

        Args:
            group_by_chain: Keep an axis for the chains, which are otherwise laid end to end.

        Returns:
            A dict by site, or for a `potential_fn` a pytree like `init_params`.
        """
        samples = super().get_samples(group_by_chain)
        for_arviz = is_read_by_arviz() and isinstance(samples, dict)
        return leaves_by_name(samples) if for_arviz else samples

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print NumPyro's table of the draws.

        Args:
            prob: The mass of the intervals.
            exclude_deterministic: Show the latent sites alone.
        """
        if not isinstance(stop := vars(self)["_last_state"], Stop):  # which is dear to read
            return super().print_summary(prob, exclude_deterministic)  # type: ignore[no-any-return]
        samples = self.get_samples(group_by_chain=True)
        if stop.target.has_sites and exclude_deterministic and isinstance(samples, dict):
            samples = {name: v for name, v in samples.items() if name in stop.target.density.sites}
        print_summary(jax.device_get(samples), prob=prob)
        print(f"Number of divergences: {np.asarray(self._states['diverging']).sum()}")
        return None

    def __getstate__(self) -> dict[str, Any]:
        states = {"_last_state": self._last_state, "_warmup_state": self._warmup_state}
        return {**super().__getstate__(), **states}

    def _compile(self, rng_key: Any, *args: Any, **kwargs: Any) -> None:
        """Nothing is compiled ahead of a run."""

    def _chains(
        self, args: Any, kwargs: Any, z: Any, fields: Sequence[str], adapted: Sequence[str]
    ) -> Chains | InputError:
        """Or why NumPyro must run this. `adapted` is what can be kept of `adapt_state`."""
        try:
            if is_transformed():
                raise Unsupported("it is called under jit, vmap or another transformation")
            known = (*OF_TRANSITIONS, *_OF_POINTS, *adapted, "~z")
            for name in fields if type(self.sampler) is NUTS else ():
                if name not in known and _root(name) not in known:
                    raise Unsupported(f"the native sampler does not record {name!r}")
            return Chains(self, LoweredKernel(self.sampler, args, kwargs, z, self.num_chains))
        except InputError as error:
            if not is_beyond_pullback(error):
                raise
            return error

    def _resume(self, chains: Chains, state: Any) -> bool:
        """With the native chains behind a state if they still hold, or else with its tuning."""
        stop = state if isinstance(state, Stop) else stop_behind(state)
        if stop and chains.resume_native(stop):
            return True
        return not (stop and self.num_warmup) and chains.resume(self._warmup_state)

    def _by_numpyro(
        self, reason: InputError, method: Callable[..., None], key: Any, args: Any, kwargs: Any
    ) -> None:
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

    def _first_key(self, rng_key: Any) -> np.ndarray:
        """The first chain's bits seed the run, so that its draws are those of one chain alone."""
        words, self._like_key = words_of(rng_key), rng_key
        if words.ndim == 1 and self.num_chains > 1:
            words = words_of(jax.random.split(rng_key, self.num_chains))
        return words.reshape(-1, words.shape[-1])[0]  # type: ignore[no-any-return]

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
        draws = {n: narrowed(v) if n in target.density.sites else v for n, v in draws.items()}
        found = {"z": target.tree(target.model.joined(draws, names))}
        if self.postprocess_fn:
            values = jax.lax.map(self.postprocess_fn, target.z(_pooled(points())))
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
        self._states, self._states_flat = jax.device_put((found, jax.tree.map(_pooled, found)))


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
