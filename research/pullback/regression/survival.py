"""A survival model's curves, and the Kaplan-Meier estimates to draw them over."""

from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

from pullback.regression.families.family import POSITIVES
from pullback.regression.predict import PredictedRows, Prediction
from pullback.regression.response import ResponseData


def is_survival(prediction: Prediction, response: ResponseData | None) -> bool:
    """Whether the response is a censored time. Under a limit of detection, it is an amount."""
    if prediction.options.parameter or prediction.family.domain is not POSITIVES:
        return False
    if response is None or (censored := response.observation.censored) is None:
        return bool(prediction.response.cens)
    return bool(np.any(censored[:, 0] > 0))


def surviving(rows: PredictedRows, times: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Some rows at a time, the probability of lasting beyond each time, as (rows, draws, times)."""
    from scipy import stats

    cdf = rows.prediction.family.cdf
    assert cdf
    for span, values in rows.parameters():
        p = jax.tree.map(lambda value: np.asarray(value)[..., None], values)
        yield span, cdf.in_scipy(stats, p).sf(times)


def lifetimes(response: ResponseData) -> pd.DataFrame | None:
    """Each row's `entry`, `time`, `event` and `weight`, unless some event's time is not known."""
    seen, time = response.observation, response.values
    ends = np.full(len(time), np.nan) if seen.censored is None else seen.censored[:, 1]
    entry, latest = (-np.inf, np.inf) if seen.truncated is None else seen.truncated.T
    if np.isfinite(ends).any() or np.isfinite(latest).any():
        return None
    weight = 1.0 if seen.weights is None else seen.weights
    return pd.DataFrame({"entry": entry, "time": time, "event": np.isnan(ends), "weight": weight})


def kaplan_meier(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The times at which the estimate changes, from 0, and its value from each on."""
    ended = (rows.weight * rows.event).groupby(rows.time).sum()
    times = ended.index.to_numpy()

    def before(column: str) -> np.ndarray:
        ordered = rows.sort_values(column)
        return np.append(0, ordered.weight.cumsum())[ordered[column].searchsorted(times)]

    at_risk = np.maximum(before("entry") - before("time"), np.fmax(ended, np.finfo(float).tiny))
    return np.append(0, times), np.append(1, np.cumprod(1 - ended / at_risk))
