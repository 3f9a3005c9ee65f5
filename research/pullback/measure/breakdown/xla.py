"""The baseline: NumPyro's own potential, differentiated and compiled by XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_value
from numpyro.infer.util import initialize_model

from pullback.agreement import Evaluation, Tensors
from pullback.bayes.model.density import Density
from pullback.bayes.model.fallback import differentiated_by_jax
from pullback.errors import first_line
from pullback.measure.timer import timed


class XlaGradient:
    """On the CPU, at the given points. Make and use it under `in_precision`.

    Where NumPyro cannot give the density, the traced model stands in, and `notes` says why.
    """

    def __init__(self, density: Density, points: np.ndarray) -> None:
        self._sites = density.sites
        self.notes: list[str] = []
        stacked = density.source.traced.split(points)
        self._stacked = jax.device_put(stacked)
        self._points = [
            jax.device_put({name: rows[i] for name, rows in stacked.items()})
            for i in range(len(points))
        ]
        potential, self.initialize_seconds = timed(lambda: self._potential(density, points[0]))
        self._value_and_grad = jax.value_and_grad(potential)
        self._once, self._loop = jax.jit(self._value_and_grad), jax.jit(self._repeat)
        with differentiated_by_jax():
            self.compile_seconds = timed(lambda: self.per_call(1))[1]

    def _potential(self, density: Density, x: np.ndarray) -> Callable[[Tensors], Any]:
        cause = "its potential energy for this model is another function"
        if density.source.summed:
            cause = "it needs funsor to sum out discrete sites"
        elif density.source.precision.matters_to(density.source.joint):
            cause = "in float64 it would compute another model than your script does"
        elif density.is_numpyros_potential:
            start = density.constrain(x[None], list(self._sites))
            try:
                info = initialize_model(
                    jax.random.key(0),
                    density.model,
                    init_strategy=init_to_value(values={n: row[0] for n, row in start.items()}),
                    model_args=density.args,
                    model_kwargs=density.kwargs,
                    validate_grad=False,
                )
                return info.potential_fn  # type: ignore[no-any-return]
            except Exception as error:  # the model's own code runs, on other kinds of array
                cause = f"it fails with {type(error).__name__}: {first_line(error)}"
        self.notes.append(f"XLA runs the model as Pullback traced it, and not NumPyro's: {cause}.")
        by_jax = density.by_jax(x)
        return lambda point: -by_jax(jnp.concatenate([jnp.ravel(point[n]) for n in self._sites]))

    def _repeat(self, stacked: dict[str, jax.Array], count: jax.Array) -> Any:
        """The point changes and every result is added up, so that XLA can hoist or drop nothing."""

        def step(i: jax.Array, totals: Any) -> Any:
            point = {name: rows[i % len(rows)] for name, rows in stacked.items()}
            return jax.tree.map(jnp.add, totals, self._value_and_grad(point))

        zeros = {name: jnp.zeros(shape) for name, shape in self._sites.items()}
        return jax.lax.fori_loop(0, count, step, (0.0, zeros))

    def in_loop(self, count: int) -> None:
        jax.block_until_ready(self._loop(self._stacked, count))

    def per_call(self, count: int) -> None:
        for i in range(count):
            jax.block_until_ready(self._once(self._points[i % len(self._points)]))

    def evaluate(self, point: Tensors) -> Evaluation:
        """The log density and its gradient."""
        value, gradient = self._once(jax.device_put(point))
        return -float(value), {name: -np.asarray(g) for name, g in gradient.items()}
