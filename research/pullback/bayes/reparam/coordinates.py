"""What the sampler moves in: a program for the gradient, and the way back to the model's vector."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.reparam.target import Target, gradient_cost
from pullback.ir.backends.choice import Backends
from pullback.ir.backends.executable import Executable
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import Program, build_program
from pullback.ir.graph import Node
from pullback.ir.operations.with_gradient import without_surrogates
from pullback.ir.passes import Passes
from pullback.ir.transforms.differentiate import differentiate
from pullback.ir.transforms.rewrites.prune import prune

_BRIEF = 5e8  # nanoseconds of gradients, under which even weighing up compilation is a loss


class Coordinates(Protocol):
    """`positions` are those in the model's vector of the entries that the sampler has.

    `effects` are the model's sites of unknown scale that are neither integrated out nor centred.
    """

    program: Program
    positions: np.ndarray
    notes: Sequence[str]
    effects: Sequence[str]

    def native(self, *, gradients: float = math.inf, threads: int = 1) -> Executable: ...

    def restore(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The model's vectors, and its log density at each less the sampler's."""


class Untransformed:
    notes: Sequence[str] = ()

    def __init__(self, density: Density, effects: Sequence[str]) -> None:
        self.program, self.positions = density.program, np.arange(density.size)
        self._backends, self.effects = density.backends, effects  # the density keeps this

    def native(self, *, gradients: float = math.inf, threads: int = 1) -> Executable:
        return self._backends.executable(gradients, threads)

    def restore(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return rows, np.zeros(len(rows))


class Transformed:
    def __init__(self, target: Target, effects: Sequence[str] = ()) -> None:
        target = target.with_own_builder()
        f, leaves = target.f, list(target.sites.values())
        self.notes, self._target = target.notes, target
        self.effects: Sequence[str] = effects
        self.positions = np.concatenate([target.positions[name] for name in target.sites])
        inputs = target.as_inputs(leaves)
        result = differentiate(f, f.substitute(target.terms, inputs), list(inputs.values()))
        self.program = build_program(result.value, result.gradient, len(self.positions), f.passes)
        self._backends, self._lock = Backends(self.program), threading.Lock()

    def native(self, *, gradients: float = math.inf, threads: int = 1) -> Executable:
        brief = gradients * gradient_cost(self.program) < _BRIEF
        return self._backends.executable(1 if brief else gradients, threads)

    def with_passes(self, passes: Passes) -> "Transformed":
        """The same coordinates, with a gradient that only these passes have rewritten."""
        return Transformed(dataclasses.replace(self._target, f=Builder(passes)), self.effects)

    def log_density(self, position: np.ndarray) -> float:
        with self._lock:
            return self._interpreter.run(position)[0]

    def agrees_with(self, density: Density, rows: np.ndarray) -> bool:
        """Whether these rows have finite gradients, and the model's density where they lead."""
        with self._lock:
            total, gradients = self._interpreter.run_rows(rows)
        if not (math.isfinite(total) and np.isfinite(gradients).all()):
            return False
        points, gaps = self.restore(rows, np.random.default_rng(0))
        theirs = sum(density.interpreted(point)[0] for point in points)
        return math.isclose(total + gaps.sum(), theirs, rel_tol=1e-7, abs_tol=1e-4)

    def restore(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        noise = rng.standard_normal((len(rows), sum(each.size for each in self._target.noise)))
        with self._lock:
            outputs = self._way_back.run_rows(np.hstack([rows, noise]))[1]
        return outputs[:, :-1], outputs[:, -1]

    @functools.cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self.program)

    @functools.cached_property
    def _way_back(self) -> Interpreter:
        target, f = self._target, self._target.f
        gap = f.sum(f.concat([f.sum(each) for each in target.gaps]))
        leaves = [*target.sites.values(), *target.noise]
        return Interpreter(program_of(target, leaves, [target.point, gap]))


def program_of(target: Target, leaves: Sequence[Node], outputs: Sequence[Node]) -> Program:
    """From the leaves, end to end, to the outputs."""
    target = target.with_own_builder()
    f = target.f
    values = without_surrogates(f, f.substitute(outputs, target.as_inputs(leaves)))
    joined = f.concat(prune(f, values))
    return build_program(f.const(0.0), joined, sum(leaf.size for leaf in leaves), f.passes)


def run_rows(program: Program, rows: np.ndarray) -> np.ndarray:
    return Interpreter(program).run_rows(np.ascontiguousarray(rows))[1]
