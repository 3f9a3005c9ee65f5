"""Independent draws from a formula's priors, as a posterior that has seen no response."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.method import Method
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.streams import stream
from pullback.errors import InputError

if TYPE_CHECKING:
    from pullback.regression.build import Specification

FEWEST_DRAWS, MOST_DRAWS, MOST_CELLS = 2000, 100_000, 1 << 24


@dataclass(kw_only=True, eq=False)
class PriorDraws(Method):
    """The draws are exact, so there is no sampler to report on."""

    name = "sample_prior"
    title = "Prior"

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "These are draws from the priors, which have not been fitted to the data. Fit without "
            'sample_prior="only" to check or cross-validate the model.'
        )

    refit = description = refuse
    log_weights = property(refuse)

    def fields(self) -> dict[str, str]:
        return {"Draws": f"{np.prod(self.shape):,}, from the priors alone"}


def from_prior(spec: Specification, shape: tuple[int, int], seed: int) -> Posterior:
    """Draws of the model's sites, in so many chains of such a length."""
    from pullback.bayes.predictive.simulate import Simulator

    model = spec.density.source
    simulate = Simulator(model.joint, model.names("latent"), model.names("deterministic"))
    drawn = simulate({}, shape[0] * shape[1], stream("prior", seed))
    draws = {name: np.array(v).reshape(*shape, *v.shape[1:]) for name, v in drawn.items()}
    method = PriorDraws(stats={"log_density": np.full(shape, np.nan)}, seed=seed)
    return Posterior.of(spec.density, draws, method)


def under_two_defaults(spec: Specification, seed: int) -> tuple[Draws, Draws]:
    """The parameters' prior draws, and what the same random numbers give under wider defaults."""
    shape = 1, int(np.clip(MOST_CELLS // spec.density.size, FEWEST_DRAWS, MOST_DRAWS))
    both = spec, spec.widened(dict.fromkeys(spec.layout.priors, 2))
    one, other = (own.in_user_units(from_prior(own, shape, seed).draws) for own in both)
    return one, other
