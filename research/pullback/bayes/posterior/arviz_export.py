"""Draws in the container of the installed ArviZ: InferenceData for 0.x, a DataTree from 1.0."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_arviz(draws: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]) -> Any:
    """A site that has to be renamed keeps its own name in `attrs["site"]`."""
    try:
        import arviz
    except ImportError:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from None
    is_tree = not arviz.__version__.startswith("0.")
    names = _variable_names(draws, is_tree)
    posterior = {names[site]: array for site, array in draws.items()}
    groups = {"posterior": posterior, "sample_stats": dict(stats)}
    convert: Any = arviz.from_dict
    data = convert(groups) if is_tree else convert(**groups)
    if renamed := {site: name for site, name in names.items() if name != site}:
        for site, name in renamed.items():
            data.posterior.variables[name].attrs["site"] = site
        changes = ", ".join(f"{site!r} is {name!r}" for site, name in list(renamed.items())[:8])
        more = ", ..." if len(renamed) > 8 else "."
        warnings.warn(f"ArviZ cannot hold some sites' names, so {changes}{more}", stacklevel=3)
    return data


def _variable_names(draws: Mapping[str, np.ndarray], is_tree: bool) -> dict[str, str]:
    """A variable named like a dimension would become its coordinate, and a tree reads paths.

    Short names are settled first, since a dimension's name is longer than its variable's.
    """
    taken = {"chain", "draw", *(("", ".", "..") if is_tree else ())}
    names = {}
    for site in sorted(draws, key=lambda site: len(str(site))):
        name = str(site).replace("/", "_") if is_tree else str(site)
        while True:
            own = {name, *(f"{name}_dim_{axis}" for axis in range(draws[site].ndim - 2))}
            if taken.isdisjoint(own) and (name == site or name not in draws):
                break
            name += "_"
        names[site] = name
        taken |= own
    return names
