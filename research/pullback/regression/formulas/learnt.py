"""Functions of R that learn from the fitted rows. Each keeps what it learns in `_state`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def summary(statistic: Callable[[np.ndarray], Any]) -> Callable[..., float]:
    """One such as `mean(x)`, which new rows take from the fitted ones."""

    def function(x: np.ndarray, *more: Any, _state: dict[str, Any], **options: Any) -> float:
        if more or options.keys() - {"na.rm"}:
            raise ValueError("it takes one column. For the least of two, write pmin")
        if not _state:
            _state["value"] = float(statistic(x))
        return float(_state["value"])

    return function


def natural_spline(
    x: np.ndarray, df: int = 1, knots: Any = None, *, _state: dict[str, Any], **options: Any
) -> dict[int, np.ndarray]:
    """The columns of `splines::ns`: cubic between the boundary knots, and straight beyond."""
    from scipy.interpolate import BSpline

    if unknown := options.keys() - {"Boundary.knots"}:
        raise ValueError(f"{', '.join(unknown)} is not supported")
    if not _state:
        low, high = options.get("Boundary.knots", (x.min(), x.max()))
        if knots is None:
            knots = np.quantile(x[(x >= low) & (x <= high)], np.linspace(0, 1, df + 1)[1:-1])
        inner = np.sort(np.ravel(knots)).tolist()
        if df < 1 or not all(low < knot < high for knot in [*inner, (low + high) / 2]):
            raise ValueError("its knots must lie between the least and the greatest value")
        _state |= {"lower_bound": float(low), "upper_bound": float(high), "knots": inner}
    ends = [_state["lower_bound"], _state["upper_bound"]]
    every = np.sort(ends * 4 + _state["knots"])
    spline, near = BSpline(every, np.eye(len(every) - 4)[:, 1:], 3), np.clip(x, *ends)
    straight = np.linalg.qr(spline(ends, 2).T, "complete")[0][:, 2:]
    columns = (spline(near) + (x - near)[:, None] * spline(near, 1)) @ straight
    return dict(enumerate(columns.T, 1))


def cut(
    x: np.ndarray,
    breaks: Any,
    labels: list[Any] | None = None,
    *,
    right: bool = True,
    _state: dict[str, Any],
    **options: Any,
) -> Any:
    """R's `cut`, with its labels. A number of `breaks` divides the fitted rows' range equally.

    They may also be a function of the fitted rows, such as their quantiles.
    """
    closed = options.pop("include.lowest", callable(breaks))  # R would drop the least row.
    if options or not isinstance(labels, list | None):
        raise ValueError("it takes breaks, a list of labels, right and include.lowest")
    if not isinstance(breaks, list):
        if not _state and callable(breaks):
            _state["breaks"] = np.ravel(breaks(x)).tolist()
        if not _state:
            if not 2 <= breaks <= len(x) or not np.ptp(x):
                raise ValueError("it needs two intervals or more, and values that differ")
            edges = np.linspace(x.min(), x.max(), int(breaks) + 1)
            edges[[0, -1]] += np.array([-1, 1]) * np.ptp(x) / 1000
            _state["breaks"] = edges.tolist()
        breaks = _state["breaks"]
    breaks = np.sort(np.array(breaks, float))
    codes = np.searchsorted(breaks, x, "left" if right else "right") - 1
    if closed:
        codes[x == breaks[0 if right else -1]] = 0 if right else len(breaks) - 2
    names = [str(label) for label in labels or _intervals(breaks, right, closed)]
    if len(names) != len(breaks) - 1 or not np.all(np.diff(breaks) > 0):
        raise ValueError("its breaks must differ, and be one more than its labels")
    codes[codes >= len(names)] = -1
    found: Any = pd.Categorical.from_codes(codes, pd.Index(names), ordered=True)
    return found.remove_unused_categories()


def _intervals(breaks: np.ndarray, right: bool, closed: bool) -> list[str]:
    spellings = (
        [f"{end:.{digits}g}".replace("inf", "Inf") for end in breaks] for digits in range(3, 18)
    )
    ends = next((own for own in spellings if len(set(own)) == len(own)), [])
    last = len(ends) - 2
    return [
        f"{'(' if right and not (closed and k == 0) else '['}{low},{high}"
        f"{']' if right or (closed and k == last) else ')'}"
        for k, (low, high) in enumerate(itertools.pairwise(ends))
    ]
