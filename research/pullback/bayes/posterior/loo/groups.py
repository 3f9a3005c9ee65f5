"""Which group each observation belongs to, for cross-validation that holds groups out whole."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.containers import Place, arrays_in, replacing_parts
from pullback.bayes.posterior.draws import evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.observations import Observations
from pullback.errors import InputError


def group_codes(observations: Observations, groups: Any) -> np.ndarray:
    """`groups` has a label for each term of the likelihood, or names data that have."""
    fitted, sites = observations.fitted, observations.fitted.model.sites
    labels = np.asarray(fitted.column(groups) if isinstance(groups, str) else groups)
    shapes = {name: sites[name].batch_shape for name in observations.elements}
    if labels.shape == (len(shapes),) and not any(shapes.values()):  # as a Python loop makes them
        own = labels[observations.site_of]
    else:
        parts = observations.elements.items()
        own = np.concatenate([_spread(labels, n, shapes[n]).ravel()[at] for n, at in parts])
    is_argument = isinstance(groups, str) and not fitted.responses()
    if is_argument and (name := _reordered(fitted, len(labels))) in shapes:
        raise InputError(
            f"Site {name!r} observes its data in another order than the arguments have them, so "
            f"{groups!r} does not label its terms. Pass an array of labels in the site's order."
        )
    codes = pd.factorize(own)[0]
    if codes.min() < 0:
        raise InputError(f"groups has no label for {observations.name(int(codes.argmin()))}.")
    return codes


def _spread(labels: np.ndarray, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A label for each of a site's terms, from labels along some of its axes."""
    starts = [k for k in range(len(shape)) if shape[k : k + max(1, labels.ndim)] == labels.shape]
    if len(starts) != 1:
        advice = " It could follow either axis, so broadcast it to that shape." if starts else ""
        raise InputError(
            f"groups has shape {labels.shape}, and the observations of {name!r} have {shape}."
            + advice
        )
    after = len(shape) - starts[0] - labels.ndim
    return np.broadcast_to(labels.reshape(labels.shape + (1,) * after), shape)


def _reordered(fitted: Fitted, rows: int) -> str | None:
    """An observed site whose data rise with no argument, and are in an order of the model's own."""
    arrays = arrays_in(fitted.model.function, fitted.model.given).values()
    for name, data in fitted.observed.items():
        alike = [a.ravel() for a in arrays if a.shape == data.shape and a.dtype.kind in "fiub"]
        sources = [a for a in alike if _has_same_values(a, data)]
        if any(_rises_with(a, data.ravel()) for a in sources or alike):
            continue
        if sources or _sorts(fitted, name, rows):
            return name
    return None


def _rises_with(argument: np.ndarray, data: np.ndarray) -> bool:
    steps = [np.diff(each[np.argsort(argument)].astype(float)) for each in (argument, data)]
    return not ((steps[1] < 0) | ((steps[0] == 0) & (steps[1] > 0))).any()


def _has_same_values(a: np.ndarray, b: np.ndarray) -> bool:
    return a.size == b.size and np.allclose(np.sort(a, None), np.sort(b, None), 1e-6, 0, True)


def _sorts(fitted: Fitted, name: str, rows: int) -> bool:
    """Whether the site has the same terms if the arguments' rows move, and they do not move too."""
    model, draw = fitted.model, evenly(fitted.latent, 1)
    if model.sites[name].batch_shape[:1] != (rows,):
        return False
    order = np.roll(np.arange(rows), 1)

    def moved(_: Place, part: Any) -> Any:
        return part.take(order, axis=0) if getattr(part, "shape", ())[:1] == (rows,) else None

    try:
        with warnings.catch_warnings(action="ignore"):
            args, kwargs = replacing_parts(model.given, moved)
            other = TracedModel(model.as_lowered, args, kwargs, model.precision)
    except InputError:
        return False
    if any(other.sites.get(n) is None or other.sites[n].shape != draw[n].shape[1:] for n in draw):
        return False
    old, new = (each.at("term", [name], draw)[name][0] for each in (model, other))
    return _has_same_values(old, new) and not np.allclose(old[order], new, 1e-6, 0, True)
