"""Which probes are taken, and what they establish together.

A direction gives each of its entries a random weight of about 1, so an error in any of them is an
error of its slope. A tensor is confirmed only if directions that agree cover all its entries. One
that is undecided is halved, so that an awkward entry hides no other. Where the function has no
derivative, the same must hold at a nearby point. All other probes can only find fault.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pullback.agreement import Tensors, rms
from pullback.display.progress import progress
from pullback.measure.gradcheck.differences import KINK, ROUGH, resolution
from pullback.measure.gradcheck.objective import Objective
from pullback.measure.gradcheck.probes import ALL, RMS_FLOOR, Method, Probe, Prober, random_weights

_NUDGE = 1e-3
_LARGE = 1_000_000
_BAND = 64  # tensors share a direction if the norms of their gradients are within this factor
_SMALL = 1e-3  # entries under this part of the others' RMS get a direction of their own
_MOST_HALVINGS = 24  # of one tensor's directions
# Kinks that partly cancel, as ReLUs behind a zero weight do, put a sound gradient outside both
# one-sided slopes, but rarely by this many times the widest kink of the tensor.
_BEYOND_KINK = 5
_OUTSIDE = "the gradient lies far outside the slopes to the left and right of a kink"


def probe_objective(
    objective: Objective, gradient: Tensors, method: Method, seed: int, label: str
) -> list[Probe]:
    """Probe every tensor of `gradient`, which is the objective's at its point."""
    rng = np.random.default_rng(seed)
    jointly = method.jointly and is_large(objective.point) and objective.arithmetic == np.float64
    here = Prober(objective, gradient, method, rng)
    probes = _tensors(here, [ALL] if jointly else [*objective.point], label)
    kinked = [*dict.fromkeys(p.tensor for p in probes if p.reason in (KINK, ROUGH))]
    if not kinked:
        return probes
    size = 10 * method.step if method.step else _NUDGE
    ahead, behind = {}, {}
    for name, x in objective.point.items():
        move = size * min(rms(x) or 1, 1) * rng.normal(size=x.shape)
        ahead[name], behind[name] = np.asarray(x + move, x.dtype), np.asarray(x - move, x.dtype)
    nearby = Prober(objective.moved_to(ahead), objective.gradient(ahead), method, rng, nearby=True)
    if named := [name for name in kinked if name != ALL]:
        others = objective.gradient(behind)
    for name in named:
        own = [p for p in probes if p.tensor == name]
        probes = [p for p in probes if p.tensor != name]
        probes += _on_kink(here, own, nearby.gradient[name], others[name])
    return probes + (_tensors(nearby, kinked, label) if math.isfinite(nearby.centre) else [])


def is_confirmed(probes: Sequence[Probe]) -> bool:
    """Of one tensor's probes at one point. The quick check only takes a sample, and a vote."""
    if covering := [p for p in probes if p.covers]:
        return all(p.status == "agrees" for p in covering)
    return 2 * sum(p.status == "agrees" for p in probes) > len(probes)


def is_large(point: Tensors) -> bool:
    return sum(x.size for x in point.values()) > _LARGE


def _tensors(prober: Prober, names: list[str], label: str) -> list[Probe]:
    probes: list[Probe] = []
    with progress(f"checking {label}", len(names)) as bar:
        for done, name in enumerate(names, 1):
            probes += _bands(prober) if name == ALL else _tensor(prober, name)
            bar.update(done)
    return probes


def _bands(prober: Prober) -> Iterator[Probe]:
    """A direction for each band of tensors, so that no steep one drowns a flat one."""
    norms = {name: prober.rms[name] * math.sqrt(x.size) for name, x in prober.point.items()}
    while norms:
        least = max(norms.values()) / _BAND
        band = {n: x for n, x in norms.items() if not max(x, prober.floor) < least}
        norms = {n: x for n, x in norms.items() if n not in band}
        if _is_beyond_kink(probe := prober.together(band)):  # which one direction cannot judge
            yield from (each for name in band for each in _tensor(prober, name))
        else:
            yield probe


def _tensor(prober: Prober, name: str) -> list[Probe]:
    gradient, method = prober.gradient[name].ravel(), prober.method
    sample = prober.rng.choice(gradient.size, min(method.entries, gradient.size), replace=False)
    broken = np.flatnonzero(~np.isfinite(gradient))[:1]
    probes = [prober.entry(name, each) for each in np.union1d(sample, broken)]
    if len(broken):
        return probes
    if not method.step and len(probes) == gradient.size:
        probes = [replace(each, covers=1) for each in probes]
    elif not method.step:
        probes += _cover(prober, name, is_resolvable=is_confirmed(probes))
    if not any(each.status == "wrong" for each in probes):
        probes += _small_entries(prober, name)
    return probes


def _cover(prober: Prober, name: str, is_resolvable: bool) -> Iterator[Probe]:
    """Directions that share out the tensor's entries, up to the first that is wrong.

    Halving helps only if single entries are known to be resolvable.
    """
    gradient, values = prober.gradient[name].ravel(), prober.point[name].ravel()
    weights = random_weights(prober.rng, values.size).astype(np.float64)
    groups, halvings = deque([np.arange(values.size)]), 0
    while groups:
        entries = groups.popleft()
        probe = replace(prober.direction(name, entries, weights), covers=len(entries))
        goes_nearby = probe.reason == KINK and not prober.nearby
        if probe.status == "inconclusive" and is_resolvable and not goes_nearby:
            if len(entries) > 1 and halvings < _MOST_HALVINGS:
                # Entries of like size stay together, since the same steps suit them.
                groups += np.array_split(entries[np.argsort(np.abs(values[entries]))], 2)
                halvings += 1
                continue
            # What is left, as among a million ReLUs, may still be right as a whole.
            bound = (probe.error + probe.uncertainty) * max(prober.rms[name], RMS_FLOOR)
            norm = np.linalg.norm(gradient[entries])
            if bound <= resolution(prober.method.tolerance, prober.epsilon) * norm:
                probe = replace(probe, status="agrees", reason="")
        yield probe
        if probe.status == "wrong":
            if len(entries) > 1:
                yield prober.entry(name, prober.locate(name, entries, weights, probe.step))
            return


def _small_entries(prober: Prober, name: str) -> Iterator[Probe]:
    """Probes that show a gross error in entries which the others, or the floor, would drown."""
    gradient, size = prober.gradient[name].ravel(), prober.rms[name]
    while len(entries := np.flatnonzero(np.abs(gradient) < max(_SMALL * size, prober.floor))):
        weights = np.random.default_rng(0).uniform(0.5, 1.5, gradient.size)
        np.copysign(weights, gradient, out=weights)  # uphill, so that their slopes add up
        probe = prober.direction(name, entries, weights, own_scale=True)
        if probe.status == "wrong" or (probe.reason == KINK and not prober.nearby):
            yield probe
        if probe.status == "wrong" and len(entries) > 1:
            located = prober.locate(name, entries, weights, probe.step)
            if (single := prober.entry(name, located, own_scale=True)).status == "wrong":
                yield single
        if probe.status == "wrong" or (size := rms(gradient[entries])) <= prober.floor:
            return


@np.errstate(invalid="ignore")
def _on_kink(
    prober: Prober, probes: list[Probe], ahead: np.ndarray, behind: np.ndarray
) -> list[Probe]:
    """A kink excuses only a miss of about its own size, and only in the entries that it touches.

    The gradients to either side show, for all entries at once, which are wrong just at the point.
    """
    name = probes[0].tensor
    gaps = np.abs(ahead - behind).ravel()
    excess = np.abs(prober.gradient[name] - (ahead + behind) / 2).ravel() - _BEYOND_KINK * gaps
    suspects = np.flatnonzero(excess > prober.method.tolerance * prober.rms[name])
    worst = suspects[np.argsort(-excess[suspects])[: prober.method.entries]]
    probes = probes + [prober.entry(name, each) for each in worst]
    widest = max((p.spread for p in probes if p.index is not None), default=0.0)
    widest = max(widest, gaps[np.isfinite(gaps)].max(initial=0.0) / 2)
    return [
        replace(p, status="wrong", reason=_OUTSIDE)
        if p.index is not None and _is_beyond_kink(p, widest)
        else p
        for p in probes
    ]


def _is_beyond_kink(probe: Probe, widest: float = 0.0) -> bool:
    """`widest` is the largest spread, or half gap, among the tensor's other entries."""
    miss = abs(probe.analytic - probe.numeric)
    return probe.spread > 0 and miss > _BEYOND_KINK * 2 * max(probe.spread, widest)
