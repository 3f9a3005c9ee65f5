"""Which group each observation belongs to, for cross-validation that holds groups out whole."""

from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.model.tracing.containers import arrays_in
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
    if is_argument and (name := _reordered(fitted)) in shapes:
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


def _reordered(fitted: Fitted) -> str | None:
    """An observed site whose data are those of an argument, but of none in the same order."""
    arrays = arrays_in(fitted.model.function, fitted.model.given).values()

    def same(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a, b, 1e-6, 0, equal_nan=True)

    for name, data in fitted.observed.items():
        alike = [a for a in arrays if a.shape == data.shape and a.dtype.kind in "fiub"]
        sources = [a for a in alike if same(np.sort(a, None), np.sort(data, None))]
        if sources and not any(same(a, data) for a in sources):
            return name
    return None
