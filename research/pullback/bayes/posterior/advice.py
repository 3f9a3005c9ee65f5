"""What the draws of Markov chains show, in plain words: whether they mix, and if not, why."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pullback.bayes.posterior import diagnostics
from pullback.bayes.posterior.draws import Draws, Labels, Scalars
from pullback.bayes.posterior.method import Method

MAX_R_HAT, FEW_SCALARS = 1.01, 100
MIN_ESS_PER_CHAIN = 100
# Ranking every scalar's draws can take longer than drawing them, so only this many are examined.
REVIEWED, REVIEWED_QUICKLY = 500, 8
CELLS = 1 << 21  # draws times scalars, among which a cause is looked for

FALSE_BLAME = 0.01  # the chance to name any scalar that has nothing to do with the divergences
EPISODE = 5  # draws, within which divergences count as one
TAIL = 0.25  # of the draws, beyond the median divergence
MIN_CORRELATION = 0.98
SETTLED, APART = 1.2, 3.0  # a chain's own split R-hat; standard deviations between chains


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def suspects(draws: Draws, labels: Labels, method: Method) -> tuple[Scalars, np.ndarray]:
    """The scalars that are not computed from others, and the numbers of some, small sites first."""
    own = {name: values for name, values in draws.items() if name not in method.derived}
    scalars = Scalars(dict(sorted((own or draws).items(), key=lambda item: item[1].size)), labels)
    most = min(REVIEWED, max(2, CELLS // math.prod(method.shape)))
    return scalars, np.arange(min(len(scalars), most))


class Gathering(NamedTuple):
    """Half of the divergences lie beyond `value`, where only a `share` of the draws do."""

    number: int
    low: bool
    value: float
    share: float


def gatherings(scalars: Scalars, numbers: np.ndarray, diverging: np.ndarray) -> list[Gathering]:
    """The scalars in whose tails divergences gather, most clearly first."""
    if not len(numbers) or not diverging.any():
        return []
    draws = scalars.take(numbers)
    middle = np.median(draws[:, diverging], axis=1)[:, None, None]
    below, above = (side.mean(axis=(1, 2)) for side in (draws <= middle, draws >= middle))
    share = np.minimum(below, above)
    # A stuck chain diverges many times at one draw, which is one piece of evidence.
    times = np.flatnonzero(diverging)
    onsets = times[np.diff(times, prepend=-EPISODE) >= EPISODE]
    rows = draws.reshape(len(draws), -1)
    onsets = onsets[np.unique(rows[:, onsets], axis=1, return_index=True)[1]]
    ranks = np.array([np.sort(row).searchsorted(row[onsets]).mean() for row in rows])
    lead = np.where(below < above, 1, -1) * (0.5 - ranks / rows.shape[1])
    clear = lead * np.sqrt(12 * len(onsets)) > -ndtri(FALSE_BLAME / (2 * len(rows)))
    return [
        Gathering(numbers[i], below[i] < above[i], middle[i].item(), share[i])
        for i in np.argsort(share)
        if share[i] < TAIL and clear[i]
    ]


def r_hat_limit(scalars: int) -> float:
    """The worst of many well-mixed scalars is high by chance, by the log of their number."""
    return 1 + (MAX_R_HAT - 1) * max(1.0, math.log(max(scalars, 1), FEW_SCALARS))


def shortfall(draws: Draws, ess: int) -> tuple[float, str | None]:
    """`ess` over the least of any scalar, and what keeps the draws from sufficing, if anything."""
    if next(iter(draws.values())).shape[1] < diagnostics.MIN_DRAWS:
        return math.inf, "there are too few draws to judge"
    table = Scalars(draws).summary(0.9)
    least, limit = table[["ess_bulk", "ess_tail"]].min(axis=1), r_hat_limit(len(table))
    if least.min() < ess:
        return ess / least.min(), f"{least.idxmin()} has an ESS of {least.min():,.0f}"
    if (r_hat := table["r_hat"]).max() > limit:
        return 1.0, f"R-hat is {r_hat.max():.3f} for {r_hat.idxmax()}"
    return 1.0, None


def on_mixing(
    draws: Draws, labels: Labels, method: Method, examined: int
) -> tuple[list[str], str | None]:
    """The symptoms among the `examined` scalars that mix worst, and their cause if it shows."""
    chains, length = method.shape
    if length < diagnostics.MIN_DRAWS:
        return ["There are too few draws to tell whether the chains agree. Take more draws."], None
    scalars = Scalars(draws, labels)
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
    limit = r_hat_limit(len(scalars))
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
    stuck = unmixed and length >= MIN_ESS_PER_CHAIN and np.fmin.reduce(ess) < chains * length / 10
    cause = _cause(draws, labels, method) if stuck else None
    return symptoms, cause and f"{unmixed}. {cause}"


def _cause(draws: Draws, labels: Labels, method: Method) -> str | None:
    """Why the slowest of the suspects mixes badly."""
    scalars, numbers = suspects(draws, labels, method)
    values = scalars.take(numbers)
    order = np.argsort(-np.nan_to_num(diagnostics.plain_r_hat(values)))
    names, values = scalars.labels(numbers[order]), values[order]
    others = [values]
    for name, array in draws.items():
        own = names[0].startswith(f"{name}[")
        if array[0, 0].size > 2 and name not in method.derived and not own:
            names.append(f"the mean of {name}")
            others.append(array.reshape(1, *method.shape, -1).mean(axis=3))
    candidates = np.concatenate(others)
    found = _partner(values[0], candidates)
    # Chains that are slow to move along one ridge look as if they had settled apart.
    pooled = np.corrcoef(values[0].ravel(), candidates[found[0]].ravel())[0, 1] if found else 0
    on_one_ridge = found and pooled * np.sign(found[1]) > MIN_CORRELATION
    if not on_one_ridge and (groups := _modes(values[0])):
        return _on_modes(names[0], values[0], groups, method.per_draw("log_density"))
    if not found:
        return None
    return (
        f"{names[0]} and {names[found[0]]} only trade off against each other (correlation "
        f"{found[1]:.4g}), so the data fix a combination of them and not each. Remove or fix one, "
        "or give one a tighter prior."
    )


def _on_modes(name: str, chains: np.ndarray, groups: list[np.ndarray], heights: np.ndarray) -> str:
    places = "; ".join(
        f"chain{'s' if len(group) > 1 else ''} {', '.join(map(str, group))} near "
        f"{chains[group].mean():.3g}"
        for group in groups[:4]
    )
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
        f"They are in different modes of {name} ({places}), which more draws will not weigh "
        f"rightly. {advice}"
    )


def _modes(chains: np.ndarray) -> list[np.ndarray]:
    """The chains that keep to each mode of one scalar. Empty unless they have settled apart."""
    own = diagnostics.plain_r_hat(chains[:, None])
    means, order = chains.mean(axis=1), np.argsort(chains.mean(axis=1))
    spread = chains.std(axis=1)[order]
    gaps = np.diff(means[order]) > APART * np.maximum(spread[1:], spread[:-1])
    if not gaps.any() or not (own < SETTLED).all():
        return []
    return [np.sort(group) for group in np.split(order, np.flatnonzero(gaps) + 1)]


def _partner(draws: np.ndarray, others: np.ndarray) -> tuple[int, float] | None:
    """Which of `others` moves in lockstep with one scalar's `draws`, and their correlation.

    Products show in the logarithms. Chains are centred, so that modes do not count, and pairs that
    a constraint ties exactly, as in a simplex or a correlation's factor, are left out.
    """
    best = None
    with np.errstate(all="ignore"):
        tied = np.ptp(draws + others, axis=(1, 2)) < 1e-12
        tied |= np.ptp(draws**2 + others**2, axis=(1, 2)) < 1e-12
        tied |= np.ptp(draws - others, axis=(1, 2)) == 0
        for scale in (np.positive, lambda x: np.log(np.abs(x))):
            a, b = (x - x.mean(axis=-1, keepdims=True) for x in (scale(draws), scale(others)))
            r = np.sum(a * b, axis=(1, 2)) / np.sqrt(np.sum(a**2) * np.sum(b**2, axis=(1, 2)))
            r = np.where(tied | ~np.isfinite(r), 0, r)
            i = int(np.abs(r).argmax())
            if abs(r[i]) > (abs(best[1]) if best else MIN_CORRELATION):
                best = i, float(r[i])
    return best
