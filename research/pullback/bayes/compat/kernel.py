"""What the options of NumPyro's NUTS mean to the native sampler: a density and starts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax._src.core import eval_context
from numpyro import handlers
from numpyro.infer import hmc, init_to_uniform, init_to_value
from numpyro.infer.hmc_util import euclidean_kinetic_energy
from numpyro.infer.util import ParamInfo, _get_model_transforms
from numpyro.primitives import apply_stack
from numpyro.util import _validate_model

from pullback.bayes.compat.model import Noted, as_in_a_fit, without_handlers
from pullback.bayes.mcmc.starts import TRIES, Init, is_usable
from pullback.bayes.model.density import Density, lower
from pullback.bayes.model.tracing.containers import Arguments
from pullback.bayes.model.tracing.handlers import Site, is_latent
from pullback.errors import InputError, Unsupported
from pullback.native.precision import in_precision


class NUTS(hmc.NUTS):
    """NumPyro's NUTS kernel, with all its arguments. `MCMC` runs it on the native sampler.

    Args:
        model: A NumPyro model. Give either it or `potential_fn`.
        potential_fn: Minus a log density, as a function of a pytree like `init_params`.
        step_size: In the model's own unconstrained coordinates, as `inverse_mass_matrix` is.
        dense_mass: Whether the metric is dense, or a list of the tuples of sites in dense blocks.

    Examples:
        >>> kernel = NUTS(model, target_accept_prob=0.9, dense_mass=[("slope", "sd")])
    """

    def sample(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        """NumPyro's own transition from `state`, for the model on these arguments."""
        self._initialise_if_deferred()
        return super().sample(state, model_args, model_kwargs)

    def get_constrain_fn(self, *args: Any, **kwargs: Any) -> Any:
        """NumPyro's own function from `z` to the sites' values, with NumPyro's arguments."""
        self._initialise_if_deferred()
        return super().get_constrain_fn(*args, **kwargs)

    def _initialise_if_deferred(self) -> None:
        if isinstance(self._postprocess_fn, _Deferred):
            self._postprocess_fn.initialise()


@dataclass(eq=False)
class _Deferred:
    """Stands for the function of this `name` that NumPyro's `init` leaves in a kernel."""

    kernel: Any
    name: str
    num_warmup: int
    arguments: Arguments

    def initialise(self) -> None:
        kernel, arguments = self.kernel, as_in_a_fit(self.kernel.model, self.arguments)
        with without_handlers(), eval_context():
            kernel.init(jax.random.key(0), self.num_warmup, None, *arguments)
        kernel._postprocess_fn = functools.partial(
            _converting, kernel.model, kernel._postprocess_fn
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.kernel, self.name) is self:
            self.initialise()
        return getattr(self.kernel, self.name)(*args, **kwargs)


def _converting(model: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the model's arguments with those that the native run had."""
    args, kwargs = as_in_a_fit(model, (args, kwargs))
    return function(*args, **kwargs)


def defer_initialisation(kernel: Any, num_warmup: int, args: Any, kwargs: Any) -> None:
    """NumPyro's run initialises the kernel, without which `postprocess_fn` is the identity.

    That takes longer than a native run, so it waits until one of the kernel's functions is called.
    """
    for name in "_postprocess_fn", "_potential_fn_gen":
        setattr(kernel, name, _Deferred(kernel, name, num_warmup, (args, kwargs)))


def _require_native(kernel: Any, num_warmup: int) -> None:
    if type(kernel) is not NUTS:
        raise Unsupported(f"the kernel is {type(kernel).__name__}, and Pullback's is NUTS")
    for name in vars(kernel).keys() & dir(NUTS):
        raise Unsupported(f"the kernel has its own {name}")
    if kernel._kinetic_fn is not euclidean_kinetic_energy:
        raise Unsupported("the kernel has its own kinetic_fn")
    if kernel._find_heuristic_step_size and kernel._adapt_step_size and not num_warmup:
        raise Unsupported("find_heuristic_step_size is to choose the step, with no warm-up")


class LoweredKernel:
    """A kernel's density on some arguments. `Unsupported` says why only NumPyro can run it."""

    def __init__(self, mcmc: Any, args: Any, kwargs: Any, like: Any) -> None:
        """`like` is a `z` of all chains, which a potential function needs for its shapes."""
        kernel, chains = mcmc.sampler, mcmc.num_chains
        _require_native(kernel, mcmc.num_warmup)
        strategy = kernel._init_strategy
        self._strategy = strategy if isinstance(strategy, functools.partial) else strategy()
        self._chains, self._structure = chains, None
        self.has_sites = kernel._model is not None
        if self.has_sites:
            self.model = Noted(kernel._model, self._warn_as_numpyro)
            self.density = lower(self.model, *args, **kwargs)
            if "mutable" in self.model.kinds.values():  # NumPyro keeps what one run leaves there
                raise Unsupported("the model has a mutable site")
            return
        if like is None:
            raise InputError("Valid value of `init_params` must be provided with `potential_fn`.")
        leaves, self._structure = jax.tree.flatten(_position(like))
        if any(map(np.iscomplexobj, leaves)):
            raise Unsupported("init_params holds complex numbers")
        shapes = [np.shape(leaf)[chains > 1 :] for leaf in leaves]
        self.model = Noted(_model_of(kernel._potential_fn, self._structure, shapes))
        self.density = lower(self.model)

    def tree(self, by_site: dict[str, Any]) -> Any:
        """Values by site, as NumPyro's `z` would hold them."""
        if self._structure is None:
            return by_site
        return jax.tree.unflatten(self._structure, [by_site[name] for name in self.density.sites])

    def z(self, points: np.ndarray) -> Any:
        """NumPyro's `z` for the flat vectors along the last axis."""
        return self.tree(self.density.source.traced.split(points))

    def points(self, z: Any) -> np.ndarray:
        """Unconstrained values, with a leading axis if there are several chains, as flat rows."""
        sites, leading = self.density.sites, (self._chains,) if self._chains > 1 else ()
        given = _position(z)
        if self._structure is not None:
            given = dict(zip(sites, jax.tree.leaves(given), strict=True))
        points = np.zeros((self._chains, self.density.size))
        for name, piece in self.density.source.traced.split(points).items():
            if not isinstance(given, dict) or name not in given:
                raise InputError(f"init_params needs an unconstrained value for site {name!r}.")
            if (found := np.shape(given[name])) != (wanted := (*leading, *sites[name])):
                raise InputError(
                    f"init_params: site {name!r} has shape {found}, not {wanted}. If the run goes "
                    "on from another, set post_warmup_state to None to start afresh."
                )
            piece[...] = given[name]
        return points

    def starts(self, seed: int) -> Init:
        strategy = self._strategy
        if strategy.func is init_to_uniform and strategy.keywords.get("radius", 2) == 2:
            return None
        if strategy.func is init_to_value:
            values = strategy.keywords.get("values", {})
            return {name: values[name] for name in self.density.sites if name in values}
        rngs = np.random.default_rng(seed).spawn(self._chains)
        return np.array([_start(self.density, strategy, rng) for rng in rngs])

    def _warn_as_numpyro(self, messages: dict[str, Site], preset: set[str]) -> None:
        """Shows NumPyro's own checks the sites that they warn of, as they cannot be run whole."""
        for name in preset if self._strategy.func in (init_to_uniform, init_to_value) else ():
            self._strategy(messages[name])  # the other strategies are run anyway
        for site in filter(_is_warned_of, messages.values()):
            with without_handlers():
                _get_model_transforms(functools.partial(apply_stack, site))
        _validate_model(messages)


def _is_warned_of(site: Site) -> bool:
    """A latent angle, or a discrete site that is summed out without being marked for it."""
    if not is_latent(site):
        return False
    if site["fn"].has_enumerate_support:
        return site["infer"].get("enumerate") is None
    support = site["fn"].support
    return getattr(support, "base_constraint", support) is dist.constraints.circular


def _position(init_params: Any) -> Any:
    """`initialize_model` gives the potential and its gradient along with the position."""
    return init_params.z if isinstance(init_params, ParamInfo) else init_params


def _model_of(potential: Callable[[Any], Any], structure: Any, shapes: list[Any]) -> Any:
    def model() -> None:
        flat = [dist.ImproperUniform(dist.constraints.real, (), shape) for shape in shapes]
        leaves = [numpyro.sample(f"z{i}", prior) for i, prior in enumerate(flat)]
        with without_handlers():  # it may run a model of its own, whose sites it has counted
            energy = potential(jax.tree.unflatten(structure, leaves))
        numpyro.factor("potential", -energy)

    return model


def _start(density: Density, strategy: Callable[..., Any], rng: np.random.Generator) -> np.ndarray:
    for _ in range(TRIES):
        seeded = handlers.seed(density.model, int(rng.integers(2**31)))
        with in_precision(density.source.precision.traces_x64):
            model = handlers.trace(handlers.substitute(seeded, substitute_fn=strategy))
            sites = model.get_trace(*density.args, **density.kwargs)
        values = {name: sites[name]["value"] for name in density.sites}
        try:
            x = density.unconstrain(values, np.zeros(density.size))
        except InputError as error:
            cause = f"{error}."
            continue
        if is_usable(density, x):
            return x
        cause = str(density.explain(x))
    raise InputError(f"init_strategy gave no usable start in {TRIES} tries: {cause}")
