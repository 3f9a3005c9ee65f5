"""Whether a model gives new rows the meaning that they would have had among the fitted ones.

One that numbers its own labels, or centres a column, does not. To see that, it is traced on the
fitted rows twice, on the new rows twice, and on the fitted rows followed by the new ones. Where a
row's distribution is the same in both its copies, position does not matter, as it does in a series.
It must then be the same in the third trace too.
"""

import warnings

import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import Statement, at_values
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.predictive.reuse import Choices
from pullback.bayes.predictive.rows import Joined
from pullback.jaxprs.interpreter import is_real

_ROUNDING = 1e-5  # relative, for columns that were computed in float32


def site_with_other_meaning(
    joined: Joined, lengths: tuple[int, int], draws: Values, choices: Choices
) -> str | None:
    """A site whose rows depend on which others are there, at two `draws` and zeros for the rest.

    `lengths` are the numbers of fitted and of new rows. For a likelihood, the data count too.
    """

    def parameters(first: int, second: int) -> dict[Key, np.ndarray] | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                length = lengths[first] + lengths[second]
                return _by_row(joined(first, second), length, draws, choices.for_likelihood)
        except Exception:  # the user's callbacks may object to these rows too
            return None

    if not (old := parameters(0, 0)) or not (new := parameters(1, 1)):
        return None
    both = parameters(0, 1)
    if both is None and (choices.keep or choices.redraw):
        return None  # it may have no room for both sets of groups, which the caller told apart
    for key in (key for key in old if key in new):
        halves = np.split(old[key], 2), np.split(new[key], 2)
        if not all(_is_close(*pair) for pair in halves):
            continue
        if both is None:
            return key[1]
        parts = np.split(both[key], lengths[:1]) if key in both else ()
        if not all(_is_close(part, pair[0]) for part, pair in zip(parts, halves, strict=False)):
            return key[1]
    return None


def _by_row(model: Traced, length: int, draws: Values, with_data: bool) -> dict[Key, np.ndarray]:
    """The parameters of distributions that have one axis of this `length`, with that axis first."""

    def look(statement: Statement) -> None:
        for number, each in enumerate(filter(is_real, statement.arguments)):
            statement.output(f"by row {number}", each)
        if with_data and model.sites[statement.site].role == "observed":
            statement.output("by row", jnp.asarray(statement.value, float))

    view = at_values(model, look)
    kinds = ("by row", "term") if with_data else "by row"
    shapes = {key: view.aval(key).shape for key in view.positions if key[0].startswith(kinds)}
    axes = {key: 1 + own.index(length) for key, own in shapes.items() if own.count(length) == 1}
    given = {name: v for name, v in draws.items() if v.shape[1:] == view.shapes.get(name)}
    found = Outputs(view, list(axes)).at(given, 2) if axes else {}
    return {key: np.moveaxis(values, axes[key], 0) for key, values in found.items()}


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    """Rows of other shapes, as in a panel with more columns, cannot be told to differ."""
    size = np.abs(one[np.isfinite(one)]).max(initial=0)
    return one.shape != other.shape or np.allclose(one, other, 0, _ROUNDING * size, equal_nan=True)
