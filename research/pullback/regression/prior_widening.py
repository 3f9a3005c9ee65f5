"""Tests the default priors after sampling, and widens those that overrule the data.

Raising a prior p to a power moves a mean at the rate cov(parameter, log p), so the draws tell how
hard each default pulls. They cannot tell why: the data may point beyond it, or have no bound at
all, as under separation. Short runs under far wider priors do, since only an estimate that the data
identify then stays put. The defaults are found by the sites' tags, whatever term they belong to.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import FitSettings
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.regression.build import Specification
from pullback.regression.prior_text import ARGUMENTS
from pullback.regression.priors import KINDS, LINE, Prior

MAX_PULL = 0.25  # posterior standard deviations by which a default may move an estimate
MAX_SHARE = 0.2  # of the posterior's precision that may come from it
TRIAL_WIDTHS = (30.0, 1000.0)  # times the default's, in the short runs
MARGIN = 4.0  # a widened prior's scale, over the draws' distance from its centre
FILLED = 0.3  # of a prior's scale: draws that spread so widely are bounded by nothing else
DRAGGED = 2.0  # default scales: draws that spread so widely beside an unbounded one go with it
FAR, NEAR = 2.5, 1.5  # prior scales from its centre to a shape, before and after widening
ROUNDS, LEAST_DRAWS, LISTED = 3, 100, 6
TRIAL = {"chains": 4, "warmup": 200, "draws": 100, "max_depth": 8}

# The log density, up to a constant, at z scales from the centre. Other kinds have no width.
_LOG_DENSITIES: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "normal": lambda z, df: -(z**2) / 2,
    "half_normal": lambda z, df: -(z**2) / 2,
    "lognormal": lambda z, df: -(z**2) / 2,
    "student_t": lambda z, df: -(df + 1) / 2 * np.log1p(z**2 / df),
    "exponential": lambda z, df: -z,
}


@dataclass(frozen=True)
class Default:
    """A default prior, and the draws under it as (chains, draws, elements).

    `z` is their distance from the prior's centre, in units of its scale.
    """

    prior: Prior
    z: np.ndarray

    @classmethod
    def of(cls, prior: Prior, draws: np.ndarray) -> "Default":
        own = dict(zip(ARGUMENTS[prior.kind], prior.arguments, strict=True))
        values = np.log(draws) if prior.kind == "lognormal" else draws
        return cls(prior, (values - own.get("loc", 0)) * own.get("rate", 1) / own.get("scale", 1))

    @property
    def is_location(self) -> bool:
        return KINDS[self.prior.kind].support == LINE == self.prior.bounds

    @property
    def spread(self) -> float:
        return float(self.z.std(axis=(0, 1)).max())

    @property
    def distance(self) -> float:
        return float(np.sqrt(np.mean(self.z**2, axis=(0, 1))).max())

    @property
    def is_far_shape(self) -> bool:
        """Whether it holds a shape or precision far out in its tail, and so inflates the noise.

        The likelihood may level off there, so the prior can only be widened a little.
        """
        if self.prior.kind != "lognormal" or self.distance < FAR:
            return False
        return bool(abs(_pull(*self._with_log_prior())).max() > MAX_PULL)

    def _with_log_prior(self) -> tuple[np.ndarray, np.ndarray]:
        z = self.z.reshape(-1, self.z.shape[-1])
        return z, _LOG_DENSITIES[self.prior.kind](z, self.prior.arguments[0]).sum(axis=1)

    @property
    def pulls(self) -> bool:
        """Whether the estimate or its uncertainty would be another under a wider prior."""
        z, log_prior = self._with_log_prior()
        if self.is_location:
            return abs(_pull(z, log_prior)).max() > MAX_PULL or self.spread**2 > MAX_SHARE
        if self.prior.kind == "lognormal":  # The likelihood of a shape or precision may level off.
            return abs(_pull(z, log_prior)).max() > MAX_PULL and self.spread < FILLED
        # A standard deviation is judged by its logarithm, whose posterior is less skewed. One that
        # rests on a few groups always owes its upper tail to the prior, and that is no conflict.
        logs = np.log(np.maximum(z, np.finfo(float).tiny))
        return bool(-_pull(logs, log_prior + logs.sum(axis=1)).min() > MAX_PULL)

    @property
    def is_unbounded(self) -> bool:
        """Whether the draws fill the prior, or the chains have each wandered off on their own."""
        between, within = self.z.mean(axis=1).var(axis=0), self.z.var(axis=1).mean(axis=0)
        return self.spread > FILLED or bool(np.any(between > within))


def with_defaults_tested(
    spec: Specification,
    first: Posterior,
    settings: FitSettings,
    seed: int,
    progress: bool,
    checkpoint: str | os.PathLike[str] | None,
) -> tuple[Specification, Posterior]:
    """The model and its posterior, or else those under wider defaults. Notes say what was found."""
    if first.interrupted or np.prod(first.shape) < LEAST_DRAWS:
        return spec, first
    began, before = time.perf_counter(), defaults(spec, first)
    pulling, unbounded = {name for name, own in before.items() if own.pulls}, set[str]()
    short = FitSettings(**TRIAL, threads=settings.threads, reparameterize=settings.reparameterize)

    def trial(factors: dict[str, float]) -> dict[str, Default]:
        wide = spec.widened(factors)
        run = run_sampler(wide.density, short, seed, init=wide.start, progress=False)
        if run.interrupted:
            raise KeyboardInterrupt
        return defaults(wide, run)

    result = spec, first
    shapes = {name: own.distance / NEAR for name, own in before.items() if own.is_far_shape}
    try:
        for number in range(ROUNDS):
            needed = _needed(before, pulling, unbounded, trial)
            if not (factors := shapes | needed):
                break
            wider = spec.widened(factors)
            wider.notes.append(
                f"The default priors of {_listed(factors, spec)} held back estimates that the "
                "data identify, so they were widened and the model was fitted again."
            )
            if progress:
                notify(f"Fitting again, with wider default priors for {_listed(factors, spec)}.")
            # By its factors, which more draws of the first run may change.
            name = f"widened-{number}-{zlib.crc32(repr(sorted(factors.items())).encode()):08x}"
            kept = Path(checkpoint, name) if checkpoint else None
            again = run_sampler(wider.density, settings, seed, None, wider.start, progress, kept)
            after = defaults(wider, again)
            if not (followed := {n for n in needed if after[n].distance > 2.5 / MARGIN}):
                result = wider, again
                break
            unbounded |= followed
    except (KeyboardInterrupt, InputError) as stop:
        first.method.interrupted = isinstance(stop, KeyboardInterrupt)
        first.method.warnings.append(
            f"The default priors of {_listed({*pulling, *shapes}, spec)} pull their estimates, "
            "and the run under wider ones did not finish. Give priors of your own."
        )
        return spec, first
    result[1].seconds["total"] = first.seconds["total"] + time.perf_counter() - began
    if held := (pulling & unbounded) - set(shapes):
        result[0].notes.append(
            f"The data alone put no bound on {_listed(_slopes(held) or held, spec)}, as when a "
            "predictor separates the outcomes. The default priors set how far the estimates go."
        )
    return result


def defaults(spec: Specification, posterior: Posterior) -> dict[str, Default]:
    """By parameter, each default prior that has a width, with the draws of its site."""
    found = {}
    for site, info in spec.density.source.sites.items():
        priors: tuple[Prior, ...] = info.tag or ()
        for prior in {p.default_of: p for p in priors}.values():
            if prior.default_of and prior.kind in _LOG_DENSITIES:
                own = [k for k, other in enumerate(priors) if other.default_of == prior.default_of]
                draws = posterior.draws[site].reshape(*posterior.shape, -1)[..., own]
                found[prior.default_of] = Default.of(prior, draws)
    return found


def _needed(
    before: dict[str, Default],
    pulling: set[str],
    unbounded: set[str],
    trial: Callable[[dict[str, float]], dict[str, Default]],
) -> dict[str, float]:
    """The factor by which to widen each default. Those that must stay are added to `unbounded`.

    All coefficients are let go together, since the prior of one can hold another. An intercept that
    runs off with a separating coefficient gets another chance once that one is held again.
    """
    free = (pulling | {name for name, own in before.items() if own.is_location}) - unbounded
    for _ in range(ROUNDS + 1):
        if not pulling & free:
            break
        loose, under_default = _let_go(free, TRIAL_WIDTHS[0], trial)
        if loose and not (farther := _let_go(free, TRIAL_WIDTHS[1], trial))[0]:
            loose, under_default = farther
        pulled = {name for name, own in under_default.items() if own.pulls} - unbounded
        if loose:
            running = loose | {name for name in free if under_default[name].spread > DRAGGED}
            others_pull = bool(pulling & (free - running))
            unbounded |= _slopes(loose) if others_pull and _slopes(loose) else running
            free -= unbounded
        elif pulled <= free:
            return {name: MARGIN * under_default[name].distance for name in pulled}
        else:
            free |= pulled
    return {}


def _let_go(
    free: set[str], width: float, trial: Callable[[dict[str, float]], dict[str, Default]]
) -> tuple[set[str], dict[str, Default]]:
    """Those that fill a prior so much wider, and all the draws in the scales of their defaults."""
    wide = trial(dict.fromkeys(free, width))
    scaled = {n: Default(own.prior, own.z * (width if n in free else 1)) for n, own in wide.items()}
    return {name for name in free if wide[name].is_unbounded}, scaled


def _slopes(names: set[str]) -> set[str]:
    return {name for name in names if not name.endswith("Intercept")}


def _pull(values: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    """For each column, its covariance with the log prior over its standard deviation."""
    covariance = (log_prior - log_prior.mean()) @ (values - values.mean(axis=0)) / len(values)
    return covariance / np.maximum(values.std(axis=0), np.finfo(float).tiny)


def _listed(names: Iterable[str], spec: Specification) -> str:
    ordered = [name for name in spec.layout.priors if name in set(names)]
    rest = len(ordered) - LISTED
    return ", ".join(ordered[:LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
