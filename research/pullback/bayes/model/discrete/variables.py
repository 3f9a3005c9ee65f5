"""The elements of the discrete sites as one numbered list of variables, and sets of them.

A factor's scope is the set of variables that it reads. Scopes are held as a matrix with one in each
row: the variables' numbers, sorted and padded with `NONE`.
"""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from pullback.bayes.model.tracing.finite import Finite
from pullback.errors import Unsupported

NONE = -1
MAX_CELLS = 2**24  # of the tables of one term, and of all the tables that the sum makes


class Variables:
    """In site order, then in C order. Variable i takes `counts[i]` values from `lows[i]` up."""

    def __init__(self, sites: Mapping[str, Finite]) -> None:
        self.sites = sites
        sizes = [site.size for site in sites.values()]
        bounds = np.array([site.bounds for site in sites.values()], int)
        self.owners = np.repeat(np.arange(len(sites)), sizes)
        self.lows = bounds[self.owners, 0]
        self.counts = bounds[self.owners, 1] - self.lows + 1
        ends = np.cumsum(sizes).tolist()
        self.spans = {
            name: slice(end - size, end) for name, size, end in zip(sites, sizes, ends, strict=True)
        }

    def __len__(self) -> int:
        return len(self.counts)

    def names(self, variables: np.ndarray) -> list[str]:
        """The sites that these are elements of."""
        names = list(self.sites)
        return [names[owner] for owner in np.unique(self.owners[variables])]

    def log_combinations(self, variables: np.ndarray) -> float:
        return math.fsum(np.log(self.counts[variables]))


def tidy(matrix: np.ndarray) -> np.ndarray:
    """Rows of any numbers and `NONE`s as scopes, no wider than they need be."""
    if matrix.shape[1] > 1:
        last = np.iinfo(matrix.dtype).max
        matrix = np.sort(np.where(matrix == NONE, last, matrix), axis=1)
        matrix[:, 1:][matrix[:, 1:] == matrix[:, :-1]] = last
        matrix.sort(axis=1)
        matrix[matrix == last] = NONE
    return matrix[:, : np.count_nonzero((matrix != NONE).any(axis=0))]


def widened(scopes: np.ndarray, width: int) -> np.ndarray:
    return np.hstack([scopes, np.full((len(scopes), width - scopes.shape[1]), NONE)])


def pairs(scopes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct pair of a row's label and a variable of that row, sorted."""
    rows, columns = np.nonzero(scopes != NONE)
    base = int(scopes.max(initial=0)) + 1
    return np.divmod(np.unique(labels[rows] * base + scopes[rows, columns]), base)


def from_pairs(rows: np.ndarray, variables: np.ndarray, count: int) -> np.ndarray:
    """The `count` scopes that `pairs` lists."""
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    scopes = np.full((count, columns.max(initial=-1) + 1), NONE)
    scopes[rows, columns] = variables
    return scopes


def neighbours(all_scopes: list[np.ndarray]) -> dict[int, set[int]]:
    """For each variable that shares a scope with others, those others."""
    found: dict[int, set[int]] = {}
    for scopes in all_scopes:
        for i, j in itertools.combinations(range(scopes.shape[1]), 2):
            both = scopes[scopes[:, j] != NONE]
            for a, b in np.column_stack(pairs(both[:, j, None], both[:, i])).tolist():
                found.setdefault(a, set()).add(b)
                found.setdefault(b, set()).add(a)
    return found


def colour(scopes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """A colour for each variable, different within any scope, and each colour's number of values.

    Giving all variables of one colour the same value, in every combination, then takes each scope
    through all its combinations.
    """
    colours = np.zeros(len(counts), int)
    others, chosen = neighbours([scopes]), dict[int, int]()
    for variable in sorted(others, key=lambda each: (-counts[each], each)):
        taken = {chosen.get(other) for other in others[variable]}
        chosen[variable] = next(free for free in itertools.count() if free not in taken)
    colours[list(chosen)] = list(chosen.values())
    used = scopes[scopes != NONE]
    sizes = np.zeros(colours.max() + 1, int)
    np.maximum.at(sizes, colours[used], counts[used])
    return colours, sizes.tolist()


def too_large(sites: list[str], cause: str, log_cells: float) -> Unsupported:
    """The refusal of a sum of exp(`log_cells`) terms."""
    cells = (
        f"{round(math.exp(log_cells)):,}"
        if log_cells < 27
        else f"10^{log_cells / math.log(10):.0f}"
    )
    named = ", ".join(map(repr, sites[:6])) + (", ..." if len(sites) > 6 else "")
    return Unsupported(
        f"the discrete site{'s' if len(sites) > 1 else ''} {named} cannot be summed out: {cause}. "
        f"The sum would have {cells} terms or more, and the limit is {MAX_CELLS:,}. Let each "
        "observation depend on a few discrete values, or use a continuous latent variable."
    )
