"""Prior and posterior predictive checks. Replicates are measured in blocks, and not kept."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import kolmogi

from pullback.bayes.posterior.checks import statistics
from pullback.bayes.posterior.checks.replicates import Block
from pullback.bayes.posterior.checks.report import Drawing, Finding, Section
from pullback.bayes.posterior.checks.residuals import LARGEST, TREND, Residuals
from pullback.bayes.posterior.checks.responses import SAMPLE_VALUES, Response, Responses
from pullback.bayes.posterior.checks.samples import CURVES, Sample, binned
from pullback.bayes.posterior.checks.statistics import MAX_P, Measured, Statistic, Test
from pullback.bayes.posterior.counts import deviances
from pullback.bayes.posterior.draws import Draws
from pullback.display.blocks import Table, format_value

SHOWN_SITES, SHOWN_ALONG = 4, 3
PILOT_DRAWS = 64
VAGUE = 1000  # times the data's spread
MIN_PIT_GAP = 0.05  # a smaller one is seen on long data, and matters little
_MOST_LOG_WEIGHT = 6.0  # weights are truncated (Ionides 2008)
_CORRELATED = "The responses depend on each other. Model that, as rescor = TRUE does."
_MISCOUNTED = "The table's counts are not the model's. Add an interaction, or use another family."


def prior_predictive(
    responses: Responses, prior: Draws, posterior: Draws, rng: np.random.Generator, progress: bool
) -> Section:
    """Censored data are completed once, at a draw of the `posterior`."""
    observed = responses.observed
    data = [response.data[None, response.sample] for response in responses]
    if any(np.any(response.lower != response.upper) for response in observed):
        (data,) = responses.over_draws(
            posterior, 1, lambda k, block: block.data[:1, responses[k].sample], rng, None
        )
    label = "prior predictive" if progress else None
    blocks = responses.over_draws(
        prior, responses.draw_count, lambda k, b: b.drawn[:, responses[k].sample], rng, label, False
    )
    drawn, findings = [np.vstack(own) for own in zip(*blocks, strict=True)], []
    with np.errstate(all="ignore"):
        measured = [
            [(statistics.of_prior(response, own), statistics.of_prior(response, sets))]
            for response, own, sets in zip(observed, data, drawn, strict=False)
        ]
    judged = statistics.judged(measured)
    for response, own, sets, found in zip(observed, data, drawn, judged, strict=False):
        texts = [f"{_described(response, each)} {each.advice}" for each in found if each.advice]
        findings += [Finding(f"The priors all but rule out the data. {text}") for text in texts[:1]]
        reach = np.median(np.abs(np.nan_to_num(sets[:, :100]) - own.mean()))
        if response.kind != "binary" and reach > VAGUE * own.std() > 0:
            text = (
                f"The priors expect {response.name} to be {reach / own.std():.0e} times as spread "
                "out as it is. Tighter ones would be more plausible."
            )
            findings.append(Finding(text, problem=False))
    summary = f"The data beside {len(drawn[0]):,} data sets drawn from the priors"
    if any(len(response.data) > SAMPLE_VALUES for response in responses):
        summary += f", at {SAMPLE_VALUES:,} evenly spaced rows"
    samples = [
        Sample(response.name, response.kind, own[0], sets[:CURVES].copy(), response.categories)
        for response, own, sets in zip(observed, data, drawn, strict=False)
    ]
    plot = Drawing("prior", (samples,))
    return Section(f"{summary}.", findings, _table(observed, judged), plot)


class _Tally(NamedTuple):
    """What is kept of a block. `sums` run over its draws, and are those of `Replicated`."""

    data: Measured
    drawn: Measured
    sums: np.ndarray


@dataclass(eq=False)
class Replicated:
    """A response beside its replicates. The arrays have an entry for each value.

    `pit` is its place in its leave-one-out prediction, which is uniform under the right model.
    """

    residuals: Residuals
    statistics: list[Statistic]
    sample: Sample
    predicted: np.ndarray
    mean_residual: np.ndarray
    pit: np.ndarray | None

    @property
    def response(self) -> Response:
        return self.residuals.response

    @property
    def excess(self) -> np.ndarray:
        """Each residual over the size that the largest of a whole replicate hardly ever reaches."""
        largest = [each.drawn for each in self.statistics if each.test.name == LARGEST]
        limit = max(np.quantile(largest[0], 1 - MAX_P), 1.0) if largest else np.inf
        return self.residuals.sizes(self.mean_residual) / limit


def replicated(
    responses: Responses, draws: Draws, rng: np.random.Generator, progress: bool
) -> list[Replicated]:
    """A few replicates show each value's typical residual, and all the others are measured."""
    (first,) = responses.over_draws(draws, 1, lambda _, block: block, rng, None)
    has_means = [_are_means(block) for block in first]

    def pilot(k: int, block: Block) -> tuple[np.ndarray, np.ndarray]:
        gaps = block.drawn - (block.means if has_means[k] else responses[k].data)
        return np.clip(gaps, -1e30, 1e30).astype(np.float32), block.drawn[:, responses[k].sample]

    count = max(PILOT_DRAWS, responses.draw_count // 5)
    pilots = list(zip(*responses.over_draws(draws, count, pilot, rng, None), strict=True))
    residuals, samples = list[Residuals](), []
    for response, block, means in zip(responses, first, has_means, strict=True):
        gaps, sets = map(np.vstack, zip(*pilots.pop(0), strict=True))
        is_sorted = response.is_latent and (
            any(each.is_sorted for each in residuals) or _is_augmented(draws[response.name])
        )
        residuals.append(own := Residuals(response, gaps.T, means, is_sorted))
        samples.append(_sample(own, block, sets))
    typical = [None if block.terms is None else block.terms.mean(axis=0) for block in first]
    measured: list[list[tuple[Measured, Measured]]] = [[] for _ in responses]
    sums = [np.zeros((5, len(response.data))) for response in responses]
    for tallies in responses.over_draws(
        draws,
        responses.draw_count,
        lambda k, block: _tally(residuals[k], block, typical[k]),
        rng,
        "posterior predictive" if progress else None,
    ):
        for k, tally in enumerate(tallies):
            measured[k].append((tally.data, tally.drawn))
            sums[k] += tally.sums
    found = []
    for k, judged in enumerate(statistics.judged(measured)):
        predicted, residual, weight, below, level = sums[k] / len(judged[0].drawn)
        pit = None if typical[k] is None else (below + rng.random(len(level)) * level) / weight
        found.append(Replicated(residuals[k], judged, samples[k], predicted, residual, pit))
    if len(found) > 1 and len({tuple(response.sites) for response in responses}) == 1:
        _add_correlations(found, responses, draws, rng)
    for k, response in enumerate(responses):
        is_exact = typical[k] is not None and np.array_equal(response.lower, response.upper)
        if response.settings is not None and is_exact:
            found[k].statistics.append(_deviance(responses, k, draws, rng))
    return found


def _is_augmented(draws: np.ndarray) -> bool:
    """Whether the values that the data decide all come first or last, as animals once seen do."""
    return np.count_nonzero(np.diff(np.ptp(draws, axis=0).ravel() > 0)) == 1


def _deviance(responses: Responses, k: int, draws: Draws, rng: np.random.Generator) -> Statistic:
    """Of a table of counts, all of whose observations count here, however few were replicated."""
    own = responses[k]
    assert own.units is not None and own.settings is not None
    rows = own.picks[0] == 0

    def terms(j: int, block: Block) -> np.ndarray:
        if j != k:
            return np.empty(0)
        assert block.terms is not None
        return block.terms[:, rows]

    blocks = responses.over_draws(draws, responses.draw_count, terms, rng, None)
    chances = np.exp(np.vstack([block[k] for block in blocks]) / own.units[rows])
    test = Test("deviance of the counts", _MISCOUNTED)
    return Statistic(test, *deviances(own.units[rows], own.settings[rows], chances, rng))


def _add_correlations(
    found: list[Replicated], responses: Responses, draws: Draws, rng: np.random.Generator
) -> None:
    """Between the residuals of each two columns of one site."""

    def directions(k: int, block: Block) -> np.ndarray:
        """(data or replicate, draws, values), of length 1."""
        own, weights = found[k].residuals, responses[k].weights
        both = [own.scaling.clipped(own.of(y, block.means), weights) for y in block[:2]]
        scaled = np.array(np.broadcast_arrays(*both)) * np.sqrt(1 if weights is None else weights)
        return np.asarray(np.nan_to_num(scaled / np.linalg.norm(scaled, axis=2, keepdims=True)))

    blocks = responses.over_draws(draws, responses.draw_count, directions, rng, None)
    matrices = np.concatenate([np.einsum("isdv,jsdv->ijsd", own, own) for own in blocks], axis=-1)
    pairs = list(itertools.combinations(range(len(found)), 2))
    level = min(MAX_P, statistics.FALSE_ALARMS / (2 * len(pairs)))
    for i, j in pairs:
        other = responses[i].name
        test = Test(f"residual correlation with {other}", _CORRELATED, _CORRELATED, (other,))
        found[j].statistics.append(Statistic(test, matrices[i, j, 0], matrices[i, j, 1], level))


def _are_means(block: Block) -> bool:
    """A distribution's `mean` may be infinite, or a share where its draws are counts."""
    if block.means is None:
        return False
    with np.errstate(all="ignore"):
        gaps = block.drawn - block.means
        gaps = gaps.mean(axis=1) if len(gaps) >= 20 else gaps.ravel()
        return bool(abs(gaps.mean()) <= 6 * gaps.std() / math.sqrt(len(gaps)))


def _sample(residuals: Residuals, block: Block, sets: np.ndarray) -> Sample:
    response, some = residuals.response, residuals.response.sample
    sample = Sample(response.name, response.kind, block.data[0, some], sets, response.categories)
    if block.means is not None and residuals.has_means:
        both = (
            residuals.of(values[:1], block.means[:1])[0] for values in (block.data, block.drawn)
        )
        own, drawn = both
        if response.kind != "binary":
            some = np.union1d(some, np.argsort(-np.abs(own))[:50])
        sample.at_one_draw = block.means[0, some], own[some], drawn[some]
    return sample


def _tally(residuals: Residuals, block: Block, typical: np.ndarray | None) -> _Tally:
    """`typical` is each value's log likelihood, to which its importance weights are relative."""
    response, cells, measured = residuals.response, residuals.by_mean(block.means), []
    sums = np.zeros((5, len(response.data)))
    for values in (block.drawn, block.data):
        own = residuals.of(values, block.means)
        measured.append(
            residuals.measured(values, own, cells) | statistics.of_values(response, values)
        )
    expected = block.means if block.means is not None and residuals.has_means else block.drawn
    sums[0] = expected.sum(axis=0)
    sums[1] = own.mean(axis=0) * len(block.drawn)
    if block.terms is not None:
        logs = typical - block.terms
        logs = logs if response.units is None else logs / response.units
        weights = np.exp(np.minimum(logs, _MOST_LOG_WEIGHT))
        reached = block.drawn <= response.upper
        below = (block.drawn <= response.lower) & (block.drawn < response.upper)
        sums[2:] = weights.sum(0), (weights * below).sum(0), (weights * (reached & ~below)).sum(0)
    return _Tally(measured[1], measured[0], sums)


def posterior_predictive(found: list[Replicated], unlike: dict[str, str], rough: bool) -> Section:
    """`unlike` says why some sites are left out. `rough` importance weights give no LOO-PIT."""
    findings, panels = [], []
    for each in found:
        response, pit = each.response, None if rough else each.pit
        own = _findings(response, each.statistics)
        findings += own or ([] if pit is None else _on_pit(response, pit))
        each.sample.pit = None if pit is None else pit[response.sample]
        trends = [
            s for s in each.statistics if s.test.name.startswith(TREND) and len(s.test.along) == 1
        ]
        if trends:
            along = min(trends, key=_rank).test.along
            codes = each.residuals.codes[along]
            (clipped,) = each.residuals.scaling.clipped(each.mean_residual[None], response.weights)
            each.sample.along = binned(along[0], response, codes, clipped)
        panels += [] if response.is_latent else [each.sample]
    summary = (
        f"The data beside {len(found[0].statistics[0].drawn):,} replicates. p is the share of "
        "replicates with a higher value. A trend measures how much the residuals, or their spread, "
        "differ along a predictor, or else along the fitted mean."
    )
    if any(np.any(each.response.lower != each.response.upper) for each in found):
        summary += " At each draw, censored values are drawn within their intervals."
    if latent := [each.response.name for each in found if each.response.is_latent]:
        summary += f" The draws of {', '.join(latent)} are checked as if they were data."
    summary += "".join(f" Not checked: {cause}." for cause in unlike.values())
    table = _table([each.response for each in found], [each.statistics for each in found])
    unjudged = [f"the fit to {name}" for name in unlike]
    unjudged += [text for each in found for text in each.residuals.unjudged]
    plot = Drawing("fit", (panels,))
    return Section(summary, findings, table, plot, bool(unlike), unjudged)


def _rank(each: Statistic) -> tuple[bool, float, float]:
    """The most telling first."""
    return not each.advice, each.p, -each.z


def _findings(response: Response, found: list[Statistic]) -> list[Finding]:
    """One for each remedy. A pair of predictors is not blamed for what one of them explains."""
    flagged = [each for each in found if each.advice]
    alone = {each.test.along for each in flagged if each.test.name.startswith(TREND)}
    along = [
        s
        for s in flagged
        if len(s.test.along) == 1 or (s.test.along and alone.isdisjoint(zip(s.test.along)))
    ]
    first: dict[str | None, Statistic] = {}
    for each in [s for s in flagged if not s.test.along] + sorted(along, key=_rank)[:SHOWN_ALONG]:
        first.setdefault(each.advice, each)
    return [Finding(f"{_described(response, each)} {advice}") for advice, each in first.items()]


def _on_pit(response: Response, pit: np.ndarray) -> list[Finding]:
    weights = np.ones(len(pit)) if response.weights is None else response.weights
    shares, order = weights / weights.sum(), np.argsort(pit)
    gap = np.abs(pit[order] - (np.cumsum(shares[order]) - shares[order] / 2)).max()
    if not gap > max(MIN_PIT_GAP, kolmogi(MAX_P) * np.linalg.norm(shares)):
        return []
    text = (
        f"Leave-one-out predictions of {response.name} have the wrong shape: their 50% intervals "
        f"hold {shares @ (np.abs(pit - 0.5) < 0.25):.0%} of the data, and "
        f"{shares @ (pit < 0.5):.0%} lie below their medians. Try a family with other tails or "
        "skew, or model the scale."
    )
    return [Finding(text)]


def _figures(each: Statistic) -> tuple[float, float, float]:
    low, high = np.quantile(np.nan_to_num(each.drawn), [0.05, 0.95], method="nearest")
    return float(np.median(each.observed)), low, high


def _spread(observed: float, low: float, high: float) -> float:
    """The difference that the printed figures must show."""
    return high - low or abs(observed - low)


def _described(response: Response, each: Statistic) -> str:
    name = each.test.name
    subject = (
        f"For {response.name}, the {name}" if each.test.along else f"The {name} of {response.name}"
    )
    figures = _figures(each)
    observed, low, high = (format_value(v, ".3g", _spread(*figures)) for v in figures)
    return f"{subject} is {observed}, where the model expects {low} to {high}."


def _table(responses: list[Response], found: list[list[Statistic]]) -> Table:
    """Sites with findings come first. Of many predictors, the most telling are shown."""
    pairs = sorted(
        zip(responses, found, strict=True), key=lambda p: not any(s.advice for s in p[1])
    )
    rows = []
    for response, own in pairs[:SHOWN_SITES]:
        along = sorted((each for each in own if each.test.along), key=_rank)[:SHOWN_ALONG]
        shown = [each for each in own if not each.test.along] + along
        # A trend with the mean is always zero where all the rows have the same mean.
        shown = [each for each in shown if each.observed.any() or each.drawn.any()]
        rows += [(response.name, each.test.name, *_figures(each), each.p) for each in shown]
    frame = pd.DataFrame(rows, columns=["site", "statistic", "observed", "q5", "q95", "p"])
    spreads = dict.fromkeys(("observed", "q5", "q95"), tuple(_spread(*row[2:5]) for row in rows))
    frame = frame if len(pairs) > 1 else frame.drop(columns="site")
    return Table(frame, formats={"p": ".3f"}, spreads=spreads)
