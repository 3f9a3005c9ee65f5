"""Diagnostics in plain words: what is wrong with a run, and what to try."""

import math
import warnings
from collections.abc import Iterator

import numpy as np

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.nuts_run import NutsRun
from pullback.bayes.posterior.scalars import Scalars

MAX_R_HAT, FEW_SCALARS = 1.01, 100
MIN_ESS_PER_CHAIN = 100
MIN_E_BFMI = 0.3
MAX_SATURATED = 0.01

# Ranking every scalar's draws can take longer than drawing them, so only this many are examined.
REVIEWED, ANNOUNCED = 500, 8


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def announce(run: NutsRun) -> None:
    """Issue the warnings of a quick review, as coming from the caller of `sample` or `fit`."""
    for text in review(run, ANNOUNCED):
        warnings.warn(text, SamplingWarning, stacklevel=3)


def review(run: NutsRun, examined: int = REVIEWED) -> list[str]:
    """Every warning, from the transitions and from the `examined` scalars that mix worst."""
    return [*_on_transitions(run), *_on_mixing(run, examined)]


def _on_transitions(run: NutsRun) -> Iterator[str]:
    settings, total = run.settings, run.stats["steps"].size
    if run.interrupted:
        chains, draws = run.shape
        yield (
            f"Sampling was interrupted: {chains} of {settings.chains} chains have {draws:,} of "
            f"{settings.draws:,} draws each."
        )
    if run.divergences:
        higher = next((t for t in (0.95, 0.99) if t > settings.target_accept), None)
        yield (
            f"{run.divergences:,} of {total:,} transitions diverged, so the sampler may "
            "have missed part of the posterior. Try "
            + (f"target_accept={higher}, " if higher else "")
            + "tighter priors on scales, or non-centred group effects."
        )
    saturated = int(run.stats["saturated"].sum())
    if saturated > MAX_SATURATED * total:
        other = ', or metric="dense" for correlated parameters' * (settings.metric != "dense")
        yield (
            f"{saturated:,} of {total:,} trajectories were cut short at the depth limit, which "
            f"wastes time. Try max_depth={settings.max_depth + 2}, a longer warm-up{other}."
        )
    if (run.e_bfmi < MIN_E_BFMI).any():
        yield (
            f"E-BFMI is {np.nanmin(run.e_bfmi):.2f}, under {MIN_E_BFMI}: the chains move "
            "slowly between the centre and the tails. Try non-centred group effects, or priors "
            "with lighter tails."
        )


def _on_mixing(run: NutsRun, examined: int) -> Iterator[str]:
    chains, draws = run.shape
    if draws < diagnostics.MIN_DRAWS:
        yield "There are too few draws to tell whether the chains agree. Take more draws."
        return
    scalars = Scalars(run.draws, run.labels)
    numbers = scalars.least_mixed(examined)
    if not len(numbers):
        return
    table = dict(
        zip(diagnostics.COLUMNS, diagnostics.describe(scalars.take(numbers)).T, strict=True)
    )

    def label(row: np.integer) -> str:
        return scalars.labels([numbers[row]])[0]

    if not np.isfinite(table["mean"]).all():
        yield (
            f"Some draws of {label(np.isfinite(table['mean']).argmin())} are not finite. Check "
            "how the site is computed, and that its posterior is proper."
        )
    # The worst of many well-mixed scalars is high by chance, and grows as the log of their number.
    limit = 1 + (MAX_R_HAT - 1) * max(1.0, math.log(len(scalars), FEW_SCALARS))
    if (table["r_hat"] > limit).any():
        worst = np.nanargmax(table["r_hat"])
        yield (
            f"The chains disagree: R-hat is {table['r_hat'][worst]:.3f} for {label(worst)}, over "
            f"{limit:.4g}. Try more warm-up and draws. If it stays high, look in the trace plot "
            "for several modes, or for parameters that the data cannot tell apart."
        )
    ess = np.fmin(table["ess_bulk"], table["ess_tail"])
    if (ess < MIN_ESS_PER_CHAIN * chains).any():
        worst = np.nanargmin(ess)
        yield (
            f"The draws of {label(worst)} are worth only {ess[worst]:.0f} independent ones, under "
            f"{MIN_ESS_PER_CHAIN} a chain, so its mean and quantiles are rough. Take more draws."
        )
