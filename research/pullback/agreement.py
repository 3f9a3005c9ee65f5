"""Whether two implementations of one function agree, given how well the function is conditioned.

A difference beyond the tolerance is still rounding if the reference's own results scatter about as
much between points that are equal but for their last digits (Moré and Wild, 2011, "Estimating
computational noise"). Only the reference is asked, so an implementation that loses digits cannot
excuse itself.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Tensors = dict[str, np.ndarray]
# The value, and the gradient by tensor. An implementation without a gradient gives no tensor.
Evaluation = tuple[float, Mapping[str, np.ndarray]]

_PAIRS = 4
_MARGIN = 20.0  # two correct algorithms can differ by this many times the noise of one


@dataclass(frozen=True)
class Comparison:
    """The entry that differs most, in the gradient of `tensor` or, if that is None, in the value.

    `difference` and `allowed` are over the entry's magnitude plus a unit: 1 for the value, and for
    a gradient its RMS, kept between 0.001 and 1. `difference` is None if the reference is not
    finite anywhere, so that nothing was compared.
    """

    tensor: str | None
    index: tuple[int, ...]
    found: float
    expected: float
    difference: float | None
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.difference is None or self.difference <= self.allowed

    @property
    def label(self) -> str:
        return "value" if self.tensor is None else f"gradient {self.tensor} {list(self.index)}"


def tolerance(epsilon: float) -> float:
    """What a well-conditioned function is allowed: 1e-9 in float64 and 1e-4 in float32."""
    return 10.0 ** round(0.575 * math.log10(epsilon))


def compare(
    found: Evaluation,
    expected: Evaluation,
    reference: Callable[[Tensors], Evaluation],
    point: Tensors,
    epsilon: float,
    trials: Callable[[Tensors], Sequence[Evaluation]] | None = None,
) -> list[Comparison]:
    """Judge the value and each tensor in `found` against `expected`, which is `reference(point)`.

    `epsilon` belongs to the coarser arithmetic of the two. `reference` is called, next to `point`,
    only if the tolerance is exceeded. If that does not explain the difference, `trials` gives what
    the reference's formulas come to at `point` when they are rounded in other ways.
    """
    ours, theirs = _quantities(found), _quantities(expected)

    def judged(noise: Mapping[str | None, float]) -> list[Comparison]:
        return [
            _worst(name, ours[name], theirs[name], tolerance(epsilon), noise.get(name, 0.0))
            for name in ours
            if name in theirs
        ]

    strict = judged({})
    if all(each.agrees for each in strict):
        return strict
    noise = _noise(reference, point, theirs, epsilon, epsilon**0.75)
    if any(not each.agrees and not noise[each.tensor] for each in strict):
        # Nothing moved, as when the inputs are added to something far larger.
        coarse = _noise(reference, point, theirs, epsilon, epsilon**0.5)
        noise = {name: noise[name] or coarse[name] for name in noise}
    if trials and not all(each.agrees for each in judged(noise)):
        results = [*map(_quantities, trials(point))]
        noise = {name: max(noise[name], _spread([r[name] for r in results])) for name in noise}
    return judged(noise)


def _spread(results: Sequence[np.ndarray]) -> float:
    """The widest range of an entry's finite results."""
    known = np.ma.masked_invalid(np.reshape(results, (len(results), -1)) if results else [[0.0]])
    return float(np.ma.filled(known.max(axis=0) - known.min(axis=0), 0.0).max())


def value_noise(value: Callable[[Tensors], float], point: Tensors, epsilon: float) -> float:
    """The largest absolute error that rounding makes in `value` next to `point`."""
    centre = _quantities((value(point), {}))
    return _noise(lambda moved: (value(moved), {}), point, centre, epsilon, epsilon**0.75)[None]


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Of all entries, without BLAS, whose threads would spin and take XLA's cores."""
    return float(np.einsum("i,i", np.ravel(a), np.ravel(b), dtype=np.float64))


def rms(values: np.ndarray) -> float:
    """Of the finite entries, without overflow."""
    if 1e-200 < (squares := dot(values, values)) < math.inf:
        return math.sqrt(squares / values.size)
    values = values[np.isfinite(values)]
    largest = float(np.abs(values).max(initial=0.0))
    return largest * math.sqrt(np.mean(np.square(values / largest))) if largest else 0.0


def _quantities(evaluation: Evaluation) -> dict[str | None, np.ndarray]:
    value, gradient = evaluation
    slopes = {name: np.asarray(g, np.float64) for name, g in gradient.items() if np.size(g)}
    return {None: np.asarray(value, np.float64), **slopes}  # type: ignore[dict-item]


def _worst(
    name: str | None, found: np.ndarray, expected: np.ndarray, tolerated: float, noise: float
) -> Comparison:
    known = np.isfinite(expected)
    unit = 1.0 if name is None else min(max(rms(expected), 1e-3), 1.0)
    with np.errstate(invalid="ignore", over="ignore"):
        scale = unit + np.abs(np.where(known, expected, 0.0))
        difference = np.where(np.isfinite(found), np.abs(found - expected) / scale, np.inf)
        allowed = tolerated + _MARGIN * noise / scale
        at = np.unravel_index(np.argmax(np.where(known, difference / allowed, -1)), known.shape)
    return Comparison(
        tensor=name,
        index=tuple(map(int, at)),
        found=float(found[at]),
        expected=float(expected[at]),
        difference=float(difference[at]) if known[at] else None,
        allowed=float(allowed[at]),
    )


def _noise(
    reference: Callable[[Tensors], Evaluation],
    point: Tensors,
    centre: Mapping[str | None, np.ndarray],
    epsilon: float,
    step: float,
) -> dict[str | None, float]:
    """The largest absolute error that rounding makes in each quantity.

    The relative `step` changes every rounding decision and is too small for curvature to show. So
    a second difference is rounding inside the function, and a first one, scaled down to one unit in
    the last place, is what rounding the inputs does.
    """
    rng = np.random.default_rng(0)
    sizes = {name: np.maximum(np.abs(x), rms(x) or 1.0) for name, x in point.items()}
    noise = dict.fromkeys(centre, 0.0)
    for _ in range(_PAIRS):
        move = {name: step * size * rng.uniform(-1, 1, size.shape) for name, size in sizes.items()}
        right, left = (
            _quantities(
                reference({n: np.asarray(x + sign * move[n], x.dtype) for n, x in point.items()})
            )
            for sign in (1, -1)
        )
        for name in centre.keys() & right.keys():
            with np.errstate(invalid="ignore", over="ignore"):
                inside = np.abs(right[name] - 2 * centre[name] + left[name]) / 2
                error = np.asarray(inside + np.abs(right[name] - left[name]) * epsilon / step)
            noise[name] = max(noise[name], float(error[np.isfinite(error)].max(initial=0.0)))
    return noise
