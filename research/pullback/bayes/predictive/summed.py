"""Each observation's log likelihood given the others, with the discrete latent sites summed out.

Taken at draws of those sites instead, it would flatter LOO: a row is never seen in a component
that it does not belong to, so the chance of belonging drops out. If Z is the sum over the sites and
observation i's density p becomes p + exp(f), then

    d log Z / df = exp(f) Z(without i) / Z = exp(f) / p(y_i | the other data, the parameters)

for a floor f far below every log p. So one gradient gives all observations, in a chain as well.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from pullback.bayes.model.density import Density
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.handlers import Site
from pullback.bayes.predictive.conditioned import Conditioned
from pullback.ir.passes import Passes

FLOOR = -500.0
_FLOOR_SITE = "_pullback_floor"


class _Floored(Messenger):
    """Makes a site a factor of its terms, each with its floor added."""

    def __init__(self, name: str, floor: Any) -> None:
        super().__init__()
        self._name, self._floor = name, floor

    def process_message(self, message: Site) -> None:
        if message["type"] == "sample" and message["name"] == self._name:
            term = message["fn"].log_prob(jnp.asarray(message["value"]))
            term = term if message["scale"] is None else message["scale"] * term
            unit = dist.Unit(jnp.logaddexp(term, self._floor))
            message.update(fn=unit, value=jnp.empty(unit.shape()), scale=None)


class SummedTerms:
    """Of one observed site. Call it with the model's unconstrained points as rows."""

    def __init__(self, model: Conditioned, name: str) -> None:
        shape = model.sites[name].batch_shape

        def floored() -> None:
            flat = dist.ImproperUniform(dist.constraints.real, (), shape)
            with _Floored(name, numpyro.sample(_FLOOR_SITE, flat)):
                model.model()

        self._count = math.prod(shape)
        self._density = Density(TracedModel(floored, (), {}), Passes())

    def __call__(self, xs: np.ndarray, elements: np.ndarray) -> np.ndarray:
        run, point = self._density.native(gradients=len(xs)).run, np.full(self._density.size, FLOOR)
        slopes = np.empty((len(xs), len(elements)))
        for row, x in enumerate(xs):
            point[self._count :] = x
            slopes[row] = run(point)[1][elements]
        with np.errstate(divide="ignore"):
            return FLOOR - np.log(slopes)
