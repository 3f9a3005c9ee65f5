"""Diagnostics in plain words: what is wrong with a run, and what to try."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from pullback.bayes.posterior import causes, diagnostics
from pullback.bayes.posterior.nuts_run import NutsRun
from pullback.bayes.posterior.scalars import Scalars
from pullback.bayes.sampler_settings import MAX_DENSE_SIZE, MAX_DEPTH

MAX_R_HAT, FEW_SCALARS = 1.01, 100
MIN_ESS_PER_CHAIN = 100
MIN_E_BFMI = 0.3
MAX_SATURATED = 0.01

# Ranking every scalar's draws can take longer than drawing them, so only this many are examined.
REVIEWED, ANNOUNCED = 500, 8
CELLS = 1 << 21  # draws times scalars, among which a cause is looked for


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def announce(run: NutsRun) -> None:
    """Issue the warnings of a quick review, as coming from the caller of `sample` or `fit`."""
    for text in review(run, ANNOUNCED):
        warnings.warn(text, SamplingWarning, stacklevel=3)


def review(run: NutsRun, examined: int = REVIEWED) -> list[str]:
    """Every warning, from the transitions and from the `examined` scalars that mix worst.

    Where a cause is found, it takes the place of the advice that would only treat its symptoms.
    """
    symptoms, cause = _on_mixing(run, examined)
    if run.clues.flat and (symptoms or _is_saturated(run)):
        cause = _flat(run)
    return [*_on_transitions(run, cause is None), *([cause] if cause else symptoms)]


def suspects(run: NutsRun) -> tuple[Scalars, np.ndarray]:
    """The scalars that are not computed from others, and the numbers of some, small sites first."""
    own = {name: draws for name, draws in run.draws.items() if name not in run.clues.derived}
    own = dict(sorted((own or run.draws).items(), key=lambda item: item[1].size))
    scalars = Scalars(own, run.labels)
    return scalars, np.arange(min(len(scalars), REVIEWED, max(2, CELLS // math.prod(run.shape))))


def _is_saturated(run: NutsRun) -> bool:
    return bool(run.stats["saturated"].mean() > MAX_SATURATED)


def _on_transitions(run: NutsRun, unexplained: bool) -> Iterator[str]:
    settings, total = run.settings, run.stats["steps"].size
    if run.interrupted:
        chains, draws = run.shape
        yield (
            f"Sampling was interrupted: {chains} of {settings.chains} chains have {draws:,} of "
            f"{settings.draws:,} draws each."
        )
    if run.divergences:
        yield f"{run.divergences:,} of {total:,} transitions diverged" + _on_divergences(run)
    if unexplained and _is_saturated(run):
        deeper = min(settings.max_depth + 2, MAX_DEPTH)
        remedies = [f"max_depth={deeper}"] if deeper > settings.max_depth else []
        remedies.append("a longer warm-up")
        if settings.metric != "dense" and 1 < run.clues.size <= MAX_DENSE_SIZE:
            remedies.append('metric="dense" for correlated parameters')
        yield (
            f"{int(run.stats['saturated'].sum()):,} of {total:,} trajectories were cut short at "
            f"the depth limit, which wastes time. Try {_either(remedies)}."
        )
    if unexplained and (run.e_bfmi < MIN_E_BFMI).any():
        yield (
            f"E-BFMI is {np.nanmin(run.e_bfmi):.2f}, under {MIN_E_BFMI}: the chains move slowly "
            "between the centre and the tails. Try "
            f"{_either([*_for_funnels(run), 'priors with lighter tails'])}."
        )


def _on_divergences(run: NutsRun) -> str:
    if run.clues.wall:
        return (
            f", by stepping to where the density is zero. {run.clues.wall} Smaller steps do not "
            "help: give the parameters a support that keeps them inside that bound."
        )
    scalars, numbers = suspects(run)
    found = causes.gatherings(scalars, numbers, run.per_draw("diverging"))[:2]
    labels = scalars.labels(each.number for each in found)
    places = [
        f"{label} is {'under' if each.low else 'over'} {each.value:.3g} "
        f"({max(each.share, 0.01):.0%} of the draws)"
        for label, each in zip(labels, found, strict=True)
    ]
    where = f" Half are where {', and half where '.join(places)}; plot_pairs() shows them."
    remedies = _for_funnels(run)
    remedies += [f"target_accept={t}" for t in (0.95, 0.99) if t > run.settings.target_accept][:1]
    remedies.append(
        f"a prior that keeps {labels[0]} away from there" if found else "tighter priors"
    )
    return (
        ", so the sampler may have missed part of the posterior."
        f"{where if found else ''} Try {_either(remedies)}."
    )


def _for_funnels(run: NutsRun) -> list[str]:
    """Only where some site has an unknown scale, and the sampler was kept from mending that."""
    settings, sites = run.settings, ", ".join(map(str, run.clues.effects[:3]))
    needed = [] if settings.reparameterize else ["reparameterize=True"]
    if settings.engine != "native":
        needed.append('engine="native"')
    if not needed or not sites:
        return []
    return [f"{' with '.join(needed)}, which adapts {sites} to the unknown scale"]


def _either(remedies: Sequence[str]) -> str:
    return ", ".join(remedies[:-1]) + ", or " + remedies[-1] if remedies[1:] else remedies[0]


def _flat(run: NutsRun) -> str:
    return (
        f"The density is flat in {', '.join(map(str, run.clues.flat[:5]))}: at the draws, neither "
        "a prior nor the data depend on some entries, so the chains wander and the posterior is "
        "improper. Give them a proper prior, or take them out of the model."
    )


def _on_mixing(run: NutsRun, examined: int) -> tuple[list[str], str | None]:
    """The symptoms, and their cause if the draws show it."""
    chains, draws = run.shape
    if draws < diagnostics.MIN_DRAWS:
        return ["There are too few draws to tell whether the chains agree. Take more draws."], None
    scalars = Scalars(run.draws, run.labels)
    numbers = scalars.least_mixed(examined)
    if not len(numbers):
        return [], None
    table = dict(
        zip(diagnostics.COLUMNS, diagnostics.describe(scalars.take(numbers)).T, strict=True)
    )

    def label(row: np.integer) -> str:
        return scalars.labels([numbers[row]])[0]

    symptoms, unmixed = [], ""
    if not np.isfinite(table["mean"]).all():
        symptoms.append(
            f"Some draws of {label(np.isfinite(table['mean']).argmin())} are not finite. Check "
            "how the site is computed, and that its posterior is proper."
        )
    # The worst of many well-mixed scalars is high by chance, and grows as the log of their number.
    limit = 1 + (MAX_R_HAT - 1) * max(1.0, math.log(len(scalars), FEW_SCALARS))
    if (table["r_hat"] > limit).any():
        worst = np.nanargmax(table["r_hat"])
        unmixed = f"The chains disagree: R-hat is {table['r_hat'][worst]:.3f} for {label(worst)}"
        symptoms.append(f"{unmixed}, over {limit:.4g}. Try more warm-up and draws.")
    ess = np.fmin(table["ess_bulk"], table["ess_tail"])
    if (ess < MIN_ESS_PER_CHAIN * chains).any():
        worst = np.nanargmin(ess)
        rough = f"The draws of {label(worst)} are worth only {ess[worst]:.0f} independent ones"
        unmixed = unmixed or rough
        symptoms.append(
            f"{rough}, under {MIN_ESS_PER_CHAIN} a chain, so its mean and quantiles are rough. "
            "Take more draws."
        )
    # A short run has few effective draws for no deeper reason.
    stuck = unmixed and draws >= MIN_ESS_PER_CHAIN and np.fmin.reduce(ess) < chains * draws / 10
    if stuck and not run.clues.flat and (cause := _modes(run) or _trade_off(run)):
        return symptoms, f"{unmixed}. {cause}"
    return symptoms, None


def _slowest(run: NutsRun) -> tuple[Scalars, np.ndarray, np.ndarray]:
    """The suspects and their draws, from the worst mixed on."""
    scalars, numbers = suspects(run)
    draws = scalars.take(numbers)
    order = np.argsort(-np.nan_to_num(diagnostics.plain_r_hat(draws)))
    return scalars, numbers[order], draws[order]


def _modes(run: NutsRun) -> str | None:
    scalars, numbers, draws = _slowest(run)
    if not (groups := causes.modes(draws[0])):
        return None
    places = "; ".join(
        f"chain{'s' if len(group) > 1 else ''} {', '.join(map(str, group))} near "
        f"{draws[0, group].mean():.3g}"
        for group in groups[:4]
    )
    heights = run.stats["log_density"]
    gap = np.ptp([heights[group].mean() for group in groups])
    advice = (
        "The modes are equally high, as when labels or signs can be swapped: order those "
        "parameters, or make one positive."
        if gap < max(1.0, heights.std(axis=1).mean() / 2)
        else f"Their log densities differ by {gap:.3g}, and chain "
        f"{heights.mean(axis=1).argmax()} is highest. If the others are spurious, rule them out "
        "with a prior."
    )
    return (
        f"They are in different modes of {scalars.labels(numbers[:1])[0]} ({places}), which more "
        f"draws will not weigh rightly. {advice}"
    )


def _trade_off(run: NutsRun) -> str | None:
    scalars, numbers, draws = _slowest(run)
    labels, others = scalars.labels(numbers), [draws]
    for name, array in run.draws.items():
        own = labels[0].startswith(f"{name}[")
        if array[0, 0].size > 2 and name not in run.clues.derived and not own:
            labels.append(f"the mean of {name}")
            others.append(array.reshape(1, *run.shape, -1).mean(axis=3))
    if not (found := causes.partner(draws[0], np.concatenate(others))):
        return None
    return (
        f"{labels[0]} and {labels[found[0]]} only trade off against each other (correlation "
        f"{found[1]:.4g}), so the data fix a combination of them and not each. Remove or fix one, "
        "or give one a tighter prior."
    )
