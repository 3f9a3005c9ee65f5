"""Which columns each term contributes to a design matrix.

R's rule decides what the columns span. Where that rule repeats what earlier terms span, as for
`f:g` beside an intercept, only the new part is kept, so no column is redundant by construction.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Columns = tuple[list[str], np.ndarray]


@dataclass(frozen=True, eq=False)
class Variable:
    """`columns(reduced)` gives its `width` columns, or if they span a constant, contrasts.

    R's rule applies where `is_factor` holds. `position` is the order of first mention. As in
    brms, the terms of one that `is_apart`, such as `mo(x)`, are no margins of the others.
    """

    columns: Callable[[bool], Columns]
    width: int
    spans_constant: bool = False
    is_factor: bool = False
    position: int = 0
    is_apart: bool = False


_Term = tuple[Variable, ...]
_Block = tuple[tuple[Variable, bool], ...]  # a product of variables, each reduced or not


def design_matrix(terms: Sequence[_Term], rows: int) -> tuple[list[str], np.ndarray, list[int]]:
    """The columns' names, values and terms. A term's first variable varies fastest."""
    names: list[str] = []
    owners: list[int] = []
    matrices = [np.empty((rows, 0))]
    for owner, block in _blocks(terms):
        labels: list[tuple[str, ...]] = [()]
        matrix = np.ones((rows, 1))
        for variable, reduced in block:
            own, values = variable.columns(reduced)
            labels = [(*label, name) for name in own for label in labels]
            matrix = (values[:, :, None] * matrix[:, None, :]).reshape(rows, -1)
        names += [":".join(label) or "Intercept" for label in labels]
        owners += [owner] * len(labels)
        matrices.append(matrix)
    return names, np.hstack(matrices), owners


def _blocks(terms: Sequence[_Term]) -> Iterator[tuple[int, _Block]]:
    spanned: set[frozenset[tuple[Variable, bool]]] = set()
    for owner, (term, contrasted) in enumerate(zip(terms, _contrasted(terms), strict=True)):
        # A variable that spans a constant is that constant plus its contrasts.
        choices = [
            [((v, True),), ()]
            if v.spans_constant and v not in contrasted
            else [((v, v in contrasted),)]
            for v in term
        ]
        parts = [sum(choice, ()) for choice in itertools.product(*choices)]
        for block in _merged([part for part in parts if frozenset(part) not in spanned]):
            yield owner, block
        spanned.update(map(frozenset, parts))


def _contrasted(terms: Sequence[_Term]) -> list[set[Variable]]:
    """For each term, the factors that R codes by contrasts.

    Those are the ones without which the term is empty or lies within an earlier term. In a model
    with no intercept, the first factor gets a column for every level after all.
    """
    sets = list(map(frozenset, terms))
    contrasted = []
    for k, own in enumerate(sets):
        earlier = [(), *(other for other in sets[:k] if not any(v.is_apart for v in other - own))]
        contrasted.append(
            {v for v in own if v.is_factor and any(map((own - {v}).issubset, earlier))}
        )
    if () not in terms:
        for term, reduced in zip(terms, contrasted, strict=True):
            if factors := [variable for variable in term if variable.is_factor]:
                reduced.discard(min(factors, key=lambda variable: variable.position))
                break
    return contrasted


def _merged(parts: list[_Block]) -> list[_Block]:
    """Fewer blocks of the same span: A and A:(contrasts of f) make A:(every level of f)."""
    blocks: list[_Block] = []
    for part in sorted(parts, key=len):
        for block in blocks:
            extra = set(part) - set(block)
            if len(part) == len(block) + 1 and [reduced for _, reduced in extra] == [True]:
                whole = tuple((v, reduced and (v, True) not in extra) for v, reduced in part)
                blocks = _merged([*(other for other in blocks if other != block), whole])
                break
        else:
            blocks.append(part)
    return blocks
