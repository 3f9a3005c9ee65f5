"""A `Problem` as the scalar function that the check takes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pullback.train.model import Model
from pullback.train.problem import Params

_EXAMPLES = 8


def scalar_loss(model: Model, params: Any = None) -> tuple[Callable[[Params], jax.Array], Params]:
    """The mean training loss of a few examples under one key, and the tensors to check it at."""
    data = model.problem.splits["train"]
    chosen = np.linspace(0, len(data) - 1, min(_EXAMPLES, len(data))).astype(int)
    tensors = model.tensors | ({} if params is None else model.params.tensors(params))
    checked = {name: tensors.pop(name) for name in model.differentiable()}
    return model.mean_loss(data.load(chosen, None), tensors, len(chosen)), checked
