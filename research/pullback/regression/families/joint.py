"""`mvbind`: several Gaussian responses, each with its own mean and `sigma`, whose noise correlates.

A row is one observation, with the responses on a last axis.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist

from pullback.regression.families.continuous import GAUSSIAN, SIGMA
from pullback.regression.families.family import Domain, Family, Values
from pullback.regression.families.links import numpy_for

VECTORS = Domain("numbers", np.isfinite, dist.constraints.real_vector, ("identity",))


def joint_family(names: Sequence[str]) -> Family:
    """The family of these responses. Without the parameters `rescor(a,b)` they are independent."""

    def log_density(y: Any, p: Values) -> Any:
        total, whitened = -len(names) * math.log(math.tau) / 2, list[Any]()
        for k, (name, row) in enumerate(zip(names, _cholesky(names, p), strict=True)):
            sigma = p[f"sigma_{name}"]
            own = p[name].residual(y[..., k]) / sigma.value - _dot(row, whitened)
            whitened.append(own / row[k])
            total = total - whitened[k] ** 2 / 2 - sigma.log - numpy_for(y).log(row[k])
        return total

    def draw(rng: np.random.Generator, size: tuple[int, ...], p: Values) -> np.ndarray:
        noise, rows = rng.standard_normal((len(names), *size)), _cholesky(names, p)
        scaled = (
            p[f"sigma_{n}"].value * _dot(row, noise) for n, row in zip(names, rows, strict=True)
        )
        return np.asarray(mean(p) + np.stack(list(scaled), axis=-1))

    def mean(p: Values) -> Any:
        means = [p[name].value for name in names]
        return numpy_for(means[0]).stack(means, axis=-1)

    sigmas = tuple(replace(SIGMA, name=f"sigma_{name}") for name in names)
    return Family(GAUSSIAN.name, VECTORS, sigmas, log_density, draw, mean, responses=tuple(names))


def rescor_names(names: Sequence[str]) -> dict[tuple[int, int], str]:
    pairs = itertools.combinations(enumerate(names), 2)
    return {(i, j): f"rescor({first},{second})" for (i, first), (j, second) in pairs}


def _cholesky(names: Sequence[str], p: Values) -> list[list[Any]]:
    """The correlations' factor as rows up to the diagonal, entry by entry so as to broadcast."""
    pairs, rows = rescor_names(names), list[list[Any]]()
    for k in range(len(names)):
        row: list[Any] = []
        for j, above in enumerate(rows):
            correlation = p[pairs[j, k]].value if pairs[j, k] in p else 0.0
            row.append((correlation - _dot(row, above)) / above[j])
        rows.append([*row, (1.0 - _dot(row, row)) ** 0.5])
    return rows


def _dot(first: Any, second: Any) -> Any:
    return sum(a * b for a, b in zip(first, second, strict=False))
