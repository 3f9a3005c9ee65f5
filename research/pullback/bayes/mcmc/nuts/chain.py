"""One Markov chain: its buffers, its warm-up schedule and its calls into native code."""

import ctypes
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from pullback.bayes.mcmc.nuts import length, workspace
from pullback.bayes.mcmc.nuts import metric as metrics
from pullback.bayes.mcmc.nuts.workspace import CURRENT, GRADIENT, SCALE, TRANSITION
from pullback.bayes.sampler_code import advance
from pullback.bayes.sampler_settings import MetricKind

# Shares of warm-up. The metric is refitted after each of REFITS, and is final after the last.
REFITS = (0.05, 0.1, 0.2, 0.4, 0.85)
# The deepest trees before the first refits. Until the metric is known, long ones are wasted.
EARLY_DEPTHS = (6, 7, 8)

_LogDensity = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 3)


class NativeDensity(Protocol):
    """`double f(void *context, double *x, double *gradient)` at `address`, for one thread."""

    @property
    def address(self) -> int: ...
    @property
    def context(self) -> int: ...


class Adapts(NamedTuple):
    """What warm-up may change of a given tuning."""

    step_size: bool = True
    metric: bool = True


class Chain:
    """A chain from a start with a finite density and gradient. One thread may advance it.

    Its draws depend on `rng` alone. Setting `stop[0]` from another thread ends a call within one
    step. `watch`, if set, is shown each batch of transitions with its draws, in warm-up too.
    `cost` is a gradient's, in nanoseconds, against which a richer metric's is weighed.
    """

    watch: Callable[[np.ndarray, np.ndarray], None] | None = None

    def __init__(
        self,
        density: NativeDensity,
        start: np.ndarray,
        rng: np.random.Generator,
        *,
        target_accept: float = 0.8,
        max_depth: int = 10,
        stop: np.ndarray | None = None,
        refine_steps: bool = False,
        cost: float = 0.0,
    ) -> None:
        self.size = size = len(start)
        self._density = density  # owns the memory behind the context pointer
        self._rng = rng
        self.stop = np.zeros(1, np.uint8) if stop is None else stop
        self._system = workspace.new_system(density.address, density.context, size, max_depth)
        self._states = np.zeros(1, workspace.STATE)
        self._state = state = self._states[0]
        state["step_size"], state["target_accept"] = 0.1, target_accept
        state["max_depth"], state["refine_steps"] = max_depth, refine_steps
        state["jitter"] = workspace.JITTER
        self._restart, self._adapts, self._has_metric = workspace.RESTART_STEP, Adapts(), False

        self._max_depth, self._cost, self._has_moved = max_depth, cost, False
        self._basis, self._variances = np.zeros((0, size)), np.zeros(0)
        self._evaluate(start)

    @property
    def iteration(self) -> int:
        """Transitions so far, warm-up included. Any thread may read it."""
        return int(self._state["iteration"])

    @property
    def unrecorded_steps(self) -> int:
        """The gradients that `draw` does not report: those of warm-up and of refined steps."""
        return int(self._state["unrecorded_steps"])

    @property
    def position(self) -> np.ndarray:
        return np.array(self._system.work[CURRENT, : self.size])

    @property
    def log_density(self) -> float:
        """At `position`, as the chain's own program computed it. So is `gradient`."""
        return float(self._state["log_density"])

    @property
    def gradient(self) -> np.ndarray:
        return np.array(self._system.work[CURRENT + GRADIENT, : self.size])

    @property
    def step_size(self) -> float:
        return float(self._state["step_size"])

    @property
    def min_depth(self) -> int:
        """The depth under which a tree's U-turns are ignored."""
        return int(self._state["min_depth"])

    @property
    def metric(self) -> metrics.Metric:
        scale = np.array(self._system.work[SCALE, : self.size])
        return metrics.Metric(scale, self._basis, self._variances)

    @property
    def rank(self) -> int:
        """The number of directions in which the metric is not diagonal."""
        return int(np.count_nonzero(self._system.gains[workspace.INVERSE_METRIC]))

    def warm_up(self, count: int, metric: MetricKind) -> None:
        for _ in self.warm_up_in_stages(count, metric):
            pass

    def warm_up_in_stages(
        self, count: int, metric: MetricKind, recorded: int = 0
    ) -> Iterator[metrics.Window]:
        """Adapt for `count` transitions, and yield the last `recorded` or more before each refit.

        The diagonal adapts after every draw until a refit finds directions to add. From then on
        the metric changes only at refits. The last stretch tunes the step size and the length.
        """
        if count == 0:
            return
        if not self._has_metric:
            slope = np.abs(self.gradient)
            self._system.work[SCALE, : self.size] = np.clip(slope, 1.0, 1e20) ** -0.5
        self._restart, record = workspace.RESTART_STEP, None
        for stage, share in enumerate(REFITS if self._adapts.metric else ()):
            self._state["max_depth"] = min([self._max_depth, *EARLY_DEPTHS[stage:]])
            left = int(share * count) - self.iteration
            window = min(left, max(recorded, metrics.window_length(metric, self.size)))
            mode = workspace.ADAPT_STEP | (0 if self.rank else workspace.ADAPT_DIAGONAL)
            self._adapt(left - window, mode, keep=False)
            record = metrics.Window(*self._adapt(window, mode, keep=True))
            if self.stop[0]:
                return
            self._has_moved = False
            yield record
            if self._has_moved:
                continue
            found = metrics.refit(metric, record, self.rank > 0, self._cost)
            if found is not None and (self.rank or len(found.variances)):
                self.set_metric(found)
        trial = length.trial_after(record, self._max_depth) if record else None
        self._state["min_depth"] = trial.min_depth if trial else 0
        mode = workspace.ADAPT_STEP | workspace.SYMMETRIC
        positions = self._adapt(count - self.iteration, mode, keep=bool(trial))[1]
        if trial and (self.stop[0] or not trial.is_passed_by(positions)):
            self._state["min_depth"] = 0
        if self._adapts.step_size:
            self._state["step_size"] = math.exp(self._state["log_step_average"])

    def draw(self, count: int, thin: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """`count` unconstrained draws. The `thin` transitions behind each are recorded as one."""
        positions = np.empty((count, self.size))
        transitions = self._advance(count * thin, 0, thin, positions, positions[:0])
        kept = len(transitions) // thin
        self._state["iteration"] -= kept * (thin - 1)
        return positions[:kept], _joined(transitions[: kept * thin].reshape(-1, thin))

    def refine_steps(self, on: bool) -> None:
        """Whether from now on a step with a large energy error is taken again in parts."""
        self._state["refine_steps"] = on

    def switch_to(self, density: NativeDensity) -> None:
        """Go on with another program for the same density."""
        self._density = density
        self._system = self._system._replace(address=density.address, context=density.context)
        self._evaluate(self.position)

    def move_to(self, position: np.ndarray, scale: np.ndarray) -> None:
        """Between two stages of warm-up, start again from elsewhere with a diagonal metric."""
        self._evaluate(position)
        self.set_metric(metrics.Metric(scale, self._basis[:0], self._variances[:0]))
        self._has_moved = True

    def take_over(
        self,
        metric: metrics.Metric,
        step_size: float,
        adapts: Adapts | None = None,
        min_depth: int = 0,
    ) -> None:
        """Use a given tuning, in place of warm-up or as its start. A fixed step has no jitter."""
        self.set_metric(metric)
        self._state["step_size"], self._state["min_depth"], self._restart = step_size, min_depth, 0
        self._adapts, self._has_metric = adapts or Adapts(), True
        if not self._adapts.step_size:
            self._state["jitter"] = 0.0

    def set_metric(self, metric: metrics.Metric) -> None:
        if self.rank == 0 or len(metric.variances) == 0:
            self._restart = workspace.RESTART_STEP
        self._state["counts"] = 0  # the diagonal's windows are stale if it ever adapts again
        self._system = workspace.with_metric(self._system, *metric)
        self._basis, self._variances = metric.basis, metric.variances

    def _evaluate(self, at: np.ndarray) -> None:
        system = self._system
        position, gradient = system.work[CURRENT], system.work[CURRENT + GRADIENT]
        position[: self.size] = at
        pointers = system.context, position.ctypes.data, gradient.ctypes.data
        self._state["log_density"] = _LogDensity(system.address)(*pointers)

    def _adapt(self, count: int, mode: int, keep: bool) -> tuple[np.ndarray, ...]:
        positions, gradients = np.empty((2, count if keep or self.watch else 0, self.size))
        transitions = self._advance(count, mode, 1, positions, gradients)
        self._state["unrecorded_steps"] += transitions["steps"].sum()
        return transitions, positions, gradients

    def _advance(
        self, count: int, mode: int, thin: int, positions: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        transitions = np.zeros(count, TRANSITION)
        if count == 0 or self.stop[0]:
            return transitions[:0]
        mode, self._restart = mode | self._restart, 0
        if not self._adapts.step_size:
            mode &= ~(workspace.RESTART_STEP | workspace.ADAPT_STEP)
        buffers = (self.stop, transitions, positions, gradients)
        done = advance(self._system, self._rng, self._states, mode, thin, *buffers)
        if self.watch and done == count:
            self.watch(transitions, positions)
        return transitions[:done]


def _joined(transitions: np.ndarray) -> np.ndarray:
    """Each row as one transition."""
    joined = transitions[:, -1].copy()
    joined["steps"], joined["accept"] = transitions["steps"].sum(1), transitions["accept"].mean(1)
    for name in ("depth", "diverging", "saturated"):
        joined[name] = transitions[name].max(axis=1)
    return joined
