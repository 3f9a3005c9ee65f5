"""What the options of NumPyro's NUTS mean to the native sampler: a density, starts and settings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import hmc, init_to_uniform, init_to_value
from numpyro.infer.hmc_util import euclidean_kinetic_energy

from pullback.bayes.mcmc.starts import TRIES, Init, is_usable
from pullback.bayes.model.density import Density, lower
from pullback.bayes.sampler_settings import MAX_DENSE_SIZE
from pullback.errors import InputError
from pullback.native.precision import in_precision


class NUTS(hmc.NUTS):
    """NumPyro's kernel, which refuses at once the options that `MCMC` here cannot honour."""

    @functools.wraps(hmc.NUTS.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_kernel(self)


def refused(option: str, reason: str) -> InputError:
    return InputError(f"pullback.infer cannot honour {option}: {reason}. Use numpyro.infer for it.")


def check_kernel(kernel: Any) -> None:
    if type(kernel) not in (NUTS, hmc.NUTS):
        raise refused(f"the kernel {type(kernel).__name__}", "it runs NUTS alone")
    adapts = "warm-up always tunes the step size and the metric"
    for option, given, reason in (
        ("kinetic_fn", kernel._kinetic_fn is not euclidean_kinetic_energy, "momenta are normal"),
        ("inverse_mass_matrix", kernel._inverse_mass_matrix is not None, adapts),
        ("adapt_step_size=False", not kernel._adapt_step_size, adapts),
        ("adapt_mass_matrix=False", not kernel._adapt_mass_matrix, adapts),
    ):
        if given:
            raise refused(option, reason)


def depths(kernel: Any) -> tuple[int, int]:
    """The limits of a tree in warm-up and after it."""
    depth = kernel._max_tree_depth
    return tuple(depth) if isinstance(depth, tuple | list) else (depth, depth)


def metric(kernel: Any, size: int) -> str:
    """Dense blocks become one dense metric, or in a large model the directions that matter."""
    if isinstance(kernel._dense_mass, bool) or not kernel._dense_mass:
        return "dense" if kernel._dense_mass else "auto"
    return "dense" if size <= MAX_DENSE_SIZE else "low_rank"


class LoweredKernel:
    """A kernel's density. `tree` turns values by site into what NumPyro's `z` would hold."""

    def __init__(self, kernel: Any, args: Any, kwargs: Any, like: Any, chains: int) -> None:
        """`like` is a `z` of all chains, which a potential function needs for its shapes."""
        self._kernel, self._chains, self._structure = kernel, chains, None
        self.has_sites = kernel.model is not None
        if self.has_sites:
            self.density = lower(kernel.model, *args, **kwargs)
            return
        if like is None:
            raise InputError("A kernel with potential_fn needs init_params.")
        leaves, self._structure = jax.tree.flatten(like)
        shapes = [np.shape(leaf)[chains > 1 :] for leaf in leaves]
        self.density = lower(_model_of(kernel._potential_fn, self._structure, shapes))

    def tree(self, by_site: dict[str, Any]) -> Any:
        if self._structure is None:
            return dict(sorted(by_site.items()))
        return jax.tree.unflatten(self._structure, [by_site[name] for name in self.density.sites])

    def points(self, z: Any) -> np.ndarray:
        """Unconstrained values, with a leading axis if there are several chains, as flat rows."""
        sites, leading = self.density.sites, (self._chains,) if self._chains > 1 else ()
        given = z if self._structure is None else dict(zip(sites, jax.tree.leaves(z), strict=False))
        for name, shape in sites.items():
            if not isinstance(given, dict) or name not in given:
                raise InputError(f"init_params needs an unconstrained value for site {name!r}.")
            if (found := np.shape(given[name])) != (wanted := (*leading, *shape)):
                raise InputError(f"init_params: site {name!r} has shape {found}, not {wanted}.")
        return np.hstack([np.array(given[n], float).reshape(self._chains, -1) for n in sites])

    def starts(self, seed: int) -> Init:
        strategy = self._kernel._init_strategy
        strategy = strategy if isinstance(strategy, functools.partial) else strategy()
        if strategy.func is init_to_uniform and strategy.keywords.get("radius", 2) == 2:
            return None
        if strategy.func is init_to_value:
            values = strategy.keywords["values"]
            return {name: values[name] for name in self.density.sites if name in values}
        rngs = np.random.default_rng(seed).spawn(self._chains)
        return np.array([_start(self.density, strategy, rng) for rng in rngs])


def _model_of(potential: Callable[[Any], Any], structure: Any, shapes: list[Any]) -> Any:
    def model() -> None:
        flat = [dist.ImproperUniform(dist.constraints.real, (), shape) for shape in shapes]
        leaves = [numpyro.sample(f"z{i}", prior) for i, prior in enumerate(flat)]
        numpyro.factor("potential", -potential(jax.tree.unflatten(structure, leaves)))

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
