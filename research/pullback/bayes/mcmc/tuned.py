"""Where a chain stopped, for a later run of the same density to go on from."""

from dataclasses import dataclass

import numpy as np

from pullback.bayes.mcmc.nuts.metric import Metric
from pullback.bayes.reparam.coordinates import Coordinates


@dataclass(frozen=True)
class Tuned:
    """`position` and `metric` are in the `coordinates`, and `point` is the model's own vector."""

    coordinates: Coordinates
    position: np.ndarray
    metric: Metric
    step_size: float
    point: np.ndarray
