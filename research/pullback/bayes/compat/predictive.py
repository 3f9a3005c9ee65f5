"""NumPyro's `Predictive` and `log_likelihood` without XLA, wherever their meaning is the same.

Each traces the model as the script's own JAX would. `Unsupported` sends a call to NumPyro.
"""

import copy
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import util
from numpyro.primitives import _PYRO_STACK, Messenger

from pullback.bayes.compat.keys import words_of
from pullback.bayes.compat.model import (
    Noted,
    as_in_a_fit,
    beyond_jax,
    is_beyond_pullback,
    is_transformed,
    narrowed,
)
from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import at_values, inputs_read
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.checks import check_outputs
from pullback.bayes.model.tracing.constants import Ties
from pullback.bayes.model.tracing.containers import Arguments
from pullback.bayes.model.tracing.conversions import with_meaning_kept
from pullback.bayes.model.tracing.marks import has_discrete_support
from pullback.bayes.model.tracing.model import failures_explained
from pullback.bayes.model.tracing.precision import attempt, callers_precision, map_arrays, widened
from pullback.bayes.model.tracing.sites import SiteInfo, describe, with_role
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.model.tracing.widen import resolves
from pullback.bayes.predictive.new_data import output_arguments
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.streams import stream
from pullback.errors import InputError, Unsupported
from pullback.ir.build import Builder
from pullback.ir.passes import Passes
from pullback.native.precision import in_precision

Model = Callable[..., Any]

_IN_TWO_STEPS = (
    "To forecast or to draw other sites, infer the discrete ones on the observed data alone, and "
    "add them to the samples of a second Predictive without infer_discrete."
)


class Predictive(util.Predictive):
    """NumPyro's `Predictive`, with all its arguments. It compiles nothing for common models.

    Args:
        model: A NumPyro model.
        posterior_samples: Values of some sites, along leading axes. The other sites are drawn.
        infer_discrete: Draw the discrete latent sites given the data. It needs no funsor.

    Examples:
        >>> Predictive(model, mcmc.get_samples())(jax.random.key(1), x)["y"].shape
        (4000, 6)
    """

    posterior_samples: Any
    return_sites: Any
    infer_discrete: bool

    @functools.wraps(util.Predictive.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Model, posterior_samples: Any = None, **options: Any) -> None:
        arrays, _ = _arrays_and_trees(posterior_samples or {})
        super().__init__(model, posterior_samples and arrays, **options)
        if posterior_samples is not None:  # the caller may go on editing them, as in NumPyro
            self.posterior_samples = posterior_samples

    def __call__(self, rng_key: Any, *args: Any, **kwargs: Any) -> Any:
        """Draw once for each of the samples.

        Args:
            rng_key: A JAX key. It gives other draws than in NumPyro, of the same distribution.
            *args: The model's arguments, as are `kwargs`.

        Returns:
            The `return_sites`, by default the deterministic sites and those without samples.
        """
        rest, has_guide = copy.copy(self), self.guide is not None
        rest.posterior_samples, trees = _arrays_and_trees(self.posterior_samples)
        rest.model = _deterministic_at(self.model, trees)
        if _PYRO_STACK or is_transformed() or (has_guide and self.params and self.batch_ndims):
            return rest._by_numpyro(rng_key, (args, kwargs))
        rng = stream("Predictive", words_of(rng_key))
        if has_guide:
            guide_key, rng_key = jax.random.split(rng_key)
            rest.guide = None
            guide = copy.copy(rest)
            guide.model, guide.infer_discrete = self.guide, False
            guide.return_sites = ""  # for every site
            rest.posterior_samples = util.Predictive.__call__(guide, guide_key, *args, **kwargs)
        try:
            return rest._draw(rng, (args, kwargs))
        except InputError as error:
            if not is_beyond_pullback(error):
                raise
            if rest.infer_discrete and not importlib.util.find_spec("funsor"):  # NumPyro needs it
                raise InputError(
                    f"infer_discrete=True cannot run this model: {str(error).rstrip('.')}. "
                    + _IN_TWO_STEPS
                ) from error
        return rest._by_numpyro(rng_key, (args, kwargs))

    def _by_numpyro(self, rng_key: Any, arguments: Arguments) -> Any:
        if self.guide is None:  # a guide shares the arguments, and NumPyro has fitted it
            arguments = as_in_a_fit(numpyro.handlers.substitute(self.model, self.params), arguments)
        draw = functools.partial(util.Predictive.__call__, self, rng_key)
        return _unrounded(draw, arguments, self.posterior_samples, len(self._batch_shape))

    def _draw(self, rng: np.random.Generator, arguments: Arguments) -> Any:
        """Discrete sites that it has inferred stay among the samples, for NumPyro to go on with."""
        shape, count = self._batch_shape, math.prod(self._batch_shape)
        model = numpyro.handlers.substitute(self.model, self.params)
        noted = Noted(numpyro.handlers.mask(model, mask=self.infer_discrete))
        given = _flat(self.posterior_samples, len(shape))
        traced, rounded = _traced_for_draws(noted, arguments, given)
        sites, wanted = traced.sites, self.return_sites
        if wanted is None:
            kinds = noted.kinds.items()
            wanted = [
                n for n, kind in kinds if kind == "deterministic" or (n in sites and n not in given)
            ]
        latent = with_role(sites, "latent")
        if self.infer_discrete:
            discrete = [name for name in latent if sites[name].discrete]
            for name in given.keys() & discrete:
                if sites[name].in_scan and given[name].shape[1:2] != sites[name].shape[:1]:
                    raise InputError(
                        f"infer_discrete=True takes samples of all {sites[name].shape[0]} steps of "
                        f"site {name!r}, or of none. {_IN_TWO_STEPS}"
                    )
            if set(discrete) - given.keys():
                if (noted.preset | noted.keyed) - given.keys():
                    raise Unsupported("the model draws or sets values by itself")
                used = {name: given[name] for name in self._substituted(noted, given)}
                given |= _discrete_draws(model, arguments, used, sites, count, rng)
                self.posterior_samples = _shaped(_in_order_of_steps(given, sites), shape)
            self.infer_discrete, self.return_sites = False, wanted
        wanted = [name for name in noted.kinds if name in wanted]
        self._require_the_same(noted, sites, given, wanted)

        drawn, parts = [n for n in latent if n not in given], [*map(noted.parts, wanted)]
        computed = [name for own in parts for name in own if name not in latent]
        try:
            values = _simulated(traced, drawn, computed, {**given, **rounded}, count, rng)
        except InputError as error:  # NumPyro goes on with a parameter that is out of range
            raise Unsupported(str(error)) from None
        if any(sites[name].discrete and values[name].dtype.kind == "f" for name in drawn):
            raise Unsupported("a count is missing")
        if beyond_jax({name: (given | values)[name] for name in [*latent, *computed]}, latent):
            return _shaped(noted.joined(given | values, wanted), shape, lambda arrays: arrays)
        values |= {name: narrowed(values[name]) for name in drawn if not sites[name].discrete}
        return _shaped(noted.joined(given | values, wanted), shape)

    def _substituted(self, noted: Noted, given: Values) -> list[str]:
        """The names of those samples that NumPyro puts into the model."""
        own = vars(self)  # NumPyro has renamed this option
        conditions = own.get("condition_deterministic") or not own.get("exclude_deterministic", 1)
        kinds = noted.kinds.items()
        return [n for n, kind in kinds if n in given and (conditions or kind != "deterministic")]

    def _require_the_same(
        self, noted: Noted, sites: Mapping[str, SiteInfo], given: Values, wanted: Sequence[str]
    ) -> None:
        """That a replay gives each site the value that NumPyro's handlers would."""
        latent = with_role(sites, "latent")
        for name in self._substituted(noted, given):
            if name not in latent or sites[name].in_reverse or not np.isfinite(given[name]).all():
                raise Unsupported(f"a replay cannot set site {name!r}")
            if given[name].shape[1:] != sites[name].shape:
                raise Unsupported(f"the samples of site {name!r} have another shape than it")
            if given[name].dtype.kind not in ("iu" if sites[name].discrete else "f"):
                raise Unsupported(f"the samples of site {name!r} have another type than it")
        if noted.draws_keys or (noted.preset | noted.keyed) - given.keys():
            raise Unsupported("the model draws or sets values by itself")
        if wanted and not {noted.kinds[name] for name in wanted} <= {"sample", "deterministic"}:
            raise Unsupported("a parameter or a plate is asked for")
        if self.return_sites == "":
            raise Unsupported("every site is asked for")


def log_likelihood(
    model: Model,
    posterior_samples: Mapping[str, Any],
    *args: Any,
    parallel: bool = False,
    batch_ndims: int = 1,
    **kwargs: Any,
) -> Any:
    """The log probability of each observation at each of the samples.

    As in NumPyro, `handlers.scale` is left out, a masked term is zero, and factors are included.
    Discrete sites that have no samples are summed out: a term is then given all the other data.

    Args:
        model: A NumPyro model.
        posterior_samples: Values of the continuous latent sites, along leading axes.
        *args: The model's arguments, as are `kwargs`.
        parallel: Vectorise over the samples, if NumPyro has to compute this.
        batch_ndims: The number of leading axes.

    Returns:
        For each observed site, its terms after the leading axes.

    Examples:
        >>> log_likelihood(model, mcmc.get_samples(), x, y)["y"].shape
        (4000, 6)
    """
    samples, trees = _arrays_and_trees(posterior_samples)
    model = _deterministic_at(model, trees)
    shapes = {np.shape(values)[:batch_ndims] for values in samples.values()} or {(1,) * batch_ndims}

    if not (_PYRO_STACK or is_transformed() or len(shapes) > 1):
        try:
            (shape,), given = shapes, _flat(samples, batch_ndims)
            return _shaped(pointwise(model, (args, kwargs), given, math.prod(shape)), shape)
        except InputError as error:
            if not is_beyond_pullback(error):
                raise
    options = {"parallel": parallel, "batch_ndims": batch_ndims}
    theirs = functools.partial(util.log_likelihood, model, samples, **options)
    return _unrounded(theirs, as_in_a_fit(model, (args, kwargs)), samples, batch_ndims)


def _unrounded(theirs: Callable[..., Any], arguments: Arguments, samples: Any, axes: int) -> Any:
    """Calls a function of NumPyro's, with x64 enabled if JAX would lose the samples or the data."""
    own = {n: v for n, v in samples.items() if isinstance(v, np.ndarray) and v.dtype.kind in "if"}
    if is_transformed() or not (beyond_jax(_flat(own, axes), own) or _may_wrap(arguments)):
        return theirs(*arguments[0], **arguments[1])
    with in_precision():
        args, kwargs = map_arrays(widened, arguments)
        return jax.device_get(theirs(*args, **kwargs))


def pointwise(model: Model, arguments: Arguments, given: Values, count: int) -> Values:
    """`log_likelihood` for `count` samples along one axis."""
    missing: dict[str, bool] = {}
    sites, used = dict[str, SiteInfo](), list[str]()

    def terms(bound: Model, inputs: dict[str, Any]) -> dict[Key, Any]:
        values = {name: _typed_like(given[name], x) for name, x in inputs.items()}
        with_values = numpyro.handlers.substitute(bound, values)
        messages = handlers.run_model(with_values, value_of)
        if missing:
            sites.update(describe(messages))
            used.extend(
                n for n in given if n in messages and messages[n]["type"] != "deterministic"
            )
            return {}
        return {
            ("term", name): site["fn"].log_prob(site["value"])
            for name, site in messages.items()
            if site["type"] == "sample" and site["is_observed"]
        }

    def value_of(site: handlers.Site) -> Any:
        if site["value"] is not None:
            return site["value"]
        if site["kwargs"].get("rng_key") is not None:
            raise Unsupported(f"the model draws site {site['name']!r} by itself")
        missing[site["name"]] = has_discrete_support(site["fn"])
        return handlers.zeros(site)

    shapes = {name: values.shape[1:] for name, values in given.items()}
    traced, rounded = _traced(model, arguments, given, terms, shapes)
    for name in (name for name, is_discrete in missing.items() if not is_discrete):
        raise InputError(f"log_likelihood: site {name!r} is not observed and has no samples.")
    if missing:
        try:
            samples = {name: given[name] for name in used}
            summed, inputs = _with_inputs(_Unscaled(model), arguments, samples, sites)
            return _summed_out(summed, with_role(sites, "observed", "factor"), inputs, count)
        except InputError as error:  # NumPyro cannot do it either
            raise InputError(
                f"log_likelihood has no samples of {', '.join(map(repr, missing))}, and cannot sum "
                f"the discrete sites out: {error}"
            ) from None
    read = {name: rounded[name] for name in set().union(*inputs_read(traced).values())}
    if not all(np.isfinite(values).all() for values in read.values()):
        raise Unsupported("some samples are not finite")
    found = Outputs(traced, list(traced.positions)).at(read, count)
    return {name: values for (_, name), values in found.items()}


def _summed_out(model: TracedModel, names: Sequence[str], given: Values, count: int) -> Values:
    """A term that adds up over many discrete values is taken at a draw of them instead."""
    free = model.marginal_of_values.traced.positions
    latent = {name: given[name] for name in model.traced.shapes}
    if not latent or not all(model.is_summed_in(n) or ("term", n) in free for n in names):
        latent |= model.marginal_of_values.draws(latent, count)
    return model.log_likelihood(names, latent)


def _discrete_draws(
    function: Model,
    arguments: Arguments,
    given: Values,
    sites: Mapping[str, SiteInfo],
    count: int,
    rng: np.random.Generator,
) -> Values:
    """The discrete sites without samples, each drawn given one of the samples and the data."""
    for name in (n for n in with_role(sites, "latent") if not sites[n].discrete and n not in given):
        raise InputError(
            f"infer_discrete=True takes samples of every continuous site that is not observed, and "
            f"{name!r} has none. {_IN_TWO_STEPS}"
        )
    model, given = _with_inputs(function, arguments, given, sites)
    if not model.marginal:
        raise Unsupported("it has no discrete site to sum out")
    return model.marginal_of_values.draws(given, count, rng)


def _with_inputs(
    function: Model, arguments: Arguments, given: Values, sites: Mapping[str, SiteInfo]
) -> tuple[TracedModel, Values]:
    """The model with a continuous site for each of the samples, and those by that site's name.

    A discrete site with samples is observed at them. They also replace parameters and data.
    """
    latent = with_role(sites, "latent")
    others = {n: v for n, v in given.items() if n not in latent or sites[n].discrete}
    given = {**given, **_in_order_of_steps(others, sites)}
    inputs = {name: f"{name} (given)" for name in others}

    def with_inputs(*args: Any, **kwargs: Any) -> Any:
        values = {}
        for name, own in inputs.items():
            flat = dist.ImproperUniform(dist.constraints.real, (), given[name].shape[1:])
            values[name] = _typed_like(given[name], numpyro.sample(own, flat))
        data = {name: values.pop(name) for name in latent if name in values}
        with numpyro.handlers.substitute(data=values), numpyro.handlers.condition(data=data):
            return function(*args, **kwargs)

    model = TracedModel(with_inputs if inputs else function, *arguments)
    samples = {inputs.get(name, name): values for name, values in given.items()}
    for name in model.traced.shapes:
        if (shape := samples[name].shape[1:]) != model.sites[name].shape:
            raise InputError(
                f"Each sample of site {name!r} has shape {shape}, and with these "
                f"arguments the site has shape {model.sites[name].shape}."
            )
    return model, samples


def _in_order_of_steps(samples: Values, sites: Mapping[str, SiteInfo]) -> Values:
    """A backward scan stacks its steps in reverse, but NumPyro's handlers read samples forwards."""
    return {n: v[:, ::-1] if n in sites and sites[n].in_reverse else v for n, v in samples.items()}


def _typed_like(samples: np.ndarray, real: Any) -> Any:
    """Every input of a trace is real, and the model must see its samples' kind of number."""
    kind = samples.dtype.kind
    return real if kind == "f" else real.astype(bool if kind == "b" else int)


class _Unscaled(Messenger):
    def process_message(self, message: handlers.Site) -> None:
        if message["type"] == "sample":
            message["scale"] = None


def _traced(
    model: Model,
    arguments: Arguments,
    given: Values,
    outputs: Callable[..., dict[Key, Any]],
    shapes: Any,
) -> tuple[Traced, Values]:
    """`outputs(model on its arguments, inputs)` in the script's precision, and the samples for it.

    Data and the `given` samples are rounded alike, so that they keep their order and their ties.
    But they keep their digits, as in the fit, if float32 cannot resolve them or the samples.
    """
    fits = with_meaning_kept(callers_precision(arguments), model, arguments)
    precision = fits.callers
    bound = precision.bind(model, *arguments)
    function, arrays = functools.partial(outputs, bound), list[Any]()
    map_arrays(arrays.append, (arguments, dict(given)))
    wide = [np.asarray(each) for each in arrays if each.dtype == np.float64 and not precision.x64]
    with failures_explained(), np.errstate(over="ignore"):
        if _may_wrap(arguments):
            own = precision.as_it_is(function, shapes)
            with attempt():
                long = functools.partial(outputs, fits.bind(model, *arguments))
                if not fits.changes_meaning(traced := fits.as_it_is(long, shapes), own):
                    return fits.widened(traced), given
        if not all(map(_survives_rounding, wide)):
            return precision.trace(function, shapes), given
        traced = precision.as_it_is(function, shapes)
        reals = [name for name, v in given.items() if v.dtype.kind == "f" and not precision.x64]
        tied = Ties(traced.jaxpr)
        rounded = {name: tied(given[name].astype(np.float32).astype(float)) for name in reals}
        return precision.widened(traced), {**given, **rounded}


def _may_wrap(arguments: Arguments) -> bool:
    """Whether a sum or a product of the integers may need the 64 bits that a fit gives them."""
    arrays = list[Any]()
    map_arrays(arrays.append, arguments)
    signed = (np.abs(np.asarray(x, float)) for x in arrays if getattr(x.dtype, "kind", "") == "i")
    reach = max((max(x.sum(), x.max(initial=0) ** 2) for x in signed), default=0)
    return bool(reach > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max)


def _survives_rounding(values: np.ndarray) -> bool:
    """A lone value, which may be a date, has no spread to judge by, so it is given one of 1."""
    if values.size and (values == values.flat[0]).all():
        values = values.flat[0] + np.arange(2.0)
    return resolves(values.astype(np.float32), values)


def _traced_for_draws(model: Model, arguments: Arguments, given: Values) -> tuple[Traced, Values]:
    """With the values of the sites that are not latent. An index out of range is refused.

    As in NumPyro, a site has the shape of its samples, even if its plate is now longer.
    """
    sites: dict[str, SiteInfo] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def zeros(site: handlers.Site) -> Any:
        value, name = handlers.zeros(site), site["name"]
        if name not in given or handlers.STEP in site["infer"]:
            return value
        shapes[name] = given[name].shape[1:]
        return value if value.shape == shapes[name] else jnp.resize(value, shapes[name])

    def values(bound: Model, _: Any) -> dict[Key, Any]:
        messages = handlers.run_model(bound, zeros, "latent")
        sites.update(describe(messages) | sites)  # the first trace has the script's types
        names = with_role(sites, "observed", "factor", "deterministic")
        return {("value", name): messages[name]["value"] for name in names}

    traced, rounded = _traced(model, arguments, given, values, {})
    sites |= {name: dataclasses.replace(sites[name], shape=own) for name, own in shapes.items()}
    traced = dataclasses.replace(traced, sites=sites, marks="latent")
    view = at_values(traced, output_arguments)
    check_outputs(view.lower(Builder(Passes()), list(view.positions)).outputs)
    return traced, rounded


def _simulated(
    traced: Traced,
    drawn: Sequence[str],
    computed: Sequence[str],
    given: Values,
    count: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """In two steps, so that a key gives the same draws whichever sites are asked for."""
    values: dict[str, np.ndarray] = {}
    if drawn:
        simulate = Simulator(traced, drawn)
        if simulate.uses_xla:
            raise Unsupported("a site has no sampler in NumPy")
        values = simulate(given, count, rng)
    if not all(np.isfinite(draws).all() for draws in values.values()):
        raise Unsupported("the interpreter computes nothing from a draw that is not finite")
    if computed:
        values |= Simulator(traced, [], computed)({**given, **values}, count, rng)
    return values


def _arrays_and_trees(samples: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """NumPyro fails on the pytrees that its own samples have for some deterministic sites."""
    trees = [name for name, v in samples.items() if not jax.tree_util.all_leaves([v])]
    return {name: v for name, v in samples.items() if name not in trees}, trees


def _deterministic_at(model: Model, names: Sequence[str]) -> Model:
    """The model, which refuses any other site of these names, since their samples are left out."""

    def check(site: handlers.Site) -> None:
        if site["name"] in names and site["type"] != "deterministic":
            raise InputError(f"The samples of site {site['name']!r} must be one array.")

    return numpyro.handlers.substitute(model, substitute_fn=check) if names else model


def _flat(samples: Mapping[str, Any], axes: int) -> dict[str, np.ndarray]:
    """With one leading axis."""
    if not jax.tree_util.all_leaves(samples.values()):
        raise Unsupported("a guide's parameter is a pytree")
    try:
        found = {name: np.asarray(values) for name, values in samples.items()}
    except TypeError as error:
        raise Unsupported("the samples hold keys") from error
    if any(values.dtype.kind not in "biuf" for values in found.values()):
        raise Unsupported("the samples are not all real numbers")
    return {n: v.reshape(math.prod(v.shape[:axes]), *v.shape[axes:]) for n, v in found.items()}


def _shaped(values: Any, shape: tuple[int, ...], put: Callable[..., Any] = jax.device_put) -> Any:
    """With the samples' leading axes, and by default as JAX's arrays."""
    with np.errstate(over="ignore"):
        return put(jax.tree.map(lambda v: v.reshape(shape + v.shape[1:]), values))
