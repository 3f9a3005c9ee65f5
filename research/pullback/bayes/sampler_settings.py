"""The sampler's settings: the keywords of `sample` and `fit`, and a config's [sampler] table."""

import numbers
from typing import Literal, Self

from pydantic import Field, model_validator

from pullback.errors import InputError
from pullback.settings import Section

MetricKind = Literal["auto", "diagonal", "low_rank", "dense"]
Engine = Literal["native", "xla"]

MANY_LEVELS = 500
MAX_DEPTH = 20
MAX_DENSE_SIZE = 2000
BUDGET = 20  # times the draws that an `ess` would need if they were independent, or `draws` if more
MAY_GROW = ("draws", "ess", "max_draws", "threads")  # the settings that change no draw


class SamplerSettings(Section):
    """`draws` are kept per chain, one in every `thin` transitions."""

    chains: int = Field(4, ge=1, le=1024)
    warmup: int = Field(1000, ge=0, le=10**8)
    draws: int = Field(1000, ge=1, le=10**8)
    ess: int | None = Field(None, ge=1, le=10**8)
    max_draws: int | None = Field(None, ge=1, le=10**8)
    thin: int = Field(1, ge=1, le=10**6)
    target_accept: float = Field(0.8, gt=0, lt=1)
    max_depth: int = Field(10, ge=1, le=MAX_DEPTH)
    metric: MetricKind = "auto"
    reparameterize: bool = True
    engine: Engine = "native"
    threads: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _engine_has_metric(self) -> Self:
        if self.engine == "xla" and self.metric == "low_rank":
            raise ValueError("the xla engine has no low-rank metric; choose diagonal or dense")
        return self

    @model_validator(mode="after")
    def _budget_fits(self) -> Self:
        if self.ess and self.engine == "xla":
            raise ValueError("ess needs the native engine")
        if self.max_draws and not self.ess:
            raise ValueError("max_draws is the budget for an ess, so give one or set draws")
        if self.max_draws and self.max_draws < self.draws:
            raise ValueError(f"max_draws is less than the {self.draws:,} draws that are made first")
        return self

    @property
    def most_draws(self) -> int:
        """That a chain may keep."""
        if not self.ess:
            return self.draws
        return self.max_draws or min(10**8, BUDGET * max(self.draws, self.ess // self.chains))


class FitSettings(SamplerSettings):
    """Mixed models with few groups have funnels, which take smaller steps."""

    target_accept: float = Field(0.9, gt=0, lt=1)

    def for_groups(self, fewest_levels: int) -> Self:
        """With many levels in every grouping, the default is that of `sample`."""
        if fewest_levels < MANY_LEVELS or "target_accept" in self.model_fields_set:
            return self
        return self.model_copy(update={"target_accept": SamplerSettings().target_accept})


def check_seed(seed: object) -> None:
    check_count("seed", seed, 0)


def check_count(name: str, count: object, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {repr(count)[:60]}.")
