"""Tables of counts, whose weights count each outcome at each setting of the predictors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import xlogy

FEWEST_EXPECTED = 5  # rarer outcomes are pooled, since a table lists only those that occurred


def are_counts(weights: np.ndarray) -> bool:
    return not np.any(weights % 1) and weights.max() > 1


def settings_of(
    predictors: Mapping[str, Any], data: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """The number of each row's setting, or None if the weights are those of a sample."""
    if not are_counts(weights):
        return None
    frame = pd.DataFrame(dict(enumerate(predictors.values())), range(len(data))).assign(all=0)
    if frame.duplicated(keep=False).mean() <= 0.5 or frame.assign(outcome=data).duplicated().any():
        return None
    return frame.groupby(list(frame), observed=True, dropna=False).ngroup().to_numpy()


def deviances(
    counts: np.ndarray, settings: np.ndarray, chances: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of the table and of a multinomial replicate, at each of the rows' (draws, rows) `chances`."""
    totals = np.bincount(settings, counts).astype(np.int64)
    common = chances.mean(axis=0) * totals[settings] >= FEWEST_EXPECTED
    places = pd.Series(common).groupby(settings).cumsum().to_numpy() * common  # 0 is the pool
    table = np.zeros((len(totals), places.max() + 1))
    np.add.at(table, (settings, places), counts)
    found = []
    for own in chances:
        shares = np.zeros(table.shape)
        shares[settings[common], places[common]] = own[common]
        shares[:, 0] = np.maximum(1 - shares.sum(axis=1), 1e-12)
        shares /= shares.sum(axis=1, keepdims=True)
        expected = np.maximum(totals[:, None] * shares, 1e-300)
        tables = table, rng.multinomial(totals, shares)
        found.append([2 * xlogy(each, each / expected).sum() for each in tables])
    observed, drawn = np.transpose(found)
    return observed, drawn
