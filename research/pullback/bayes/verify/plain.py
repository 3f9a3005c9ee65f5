"""The program that a method really ran, beside the interpreter on the graph without rewrites.

The two share the trace, its lowering and most kernels. They share no rewrite, superinstruction,
compiled loop, thread or change of coordinates.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from pullback.agreement import Evaluation, Tensors, compare, rms
from pullback.bayes.model.density import Density
from pullback.bayes.reparam.coordinates import Coordinates, Transformed
from pullback.bayes.reparam.target import gradient_cost
from pullback.bayes.verify.as_written import AsWritten
from pullback.ir.passes import PLAIN

T = TypeVar("T")

# A difference in log density that no posterior could show: absolute, and relative at a draw or at
# a start, which may be far out in a tail. Anything larger has to be explained by rounding.
_ABSOLUTE, _AT_DRAW, _AT_START = 1e-4, 1e-9, 1e-6
_OF_GRADIENT = 1e-6
_STEP, _OF_SLOPE = 1e-4, 1e-3  # of the central difference that screens a transformed gradient
_SHARE, _FEWEST = 0.01, 3  # of a run's work that checking its draws may add; draws checked anyway
_EPSILON = float(np.finfo(np.float64).eps)


class Evaluated(NamedTuple):
    """What a program gave at `position`, which is in the model's own coordinates if None."""

    coordinates: Coordinates | None
    position: np.ndarray
    log_density: float
    gradient: np.ndarray | None = None


class WrongProgram(Exception):
    """Its text says what differed."""


def checked(
    density: Density, run: Callable[[Density, "PlainCheck | None"], T]
) -> tuple[T, list[str]]:
    """`run(density, check)` or, if the check objects, `run` on the plain program and a warning."""
    check = PlainCheck(density)
    try:
        return run(density, check), []
    except WrongProgram as wrong:
        warning = (
            f"Pullback's optimised program for this model is wrong: {wrong}. Its results were "
            "discarded, and these come from the interpreter without rewrites, which is slower. "
            "Please report this, with the model."
        )
    return run(check.plain, None), [warning]


class PlainCheck:
    """Raises `WrongProgram` where a result is not the plain interpreter's, up to rounding."""

    def __init__(self, density: Density) -> None:
        self._density, self._written = density, AsWritten(density.source.traced, density.keys)
        self._plain: Density | None = None

    @property
    def plain(self) -> Density:
        """The density without rewrites, lowered when it is first needed."""
        self._plain = self._plain or self._density.with_passes(**dataclasses.asdict(PLAIN))
        return self._plain

    def at_start(self, start: Evaluated) -> None:
        self._judge(start, _AT_START)

    def at_draws(self, draws: Sequence[Evaluated], gradients: int) -> None:
        """Check as many, evenly spread, as a run of so many `gradients` can afford."""
        if not draws:
            return
        ran = (draws[-1].coordinates or self._density).program
        affordable = _SHARE * gradients * gradient_cost(ran) / gradient_cost(self.plain.program)
        count = min(len(draws), max(_FEWEST, int(affordable)))
        for index in np.linspace(len(draws) - 1, 0, count).astype(int):
            self._judge(draws[index], _AT_DRAW)

    def _judge(self, found: Evaluated, relative: float) -> None:
        coordinates, x, value, gradient = found
        if isinstance(coordinates, Transformed):
            (x,), (gap,) = coordinates.restore(x[None], np.random.default_rng(0))
            value, gradient = value + gap, None
        expected, slopes = self.plain.value_and_grad(x)
        if not math.isfinite(expected):
            # The rewrites keep digits in tails where the formulas as written overflow.
            if math.isfinite(value) and not self._written.breaks_down(self._split(x)):
                raise WrongProgram(f"it gives a log density of {value:.10g}, and not {expected}")
        elif not abs(value - expected) <= _ABSOLUTE + relative * abs(expected):
            self._require_rounding(x, (value, {}))
        if gradient is not None and not _is_close(gradient, slopes) and math.isfinite(expected):
            self._require_rounding(x, (expected, self._split(gradient)))
        if isinstance(coordinates, Transformed) and found.gradient is not None:
            _judge_transformed_gradient(coordinates, found.position, found.gradient)

    def _split(self, x: np.ndarray) -> Tensors:
        return self._density.source.traced.split(x)  # type: ignore[no-any-return]

    def _require_rounding(self, x: np.ndarray, found: Evaluation) -> None:
        def reference(point: Tensors) -> Evaluation:
            value, gradient = self.plain.value_and_grad(self._density.source.traced.join(point))
            return value, self._split(gradient)

        _require_agreement(found, reference, self._split(x), self._written.trials)


def _judge_transformed_gradient(
    coordinates: Transformed, position: np.ndarray, gradient: np.ndarray
) -> None:
    """The value has been checked, so one difference of it shows whether to look closer."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(position))
    move = _STEP * signs / (1 + np.abs(gradient))
    rise = coordinates.log_density(position + move) - coordinates.log_density(position - move)
    if abs(rise / 2 - gradient @ move) <= _OF_SLOPE * _STEP:
        return
    plain = coordinates.with_passes(PLAIN).native(gradients=1)
    name = "the sampler's coordinates"

    def reference(point: Tensors) -> Evaluation:
        value, slopes = plain.run(point[name])
        return value, {name: slopes}

    value, slopes = plain.run(position)
    if math.isfinite(value) and not _is_close(gradient, slopes):
        _require_agreement((value, {name: gradient}), reference, {name: position})


def _is_close(gradient: np.ndarray, expected: np.ndarray) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        allowed = _OF_GRADIENT * (np.abs(expected) + rms(expected))
        return bool(np.all((np.abs(gradient - expected) <= allowed) | ~np.isfinite(expected)))


def _require_agreement(
    found: Evaluation,
    reference: Callable[[Tensors], Evaluation],
    point: Tensors,
    trials: Callable[[Tensors], Sequence[Evaluation]] | None = None,
) -> None:
    for each in compare(found, reference(point), reference, point, _EPSILON, trials):
        if not each.agrees:
            what = "log density" if each.tensor is None else f"gradient by {each.tensor}"
            raise WrongProgram(f"its {what} is {each.found:.10g}, and not {each.expected:.10g}")
