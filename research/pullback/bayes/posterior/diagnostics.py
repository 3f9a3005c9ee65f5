"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, arXiv 1903.08008).

Every function takes (scalars, chains, draws) and works on all the scalars at once.
"""

import functools

import numpy as np
from scipy.special import ndtri

from pullback.native.pool import in_threads

MIN_DRAWS = 4
BLOCK_CELLS = 1 << 16  # draws handled at a time, which keeps the temporaries in cache
_SAFE_EXPONENT = 400  # of two: beyond it squares may overflow or vanish, so draws are rescaled
COLUMNS = ("mean", "sd", "q5", "q50", "q95", "mcse_mean", "ess_bulk", "ess_tail", "r_hat")


def describe(draws: np.ndarray) -> np.ndarray:
    """(scalars, len(COLUMNS)), on every core. A constant or non-finite one has NaN diagnostics."""
    table = np.full((len(draws), len(COLUMNS)), np.nan)
    block = max(1, BLOCK_CELLS // (draws.shape[1] * draws.shape[2]))

    def fill(start: int) -> None:
        rows = slice(start, start + block)
        with np.errstate(all="ignore"):
            _describe(np.ascontiguousarray(draws[rows], dtype=float), table[rows])

    list(in_threads(functools.partial(fill, start) for start in range(0, len(draws), block)))
    return table


def plain_r_hat(draws: np.ndarray) -> np.ndarray:
    """Split R-hat without ranks: a quick way to find the scalars that mix worst."""
    half = draws.shape[2] // 2
    with np.errstate(all="ignore"):
        parts = (draws[:, :, :half], draws[:, :, -half:])
        means = np.concatenate([part.mean(axis=2) for part in parts], axis=1)
        within = sum(part.var(axis=2).mean(axis=1) for part in parts) / 2
        return np.sqrt(1 + means.var(axis=1, ddof=1) / within)


def e_bfmi(energy: np.ndarray) -> np.ndarray:
    """The estimated Bayesian fraction of missing information of each row of (chains, draws)."""
    if energy.shape[1] < MIN_DRAWS:
        return np.full(len(energy), np.nan)
    with np.errstate(all="ignore"):
        return np.mean(np.diff(energy, axis=1) ** 2, axis=1) / energy.var(axis=1, ddof=1)


def _describe(draws: np.ndarray, out: np.ndarray) -> None:
    flat = draws.reshape(len(draws), -1)
    ordered = np.sort(flat, axis=1)
    exponents = np.frexp(abs(ordered[:, [0, -1]]).max(axis=1))[1]
    if abs(exponents).max() > _SAFE_EXPONENT:
        _describe(np.ldexp(draws, -exponents[:, None, None]), out)
        out[:, :6] = np.ldexp(out[:, :6], exponents[:, None])
        return
    out[:, 0] = flat.mean(axis=1)
    if flat.shape[1] > 1:
        out[:, 1] = flat.std(axis=1, ddof=1)
    out[:, 2:5] = np.column_stack([_quantile(ordered, share) for share in (0.05, 0.5, 0.95)])
    out[np.isnan(ordered[:, -1]), 2:5] = np.nan  # sorting took a NaN for the largest draw
    varying = (ordered[:, 0] < ordered[:, -1]) & np.isfinite(out[:, 0])
    if draws.shape[2] < MIN_DRAWS or not varying.any():
        return
    halves = _split(draws[varying])
    low, high = (out[varying, column][:, None, None] for column in (2, 4))
    # Where 95% of the draws equal the largest, the tail is the rest.
    low = np.minimum(low, np.nextafter(ordered[varying, -1], -np.inf)[:, None, None])
    scores = _normal_scores(halves)
    if draws.shape[2] % 2:  # the halves lack each chain's middle draw
        median = np.median(halves.reshape(len(halves), -1), axis=1)[:, None, None]
    else:
        median = ordered[varying, flat.shape[1] // 2 - 1 :][:, :2].mean(axis=1)[:, None, None]
    out[varying, 5] = out[varying, 1] / np.sqrt(_ess(halves))
    out[varying, 6] = _ess(scores)
    out[varying, 7] = np.fmin(_ess(1.0 * (halves <= low)), _ess(1.0 * (halves <= high)))
    out[varying, 8] = np.fmax(_r_hat(scores), _r_hat(_normal_scores(np.abs(halves - median))))


def _quantile(ordered: np.ndarray, share: float) -> np.ndarray:
    position = share * (ordered.shape[1] - 1)
    below, above = ordered[:, int(np.floor(position))], ordered[:, int(np.ceil(position))]
    return below + (position % 1) * (above - below)


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[:, :, :half], draws[:, :, -half:]], axis=1)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Replace draws by the normal quantiles of their pooled ranks; ties share the mean rank."""
    flat = draws.reshape(len(draws), -1)
    count = flat.shape[1]
    order = (np.argsort(flat, axis=1) + count * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order]
    opens = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    opens[::count] = True
    first = np.flatnonzero(opens)
    ties = np.diff(first, append=len(ordered))
    twice_rank = 2 * (first % count) + ties + 1
    scores = np.empty(len(ordered))
    scores[order] = np.repeat(_by_twice_rank(count)[twice_rank], ties)
    return scores.reshape(draws.shape)


@functools.lru_cache(1)
def _by_twice_rank(count: int) -> np.ndarray:
    return ndtri((np.arange(2 * count + 1) / 2 - 0.375) / (count + 0.25))


def _r_hat(draws: np.ndarray) -> np.ndarray:
    length = draws.shape[2]
    within = draws.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt(draws.mean(axis=2).var(axis=1, ddof=1) / within + (length - 1) / length)


def _ess(draws: np.ndarray) -> np.ndarray:
    """Draws over the autocorrelation time, by Geyer's initial monotone sequence."""
    scalars, chains, length = draws.shape
    means = draws.mean(axis=2)
    padded = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(draws - means[:, :, None], padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = np.fft.irfft(power, padded)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    pooled = covariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    rho = 1 - (within - covariance) / pooled
    rho[:, 0] = 1

    count = max(1, (length - 1) // 2)
    even = rho[:, 0 : 2 * count : 2]
    pairs = even + rho[:, 1 : 2 * count : 2]
    ends = pairs <= 0
    ends[:, -1] = True
    end, rows = ends.argmax(axis=1), np.arange(scalars)
    body = np.sum(
        np.minimum.accumulate(pairs, axis=1), axis=1, where=np.arange(count) < end[:, None]
    )
    # One more even lag lowers the variance of the estimate for antithetic chains.
    last = np.where(pairs[rows, end] >= 0, even[rows, end], np.maximum(even[rows, end], 0))
    time = np.maximum(2 * body + last - 1, 1 / np.log10(chains * length))
    return np.where(pooled[:, 0] > 0, chains * length / time, np.nan)
