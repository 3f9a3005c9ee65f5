"""The matrix of `gr(g, cov=A)`: a known covariance of a grouping's levels, such as a phylogeny."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pullback.data.tables.labels import as_text
from pullback.data.tables.table import read_table
from pullback.errors import InputError, nearest
from pullback.regression.formulas.design import Design

MAX_LEVELS = 2000


def learn_covariances(design: Design, names: set[str], data2: Mapping[str, Any] | None) -> None:
    """Keeps these matrices of `data2` in the design's state, so that a stored fit has them."""
    if not isinstance(data2, Mapping | None):
        raise InputError('data2 is a dict such as {"A": matrix}.')
    for name in (data2 or {}).keys() - names:
        raise InputError(f"data2: the formula has no gr(..., cov={name}).{nearest(name, names)}")
    for name in names:
        if not (learnt := design.learnt(f"cov={name}")):
            if not data2 or name not in data2:
                raise InputError(
                    f"formula: cov={name} needs its matrix, as data2={{{name!r}: ...}}."
                )
            labels, matrix = _read(name, data2[name])
            packed = matrix[np.tril_indices(len(matrix))].astype("<f8").tobytes()
            learnt |= {"labels": labels, "triangle": base64.b64encode(packed).decode()}


def known_levels(
    design: Design, name: str, column: str
) -> tuple[np.ndarray, list[tuple[str, ...]], np.ndarray]:
    """Each row's code, the levels, and an R for which R R' is their covariance.

    Every level of the matrix is one of the model, so one with no rows is predicted from its kin.
    """
    learnt, own = design.learnt(f"cov={name}"), np.asarray(design.column(column, "group"))
    labels = learnt["labels"]
    codes = pd.Index(labels).get_indexer(pd.Index(own))
    if codes[row := codes.argmin()] < 0:
        raise InputError(
            f"{design.where(row)}: the matrix {name} has no {column} {own[row]!r}."
            f"{nearest(own[row], labels)}"
        )
    lower = np.zeros((len(labels), len(labels)))
    lower[np.tril_indices(len(labels))] = np.frombuffer(base64.b64decode(learnt["triangle"]), "<f8")
    # With eigenvectors, and not Cholesky's factor, balanced data leave the effects uncorrelated.
    values, vectors = np.linalg.eigh(lower, "L")
    if not values[0] > 1e-12 * values[-1]:
        raise InputError(f"data2: {name} is not positive definite, as a covariance must be.")
    return codes, [(label,) for label in labels], vectors * np.sqrt(values)


def _read(name: str, source: Any) -> tuple[list[str], np.ndarray]:
    """Its columns are named for the levels. A first column may name the rows, as R writes it."""
    if isinstance(source, np.ndarray):
        raise InputError(f"data2: {name} needs labels: give pd.DataFrame({name}, levels, levels).")
    if isinstance(source, pd.DataFrame):
        source = source.rename(index=as_text, columns=as_text)
        if source.index.is_unique and sorted(source.index) == sorted(source.columns):
            source = source.loc[list(source.columns)]
    table = read_table(source)
    labels = list(table.columns)[-len(table) :]
    if len(table.columns) - len(table) not in (0, 1) or len(table) > MAX_LEVELS:
        raise InputError(
            f"data2: {name} has {len(table):,} rows and {len(table.columns):,} columns. It must be "
            f"square, with a column named for each of at most {MAX_LEVELS:,} levels."
        )
    matrix = np.column_stack(list(map(table.numbers, labels)))
    if not np.allclose(matrix, matrix.T, 1e-6, 1e-9 * np.abs(matrix).max()):
        raise InputError(f"data2: {name} is not symmetric, or has a missing value.")
    return labels, matrix
