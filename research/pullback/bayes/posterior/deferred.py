"""Draws of summed-out discrete sites, which are made only when they are first read.

They follow from the bits of the unconstrained points, so it does not matter when that is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from pullback.native.resources import require_memory

if TYPE_CHECKING:
    from pullback.bayes.model.traced_model import TracedModel

Draws = dict[str, np.ndarray]


class _Pending(NamedTuple):
    shape: tuple[int, ...]
    draw: Callable[[], Draws]


class Deferred(MutableMapping[str, np.ndarray]):
    """Serves as a dictionary of draws by site, and becomes one when it is pickled."""

    def __init__(self, entries: Mapping[str, np.ndarray | _Pending]) -> None:
        self.entries = dict(entries)

    def __getitem__(self, site: str) -> np.ndarray:
        entry = self.entries[site]
        return entry.draw()[site] if isinstance(entry, _Pending) else entry

    def __setitem__(self, site: str, draws: np.ndarray) -> None:
        self.entries[site] = draws

    def __delitem__(self, site: str) -> None:
        del self.entries[site]

    def __contains__(self, site: object) -> bool:
        return site in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __or__(self, other: Mapping[str, np.ndarray]) -> Draws:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, np.ndarray]) -> Draws:
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copy(self) -> Deferred:
        return Deferred(self.entries)


def made_now(model: TracedModel, sites: object) -> list[str] | None:
    """What a sampler has to keep, if it is not all the sites. Chosen `sites` are not deferred."""
    from pullback.bayes.model.traced_model import POINTS

    return [*model.traced.names("value"), POINTS] if model.summed and sites is None else None


def with_deferred(model: TracedModel, made: Draws) -> Draws:
    """All the model's sites, from the draws of those that are `made_now`."""
    from pullback.bayes.model.traced_model import POINTS

    _register_with_jax()
    sites, points = model.joint.names("value"), made[POINTS]
    shapes = {n: points.shape[:2] + model.joint.aval(("value", n)).shape for n in sites}
    draw = functools.cache(
        functools.partial(_draw, model, points, {n: shapes[n] for n in sites if n not in made})
    )
    entries = {name: made.get(name, _Pending(shapes[name], draw)) for name in sites}
    return cast(Draws, Deferred(entries))


def at_hand(draws: Draws) -> Draws:
    """Less the deferred sites, whether or not they have been read."""
    entries = draws.entries if isinstance(draws, Deferred) else draws
    return {name: entry for name, entry in entries.items() if not isinstance(entry, _Pending)}


def shapes_of(draws: Draws) -> dict[str, tuple[int, ...]]:
    """The shape of one draw of each site. Nothing is drawn for it."""
    entries = draws.entries if isinstance(draws, Deferred) else draws
    return {name: entry.shape[2:] for name, entry in entries.items()}


def _draw(model: TracedModel, points: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> Draws:
    from pullback.bayes.model.outputs import chunks

    cells = sum(map(math.prod, shapes.values()))
    advice = "Sample again with fewer draws, or with `sites` that leave some out."
    require_memory(8 * cells, f"The draws of {', '.join(shapes)}", advice)
    draws: Draws = {}
    for chain, own in enumerate(points):
        for rows in chunks(len(own), model.joint.size + cells // math.prod(points.shape[:2])):
            for name, values in model.constrain(own[rows], list(shapes)).items():
                if name not in draws:
                    draws[name] = np.empty(shapes[name], values.dtype)
                draws[name][chain, rows] = values
    return draws


@functools.cache
def _register_with_jax() -> None:
    """So that `jax.tree.map` takes it for the dictionary that it stands for."""
    import jax

    jax.tree_util.register_pytree_node(
        Deferred, lambda draws: ([dict(draws)], None), lambda _, children: children[0]
    )
