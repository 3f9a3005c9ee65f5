"""What in a pytree of parameters is only a setting, by its library's convention."""

import sys
from typing import Any

import jax


def settings_in(tree: Any) -> list[bool]:
    """For each leaf, whether it is a Python float in an Equinox module, such as a dropout rate."""
    kind = getattr(sys.modules.get("equinox"), "Module", ())
    parts = jax.tree.leaves(tree, lambda part: isinstance(part, kind))
    return [
        isinstance(part, kind) and type(leaf) is float
        for part in parts
        for leaf in jax.tree.leaves(part)
    ]
