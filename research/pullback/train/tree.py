"""Any pytree as tensors by name, which is how they are frozen, trained and stored."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from pullback.jaxprs.modules import settings_in

STATE = "state:"
"""The prefix, among a checkpoint's weights, of tensors that are state and not parameters."""


class Structure:
    """What a pytree is apart from its tensors.

    A tensor is named for its path, as in `layers.0.kernel`, and a random key counts as its bits.
    Leaves that are no arrays or `numbers`, such as functions, stay here as they are, and so do a
    module's settings.
    """

    def __init__(self, tree: Any, prefix: str = "", numbers: tuple[type, ...] = (float,)) -> None:
        leaves, treedef = jax.tree.flatten_with_path(tree)
        self._treedef: Any = treedef
        self._places: dict[str, int] = {}
        self._static: dict[int, Any] = {}
        self._key_kinds: dict[str, Any] = {}
        self._settings: dict[str, int] = {}
        for place, is_setting in enumerate(settings_in(tree)):
            path, leaf = leaves[place]
            name = prefix + (jax.tree_util.keystr(path, simple=True, separator=".") or "value")
            name = f"{name}#{place}" if name in self._places else name
            if is_setting or not isinstance(leaf, (jax.Array, np.ndarray, np.generic, *numbers)):
                self._static[place] = leaf
                self._settings |= {name: place} if is_setting else {}
                continue
            self._places[name] = place
            if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
                leaf.dtype, jax.dtypes.prng_key
            ):
                self._key_kinds[name] = jax.random.key_impl(leaf)

    def take_for_tensors(self, names: Iterable[str]) -> list[str]:
        """Those of these names that were settings, which a stored run may have trained."""
        taken = {name: self._settings.pop(name) for name in names if name in self._settings}
        self._places = dict(sorted((self._places | taken).items(), key=lambda item: item[1]))
        return list(taken)

    @property
    def names(self) -> list[str]:
        return list(self._places)

    @property
    def keys(self) -> list[str]:
        """The names of the typed random keys."""
        return list(self._key_kinds)

    def tensors(self, tree: Any, names: Iterable[str] | None = None) -> dict[str, Any]:
        """The tensors of a tree of this structure, or those with these `names`."""
        leaves = self._treedef.flatten_up_to(tree)
        found = {name: leaves[self._places[name]] for name in names or self._places}
        return {k: jax.random.key_data(v) if k in self._key_kinds else v for k, v in found.items()}

    def partial_tree(self, tensors: Mapping[str, Any]) -> Any:
        """The tree with None for every leaf but `tensors`."""
        leaves = {self._places[name]: value for name, value in tensors.items()}
        return self._treedef.unflatten(map(leaves.get, range(self._treedef.num_leaves)))

    def tree(self, tensors: Mapping[str, Any]) -> Any:
        leaves = self._static | {at: tensors[name] for name, at in self._places.items()}
        for name, kind in self._key_kinds.items():
            leaves[self._places[name]] = jax.random.wrap_key_data(tensors[name], impl=kind)
        return self._treedef.unflatten(leaves[at] for at in range(len(leaves)))

    def outline(self) -> Any:
        """JSON for `from_outline`, or None unless the tree is dicts, lists, tuples and arrays."""

        def describe(node: Any) -> Any:
            if type(node) is dict and all(type(key) in (str, int) for key in node):
                return ["dict", [["tuple", [["is", k], describe(v)]] for k, v in node.items()]]
            if type(node) in (list, tuple):
                return [type(node).__name__, [describe(each) for each in node]]
            if node is None or type(node) is str:
                return ["tensor", node] if node else ["is", None]
            raise TypeError

        try:
            plain = not self._static and not self._key_kinds
            return describe(self._treedef.unflatten(self._places)) if plain else None
        except Exception:  # a node of a user's class may also refuse names for leaves
            return None


_CONTAINERS: dict[str, Callable[[Any], Any]] = {"dict": dict, "list": list, "tuple": tuple}


def from_outline(outline: Any, tensors: Mapping[str, Any]) -> Any:
    kind, content = outline
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](from_outline(each, tensors) for each in content)
    return tensors[content] if kind == "tensor" else content
