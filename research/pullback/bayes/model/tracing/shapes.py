"""Data whose shape does not fit their distribution's."""

import math
import sys
import warnings
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.model.tracing.handlers import Site
from pullback.errors import InputError
from pullback.ir.lowering.source import is_users

_LINE = "pullback_line"


class NoteLines(Messenger):
    """Notes the user's line of each observed site. Inside a scan, that is the scan's."""

    def process_message(self, message: Site) -> None:
        if message["type"] == "sample" and message["value"] is not None:
            frame: Any = sys._getframe()
            while frame and not is_users(frame.f_code.co_filename):
                frame = frame.f_back
            if frame:
                message[_LINE] = f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def check_shapes(site: Site) -> None:
    data, model = jnp.shape(site["value"]), tuple(site["fn"].shape())
    shapes = (
        f"site {site['name']!r}{site.get(_LINE, '')} has data of shape {data} and a distribution "
        f"of shape {model}"
    )
    try:
        joint = np.broadcast_shapes(data, model)
    except ValueError:
        raise InputError(f"{shapes}, which do not broadcast") from None
    count, terms = math.prod(data), math.prod(joint)
    if not 1 < count < terms:
        return
    own = (1,) * (len(joint) - len(data)) + data
    axes = [axis for axis in range(-len(joint), 0) if joint[axis] > 1]
    repeated = [axis for axis in axes if own[axis] == 1]
    # A column against a row of its own length: every datum meets every other's mean.
    crossed = [(a, b) for a in repeated for b in axes if own[b] == joint[a]]
    declared = _declared_axes(site)
    surprising = terms > math.prod(model) or terms == count**2
    if not surprising or declared.issuperset(axes):
        return
    message = (
        f"{shapes}, which broadcast to {joint}: each observation counts {terms // count:,} times. "
        "Flatten the column with .ravel(). If it is meant, broadcast the data to that shape."
    )
    if any(not declared.issuperset(pair) and not _in_event(site, pair) for pair in crossed):
        raise InputError(message)
    if terms > math.prod(model):
        warnings.warn(message, stacklevel=1)


def _declared_axes(site: Site) -> set[int]:
    """Those that a plate names."""
    return {frame.dim - site["fn"].event_dim for frame in site["cond_indep_stack"]}


def _in_event(site: Site, axes: tuple[int, ...]) -> bool:
    """Whether one of them is an axis of a multivariate distribution's own."""
    return bool(max(axes) >= -unwrapped(site["fn"]).event_dim)
