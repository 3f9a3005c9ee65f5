"""What the predictive checks keep of a response for its pictures."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pullback.bayes.posterior.checks.responses import Kind, Response

CURVES = 40  # replicates that are drawn


@dataclass(eq=False)
class Sample:
    """What is kept of a response for its pictures: some values, and replicates of them.

    `at_one_draw` has their means, and the residuals of the data and of a replicate. `along` has the
    residuals in the bins of one predictor.
    """

    name: str
    kind: Kind
    data: np.ndarray
    drawn: np.ndarray
    categories: list[str]
    at_one_draw: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    along: pd.DataFrame | None = None
    pit: np.ndarray | None = None


def binned(name: str, response: Response, codes: np.ndarray, residuals: np.ndarray) -> pd.DataFrame:
    """The mean residual in each bin of a predictor, and its standard error if it were 0."""
    weights = np.ones(len(codes)) if response.weights is None else response.weights
    bins, total = response.predictors[name].groupby(codes), np.bincount(codes, weights)
    places = (
        bins.first().astype(str) if response.predictors[name].dtype == "category" else bins.median()
    )
    mean = np.bincount(codes, weights * residuals) / total
    error = residuals.std() * np.sqrt(np.bincount(codes, weights**2)) / total
    return pd.DataFrame({"mean": mean, "error": error}, pd.Index(places, name=name))
