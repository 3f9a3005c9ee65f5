"""The record that an inference method leaves beside its draws."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import TypeAdapter

import pullback
from pullback.bayes.posterior.draws import Draws, Labels, evenly
from pullback.errors import InputError

if TYPE_CHECKING:
    from pullback.bayes.model.density import Density

Purpose = Literal["fold", "row", "prior", "calibration"]

CALIBRATION_DRAWS = 99

_METHODS: dict[str, type[Method]] = {}


@dataclass(frozen=True)
class Refit:
    """A request to run a method again, on a `density` that differs a little from the first.

    The `purpose` says how little will do. A `fold` of K-fold needs as much as the first run, and
    one held-out `row` less. A weakened `prior` needs only rough medians, and `calibration` needs
    `CALIBRATION_DRAWS` nearly independent draws. `near` has pooled draws of the first run.
    """

    density: Density
    seed: int
    purpose: Purpose
    near: Draws | None = None

    def init(self, count: int) -> list[Draws] | None:
        """So many starts at the first run's draws, from which a refit finds the same mode."""
        if self.near is None:
            return None
        starts = evenly(self.near, count)
        return [
            {name: starts[name][k % len(starts[name])] for name in self.density.sites}
            for k in range(count)
        ]


@dataclass(kw_only=True, eq=False)
class Method(ABC):
    """How some draws were made. Its fields are saved with them, and are the posterior's attributes.

    `name` is that of the function which `pullback` exports for the method. `stats` holds arrays of
    shape (chains, draws): the unconstrained `log_density`, and `log_weight` if the draws come from
    another distribution than the posterior. `notes` say what was done and `warnings` what is wrong,
    and both are printed and listed by `check`. `derived` names the sites that follow from others.
    """

    name: ClassVar[str]
    title: ClassVar[str] = "Posterior"

    stats: dict[str, np.ndarray]
    seed: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)

    __pydantic_config__ = {"arbitrary_types_allowed": True, "ser_json_inf_nan": "strings"}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _METHODS[cls.name] = cls

    @abstractmethod
    def refit(self, request: Refit) -> Any:
        """The `Posterior` that this method gives for the request."""

    @abstractmethod
    def description(self) -> str:
        """A sentence for `check`, on what the method's own diagnostics looked at."""

    @abstractmethod
    def fields(self) -> dict[str, str]:
        """What is printed under the summary."""

    def facts(self) -> dict[str, Any]:
        """The numbers that describe the run, for `to_dict` and a run's results."""
        chains, draws = self.shape
        return {
            "method": self.name,
            "chains": chains,
            "draws": draws,
            "seconds": self.seconds.get("total"),
            "interrupted": self.interrupted,
        }

    def review(self, draws: Draws, labels: Labels, quick: bool) -> list[str]:
        """Every reason to distrust the draws. A `quick` review may examine only some of them."""
        return list(self.warnings)

    def to_json(self) -> dict[str, Any]:
        """Its fields, less `stats`."""
        text = TypeAdapter(type(self)).dump_json(self, exclude={"stats"})
        return dict(json.loads(text))

    def per_draw(self, name: str) -> np.ndarray:
        """A statistic of each kept draw."""
        return self.stats[name]

    @property
    def shape(self) -> tuple[int, int]:
        chains, draws = self.per_draw("log_density").shape
        return chains, draws

    @property
    def diverging(self) -> np.ndarray:
        """Whether each draw is to be marked in a plot."""
        return (
            self.per_draw("diverging") if "diverging" in self.stats else np.zeros(self.shape, bool)
        )

    @property
    def log_weights(self) -> np.ndarray:
        """For each pooled draw, the log of its posterior density over the method's, up to a sum."""
        return self.stats.get("log_weight", np.zeros(self.shape)).ravel()


def method_from_json(name: str, fields: dict[str, Any], stats: dict[str, np.ndarray]) -> Method:
    """The record of a stored posterior, whose method has this `name`."""
    if name not in _METHODS and name in pullback.__all__:
        getattr(pullback, name)  # which imports its module
    if name not in _METHODS:
        raise InputError(
            f"The draws were made by the method {name!r}, which is not defined. Import the module "
            "that defines it, or upgrade Pullback."
        )
    return TypeAdapter(_METHODS[name]).validate_python(fields | {"stats": stats})
