"""Draws in the container of the installed ArviZ: InferenceData for 0.x, a DataTree from 1.0."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback.bayes.posterior.draws import Labels
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.method import Method
from pullback.bayes.streams import stream
from pullback.errors import InputError, nearest

Group = dict[str, np.ndarray]

MOST_CELLS = 1 << 26  # of a group with a value for each draw and observation
PRIOR_DRAWS = 1000
_STATS = {
    "log_density": "lp",
    "accept": "acceptance_rate",
    "steps": "n_steps",
    "depth": "tree_depth",
    "saturated": "reached_max_treedepth",
}


def sample_stats(method: Method) -> Group:
    """Each draw's statistics, under ArviZ's names."""
    return {_STATS.get(name, name): method.per_draw(name) for name in method.stats}


def model_groups(fitted: Fitted, seed: int) -> dict[str, Group]:
    """The data, the log likelihood and the predictive draws, or those of them that can be had."""
    from pullback.bayes.predictive.prior import prior_simulator
    from pullback.bayes.predictive.simulate import Simulator

    model, groups = fitted.model, dict[str, Group]()
    observed, count = model.names("observed"), math.prod(fitted.shape)
    if not observed:
        return groups
    rngs = stream("to_arviz", seed).spawn(2)
    try:
        groups["observed_data"] = fitted.observed
        if count * sum(data.size for data in fitted.observed.values()) > MOST_CELLS:
            raise InputError(
                f"Each would hold over {MOST_CELLS:,} numbers. Use loo() and check(), which work "
                "in pieces."
            )
        groups["log_likelihood"] = fitted.by_chain(_log_likelihood(Observations(fitted)))
        replicates = Simulator(model.joint, observed)(fitted.latent, count, rngs[0])
        groups["posterior_predictive"] = fitted.by_chain(replicates)
        simulate = prior_simulator(model, deterministic=True)
        prior = {n: v[None] for n, v in simulate({}, min(count, PRIOR_DRAWS), rngs[1]).items()}
        groups["prior_predictive"] = {name: prior.pop(name) for name in observed}
        groups["prior"] = fitted.reported(prior)
    except InputError as error:
        wanted = ("observed_data", "log_likelihood", "posterior_predictive", "prior")
        absent = ", ".join(name for name in wanted if name not in groups)
        warnings.warn(f"These groups are left out: {absent}. {error}", stacklevel=3)
    return groups


def _log_likelihood(observations: Observations) -> Group:
    """The terms that `loo` counts. Those of a site with masked rows have a shape of their own."""
    found = {}
    for name, terms in observations.terms(observations.sites, observations.fitted.latent).items():
        if len(elements := observations.elements[name]) == terms[0].size:
            found[name] = terms
        elif len(elements):
            found[f"{name}_unmasked"] = terms.reshape(len(terms), -1)[:, elements]
    return found


def to_arviz(
    groups: Mapping[str, Group],
    labels: Labels,
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
    method: str,
) -> Any:
    """A site that has to be renamed keeps its own name in `attrs["site"]`."""
    try:
        import arviz
        import xarray
    except ImportError:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from None
    is_tree = not arviz.__version__.startswith("0.")
    shapes: dict[str, tuple[int, ...]] = {}
    for title, group in groups.items():
        for site, array in group.items() if title != "sample_stats" else ():
            shapes.setdefault(site, array.shape[0 if title == "observed_data" else 2 :])
    named = _dimensions(shapes, labels, dims or {}, is_tree)
    names = _variable_names(shapes, named, is_tree)
    levels = {_legal(dim, is_tree): v for dim, v in {**labels.coords, **(coords or {})}.items()}

    datasets: dict[str, Any] = {}
    for title, group in groups.items():
        leading = [] if title == "observed_data" else ["chain", "draw"]
        variables, sizes = {}, dict[str, int]()
        for site, array in group.items():
            own = [] if title == "sample_stats" else named[site]
            name = site if title == "sample_stats" else names[site]
            axes = [*leading, *(dim or f"{name}_dim_{k}" for k, dim in enumerate(own))]
            variables[name] = (axes[: array.ndim], array, {} if name == site else {"site": site})
            for dim, size in zip(axes, array.shape, strict=False):
                if sizes.setdefault(dim, size) != size or len(levels.get(dim, range(size))) != size:
                    raise InputError(
                        f"to_arviz: site {site!r} has {size:,} elements along {dim!r}, which has "
                        f"{len(levels.get(dim, range(sizes[dim]))):,}."
                    )
        along = {dim: np.asarray(levels.get(dim, range(size))) for dim, size in sizes.items()}
        attributes = {"inference_library": "pullback", "inference_method": method}
        datasets[title] = xarray.Dataset(variables, along, attributes)

    if renamed := {site: name for site, name in names.items() if name != site}:
        changes = ", ".join(f"{site!r} is {name!r}" for site, name in list(renamed.items())[:8])
        more = ", ..." if len(renamed) > 8 else "."
        warnings.warn(f"ArviZ cannot hold some sites' names, so {changes}{more}", stacklevel=3)
    return xarray.DataTree.from_dict(datasets) if is_tree else arviz.InferenceData(**datasets)


def _legal(name: object, is_tree: bool) -> str:
    """A tree reads a slash as a path."""
    return str(name).replace("/", "_") if is_tree else str(name)


def _dimensions(
    shapes: Mapping[str, tuple[int, ...]],
    labels: Labels,
    given: Mapping[str, Sequence[str]],
    is_tree: bool,
) -> dict[str, list[str | None]]:
    """Each site's dimensions. One of our own that a site is named like gives way to the site."""
    for site, dims in given.items():
        if site not in shapes:
            raise InputError(f"dims: {site!r} is not a site.{nearest(str(site), shapes)}")
        if isinstance(dims, str) or len(dims) > len(shapes[site]):
            raise InputError(f"dims: {site!r} takes a list of up to {len(shapes[site])} names.")
    taken, found = {"chain", "draw", *map(str, shapes)}, {}
    for site, shape in shapes.items():
        ours = labels.dims.get(site, [None] * len(shape))
        kept = [None if dim is None or dim in taken else _legal(dim, is_tree) for dim in ours]
        found[site] = [*given.get(site, ()), *kept[len(given.get(site, ())) :]]
    return found


def _variable_names(
    shapes: Mapping[str, tuple[int, ...]], dims: Mapping[str, list[str | None]], is_tree: bool
) -> dict[str, str]:
    """A variable named like a dimension would become its coordinate.

    Short names are settled first, since a dimension's name is longer than its variable's.
    """
    taken = {"chain", "draw", *(("", ".", "..") if is_tree else ())}
    taken |= {dim for own in dims.values() for dim in own if dim}
    names = {}
    for site in sorted(shapes, key=lambda site: len(str(site))):
        name = _legal(site, is_tree)
        while True:
            own = {name, *(f"{name}_dim_{axis}" for axis in range(len(shapes[site])))}
            if taken.isdisjoint(own) and (name == site or name not in shapes):
                break
            name += "_"
        names[site] = name
        taken |= own
    return names
